"""Clips for a reader: from the clip source, behind the verdict."""

from collections.abc import Collection

from pointworld_assets.clips.folders import SUBSET, folders_anywhere
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.clips.stored import GATE, SCAN, StoredShard
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.fields import Fields
from pointworld_assets.droid.ids import parse_clip_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.rows import gated_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit, Split
from pointworld_assets.workspace.errors import BlockedError, PointWorldError


def gated_source(project: Project, uuid: str) -> tuple[ClipSource, Verdict]:
    shard = Shard(project, project.release.shard_of(uuid))
    if refusal := shard.verdict.shard_refusal:
        raise BlockedError(f"{uuid} is withheld: {refusal}.")
    if not shard.verdict.covers_scan or (shard.is_spot_check(SCAN) and all(e.uuid != uuid for e in shard.scan)):
        raise PointWorldError(f"{uuid} is in {shard.id}, which is not checked yet. Run `pointworld-assets run`.")
    return ClipSource(shard, subsets=folders_anywhere(project.home, SUBSET)), shard.verdict


def usable_fields(project: Project, text: str) -> tuple[str, Fields]:
    """A usable clip's published id and its fields."""
    uuid, key = parse_clip_id(text)
    (source, _), clip_id = gated_source(project, uuid), f"{uuid}-{key}"
    row = next((row for row in judged_clips(source.shard, {uuid}, EpisodeSplit(0)) if row["clip_id"] == clip_id), None)
    if not row:
        raise PointWorldError(f"Cannot find {clip_id}: {source.shard.id} has no such clip.")
    if not row["usable"]:
        raise PointWorldError(f"{clip_id} is not usable: {row['reason']}.")
    return clip_id, source.fields(clip_id)


def judged_clips(shard: StoredShard, uuids: Collection[str], split: Split) -> list[Row]:
    """Rows as in the `clips` table, for those of these episodes that the gate has judged."""
    episodes = [episode for episode in shard.scan if episode.uuid in uuids]
    verdicts = shard.table(GATE) if episodes else []
    return gated_rows(shard.id, episodes, verdicts, [], split, shard.home.settings)["clips"]
