"""What differs between two snapshots. Equal blobs are never opened."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pointworld_assets.clips.places import SnapshotBlobs
from pointworld_assets.clips.snapshot_store import ShardListing, Snapshot
from pointworld_assets.droid.ids import clip_order, episode_of
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.training.decode import stem

Facts = dict[str, dict[str, Any]]
"""By clip: a value for each column, and a digest for each array."""


@dataclass(frozen=True)
class Diff:
    added: list[str]
    removed: list[str]
    changed: dict[str, list[str]]
    """The columns and arrays that differ, by clip."""


def diff_snapshots(old: Snapshot, new: Snapshot) -> Diff:
    def blobs(snapshot: Snapshot, shard_id: str) -> list[str | None]:
        version = snapshot.version
        whole = (version.tables[name].get(RELEASE) for name in version.own)
        return [
            version.shards.get(shard_id),
            *(parts.get(shard_id) for parts in version.tables.values()),
            *version.own,
            *whole,
        ]

    shard_ids = [s for s in {*old.version.shards, *new.version.shards} if blobs(old, s) != blobs(new, s)]
    before, after = _columns(old, shard_ids), _columns(new, shard_ids)
    old_episodes, new_episodes = _episodes(old, shard_ids), _episodes(new, shard_ids)
    changed = {clip: _differing(before[clip], after[clip]) for clip in before.keys() & after.keys()}
    for uuid in old_episodes.keys() & new_episodes.keys():
        was, now = old_episodes[uuid], new_episodes[uuid]
        by_parts = was.by_parts or now.by_parts
        if was.entry.digest != now.entry.digest if by_parts else was.episodes[uuid] != now.episodes[uuid]:
            old_arrays, new_arrays = _arrays(old, was, uuid, by_parts), _arrays(new, now, uuid, by_parts)
            for clip in old_arrays.keys() & new_arrays.keys():
                changed[clip] += _differing(old_arrays[clip], new_arrays[clip])
    return Diff(
        added=sorted(after.keys() - before.keys(), key=clip_order),
        removed=sorted(before.keys() - after.keys(), key=clip_order),
        changed={clip: changed[clip] for clip in sorted(changed, key=clip_order) if changed[clip]},
    )


def _differing(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return sorted(name for name in before | after if repr(before.get(name)) != repr(after.get(name)))  # NaN is NaN.


def _columns(snapshot: Snapshot, shard_ids: Iterable[str]) -> Facts:
    facts: Facts = {}
    for shard_id in (shard_id for shard_id in shard_ids if shard_id in snapshot.version.shards):
        for table in ("clips", "alignment", "views"):
            for row in snapshot.rows(table, shard_id):
                prefix = ".".join([table, *filter(None, [row.pop("camera_serial", None)])])
                facts.setdefault(row.pop("clip_id"), {}).update({f"{prefix}.{n}": value for n, value in row.items()})
    for own in snapshot.own.values():
        rows = {row.pop(own.key): row for row in snapshot.all_rows(own.name)}
        for clip_id, columns in facts.items():
            row = rows.get(clip_id if own.key == "clip_id" else episode_of(clip_id), {})
            columns.update({f"{own.name}.{name}": value for name, value in row.items()})
    return facts


def _episodes(snapshot: Snapshot, shard_ids: Iterable[str]) -> dict[str, ShardListing]:
    listings = (snapshot.shard(shard_id) for shard_id in shard_ids if shard_id in snapshot.version.shards)
    return {uuid: listing for listing in listings for uuid in listing.episodes}


def _arrays(snapshot: Snapshot, listing: ShardListing, uuid: str, by_parts: bool) -> Facts:
    """Where one side has no digests, only the packages can be compared."""
    clips = SnapshotBlobs(snapshot, listing.entry.shard_id).episode(uuid).clips.items()
    if by_parts:
        return {name: {"package": listing.entry.digest} for name, _ in clips}
    return {name: {**{stem(chunk.field): chunk.sha256 for chunk in clip.chunks}, **clip.extras} for name, clip in clips}
