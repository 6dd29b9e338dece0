"""A recipe that is typed into the UI. It becomes a file in `subsets/` or `mixtures/`, and is built as those are."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointworld_assets.defined import DRAFT_PREFIX, Definition, was_defined, why_no_name
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import digest_bytes, write_atomic
from pointworld_assets.workspace.yaml_files import as_yaml

_HEADING = b"# Saved from the launchpad, which replaces it unless it has been edited: %s\n"


class Draft:
    def __init__(self, project: Project, kind: str, name: str, recipe: Mapping[str, Any] | str) -> None:
        if cause := why_no_name(name):
            raise UsageError(f"{name!r} cannot be a name in {kind}/: {cause}.")
        self._definition = Definition(project, kind, project.home.root / kind / f"{name}.yaml")
        self.text = recipe if isinstance(recipe, str) else as_yaml(recipe, blanks=True)
        self._content = _with_heading(self.text.encode(errors="replace"))

    def plan(self) -> Plan:
        """It saves nothing, and raises if the recipe has a mistake or could not be saved."""
        own = self._definition
        self._require_free_name()
        own.path.parent.mkdir(parents=True, exist_ok=True)
        # It lies where it will be saved, since the files that it names are looked for beside it.
        with tempfile.NamedTemporaryFile(dir=own.path.parent, prefix=DRAFT_PREFIX, suffix=".yaml") as file:
            file.write(self._content)
            file.flush()
            try:
                return Definition(own.project, own.kind, Path(file.name)).writer().plan(own.store.root)
            except UsageError as error:
                raise UsageError(str(error).replace(file.name, "The recipe")) from None

    def save(self) -> Definition:
        own = self._definition
        with own.project.home.lock(own.kind):
            self._require_free_name()
            write_atomic(own.path, self._content)
        return Definition(own.project, own.kind, own.path)

    def _require_free_name(self) -> None:
        own = self._definition
        taken = [path for path in own.path.parent.glob("*.*") if path.stem == own.name and not path.is_dir()]
        for path in taken:
            if path != own.path or not _is_as_saved(path):
                raise UsageError(f"{path} is somebody's file, and is left as it is. Edit it, or choose another name.")
        if not taken and own.store.bookkeeping.is_dir() and not was_defined(own.store):
            raise UsageError(f"A command wrote {own.store.root}. Choose another name.")


def _with_heading(body: bytes) -> bytes:
    return _HEADING % digest_bytes(body)[:16].encode() + body


def _is_as_saved(path: Path) -> bool:
    content = path.read_bytes()
    return content == _with_heading(content.partition(b"\n")[2])
