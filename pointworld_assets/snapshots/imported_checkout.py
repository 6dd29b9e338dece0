"""Checks out a snapshot that came as a file. That says only which clips: the source and the verdict are the home's."""

from dataclasses import dataclass

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import CHECKOUT
from pointworld_assets.clips.places import SnapshotBlobs
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.access import folder_rows
from pointworld_assets.engine.action_files import Recordings, ShardActions, write_action_files
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.prices import Price
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.outputs.description import Provenance
from pointworld_assets.outputs.folder import OutputFolder
from pointworld_assets.snapshots.checkout import Checkout
from pointworld_assets.snapshots.contents import provenance_of
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables.schemas import Row
from pointworld_assets.transfer.sources import Source
from pointworld_assets.workspace.errors import ShardsFailedError
from pointworld_assets.workspace.text import some_of


@dataclass
class ImportedCheckout(Checkout):
    def __post_init__(self) -> None:
        super().__post_init__()
        project, version = self.project, self.snapshot.version
        project.trajectories.validate()
        pin_unless_pinned(project, project.listener.say)
        project.fetch_split()
        present = {shard_id: entry.digest for shard_id, entry in project.entries.items()}
        if changed := [one for one in self._shard_ids if self.snapshot.shard(one).entry.digest != present.get(one)]:
            raise ShardsFailedError(
                f"The package of {some_of(changed)} at this home's SOURCE is not the one that {version.name} was made "
                f"from. Give a new home a SOURCE with the revision {version.revision}; on the Hub, add @REVISION.",
                changed if changed != self._shard_ids else (),
            )

    def _judged(self, blobs: SnapshotBlobs) -> JudgedShard | None:
        """None until the home has scanned the shard."""
        return self._route.predict(blobs.listing.entry.shard_id, _episodes(blobs)) if blobs.contents else None

    def _shard(self, blobs: SnapshotBlobs) -> Shard:
        return judged.shard if (judged := self._judged(blobs)) else Shard(self.project, blobs.listing.entry.shard_id)

    def _terms(self) -> tuple[Provenance, dict[str, bytes]]:
        provenance = provenance_of(self.snapshot.version)._replace(synthetic=self.project.manifest.synthetic)
        return provenance, self.project.licences()

    def _refused(self, blobs: SnapshotBlobs) -> list[str]:
        judged = self._judged(blobs)
        return sorted(blobs.contents.keys() - judged.usable(_episodes(blobs))) if judged else []

    def _why_left_out(self, blobs: SnapshotBlobs) -> str:
        judged, [first, *_] = self._judged(blobs), self._refused(blobs)
        assert judged
        reasons = {row["clip_id"]: row["reason"] for row in judged.clips(_episodes(blobs))}
        return f"this home's gate does not pass: {judged.refusal or reasons.get(first, 'there is no such clip')}"

    def _price(self, out: OutputFolder, blobs: SnapshotBlobs) -> Price:
        price = super()._price(out, blobs)
        if not (judged := self._judged(blobs)) and blobs.contents:
            return self._route.price_to_judge(price.shard_id, _episodes(blobs), price.keep_bytes)
        return price._replace(certain=not judged or judged.certain)

    def _supplied(self, out: OutputFolder, blobs: SnapshotBlobs) -> ClipSource:
        if blobs.contents:
            self._route.judge(blobs.listing.entry.shard_id, _episodes(blobs))
        return super()._supplied(out, blobs)

    def _origin(self) -> tuple[Source, str]:
        return self.project.pinned_origin()

    def _rows(self, blobs: SnapshotBlobs) -> list[Row]:
        return folder_rows(self._shard(blobs), {clip_id: row["split"] for clip_id, row in blobs.contents.items()})

    def _add_actions(self, out: OutputFolder, blobs: SnapshotBlobs) -> None:
        shard = self._shard(blobs)
        actions = ShardActions(shard, Recordings(shard.project.trajectories, self._language))
        write_action_files(out, shard.id, CHECKOUT, actions.inputs, actions)


def _episodes(blobs: SnapshotBlobs) -> set[str]:
    return set(map(episode_of, blobs.contents))
