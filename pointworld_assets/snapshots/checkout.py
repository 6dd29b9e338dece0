"""Writes a snapshot out as a training folder, or as flows files."""

from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import h5py

from pointworld_assets.clips.folders import CHECKOUT, FolderFacts, Layout, claim_folder, clips_in, finish_folder
from pointworld_assets.clips.places import Download, SnapshotBlobs
from pointworld_assets.clips.snapshot_listings import ClipListing, Snapshot, Version
from pointworld_assets.clips.source import ClipSource, SnapshotSource
from pointworld_assets.clips.stored_episode import decode_joints
from pointworld_assets.droid.fields import ROBOT_FIELDS, by_camera
from pointworld_assets.droid.flows_writer import write_clip
from pointworld_assets.droid.ids import episode_of, key_of, shard_number
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.source import open_source
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.snapshots.reading import misfits_since
from pointworld_assets.training.tars import TrainingWriter
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.digests import digest_bytes
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Inputs


class CheckoutFacts(Model):
    name: str


class CheckedOut(NamedTuple):
    clips: int
    misfits: list[str]
    """Left out, because the gate has found them to misfit since."""


def check_out(
    project: Project, snapshot: Snapshot, folder: Path | BucketPath, layout: Layout = "wds", with_misfits: bool = False
) -> CheckedOut:
    """A rerun skips finished shards."""
    version, out = snapshot.version, claim_folder(project.home, folder, CHECKOUT)
    inputs: Inputs = {"snapshot": digest_bytes(version.to_bytes()), "format": layout}
    with out.staging(CHECKOUT) as staging:
        if (claim := out.receipt(CHECKOUT, CHECKOUT)) and claim.inputs != inputs and out.scopes() != [CHECKOUT]:
            name = claim.facts_as(CheckoutFacts).name
            raise UsageError(f"{folder} holds another checkout, of {name}. Choose a new or empty folder.")
        for name, blob in version.licences.items():
            staging.write(name, snapshot.blobs.read(blob))
        out.publish(CHECKOUT, CHECKOUT, staging, inputs, CheckoutFacts(name=version.name))
    count, left_out = 0, []
    for done, shard_id in enumerate(version.shards, 1):
        blobs = SnapshotBlobs(snapshot, shard_id)
        misfits = [] if with_misfits else sorted(filter(blobs.clip, misfits_since(project, blobs.listing.entry)))
        own_inputs = inputs | ({"misfits": misfits} if misfits else {})
        with out.staging(shard_id) as staging, out.staging(shard_id, "fetched") as scratch:
            receipt = out.receipt(shard_id, CHECKOUT)
            if not receipt or out.why_outdated(receipt, own_inputs):
                listing, origin = blobs.listing, partial(_origin, project, version)
                download = Download(listing.entry, listing.episodes, origin, scratch, project.progress(shard_id))
                source = SnapshotSource(snapshot, blobs, download)
                clips = {
                    c: clip
                    for uuid in listing.episodes
                    for c, clip in blobs.episode(uuid).clips.items()
                    if c not in misfits
                }
                if layout == "wds":
                    _stage_tars(source, clips, staging, version.settings["tar_size"])
                else:
                    _stage_flows(source, clips, staging, blobs)
                receipt = out.publish(shard_id, CHECKOUT, staging, own_inputs, FolderFacts(clips=list(clips)))
        count += len(clips_in(receipt))
        left_out += misfits
        project.progress(CHECKOUT)(receipt.size * done, receipt.size * len(version.shards))
    finish_folder(project.home, out, CHECKOUT)
    return CheckedOut(count, left_out)


def refused_since(project: Project, snapshot: Snapshot) -> list[str]:
    """The snapshot's shards that the gate has since blocked, or found new misfits in."""
    refused = []
    for shard_id in sorted(snapshot.version.shards.keys() & (project.manifest.entries if project.pinned else ())):
        verdict = Shard(project, shard_id).verdict
        if verdict.shard_refusal or any(map(SnapshotBlobs(snapshot, shard_id).clip, verdict.misfits)):
            refused.append(shard_id)
    return refused


def _origin(project: Project, version: Version) -> tuple[Source, str]:
    # A folder may have moved to where SOURCE points now; the checksums will tell.
    now = project.settings.source
    moved = abilities_of(version.source).on_disk and not Path(version.source).is_dir() and abilities_of(now).own_copy
    return open_source(now if moved else version.source, project.settings, project.listener.say), version.revision


def _stage_tars(source: ClipSource, clips: dict[str, ClipListing], staging: Staging, tar_size: int) -> None:
    with TrainingWriter(staging, "", source.shard.id, shard_number(source.shard.id), tar_size) as tars:
        for clip_id, clip in clips.items():
            tars.add(clip.split, clip_id, source.read(clip_id))


def _stage_flows(source: ClipSource, clips: dict[str, ClipListing], staging: Staging, blobs: SnapshotBlobs) -> None:
    for uuid, clip_ids in groupby(clips, episode_of):
        with staging.path(f"{uuid}{FLOWS_SUFFIX}") as path, h5py.File(path, "w", locking=False) as file:
            attributes = blobs.episode(uuid).attributes
            file.attrs.update({name: value for name, value in attributes.items() if value is not None})
            for clip_id in clip_ids:
                fields = source.fields(clip_id)
                robot = {name: fields[name] for name in ROBOT_FIELDS}
                robot |= {name: decode_joints(content) for name, content in clips[clip_id].extras.items()}
                write_clip(file, key_of(clip_id), robot, by_camera(fields))
