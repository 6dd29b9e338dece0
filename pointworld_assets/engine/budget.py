"""Room on the disk and in the disk budget, shared by all the processes that write to a home.

A write is admitted whole, before it begins. The processes share a ledger, so that the home need not be walked for each.
The ledger only overestimates, so the home is walked again before any work is refused.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pydantic import Field

from pointworld_assets.clips.folder import KINDS, MIXTURES, SUBSETS
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.clips.places import TarFile
from pointworld_assets.clips.stored import EXPORT, RESTORE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.workspace.errors import PointWorldError, RepeatingError
from pointworld_assets.workspace.files import disk_of, free_space, require_free_space, stamp, tree_size
from pointworld_assets.workspace.home import DATA_FOLDERS
from pointworld_assets.workspace.records import Model, Record
from pointworld_assets.workspace.text import format_bytes

_COUNTED = (*DATA_FOLDERS, SUBSETS, MIXTURES)
_HOME = ""
_WALK_SECONDS = 900
_LOOK_SECONDS = 0.2
_LOOKS_IN_SILENCE = 300

Sizes = Counter[str]
"""Bytes by folder: the home, or an output folder outside it."""


class OverBudgetError(PointWorldError):
    """The work has to wait for room. That is no failure."""


class BudgetSpentError(OverBudgetError, RepeatingError):
    """Work that had begun proved larger than its estimate, and there is no more room."""


class _Write(Model):
    what: str
    sizes: Sizes


class _Ledger(Record):
    sizes: Sizes = Field(default_factory=Counter)
    """The most that each folder takes."""
    promised: dict[str, int] = Field(default_factory=dict)
    """What the remaining steps of a run will add, by shard."""
    writes: dict[str, _Write] = Field(default_factory=dict)
    """Those that are under way, by the name of a lock that each holds."""
    walked: float = 0
    changes: int = 0


def bytes_to_add(shard: Shard) -> int:
    """About what a run of the shard adds."""
    exports = EXPORT in shard.todo and EXPORT not in shard.receipts
    restores = (RESTORE in shard.todo or shard.needs_download) and not shard.settings.restored
    tars = int(shard.entry.raw_member_bytes * shard.entry.tar_growth) if exports else 0
    if exports and not restores:  # Its download may have written them already.
        staged = (stamp(file.path) for file in shard.waiting if isinstance(file, TarFile))
        tars = max(0, tars - sum(size for size, _ in filter(None, staged)))
    return tars + shard.entry.raw_member_bytes * restores + shard.recording_bytes


class Budget:
    """`output` counts although it may lie outside the home."""

    def __init__(self, project: Project, output: Path | None = None) -> None:
        self._project = project
        self._home = project.home
        self.limit = project.settings.disk_budget
        self._output = _HOME
        if output and not any(map(output.resolve().is_relative_to, self._counted_folders())):
            self._output = str(output.resolve())
        self._walked_at_change: int | None = None
        self._own_write = self._what = ""
        self._for_downloads = 0
        """What is left of the write's room for fetched episodes and recordings."""
        self._for_tars = 0
        """What is left of a run's room for the export, which its download may begin to write."""
        self._spending = threading.Lock()  # Recordings are written by other threads, beside their shard.

    def left(self) -> int | None:
        """By a fresh walk, which every command that downloads begins with."""
        if self.limit is None:
            return None
        with self._ledger() as ledger:
            self._walk(ledger)
            return self._free(ledger)

    def admit(self, shard: Shard, queued: Collection[Shard] = ()) -> None:
        """Raises unless a run of the shard fits beside those that are queued."""
        if self.limit and (needed := bytes_to_add(shard)):
            with self._ledger() as ledger:

                def room() -> int:
                    counted = {*ledger.promised, *(write.what for write in ledger.writes.values())}
                    ahead = sum(bytes_to_add(other) for other in queued if other.id not in counted)
                    return max(0, self._free(ledger, shard.id) - ahead)

                self._require(ledger, shard.id, needed, room)

    @contextmanager
    def writing(self, what: str, in_home: int = 0, in_output: int = 0, least: int | None = None) -> Iterator[int]:
        """Around a command's write, which waits for others that are in its way. So the caller must hold no lock.

        `in_home` is for its downloads. If `in_output` is an estimate that does not fit, `least` will do. It gives
        what was granted of that.
        """
        with self._writing(what, in_home):
            looks = 0
            while (granted := self._grant(what, in_home, in_output, least)) is None:
                looks += 1
                if looks == _LOOKS_IN_SILENCE:
                    self._project.listener.say(f"{what} waits for other work to give back its room on the disk.")
                time.sleep(_LOOK_SECONDS)
            yield granted

    @contextmanager
    def running(self, shard: Shard, size: int) -> Iterator[None]:
        """Around a large step of a run. It holds its shard's lock, so it cannot wait."""
        with self._writing(shard.id, shard.recording_bytes) if self.limit else nullcontext():
            if self.limit:
                self.extend(shard.id, size, error=OverBudgetError)
                self._for_tars = max(0, size - shard.entry.raw_member_bytes - shard.recording_bytes)
            yield

    def extend(
        self, what: str, in_home: int = 0, in_output: int = 0, error: type[OverBudgetError] = BudgetSpentError
    ) -> None:
        """Add to the write that is under way, when it has to write more than was known."""
        assert self._own_write, "call `writing` first"
        if self.limit and in_home + in_output:
            with self._ledger() as ledger:
                self._require(ledger, what, in_home + in_output, lambda: self._free(ledger, what), error)
                self._enter(ledger, what, self._by_folder(in_home, in_output))

    def try_to_extend(self, size: int) -> bool:
        """For bytes in the home that the work can do without."""
        if not self._own_write:
            return not self.limit
        try:
            with self._spending:
                self.extend(self._what, max(0, size - self._for_tars))
        except OverBudgetError:
            return False
        self._for_tars = max(0, self._for_tars - size)
        return True

    def expect_download(self, what: str, size: int) -> None:
        """Add a download that the write's price did not have."""
        self.extend(what, size, error=OverBudgetError)
        self._for_downloads += size

    def spend(self, size: int) -> None:
        """For a fetched episode or recording, whose size is known only as it arrives."""
        with self._spending:
            self.extend(self._what, max(0, size - self._for_downloads))
            self._for_downloads = max(0, self._for_downloads - size)

    def take_back(self, size: int) -> None:
        """For fetched episodes that were deleted, whose room the write's next download may use."""
        with self._spending:
            self._for_downloads += size

    def _settle(self, size: int) -> None:
        """A published recording leaves the write's room, or a walk would count it a second time."""
        with self._spending, self._ledger() as ledger:
            if write := ledger.writes.get(self._own_write):
                moved = min(size, write.sizes[_HOME])
                write.sizes[_HOME] -= moved
                ledger.sizes[_HOME] += moved
                ledger.changes += 1

    @contextmanager
    def _writing(self, what: str, for_downloads: int) -> Iterator[None]:
        self._what, self._for_downloads = what, for_downloads
        name = self._own_write = f"write-{os.urandom(8).hex()}"
        self._walked_at_change = None
        with self._lock(name):
            try:
                with self._project.trajectories.admitted_by(self.spend, self._settle):
                    yield
            finally:
                self._own_write = ""
                if self._home.takes_notes:
                    self._home.lock_path(name).unlink(missing_ok=True)

    def _grant(self, what: str, in_home: int, in_output: int, least: int | None) -> int | None:
        """None if other writes are in the way."""
        if not in_home + in_output:
            return 0
        with self._ledger() as ledger:
            if self.limit and in_home + in_output > self._free(ledger, what):
                self._walk_if_changed(ledger)
            left = self._free(ledger, what) - in_home if self.limit else in_output
            fits_disk = self._fits_disk(
                sum((w.sizes for w in ledger.writes.values()), self._by_folder(in_home, in_output))
            )
            if ledger.writes and (left < in_output or not fits_disk):
                return None
            if least is not None:
                in_output = max(least, min(left, in_output) if fits_disk else 0)
            if self.limit:
                self._require(ledger, what, in_home + in_output, lambda: self._free(ledger, what))
            for folder, size in self._by_disk(self._by_folder(in_home, in_output)).items():
                require_free_space(folder, size, what)
            self._enter(ledger, what, self._by_folder(in_home, in_output))
        return in_output

    def _by_folder(self, in_home: int, in_output: int) -> Sizes:
        return Counter({_HOME: in_home}) + Counter({self._output: in_output})

    def _by_disk(self, sizes: Mapping[str, int]) -> Counter[Path]:
        """Each disk goes by one of its folders."""
        first: dict[int, Path] = {}
        added = Counter[Path]()
        for name, size in sizes.items():
            folder = Path(name) if name else self._home.root
            added[first.setdefault(disk_of(folder), folder)] += size
        return added

    def _fits_disk(self, sizes: Sizes) -> bool:
        return all(size <= free_space(folder) for folder, size in self._by_disk(sizes).items())

    def _enter(self, ledger: _Ledger, what: str, sizes: Sizes) -> None:
        ledger.writes.setdefault(self._own_write, _Write(what=what, sizes=Counter())).sizes.update(sizes)

    def _require(
        self,
        ledger: _Ledger,
        what: str,
        needed: int,
        room: Callable[[], int],
        error: type[OverBudgetError] = OverBudgetError,
    ) -> None:
        assert self.limit
        if needed > room():
            self._walk_if_changed(ledger)
        if needed > (free := room()):
            raise error(
                f"{what} waits for disk: it needs {format_bytes(needed)} more, and {format_bytes(free)} of the "
                f"{format_bytes(self.limit)} disk budget is free. Raise DISK_BUDGET, choose fewer clips, "
                "`evict` some shards or `--retired` clips, or for `run` set KEEP=training."
            )

    def _free(self, ledger: _Ledger, what: str = "") -> int:
        """A shard's promise gives way to its own write."""
        writes = ledger.writes.values()
        folders = {_HOME, self._output, *(folder for write in writes for folder in write.sizes)}
        taken = sum(ledger.sizes[folder] for folder in folders) + sum(write.sizes.total() for write in writes)
        begun = {what, *(write.what for write in writes)}
        promised = sum(size for shard_id, size in ledger.promised.items() if shard_id not in begun)
        return max(0, (self.limit or 0) - taken - promised)

    @contextmanager
    def _ledger(self) -> Iterator[_Ledger]:
        """Locked, and saved if it was changed."""
        path = self._home.lock_path("budget.json")
        with self._lock("budget"):
            ledger = _Ledger.load_if_sound(path) or _Ledger()
            before = ledger.model_copy(deep=True)
            for name in [name for name in ledger.writes if not self._is_held(name)]:
                ledger.sizes.update(ledger.writes.pop(name).sizes)
                ledger.changes += 1
            if self.limit and (abs(time.time() - ledger.walked) > _WALK_SECONDS or self._output not in ledger.sizes):
                self._walk(ledger)
            try:
                yield ledger
            finally:
                if ledger != before and self._home.takes_notes:
                    ledger.save(path)

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        with self._home.lock(name) if self._home.takes_notes else nullcontext():
            yield

    def _is_held(self, name: str) -> bool:
        return self._home.writable and self._home.lock_path(name).exists() and self._home.is_locked(name)

    def _walk_if_changed(self, ledger: _Ledger) -> None:
        if self._walked_at_change != ledger.changes:
            self._walk(ledger)

    def _walk(self, ledger: _Ledger) -> None:
        """Staged files are left out, since their writes stand for them."""
        # Promises come first: a shard that publishes in between is counted twice rather than not at all.
        ledger.promised = dict(self._promises())
        outside = {self._output, *(folder for write in ledger.writes.values() for folder in write.sizes)} - {_HOME}
        ledger.sizes = Counter({folder: _stored_bytes(Path(folder)) for folder in outside})
        ledger.sizes[_HOME] = sum(map(_stored_bytes, self._counted_folders()))
        ledger.walked, self._walked_at_change = time.time(), ledger.changes

    def _counted_folders(self) -> list[Path]:
        """The home's own, and the output folders that lie anywhere else in it."""
        root = self._home.root.resolve()
        own = [(root / name).resolve() for name in _COUNTED]
        outputs = {folder.root.resolve() for folder in known_folders(self._home, *KINDS)}
        return own + [path for path in outputs if root in path.parents and not any(map(path.is_relative_to, own))]

    def _promises(self) -> Iterator[tuple[str, int]]:
        project = self._project
        for shard_id in project.entries.keys() & project.home.scopes():
            if not all(os.path.exists(project.home.receipt_path(shard_id, step)) for step in project.steps):
                shard = Shard(project, shard_id)
                if not shard.evicted and RESTORE not in shard.todo and Status(shard).state != "failed":
                    yield shard_id, bytes_to_add(shard)


def _stored_bytes(folder: Path) -> int:
    return tree_size(folder, but=(".partial",)) if folder.is_dir() else 0
