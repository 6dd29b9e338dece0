"""What a home holds of one shard, as its receipts say."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from pointworld_assets.droid.fields import HEIGHT, WIDTH
from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.droid.manifest import ShardEntry, flows_name
from pointworld_assets.droid.scan import ClipScan, EpisodeScan, ShardScan
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.tars import LEAST_TAR_BYTES
from pointworld_assets.transfer.sources import RemoteFile
from pointworld_assets.workspace.files import boot_id, digest_file, digest_value, stamp
from pointworld_assets.workspace.home import BACKUP, Home, Receipt, table_name
from pointworld_assets.workspace.records import Model, Record

# The receipts that tell where clips are and what was judged.
RESTORE, SCAN, GATE, EXPORT = "shard", "scan", "alignment", "training_shards"
EVICTION = "clips.evicted"
"""The record of a shard that is kept as tables only."""
_ASKED_BACK = "clips.asked-back"
_FLOWS_STATE = "flows.custody"
_ADDED = "scan.digests"
_BYTES_PER_TRACK = FRAMES * (6 + 3 + 3 + 1 + 1)
_BYTES_PER_VIEW = 2 * HEIGHT * WIDTH + 30_000
"""A view's depth image, and about what its JPEG and the tar's headers take."""


class AdoptedFile(NamedTuple):
    path: str
    size: int
    modified: int
    digest: str

    @property
    def unchanged(self) -> bool:
        return stamp(self.path) == (self.size, self.modified)


class RestoreFacts(Model):
    source: str
    revision: str
    parts: list[RemoteFile]
    adopted: dict[str, AdoptedFile] = Field(default_factory=dict)
    seconds: float
    passed_over: list[str] = Field(default_factory=list)
    """The files in its package that are of no episode."""


class _FlowsState(Record):
    flows_dropped: bool
    unsynced_in: str | None = None
    """The boot in which flows files that were soon to be dropped were written."""


class _AddedDigests(Record):
    flows_version: str | None
    digests: dict[str, str]


class StoredShard:
    STEPS = (RESTORE, SCAN, GATE, EXPORT)

    def __init__(self, home: Home, entry: ShardEntry, steps: Iterable[str] = STEPS) -> None:
        self.home = home
        self.entry = entry
        self.id = entry.shard_id
        try:
            self.records = {name.removesuffix(".json") for name in os.listdir(f"{home.receipts}/{self.id}")}
        except FileNotFoundError:
            self.records = set()
        found = ((step, home.receipt(self.id, step)) for step in steps if self.records & {step, BACKUP})
        self.receipts: dict[str, Receipt] = {step: receipt for step, receipt in found if receipt}

    @property
    def flows_version(self) -> str | None:
        """Of the flows files that were restored for the present manifest entry, on disk or not."""
        receipt = self.receipts.get(RESTORE)
        return receipt.version if receipt and receipt.inputs["manifest entry"] == self.entry.digest else None

    @property
    def evicted(self) -> bool:
        return EVICTION in self.records

    @property
    def stays_evicted(self) -> bool:
        return self.evicted and _ASKED_BACK not in self.records

    @property
    def restored(self) -> RestoreFacts | None:
        return self.receipts[RESTORE].facts_as(RestoreFacts) if RESTORE in self.receipts else None

    def flows_files(self) -> dict[str, Path]:
        """The current flows files that are on disk, by episode."""
        if not self.flows_version or (receipt := self.receipts[RESTORE]).void:
            return {}
        if adopted := receipt.facts_as(RestoreFacts).adopted:
            return {uuid: Path(file.path) for uuid, file in adopted.items() if file.unchanged}
        paths = {uuid: self.home.root / flows_name(uuid) for uuid in self._restored_episodes}
        state = _FlowsState.load_if_sound(self.home.receipt_path(self.id, _FLOWS_STATE))
        if state and state.unsynced_in not in (None, boot_id()):
            paths = {
                u: p for u, p in paths.items() if p.exists() and digest_file(p) == receipt.outputs[flows_name(u)][1]
            }
        sizes = {uuid: (stamp(path) or [None])[0] for uuid, path in paths.items()}
        return {uuid: path for uuid, path in paths.items() if sizes[uuid] == receipt.outputs[flows_name(uuid)][0]}

    @property
    def has_all_flows(self) -> bool:
        return len(self.flows_files()) == len(self._restored_episodes)

    @property
    def _restored_episodes(self) -> list[str]:
        """The manifest's, less those that the package proved to lack."""
        restored = self.receipts[RESTORE].outputs if self.flows_version else None
        return [uuid for uuid in self.entry.episodes if not restored or flows_name(uuid) in restored]

    @cached_property
    def scan(self) -> list[EpisodeScan]:
        """The episodes that were scanned for the present manifest entry."""
        return load_scan(self.home, self.id) if self.scanned else []

    @cached_property
    def scanned_episodes(self) -> dict[str, EpisodeScan]:
        return {episode.uuid: episode for episode in self.scan}

    @cached_property
    def scanned_clips(self) -> dict[str, ClipScan]:
        return {clip.id: clip for episode in self.scan for clip in episode.clips}

    @cached_property
    def digests(self) -> dict[str, str | None]:
        """Each scanned clip's. One that breaks the contract has none."""
        scanned = {clip_id: clip.digest for clip_id, clip in self.scanned_clips.items()}
        added = _AddedDigests.load_if_sound(self.home.receipt_path(self.id, _ADDED)) if _ADDED in self.records else None
        return scanned | added.digests if added and added.flows_version == self.flows_version else scanned

    def add_digests(self, found: Mapping[str, str | None]) -> None:
        """Complete a scan that lacks some, from copies that are known to come from its flows files."""
        lacking = (one for one, digest in self.digests.items() if not digest and not self.scanned_clips[one].problem)
        if not (self.home.writable and (new := {one: found[one] for one in lacking if found.get(one)})):
            return
        self.digests |= new
        known = {clip_id: digest for clip_id, digest in self.digests.items() if digest}
        record = _AddedDigests(flows_version=self.flows_version, digests=known)
        record.save(Path(self.home.receipt_path(self.id, _ADDED)))

    @property
    def scanned(self) -> bool:
        return SCAN in self.receipts and self.receipts[SCAN].inputs.get("flows files", "") == self.flows_version

    def table(self, table: str) -> list[Row]:
        """The shard's rows, checked against the receipt that lists them, if there is one."""
        from pointworld_assets.tables.parquet import read_rows

        name = table_name(table, self.id)
        digests = (receipt.outputs[name][1] for receipt in self.receipts.values() if name in receipt.outputs)
        return read_rows(self.home.root / name, next(digests, None))

    def has_table(self, table: str) -> bool:
        return (self.home.root / table_name(table, self.id)).exists()


def scan_name(shard_id: str) -> str:
    return f"scans/{shard_id}.json"


def load_scan(home: Home, shard_id: str) -> list[EpisodeScan]:
    path = home.root / scan_name(shard_id)
    return _parsed_scan(path.read_bytes(), path)


@lru_cache(2)
def _parsed_scan(content: bytes, path: Path) -> list[EpisodeScan]:
    """Work on a shard looks at it afresh several times, and parsing is most of what a plan costs."""
    return ShardScan.from_bytes(content, path).episodes


def restored_flows(home: Home, restored: Receipt | None) -> list[str]:
    """The flows files on disk that the home restored, as opposed to adopted."""
    paths = [path for name in (restored.outputs if restored else ()) if os.path.exists(path := f"{home.root}/{name}")]
    tree = home.settings.restored
    # The home's flows folder may be, or lead into, the tree that RESTORED names.
    return [] if paths and tree and Path(paths[0]).resolve().is_relative_to(tree.resolve()) else paths


def flows_were_dropped(home: Home, shard_id: str, restored: Receipt) -> bool:
    """On purpose, as opposed to lost. Without its record, they were dropped if none is left."""
    if os.path.exists(home.receipt_path(shard_id, EVICTION)):
        return True
    state = _FlowsState.load_if_sound(home.receipt_path(shard_id, _FLOWS_STATE))
    return state.flows_dropped if state else not restored_flows(home, restored)


def note_flows(home: Home, shard_id: str, dropped: bool, synced: bool = True) -> None:
    home.save_record(
        shard_id, _FLOWS_STATE, _FlowsState(flows_dropped=dropped, unsynced_in=None if synced else boot_id())
    )


def note_eviction(home: Home, shard_id: str, evicted: bool) -> None:
    """The file is empty, so that a full disk can take it."""
    path = Path(home.receipt_path(shard_id, EVICTION))
    if evicted:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    else:
        path.unlink(missing_ok=True)
        note_asked_back(home, shard_id, False)


def note_asked_back(home: Home, shard_id: str, asked: bool) -> None:
    """The daemon leaves an evicted shard as it is, unless somebody has asked for it since."""
    path = Path(home.receipt_path(shard_id, _ASKED_BACK))
    if asked and os.path.exists(home.receipt_path(shard_id, EVICTION)):
        path.touch()
    else:
        path.unlink(missing_ok=True)


def learned_name(shard_id: str, step: str, key: object) -> str:
    """What a download learned for a step from episodes that it then dropped. `key` is what that depends on."""
    return f"scans/learned/{step}/{shard_id}-{digest_value(key)[:16]}"


def forget_learned(home: Home, shard_id: str, step: str) -> None:
    for path in list(home.root.glob(f"scans/learned/{step}/{shard_id}-*")):
        path.unlink()


def clip_sizes(shard: StoredShard, clip_ids: Iterable[str]) -> dict[str, int]:
    """What each of these scanned clips takes in a tar, but for its JPEGs, which are estimated."""
    return {clip.id: clip_size(clip) for clip in filter(None, map(shard.scanned_clips.get, clip_ids))}


def clip_size(clip: ClipScan) -> int:
    return sum(_BYTES_PER_VIEW + _BYTES_PER_TRACK * view.measures["track_count"] for view in clip.views)


def tar_bytes(sizes: Iterable[tuple[str, int]]) -> int:
    """What clips of these splits and sizes take as tars."""
    by_split = Counter[str]()
    for split, size in sizes:
        by_split[split] += size
    return sum(max(size, LEAST_TAR_BYTES) for size in by_split.values())


def labelled_tar_bytes(shard: StoredShard, labels: Mapping[str, str]) -> int:
    """The same for a shard's scanned clips. `labels` gives the split of each."""
    return tar_bytes((labels[clip_id], size) for clip_id, size in clip_sizes(shard, labels).items())
