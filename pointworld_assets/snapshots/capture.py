"""Turns what a home holds now into blobs, and describes it as a version."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from pointworld_assets.clips.clip_source import ClipSource, Copies, snapshot_places
from pointworld_assets.clips.places import Digests
from pointworld_assets.clips.snapshot_store import (
    BLOBS,
    OWN_BLOB_BYTES,
    BlobWriter,
    ClipListing,
    EpisodeListing,
    ShardListing,
    StoredActions,
    StoredChunk,
    Version,
)
from pointworld_assets.clips.stored import clip_sizes
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.droid.scan import JOINT_ARRAYS, ClipScan
from pointworld_assets.engine.action_files import ShardActions, judged_by
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.fetching.route import Route
from pointworld_assets.snapshots.gate_needs import note_needs
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.rows import export_labels
from pointworld_assets.tables.schemas import ANNOTATIONS, CONTENTS, INVENTORY, TABLES, Row
from pointworld_assets.tables.user_table import way_to_measure
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.training.identity import Labelled, id_of_samples
from pointworld_assets.training.tars import digest_payloads
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import Bytes, digest_bytes, digest_value
from pointworld_assets.workspace.home import table_name
from pointworld_assets.workspace.records import Record

_DIGESTS, _ACTIONS_DIGESTS = "members.sha256", "actions.digests"


class _Digests(Record):
    """What earlier snapshots computed, by each member's size and XXH3, so that unchanged clips are not read again."""

    sha256: dict[str, str]


class _ActionsDigests(Record):
    recordings: str
    clips: dict[str, str | None]


class Piece(NamedTuple):
    field: str
    size: int
    sha256: str
    load: Callable[[], Bytes]


def new_version(
    project: Project, writer: BlobWriter, name: str, message: str, where: str | None, with_data: bool
) -> Version:
    """With the tables that are not stored by shard."""
    release, own = project.release, dict(project.tables.own)
    version = Version(
        name=name,
        time=datetime.now(UTC),
        message=message,
        parent=None,
        source=project.settings.source if release.source == "folder" else release.source,
        revision=release.revision,
        settings=project.settings.shaping,
        where=where,
        with_data=with_data,
        clips=0,
        synthetic=release.manifest.synthetic,
        tables={table: {} for table in (*TABLES, *own, CONTENTS.name)},
        own=own,
        shards={},
        licences={name: writer.put(content) for name, content in project.licences().items()},
    )
    for table in ("manifest", INVENTORY.name, ANNOTATIONS.name, *(name for name in own if own[name].rows_digest)):
        for path in project.tables.files(table):
            version.tables[table] = {RELEASE: writer.put(path.read_bytes(), compress=False)}
    return version


def capture(project: Project, writer: BlobWriter, version: Version) -> Version:
    """Without data it reads no clip and downloads nothing: the scans have the digests."""
    home, name, where, contents = project.home, version.name, version.where, []
    chosen: dict[str, set[str]] | None = None
    if where is not None:
        chosen = {}
        for shard_id, clip_id in clips_where(project.tables, where, "shard_id", "clip_id"):
            chosen.setdefault(shard_id, set()).add(clip_id)
    shard_ids = sorted(project.manifest.entries.keys() & (home.scopes() if chosen is None else chosen))
    route, wanted = Route(project, home.root / BLOBS), {one: (chosen or {}).get(one) for one in shard_ids}
    prices = {one: [_price(route, Shard(project, one), wanted[one])] for one in shard_ids if version.with_data}
    route.announce(plan := Plan(project, "snapshot create", [price for [price] in prices.values()]))
    if plan.downloads:  # Half a snapshot is thrown away, so one that cannot fit must cost no download.
        with route.admitting(f"Snapshot {name}", plan.prices):
            pass
    for done, shard_id in enumerate(shard_ids, 1):
        with route.admitting(f"Snapshot {name}", prices.get(shard_id, ())), home.lock(shard_id):
            shard = Shard(project, shard_id)
            if shard.has_table("clips") and shard.why_outdated("clips"):
                raise PointWorldError(
                    f"{shard_id} is not current under these settings ({Status(shard).detail}), so a snapshot would "
                    f"misstate its origin. Run {shard.command_to_renew} first."
                )
            capture_tables(shard, writer, version, wanted[shard_id])
            if shard.has_table("clips"):
                contents += _capture_clips(route, shard, writer, version, wanted[shard_id])
            writer.publish()
            route.release(shard_id)
        sizes = [project.manifest.entries[name].raw_member_bytes for name in shard_ids]
        project.progress("snapshot")(sum(sizes[:done]), sum(sizes))
    if not version.shards:
        cause = f"No clip meets {where!r}" if where else "No shard is done"
        raise PointWorldError(f"{cause}, so the snapshot would be empty.")
    version.id, version.clips = id_of_samples(contents), len(contents)
    return version


def _rows(shard: Shard, chosen: set[str] | None) -> list[Row]:
    rows = shard.table("clips") if shard.has_table("clips") else []
    return [row for row in rows if chosen is None or row["clip_id"] in chosen]


def _price(route: Route, shard: Shard, chosen: set[str] | None) -> Price:
    labels = export_labels(_rows(shard, chosen))
    absent = [] if shard.why_outdated("clips") else ClipSource(shard).missing(labels)
    size = bytes_to_store(shard, {clip_id: shard.digests.get(clip_id) for clip_id in labels}, clip_sizes(shard, labels))
    return route.price(shard, set(map(episode_of, labels)), bool(absent), size)


def bytes_to_store(shard: Shard, digests: Digests, sizes: Mapping[str, int]) -> int:
    """At most. A clip that another snapshot has stored costs nothing."""
    new = Copies(digests, snapshot_places(shard.home, shard.id)).missing(digests)
    return sum(sizes.get(clip_id, 0) for clip_id in new)


def capture_tables(shard: Shard, writer: BlobWriter, version: Version, chosen: set[str] | None) -> None:
    home, shard_id, has_clips = shard.home, shard.id, shard.has_table("clips")
    episodes = set(map(episode_of, chosen or ()))
    note_needs(version, shard.verdict)
    recorded = {name: digest for r in shard.receipts.values() if not r.void for name, (_, digest) in r.outputs.items()}
    for table, declared in (TABLES | {name: own.table for name, own in version.own.items()}).items():
        if (name := table_name(table, shard_id)) not in recorded or (table in version.own and not has_clips):
            continue
        if table in version.own and shard.receipts[table].inputs["code version"] != version.own[table].version:
            raise PointWorldError(
                f"{table} of {shard_id} is from an earlier version, so a snapshot would misstate its origin. "
                + way_to_measure(home, version.own[table], shard.command_to_renew)
            )
        content = (home.root / name).read_bytes()
        if digest_bytes(content) != recorded[name]:
            raise DamagedError(f"{home.root / name} is damaged. Run `pointworld-assets verify`, then `run`.")
        if chosen is not None:
            rows = read_rows(home.root / name)
            kept = (
                row
                for row in rows
                if row.get("clip_id") in chosen or ("clip_id" not in row and row["episode_uuid"] in episodes)
            )
            content = encode_table(declared, kept)
        version.tables[table][shard_id] = writer.put(content, compress=False)  # DuckDB reads it where it is.


def _capture_clips(
    route: Route, shard: Shard, writer: BlobWriter, version: Version, chosen: set[str] | None
) -> list[Labelled]:
    rows, source, listed = _rows(shard, chosen), ClipSource(shard), {}
    labels, uuids = export_labels(rows), {row["episode_uuid"] for row in rows}
    digests = {clip_id: shard.digests[clip_id] for clip_id in labels}
    known = (_Digests.load_if_sound(shard.home.receipt_path(shard.id, _DIGESTS)) or _Digests(sha256={})).sha256
    before = len(known)
    if version.with_data:
        route.supply(source, labels)
        digests = {clip_id: digest or digest_payloads(source.read(clip_id)) for clip_id, digest in digests.items()}
        first = source.exported(next(iter(labels), ""))
        if not (first and first.members[0].sha256):
            version.plain_indexes.append(shard.id)

    def listing(clip: ClipScan) -> ClipListing:
        if not version.with_data:
            return ClipListing(split=labels[clip.id], extras=extras_of(clip))
        return store_clip(writer, labels[clip.id], extras_of(clip), _pieces(source, clip.id, known))

    for episode in (episode for episode in shard.scan if chosen is None or episode.uuid in uuids):
        clips = {clip.id: listing(clip) for clip in episode.clips if clip.id in labels}
        listed[episode.uuid] = writer.put(EpisodeListing(attributes=episode.attributes, clips=clips).to_bytes())
    if len(known) > before:
        shard.home.save_record(shard.id, _DIGESTS, _Digests(sha256=known))
    stored = ShardListing(entry=shard.entry, episodes=listed)
    if version.with_data:
        stored.actions = store_actions(writer, labels, ShardActions(shard))
    version.shards[shard.id] = writer.put(stored.to_bytes())
    sizes, of_actions = clip_sizes(shard, labels), _actions_digests(shard)
    contents = [
        {
            "clip_id": clip.id,
            "split": labels[clip.id],
            "clip_digest": digests[clip.id],
            "size": sizes[clip.id],
            "cameras": [view.serial for view in clip.views],
            "actions_digest": of_actions.get(clip.id),
        }
        for clip in shard.scanned_clips.values()
        if clip.id in labels
    ]
    return store_contents(writer, version, shard.id, contents)


def _actions_digests(shard: Shard) -> dict[str, str | None]:
    """Reading every recording takes long, so they are kept for the next snapshot."""
    recordings = digest_value(judged_by(shard.verdict))
    known = _ActionsDigests.load_if_sound(shard.home.receipt_path(shard.id, _ACTIONS_DIGESTS))
    if known and known.recordings == recordings:
        return known.clips
    actions_of = ShardActions(shard)
    actions = {clip_id: actions_of(clip_id) for clip_id in shard.scanned_clips}
    found = _ActionsDigests(recordings=recordings, clips={clip_id: one.digest for clip_id, one in actions.items()})
    shard.home.save_record(shard.id, _ACTIONS_DIGESTS, found)
    return found.clips


def store_actions(writer: BlobWriter, clip_ids: Iterable[str], actions_of: Callable[[str], ClipActions]) -> str:
    """Returns their blob. The instructions and columns are left out, since the snapshot's tables have them."""
    actions = {clip_id: actions_of(clip_id)._replace(instructions=None, columns=None) for clip_id in clip_ids}
    return writer.put(StoredActions(clips=actions).to_bytes())


def store_contents(writer: BlobWriter, version: Version, shard_id: str, rows: list[Row]) -> list[Labelled]:
    version.tables[CONTENTS.name][shard_id] = writer.put(encode_table(CONTENTS, rows), compress=False)
    return [(row["split"], row["clip_id"], row["clip_digest"]) for row in rows]


def extras_of(clip: ClipScan) -> dict[str, bytes]:
    return {name: clip.joints[name] for name in JOINT_ARRAYS if name != "joint_positions"}


def store_clip(writer: BlobWriter, split: str, extras: dict[str, bytes], pieces: list[Piece]) -> ClipListing:
    chunks = [StoredChunk(piece.field, piece.size, piece.sha256, piece.size < OWN_BLOB_BYTES) for piece in pieces]
    bundle = writer.put(b"".join(piece.load() for piece, chunk in zip(pieces, chunks, strict=True) if chunk.bundled))
    for piece, chunk in zip(pieces, chunks, strict=True):
        if not chunk.bundled:
            writer.put_known(piece.sha256, piece.load)
    return ClipListing(split=split, chunks=chunks, bundle=bundle, extras=extras)


def _pieces(source: ClipSource, clip_id: str, known: dict[str, str]) -> list[Piece]:
    """Where the digests are known, a chunk that the store has is never read."""

    def load(field: str) -> Bytes:
        return source.read(clip_id, [field])[0].content

    sample = source.exported(clip_id)
    members = {f"{m.size}:{m.xxh3}": m for m in sample.members} if sample else {}
    if sample and all(member.sha256 or name in known for name, member in members.items()):
        digests = ((m, m.sha256 or known[f"{m.size}:{m.xxh3}"]) for m in sample.members)
        return [Piece(m.field, m.size, sha256, partial(load, m.field)) for m, sha256 in digests]
    pieces = {payload.field: loose_piece(payload.field, payload.content) for payload in source.read(clip_id)}
    known |= {name: pieces[member.field].sha256 for name, member in members.items()}
    return list(pieces.values())


def loose_piece(field: str, content: Bytes) -> Piece:
    return Piece(field, len(content), hashlib.sha256(content).hexdigest(), lambda: content)
