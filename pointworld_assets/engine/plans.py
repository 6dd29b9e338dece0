"""What shards would cost, from the manifest and the cameras alone."""

from typing import Any

from pointworld_assets.droid.ids import lab_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status


def plan_rows(project: Project, shard_ids: list[str]) -> list[dict[str, Any]]:
    settings, split = project.settings, project.split_on_disk
    # The tars are about as large as the flows files.
    copies = 1 if settings.keep == "training" or settings.restored else 2
    rows = []
    for shard_id in shard_ids:
        shard = Shard(project, shard_id)
        entry = shard.entry
        rows.append(
            {
                "shard_id": shard_id,
                "state": Status(shard).state,
                "episodes": len(entry.episodes),
                "successes": project.release.facts.cameras[shard_id].successes,
                "test_clips": split.test_clip_count(entry.episodes) if split else None,
                "labs": sorted(set(map(lab_of, entry.episodes))),
                "fetch_bytes": entry.packed_bytes if shard.needs_download and not settings.restored else 0,
                "keep_bytes": entry.raw_member_bytes * copies,
            }
        )
    return rows
