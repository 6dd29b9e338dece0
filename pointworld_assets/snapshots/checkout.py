"""Writes a snapshot out as a training folder, or as flows files."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path

import h5py

from pointworld_assets.clips.clip_source import ClipSource, SnapshotSource, rebuilt_package
from pointworld_assets.clips.known_folders import CHECKOUT, Layout, PartFacts, clips_in, packages_in
from pointworld_assets.clips.places import SnapshotBlobs, decode_joints, decode_payloads
from pointworld_assets.clips.snapshot_store import ClipListing, Snapshot, StoredActions
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.droid.fields import ROBOT_FIELDS, by_camera
from pointworld_assets.droid.flows import write_clip
from pointworld_assets.droid.ids import episode_of, key_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.restoring import open_source
from pointworld_assets.engine.action_files import Recordings, write_action_files
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.blame import Streak
from pointworld_assets.fetching.prices import Plan, Price, clip_sizes
from pointworld_assets.fetching.route import Route
from pointworld_assets.outputs import Destination, output_folder, peek_at_folder
from pointworld_assets.outputs.description import Description, Provenance, Report
from pointworld_assets.outputs.folder import OutputFolder
from pointworld_assets.snapshots.capture import extras_of
from pointworld_assets.snapshots.contents import chosen_by, provenance_of, refused_since
from pointworld_assets.tables.schemas import ANNOTATIONS, Row
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.training.tars import stage_tars
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.files import Meter, Staging, digest_bytes
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.records import FORMAT, Model
from pointworld_assets.workspace.text import repeated_flag, some_of


class CheckoutFacts(Model):
    name: str


@dataclass
class Checkout:
    project: Project
    snapshot: Snapshot
    layout: Layout = "wds"
    with_misfits: bool = False
    excluded: Collection[str] = ()
    """Shards to leave out."""

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.excluded) - set(self.snapshot.version.shards)):
            raise UsageError(f"Snapshot {self.snapshot.version.name} has no {some_of(unknown)} to exclude.")
        if self.excluded and not self._shard_ids:
            raise UsageError(f"--exclude leaves nothing of snapshot {self.snapshot.version.name}.")

    @property
    def _shard_ids(self) -> list[str]:
        return [shard_id for shard_id in self.snapshot.version.shards if shard_id not in self.excluded]

    def plan(self, place: Destination | None) -> Plan:
        """The plan that `write` would announce and carry out."""
        with peek_at_folder(self.project.home, place, CHECKOUT) as out:
            self._refuse_another_checkout(out)
            return self._plan(out)

    def write(self, place: Destination) -> Report:
        """A rerun skips finished shards. One that fails by its own fault does not hold up the others."""
        out, receipts, failures = self._claim(place), {}, {}
        plan, streak = self._plan(out), Streak()
        self._route.announce(plan)
        for done, price in enumerate(plan.prices, 1):
            try:
                receipts[price.shard_id] = receipt = self._fill(out, price)
                self.project.progress(CHECKOUT)(receipt.size * done, receipt.size * len(plan.prices))
                streak.note_success()
            except UsageError:
                raise
            except (PointWorldError, OSError) as error:
                failures[price.shard_id] = failure = self._route.blame(price.shard_id, error)
                if not failure.is_own:
                    raise
                if cause := streak.why_stop(failure):
                    raise ShardsFailedError(cause, failures) from error
                self.project.listener.say(f"{price.shard_id} failed: {failure.message}")
        if failures:
            raise ShardsFailedError(f"{out.address} lacks {some_of(list(failures))}. The rest is written.", failures)
        for shard_id in out.parts().keys() & self.excluded:
            out.remove_part(shard_id)
        return out.finish(self._describe(receipts))

    def _fill(self, out: OutputFolder, price: Price) -> Receipt:
        blobs = SnapshotBlobs(self.snapshot, price.shard_id)
        with self._route.reserving(price.shard_id, price.room_bytes) as meter:
            receipt = self._finished(out, blobs) or self._write_shard(out, blobs, meter)
            self._route.release(price.shard_id, but=set(map(episode_of, receipt.inputs.get("misfits", ()))))
            if not packages_in(receipt):  # Earlier releases did not record it, so the folder could serve nothing.
                out.save_record(price.shard_id, CHECKOUT, receipt.with_facts(self._facts(blobs)))
            self._add_actions(out, blobs)
        return receipt

    def _claim(self, place: Destination) -> OutputFolder:
        out, name = output_folder(self.project.home, place, CHECKOUT), self.snapshot.version.name
        with peek_at_folder(self.project.home, place, CHECKOUT) as found:
            self._refuse_another_checkout(found)
        excluding = repeated_flag("--exclude", self.excluded)
        out.claim(
            ["snapshot", "checkout", name, *excluding, "--format", self.layout, "--out", out.address], self.layout
        )
        with out.staging(CHECKOUT) as staging:
            out.publish(CHECKOUT, CHECKOUT, staging, self._inputs([]), CheckoutFacts(name=name))
        return out

    def _refuse_another_checkout(self, out: OutputFolder) -> None:
        earlier = out.receipt(CHECKOUT, CHECKOUT)
        if earlier and earlier.inputs != self._inputs([]) and out.parts():
            raise UsageError(
                f"{out.address} holds another checkout, of {earlier.facts['name']}. Choose a new or empty folder."
            )

    def _describe(self, receipts: dict[str, Receipt]) -> Description:
        version, held = self.snapshot.version, {one for receipt in receipts.values() for one in clips_in(receipt)}
        left_out = [clip_id for receipt in receipts.values() for clip_id in receipt.inputs.get("misfits", ())]
        parts, notes = partial(SnapshotBlobs, self.snapshot), []
        if left_out:
            first = next(part for part, receipt in receipts.items() if "misfits" in receipt.inputs)
            notes.append(f"Left out {len(left_out)} that {self._why_left_out(parts(first))}")
            notes.append(f"They are {some_of(left_out)}. --with-misfits writes them too.")
        elif self.with_misfits and (refused := [one for part in receipts for one in self._refused(parts(part))]):
            notes.append(f"Warning: it holds {len(refused)} clips that the gate has since refused: {some_of(refused)}.")
        if self.excluded:
            notes.append(f"Left out {some_of(sorted(self.excluded))}, so this is not the whole snapshot.")
        report = {"format": FORMAT, "snapshot": version.name, "revision": version.revision, "output": self.layout}
        return Description(
            "A checkout of PointWorld-DROID",
            chosen_by(version)
            | {
                "snapshot": version.name,
                "clips": len(held),
                "left out": len(left_out) or None,
                "excluded shards": ", ".join(sorted(self.excluded)) or None,
            },
            *self._terms(),
            (row for part in receipts for row in self._rows(parts(part)) if row["clip_id"] in held),
            self._language.instructions,
            report | {"snapshot_id": version.id, "clips": len(held), "misfits": left_out, "notes": notes},
        )

    @cached_property
    def _language(self) -> Tables:
        """The snapshot's instructions, or the home's if it has none."""
        if self.snapshot.version.tables.get(ANNOTATIONS.name):
            return self.snapshot
        for note in self.project.fetch_instructions():
            self.project.listener.say(note)
        return self.project.tables

    @cached_property
    def _recordings(self) -> Recordings:
        return Recordings(self.project.trajectories, self._language)

    def _plan(self, out: OutputFolder) -> Plan:
        self._route = Route(self.project, out)
        prices = []
        for shard_id in self._shard_ids:
            blobs = SnapshotBlobs(self.snapshot, shard_id)
            prices.append(
                Price(shard_id, len(blobs.listing.episodes)) if self._finished(out, blobs) else self._price(out, blobs)
            )
        return Plan(self.project, "snapshot checkout", prices, out.disk_path, uploads=out.uploads)

    def _size(self, source: ClipSource, blobs: SnapshotBlobs, clips: dict[str, ClipListing]) -> int:
        size = sum(chunk.size for clip in clips.values() for chunk in clip.chunks)
        size = size or sum(row["size"] for clip_id, row in blobs.contents.items() if clip_id in clips)
        size = size or sum(clip_sizes(source.shard, clips).values())
        return size or source.shard.entry.bytes_of(len(set(map(episode_of, clips))))

    def _misfits(self, blobs: SnapshotBlobs) -> list[str]:
        return [] if self.with_misfits else sorted(self._refused(blobs))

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
        return None if not receipt or out.why_outdated(receipt, self._inputs(self._misfits(blobs))) else receipt

    def _write_shard(self, out: OutputFolder, blobs: SnapshotBlobs, meter: Meter) -> Receipt:
        source, shard_id = self._supplied(out, blobs), blobs.listing.entry.shard_id
        clips, inputs = self._clips(blobs), self._inputs(self._misfits(blobs))  # The download may have found misfits.
        with out.staging(shard_id, meter=meter) as staging:
            if self.layout == "wds":
                labels = {clip_id: clip.split for clip_id, clip in clips.items()}
                stage_tars(staging, shard_id, labels, source.read, self.snapshot.version.settings["tar_size"])
            else:
                _stage_flows(source, clips, staging, blobs)
            return out.publish_part(shard_id, staging, inputs, self._facts(blobs))

    def _facts(self, blobs: SnapshotBlobs) -> PartFacts:
        entry = blobs.listing.entry
        package = entry.digest if self.layout == "wds" else rebuilt_package(entry)
        return PartFacts(clips=list(self._clips(blobs)), packages=[package])

    # An imported snapshot does the rest in its own way.

    def _terms(self) -> tuple[Provenance, dict[str, bytes]]:
        version = self.snapshot.version
        return provenance_of(version), {name: self.snapshot.blobs.read(blob) for name, blob in version.licences.items()}

    def _refused(self, blobs: SnapshotBlobs) -> list[str]:
        return refused_since(self.project, blobs)

    def _why_left_out(self, blobs: SnapshotBlobs) -> str:
        return "misfit, or whose shard the gate has since refused."

    def _price(self, out: OutputFolder, blobs: SnapshotBlobs) -> Price:
        source, clips = SnapshotSource(self.snapshot, blobs, out), self._clips(blobs)
        uuids = set(map(episode_of, clips))
        return self._route.price(source.shard, uuids, bool(source.missing(clips)), self._size(source, blobs, clips))

    def _supplied(self, out: OutputFolder, blobs: SnapshotBlobs) -> ClipSource:
        source = SnapshotSource(self.snapshot, blobs, out)
        self._route.supply(source, self._clips(blobs), origin=self._origin)
        return source

    def _origin(self) -> tuple[Source, str]:
        # A folder may have moved to where SOURCE points now; the checksums will tell.
        version, settings = self.snapshot.version, self.project.settings
        is_gone = abilities_of(version.source).on_disk and not Path(version.source).is_dir()
        address = settings.source if is_gone and abilities_of(settings.source).own_copy else version.source
        return open_source(address, settings, self.project.listener.say), version.revision

    def _rows(self, blobs: SnapshotBlobs) -> list[Row]:
        names = ("episodes", "alignment", "clips")
        episodes, judged, rows = (self.snapshot.rows(name, blobs.listing.entry.shard_id) for name in names)
        scenes = {row["episode_uuid"]: {"scene_path": row["scene_path"]} for row in episodes}
        by_id = {row["clip_id"]: row | blobs.contents.get(row["clip_id"], {}) for row in judged}
        return [by_id[row["clip_id"]] | scenes[row["episode_uuid"]] | row for row in rows]

    def _add_actions(self, out: OutputFolder, blobs: SnapshotBlobs) -> None:
        source = SnapshotSource(self.snapshot, blobs, out)

        @cache
        def stored() -> dict[str, ClipActions]:
            blob = blobs.listing.actions
            return StoredActions.from_bytes(self.snapshot.blobs.read(blob), blob).clips if blob else {}

        @cache
        def rows() -> dict[str, Row]:
            self._recordings.begin_fetching(found := self._rows(blobs))
            return {row["clip_id"]: row for row in found}

        def look_up(clip_id: str) -> ClipActions:
            if (found := stored().get(clip_id)) and found.commands:
                return found._replace(instructions=self._recordings.instructions_of(clip_id))
            joints = decode_payloads(source.read(clip_id, ["joint_positions.npy"]))["joint_positions"]
            return self._recordings.actions_of(rows()[clip_id], joints)

        write_action_files(out, source.shard.id, CHECKOUT, self._recordings.instructions_digest, look_up)


def _stage_flows(source: ClipSource, clips: dict[str, ClipListing], staging: Staging, blobs: SnapshotBlobs) -> None:
    """What a snapshot has only from its tables is completed from the home's scan."""
    scans = StoredShard(source.shard.home, source.shard.entry).scanned_episodes
    for uuid, clip_ids in groupby(clips, episode_of):
        scan = None if blobs.listing.episodes[uuid] else scans.get(uuid)
        attributes = (scan or blobs.episode(uuid)).attributes
        extras = {clip.id: extras_of(clip) for clip in (scan.clips if scan else ()) if clip.id in clips}
        with staging.path(f"{uuid}{FLOWS_SUFFIX}") as path, h5py.File(path, "w", locking=False) as file:
            file.attrs.update({name: value for name, value in attributes.items() if value is not None})
            for clip_id in clip_ids:
                fields, joints = source.fields(clip_id), extras.get(clip_id, clips[clip_id].extras)
                robot = {name: fields[name] for name in ROBOT_FIELDS}
                robot |= {name: decode_joints(content) for name, content in joints.items()}
                write_clip(file, key_of(clip_id), robot, by_camera(fields))
