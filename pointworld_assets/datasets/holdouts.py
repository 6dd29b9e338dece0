"""`--test` and `--val`: which clips a recipe holds out. A clip's own episode decides that, so growth moves no clip."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pointworld_assets.datasets.quota import as_value
from pointworld_assets.tables import conditions, sql
from pointworld_assets.tables.foresight import is_local, is_steady, may_meet
from pointworld_assets.tables.schemas import TABLES, Row
from pointworld_assets.tables.splits import EpisodeSplit, Split, load_split
from pointworld_assets.tables.sql_text import is_select, names_in
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.home import Home

ByShard = Mapping[str, list[Row]]
"""Rows of `clips`, with all the clips of each episode among them."""
Labels = dict[str, str | None]
"""Each clip's split. None if it lacks the value that would decide that."""
_FRACTION = re.compile(r"((?:\w+\.)?\w+)\s*:\s*([^:\s]*)")
_FORMS = "Give a condition such as \"lab = 'IRIS'\", COLUMN:FRACTION such as scene_id:0.1, paper or none."


class HoldOut(ABC):
    @abstractmethod
    def holds(self, tables: Tables, clips: ByShard) -> Mapping[str, bool | None]:
        """For each clip. None if it cannot be told."""

    @abstractmethod
    def may_hold(self, tables: Tables, shard_ids: Mapping[str, str]) -> set[str]:
        """Those of these episodes that may have such a clip, as far as that is known before a download."""


@dataclass
class BySplit(HoldOut):
    """The test clips of a value of SPLIT."""

    split: Split

    def holds(self, tables: Tables, clips: ByShard) -> Mapping[str, bool | None]:
        return {row["clip_id"]: self.split.label(row["clip_id"]) == "test" for row in _rows(clips)}

    def may_hold(self, tables: Tables, shard_ids: Mapping[str, str]) -> set[str]:
        return {uuid for uuid in shard_ids if self.split.tests_all_of(uuid) or self.split.test_clip_count([uuid])}


@dataclass
class ByCondition(HoldOut):
    condition: str

    def holds(self, tables: Tables, clips: ByShard) -> Mapping[str, bool | None]:
        with sql.as_candidates(clips.items()) as among:
            return conditions.truth_by_clip(tables, self.condition, among)

    def may_hold(self, tables: Tables, shard_ids: Mapping[str, str]) -> set[str]:
        return may_meet(tables, self.condition, shard_ids)


@dataclass
class ByFraction(HoldOut):
    """Whole values of a column, by their hash. Test takes the lowest hashes and val the highest, so both get theirs."""

    column: str
    fraction: float
    from_the_top: bool

    def holds(self, tables: Tables, clips: ByShard) -> Mapping[str, bool | None]:
        if self.column in TABLES["clips"].names:
            return {row["clip_id"]: self._takes(row.get(self.column)) for row in _rows(clips)}
        with sql.as_candidates(clips.items()) as among:
            values = conditions.clips_where(tables, "true", "clip_id", self.column, among=among)
        return {clip_id: self._takes(value) for clip_id, value in values}

    def may_hold(self, tables: Tables, shard_ids: Mapping[str, str]) -> set[str]:
        values = None if self.column == "success" else conditions.values_by_episode(tables, self.column)
        return {uuid for uuid in shard_ids if values is None or self._takes(values.get(uuid))}

    def _takes(self, cell: object) -> bool | None:
        if (value := as_value(cell)) is None:
            return None
        text = f"{self.column.rpartition('.')[2]}:{value}"
        place = int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])
        return (2**64 - 1 - place if self.from_the_top else place) < self.fraction * 2**64


def parse_holdout(split: str, spec: str | None, tables: Tables, home: Home) -> HoldOut | None:
    """`split` is `test` or `val`. A mistake is told now, and not after a download."""
    if spec is None:
        return None
    try:
        return _parsed(split, spec.strip(), tables, home)
    except UsageError as error:
        raise UsageError(f"--{split} cannot be {spec!r}. {str(error).rstrip('.')}. {_FORMS}") from None


def _parsed(split: str, spec: str, tables: Tables, home: Home) -> HoldOut:
    if spec.lower() in ("none", "paper"):
        return BySplit(EpisodeSplit(0) if spec.lower() == "none" else load_split(home, "paper"))
    if spec.lower().endswith(".json"):
        raise UsageError("A split file goes with --split")
    if match := _FRACTION.fullmatch(spec):
        column = match[1].lower()
        if not re.fullmatch(r"0|0?\.[0-9]+|1(\.0*)?", match[2]):
            raise UsageError("The fraction must be from 0 to 1")
        if column == "episode" and split == "test":  # As SPLIT has it.
            return BySplit(EpisodeSplit(float(match[2])))
        column = "episode_uuid" if column == "episode" else column
        conditions.clips_where(tables, "true", column, among={})
        return ByFraction(column, float(match[2]), from_the_top=split == "val")
    if not is_select(spec) and not conditions.is_boolean(tables, spec):
        raise UsageError("It is a value, and no condition")
    if not is_local(spec) or not is_steady(spec) or "state" in names_in(spec):
        raise UsageError("It compares clips, draws by chance or reads `state`, so a clip could change its split")
    return ByCondition(spec)


@dataclass
class Splits:
    """Where `test` or `val` is not given, the clips that have that label keep it."""

    tables: Tables
    test: HoldOut | None
    val: HoldOut | None

    @property
    def go_by_ids(self) -> bool:
        """Whether a clip's id alone decides its split."""
        return all(held is None or isinstance(held, BySplit) for held in (self.test, self.val))

    def labels(self, clips: ByShard) -> Labels:
        labels: Labels = {row["clip_id"]: row["split"] for row in _rows(clips)}
        if self.test:
            for clip_id, is_held in self.test.holds(self.tables, clips).items():
                labels[clip_id] = _label(is_held, "test", "val" if labels[clip_id] == "val" else "train")
        if self.val:
            for clip_id, is_held in self.val.holds(self.tables, clips).items():
                if labels[clip_id] in ("train", "val"):
                    labels[clip_id] = _label(is_held, "val", "train")
        return labels

    def relabelled(self, clips: ByShard) -> dict[str, list[Row]]:
        labels = self.labels(clips)
        return {name: [row | {"split": labels[row["clip_id"]]} for row in rows] for name, rows in clips.items()}

    def possible(self, shard_ids: Mapping[str, str], default: Split) -> dict[str, Collection[str]]:
        """For each split, those of these episodes that may have a clip in it. `default` gave the rows their labels."""
        test = (self.test or BySplit(default)).may_hold(self.tables, shard_ids)
        val = self.val.may_hold(self.tables, shard_ids) if self.val else shard_ids if default.has_val else ()
        return {"train": shard_ids, "val": val, "test": test}


def _label(is_held: bool | None, held: str, otherwise: str) -> str | None:
    if is_held is None:
        return None
    return held if is_held else otherwise


def _rows(clips: ByShard) -> list[Row]:
    return [row for rows in clips.values() for row in rows]
