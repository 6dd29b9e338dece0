"""`--where` beside `--find`: a condition that is tried on the candidates once their shards have been judged."""

import tempfile
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.stored import GATE
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.steps.measurement import MeasurementStep
from pointworld_assets.subsets.quota import ANY_VALUE, as_value
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.rows import camera_rows, gated_rows
from pointworld_assets.tables.schemas import Row, Table
from pointworld_assets.tables.sql import clips_where, count_gaps, is_local, names_in
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.tables.user_table import UserTable, tables_named


class Candidates(NamedTuple):
    judged: JudgedShard
    uuids: Collection[str]
    measured: Mapping[str, list[Row]]
    """Their rows of the measurements that the catalog lacks for this shard."""


class Outcome(NamedTuple):
    matching: dict[str, str]
    """The candidates that meet the condition, each with its value in the column."""
    gaps: dict[str, int]
    """How many have no value in the user's tables that it reads."""


class Condition:
    def __init__(self, project: Project, sql: str, column: str | None = None) -> None:
        """`column` is one of the clips' columns that a quota balances."""
        self._project = project
        self.sql = sql
        self._column = column

    @cached_property
    def is_local(self) -> bool:
        """False if it compares clips of several episodes. It is then tried once, over the whole catalog."""
        return is_local(self.sql)

    def unmeasured(self, judged: JudgedShard) -> list[MeasurementStep]:
        """The measurements that it reads and that are not current for the shard."""
        named = (
            tables_named(self._project.tables.own, names_in(f"{self._column or ''} {self.sql}"))
            if not judged.refusal
            else []
        )
        steps = (self._project.steps.get(own.name) for own in named)
        return [s for s in steps if isinstance(s, MeasurementStep) and s.code and judged.shard.why_outdated(s.name)]

    def decide(self, shards: Iterable[Candidates]) -> Outcome:
        with tempfile.TemporaryDirectory() as scratch:
            tables, among = _Catalog(self._project.tables, Path(scratch), whole=not self.is_local), []
            for judged, uuids, measured in (candidates for candidates in shards if not candidates.judged.refusal):
                tables.add_shard(judged.shard.id, self._rows_not_stored(judged, measured))
                among.append(tables.write(f"candidates-{judged.shard.id}", "clips", judged.clips(uuids)))
            rows = clips_where(tables, self.sql, "clip_id", *filter(None, [self._column]), among=among)
            matching = {row[0]: as_value(row[1]) if self._column else ANY_VALUE for row in rows}
            return Outcome(matching, count_gaps(tables, self.sql, among))

    def _rows_not_stored(self, judged: JudgedShard, measured: Mapping[str, list[Row]]) -> dict[str, list[Row]]:
        """A shard has no tables if most of its recordings are absent, or if the home cannot be written."""
        project, shard = self._project, judged.shard
        if not shard.why_outdated("clips"):
            return dict(measured)
        cameras, _ = camera_rows(project.home.root, shard.id, shard.entry.episodes)
        rows = gated_rows(shard.id, shard.scan, judged.alignment, cameras, project.fetch_split(), shard.settings)
        return {**rows, "cameras": cameras, GATE: judged.alignment, **measured}


class _Catalog(Tables):
    """The home's tables, with rows that it does not store. Unless it is `whole`, it has only the added shards."""

    def __init__(self, base: Tables, scratch: Path, whole: bool) -> None:
        super().__init__()
        self._base = base
        self._scratch = scratch
        self._whole = whole
        self._added: dict[str, dict[str, Path]] = {}

    def add_shard(self, shard_id: str, rows: Mapping[str, list[Row]]) -> None:
        self._added[shard_id] = {table: self.write(f"{table}-{shard_id}", table, rows[table]) for table in rows}

    def write(self, name: str, table: str, rows: list[Row]) -> Path:
        declared: str | Table = self.own[table].table if table in self.own else table
        (self._scratch / name).write_bytes(encode_table(declared, rows))
        return self._scratch / name

    def files(self, table: str) -> list[Path]:
        found = {path.stem: path for path in self._base.files(table)}
        found |= {shard_id: added[table] for shard_id, added in self._added.items() if table in added}
        seen = (part for part in sorted(found) if self._whole or part in self._added or not part.startswith("shard-"))
        return [found[part] for part in seen]

    @property
    def own(self) -> Mapping[str, UserTable]:
        return self._base.own

    def prepare(self, columns: Collection[str]) -> None:
        self._base.prepare(columns)

    def state_of(self, shard_id: str) -> str | None:
        return self._base.state_of(shard_id)

    def test_clips_of(self, uuid: str) -> int | None:
        return self._base.test_clips_of(uuid)
