"""What a step declares. The engine, the Dagster assets and the commands work from this alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.schemas import Row, Table
from pointworld_assets.workspace.files import Staging
from pointworld_assets.workspace.home import Inputs, Receipt, table_name
from pointworld_assets.workspace.records import Model

F = TypeVar("F", bound=Model)


class Rows(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Iterable[object]]


class Picture(NamedTuple):
    png: bytes


Shown = dict[str, str | int | float | Rows | Picture | None]
"""What the UI shows, by label."""


class Check(NamedTuple):
    name: str
    description: str
    blocking: bool = False


class Finding(NamedTuple):
    check: Check
    passed: bool
    description: str
    shown: Shown


def warning(check: Check, count: int, meaning: str, examples: Iterable[Iterable[object]]) -> Finding:
    shown: Shown = {"count": count, "examples": Rows(["what", "why"], examples)}
    return Finding(check, not count, f"{count} {meaning}" if count else "Passed.", shown)


class Asset(NamedTuple):
    description: str
    group: str
    kind: str
    table: Table | None = None
    """The UI shows this table's schema and first rows."""
    after: str | None = None
    """The asset that it follows in the graph, if it reads no step."""


@dataclass
class StepResult(Generic[F]):
    facts: F
    version: str | None = None
    """The data version, where it is not the digest of the outputs."""
    refused: set[str] = field(default_factory=set)
    """Clips to take out of everything behind the gate, before this result is published."""
    blocks: bool = False
    """The steps behind the gate are withdrawn in any case."""
    kept_outputs: Collection[str] = ()
    """Old outputs that stay although they are not replaced."""


Labeller = Callable[[EpisodeScan, list[Row]], Mapping[str, str | None]]
"""Takes an episode's outline and its expected rows of `alignment`. Gives the clips to keep, each with the split that it
is expected to have, or None if it is not expected in the output."""


class FetchOrder(NamedTuple):
    """What is to be kept of a shard that is downloaded."""

    episodes: Collection[str]
    owner: str
    """Marks the files that wait for the command."""
    labeller: Labeller | None = None
    """With one, clips of the episodes wait in tars. With none, their flows files wait."""
    admit: Callable[[int], None] = lambda size: None
    """Takes the size of an episode that is kept, and raises unless there is room for it."""
    admit_more: Callable[[int], bool] = lambda size: True
    """Asks for room that was in no price, and that the work can do without."""
    for_run_too: bool = False
    """The home keeps all episodes, as after `run`."""


@dataclass
class Job:
    shard: Shard
    staging: Staging
    afresh: bool
    """Trust no cache."""
    admit_more: Callable[[int], bool]
    """As in a `FetchOrder`."""
    order: FetchOrder | None = None
    """Of a command other than `run`."""

    def stage_table(self, table: str | Table, rows: list[Row]) -> None:
        from pointworld_assets.tables.parquet import encode_table

        name = table if isinstance(table, str) else table.name
        self.staging.write(table_name(name, self.shard.id), encode_table(table, rows))

    def progress(self, activity: str) -> Callable[[int, int], None]:
        return self.shard.project.progress(f"{self.shard.id} {activity}")


class Step(ABC, Generic[F]):
    name: str
    facts: type[F]
    code_version: int | str = 1
    """Raise it when the step's results change: all that it made becomes stale."""
    reads: tuple[str, ...] = ()
    asset: Asset | None = None
    """A step without one is taken as a part of the next step's asset."""
    checks: tuple[Check, ...] = ()
    reads_clips = False
    """Redoing it may then take a download."""
    is_measurement = False
    """True for a user's measurement. Built-in steps never depend on one."""

    @property
    def source_code(self) -> Callable[..., object]:
        """The function that the UI links to."""
        return self.build

    def facts_of(self, shard: Shard) -> F:
        return shard.receipts[self.name].facts_as(self.facts)

    @abstractmethod
    def inputs(self, shard: Shard) -> Inputs:
        """What shapes the result now. The steps that it reads have receipts."""

    @abstractmethod
    def build(self, job: Job) -> StepResult[F]:
        """Fill the staging."""

    def files(self, shard_id: str) -> list[str]:
        """Globs for its files, so that they can be withdrawn even if their receipt is lost."""
        return []

    def show(self, shard: Shard) -> Shown:
        return {}

    def findings(self, shard: Shard) -> list[Finding]:
        """The result of each of `checks`."""
        return []

    def notes(self, shard: Shard) -> dict[str, int]:
        """What it left out or warns about: a count for each phrase, which has the way out."""
        return {}

    # Most steps need none of the rest.

    def remark(self, shard: Shard) -> str | None:
        """What one should know of a current result, and what can change while it stays current."""
        return None

    def is_due(self, shard: Shard) -> bool:
        """Whether the settings ask for it."""
        return True

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        """Why the result is outdated although its inputs are the same."""
        return shard.home.why_lost(receipt)

    def bytes_to_write(self, shard: Shard) -> int:
        """What the disk budget must have room for. Small results are only counted, once they are written."""
        return 0

    def needs_download(self, shard: Shard) -> bool:
        """Whether building it needs flows files that are not on disk."""
        return False
