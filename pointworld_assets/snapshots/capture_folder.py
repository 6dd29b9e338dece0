"""`snapshot create --from FOLDER`: the folder's clips and splits as they are, whatever the home's settings are now."""

from itertools import groupby

from pointworld_assets.clips.snapshot_store import (
    BLOBS,
    BlobWriter,
    EpisodeListing,
    ShardListing,
    Version,
)
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.droid.ids import clip_order, episode_of
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.prices import Price
from pointworld_assets.fetching.route import Route
from pointworld_assets.snapshots.capture import (
    bytes_to_store,
    capture_tables,
    extras_of,
    loose_piece,
    store_actions,
    store_clip,
    store_contents,
)
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.schemas import ANNOTATIONS, Row
from pointworld_assets.training.identity import id_of_samples
from pointworld_assets.workspace.errors import BlockedError, PointWorldError, UsageError
from pointworld_assets.workspace.text import some_of


def capture_folder(project: Project, writer: BlobWriter, version: Version, folder: FolderReader) -> Version:
    contents = {clip_id: folder.contents_of(clip_id) for clip_id in sorted(folder.rows, key=clip_order)}
    version.id = id_of_samples((row["split"], clip_id, row["clip_digest"]) for clip_id, row in contents.items())
    if not contents or version.id != (folder.id or version.id):
        raise UsageError(
            f"{folder.address} is empty, or has samples that are repeated or are no clips, which a snapshot cannot "
            "hold. Make snapshots of the mixture's sources, and hand on its spec."
        )
    for position, key in enumerate(folder.keys() if folder.is_mixture else ()):
        contents[key]["position"] = position
    by_shard: dict[str, dict[str, Row]] = {}
    for clip_id, row in contents.items():
        row["actions_digest"] = folder.actions(clip_id).digest
        by_shard.setdefault(project.release.shard_of(episode_of(clip_id)), {})[clip_id] = row
    for shard_id, held in by_shard.items():
        _require_as_released(Shard(project, shard_id), folder, held)
    version.origin, version.clips = folder.report["origin"] or {"folder": "of unknown origin"}, len(contents)
    version.settings |= folder.provenance.settings
    if "test" in version.origin and not folder.provenance.settings.get("split"):  # SPLIT had no say in it.
        del version.settings["split"]
    if instructed := [{"uuid": uuid, "texts": texts} for uuid, texts in sorted(folder.instructions.items()) if texts]:
        version.tables[ANNOTATIONS.name] = {RELEASE: writer.put(encode_table(ANNOTATIONS, instructed), compress=False)}
    route = Route(project, project.home.root / BLOBS)
    done, total = 0, sum(row["size"] for row in contents.values())
    for shard_id in sorted(by_shard):
        held, size = by_shard[shard_id], 0
        if version.with_data:
            digests, sizes = ({one: row[name] for one, row in held.items()} for name in ("clip_digest", "size"))
            size = bytes_to_store(Shard(project, shard_id), digests, sizes)
        with route.admitting(f"Snapshot {version.name}", [Price(shard_id, 0, 0, size)]), project.home.lock(shard_id):
            _capture_shard(Shard(project, shard_id), writer, version, folder, held)
            writer.publish()
        done += sum(row["size"] for row in held.values())
        project.progress("snapshot")(done, total)
    return version


def _require_as_released(shard: Shard, folder: FolderReader, held: dict[str, Row]) -> None:
    """The snapshot says that the shard's package gives these bytes, so that must be so."""
    digests = {clip_id: row["clip_digest"] for clip_id, row in held.items()}
    if refused := shard.current_verdict.refused(digests):
        raise BlockedError(
            f"{folder.address} holds clips that the gate has refused since: {some_of(refused)}. Run its command again."
        )
    if all(map(shard.digests.get, held)):
        is_same = digests.items() <= shard.digests.items()
    else:
        is_same = folder.provenance.revision == shard.project.release.revision and not folder.is_mixture
    if not is_same:
        raise PointWorldError(
            f"The clips of {shard.id} in {folder.address} are not known to be those of the home's release. "
            "A mixture may have changed their fields; or the release has changed, and its command must be run again."
        )


def _capture_shard(
    shard: Shard, writer: BlobWriter, version: Version, folder: FolderReader, held: dict[str, Row]
) -> None:
    if shard.verdict.covers_scan:
        capture_tables(shard, writer, version, set(held))
    rows = [folder.rows[clip_id] | {"shard_id": shard.id} for clip_id in held]
    episodes = {row["episode_uuid"]: row for row in rows}
    for table, own in {"episodes": list(episodes.values()), "views": [], "cameras": []}.items():
        if shard.id not in version.tables[table]:
            version.tables[table][shard.id] = writer.put(encode_table(table, own), compress=False)
    for table in ("clips", "alignment"):
        version.tables[table][shard.id] = writer.put(encode_table(table, rows), compress=False)
    store_contents(writer, version, shard.id, list(held.values()))
    listing = ShardListing(entry=shard.entry, episodes=dict.fromkeys(episodes, ""))
    if version.with_data:
        listing.episodes = {
            uuid: writer.put(_store_episode(shard, writer, folder, list(clip_ids)).to_bytes())
            for uuid, clip_ids in groupby(held, episode_of)
        }
        listing.actions = store_actions(writer, held, folder.actions)
    version.plain_indexes.append(shard.id)
    version.shards[shard.id] = writer.put(listing.to_bytes())


def _store_episode(shard: Shard, writer: BlobWriter, folder: FolderReader, clip_ids: list[str]) -> EpisodeListing:
    uuid, clips = episode_of(clip_ids[0]), {}
    scan = shard.scanned_episodes.get(uuid)
    extras = {clip.id: extras_of(clip) for clip in (scan.clips if scan else ()) if clip.id in clip_ids}
    for clip_id in clip_ids:
        pieces = [loose_piece(payload.field, payload.content) for payload in folder.read(clip_id)]
        clips[clip_id] = store_clip(writer, folder.rows[clip_id]["split"], extras.get(clip_id, {}), pieces)
    return EpisodeListing(attributes=scan.attributes if scan else folder.episode(uuid).attributes, clips=clips)
