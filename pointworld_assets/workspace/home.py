"""The home, and other folders whose files are published under locks and vouched for by receipts.

Work is grouped in scopes (a shard, or `release`), each with one lock, and in steps, each with one receipt.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import Field

from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import Outputs, Staging, clear_staging, digest_value, names_in
from pointworld_assets.workspace.records import HOME_FORMAT, Model, Record
from pointworld_assets.workspace.settings import Settings, load_settings

Inputs = dict[str, Any]
"""Everything that shapes a step's result, by the name that a person is told when it changes."""

_RUN = "run-"
BACKUP = "spare"

Facts = TypeVar("Facts", bound=Model)
WDS = "wds"
RETIRED = "retired"
UPLOADS = "uploads"
DATA_FOLDERS = ("droid", WDS, "tables", "scans", "trajectories", "snapshots", RETIRED, UPLOADS)
_OWN_FOLDERS = (*DATA_FOLDERS, "release", "receipts", "elsewhere", "staging", "locks", "dagster")


class Addition(Model):
    """Files that joined a step's outputs after it was published."""

    version: str | None
    """A digest of what they were made from. None if they are to be made again."""
    gaps: dict[str, int]
    """How many samples they have nothing for, by cause."""


class Receipt(Record):
    format: int = HOME_FORMAT
    inputs: Inputs
    outputs: Outputs
    version: str
    facts: dict[str, Any]
    time: datetime
    run_id: str | None = None
    void: str | None = None
    """Why the outputs can no longer be trusted."""
    added: Addition | None = Field(default=None, exclude_if=lambda added: not added)

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.outputs.values())

    def facts_as(self, kind: type[Facts]) -> Facts:
        return kind.model_validate(self.facts)

    def with_facts(self, facts: Model) -> "Receipt":
        return self.model_copy(update={"facts": facts.stored()})


class Store:
    def __init__(self, root: Path, bookkeeping: Path | None = None) -> None:
        self.root = root
        self.bookkeeping = bookkeeping or root
        self.receipts = self.bookkeeping / "receipts"

    @cached_property
    def writable(self) -> bool:
        return os.access(self.bookkeeping, os.W_OK, effective_ids=True) or not self.bookkeeping.exists()

    @property
    def address(self) -> str:
        """Where people find it."""
        return str(self.root)

    def holds(self, name: str) -> bool:
        return (self.root / name).exists()

    def on_disk(self, name: str) -> Path:
        """A small file's path. A store that is elsewhere fetches the file first."""
        return self.root / name

    def lock_path(self, scope: str) -> Path:
        return self.bookkeeping / "locks" / scope

    def _lock(self, scope: str) -> FileLock:
        return FileLock(self.lock_path(scope), is_singleton=True)

    @contextmanager
    def lock(self, scope: str) -> Iterator[None]:
        """Wait for the scope's lock. It is re-entrant, and a killed holder releases it. Readers take none."""
        with self._lock(scope) if self.writable else nullcontext():
            yield

    @contextmanager
    def lock_if_free(self, scope: str, or_ours: bool = False) -> Iterator[bool]:
        lock = self._lock(scope)
        try:
            lock.acquire(blocking=False)
        except (Timeout, PermissionError):
            yield False
            return
        try:
            yield or_ours or lock.lock_counter == 1
        finally:
            lock.release()

    def is_locked(self, scope: str) -> bool:
        with self.lock_if_free(scope) as free:
            return not free

    @contextmanager
    def running(self, run_id: str) -> Iterator[None]:
        """Hold a run's lock. Its file goes with the outermost holder, so one that nobody holds marks a kill."""
        with self._lock(_RUN + run_id) as lock:
            try:
                yield
            finally:
                if lock.lock_counter == 1:
                    self.forget_run(run_id)

    def run_locks(self) -> dict[str, bool]:
        """For each run that has a lock file, whether a process still holds it."""
        scopes = [path.name for path in self.bookkeeping.glob(f"locks/{_RUN}*")]
        return {scope.removeprefix(_RUN): self.is_locked(scope) for scope in scopes}

    def forget_run(self, run_id: str) -> None:
        self.lock_path(_RUN + run_id).unlink(missing_ok=True)

    @contextmanager
    def staging(self, scope: str, purpose: str = "outputs") -> Iterator[Staging]:
        with self.lock(scope), self._staging(self.bookkeeping / "staging" / f"{scope}.{purpose}") as staging:
            yield staging

    def write(self, scope: str, name: str, content: bytes) -> None:
        """Atomically write a file that no receipt lists, under the scope's lock."""
        with self.staging(scope, "a-record") as staging:  # No step can have this name.
            staging.write(name, content)
            staging.publish()

    def _staging(self, folder: Path) -> Staging:
        return Staging(self.root, folder)

    def sweep(self) -> None:
        """Remove what killed processes left."""
        for folder in list(self.bookkeeping.glob("staging/*.*")):
            scope = folder.name.rpartition(".")[0]
            if self.lock_path(scope).is_file():  # Any other folder is the user's.
                with self.lock_if_free(scope) as free:
                    if free:
                        clear_staging(folder)

    def receipt_path(self, scope: str, step: str) -> str:
        return f"{self.receipts}/{scope}/{step}.json"

    def scopes(self) -> list[str]:
        return names_in(self.receipts) if self.receipts.is_dir() else []

    def steps(self, scope: str) -> list[str]:
        """The steps that have a receipt. Other records of a scope have a dot in their names."""
        return [path.stem for path in sorted((self.receipts / scope).glob("*.json")) if "." not in path.stem]

    def receipt(self, scope: str, step: str) -> Receipt | None:
        receipt = Receipt.load_if_sound(self.receipt_path(scope, step))
        return receipt or Receipt.load_if_sound(self._backup_path(scope, step))

    def all_receipts(self, but: str = "") -> list[Receipt | None]:
        """The receipts of all scopes, leaving out the scope that `but` names. A damaged receipt is None."""
        return [self.receipt(scope, step) for scope in self.scopes() if scope != but for step in self.steps(scope)]

    def back_up(self, scope: str, step: str) -> None:
        """Keep a backup copy of a receipt. If one of the two is damaged, this restores it from the other."""
        backup = self._backup_path(scope, step)
        with suppress(FileNotFoundError):
            if backup.read_bytes() == Path(self.receipt_path(scope, step)).read_bytes():
                return
        with self.lock_if_free(scope, or_ours=True) as free:
            if free and (receipt := self.receipt(scope, step)):
                self._write_record(scope, step, receipt)
                self._write_record(scope, f"{BACKUP}/{step}", receipt)

    def _backup_path(self, scope: str, step: str) -> Path:
        return Path(self.receipt_path(scope, f"{BACKUP}/{step}"))

    def save_record(self, scope: str, name: str, record: Record) -> None:
        backup = self._backup_path(scope, name)
        if backup.exists() and Receipt.load_if_sound(self.receipt_path(scope, name)):
            backup.unlink()  # First, so that a kill leaves no backup of an older receipt.
        self._write_record(scope, name, record)
        backup.unlink(missing_ok=True)

    def _write_record(self, scope: str, name: str, record: Record) -> None:
        self.write(scope, os.path.relpath(self.receipt_path(scope, name), self.root), record.to_bytes())

    def publish(
        self,
        scope: str,
        step: str,
        staging: Staging,
        inputs: Inputs,
        facts: Model | None = None,
        *,
        owns: Iterable[str] = (),
        kept_outputs: Collection[str] = (),
        version: str | None = None,
        run_id: str | None = None,
    ) -> Receipt:
        """Replace a step's outputs, receipt last. `owns` are globs for all it may have written before.

        Old outputs that are not replaced are removed, unless they are in `kept_outputs`.
        """
        staging.sync()
        receipt = Receipt(
            inputs=inputs,
            outputs=staging.outputs,
            version=version or digest_value(staging.outputs),
            facts=facts.stored() if facts else {},
            time=datetime.now(UTC),
            run_id=run_id,
        )
        previous = self.receipt(scope, step)
        if files := (previous.outputs if previous else {}) | staging.outputs:
            # Names the old files and the new, so that a kill orphans neither.
            meanwhile = receipt.model_copy(update={"outputs": files, "void": "its replacement was interrupted"})
            self.save_record(scope, step, meanwhile)
        staging.publish()
        self._remove(scope, step, owns, keep={*staging.outputs, *kept_outputs})
        self.save_record(scope, step, receipt)
        return receipt

    def void(self, scope: str, step: str, reason: str) -> None:
        with self.lock(scope):
            if receipt := self.receipt(scope, step):
                self.save_record(scope, step, receipt.model_copy(update={"void": reason}))

    def withdraw(self, scope: str, step: str, owns: Iterable[str] = ()) -> None:
        with self.lock(scope):
            self.void(scope, step, "its withdrawal was interrupted")
            self._remove(scope, step, owns, keep=set())
            self.forget(scope, step)

    def forget(self, scope: str, step: str) -> None:
        """Delete a receipt alone."""
        self._backup_path(scope, step).unlink(missing_ok=True)
        self.delete(os.path.relpath(self.receipt_path(scope, step), self.root))

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def why_lost(self, receipt: Receipt) -> str | None:
        """Names an output that is gone or has another size. Only `verify` reads their bytes."""
        root = str(self.root)
        for name, (size, _) in receipt.outputs.items():
            with suppress(OSError):
                if os.stat(f"{root}/{name}").st_size == size:
                    continue
            return f"{name} is missing or has the wrong size"
        return None

    def why_unsound(self, receipt: Receipt | None) -> str | None:
        """None if the receipt's outputs can be trusted, whatever they were made from."""
        return receipt.void or self.why_lost(receipt) if receipt else "a receipt is damaged"

    def why_outdated(self, receipt: Receipt | None, inputs: Inputs, check_outputs: bool = True) -> str | None:
        """None if the receipt is current for these inputs."""
        if receipt is None:
            return "not made yet"
        if receipt.void:
            return receipt.void
        if receipt.inputs != inputs:
            changed = sorted(key for key in inputs | receipt.inputs if inputs.get(key) != receipt.inputs.get(key))
            return f"{', '.join(changed)} changed"
        return self.why_lost(receipt) if check_outputs else None

    def _remove(self, scope: str, step: str, owns: Iterable[str], keep: set[str]) -> None:
        previous = self.receipt(scope, step)
        names = set(previous.outputs if previous else ())
        names.update(name for pattern in owns for name in self._matching(pattern))
        for name in sorted(names - keep):
            self.delete(name)

    def _matching(self, pattern: str) -> list[str]:
        return [str(path.relative_to(self.root)) for path in self.root.glob(pattern)]


def table_name(table: str, part: str) -> str:
    return f"tables/{table}/{part}.parquet"


class Home(Store):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.home)
        self.settings = settings

    @classmethod
    def open(cls, folder: Path | str | None = None, **flags: object) -> "Home":
        return cls(load_settings(home=folder, **flags))

    def refuse_as_output(self, path: Path) -> None:
        for name in _OWN_FOLDERS:
            if path.resolve().is_relative_to((self.root / name).resolve()):
                raise UsageError(f"{path} is in {name}/, which the home manages itself. Write to another place.")

    @property
    def takes_notes(self) -> bool:
        """Whether it exists and may be written. A command that only copies between folders makes no home."""
        return self.receipts.is_dir() and self.writable

    def table_files(self, table: str) -> list[Path]:
        return sorted(self.root.glob(table_name(table, "[!.]*")), key=str)
