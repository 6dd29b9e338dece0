"""Clips for a reader: from the clip source, behind the verdict."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import groupby
from typing import Any

from numpy.typing import NDArray

from pointworld_assets.clips.clip_source import ClipSource, NotOnDiskError
from pointworld_assets.clips.stored import GATE, StoredShard, clip_sizes
from pointworld_assets.droid.fields import SENT
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import clip_order, episode_of, key_of, lab_of
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.recording import Commands
from pointworld_assets.droid.trajectories import Trajectories, trajectory_name
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.rows import gated_rows, why_miscalibrated
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit, Split
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from pointworld_assets.workspace.settings import Settings


def open_episode(project: Project, uuid: str) -> Episode:
    """Without the clips that the gate refuses."""
    shard = Shard(project, project.release.shard_of(uuid))
    if refusal := shard.current_verdict.refusal():
        raise BlockedError(f"{uuid} is withheld: {refusal}.")
    if not shard.verdict.covers_scan or uuid not in shard.scanned_episodes:
        raise PointWorldError(f"{uuid} is in {shard.id}, which is not checked yet. Run `pointworld-assets run`.")
    own = (row for row in shard.table(GATE) if row["episode_uuid"] == uuid) if shard.verdict.blocked else ()
    if not all(allows_export(row["verdict"], shard.settings) for row in own):
        raise BlockedError(f"{uuid} is withheld: {shard.verdict.block_notice}.")
    return _open(shard, ClipSource(shard), uuid, _withheld(shard))


def _withheld(shard: Shard) -> set[str]:
    """The clips that the gate refuses, or has not verified."""
    unverified = (row["clip_id"] for row in shard.table(GATE) if not allows_export(row["verdict"], shard.settings))
    return {*shard.verdict.refused(shard.digests), *unverified}


def _open(shard: Shard, source: ClipSource, uuid: str, hidden: set[str]) -> Episode:
    episode = source.episode(uuid, hidden)
    episode.records = HomeRecords(shard.project, shard.project.tables, partial(shard.table, GATE))
    return episode


def open_clips(shard: Shard, source: ClipSource, clip_ids: Iterable[str]) -> Iterator[Clip]:
    """An episode's file closes once none of its clips is held any more."""
    hidden = _withheld(shard)
    for uuid, of_episode in groupby(clip_ids, episode_of):
        episode = _open(shard, source, uuid, hidden)
        yield from (episode.clip(key_of(clip_id)) for clip_id in of_episode)


def usable_clips(project: Project, shard_id: str) -> Iterator[Clip]:
    """Raises at once unless the shard has passed the gate under the present settings."""
    shard = Shard(project, shard_id)
    if shard.verdict.blocked or shard.verdict.refusal():
        raise BlockedError(shard.verdict.explanation if shard.verdict.blocked else shard.verdict.refusal())
    if reason := shard.why_outdated("clips"):
        raise PointWorldError(f"clips of {shard_id} is not current ({reason}). Materialize that first.")
    source = ClipSource(shard)
    clip_ids = [row["clip_id"] for row in shard.table("clips") if row["usable"]]
    if absent := source.missing(clip_ids):
        raise NotOnDiskError(f"{len(absent)} clips of {shard_id} are not on disk. {source.cost} `run` does that.")
    return open_clips(shard, source, clip_ids)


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

    def actions(self, clip: Clip, rows: list[int]) -> dict[str, NDArray[Any]]:
        commands = open_commands(self._project.trajectories, clip.episode.scene_path)
        if not commands.arrays:
            raise PointWorldError(f"The recording of {clip.episode.uuid} holds no commands under action/.")
        return commands.of_clip(rows, clip.joint_positions) | {SENT: commands.sent(rows)}


def open_commands(trajectories: Trajectories, scene_path: str) -> Commands:
    if not (name := trajectory_name(scene_path)) or trajectories.disabled:
        raise PointWorldError(f"No recording is known for {scene_path!r}. Check TRAJECTORIES.")
    trajectories.fetch("reader", [name])
    return Commands(trajectories.local_path(name))


def clip_rows(
    shard: StoredShard, uuids: Collection[str], alignment: list[Row], split: Split, settings: Settings | None = None
) -> list[Row]:
    """The rows that `clips` would have for those of these episodes that were scanned, by default in this home."""
    episodes = [episode for episode in shard.scan if episode.uuid in uuids]
    return gated_rows(shard.id, episodes, alignment, [], split, settings or shard.home.settings)["clips"]


def folder_rows(shard: Shard, labels: Mapping[str, str], alignment: list[Row] | None = None) -> list[Row]:
    """The rows that a dataset has for these clips, with their `size`. `labels` gives the split of each.

    The gate's rows are the recorded ones, unless `alignment` is given.
    """
    if alignment is None:
        alignment = shard.table(GATE) if shard.verdict.has_rows else []
    known = {row["clip_id"]: row for row in alignment}
    if known and labels:
        sizes = clip_sizes(shard, labels)
        uuids = set(map(episode_of, labels))
        episodes = [episode for episode in shard.scan if episode.uuid in uuids]
        cameras = shard.table("cameras") if shard.has_table("cameras") else None
        tables = gated_rows(shard.id, episodes, alignment, cameras or [], EpisodeSplit(0), shard.settings)
        miscalibrated = {view["clip_id"] for view in tables["views"] if why_miscalibrated(view)}
        for row in tables["clips"]:
            clip_id, episode = row["clip_id"], shard.scanned_episodes[row["episode_uuid"]]
            stored = {
                "clip_digest": shard.digests[clip_id],
                "size": sizes.get(clip_id),
                "scene_path": episode.scene_path,
                "calibration_agrees": None if cameras is None else clip_id not in miscalibrated,
            }
            known[clip_id] = known[clip_id] | row | stored
    return [(known.get(one) or bare_row(shard.id, one)) | {"split": split} for one, split in labels.items()]


def bare_row(shard_id: str | None, clip_id: str) -> Row:
    """What a clip's id alone tells."""
    uuid, start, end = clip_order(clip_id)
    named = {"clip_id": clip_id, "episode_uuid": uuid, "shard_id": shard_id, "lab": lab_of(uuid)}
    return named | {"start_frame": start, "end_frame": end, "usable": True, "clip_digest": None}
