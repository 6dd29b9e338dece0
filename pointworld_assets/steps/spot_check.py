"""The gate for a few episodes of a shard. It records its verdict where a run does."""

from collections.abc import Collection

from pointworld_assets.clips.places import Download
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.clips.stored import GATE, RESTORE, SCAN, SPOT_CHECK, scan_name
from pointworld_assets.droid.scan import ShardScan
from pointworld_assets.engine.materialize import materialize, take
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.steps.alignment import begin_fetching_trajectories, worth_rechecking
from pointworld_assets.steps.scan import scan_files
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import Home


def judge_episodes(project: Project, shard_id: str, uuids: Collection[str], download: Download, keeper: Home) -> Shard:
    """Returns the shard, with a verdict that is current for these episodes. The caller holds its lock.

    The verdict is recorded in `keeper`, which is the home unless this user may only read it.
    """
    shard = Shard(project, shard_id)
    ungated = project.trajectories.disabled and shard.verdict.covers_scan and not shard.verdict.unreadable
    covered = (
        {episode.uuid for episode in shard.scan}.issuperset(uuids) if ungated or keeper is not shard.home else False
    )
    if ungated and covered:
        return shard  # Judging with no recordings would only erase what is known.
    if keeper is not shard.home:
        if shard.verdict.shard_refusal or (covered and not shard.own_reason(GATE)):
            return shard
        if shard.verdict.misfits:
            raise PointWorldError(
                f"{shard_id} has misfits and must be judged again, by somebody who may write to the home."
            )
        return judge_episodes(project.beside(keeper), shard_id, uuids, download, keeper)
    if RESTORE in shard.receipts:  # The home keeps this shard, so all of it is judged.
        if shard.why_outdated(RESTORE):
            materialize(project, RESTORE, shard_id)
        materialize(project, GATE, shard_id)
        shard = Shard(project, shard_id)
    elif Status(shard).state == "blocked" and not (shard.settings.misfit_share and GATE in shard.receipts):
        return shard  # More episodes would not lift it.
    else:
        shard = _scan_more(shard, uuids, download)
    return take(shard, project.gate) if shard.own_reason(GATE) or worth_rechecking(shard) else shard


def _scan_more(shard: Shard, uuids: Collection[str], download: Download) -> Shard:
    project = shard.project
    inputs = {"code version": project.steps[SCAN].code_version, SPOT_CHECK: shard.entry.digest}
    episodes = [] if shard.home.why_outdated(shard.receipts.get(SCAN), inputs) else shard.scan
    new = sorted(set(uuids) - {episode.uuid for episode in episodes})
    if not new:
        return shard
    begin_fetching_trajectories(shard, new)
    source = ClipSource(shard, download=download)
    scanned = scan_files({uuid: source.flows_file(uuid) for uuid in new}, project.progress(f"{shard.id} check"))
    episodes = sorted([*episodes, *scanned], key=lambda episode: episode.uuid)
    with shard.home.staging(shard.id, SCAN) as staging:
        staging.write(scan_name(shard.id), ShardScan(episodes=episodes).to_bytes())
        project.publish(shard.id, SCAN, staging, inputs)
    shard.home.keep_spare(shard.id, SCAN)
    return Shard(project, shard.id)
