"""Finds clips by id and digest, wherever the home knows of a copy."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from pointworld_assets.clips.folder import KINDS, Folder
from pointworld_assets.clips.known_folders import is_same_folder, known_folders
from pointworld_assets.clips.places import Digests, FlowsFile, Place, SnapshotBlobs, TarFile
from pointworld_assets.clips.retired import LONE_TARS, retired_files
from pointworld_assets.clips.snapshot_store import Snapshot, list_versions
from pointworld_assets.clips.stored import EXPORT, StoredShard
from pointworld_assets.clips.stored_episode import StoredEpisode, StoredFields, decode_payloads
from pointworld_assets.clips.waiting import waiting_originals
from pointworld_assets.droid.fields import Fields
from pointworld_assets.droid.flows import Episode, field_names
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.training.index import StoredSample, part_tars
from pointworld_assets.training.tars import Payload, joints_in
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.home import WDS, Home
from pointworld_assets.workspace.text import format_bytes

P = TypeVar("P", bound=Place)
T = TypeVar("T")


class NotOnDiskError(PointWorldError):
    """Getting the clip would take a download."""


class Copies:
    """The clips that have these digests, in these places. A place is looked up only if the earlier ones lack a clip.

    It does not ask the verdict: callers do, since some show what the gate refused.
    """

    cost = ""
    """What getting a clip that no place holds would take."""

    def __init__(self, digests: Digests, places: Iterable[Place]) -> None:
        self.digests = digests
        self.fetch_again: Callable[[PointWorldError], None] | None = None
        """Called once at the most, when every copy of a clip proves to be damaged. It adds new places."""
        self._found: list[Place] = []
        self._unsearched = iter(places)
        self._gives_up_on_damage = False

    def add(self, places: Iterable[Place]) -> None:
        """They are tried first."""
        self._found[:0] = places

    def missing(self, clip_ids: Iterable[str], as_flows: bool = False) -> list[str]:
        """The clips that no place holds. With `as_flows`, an episode's clips must be in one flows file."""
        if not as_flows:
            return [clip_id for clip_id in clip_ids if not any(self._holding(clip_id))]
        groups = (list(group) for _, group in groupby(clip_ids, episode_of))
        return [clip_id for group in groups if not any(self._flows_with(group)) for clip_id in group]

    def read(self, clip_id: str, fields: Collection[str] | None = None) -> list[Payload]:
        """The clip as tar members: all, or those named."""
        digest = self.digests.get(clip_id)
        return self._from_first(clip_id, self._holding, lambda place: place.read(clip_id, digest, fields))

    def fields(self, clip_id: str) -> Fields:
        return decode_payloads(self.read(clip_id))

    def flows_file(self, clip_ids: list[str]) -> Path:
        """A flows file that holds these clips of one episode, with their digests."""

        def checked(file: FlowsFile) -> Path:
            for clip_id in clip_ids:
                file.read(clip_id, self.digests.get(clip_id))
            return file.checked_path()

        return self._from_first(episode_of(clip_ids[0]), lambda _: self._flows_with(clip_ids), checked)

    def _from_first(self, name: str, places_with: Callable[[str], Iterable[P]], take: Callable[[P], T]) -> T:
        problem = None
        for place in places_with(name):
            try:
                return take(place)
            except PointWorldError as error:
                if self._gives_up_on_damage:
                    raise
                problem = problem or error
        problem = problem or NotOnDiskError(f"{name} is not on disk. {self.cost}".strip())
        if not (fetch := self.fetch_again):
            raise problem
        self.fetch_again = None
        fetch(problem)
        return self._from_first(name, places_with, take)

    def _holding(self, clip_id: str) -> Iterator[Place]:
        return (place for place in self._places() if place.holds(clip_id, self.digests.get(clip_id)))

    def _flows_with(self, clip_ids: list[str]) -> Iterator[FlowsFile]:
        for place in self._places():
            if isinstance(place, FlowsFile) and all(place.holds(one, self.digests.get(one)) for one in clip_ids):
                yield place

    def _places(self) -> Iterator[Place]:
        yield from self._found
        for place in self._unsearched:
            self._found.append(place)
            yield place


class ClipSource(Copies):
    """A shard's clips, anywhere in the home and in the folders that it knows.

    They are those that its scan found, unless `digests` are given. `folder` is searched too, and the folder `without`
    is not. With `originals`, flows files come first and damage is an error. With `thorough`, a tar's sample is read
    before it counts as held.
    """

    def __init__(
        self,
        shard: StoredShard,
        digests: Digests | None = None,
        *,
        folder: Folder | None = None,
        without: Folder | None = None,
        originals: bool = False,
        thorough: bool = False,
    ) -> None:
        self.shard = shard
        self.cost = f"Fetching it means downloading {shard.id}, {format_bytes(shard.entry.packed_bytes)}."
        self._folder = folder
        self._without = without
        self._thorough = thorough
        super().__init__(shard.digests if digests is None else digests, self._search(originals))
        self._gives_up_on_damage = originals

    def read(self, clip_id: str, fields: Collection[str] | None = None) -> list[Payload]:
        payloads = super().read(clip_id, fields)
        # Without a digest, the joints at least must be those that the gate judged.
        judged = None if self.digests.get(clip_id) else self.shard.scanned_clips.get(clip_id)
        if (
            judged
            and (joints := joints_in(payloads))
            and not joints.endswith(judged.joints.get("joint_positions", b""))
        ):
            raise DamagedError(f"The joints of {clip_id} changed after the gate judged it.")
        return payloads

    def exported(self, clip_id: str) -> StoredSample | None:
        """The clip in `wds/`, whose index tells of its members without a read."""
        return next(filter(None, (tar.sample(clip_id, self.digests.get(clip_id)) for tar in self._exported)), None)

    def episode(self, uuid: str, hidden: Collection[str] = ()) -> Episode:
        """From its flows file, or else with those of its clips that are on disk."""
        if path := self._flows.get(uuid):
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

    def _search(self, originals: bool) -> Iterator[Place]:
        """The cheapest and surest places come first. Flows files that no receipt vouches for must be read."""
        shard, home = self.shard, self.shard.home
        export = shard.receipts.get(EXPORT)
        tars_first = export and not export.void and not originals
        if tars_first:
            yield from self._exported
        yield from (FlowsFile(path, shard.digests) for path in self._flows.values())
        if not tars_first:
            yield from self._exported
        yield from (file for file in self._retired if isinstance(file, TarFile))
        yield from waiting_originals(shard)
        for folder in filter(None, [self._folder, *known_folders(home, *KINDS)]):
            if not (self._without and is_same_folder(folder, self._without)):
                yield from folder.copies_of(shard.id, self.digests.keys(), self._thorough)
        yield from snapshot_places(home, shard.id)
        yield from retired_files(home, LONE_TARS, self._thorough)
        yield from (file for file in self._retired if isinstance(file, FlowsFile))
        if not shard.flows_version:  # The home may hold the flows files of another package.
            yield from (FlowsFile(home.root / flows_name(uuid)) for uuid in shard.entry.episodes)

    @cached_property
    def _flows(self) -> dict[str, Path]:
        return self.shard.flows_files()

    @cached_property
    def _exported(self) -> list[TarFile]:
        return [TarFile(tar, self._thorough) for tar in part_tars(self.shard.home.root / WDS, self.shard.id)]

    @cached_property
    def _retired(self) -> list[TarFile | FlowsFile]:
        return retired_files(self.shard.home, self.shard.id, self._thorough)


def snapshot_places(home: Home, shard_id: str) -> Iterator[SnapshotBlobs]:
    for version in list_versions(home)[0]:
        if version.with_data and shard_id in version.shards:
            with suppress(DamagedError):
                yield SnapshotBlobs(Snapshot(home, version), shard_id)
