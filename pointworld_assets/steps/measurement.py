"""A user's measurement as a step, with a table of its name. Also lists and drops all of the user's tables."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.stored import GATE, SCAN, forget_learned, learned_name
from pointworld_assets.engine.access import open_clips
from pointworld_assets.engine.failures import forget_attempt, lift_hold
from pointworld_assets.engine.materialize import withdraw
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, Job, Shown, Step, StepResult
from pointworld_assets.steps.clips import ClipsStep, lacks_clips
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.sql import query
from pointworld_assets.tables.user_table import (
    EDITED,
    RECORD,
    REVIEWS,
    TABLES_SCOPE,
    UserTable,
    as_written,
    code_digest_now,
    entry_of,
    record_path,
    require_no_clash,
    short_origin,
    stored_versions,
    user_tables,
)
from pointworld_assets.user_tables.loading import load_measurements
from pointworld_assets.user_tables.measurements import Measurement
from pointworld_assets.workspace.errors import EditedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Home, Inputs, Receipt, table_name
from pointworld_assets.workspace.records import Model, Record


class MeasuredFacts(Model):
    rows: int
    passed_by: int = 0
    """Clips that the split excludes and that were no longer on disk."""
    selection: str = ""
    code_digest: str | None = None
    """Of the code that gave the rows."""


class LearnedRows(Record):
    """What a measurement gave for clips as they passed through, before the gate had judged their whole shard."""

    rows: dict[str, Row]
    trajectory_rows: dict[str, list[int] | None]
    """What the measurement was told of each clip. A row is void if the gate says otherwise."""


class MeasurementStep(Step[MeasuredFacts]):
    """Without `code` it tells what is stale, and is withdrawn with a blocked shard, but cannot be taken.

    One that is not `active` has left the setting: its rows stay, and no more are due.
    """

    facts = MeasuredFacts
    reads = (ClipsStep.name,)
    reads_clips = True
    is_measurement = True

    def __init__(
        self, own: UserTable, code: Measurement | None = None, active: bool = True, code_digest: str | None = None
    ) -> None:
        self.name, self.code_version = own.name, own.version
        self.asset = Asset(own.table.description, "own", "python", own.table) if active else None
        self.own = own
        self.code = code
        self._code_digest = code_digest

    @property
    def source_code(self) -> Callable[..., object]:
        return self.code.function if self.code else self.build

    def inputs(self, shard: Shard) -> Inputs:
        judged = shard.receipts[ClipsStep.name].inputs
        shaping = {name: judged[name] for name in (SCAN, GATE, "ALLOW_UNVERIFIED")}
        return shaping | {"flows files": shard.flows_version, "columns": self.own.columns}

    def build(self, job: Job) -> StepResult[MeasuredFacts]:
        shard, source = job.shard, ClipSource(job.shard)
        usable = {row["clip_id"]: row["split"] for row in shard.table("clips") if row["usable"]}
        excluded = [clip_id for clip_id, split in usable.items() if split == "excluded"]
        passed_by = set(source.missing(excluded)) - self.learned(shard, shard.table(GATE)).keys()
        rows = self.measure(shard, source, [clip_id for clip_id in usable if clip_id not in passed_by])
        job.stage_table(self.own.table, rows)
        selection = ClipsStep().facts_of(shard).selection
        facts = MeasuredFacts(
            rows=len(rows), passed_by=len(passed_by), selection=selection, code_digest=self._code_digest
        )
        return StepResult(facts, digest_value([self.code_version, job.staging.outputs]))

    def measure(self, shard: Shard, source: ClipSource, clip_ids: list[str]) -> list[Row]:
        rows, total = self.learned(shard, shard.table(GATE)), shard.entry.raw_member_bytes
        unmeasured = [clip_id for clip_id in clip_ids if clip_id not in rows]
        self.require_one_definition(shard.home)
        for done, clip in enumerate(open_clips(shard, source, unmeasured), 1):
            if not self.code:
                raise UsageError(f"The code of {self.name} is not loaded. Name {self.own.origin} in MEASUREMENTS.")
            rows[clip.id] = self.code.row(clip)
            shard.project.progress(f"{shard.id} {self.name}")(total * done // len(unmeasured), total)
        return [rows[clip_id] for clip_id in clip_ids]

    def from_other_code(self, home: Home) -> dict[str, Receipt]:
        """By shard, the receipts of values that have this version and came from other code."""
        receipts = ((path.stem, home.receipt(path.stem, self.name)) for path in self.own.files(home))
        return {
            shard_id: receipt
            for shard_id, receipt in (receipts if self._code_digest else ())
            if receipt
            and receipt.inputs["code version"] == self.code_version
            and receipt.inputs["columns"] == self.own.columns
            and receipt.facts.get("code_digest") not in (None, self._code_digest)
        }

    def require_one_definition(self, home: Home) -> None:
        """Before measuring, and before a download that would measure."""
        if count := sum(receipt.facts["rows"] for receipt in self.from_other_code(home).values()):
            raise EditedError(f"{count} {EDITED.format(self.name)}.")

    def confirm(self, home: Home) -> int:
        """Take the stored values for those of the present code. Returns how many there are."""
        count = 0
        for shard_id in self.from_other_code(home):
            with home.lock(shard_id):
                if receipt := home.receipt(shard_id, self.name):
                    facts = receipt.facts_as(MeasuredFacts).model_copy(update={"code_digest": self._code_digest})
                    home.save_record(shard_id, self.name, receipt.with_facts(facts))
                    home.back_up(shard_id, self.name)
                    count += facts.rows
        for scope in home.scopes() if count else ():
            forget_attempt(home, scope, self.name)
        lift_hold(home, self.name)
        return count

    def learned_name(self, shard: Shard) -> str:
        return learned_name(shard.id, self.name, [shard.entry.digest, self.code_version, self.own.columns])

    def learned(self, shard: Shard, alignment: list[Row]) -> dict[str, Row]:
        """The rows that a download has left, as far as they hold under this verdict."""
        if not (learned := LearnedRows.load_if_sound(shard.home.root / self.learned_name(shard))):
            return {}
        judged = {row["clip_id"]: row["trajectory_rows"] for row in alignment}
        return {c: row for c, row in learned.rows.items() if learned.trajectory_rows[c] == judged.get(c)}

    def files(self, shard_id: str) -> list[str]:
        return [table_name(self.name, shard_id)]

    def show(self, shard: Shard) -> Shown:
        return {"version": shard.receipts[self.name].inputs["code version"], "code": self.own.origin}

    def notes(self, shard: Shard) -> dict[str, int]:
        facts = self.facts_of(shard)
        is_edited = self._code_digest and facts.code_digest not in (None, self._code_digest)
        return {
            f"clips that SPLIT excludes were not on disk, and lack {self.name}": facts.passed_by,
            EDITED.format(self.name): facts.rows if is_edited and not shard.why_outdated(self.name) else 0,
        }

    def is_due(self, shard: Shard) -> bool:
        return self.asset is not None

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        facts = self.facts_of(shard)
        if facts.passed_by and facts.selection != ClipsStep().facts_of(shard).selection:
            return "SPLIT changed"
        return shard.home.why_lost(receipt)

    def needs_download(self, shard: Shard) -> bool:
        return lacks_clips(shard, self.name, partial(ClipSource, shard), partial(self.learned, shard))


def load_steps(home: Home) -> dict[str, MeasurementStep]:
    """Runs the user's code."""
    steps: dict[str, MeasurementStep] = {}
    for entry in home.settings.measurements:
        loaded = load_measurements(entry)
        for code in loaded.measurements:
            if code.name in steps:
                origins = f"{steps[code.name].own.origin} and {entry}"
                raise UsageError(f"Two measurements are named {code.name}, in {origins}.")
            own = UserTable(
                name=code.name,
                kind="measurement",
                columns=code.columns,
                version=code.version,
                origin=short_origin(home, entry),
                description=inspect.getdoc(code.function) or "",
            )
            steps[code.name] = MeasurementStep(own, code, code_digest=loaded.code.digest)
    declared = user_tables(home).values()
    for step in steps.values():
        require_no_clash(step.own, declared)
    return steps


def declare(home: Home, steps: Iterable[MeasurementStep]) -> None:
    """Lets the commands that load no code know the tables."""
    for own in (step.own for step in steps if home.writable):
        if UserTable.load_if_sound(record_path(home, own.name)) != own:
            with home.lock(TABLES_SCOPE):
                own.save(record_path(home, own.name))


def declared_steps(home: Home, active: bool) -> dict[str, MeasurementStep]:
    """Runs none of the user's code. With `active`, those whose file or module is still in the setting are due."""
    steps = {}
    for own in (own for own in user_tables(home).values() if own.kind == "measurement"):
        steps[own.name] = MeasurementStep(
            as_written(home, own), active=active and bool(entry_of(home, own)), code_digest=code_digest_now(home, own)
        )
    return steps


def list_tables(project: Project) -> list[dict[str, Any]]:
    return [
        own.model_dump(include={"name", "kind", "key", "columns", "version", "origin"})
        | {"rows": query(project.tables, f'SELECT count(*) FROM "{own.name}"')[1][0][0]}
        for own in project.tables.own.values()
    ]


def require_measurable(project: Project, shards: Iterable[Shard]) -> None:
    """Raises if work on these shards would add values of an edited measurement to its old ones."""
    shards = list(shards)
    for step in (step for step in project.steps.values() if isinstance(step, MeasurementStep)):
        if any(step.name in shard.due and shard.why_outdated(step.name) for shard in shards):
            step.require_one_definition(project.home)


def confirm_values(project: Project, name: str) -> int:
    step = project.steps.get(name)
    if not isinstance(step, MeasurementStep) or not entry_of(project.home, step.own):
        raise UsageError(f"MEASUREMENTS has no measurement named {name!r}. `pointworld-assets table list` lists them.")
    return step.confirm(project.home)


def drop_table(project: Project, name: str) -> None:
    """Subsets and snapshots that were made with it stay as they are."""
    home, step = project.home, project.steps.get(name)
    has_lost_its_record = name == REVIEWS and stored_versions(home, name)
    if name not in {path.parent.name for path in home.root.glob(f"tables/*/{RECORD}")} and not has_lost_its_record:
        raise PointWorldError(f"You have no table named {name!r}. `pointworld-assets table list` lists them.")
    if step and step.asset:
        origin = project.tables.own[name].origin
        raise UsageError(
            f"{name} is a measurement, which the next run would make again. Take {origin} out of MEASUREMENTS first, "
            "or add --measurements none."
        )
    for scope in home.scopes() if step else ():
        if step and scope.startswith("shard-"):
            withdraw(home, scope, [step])
            forget_attempt(home, scope, name)
            forget_learned(home, scope, name)
    with home.lock(TABLES_SCOPE):
        record_path(home, name).unlink(missing_ok=True)
        for path in stored_versions(home, name):
            path.unlink()
        with suppress(OSError):
            record_path(home, name).parent.rmdir()
