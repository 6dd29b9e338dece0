"""The one clip source: finds a clip's bytes wherever the home knows of them."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from pointworld_assets.clips.known_folders import KINDS, Folder, known_folders
from pointworld_assets.clips.places import (
    FlowsFiles,
    Place,
    SnapshotBlobs,
    StoredEpisode,
    StoredFields,
    Tars,
    decode_payloads,
    places_of,
)
from pointworld_assets.clips.retired import retired_files
from pointworld_assets.clips.snapshot_store import Snapshot, list_versions
from pointworld_assets.clips.stored import EXPORT, StoredShard
from pointworld_assets.droid.fields import Fields
from pointworld_assets.droid.flows import Episode, field_names
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import ShardEntry, flows_name
from pointworld_assets.droid.restoring import find_restored
from pointworld_assets.training.index import StoredSample, part_tars
from pointworld_assets.training.tars import Payload, digest_payloads
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.home import WDS
from pointworld_assets.workspace.text import format_bytes

T = TypeVar("T")


class NotOnDiskError(PointWorldError):
    """Getting the clip would take a download."""


class ClipSource:
    """A shard's clips. It does not ask the verdict: callers do, since some show what the gate refused.

    `folder` is searched besides the folders that the home knows. With `originals`, flows files come first and
    damage is an error; otherwise the next place is tried.
    """

    def __init__(
        self, shard: StoredShard, *, folder: Folder | None = None, originals: bool = False, thorough: bool = False
    ) -> None:
        self.shard = shard
        self.fetch_again: Callable[[PointWorldError], Place] | None = None
        """Called once at the most, when every copy of a clip proves to be damaged."""
        self._folder = folder
        self._packages = [shard.entry.digest]
        self._originals = originals
        self._thorough = thorough
        self._found: list[Place] = []
        self._unsearched = self._search()

    def add(self, place: Place) -> None:
        self._found.insert(0, place)

    def missing(self, clip_ids: Iterable[str], as_flows: bool = False) -> list[str]:
        """The clips that would take a download. With `as_flows`, an episode's clips must be in one flows file."""
        if not as_flows:
            return [clip_id for clip_id in clip_ids if not any(place.holds(clip_id) for place in self._places())]
        groups = (list(group) for _, group in groupby(clip_ids, episode_of))
        return [clip_id for group in groups if not any(self._flows_with(group)) for clip_id in group]

    def home_holds(self, clip_id: str) -> bool:
        """In its flows file or in `wds/`."""
        return self._flows.holds(clip_id) or clip_id in self.exported_samples()

    def read(self, clip_id: str, fields: Collection[str] | None = None) -> list[Payload]:
        """The clip as tar members: all, or those named."""
        places = (place for place in self._places() if place.holds(clip_id))
        return self._from_first(places, lambda place: self._checked(clip_id, place.read(clip_id, fields)), clip_id)

    def flows_file(self, clip_ids: list[str]) -> Path:
        """A flows file that holds these clips of one episode."""
        uuid = episode_of(clip_ids[0])
        return self._from_first(self._flows_with(clip_ids), lambda place: Path(place.checked_path(uuid)), uuid)

    @property
    def cost(self) -> str:
        return f"Fetching it means downloading {self.shard.id}, {format_bytes(self.shard.entry.packed_bytes)}."

    def fields(self, clip_id: str) -> Fields:
        return decode_payloads(self.read(clip_id))

    def exported_samples(self) -> dict[str, StoredSample]:
        """The current clips in `wds/`, whose indexes give digests without reading them."""
        return self._exported.samples if self._export_is_sound else {}

    def episode(self, uuid: str, hidden: Collection[str] = ()) -> Episode:
        """From its flows file, or else with those of its clips that are on disk."""
        if path := self._flows.paths.get(uuid):
            return Episode(path, uuid=uuid, hidden=hidden)
        scan = self.shard.scanned_episodes[uuid]
        absent = set(self.missing(clip.id for clip in scan.clips))
        if absent and len(absent) == len(scan.clips):
            raise NotOnDiskError(f"{uuid} is not on disk. {self.cost}")
        clips = {
            clip.id: StoredFields(field_names(view.serial for view in clip.views), clip.joints)
            for clip in scan.clips
            if clip.id not in absent and clip.id not in hidden
        }
        return StoredEpisode(uuid, scan.attributes, clips, self.read, hidden, absent.difference(hidden))

    def _from_first(self, places: Iterable[Place], take: Callable[[Any], T], what: str) -> T:
        problem = None
        for place in places:
            try:
                return take(place)
            except PointWorldError as error:
                if self._originals:
                    raise
                problem = problem or error
        problem = problem or NotOnDiskError(f"{what} is not on disk. {self.cost}")
        fetch, self.fetch_again = self.fetch_again, None
        if not fetch:
            raise problem
        self.add(fetch(problem))
        return take(self._found[0])

    def _flows_with(self, clip_ids: list[str]) -> Iterator[Place]:
        return (place for place in self._places() if isinstance(place, FlowsFiles) and all(map(place.holds, clip_ids)))

    def _checked(self, clip_id: str, payloads: list[Payload]) -> list[Payload]:
        """Whatever the place, the joints must be those that the gate judged."""
        for payload in (payload for payload in payloads if payload.field == "joint_positions.npy"):
            judged = self.shard.scanned_clips.get(clip_id)
            if judged and not bytes(payload.content).endswith(judged.joints.get("joint_positions", b"")):
                raise DamagedError(f"The joints of {clip_id} changed after the gate judged it.")
        return payloads

    def _places(self) -> Iterator[Place]:
        """Later places are only looked up if the earlier ones lack a clip."""
        yield from self._found
        for place in self._unsearched:
            self._found.append(place)
            yield place

    def _search(self) -> Iterator[Place]:
        shard, home = self.shard, self.shard.home
        if self._export_is_sound and not self._originals:
            yield self._exported
        yield self._flows
        export = shard.receipts.get(EXPORT)
        if shard.flows_version and (not export or export.inputs["flows files"] == shard.flows_version):
            yield self._exported
        for edition in filter(None, [shard.flows_version, *self._packages]):
            yield from places_of(retired_files(home, shard.id, edition), self._thorough)
        for folder in filter(None, [self._folder, *known_folders(home, *KINDS)]):
            yield from folder.places(shard.id, self._packages, self._thorough)
        for version in (version for version in list_versions(home)[0] if version.with_data):
            with suppress(DamagedError, KeyError):
                blobs = SnapshotBlobs(Snapshot(home, version), shard.id)
                if blobs.listing.entry.digest == shard.entry.digest:
                    yield blobs

    @cached_property
    def _flows(self) -> FlowsFiles:
        return FlowsFiles(self.shard.flows_files())

    @cached_property
    def _exported(self) -> Tars:
        return Tars(part_tars(self.shard.home.root / WDS, self.shard.id), self._thorough)

    @property
    def _export_is_sound(self) -> bool:
        export = self.shard.receipts.get(EXPORT)
        return bool(export and not export.void and export.inputs["flows files"] == self.shard.flows_version)


class SnapshotSource(ClipSource):
    """A shard's clips as a snapshot recorded them. Where it has their digests, bytes of any revision are tried."""

    def __init__(self, snapshot: Snapshot, blobs: SnapshotBlobs, folder: Folder | None = None) -> None:
        super().__init__(StoredShard(snapshot.home, blobs.listing.entry), folder=folder)
        self._packages.append(rebuilt_package(blobs.listing.entry))
        self._version = snapshot.version
        self._blobs = blobs

    def read(self, clip_id: str, fields: Collection[str] | None = None) -> list[Payload]:
        try:
            return super().read(clip_id, fields)
        except PointWorldError as error:
            damaged = isinstance(error, DamagedError) or self._version.with_data
            way_out = "`pointworld-assets verify` looks for damage." if damaged else ""
            way_out += " `snapshot checkout` fetches it." if isinstance(error, NotOnDiskError) else ""
            raise (DamagedError if damaged else PointWorldError)(
                f"Cannot get {clip_id} as snapshot {self._version.name} recorded it: {error} {way_out.strip()}".strip()
            ) from error

    def episode(self, uuid: str, hidden: Collection[str] = ()) -> Episode:
        listing = self._blobs.episode(uuid)
        clips = {
            clip_id: StoredFields([chunk.field for chunk in clip.chunks], clip.extras)
            for clip_id, clip in listing.clips.items()
            if clip_id not in hidden
        }
        return StoredEpisode(uuid, listing.attributes, clips, self.read, hidden)

    def _checked(self, clip_id: str, payloads: list[Payload]) -> list[Payload]:
        if self._blobs.listing.by_parts:
            digest = self._blobs.contents.get(clip_id, {}).get("clip_digest")
            is_whole = (clip := self._blobs.clip(clip_id)) and len(payloads) >= len(clip.chunks)
            if digest and is_whole and digest != digest_payloads(payloads):
                raise DamagedError("The bytes that were found differ from its digest.")
            return [payload._replace(sha256=None) for payload in payloads]
        recorded = {
            chunk.field: chunk.sha256 for chunk in self._blobs.episode(episode_of(clip_id)).clips[clip_id].chunks
        }
        found = [p._replace(sha256=p.sha256 or hashlib.sha256(p.content).hexdigest()) for p in payloads]
        if not found or any(recorded.get(payload.field) != payload.sha256 for payload in found):
            raise DamagedError("The bytes that were found differ from its digests.")
        return [payload._replace(sha256=None) for payload in found] if self._blobs.plain_index else found

    def _search(self) -> Iterator[Place]:
        home, entry = self.shard.home, self.shard.entry
        yield self._blobs
        yield from super()._search()
        if not self._blobs.listing.by_parts:
            yield self._exported
            paths = {uuid: home.root / flows_name(uuid) for uuid in entry.episodes}
            yield FlowsFiles({uuid: path for uuid, path in paths.items() if path.exists()})
            yield from places_of(retired_files(home, entry.shard_id, "*"))
        if home.settings.restored:
            with suppress(PointWorldError):
                yield FlowsFiles(find_restored(home.settings.restored, entry))


def rebuilt_package(entry: ShardEntry) -> str:
    """Stands for flows files that a checkout rebuilt from the clips. They serve only snapshots."""
    return f"{entry.digest}-rebuilt"
