"""`--where` beside `--find` or a list: it is tried on the candidates once their shards have been judged."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from pointworld_assets.datasets.quota import ANY_VALUE, as_value
from pointworld_assets.datasets.rules import ShardClips
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.steps.measurement import MeasurementStep
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.foresight import is_local
from pointworld_assets.tables.sql import as_candidates, count_gaps, tables_read


class Matches(NamedTuple):
    values: dict[str, str | None]
    """The candidates that meet the condition, each with its value in the column, if it has one."""
    gaps: dict[str, int]
    """How many have no value in the user's tables that it reads."""


class Condition:
    def __init__(self, project: Project, sql: str, column: str | None = None, also_reads: str = "") -> None:
        """`column` is one of the clips' columns that a quota balances. `also_reads` is the SQL of the splits."""
        self._also_reads = also_reads
        self._project = project
        self.sql = sql
        self._column = column

    @cached_property
    def is_local(self) -> bool:
        """False if it compares clips of several episodes. It is then tried once, on all candidates together."""
        return is_local(self.sql)

    @property
    def measurements(self) -> list[str]:
        """Those that it reads and that can be taken. A shard must have their current tables first."""
        steps = map(self._project.steps.get, self._tables)
        return [step.name for step in steps if isinstance(step, MeasurementStep) and step.code]

    def on_tables(self, judged: JudgedShard) -> JudgedShard:
        """A shard that is blocked for its absent recordings has no tables, so it cannot meet a condition on those."""
        lacking = {"episodes", "views", *self.measurements}.intersection(self._tables)
        if lacking and not judged.refusal and judged.shard.held_by_gate:
            return judged._replace(refusal=f"{judged.shard.verdict.block_notice}, so it has no {min(lacking)}")
        return judged

    def decide(self, shards: Iterable[ShardClips]) -> Matches:
        tables = self._project.tables
        rows = ((judged.shard.id, clips) for judged, clips in shards if not judged.refusal)
        with as_candidates(rows) as among:
            found = clips_where(tables, self.sql, "clip_id", *filter(None, [self._column]), among=among)
            values = {row[0]: as_value(row[1]) if self._column else ANY_VALUE for row in found}
            return Matches(values, count_gaps(tables, self.sql, among))

    @property
    def _tables(self) -> list[str]:
        return tables_read(self._project.tables, f"{self._column or ''} {self.sql}\n{self._also_reads}")
