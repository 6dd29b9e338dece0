"""Turns what a home holds now into blobs, and describes it as a version."""

import hashlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from pointworld_assets.catalog.scan import JOINT_ARRAYS, ClipScan
from pointworld_assets.catalog.schemas import TABLES
from pointworld_assets.catalog.sql import clips_where
from pointworld_assets.catalog.tables import encode_table, read_rows
from pointworld_assets.pipeline.builders import export_labels
from pointworld_assets.pipeline.materialize import flows_on_disk
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.pipeline.stored_clips import exported_samples, flows_payloads, load_scan
from pointworld_assets.release.ids import episode_of
from pointworld_assets.release.pinned import RELEASE
from pointworld_assets.snapshots.blobs import BlobWriter
from pointworld_assets.snapshots.versions import (
    OWN_BLOB_BYTES,
    Chunk,
    ClipListing,
    EpisodeListing,
    ShardListing,
    Version,
)
from pointworld_assets.training.index import Member, StoredSample
from pointworld_assets.workspace.digests import Bytes, digest_bytes
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.home import table_name
from pointworld_assets.workspace.settings import SHAPING_SETTINGS


class _Piece(NamedTuple):
    field: str
    size: int
    sha256: str
    load: Callable[[], Bytes]


def capture(
    project: Project, writer: BlobWriter, name: str, message: str, where: str | None, with_data: bool
) -> Version:
    home, release = project.home, project.release
    chosen: dict[str, set[str]] | None = None
    if where is not None:
        chosen = {}
        for shard_id, clip_id in clips_where(home.table_files, where, "shard_id", "clip_id"):
            chosen.setdefault(shard_id, set()).add(clip_id)
    version = Version(
        name=name,
        time=datetime.now(UTC),
        message=message,
        parent=None,
        source=project.settings.source if release.source == "folder" else release.source,
        revision=release.revision,
        settings=project.settings.model_dump(mode="json", include=SHAPING_SETTINGS),
        where=where,
        with_data=with_data,
        clips=0,
        tables={table: {} for table in TABLES},
        shards={},
        licences={path.name: writer.put(path.read_bytes()) for path in release.licences(home)},
    )
    manifest = (home.root / table_name("manifest", RELEASE)).read_bytes()
    version.tables["manifest"][RELEASE] = writer.put(manifest, compress=False)
    shard_ids = sorted(project.manifest.entries.keys() & (home.scopes() if chosen is None else chosen))
    for done, shard_id in enumerate(shard_ids, 1):
        with home.lock(shard_id):
            state = ShardState(project, shard_id, flows_optional=True)
            _capture_shard(state, writer, version, None if chosen is None else chosen[shard_id])
        writer.publish()
        sizes = [project.manifest.entries[name].raw_member_bytes for name in shard_ids]
        project.progress("snapshot")(sum(sizes[:done]), sum(sizes))
    if not version.shards:
        cause = f"No clip meets {where!r}" if where else "No shard is done"
        raise PointWorldError(f"{cause}, so the snapshot would be empty.")
    return version


def _capture_shard(state: ShardState, writer: BlobWriter, version: Version, chosen: set[str] | None) -> None:
    home, shard_id = state.project.home, state.shard_id
    has_clips = (home.root / table_name("clips", shard_id)).exists()
    if has_clips and state.why_outdated("clips"):
        raise PointWorldError(
            f"{shard_id} is not current under these settings ({state.detail}), so a snapshot would misstate its "
            f"origin. Run `pointworld-assets run {shard_id}` first."
        )
    episodes = set(map(episode_of, chosen or ()))
    recorded = {name: digest for r in state.receipts.values() if not r.void for name, (_, digest) in r.outputs.items()}
    for table in TABLES:
        if (name := table_name(table, shard_id)) not in recorded:
            continue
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
            content = encode_table(table, kept)
        version.tables[table][shard_id] = writer.put(content, compress=False)  # DuckDB reads it where it is.
    if not has_clips:
        return
    rows = [
        row
        for row in read_rows(home.root / table_name("clips", shard_id))
        if chosen is None or row["clip_id"] in chosen
    ]
    labels, samples = export_labels(rows), exported_samples(state)
    flows = None if samples.keys() >= labels.keys() else flows_on_disk(state.project, shard_id)
    listed = {}
    for episode in load_scan(home, shard_id):
        if chosen is None or episode.uuid in episodes:
            clips = {}
            for clip in (clip for clip in episode.clips if clip.id in labels):
                if flows is None:
                    pieces = _stored_pieces(samples[clip.id])
                else:
                    payloads = next(flows_payloads(flows, [clip]))[1]
                    pieces = (_loose_piece(payload.field, b"".join(payload.pieces)) for payload in payloads)
                clips[clip.id] = _capture_clip(writer, clip, labels[clip.id], list(pieces), version.with_data)
            listed[episode.uuid] = writer.put(EpisodeListing(attributes=episode.attributes, clips=clips).to_bytes())
    version.shards[shard_id] = writer.put(ShardListing(entry=state.entry, episodes=listed).to_bytes())
    version.clips += len(rows)


def _capture_clip(writer: BlobWriter, clip: ClipScan, split: str, pieces: list[_Piece], with_data: bool) -> ClipListing:
    chunks = [Chunk(piece.field, piece.size, piece.sha256, piece.size < OWN_BLOB_BYTES) for piece in pieces]
    bundle = b"".join(piece.load() for piece, chunk in zip(pieces, chunks, strict=True) if chunk.bundled)
    digest = hashlib.sha256(bundle).hexdigest()
    if with_data:
        writer.put_known(digest, lambda: bundle)
        for piece, chunk in zip(pieces, chunks, strict=True):
            if not chunk.bundled:
                writer.put_known(piece.sha256, piece.load)
    extras = {name: clip.joints[name] for name in JOINT_ARRAYS if name != "joint_positions"}
    return ClipListing(split=split, chunks=chunks, bundle=digest, extras=extras)


def _stored_pieces(sample: StoredSample) -> Iterator[_Piece]:
    """The index knows each digest, so a chunk that the store has is never read."""

    def load(member: Member) -> Bytes:
        return sample.read([member])[member.field].data

    return (_Piece(member.field, member.size, member.sha256, partial(load, member)) for member in sample.members)


def _loose_piece(field: str, content: bytes) -> _Piece:
    return _Piece(field, len(content), hashlib.sha256(content).hexdigest(), lambda: content)
