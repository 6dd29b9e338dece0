"""Single episodes, fetched from Python. They are kept together as one subset of flows files."""

from pointworld_assets.clips.folders import SUBSET, SUBSETS, clips_in, folder_store
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.curation.choice import WITHHELD
from pointworld_assets.curation.request import Request
from pointworld_assets.curation.subset import make_subset
from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.engine.access import judged_clips
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.workspace.errors import BlockedError, PointWorldError

FETCHED = f"{SUBSETS}/fetched-episodes"


def fetch_episode(project: Project, uuid: str) -> None:
    """Raises unless some of its clips are then on disk, behind the gate."""
    shard = Shard(project, project.release.shard_of(uuid))
    usable = (
        [row["clip_id"] for row in judged_clips(shard, {uuid}, project.fetch_split()) if row["usable"]]
        if shard.verdict.covers_scan
        else []
    )
    if usable and not ClipSource(shard).missing(usable):
        return
    out = folder_store(project.home.root / FETCHED, SUBSET)
    with project.home.lock("fetched-episodes"):
        held = {episode_of(clip_id) for scope in out.scopes() for clip_id in clips_in(out.receipt(scope, SUBSET))}
        report = make_subset(project, Request(sorted({*held, uuid}), {"list": "Dataset.fetch"}), out.root, "h5")
    if uuid not in map(episode_of, clips_in(out.receipt(shard.id, SUBSET))):
        lack = next(item for item in report["missing"] if episode_in(item["id"]) in (uuid, shard.id))
        cause = ": ".join(filter(None, [lack["reason"], lack["detail"]]))
        raise (BlockedError if lack["reason"] == WITHHELD else PointWorldError)(f"Cannot fetch {uuid}: {cause}")
