"""Writes a snapshot out as a training folder, or as flows files."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import h5py

from pointworld_assets.clips.bucket_folder import BucketFolder
from pointworld_assets.clips.folders import (
    CHECKOUT,
    FolderFacts,
    Layout,
    claim_folder,
    clips_in,
    finish_folder,
    peek_at_folder,
)
from pointworld_assets.clips.places import SnapshotBlobs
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
from pointworld_assets.fetching.prices import Plan, Price, clip_sizes
from pointworld_assets.fetching.route import Route
from pointworld_assets.snapshots.reading import misfits_since
from pointworld_assets.training.tars import TrainingWriter
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.atomic import Meter, Staging
from pointworld_assets.workspace.digests import digest_bytes
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Inputs, Receipt, Store


class CheckoutFacts(Model):
    name: str


class CheckedOut(NamedTuple):
    clips: int
    misfits: list[str]
    """Left out, because the gate has found them to misfit since."""


@dataclass
class Checkout:
    project: Project
    snapshot: Snapshot
    layout: Layout = "wds"
    with_misfits: bool = False

    def plan(self, folder: Path | BucketPath | None) -> Plan:
        """The plan that `write` would announce and carry out."""
        with peek_at_folder(folder, CHECKOUT) as out:
            plan = self._plan(Route(self.project, out), out)
        plan.output = plan.output if isinstance(folder, Path) else None
        return plan

    def write(self, folder: Path | BucketPath) -> CheckedOut:
        """A rerun skips finished shards."""
        project, version, out = self.project, self.snapshot.version, claim_folder(self.project.home, folder, CHECKOUT)
        with out.staging(CHECKOUT) as staging:
            claim = out.receipt(CHECKOUT, CHECKOUT)
            if claim and claim.inputs != self._inputs([]) and out.scopes() != [CHECKOUT]:
                name = claim.facts_as(CheckoutFacts).name
                raise UsageError(f"{folder} holds another checkout, of {name}. Choose a new or empty folder.")
            for name, blob in version.licences.items():
                staging.write(name, self.snapshot.blobs.read(blob))
            out.publish(CHECKOUT, CHECKOUT, staging, self._inputs([]), CheckoutFacts(name=version.name))
        route, count, left_out = Route(project, out), 0, []
        route.announce(plan := self._plan(route, out))
        for done, price in enumerate(plan.prices, 1):
            blobs = SnapshotBlobs(self.snapshot, price.shard_id)
            with route.reserving(price.shard_id, price.keep_bytes + price.passing_bytes) as meter:
                receipt = self._finished(out, blobs) or self._write_shard(route, out, blobs, meter)
                route.release(price.shard_id)
            count += len(clips_in(receipt))
            left_out += receipt.inputs.get("misfits", [])
            project.progress(CHECKOUT)(receipt.size * done, receipt.size * len(version.shards))
        finish_folder(project.home, out, CHECKOUT)
        return CheckedOut(count, left_out)

    def _plan(self, route: Route, out: Store) -> Plan:
        prices = [self._price(route, out, SnapshotBlobs(self.snapshot, one)) for one in self.snapshot.version.shards]
        return Plan(self.project, "snapshot checkout", prices, out.root, uploads=isinstance(out, BucketFolder))

    def _price(self, route: Route, out: Store, blobs: SnapshotBlobs) -> Price:
        entry, source = blobs.listing.entry, SnapshotSource(self.snapshot, blobs)
        if self._finished(out, blobs):
            return Price(entry.shard_id, len(blobs.listing.episodes))
        clips = self._clips(blobs)
        uuids = set(map(episode_of, clips))
        size = sum(chunk.size for clip in clips.values() for chunk in clip.chunks)
        size = size or sum(clip_sizes(source.shard, clips).values()) or entry.bytes_of(len(uuids))
        return route.price(source.shard, uuids, bool(source.missing(clips)), size)

    def _misfits(self, blobs: SnapshotBlobs) -> list[str]:
        return [] if self.with_misfits else sorted(filter(blobs.clip, misfits_since(self.project, blobs.listing.entry)))

    def _clips(self, blobs: SnapshotBlobs) -> dict[str, ClipListing]:
        misfits, episodes = set(self._misfits(blobs)), map(blobs.episode, blobs.listing.episodes)
        return {name: clip for episode in episodes for name, clip in episode.clips.items() if name not in misfits}

    @cached_property
    def _digest(self) -> str:
        return digest_bytes(self.snapshot.version.to_bytes())

    def _inputs(self, misfits: list[str]) -> Inputs:
        return {"snapshot": self._digest, "format": self.layout, **({"misfits": misfits} if misfits else {})}

    def _finished(self, out: Store, blobs: SnapshotBlobs) -> Receipt | None:
        receipt = out.receipt(blobs.listing.entry.shard_id, CHECKOUT)
        return None if out.why_outdated(receipt, self._inputs(self._misfits(blobs))) else receipt

    def _write_shard(self, route: Route, out: Store, blobs: SnapshotBlobs, meter: Meter) -> Receipt:
        version, entry, source = self.snapshot.version, blobs.listing.entry, SnapshotSource(self.snapshot, blobs)
        route.supply(source, self._clips(blobs), origin=partial(_origin, self.project, version))
        clips, inputs = self._clips(blobs), self._inputs(self._misfits(blobs))  # The download may have found misfits.
        with out.staging(entry.shard_id) as staging:
            staging.meter = meter
            if self.layout == "wds":
                _stage_tars(source, clips, staging, version.settings["tar_size"])
            else:
                _stage_flows(source, clips, staging, blobs)
            # Its flows files are rebuilt from the clips, so only its tars can stand in for a download.
            facts = FolderFacts(clips=list(clips), packages=[entry.digest] if self.layout == "wds" else [])
            return out.publish(entry.shard_id, CHECKOUT, staging, inputs, facts)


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
