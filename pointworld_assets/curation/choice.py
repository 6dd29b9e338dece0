"""Which of a shard's clips a subset takes, and why it lacks the others."""

import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from typing_extensions import TypedDict

from pointworld_assets.clips.source import ClipSource
from pointworld_assets.clips.stored import GATE
from pointworld_assets.curation.request import Request
from pointworld_assets.droid.alignment import lets_through
from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.engine.access import judged_clips
from pointworld_assets.engine.shard import Shard
from pointworld_assets.steps.measurement import MeasurementStep
from pointworld_assets.tables.conditions import clips_where, count_gaps
from pointworld_assets.tables.own import OwnTable, tables_named
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.reading import Tables
from pointworld_assets.tables.rows import camera_rows, gated_rows
from pointworld_assets.tables.sql import names_in
from pointworld_assets.training.layout import SPLITS

WITHHELD, FAILED = "withheld by the gate", "shard failed"
_BROKEN = "breaks the contract"


class Missing(TypedDict):
    id: str
    reason: str
    detail: str | None


class Absences:
    """What is missing. Past `most`, it is only counted."""

    def __init__(self, most: int) -> None:
        self.listed: list[Missing] = []
        self.unlisted: Counter[str] = Counter()
        self._most = most

    def add(self, entry: str, reason: str, detail: str | None = None) -> None:
        if len(self.listed) < self._most:
            self.listed.append(Missing(id=entry, reason=reason, detail=detail))
        else:
            self.unlisted[reason] += 1


class Choice(NamedTuple):
    labels: dict[str, str]
    """The split of each clip that is taken."""
    absent: Absences
    passed_over: set[str]
    """Clips that do not meet the request's condition."""
    gaps: dict[str, int]
    """How many have no value in the user's tables that the condition reads."""


def choose(
    shard: Shard, wanted: list[str], request: Request, most_missing: int, source: ClipSource | None = None
) -> Choice:
    """`wanted` are the request's entries for this shard. With `source`, what the condition needs is measured."""
    refusal, uuids = shard.verdict.shard_refusal, set(map(episode_in, wanted))
    clips = judged_clips(shard, uuids, shard.project.fetch_split()) if shard.verdict.covers_scan else []
    by_id = {row["clip_id"]: row for row in clips}
    meeting, gaps = set(by_id), dict[str, int]()
    if request.condition and clips:
        meeting, gaps = _meeting(shard, uuids, request.condition, None if refusal else source)
    passed_over = by_id.keys() - meeting
    judged = {episode.uuid: episode.problem for episode in shard.scan}
    found, absent = set(), Absences(most_missing)
    for name in spelled_out(wanted, {uuid: list(ids) for uuid, ids in groupby(by_id, episode_of)}):
        row = by_id.get(name)
        if name in passed_over or request.excludes(name):
            continue
        if refusal and (row or episode_in(name) not in judged):
            absent.add(name, WITHHELD, refusal)
        elif not row:
            problem = judged.get(episode_in(name))
            if problem or "find" not in request.chosen_by:  # Nobody asked for a clip of an episode that has none.
                absent.add(name, _BROKEN if problem else "no such clip", problem)
        elif not row["usable"]:
            absent.add(name, _BROKEN if lets_through(row["verdict"], shard.settings) else WITHHELD, row["reason"])
        elif row["split"] not in SPLITS:
            absent.add(name, "excluded by the split")
        else:
            found.add(name)
    return Choice({name: row["split"] for name, row in by_id.items() if name in found}, absent, passed_over, gaps)


def spelled_out(entries: list[str], by_episode: Mapping[str, list[str]]) -> list[str]:
    """With each episode as its clips, where those are known."""
    return list(dict.fromkeys(name for entry in entries for name in by_episode.get(entry) or [entry]))


class _WithFetched(Tables):
    """The home's tables, with rows for episodes of a shard that no run has added to them."""

    def __init__(self, base: Tables, shard_id: str, fetched: dict[str, Path]) -> None:
        super().__init__()
        self._base = base
        self._shard_id = shard_id
        self._fetched = fetched

    def files(self, table: str) -> list[Path]:
        stored = self._base.files(table)
        if table in self._fetched and table in self.own:
            return [*(path for path in stored if path.stem != self._shard_id), self._fetched[table]]
        lacks = table in self._fetched and all(path.stem != self._shard_id for path in stored)
        return [*stored, self._fetched[table]] if lacks else stored

    @property
    def own(self) -> Mapping[str, OwnTable]:
        return self._base.own

    def prepare(self, columns: Collection[str]) -> None:
        self._base.prepare(columns)

    def state_of(self, shard_id: str) -> str | None:
        return self._base.state_of(shard_id)

    def test_clips_of(self, uuid: str) -> int | None:
        return self._base.test_clips_of(uuid)


def _meeting(
    shard: Shard, uuids: Collection[str], condition: str, source: ClipSource | None
) -> tuple[set[str], dict[str, int]]:
    project, episodes = shard.project, [episode for episode in shard.scan if episode.uuid in uuids]
    cameras, _ = camera_rows(shard.home.root, shard.id, uuids)
    rows = gated_rows(shard.id, episodes, shard.table(GATE), cameras, project.fetch_split(), shard.settings)
    encoded = {name: encode_table(name, found) for name, found in (rows | {"cameras": cameras}).items()}
    usable = [row["clip_id"] for row in rows["clips"] if row["usable"]]
    for step in (project.steps.get(own.name) for own in tables_named(project.tables.own, names_in(condition))):
        if source and isinstance(step, MeasurementStep) and step.code and shard.why_outdated(step.name):
            encoded[step.name] = encode_table(step.own.table, step.measure(shard, source, usable))
    with tempfile.TemporaryDirectory() as scratch:
        fetched = {name: Path(scratch, name) for name in encoded}
        for name, content in encoded.items():
            fetched[name].write_bytes(content)
        tables = _WithFetched(project.tables, shard.id, fetched)
        meeting = clips_where(tables, condition, "clip_id", among=[fetched["clips"]])
        return {clip_id for (clip_id,) in meeting}, count_gaps(tables, condition, [fetched["clips"]])
