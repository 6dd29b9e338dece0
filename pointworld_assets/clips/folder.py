"""An output folder as the home sees it: its parts, their clips, and the files that it has retired.

`datasets/` writes such folders.
"""

import glob
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pointworld_assets.clips.places import ClipFile, Contents, Digests, FlowsFile, TarFile
from pointworld_assets.clips.retired import move_aside, needless, new_mark
from pointworld_assets.droid.ids import SHARD
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.training.identity import Labelled
from pointworld_assets.training.index import MIXTURE, index_name, part_globs, tar_globs
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value, remove_empty_folders
from pointworld_assets.workspace.home import Inputs, Receipt, Store
from pointworld_assets.workspace.records import Model

Layout = Literal["wds", "h5"]
SUBSETS, MIXTURES = "subsets", "mixtures"
SUBSET, CHECKOUT = "subset", "checkout"
KINDS = SUBSET, MIXTURE, CHECKOUT
REPORT, DEFINITION = "report", "definition"
"""Beside those of its parts, a folder has a receipt for its description, and one for the file that defines it."""
FETCHED = f"{SUBSETS}/fetched-episodes"
"""The subset that holds what `Dataset.fetch` and the viewer fetched."""
RECIPE_FILE = "recipe.yaml"
_RETIRED_RECORD = "retired."


class PartFacts(Model):
    clips: dict[str, str]
    """The split of each."""
    digests: dict[str, str | None]
    """Each clip's, as the gate knows it: from before a mixture changed its fields."""
    about: dict[str, Any] = Field(default_factory=dict)
    """What its command needs for a report, on a machine that cannot choose these clips again."""
    chunk: tuple[int, int] = (0, 1)
    with_misfits: bool = False
    """The user asked for refused clips too, so the gate leaves it alone."""


def part_inputs(rows: Iterable[Labelled], layout: str, tar_size: int | None) -> Inputs:
    """A part is current while these are unchanged. `rows` are its clips in order: split, id and digest."""
    by_split = sorted(rows, key=lambda row: row[0])
    return {"rows": digest_value(by_split), "format": layout} | ({"TAR_SIZE": int(tar_size)} if tar_size else {})


def clips_in(receipt: Receipt | None) -> dict[str, str | None]:
    """A part's clips, with their digests as far as those are known."""
    facts = receipt.facts if receipt else {}
    return {**dict.fromkeys(facts.get("clips", ())), **facts.get("digests", {})}


def _readable_contents(files: Iterable[ClipFile]) -> Contents:
    found = Contents()
    for file in files:
        with suppress(DamagedError, OSError):
            found |= file.contents()
    return found


class Folder(Store):
    """It is made of parts, each with a receipt. A part is one shard's clips, or a whole mixture."""

    uploads = False
    """Whether its tars leave the disk as they are written."""

    def __init__(self, root: Path, kind: str, command: list[str] | None = None) -> None:
        super().__init__(root, root / f".pointworld-{kind}")
        self.kind = kind
        self.command = command
        """The arguments that write it again. The last is its address."""

    @property
    def recipe_mark(self) -> str:
        """While this exists, `recipe.yaml` is ours."""
        return f"{self.bookkeeping.name}/wrote-recipe"

    @property
    def recipe_name(self) -> str:
        """It lies in the bookkeeping if somebody else's file has its name."""
        is_taken = self.holds(RECIPE_FILE) and not self.holds(self.recipe_mark)
        return f"{self.bookkeeping.name}/{RECIPE_FILE}" if is_taken else RECIPE_FILE

    def parts(self) -> dict[str, Receipt | None]:
        """A damaged receipt is None."""
        return {name: self.part(name) for name in self._part_scopes() if self.kind in self.steps(name)}

    def part(self, name: str) -> Receipt | None:
        return self.receipt(name, self.kind)

    def part_of(self, shard_id: str) -> str:
        """The name of the part that would hold this shard's clips."""
        is_mixed = (self.receipts / MIXTURE).is_dir() and not (self.receipts / shard_id).is_dir()
        return MIXTURE if self.kind == MIXTURE or is_mixed else shard_id

    def clips(self, shard_id: str) -> dict[str, str | None]:
        return clips_in(self.part(self.part_of(shard_id)))

    def all_clips(self) -> dict[str, str | None]:
        return {clip_id: digest for receipt in self.parts().values() for clip_id, digest in clips_in(receipt).items()}

    def live_files(self, part: str, thorough: bool = False) -> list[ClipFile]:
        return self._files(
            [self.part(part)], [*tar_globs("", part), *map(glob.escape, self._unlisted_flows(part))], thorough
        )

    def retired_files(self, part: str, thorough: bool = False) -> list[ClipFile]:
        """Oldest first."""
        patterns = [*tar_globs(f"{self._retired(part)}/*", part), f"{self._retired(part)}/*/*{FLOWS_SUFFIX}"]
        return self._files(self._retired_receipts(part).values(), patterns, thorough)

    def unlisted_flows(self, part: str, uuids: Iterable[str]) -> list[str]:
        """The files of these episodes that the part's receipt does not list, or all if that is damaged."""
        receipt = self.receipt(part, self.kind)
        if self.kind not in self.steps(part) or (receipt and receipt.inputs.get("format") == "wds"):
            return []
        names = (uuid + FLOWS_SUFFIX for uuid in uuids)
        return [name for name in names if not (receipt and name in receipt.outputs) and self.holds(name)]

    def files_in(self, receipt: Receipt) -> list[ClipFile]:
        return self._files([receipt], [], thorough=False)

    def all_retired_files(self) -> list[ClipFile]:
        return [file for part in self._part_scopes() for file in self.retired_files(part)]

    def count_retired(self, but: Collection[Path]) -> int:
        """How many clips are out of use in the retired files, leaving out those at the paths in `but`."""
        retired = Contents()
        for part in self._part_scopes():
            if files := [file for file in self.retired_files(part) if file.path not in but]:
                retired |= _readable_contents(files) - _readable_contents(self.live_files(part))
        return len({clip_id for clip_id, _ in retired})

    def copies_of(self, shard_id: str, clip_ids: Collection[str], thorough: bool = False) -> list[ClipFile]:
        """The files that may hold some of these clips."""
        part = self.part_of(shard_id)
        receipt = self.part(part)
        may_hold = not receipt or receipt.void or not clips_in(receipt).keys().isdisjoint(clip_ids)
        return [*(self.live_files(part, thorough) if may_hold else ()), *self.retired_files(part, thorough)]

    def retire_part(self, part: str) -> None:
        with self.lock(part):
            self._begin_change()
            self._set_aside(part)
            self.withdraw(part, self.kind, self._owns(part))

    def prune(self, part: str) -> None:
        """Delete the part's retired files whose clips are in use again. The part must be current."""
        with self.lock(part):
            self._delete_retired(part, needless(self.retired_files(part), self.live_files(part)))

    def empty_retired(self, parts: Collection[str] | None) -> dict[str, int]:
        """On request, for these parts or for all. Returns the bytes freed in each."""
        freed = {}
        for part in (part for part in self._part_scopes() if parts is None or part in parts):
            with self.lock(part):
                if files := self.retired_files(part):
                    freed[part] = sum(file.path.stat().st_size for file in files)
                    self._delete_retired(part, files)
        return freed

    def evict_part(self, part: str) -> int:
        """On request. It needs no free space. Returns the bytes freed."""
        with self.lock(part):
            files = self.live_files(part)
            freed = sum(file.path.stat().st_size for file in files)
            for file in files:
                file.path.unlink()
            self.forget(part, self.kind)
        return freed + sum(self.empty_retired([part]).values())

    def _set_aside(self, part: str, incoming: Collection[str] = ()) -> None:
        """Rename its tars or flows files, and any other flows file that has an `incoming` name.

        A copy of its receipt goes with them, and gives a flows file's digests.
        """
        names = [self._name_of(file) for file in self.live_files(part)]
        names += [name for name in incoming if name.endswith(FLOWS_SUFFIX) and self.holds(name)]
        if not names:
            return
        mark = new_mark()
        targets = {name: f"{self._retired(part)}/{mark}/{name}" for name in names}
        receipt = self.part(part)
        outputs = {
            targets[name]: file for name, file in (receipt.outputs if receipt else {}).items() if name in targets
        }
        (self.receipts / part).mkdir(parents=True, exist_ok=True)
        if receipt:
            self.save_record(part, _RETIRED_RECORD + mark, receipt.model_copy(update={"outputs": outputs}))
        self._move(targets)

    def _delete_retired(self, part: str, files: Iterable[ClipFile]) -> None:
        for name in map(self._name_of, files):
            self.delete(name)
            self.delete(index_name(name))
        for record, receipt in self._retired_receipts(part).items():
            if not any(map(self.holds, receipt.outputs)):
                self.forget(part, record)
        remove_empty_folders(self.root / self._retired(part))

    def _files(self, receipts: Iterable[Receipt | None], patterns: list[str], thorough: bool) -> list[ClipFile]:
        """Those that the receipts list, and any others under our names."""
        vouched: dict[str, Receipt | None] = {name: None for pattern in patterns for name in self._matching(pattern)}
        for listing in filter(None, receipts):
            vouched |= {name: listing for name in listing.outputs if name.endswith((".tar", FLOWS_SUFFIX))}
        files = list[ClipFile]()
        for name, receipt in sorted(vouched.items()):
            if not self.holds(name):
                continue
            if name.endswith(".tar"):
                files.append(self._tar(name, thorough))
            elif receipt and not receipt.void:
                digests = clips_in(receipt)
                files.append(self._flows(name, digests if all(digests.values()) else None, receipt.outputs[name][1]))
            else:
                files.append(self._flows(name, None, None))
        return files

    def _owns(self, part: str) -> list[str]:
        return [*part_globs("", part), *map(glob.escape, self._unlisted_flows(part))]

    def _unlisted_flows(self, part: str) -> list[str]:
        """A writer knows the part's episodes from the release's manifest."""
        return []

    def _part_scopes(self) -> list[str]:
        return [scope for scope in self.scopes() if re.fullmatch(f"{SHARD}|{MIXTURE}", scope)]

    def _retired(self, part: str) -> str:
        return f"{self.bookkeeping.name}/retired/{part}"

    def _retired_receipts(self, part: str) -> dict[str, Receipt]:
        paths = sorted((self.receipts / part).glob(f"{_RETIRED_RECORD}*.json"))
        return {path.stem: receipt for path in paths if (receipt := Receipt.load_if_sound(path))}

    def _name_of(self, file: ClipFile) -> str:
        return str(file.path.relative_to(self.root))

    def _begin_change(self) -> None:
        """A description must not outlive the files that it describes."""
        self.withdraw(REPORT, REPORT)

    # A bucket does the rest in its own way.

    def _tar(self, name: str, thorough: bool) -> TarFile:
        return TarFile(self.root / name, thorough)

    def _flows(self, name: str, digests: Digests | None, checksum: str | None) -> FlowsFile:
        return FlowsFile(self.root / name, digests, checksum)

    def _move(self, targets: dict[str, str]) -> None:
        for name, target in targets.items():
            move_aside(self.root / name, self.root / target)
