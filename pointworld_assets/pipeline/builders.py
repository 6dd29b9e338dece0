"""The work of each of a shard's steps: fill the staging, and return the facts for the receipt."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointworld_assets.catalog.alignment import Alignment, align
from pointworld_assets.catalog.pictures import contact_sheet
from pointworld_assets.catalog.rows import calibration_problems, camera_rows, gated_rows
from pointworld_assets.catalog.scan import ShardScan, scan_episode
from pointworld_assets.catalog.splits import overlapping_test_clips
from pointworld_assets.catalog.tables import encode_table, read_rows
from pointworld_assets.catalog.verdicts import lets_through
from pointworld_assets.pipeline.derived import withdraw_derived
from pointworld_assets.pipeline.graph import EXPORT, GATED, owned_by, scan_name, sheet_name
from pointworld_assets.pipeline.pinning import CAMERA_FILES, cameras_digest
from pointworld_assets.pipeline.set_aside import samples_set_aside, set_aside
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.pipeline.stored_clips import (
    exported_samples,
    flows_payloads,
    load_scan,
    read_fields,
    samples_in_wds,
)
from pointworld_assets.release.adoption import find_restored
from pointworld_assets.release.calibration import cameras_name
from pointworld_assets.release.ids import episode_of, shard_number
from pointworld_assets.release.manifest import flows_name
from pointworld_assets.release.packages import restore_shard
from pointworld_assets.release.pinned import RELEASE
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.training.tars import TrainingWriter, stored_payloads
from pointworld_assets.workspace.atomic import Staging, require_free_space
from pointworld_assets.workspace.digests import digest_file, digest_value
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import WDS, table_name

_SHEET_CLIPS = 6
_LISTED_PROBLEMS = 20


@dataclass
class Built:
    facts: dict[str, Any]
    version: str | None = None
    """The data version, where it is not the digest of the outputs."""


@dataclass
class Job:
    state: ShardState
    staging: Staging
    afresh: bool
    """Trust no cache."""
    restore_flows: Callable[[], dict[str, Path]]
    """The shard's flows files by episode, restored again if they were dropped."""

    def __post_init__(self) -> None:
        self.project = self.state.project
        self.home = self.project.home
        self.shard_id = self.state.shard_id
        self.entry = self.state.entry

    def table(self, table: str) -> list[dict[str, Any]]:
        return read_rows(self.home.root / table_name(table, self.shard_id))

    def stage_table(self, table: str, rows: list[dict[str, Any]]) -> None:
        self.staging.write(table_name(table, self.shard_id), encode_table(table, rows))


def build_manifest(job: Job) -> Built:
    return Built({"revision": job.project.release.revision, "entry": job.entry.model_dump()}, job.entry.digest)


def build_cameras(job: Job) -> Built:
    paths = {episode: job.home.root / cameras_name(episode) for episode in job.entry.episodes}
    on_disk = {cameras_name(episode): digest_file(path) for episode, path in paths.items() if path.exists()}
    if cameras_digest(job.entry, on_disk) != job.state.inputs("cameras")["cameras files"]:
        job.home.void(RELEASE, CAMERA_FILES, "a cameras file is missing or altered")
        raise DamagedError(f"A cameras file of {job.shard_id} is missing or altered. The next `run` fetches it again.")
    rows, problems = camera_rows(job.home.root, job.shard_id, job.entry.episodes)
    job.stage_table("cameras", rows)
    return Built({"rows": len(rows), "problems": problems[:_LISTED_PROBLEMS]})


def build_shard(job: Job) -> Built:
    project, began = job.project, time.monotonic()
    facts: dict[str, Any] = {
        "source": project.release.source,
        "revision": project.release.revision,
        "parts": [file.model_dump() for file in job.entry.files],
    }
    if project.settings.restored:
        facts["adopted"], files = {}, {}
        for episode, path in find_restored(project.settings.restored, job.entry).items():
            status, digest = path.stat(), digest_file(path)
            facts["adopted"][episode] = [str(path), status.st_size, status.st_mtime_ns, digest]
            files[flows_name(episode)] = (status.st_size, digest)
    else:
        progress = project.progress(f"{job.shard_id} restore")
        restore_shard(project.pinned_source(), project.release.revision, job.entry, job.staging, progress=progress)
        files = job.staging.outputs
    return Built(facts | {"seconds": time.monotonic() - began}, digest_value(files))


def build_scan(job: Job) -> Built:
    flows, progress = job.restore_flows(), job.project.progress(f"{job.shard_id} check")
    episodes, done = [], 0
    for uuid, path in flows.items():
        episodes.append(scan_episode(path, uuid))
        done += path.stat().st_size
        progress(done, job.entry.raw_member_bytes)
    job.staging.write(scan_name(job.shard_id), ShardScan(episodes=episodes).to_bytes())
    return Built({})


def build_alignment(job: Job) -> Built:
    home, trajectories = job.home, job.project.trajectories
    if job.afresh:  # The cache is about to change under the old verdict.
        home.void(job.shard_id, "alignment", "its recheck did not finish")
    result = align(home, job.shard_id, load_scan(home, job.shard_id), job.afresh)
    job.stage_table("alignment", result.rows)
    version = digest_value([job.staging.outputs, result.blocked])
    for name, seen in result.trajectories.items() if trajectories.remote else ():
        if seen and name not in result.unread:
            job.staging.outputs[trajectories.cache_name(name)] = (seen[0], seen[2])
    _withdraw_refused(job, result)
    return Built(
        result.summary()
        | {"trajectories_at": trajectories.address, "trajectories": result.trajectories, "unread": result.unread},
        version,
    )


def _withdraw_refused(job: Job, result: Alignment) -> None:
    """Before the verdict is published, so that no kill leaves a refused clip downstream."""
    home, verdicts = job.home, {row["clip_id"]: row["verdict"] for row in result.rows}
    refused = {clip for clip, verdict in verdicts.items() if result.blocked or not lets_through(verdict, home.settings)}
    if not refused:
        return
    exported = _any_downstream(job, refused)
    withdraw_derived(home, job.shard_id, refused, exported)
    if exported or result.blocked:
        # An unmounted trajectories disk must not cost a download of everything.
        if "misfit" not in verdicts.values() and not job.state.flows_files():
            set_aside(home, job.shard_id)
        for step in reversed(GATED):
            home.withdraw(job.shard_id, step, owned_by(step, job.shard_id))


def _any_downstream(job: Job, clip_ids: set[str]) -> bool:
    root = job.home.root
    try:
        found = set(samples_in_wds(job.home, job.shard_id))
        if (root / table_name("clips", job.shard_id)).exists():
            found |= {row["clip_id"] for row in job.table("clips") if row["usable"]}
    except DamagedError:
        return True
    return not clip_ids.isdisjoint(found)


def build_clips(job: Job) -> Built:
    episodes = load_scan(job.home, job.shard_id)
    tables = gated_rows(
        job.shard_id,
        episodes,
        job.table("alignment"),
        job.table("cameras"),
        job.project.fetch_split(),
        job.home.settings,
    )
    for table, rows in tables.items():
        job.stage_table(table, rows)
    version = digest_value(job.staging.outputs)
    usable = [row["clip_id"] for row in tables["clips"] if row["usable"]]
    shown = usable[:: max(1, len(usable) // _SHEET_CLIPS)][:_SHEET_CLIPS]
    if sheet := contact_sheet(read_fields(job.state, shown)):
        job.staging.write(sheet_name(job.shard_id), sheet)
    broken = [[clip.id, clip.problem] for episode in episodes for clip in episode.clips if clip.problem]
    disagreeing = calibration_problems(tables["views"])
    facts = {
        "rows": {table: len(rows) for table, rows in tables.items()},
        "usable": len(usable),
        "selection": digest_value(export_labels(tables["clips"])),
        "contract": {"count": len(broken), "worst": broken[:_LISTED_PROBLEMS]},
        "calibration": {"count": len(disagreeing), "worst": disagreeing[:_LISTED_PROBLEMS]},
    }
    return Built(facts, version)


def export_labels(clips: list[dict[str, Any]]) -> dict[str, str]:
    """The split of each clip that is to be exported."""
    return {row["clip_id"]: row["split"] for row in clips if row["usable"] and row["split"] in SPLITS}


def build_export(job: Job) -> Built:
    labels, began = export_labels(job.table("clips")), time.monotonic()
    on_disk = job.state.flows_files().keys() >= set(map(episode_of, labels))
    version = job.state.receipts["shard"].version
    samples = {} if on_disk else exported_samples(job.state) or samples_set_aside(job.home, job.shard_id, version)
    if samples.keys() >= labels.keys():  # The flows files were dropped, but the old tars hold every clip.
        clips = ((clip_id, stored_payloads(samples[clip_id])) for clip_id in labels)
    else:
        scans = [clip for episode in load_scan(job.home, job.shard_id) for clip in episode.clips if clip.id in labels]
        clips = flows_payloads(job.restore_flows(), scans)  # type: ignore[assignment]
    total = job.entry.raw_member_bytes
    require_free_space(job.staging.folder, total, f"the tars of {job.shard_id}")
    progress = job.project.progress(f"{job.shard_id} export")
    with TrainingWriter(job.staging, WDS, job.shard_id, shard_number(job.shard_id), job.home.settings.tar_size) as tars:
        for done, (clip_id, payloads) in enumerate(clips, 1):
            tars.add(labels[clip_id], clip_id, payloads)
            progress(total * done // len(labels), total)
    counts = Counter(labels.values())
    facts = {"counts": {split: counts[split] for split in SPLITS}, "overlapping": overlapping_test_clips(labels)}
    return Built(facts | {"seconds": time.monotonic() - began})


BUILDERS: dict[str, Callable[[Job], Built]] = {
    "manifest": build_manifest,
    "cameras": build_cameras,
    "shard": build_shard,
    "scan": build_scan,
    "alignment": build_alignment,
    "clips": build_clips,
    EXPORT: build_export,
}
