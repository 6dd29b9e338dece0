"""The disk budget, shared by all the processes that write to a home.

They share a ledger, so that the home need not be walked for each shard. The ledger records additions and may miss
deletions, so the home is walked again before any work is refused.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field

from pointworld_assets.clips.stored import EXPORT, RESTORE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.workspace.errors import PointWorldError, RepeatingError
from pointworld_assets.workspace.files import Meter, tree_size
from pointworld_assets.workspace.home import DATA_FOLDERS, Home
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import format_bytes

_COUNTED = (*DATA_FOLDERS, "subsets", "mixtures")
_HOME = ""
_WALK_SECONDS = 900
_LOOK_SECONDS = 0.2
_LOOKS_IN_SILENCE = 300
_MOST_SLACK = 64_000_000


class OverBudgetError(PointWorldError):
    """The work has to wait for room. That is no failure."""


class BudgetSpentError(OverBudgetError, RepeatingError):
    """Work that had begun took more than its estimate, and there is no more room."""


class _Ledger(Record):
    sizes: dict[str, int] = Field(default_factory=dict)
    """The most that the home takes, and each output folder outside it."""
    promised: dict[str, int] = Field(default_factory=dict)
    """What the remaining steps of a run will add, by shard."""
    claims: dict[str, tuple[int, str]] = Field(default_factory=dict)
    """The room that a command has reserved, and its output folder, by the name of a lock that it holds."""
    walked: float = 0
    changes: int = 0


def bytes_to_add(shard: Shard) -> int:
    """About what a run of the shard adds."""
    exports = EXPORT in shard.todo and EXPORT not in shard.receipts
    restores = (RESTORE in shard.todo or shard.needs_download) and not shard.settings.restored
    return int(shard.entry.raw_member_bytes * (exports * shard.entry.tar_growth + restores)) + shard.recording_bytes


class Budget:
    """`output` counts although it may lie outside the home. `ledger_home` is for a user who may only read the home."""

    def __init__(self, project: Project, output: Path | None = None, ledger_home: Home | None = None) -> None:
        self._project = project
        self._store = ledger_home or project.home
        self.limit = project.settings.disk_budget
        inside = output and any(output.absolute().is_relative_to(project.home.root / name) for name in _COUNTED)
        self.output = str(output.absolute()) if output and not inside else _HOME
        self._walked_at_change: int | None = None

    def room(self) -> int | None:
        """By a fresh walk, which every command that downloads begins with."""
        if self.limit is None:
            return None
        with self.ledger() as ledger:
            self._walk(ledger)
            return self._free(ledger)

    def admit(self, shard: Shard, queued: Collection[Shard] = ()) -> None:
        """Raises unless a run of the shard fits beside those that are queued."""
        if self.limit and (needed := bytes_to_add(shard)):
            with self.ledger() as ledger:

                def ahead() -> int:
                    waiting = sum(bytes_to_add(other) for other in queued if other.id not in ledger.promised)
                    return waiting - ledger.promised.get(shard.id, 0)

                self.require(ledger, shard.id, needed, ahead)

    @contextmanager
    def promising(self, shard: Shard) -> Iterator[None]:
        """Around the start of a run's download or export. The promise lasts as long as the shard has steps to take."""
        if not self.limit:
            yield
            return
        with self._store.lock("budget"):
            self.admit(shard)
            with self.ledger() as ledger:
                ledger.promised[shard.id] = bytes_to_add(shard)
            yield

    @contextmanager
    def metering(self, shard: Shard) -> Iterator[Meter]:
        """Gives the meter for a run's step. It may write what was promised, and beyond that what is free."""
        with self.reserve(shard.id) as claim:
            claim.promised = bytes_to_add(shard) if self.limit else 0
            yield claim.in_home

    @contextmanager
    def reserve(self, what: str, least: int = 0, likely: int = 0) -> Iterator["Claim"]:
        """Room for a command's work. It waits for other commands' claims, so the caller must hold no shard's lock."""
        claim = Claim(self, what)
        if not self.limit:
            yield claim
            return
        with self._store.lock(claim.name):
            try:
                for look in itertools.count():
                    if self._grant(claim, least, max(least, likely)):
                        break
                    if look == _LOOKS_IN_SILENCE:
                        self._project.listener.say(f"{what} waits for other work to give back its part of DISK_BUDGET.")
                    time.sleep(_LOOK_SECONDS)
                yield claim
            finally:
                self._store.lock_path(claim.name).unlink(missing_ok=True)

    @contextmanager
    def ledger(self) -> Iterator[_Ledger]:
        """Locked, and saved if it was changed."""
        path = self._store.lock_path("budget.json")
        with self._store.lock("budget"):
            ledger = _Ledger.load_if_sound(path) or _Ledger()
            before = ledger.model_copy(deep=True)
            ledger.claims = {name: claim for name, claim in ledger.claims.items() if self._is_held(name)}
            ledger.changes += ledger.claims != before.claims
            if abs(time.time() - ledger.walked) > _WALK_SECONDS or self.output not in ledger.sizes:
                self._walk(ledger)
            try:
                yield ledger
            finally:
                if ledger != before and self._store.writable:
                    ledger.save(path)

    def require(
        self,
        ledger: _Ledger,
        what: str,
        needed: int,
        ahead: Callable[[], int] = int,
        error: type[OverBudgetError] = OverBudgetError,
    ) -> int:
        """Returns the room that is left besides."""
        assert self.limit
        if needed > self._free(ledger, ahead()) and self._walked_at_change != ledger.changes:
            self._walk(ledger)
        if needed > (free := self._free(ledger, ahead())):
            raise error(
                f"{what} waits for disk: it needs {format_bytes(needed)} more, and {format_bytes(free)} of the "
                f"{format_bytes(self.limit)} disk budget is free. "
                "Raise DISK_BUDGET, choose fewer clips, `evict` some shards, or for `run` set KEEP=training."
            )
        return free - needed

    def _grant(self, claim: "Claim", least: int, likely: int) -> bool:
        with self.ledger() as ledger:
            claimed = sum(size for size, _ in ledger.claims.values())
            if likely > self._free(ledger) and claimed:
                return False
            claim.reserved = min(likely, least + self.require(ledger, claim.what, least))
            claim.enter_in(ledger)
        return True

    def _free(self, ledger: _Ledger, ahead: int = 0) -> int:
        folders = {_HOME, self.output, *(folder for _, folder in ledger.claims.values())}
        stored = sum(ledger.sizes.get(folder, 0) for folder in folders)
        claimed = sum(size for size, _ in ledger.claims.values())
        return max(0, (self.limit or 0) - stored - claimed - sum(ledger.promised.values()) - ahead)

    def _is_held(self, name: str) -> bool:
        return self._store.lock_path(name).exists() and (not self._store.writable or self._store.is_locked(name))

    def _walk(self, ledger: _Ledger) -> None:
        """Staged files are left out, since claims and promises stand for them."""
        root, staged = self._project.home.root, (".partial",)
        # Promises come first: a shard that publishes in between is counted twice rather than not at all.
        ledger.promised = dict(self._promises(ledger.promised))
        outside = {self.output, *(folder for _, folder in ledger.claims.values())} - {_HOME}
        ledger.sizes = {folder: tree_size(folder, staged) if os.path.isdir(folder) else 0 for folder in outside}
        ledger.sizes[_HOME] = sum(tree_size(root / name, staged) for name in _COUNTED)
        ledger.walked, self._walked_at_change = time.time(), ledger.changes

    def _promises(self, earlier: Collection[str]) -> Iterator[tuple[str, int]]:
        project = self._project
        for shard_id in project.entries.keys() & project.home.scopes():
            if not all(os.path.exists(project.home.receipt_path(shard_id, step)) for step in project.steps):
                status = Status(shard := Shard(project, shard_id))
                running = shard_id in earlier and status.state == "running"
                if running or (not shard.evicted and RESTORE not in shard.todo and status.state != "failed"):
                    yield shard_id, bytes_to_add(shard)


class Claim:
    """Reserved room. It grows when the work takes more than its estimate, as far as the budget allows."""

    def __init__(self, budget: Budget, what: str) -> None:
        self.what = what
        self.name = f"claim-{os.urandom(8).hex()}"
        self.reserved = 0
        self.promised = 0
        """Further room, which the ledger holds for the shard's run."""
        self._budget = budget
        self._staged = 0
        self._counting = threading.RLock()  # Recordings are written by other threads, beside their shard.
        self.in_home, self.in_output = (
            _FolderMeter(self, folder) if budget.limit else Meter() for folder in (_HOME, budget.output)
        )

    def make_room(self, size: int, error: type[OverBudgetError] = OverBudgetError) -> None:
        """Raises unless so much more can be written."""
        with self._counting:
            if self._budget.limit and (lacking := self._staged + size - self.reserved - self.promised) > 0:
                with self._budget.ledger() as ledger:
                    left = self._budget.require(ledger, self.what, lacking, error=error)
                    self.reserved += lacking + min(_MOST_SLACK, left // 8)  # The slack spares a lock for each write.
                    self.enter_in(ledger)

    def stage(self, size: int) -> None:
        with self._counting:
            self._staged += size
            if size > 0:
                self.make_room(0, BudgetSpentError)

    def store(self, folder: str, size: int) -> None:
        with self._counting, self._budget.ledger() as ledger:
            ledger.sizes[folder] += size
            added = max(size, 0)
            of_promise = min(added, self.promised)
            self._staged -= added
            self.promised -= of_promise
            self.reserved = max(0, self.reserved - (added - of_promise))
            self.enter_in(ledger)

    def enter_in(self, ledger: _Ledger) -> None:
        ledger.claims[self.name] = (self.reserved, self._budget.output)
        ledger.changes += 1


class _FolderMeter(Meter):
    def __init__(self, claim: Claim, folder: str) -> None:
        self._claim = claim
        self._folder = folder

    def count(self, size: int) -> None:
        self._claim.stage(size)

    def keep(self, size: int) -> None:
        self._claim.store(self._folder, size)
