"""The one place that runs a user's measurement files. A file whose code or helpers have changed is run again."""

import importlib.util
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from pointworld_assets.tables.source_code import SourceCode, source_of
from pointworld_assets.user_tables.measurements import Measurement, line_in, measurements_in
from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.files import digest_bytes


class _SourceLoader(SourceFileLoader):
    """Cached bytecode would hide an edit that was made within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(source_of(Path(self.path)), self.path, "exec", dont_inherit=True)


class _Helpers:
    """Finds a file's helpers before any installed module, as Python does for a script."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        self._digests: dict[str, str] = {}

    def find_spec(self, name: str, *ignored: object, **also_ignored: object) -> ModuleSpec | None:
        return _spec(name, self.files[name]) if name in self.files else None

    def use(self, code: SourceCode) -> None:
        for name, path in code.helpers.items():
            present, digest = sys.modules.get(name), digest_bytes(source_of(path))
            is_other = Path(getattr(present, "__file__", None) or path).resolve() != path.resolve()
            if name not in self.files and (is_other or name in sys.stdlib_module_names):
                raise UsageError(f"{code.entry} imports {path}, but another module is named {name} too. Rename it.")
            if self._digests[name] != digest if name in self._digests else _was_edited_since_import(present):
                self._forget({*self.files, *code.helpers})
            self.files[name], self._digests[name] = path, digest
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        if str(code.folder) not in sys.path:  # For what it imports by other means.
            sys.path.append(str(code.folder))

    def _forget(self, names: set[str]) -> None:
        """All of them, since one may hold what it imported from another."""
        for name in names:
            package, _, last = name.rpartition(".")
            if sys.modules.pop(name, None) and package not in names and package in sys.modules:
                vars(sys.modules[package]).pop(last, None)
        _loaded.clear()


def _was_edited_since_import(module: ModuleType | None) -> bool:
    """For one that the user's own program imported. Its cached bytecode has the time and size that the file had."""
    cached = getattr(module, "__cached__", None)
    if not (module and module.__file__ and cached and os.path.exists(cached)):
        return False
    header, now = Path(cached).read_bytes()[4:16], os.stat(module.__file__)
    return header != struct.pack("<3I", 0, int(now.st_mtime), now.st_size)


_helpers = _Helpers()
_loaded: dict[str, tuple[list[bytes], list[Measurement]]] = {}


def load_measurements(entries: Iterable[str]) -> list[tuple[SourceCode, Measurement]]:
    codes, owners = list(map(SourceCode, entries)), dict[str, Path]()
    for name, path in (helper for code in codes for helper in code.helpers.items()):
        if source_of(first := owners.setdefault(name, path)) != source_of(path):
            raise UsageError(f"The measurements import two modules named {name}: {first} and {path}. Rename one.")
    return [(code, measurement) for code in codes for measurement in _load(code)]


def why_unloadable(entry: str) -> str | None:
    """As far as that shows without running it."""
    try:
        SourceCode(entry).helpers  # noqa: B018 - this parses the files
    except UsageError as error:
        return str(error)
    return None


def _load(code: SourceCode) -> list[Measurement]:
    _helpers.use(code)
    sources = list(map(source_of, (code.file, *code.helpers.values())))
    if _loaded.get(code.entry, [None])[0] != sources:
        module = sys.modules[code.module] = importlib.util.module_from_spec(spec := _spec(code.module, code.file))
        try:
            with redirect_stdout(sys.stderr):  # A command's output may be JSON.
                assert spec.loader
                spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            place = f", line {line}" if (line := line_in(str(code.file), error)) else ""
            raise UsageError(f"Cannot load the measurements in {code.entry}{place}: {explain(error)}") from None
        _loaded[code.entry] = sources, measurements_in(module)
    if not _loaded[code.entry][1]:
        raise UsageError(f"MEASUREMENTS names {code.entry}, which has no function marked @measurement.")
    return _loaded[code.entry][1]


def _spec(name: str, path: Path) -> ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
    assert spec
    return spec
