"""What differs between two snapshots. Equal blobs are never opened."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pointworld_assets.clips.places import SnapshotBlobs
from pointworld_assets.clips.snapshot_store import Snapshot
from pointworld_assets.droid.ids import clip_order, episode_of
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.snapshots.contents import snapshot_source
from pointworld_assets.tables.schemas import ANNOTATIONS, IDLE_FRAMES, PLACE_COLUMNS, Row
from pointworld_assets.training.decode import stem
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_bytes

Facts = dict[str, dict[str, Any]]
"""By clip: a value for each column."""
_LATER_COLUMNS = [*(f"clips.{one.name}" for one in (*PLACE_COLUMNS, IDLE_FRAMES)), f"alignment.{IDLE_FRAMES.name}"]


@dataclass(frozen=True)
class Diff:
    added: list[str]
    removed: list[str]
    changed: dict[str, list[str]]
    """The columns and arrays that differ, by clip."""


def diff_snapshots(old: Snapshot, new: Snapshot) -> Diff:
    def blobs(snapshot: Snapshot, shard_id: str) -> list[str | None]:
        version = snapshot.version
        whole = (version.tables.get(name, {}).get(RELEASE) for name in (*version.own, ANNOTATIONS.name))
        return [
            version.shards.get(shard_id),
            *(parts.get(shard_id) for parts in version.tables.values()),
            *version.own,
            *whole,
        ]

    shard_ids = [s for s in {*old.version.shards, *new.version.shards} if blobs(old, s) != blobs(new, s)]
    before, after = _columns(old, shard_ids), _columns(new, shard_ids)
    changed = {clip: _differing(before[clip], after[clip]) for clip in before.keys() & after.keys()}
    old_clips, new_clips = _clips(old, shard_ids), _clips(new, shard_ids)
    for clip in old_clips.keys() & new_clips.keys():
        changed.setdefault(clip, []).extend(_differing_contents(old_clips[clip], new_clips[clip]))
    if old.instructions and new.instructions:
        for clip, names in changed.items():
            if old.instructions.get(uuid := episode_of(clip).lower()) != new.instructions.get(uuid):
                names.append("instructions")
    return Diff(
        added=sorted(after.keys() - before.keys(), key=clip_order),
        removed=sorted(before.keys() - after.keys(), key=clip_order),
        changed={clip: changed[clip] for clip in sorted(changed, key=clip_order) if changed[clip]},
    )


def _differing(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """A snapshot of an earlier release lacks some columns."""
    unknown = {name for name in _LATER_COLUMNS if None in (before.get(name), after.get(name))}
    names = (before | after).keys() - unknown
    return sorted(name for name in names if repr(before.get(name)) != repr(after.get(name)))  # NaN is NaN.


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


class _Clip(NamedTuple):
    snapshot: Snapshot
    blobs: SnapshotBlobs
    row: Row

    def members(self) -> dict[str, str]:
        """A digest of each array. It raises unless some place holds the clip."""
        digests = {self.row["clip_id"]: self.row["clip_digest"]}
        payloads = snapshot_source(self.snapshot, self.blobs, digests).read(self.row["clip_id"])
        return {stem(payload.field): digest_bytes(payload.content) for payload in payloads}


def _clips(snapshot: Snapshot, shard_ids: Iterable[str]) -> dict[str, _Clip]:
    shards = (SnapshotBlobs(snapshot, shard_id) for shard_id in shard_ids if shard_id in snapshot.version.shards)
    return {clip_id: _Clip(snapshot, blobs, row) for blobs in shards for clip_id, row in blobs.contents.items()}


def _differing_contents(was: _Clip, now: _Clip) -> list[str]:
    """What only one side knows is not compared."""

    def differs(column: str) -> bool:
        return None not in (was.row.get(column), now.row.get(column)) and was.row[column] != now.row[column]

    names = ["actions"] if differs("actions_digest") else []
    names += ["position"] if was.row.get("position") != now.row.get("position") else []
    if differs("clip_digest"):
        try:
            names += _differing(was.members(), now.members())
        except PointWorldError:
            names.append("arrays")
    if was.blobs.listing.entry.digest != now.blobs.listing.entry.digest:
        names += [] if was.row["clip_digest"] and now.row["clip_digest"] else ["package"]
        before, after = was.blobs.clip(was.row["clip_id"]), now.blobs.clip(now.row["clip_id"])
        names += _differing(before.extras, after.extras) if before and after else []
    return names
