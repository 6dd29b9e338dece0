"""The `release` step: pins a revision, and fetches the manifest and the cameras."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pointworld_assets.clips.known_folders import make_definition_folders
from pointworld_assets.clips.stored import RESTORE, SCAN
from pointworld_assets.droid.calibration import CAMERAS_FILE, cameras_digest, read_calibration
from pointworld_assets.droid.ids import SHARD, lab_of
from pointworld_assets.droid.manifest import (
    CAMERAS,
    MANIFEST_COPY,
    MANIFEST_PATH,
    MOST_MANIFEST_BYTES,
    RELEASE,
    CamerasOfShard,
    Manifest,
    ReleaseFacts,
    parse_manifest,
    part_path,
)
from pointworld_assets.engine.materialize import withdraw
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.step import Shown
from pointworld_assets.steps.cameras import CAMERA_FILES
from pointworld_assets.transfer.packages import Contents, Unpacked, stage_file, unpack, verified_blocks
from pointworld_assets.transfer.sources import AbsentFolderError, RemoteFile
from pointworld_assets.upgrade import note_format
from pointworld_assets.workspace.errors import (
    DamagedError,
    NotFoundError,
    PointWorldError,
    UnreachableError,
    UsageError,
)
from pointworld_assets.workspace.files import Staging
from pointworld_assets.workspace.home import Inputs, Receipt, table_name
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.text import format_bytes

CODE_VERSION = 1
_KEPT = {RESTORE, SCAN}
_QUICKLY_PINNED = 5000
_MOST_CAMERAS_BYTES = 4_000_000_000


class _CameraFilesFacts(Model):
    passed_over: int = 0


def release_goal(project: Project, thorough: bool = True) -> tuple[Inputs, str | None]:
    """Ask the source for its revision. Returns the release's inputs, and why it is outdated if it is."""
    home = project.home
    inputs = {"source": project.source.identity, "revision": project.source.latest_revision()}
    inputs |= {"code version": str(CODE_VERSION)}
    if not project.pinned:
        return inputs, "not made yet"
    reason = home.why_outdated(project.pinned.receipt, inputs)
    if not reason and thorough:
        cameras = home.receipt(RELEASE, CAMERA_FILES)
        reason = home.why_outdated(cameras, cameras.inputs if cameras else {})
    return inputs, reason or ("shards left the manifest" if _left_the_manifest(project) else None)


def needs_pinning(project: Project, warn: Callable[[str], None], thorough: bool = True) -> bool:
    """A source that is out of reach does not stop work on what is here already. Nor, in a run, does an absent disk."""
    tolerated = (UnreachableError, AbsentFolderError, NotFoundError) if thorough else (UnreachableError,)
    try:
        return release_goal(project, thorough)[1] is not None
    except tolerated as error:
        if not project.pinned or project.pinned.source != project.source.identity:
            raise
        warn(f"Going on with the pinned revision {project.pinned.revision}: {error}")
        return False


def pin_if_needed(project: Project, warn: Callable[[str], None]) -> None:
    """For commands that work without Dagster."""
    if needs_pinning(project, warn, thorough=False):
        pin_release(project)


def pin_unless_pinned(project: Project, warn: Callable[[str], None]) -> None:
    """A pinned release stays pinned: a subset's chunks on many machines must agree on it."""
    current = project.pinned and project.pinned.source == project.source.identity and not project.manifest_changed()
    if not current and project.home.writable:
        pin_if_needed(project, warn)


def pin_release(project: Project) -> Outcome:
    with project.home.lock(RELEASE):
        project.forget_release()
        inputs, reason = release_goal(project)
        if reason:
            _fetch_release(project, inputs)
            project.forget_release()
        back_up_release(project)
        make_definition_folders(project.home)
    for shard_id in _left_the_manifest(project):
        _retire(project, shard_id)
    return Outcome(project.release.receipt, reused=not reason)


def show_release(project: Project, receipt: Receipt) -> Shown:
    release = project.release
    shards = release.manifest.shards
    return {
        "source": project.settings.source,
        "revision": release.revision,
        "data": "synthetic" if release.manifest.synthetic else "as released",
        "shards": len(shards),
        "episodes": sum(len(shard.members) for shard in shards),
        "files passed over, since they are of no episode": release.passed_over,
        "packed": format_bytes(sum(shard.packed_bytes for shard in shards)),
        "restored": format_bytes(sum(shard.raw_member_bytes for shard in shards)),
    }


def back_up_release(project: Project) -> None:
    for name in (RELEASE, CAMERA_FILES):
        project.home.back_up(RELEASE, name)


def _fetch_release(project: Project, inputs: Inputs) -> None:
    from pointworld_assets.tables.parquet import encode_table

    source, revision = project.source, inputs["revision"]
    files = source.listing(revision)
    small = {file.path: file for file in files if file.path == MANIFEST_PATH or file.path.startswith("LICENSE")}
    if MANIFEST_PATH not in small:
        raise PointWorldError(f"{source.describe(MANIFEST_PATH)} does not exist. Is SOURCE the right repository?")
    if large := next((file for file in small.values() if file.size > MOST_MANIFEST_BYTES), None):
        raise PointWorldError(
            f"{source.describe(large.path)} is larger than the limit of {MOST_MANIFEST_BYTES:,} bytes."
        )
    contents = {path: b"".join(verified_blocks(source, revision, [file])) for path, file in small.items()}
    manifest = parse_manifest(contents[MANIFEST_PATH], source.describe(MANIFEST_PATH))
    if project.pinned and project.pinned.manifest.synthetic != manifest.synthetic:
        held = "real" if manifest.synthetic else "synthetic"
        raise UsageError(
            f"{project.home.root} holds {held} data and SOURCE does not. Give each its own home, with --home."
        )
    if (episodes := len(manifest.shard_by_episode)) > _QUICKLY_PINNED:
        project.listener.say(f"Fetching the cameras files of {episodes:,} episodes, once for this release.")
    cameras = _fetch_cameras(project, revision, package_parts(project, files, CAMERAS))
    with project.home.staging(RELEASE) as staging:
        for path, content in contents.items():
            staging.write(MANIFEST_COPY if path == MANIFEST_PATH else f"release/{path}", content)
        rows = [
            {"shard_id": entry.shard_id, "episode_uuid": episode, "lab": lab_of(episode)}
            for entry in manifest.entries.values()
            for episode in entry.episodes
        ]
        staging.write(table_name("manifest", RELEASE), encode_table("manifest", rows))
        facts = ReleaseFacts(files=files, cameras=_by_shard(project, manifest, cameras))
        facts.passed_over = cameras.facts_as(_CameraFilesFacts).passed_over
        project.publish(RELEASE, RELEASE, staging, inputs, facts)
        note_format(project.home)


def _fetch_cameras(project: Project, revision: str, parts: list[RemoteFile]) -> Receipt:
    inputs = {"package": [part.sha256 or revision for part in parts]}
    receipt = project.home.receipt(RELEASE, CAMERA_FILES)
    if receipt and not project.home.why_outdated(receipt, inputs):
        return receipt
    with project.home.staging(RELEASE, CAMERA_FILES) as staging:
        contents = Contents(CAMERAS_FILE.fullmatch, _MOST_CAMERAS_BYTES)
        facts = _CameraFilesFacts(
            passed_over=len(unpack_package(project, revision, parts, staging, contents).passed_over)
        )
        return project.publish(RELEASE, CAMERA_FILES, staging, inputs, facts)


def _by_shard(project: Project, manifest: Manifest, cameras: Receipt) -> dict[str, CamerasOfShard]:
    digests = {name: digest for name, (_, digest) in cameras.outputs.items()}
    summary, size, progress = {}, cameras.size, project.progress("reading the cameras")
    for done, entry in enumerate(manifest.shards, 1):
        successes = 0
        for episode in entry.episodes:
            with suppress(DamagedError, FileNotFoundError):  # The calibration check reports these.
                successes += "/success/" in read_calibration(project.home.root, episode, with_poses=False).scene_path
        progress(size * done // len(manifest.shards), size)
        summary[entry.shard_id] = CamerasOfShard(digest=cameras_digest(entry.episodes, digests), successes=successes)
    return summary


def package_parts(project: Project, files: list[RemoteFile], package: str) -> list[RemoteFile]:
    listed = {file.path: file for file in files if file.path.startswith(f"{package}/")}
    paths = [part_path(package, number) for number in range(max(len(listed), 1))]
    if absent := next((path for path in paths if path not in listed), None):
        raise PointWorldError(f"{project.source.describe(absent)} is missing. Put it there and run again.")
    return [listed[path] for path in paths]


def unpack_package(
    project: Project, revision: str, parts: list[RemoteFile], staging: Staging, contents: Contents
) -> Unpacked:
    package = parts[0].path.rpartition("/")[0]
    blocks = verified_blocks(project.source, revision, parts, project.progress(package))
    return unpack(blocks, project.source.describe(parts[0].path), contents, partial(stage_file, staging))


def _left_the_manifest(project: Project) -> list[str]:
    """Such shards as are still in use."""
    gone = (s for s in project.home.scopes() if re.fullmatch(SHARD, s) and s not in project.manifest.entries)
    return [shard_id for shard_id in gone if set(project.home.steps(shard_id)) & project.steps.keys() - _KEPT]


def _retire(project: Project, shard_id: str) -> None:
    """Take a shard that left the manifest out of use. What cost a download is kept: SOURCE may just be wrong."""
    withdraw(project.home, shard_id, (step for step in project.steps.values() if step.name not in _KEPT))
