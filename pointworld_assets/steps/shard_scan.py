"""The `scan` step: what one reading of the flows files found, so that the gate and the tables need them no more.

A download has made that reading already. Only adopted files, or a scan that is made again, are read here.
"""

from collections.abc import Mapping
from pathlib import Path

from pointworld_assets.clips.retired import earlier_package
from pointworld_assets.clips.stored import RESTORE, SCAN, learned_name, scan_name
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.scan import EpisodeFile, EpisodeScan, ShardScan, scan_episode, unreadable_episode
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Job, Step, StepResult
from pointworld_assets.transfer.packages import Progress
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_file
from pointworld_assets.workspace.home import Inputs
from pointworld_assets.workspace.records import Model


class ScanStep(Step[Model]):
    name = SCAN
    facts = Model
    reads = (RESTORE,)
    reads_clips = True

    def inputs(self, shard: Shard) -> Inputs:
        return {"flows files": shard.receipts[RESTORE].version}

    def build(self, job: Job) -> StepResult[Model]:
        shard = job.shard
        episodes = _learned_scan(shard) if shard.has_all_flows else _known_scan(shard)
        if episodes is None:
            if not shard.has_all_flows:
                raise DamagedError(f"A flows file of {shard.id} is gone since it was restored.")
            scans = _scan_files(shard.flows_files(), job.progress("check"))
            for episode in (episode for episode in scans.values() if episode.has_unreadable_part):
                _require_as_restored(shard, episode.uuid)
            episodes = in_manifest_order(shard, scans)
        job.staging.write(scan_name(shard.id), ShardScan(episodes=episodes).to_bytes())
        return StepResult(Model())

    def needs_download(self, shard: Shard) -> bool:
        return not shard.has_all_flows and _known_scan(shard) is None


def in_manifest_order(shard: Shard, scans: Mapping[str, EpisodeScan]) -> list[EpisodeScan]:
    """With a stand-in for each episode that the package lacks, so that it is counted."""
    return [scans.get(uuid) or unreadable_episode(uuid) for uuid in shard.entry.episodes]


def learned_scan_name(shard: Shard) -> str:
    return learned_name(shard.id, SCAN, [shard.entry.digest, ScanStep.code_version])


def _learned_scan(shard: Shard) -> list[EpisodeScan] | None:
    """The scan that was made as the episodes passed through."""
    learned = ShardScan.load_if_sound(shard.home.root / learned_scan_name(shard))
    return learned.episodes if learned else None


def _known_scan(shard: Shard) -> list[EpisodeScan] | None:
    """It may also wait in `retired/`."""
    if (learned := _learned_scan(shard)) is not None:
        return learned
    return origin.scan if (origin := earlier_package(shard)) else None


def _require_as_restored(shard: Shard, uuid: str) -> None:
    """What cannot be read is the release's fault only if the file has not changed on this disk."""
    path, restored = shard.flows_files()[uuid], shard.receipts[RESTORE].outputs.get(flows_name(uuid))
    if restored and digest_file(path) != restored[1]:
        raise DamagedError(f"{path} changed after it was restored.")


def _scan_files(flows: Mapping[str, Path], progress: Progress) -> dict[str, EpisodeScan]:
    episodes, done, total = {}, 0, sum(path.stat().st_size for path in flows.values())
    for uuid, path in flows.items():
        episodes[uuid] = scan_episode(EpisodeFile(path, uuid))
        done += path.stat().st_size
        progress(done, total)
    return episodes
