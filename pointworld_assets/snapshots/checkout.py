"""Writes a snapshot out as a training folder, or as flows files."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py

from pointworld_assets.clips.clip_source import ClipSource, SnapshotSource, rebuilt_package
from pointworld_assets.clips.known_folders import CHECKOUT, Layout, PartFacts, clips_in
from pointworld_assets.clips.places import SnapshotBlobs, decode_joints
from pointworld_assets.clips.snapshot_store import ClipListing, Snapshot, Version
from pointworld_assets.droid.fields import ROBOT_FIELDS, by_camera
from pointworld_assets.droid.flows import write_clip
from pointworld_assets.droid.ids import episode_of, key_of, shard_number
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.restoring import open_source
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.prices import Plan, Price, clip_sizes
from pointworld_assets.fetching.route import Route
from pointworld_assets.outputs import Destination, output_folder, peek_at_folder
from pointworld_assets.outputs.description import Description
from pointworld_assets.outputs.folder import OutputFolder, describe_removed
from pointworld_assets.snapshots.contents import provenance_of, refused_since
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.tars import TrainingWriter
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import Meter, Staging, digest_bytes
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.records import FORMAT, Model
from pointworld_assets.workspace.text import some_of


class CheckoutFacts(Model):
    name: str


@dataclass
class Checkout:
    project: Project
    snapshot: Snapshot
    layout: Layout = "wds"
    with_misfits: bool = False

    def plan(self, place: Destination | None) -> Plan:
        """The plan that `write` would announce and carry out."""
        with peek_at_folder(self.project.home, place, CHECKOUT) as out:
            self._refuse_another_checkout(out)
            return self._plan(Route(self.project, out), out)

    def write(self, place: Destination) -> dict[str, Any]:
        """Returns the report. A rerun skips finished shards."""
        out, receipts = self._claim(place), {}
        route = Route(self.project, out)
        route.announce(plan := self._plan(route, out))
        for done, price in enumerate(plan.prices, 1):
            blobs = SnapshotBlobs(self.snapshot, price.shard_id)
            with route.reserving(price.shard_id, price.keep_bytes + price.passing_bytes) as meter:
                receipt = self._finished(out, blobs) or self._write_shard(route, out, blobs, meter)
                route.release(price.shard_id)
            receipts[price.shard_id] = receipt
            self.project.progress(CHECKOUT)(receipt.size * done, receipt.size * len(plan.prices))
        out.finish(description := self._describe(out, receipts))
        return description.report

    def _claim(self, place: Destination) -> OutputFolder:
        out, name = output_folder(self.project.home, place, CHECKOUT), self.snapshot.version.name
        with peek_at_folder(self.project.home, place, CHECKOUT) as found:
            self._refuse_another_checkout(found)
        out.claim(["snapshot", "checkout", name, "--format", self.layout, "--out", out.address], self.layout)
        with out.staging(CHECKOUT) as staging:
            out.publish(CHECKOUT, CHECKOUT, staging, self._inputs([]), CheckoutFacts(name=name))
        return out

    def _refuse_another_checkout(self, out: OutputFolder) -> None:
        earlier = out.receipt(CHECKOUT, CHECKOUT)
        if earlier and earlier.inputs != self._inputs([]) and out.parts():
            raise UsageError(
                f"{out.address} holds another checkout, of {earlier.facts['name']}. Choose a new or empty folder."
            )

    def _describe(self, out: OutputFolder, receipts: dict[str, Receipt]) -> Description:
        version, held = self.snapshot.version, {one for receipt in receipts.values() for one in clips_in(receipt)}
        left_out = [clip_id for receipt in receipts.values() for clip_id in receipt.inputs.get("misfits", ())]
        notes = describe_removed(out.removed)
        if left_out:
            notes.append(
                f"Left out {len(left_out)} that misfit, or whose shard the gate has since refused: "
                f"{some_of(left_out)}. --with-misfits writes them too."
            )
        elif self.with_misfits and (
            refused := [
                one for part in receipts for one in refused_since(self.project, SnapshotBlobs(self.snapshot, part))
            ]
        ):
            notes.append(f"Warning: it holds {len(refused)} clips that the gate has since refused: {some_of(refused)}.")
        report = {"format": FORMAT, "snapshot": version.name, "revision": version.revision, "output": self.layout}
        return Description(
            "A checkout of PointWorld-DROID",
            {"snapshot": version.name, "where": version.where, "clips": len(held), "left out": len(left_out) or None},
            provenance_of(version),
            {name: self.snapshot.blobs.read(blob) for name, blob in version.licences.items()},
            (row for row in self._rows() if row["clip_id"] in held),
            self.snapshot.instructions,
            report | {"clips": len(held), "misfits": left_out, "notes": notes, **out.removed},
        )

    def _rows(self) -> Iterator[Row]:
        tables, blobs = self.snapshot.version.tables, self.snapshot.blobs
        for shard_id in self.snapshot.version.shards:
            names = ("episodes", "alignment", "clips")
            episodes, judged, rows = (read_rows(blobs.checked_path(tables[name][shard_id])) for name in names)
            scenes = {row["episode_uuid"]: {"scene_path": row["scene_path"]} for row in episodes}
            by_id = {row["clip_id"]: row for row in judged}
            yield from (by_id[row["clip_id"]] | scenes[row["episode_uuid"]] | row for row in rows)

    def _plan(self, route: Route, out: OutputFolder) -> Plan:
        prices = [self._price(route, out, SnapshotBlobs(self.snapshot, one)) for one in self.snapshot.version.shards]
        return Plan(self.project, "snapshot checkout", prices, None if out.uploads else out.root, uploads=out.uploads)

    def _price(self, route: Route, out: OutputFolder, blobs: SnapshotBlobs) -> Price:
        entry, source = blobs.listing.entry, SnapshotSource(self.snapshot, blobs, out)
        if self._finished(out, blobs):
            return Price(entry.shard_id, len(blobs.listing.episodes))
        clips = self._clips(blobs)
        uuids = set(map(episode_of, clips))
        size = sum(chunk.size for clip in clips.values() for chunk in clip.chunks)
        size = size or sum(clip_sizes(source.shard, clips).values()) or entry.bytes_of(len(uuids))
        return route.price(source.shard, uuids, bool(source.missing(clips)), size)

    def _misfits(self, blobs: SnapshotBlobs) -> list[str]:
        return [] if self.with_misfits else sorted(refused_since(self.project, blobs))

    def _clips(self, blobs: SnapshotBlobs) -> dict[str, ClipListing]:
        misfits, episodes = set(self._misfits(blobs)), map(blobs.episode, blobs.listing.episodes)
        return {name: clip for episode in episodes for name, clip in episode.clips.items() if name not in misfits}

    @cached_property
    def _digest(self) -> str:
        return digest_bytes(self.snapshot.version.to_bytes())

    def _inputs(self, misfits: list[str]) -> Inputs:
        return {"snapshot": self._digest, "format": self.layout, **({"misfits": misfits} if misfits else {})}

    def _finished(self, out: OutputFolder, blobs: SnapshotBlobs) -> Receipt | None:
        receipt = out.receipt(blobs.listing.entry.shard_id, CHECKOUT)
        return None if out.why_outdated(receipt, self._inputs(self._misfits(blobs))) else receipt

    def _write_shard(self, route: Route, out: OutputFolder, blobs: SnapshotBlobs, meter: Meter) -> Receipt:
        version, entry, source = self.snapshot.version, blobs.listing.entry, SnapshotSource(self.snapshot, blobs, out)
        route.supply(source, self._clips(blobs), origin=partial(_origin, self.project, version))
        clips, inputs = self._clips(blobs), self._inputs(self._misfits(blobs))  # The download may have found misfits.
        with out.staging(entry.shard_id) as staging:
            staging.meter = meter
            if self.layout == "wds":
                _stage_tars(source, clips, staging, version.settings["tar_size"])
            else:
                _stage_flows(source, clips, staging, blobs)
            package = entry.digest if self.layout == "wds" else rebuilt_package(entry)
            return out.publish_part(entry.shard_id, staging, inputs, PartFacts(clips=list(clips), packages=[package]))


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
