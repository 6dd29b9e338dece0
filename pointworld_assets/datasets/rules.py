"""A recipe's gate and splits, laid over a home that keeps its own verdicts and labels."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.holdouts import BySplit, Splits, parse_holdout
from pointworld_assets.datasets.recipe import Recipe, SplitListing
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.steps.alignment import predict
from pointworld_assets.steps.clips import ClipsStep
from pointworld_assets.tables import sql
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit, ListedSplit, Split, is_split_file, load_split
from pointworld_assets.tables.sql_text import names_in

_COUNTS_TEST_CLIPS = {"test_clips", "has_test_clips"}


class ShardClips(NamedTuple):
    """Some episodes of a shard, as the recipe sees them."""

    judged: JudgedShard
    rows: list[Row]
    """As in the table `clips`."""


class Rules:
    def __init__(self, project: Project, recipe: Recipe) -> None:
        self.project = recipe.working_project(project)
        """Takes the shards' steps, and has the tables."""
        self._asked = project.for_dataset(**recipe.asked_of(project.settings))
        self.settings = self._asked.settings
        reads_split = "split" in names_in(f"{recipe.test} {recipe.val}")
        is_used = recipe.test is None or reads_split or not _COUNTS_TEST_CLIPS.isdisjoint(names_in(recipe.sql))
        self.stated_split = (recipe.split or project.settings.split) if is_used else None
        """What stands in for SPLIT, if the recipe has any use for that."""
        self.split = self._load_split()
        tables = self.project.tables
        tables.split = self.split
        test, val = (parse_holdout(name, getattr(recipe, name), tables, project.home) for name in ("test", "val"))
        self.splits = Splits(tables, test, val)
        self._labelled: dict[object, list[Row]] = {}

    @property
    def test_split(self) -> Split:
        """Its test clips, as far as their ids tell them."""
        test = self.splits.test or BySplit(self.split)
        return test.split if isinstance(test, BySplit) else EpisodeSplit(0)

    @property
    def shaping(self) -> dict[str, object]:
        """The settings that the folder is made under."""
        stated = self.stated_split.name if isinstance(self.stated_split, SplitListing) else self.stated_split
        return {name: value for name, value in (self.settings.shaping | {"split": stated}).items() if value is not None}

    @property
    def portable_split(self) -> str | SplitListing | None:
        """For the recipe's file, which must not need a split file."""
        stated, split = self.stated_split, self.split
        if not (isinstance(stated, str) and is_split_file(stated) and isinstance(split, ListedSplit)):
            return stated
        return SplitListing(name=Path(stated).name, sha256=split.sha256, test=split.test_ids, include=split.include_ids)

    def clips(self, judged: JudgedShard, uuids: Collection[str]) -> ShardClips:
        judged, shard = self._judged_as_asked(judged), judged.shard
        if not judged.alignment:
            return ShardClips(judged, [])
        key = shard.id, judged.certain, frozenset(uuids), *(receipt.version for receipt in shard.receipts.values())
        if key not in self._labelled:  # A shard is asked for several times in a row, and a condition takes a query.
            rows = clip_rows(shard, uuids, judged.alignment, self.split, self.settings)
            self._labelled = {key: self.splits.relabelled({shard.id: rows})[shard.id]}
        return ShardClips(judged, self._labelled[key])

    @contextmanager
    def catalog(self, reads_split: bool) -> Iterator[sql.Candidates | None]:
        """The catalog's clips as the recipe sees them. None if its tables will do as they are."""
        stored = {path.stem: path for path in self.project.home.table_files("clips")}
        shards = (Shard(self._asked, shard_id) for shard_id in stored if shard_id in self._asked.entries)
        differing = [shard.id for shard in shards if shard.verdict.has_rows and self._differs(shard, reads_split)]

        def rows_of(shard: Shard) -> list[Row]:
            rows = clip_rows(shard, shard.entry.episodes, shard.table(GATE), self.split)
            return self.splits.relabelled({shard.id: rows})[shard.id] if reads_split else rows

        with sql.as_candidates((one, rows_of(Shard(self._asked, one))) for one in differing) as renewed:
            yield stored | renewed if renewed else None

    def _differs(self, shard: Shard, reads_split: bool) -> bool:
        step = ClipsStep()
        if shard.own_reason(step.name) or (reads_split and (self.splits.test or self.splits.val)):
            return True
        labels_matter = reads_split or self.split.excludes_some or step.facts_of(shard).excluded
        labelled_by = shard.receipts[step.name].inputs["SPLIT"]
        return bool(labels_matter) and labelled_by != self.split.digest(shard.entry.episodes)

    def _judged_as_asked(self, judged: JudgedShard) -> JudgedShard:
        """A recipe that is stricter than the home withholds more, and leaves the home's verdict as it is."""
        asked, own = self.settings, self.project.settings
        if (asked.max_stride, asked.misfit_share) == (own.max_stride, own.misfit_share):
            return judged
        if judged.refusal or not judged.alignment:
            return judged
        rows, facts = predict(Shard(self._asked, judged.shard.id))
        refusal = f"{judged.shard.id} is blocked under the recipe's settings: {facts.blocked}"
        return judged._replace(alignment=rows, refusal=refusal if facts.doubts_all else None)

    def _load_split(self) -> Split:
        if self.stated_split is None:
            return EpisodeSplit(0)
        if isinstance(self.stated_split, SplitListing):
            return self.stated_split.as_split()
        if self.stated_split == self.project.settings.split:
            return self.project.fetch_split()
        return load_split(self.project.home, self.stated_split)
