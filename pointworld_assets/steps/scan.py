"""The `scan` step: reads the flows files once, so that the gate and the tables can be redone without them."""

from collections.abc import Mapping
from pathlib import Path

from pointworld_assets.clips.retired import retired_origin
from pointworld_assets.clips.stored import RESTORE, SCAN, scan_name
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.scan import EpisodeScan, ShardScan, scan_episode
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Built, Job, Step
from pointworld_assets.transfer.packages import Progress
from pointworld_assets.workspace.digests import digest_file
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Inputs


class ScanStep(Step[Model]):
    name = SCAN
    facts = Model
    reads = (RESTORE,)
    reads_clips = True
    costs_download = True

    def inputs(self, shard: Shard) -> Inputs:
        return {"flows files": shard.receipts[RESTORE].version}

    def build(self, job: Job) -> Built[Model]:
        shard = job.shard
        earlier = None if shard.has_all_flows else retired_origin(shard)
        episodes = earlier.scan if earlier else scan_files(shard.flows_files(), job.progress("check"))
        for episode in (episode for episode in episodes if episode.has_unreadable_part and not earlier):
            _require_as_restored(shard, episode.uuid)
        job.staging.write(scan_name(shard.id), ShardScan(episodes=episodes).to_bytes())
        return Built(Model())

    def needs_download(self, shard: Shard) -> bool:
        return not shard.has_all_flows and not retired_origin(shard)


def _require_as_restored(shard: Shard, uuid: str) -> None:
    """What cannot be read is the release's fault only if the file has not changed on this disk."""
    path, restored = shard.flows_files()[uuid], shard.receipts[RESTORE].outputs.get(flows_name(uuid))
    if restored and digest_file(path) != restored[1]:
        raise DamagedError(f"{path} changed after it was restored.")


def scan_files(flows: Mapping[str, Path], progress: Progress) -> list[EpisodeScan]:
    episodes, done, total = [], 0, sum(path.stat().st_size for path in flows.values())
    for uuid, path in flows.items():
        episodes.append(scan_episode(path, uuid))
        done += path.stat().st_size
        progress(done, total)
    return episodes
