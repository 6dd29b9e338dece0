"""Writes a snapshot out as a training folder, or as flows files."""

from pathlib import Path

import h5py

from pointworld_assets.catalog.fields import ROBOT_FIELDS, by_camera
from pointworld_assets.pipeline.folders import Layout, claim_folder
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.release.flows_writer import write_clip
from pointworld_assets.release.ids import shard_number
from pointworld_assets.release.manifest import FLOWS_SUFFIX
from pointworld_assets.snapshots.contents import ShardContents
from pointworld_assets.snapshots.reading import decode_chunk, decode_extra
from pointworld_assets.snapshots.versions import Snapshot
from pointworld_assets.training.decode import stem
from pointworld_assets.training.tars import Payload, TrainingWriter
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.digests import digest_bytes
from pointworld_assets.workspace.errors import UsageError

CHECKOUT = "checkout"


def check_out(project: Project, snapshot: Snapshot, folder: Path, layout: Layout = "wds") -> int:
    """Returns how many clips the folder holds. A rerun skips finished shards."""
    version, out = snapshot.version, claim_folder(project.home, folder, CHECKOUT)
    inputs = {"snapshot": digest_bytes(version.to_bytes()), "format": layout}
    with out.staging(CHECKOUT) as staging:
        if (claim := out.receipt(CHECKOUT, CHECKOUT)) and claim.inputs != inputs and out.scopes() != [CHECKOUT]:
            raise UsageError(
                f"{folder} holds another checkout, of {claim.facts['name']}. Choose a new or empty folder."
            )
        for name, blob in version.licences.items():
            staging.write(name, snapshot.blobs.read(blob))
        out.publish(CHECKOUT, CHECKOUT, staging, inputs, {"name": version.name})
    count = 0
    for done, shard_id in enumerate(version.shards, 1):
        with out.staging(shard_id) as staging, out.staging(shard_id, "fetched") as scratch:
            receipt = out.receipt(shard_id, CHECKOUT)
            if not receipt or out.why_outdated(receipt, inputs):
                contents = ShardContents(project, snapshot, shard_id, scratch)
                clips = (_stage_tars if layout == "wds" else _stage_flows)(snapshot, contents, staging)
                receipt = out.publish(shard_id, CHECKOUT, staging, inputs, {"clips": clips})
        count += len(receipt.facts["clips"])
        project.progress(CHECKOUT)(receipt.size * done, receipt.size * len(version.shards))
    return count


def refused_since(project: Project, snapshot: Snapshot) -> list[str]:
    """The snapshot's shards that the gate has since blocked, or found new misfits in."""
    refused = []
    for shard_id in snapshot.version.shards.keys() & (project.manifest.entries if project.pinned else ()):
        state, blobs = ShardState(project, shard_id), snapshot.shard(shard_id).episodes.values()
        if state.blocked or (state.misfits and any(state.misfits & snapshot.episode(b).clips.keys() for b in blobs)):
            refused.append(shard_id)
    return sorted(refused)


def _stage_tars(snapshot: Snapshot, contents: ShardContents, staging: Staging) -> list[str]:
    shard_id, written = contents.listing.entry.shard_id, []
    with TrainingWriter(staging, "", shard_id, shard_number(shard_id), snapshot.version.settings["tar_size"]) as tars:
        for blob in contents.listing.episodes.values():
            for clip_id, clip in snapshot.episode(blob).clips.items():
                found = contents.read(clip_id, clip, clip.chunks)
                tars.add(clip.split, clip_id, [Payload(c.field, [found[c.field]], c.sha256) for c in clip.chunks])
                written.append(clip_id)
    return written


def _stage_flows(snapshot: Snapshot, contents: ShardContents, staging: Staging) -> list[str]:
    written = []
    for uuid, blob in contents.listing.episodes.items():
        episode = snapshot.episode(blob)
        if not episode.clips:
            continue
        with staging.path(f"{uuid}{FLOWS_SUFFIX}") as path, h5py.File(path, "w", locking=False) as file:
            file.attrs.update({name: value for name, value in episode.attributes.items() if value is not None})
            for clip_id, clip in episode.clips.items():
                found = contents.read(clip_id, clip, clip.chunks)
                fields = {stem(field): decode_chunk(field, content) for field, content in found.items()}
                robot = {name: fields[name] for name in ROBOT_FIELDS}
                robot |= {name: decode_extra(content) for name, content in clip.extras.items()}
                write_clip(file, clip_id.rpartition("-")[2], robot, by_camera(fields))
                written.append(clip_id)
    return written
