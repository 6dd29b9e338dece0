"""The output folder on disk, and the chunks that may share it. `bucket.py` changes only where the bytes go."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.known_folders import (
    MIXTURE,
    REPORT,
    Folder,
    clips_in,
    note_folder,
    set_aside_name,
    writable_home,
)
from pointworld_assets.droid.ids import shard_number
from pointworld_assets.droid.manifest import Manifest, load_release
from pointworld_assets.outputs.description import CLIPS_FILE, README, Description, Report
from pointworld_assets.outputs.history import remember, remember_as_it_is
from pointworld_assets.outputs.replaced import ClipTest, PartVersion
from pointworld_assets.training.actions import NO_ACTIONS
from pointworld_assets.training.identity import id_of_samples, id_of_sums, sum_of_tar
from pointworld_assets.training.index import SPLITS, TarIndex, index_name, part_globs
from pointworld_assets.training.opening import CHUNK_MARK, UNFINISHED_MARK
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import (
    Staging,
    digest_value,
    move_file,
    names_in,
    remove_empty_folders,
    write_atomic,
)
from pointworld_assets.workspace.home import Home, Inputs, Receipt
from pointworld_assets.workspace.records import Model

MOST_CHUNKS = 100_000


class Chunk(NamedTuple):
    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Chunk":
        """0/N and N/N are one chunk, so that counting from 0 and from 1 both cover everything once."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not match or not 0 < int(match[2]) <= MOST_CHUNKS or int(match[1]) > int(match[2]):
            raise UsageError(f"--chunk cannot be {text!r}. Write I/N with I from 1 to N, or from 0 to N-1.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number or self.of}/{self.of}"

    def shards(self, sizes: dict[str, int]) -> list[str]:
        """Largest first, each to the chunk that has the fewest bytes so far."""
        loads, own = [0] * min(self.of, len(sizes)), []
        for shard_id in sorted(sizes, key=lambda name: (-sizes[name], name)):
            lightest = loads.index(min(loads))
            loads[lightest] += sizes[shard_id]
            own += [shard_id] if lightest == self.number else []
        return sorted(own)


ALL_CHUNKS = Chunk()


def no_clip(clip_id: str) -> bool:
    return False


class OutputFolder(Folder):
    """`chunk` is None when the gate removes clips. The folder then stays readable."""

    def __init__(self, home: Home, root: Path, kind: str, chunk: Chunk | None = None) -> None:
        super().__init__(root, kind)
        self._home = home
        self._chunk = chunk
        self.removed = Counter[str]()
        """How many clips this process has `retired` and `deleted`."""

    def claim(self, command: list[str] | None, layout: str = "wds", defined: bool = False) -> None:
        """`command` writes the folder again. `defined` says that a file beside it in the home defines it."""
        self.command = command
        self._check_and_create()
        self.sweep()
        if REPORT in self.scopes() and not self.uploads:
            remember_as_it_is(self._home, Folder(self.root, self.kind))
        if not self.scopes():
            self._mark_unfinished()
        for split in SPLITS if layout == "wds" else ():
            (self.root / split).mkdir(exist_ok=True)
        note_folder(self._home, self, defined)

    def refresh(self) -> None:
        """Learn what other processes have written. A disk shows that by itself."""

    def publish_part(
        self, part: str, staging: Staging, inputs: Inputs, facts: Model, unwanted: ClipTest = no_clip
    ) -> Receipt:
        """`unwanted` tells which of the part's earlier clips a changed request no longer chooses."""
        with self._replacing(part, unwanted):
            return self.publish(part, self.kind, staging, inputs, facts, owns=globs_of(part))

    def remove_part(self, part: str, unwanted: ClipTest = no_clip) -> None:
        with self._replacing(part, unwanted):
            self.withdraw(part, self.kind, globs_of(part))

    def finish(self, description: Description, whole: bool = True) -> Report:
        """Write the report and the files beside it. If it is `whole`, readers may open the folder from now on."""
        description.report |= self.removed
        description.report["notes"] += describe_removed(self.removed)
        gaps = sum((Counter(part.added.gaps) for part in self.parts().values() if part and part.added), Counter())
        description.report["notes"] += [f"{count} {NO_ACTIONS.format(cause)}." for cause, count in gaps.items()]
        self._describe(description, whole)
        return description.report

    def _describe(self, description: Description, whole: bool) -> None:
        with self.lock(REPORT), self.staging(REPORT) as staging:
            receipts, description.rows = list(filter(None, self.parts().values())), list(description.rows)
            if gone := {row["clip_id"] for row in description.rows}.difference(*map(clips_in, receipts)):
                raise PointWorldError(
                    f"The gate or another command took {len(gone)} clips out of {self.address} while it was being "
                    "written. Run the command again."
                )
            files = {name: file for receipt in receipts for name, file in receipt.outputs.items()}
            indexes = self._indexes(sorted(name for name in files if name.endswith(".tar"))) if whole else []
            of_flows = ((row["split"], row["clip_id"], row.get("clip_digest")) for row in description.rows)
            dataset_id = id_of_sums(map(sum_of_tar, indexes)) if indexes else id_of_samples(of_flows) if whole else None
            ours = earlier.outputs if (earlier := self.receipt(REPORT, REPORT)) else {}
            theirs = [name for name in (CLIPS_FILE, README) if name not in ours and self.holds(name)]
            description.report["notes"] += [f"{name} is somebody else's file, and is left as it is." for name in theirs]
            for name, content in description.files(dataset_id, digest_value(files)).items():
                if name not in theirs:
                    staging.write(name, content)
            self.publish(REPORT, REPORT, staging, {})
        remember(self._home, self, indexes, description.report)
        for name in (*self._matching(f"{CHUNK_MARK}*"), *self._matching(f"{UNFINISHED_MARK}*")) if whole else ():
            self.delete(name)

    def finish_chunk(self, choice: str) -> bool:
        """Note that this chunk of the `choice` is written. Returns whether every chunk has run."""
        assert self._chunk
        number, count = self._chunk
        self._mark(own := f"{CHUNK_MARK}{number}-of-{count}-{choice[:16]}")
        self.delete(f"{UNFINISHED_MARK}{number}")
        self.refresh()  # After the mark, so that of two chunks that end together, one sees the other.
        others = set(self._matching(f"{CHUNK_MARK}*-of-{count}-*")) - set(self._matching(f"{CHUNK_MARK}{number}-*"))
        for name in set(self._matching(f"{CHUNK_MARK}*")) - others - {own}:
            self.delete(name)
        return len(others) + 1 == count

    @contextmanager
    def _replacing(self, part: str, unwanted: ClipTest) -> Iterator[None]:
        """The old files are set aside until the new ones are in place, so that a kill loses neither."""
        with self.lock(part):
            self._mark_unfinished()
            before, replaced = self.clips(part), self.receipt(part, self.kind)
            self._set_aside(part)
            yield
            now = self.receipt(part, self.kind)
            successor = self._version(part, now) if now else None
            for record, receipt in self.set_aside(part).items():
                earlier = self._version(part, receipt)
                with suppress(DamagedError):  # A damaged old version stays in the folder.
                    if self._retire(earlier, partial(earlier.can_delete, successor=successor, unwanted=unwanted)):
                        self._discard(part, record, receipt)
            if successor:
                successor.prune_retired()
            gone = before - clips_in(now)
            if replaced and successor:  # A clip that comes back in another form is retired too.
                can_delete = self._version(part, replaced).can_delete
                gone |= {clip_id for clip_id in before - gone if not can_delete(clip_id, successor, unwanted)}
            self.removed.update("deleted" if unwanted(clip_id) else "retired" for clip_id in gone)

    def _set_aside(self, part: str) -> None:
        if not (names := self._data_files(part)):
            return
        mark, receipt = os.urandom(4).hex(), self.receipt(part, self.kind) or _lost_receipt()
        moved = {name: f"{self.bookkeeping.name}/retired/{mark}/{name}" for name in names}
        outputs = {moved[name]: receipt.outputs.get(name, (0, "")) for name in names}
        self.save_record(part, set_aside_name(mark), receipt.model_copy(update={"outputs": outputs}))
        self._move(moved)

    def _discard(self, part: str, record: str, receipt: Receipt) -> None:
        for name in (*receipt.outputs, *map(index_name, receipt.outputs)):
            self.delete(name)
        self.forget(part, record)
        remove_empty_folders(self.root / Path(*Path(next(iter(receipt.outputs))).parts[:3]))

    def _version(self, part: str, receipt: Receipt) -> PartVersion:
        owner = digest_value(str(self.root))[:8]
        return PartVersion(writable_home(self._home, self), self._manifest, owner, part, receipt)

    @cached_property
    def _manifest(self) -> Manifest | None:
        return release.manifest if (release := load_release(self._home)) else None

    # A bucket does the rest in its own way.

    def _check_and_create(self) -> None:
        folder = self.root
        # One listing, since another machine's chunk may be claiming the folder at this moment.
        names = names_in(folder) if folder.is_dir() else []
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} exists and is not a folder. Choose a new or empty folder.")
        if names and self.bookkeeping.name not in names:
            raise UsageError(f"{folder} is not empty and is not a {self.kind}'s folder. Choose a new or empty folder.")
        self._home.refuse_as_output(folder)
        self.bookkeeping.mkdir(parents=True, exist_ok=True)

    def _mark_unfinished(self) -> None:
        """Before its first change. A description must not outlive the files that it describes."""
        if self._chunk:
            self._mark(f"{UNFINISHED_MARK}{self._chunk.number}")
        self.withdraw(REPORT, REPORT)

    def _indexes(self, tars: list[str]) -> list[TarIndex]:
        return [TarIndex(self.root / name) for name in tars]

    def _mark(self, name: str) -> None:
        (self.root / name).touch()

    def _data_files(self, part: str) -> list[str]:
        return [str(path.relative_to(self.root)) for path in self.files(part)]

    def _move(self, targets: dict[str, str]) -> None:
        for name, target in targets.items():
            (self.root / target).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".tar") and (index := self.root / index_name(name)).exists():
                write_atomic(self.root / index_name(target), index.read_bytes())
            move_file(self.root / name, self.root / target)

    def _retire(self, earlier: PartVersion, needless: ClipTest) -> bool:
        """Returns whether the folder can do without the version's files now."""
        earlier.retire(self.files_in(earlier.receipt), needless)
        return True


def describe_removed(removed: Mapping[str, int]) -> list[str]:
    sentences = {
        "deleted": "Deleted {} clips that the request no longer chooses.",
        "retired": "Retired {} clips that the folder held. They come back with no download once the cause is undone.",
    }
    return [sentence.format(removed[fate]) for fate, sentence in sentences.items() if removed.get(fate)]


def globs_of(part: str) -> list[str]:
    return part_globs("", part, 0 if part == MIXTURE else shard_number(part))


def _lost_receipt() -> Receipt:
    return Receipt(inputs={}, outputs={}, version="", facts={"clips": []}, time=datetime.now(UTC))
