"""Clips for a reader: from the clip source, behind the verdict."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import groupby

from pointworld_assets.clips.source import ClipSource, NotOnDiskError
from pointworld_assets.clips.stored import GATE, StoredShard
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.alignment import lets_through
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import episode_of, key_of
from pointworld_assets.droid.trajectories import trajectory_name
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.reading import Tables
from pointworld_assets.tables.rows import gated_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import Split
from pointworld_assets.workspace.errors import BlockedError, PointWorldError


def gated_source(project: Project, uuid: str) -> tuple[ClipSource, Verdict]:
    shard = Shard(project, project.release.shard_of(uuid))
    if refusal := shard.verdict.shard_refusal:
        raise BlockedError(f"{uuid} is withheld: {refusal}.")
    if not shard.verdict.covers_scan or all(episode.uuid != uuid for episode in shard.scan):
        raise PointWorldError(f"{uuid} is in {shard.id}, which is not checked yet. Run `pointworld-assets run`.")
    own = (row for row in shard.table(GATE) if row["episode_uuid"] == uuid) if shard.verdict.blocked else ()
    if not all(lets_through(row["verdict"], shard.settings) for row in own):
        raise BlockedError(f"{uuid} is withheld: {shard.verdict.block_notice}.")
    return ClipSource(shard), shard.verdict


def open_in_home(project: Project, source: ClipSource, uuid: str, hidden: Collection[str] = ()) -> Episode:
    episode = source.episode(uuid, hidden)
    episode.records = HomeRecords(project, project.tables, partial(source.shard.table, GATE))
    return episode


def open_clips(project: Project, source: ClipSource, clip_ids: Iterable[str]) -> Iterator[Clip]:
    """An episode's file closes once none of its clips is held any more."""
    hidden = Verdict(source.shard).misfits
    for uuid, of_episode in groupby(clip_ids, episode_of):
        episode = open_in_home(project, source, uuid, hidden)
        yield from (episode.clip(key_of(clip_id)) for clip_id in of_episode)


def usable_clips(project: Project, shard_id: str) -> Iterator[Clip]:
    """Raises at once unless the shard has passed the gate under the present settings."""
    shard = Shard(project, shard_id)
    if shard.verdict.blocked or shard.verdict.shard_refusal:
        raise BlockedError(shard.verdict.explanation if shard.verdict.blocked else shard.verdict.shard_refusal)
    if reason := shard.why_outdated("clips"):
        raise PointWorldError(f"clips of {shard_id} is not current ({reason}). Materialize that first.")
    source = ClipSource(shard)
    clip_ids = [row["clip_id"] for row in shard.table("clips") if row["usable"]]
    if absent := source.missing(clip_ids):
        raise NotOnDiskError(f"{len(absent)} clips of {shard_id} are not on disk. {source.cost} `run` does that.")
    return open_clips(project, source, clip_ids)


class HomeRecords:
    """What a home, or a snapshot in it, knows of clips besides their arrays."""

    def __init__(self, project: Project, tables: Tables, alignment: Callable[[], list[Row]]) -> None:
        self._project = project
        self._tables = tables
        self._alignment = cache(alignment)

    def trajectory_rows(self, clip_id: str) -> list[int] | None:
        return next((row["trajectory_rows"] for row in self._alignment() if row["clip_id"] == clip_id), None)

    def instructions(self, uuid: str) -> list[str]:
        self._tables.prepare(["instructions"])
        return list(self._tables.instructions.get(uuid.lower(), ()))

    def trajectory_file(self, scene_path: str) -> str:
        trajectories, name = self._project.trajectories, trajectory_name(scene_path)
        if not name or trajectories.disabled:
            raise PointWorldError(f"No recording is known for {scene_path!r}. Check TRAJECTORIES.")
        trajectories.fetch("reader", [name])
        return trajectories.local_path(name)


def judged_clips(shard: StoredShard, uuids: Collection[str], split: Split) -> list[Row]:
    """Rows as in the `clips` table, for those of these episodes that the gate has judged."""
    episodes = [episode for episode in shard.scan if episode.uuid in uuids]
    verdicts = shard.table(GATE) if episodes else []
    return gated_rows(shard.id, episodes, verdicts, [], split, shard.home.settings)["clips"]
