"""All that knows an older format. It downloads nothing, and rewrites no tar.

A home is brought to the present format once, when it is first opened. Each change is atomic and can be made twice, and
the home is marked last, so a kill only makes the next command do the rest. An output folder may lie anywhere, and
may be read-only, so its receipts and its report are translated as they are read.

The loader is installed without this, and reads older indexes and states by itself.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import Field

from pointworld_assets.clips.folder import CHECKOUT, DEFINITION, KINDS, SUBSET, Folder, PartFacts, part_inputs
from pointworld_assets.clips.known_folders import folders_in_home, known_folders, note_folder, noted_folders
from pointworld_assets.clips.places import ClipFile, FlowsFile, SnapshotBlobs, TarFile
from pointworld_assets.clips.reading import Reading, Source, stored_reading
from pointworld_assets.clips.retired import retired_files
from pointworld_assets.clips.snapshot_store import SNAPSHOTS, BlobWriter, Snapshot, Version, list_versions, version_name
from pointworld_assets.clips.stored import EXPORT, GATE, SCAN, StoredShard, scan_name
from pointworld_assets.clips.verdict import MISFITS, KnownMisfits, Verdict
from pointworld_assets.droid.calibration import read_calibration
from pointworld_assets.droid.fields import count_idle_frames
from pointworld_assets.droid.ids import clip_id_in, clip_order, episode_of
from pointworld_assets.droid.judging import GateFacts, align
from pointworld_assets.droid.manifest import RELEASE, ShardEntry, load_release
from pointworld_assets.droid.recording import Recording, read_recording
from pointworld_assets.droid.trajectories import SeenFile, Trajectories, stated_trajectory, trajectory_name
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.rows import place_of
from pointworld_assets.tables.schemas import CONTENTS, IDLE_FRAMES, Row
from pointworld_assets.tables.splits import in_split, is_split_file
from pointworld_assets.training.identity import id_of_samples
from pointworld_assets.training.index import METADATA_GLOB, MIXTURE, part_tars
from pointworld_assets.training.opening import REPORT_FILE
from pointworld_assets.training.tars import digest_payloads
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import digest_bytes, digest_file, digest_value, write_atomic
from pointworld_assets.workspace.home import RETIRED, WDS, Home, Receipt, table_name
from pointworld_assets.workspace.records import HOME_FORMAT, Model, Record

_MARK = "home.format"
_PARTIAL = "spot check of"
"""Among a receipt's inputs: the scan or the verdict was of only the episodes that subsets had fetched."""
_FOUND_BY_SUBSET = "misfit.found"
_RECIPE = ("list", "manifest entry", "SPLIT", "gate", "ALLOW_UNVERIFIED", "excluded", "quota", "condition")
_MADE_UNDER = ("split", "max_stride", "misfit_share", "allow_unverified")
_ACCOUNT = ("missing", "unlisted", "revision", "passed_over", "over_quota", "no_value", "share_to_pass")


class _HomeFormat(Record):
    format: int = HOME_FORMAT


class _FoundBySubset(Record):
    reason: str = "a subset found a misfit"
    trajectories: dict[str, SeenFile | None] = Field(default_factory=dict)


def open_home(folder: Path | str | None = None, **flags: object) -> Home:
    """A home that this user may only read is taken as it is."""
    home = Home.open(folder, **flags)
    mark = Path(home.receipt_path(RELEASE, _MARK))
    holds_work = home.receipts.is_dir() or (home.root / SNAPSHOTS).is_dir()
    if holds_work and not _HomeFormat.load_if_sound(mark) and home.writable:
        with home.lock(_MARK):
            if not _HomeFormat.load_if_sound(mark):
                _upgrade_home(home)
                with suppress(OSError):  # `evict` must work on a full disk.
                    note_format(home)
    return home


def note_format(home: Home) -> None:
    """For a home that is new, or upgraded."""
    _HomeFormat().save(Path(home.receipt_path(RELEASE, _MARK)))


def _upgrade_home(home: Home) -> None:
    entries, lacking_digests = _entries(home), set()
    for entry in entries.values():
        if any(receipt.format < HOME_FORMAT for receipt in _shard(home, entry).receipts.values()):
            with home.lock(entry.shard_id):
                _upgrade_shard(home, entry)
            if _lacks_digests(_shard(home, entry)):
                lacking_digests.add(entry.shard_id)
        _upgrade_found_misfit(home, entry)
    for folder in (folder for folder in known_folders(home, SUBSET, CHECKOUT) if not folder.uploads):
        for name in lacking_digests.intersection(folder.scopes()):
            if (receipt := folder.part(name)) and receipt.format < HOME_FORMAT:
                upgraded_part(home, folder, entries[name], receipt)  # That teaches the home the part's digests.
    for path in list(home.root.glob(f"{RETIRED}/*/*/{METADATA_GLOB}")):
        path.unlink()
    for folder in list(noted_folders(home, *KINDS)):
        if folder.receipts.is_dir():
            note_folder(home, folder)
            complete_command(home, folder)
    for folder in folders_in_home(home, SUBSET, MIXTURE):
        _upgrade_definition(folder)
    for version in list_versions(home)[0]:
        if version.format < HOME_FORMAT:
            with suppress(DamagedError):  # `verify` names it.
                _upgrade_snapshot(home, version)
    # An older release refuses the home from now on.
    if (release := home.receipt(RELEASE, RELEASE)) and release.format < HOME_FORMAT:
        _save(home, RELEASE, RELEASE, release)


def _entries(home: Home) -> dict[str, ShardEntry]:
    with suppress(DamagedError):
        if release := load_release(home):
            return release.manifest.entries
    return {}


def _shard(home: Home, entry: ShardEntry) -> StoredShard:
    return StoredShard(home, entry, (*StoredShard.STEPS, "clips"))


def _save(home: Home, scope: str, step: str, receipt: Receipt, **changes: object) -> None:
    home.save_record(scope, step, receipt.model_copy(update={"format": HOME_FORMAT, **changes}))


# Shards


def _upgrade_shard(home: Home, entry: ShardEntry) -> None:
    shard = _shard(home, entry)
    if gate := shard.receipts.get(GATE):
        _name_the_blocking_verdict(shard, gate)
    with suppress(DamagedError, FileNotFoundError):  # The step that made a damaged file is redone.
        _find_digests(_shard(home, entry))
        _add_idle_frames(_shard(home, entry))  # First, since it mends a table that a kill has left half upgraded.
        _record_misfits(_shard(home, entry))
        _tell_dropped_frames(_shard(home, entry))
        _apply_the_contract(_shard(home, entry))
        _add_columns(_shard(home, entry))
    if any(_PARTIAL in receipt.inputs for receipt in shard.receipts.values()):
        _forget_partial_verdict(_shard(home, entry))


def _name_the_blocking_verdict(shard: StoredShard, gate: Receipt) -> None:
    facts = gate.facts_as(GateFacts)
    if facts.blocked and not facts.blocked_by:
        too_many_misfits = facts.verdicts["misfit"] > gate.inputs["MISFIT_SHARE"] * facts.verdicts.total()
        mostly_unverified = 2 * facts.verdicts["unverified"] > facts.verdicts.total()
        cause = "unverified" if mostly_unverified and not too_many_misfits else "misfit"
        _save(shard.home, shard.id, GATE, gate, facts=gate.facts | {"blocked_by": cause})


def _find_digests(shard: StoredShard) -> None:
    """The first scans had none. They are taken from the copies that are known to be of the scanned files."""
    if not _lacks_digests(shard):
        return
    export, home = shard.receipts.get(EXPORT), shard.home
    is_exported = export and not export.void and export.inputs["flows files"] == shard.flows_version
    files: list[ClipFile] = [TarFile(tar) for tar in part_tars(home.root / WDS, shard.id) if is_exported]
    editions = (shard.flows_version, shard.entry.digest)
    files += [file for file in retired_files(home, shard.id) if file.path.parents[1].name in editions]
    shard.add_digests(_digests_in(files))
    lacking = {episode_of(clip_id) for clip_id, digest in shard.digests.items() if not digest}
    shard.add_digests(_digests_in([FlowsFile(path) for uuid, path in shard.flows_files().items() if uuid in lacking]))


def _lacks_digests(shard: StoredShard) -> bool:
    with suppress(DamagedError, FileNotFoundError):
        return any(not digest and not shard.scanned_clips[one].problem for one, digest in shard.digests.items())
    return False


def _digests_in(files: list[ClipFile]) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in files:
        with suppress(PointWorldError, OSError):
            found |= dict(file.contents())
    return found


def _record_misfits(shard: StoredShard) -> None:
    """With their digests, so that they stay on record when their package is replaced."""
    verdict = Verdict(shard)
    if verdict.facts and verdict.has_rows and verdict.refuses_some:
        verdict.remember(shard.table(GATE), verdict.facts)


def _tell_dropped_frames(shard: StoredShard) -> None:
    """They were taken for misfits. Such a verdict becomes stale."""
    verdict, gate = Verdict(shard), shard.receipts.get(GATE)
    if not (gate and verdict.facts and verdict.has_rows and verdict.facts.verdicts["misfit"]):
        return
    if "dropped_frames" not in verdict.facts.verdicts:
        now = align(Trajectories(shard.home), shard.id, shard.scan, shard.home.settings, verdict.off_stride).facts
        if now.verdicts["dropped_frames"] or now.unread:
            _save(shard.home, shard.id, GATE, gate, inputs=gate.inputs | {"the verdict on dropped frames": "misfit"})


def _apply_the_contract(shard: StoredShard) -> None:
    """A camera without tracks once met it. Tables that have one become stale."""
    clips = shard.receipts.get("clips")
    if clips and clips.format < HOME_FORMAT and not all(view["track_count"] for view in shard.table("views")):
        stale = clips.model_copy(update={"inputs": clips.inputs | {"the contract": 1}})
        shard.home.save_record(shard.id, "clips", stale)


def _add_idle_frames(shard: StoredShard) -> None:
    """From the recordings that the gate read. If one is not on disk, the verdict becomes stale."""
    verdict = Verdict(shard)
    if not (verdict.receipt and verdict.covers_scan) or verdict.receipt.void:
        return
    rows, inputs = _rows_to_complete(shard, GATE, IDLE_FRAMES.name), dict(verdict.receipt.inputs)
    for uuid, of_episode in groupby((row for row in rows if row["trajectory_rows"]), lambda row: row["episode_uuid"]):
        if recording := _judged_recording(verdict, uuid):
            for row in of_episode:
                row[IDLE_FRAMES.name] = count_idle_frames(row["trajectory_rows"], recording.sent)
        else:
            inputs[f"the column {IDLE_FRAMES.name}"] = "lacking"
    _rewrite_tables(shard, GATE, {GATE: rows}, inputs=inputs)


def _judged_recording(verdict: Verdict, uuid: str) -> Recording | None:
    assert verdict.receipt and verdict.facts
    home, name = verdict.shard.home, trajectory_name(verdict.shard.scanned_episodes[uuid].scene_path)
    if not name or not (seen := verdict.facts.trajectories.get(name)):
        return None
    cached = [home.root / output for output in verdict.receipt.outputs if output.endswith(name)]
    for path in (*cached, Path(verdict.facts.trajectories_at, name), Path(Trajectories(home).local_path(name))):
        with suppress(OSError, DamagedError):
            if digest_file(path) == seen.digest:
                return read_recording(str(path))
    return None


def _add_columns(shard: StoredShard) -> None:
    """The scan and the gate have those that `episodes` and `clips` lack."""
    receipt = shard.receipts.get("clips")
    if not receipt or receipt.void or receipt.format == HOME_FORMAT or not shard.scanned:
        return
    places = {episode.uuid: place_of(episode.attributes) for episode in shard.scan}
    judged = {row["clip_id"]: row for row in shard.table(GATE)} if Verdict(shard).has_rows else {}
    tables = {table: _rows_to_complete(shard, table, "scene_id") for table in ("episodes", "clips")}
    for row in (*tables["episodes"], *tables["clips"]):
        row |= places.get(row["episode_uuid"], {})
    for row in tables["clips"]:
        row[IDLE_FRAMES.name] = judged.get(row["clip_id"], {}).get(IDLE_FRAMES.name)
    _rewrite_tables(shard, "clips", tables)


def _rows_to_complete(shard: StoredShard, table: str, column: str) -> list[Row]:
    """A file that has the column is not checked, since a kill may have come between it and its receipt."""
    rows = read_rows(shard.home.root / table_name(table, shard.id))
    return rows if not rows or column in rows[0] else shard.table(table)


def _rewrite_tables(shard: StoredShard, step: str, tables: Mapping[str, list[Row]], **changes: object) -> None:
    """The step's version stays, so nothing after it turns stale."""
    receipt = shard.receipts[step]
    with shard.home.staging(shard.id, step) as staging:
        for table, rows in tables.items():
            staging.write(table_name(table, shard.id), encode_table(table, rows))
        staging.publish()
    _save(shard.home, shard.id, step, receipt, outputs=receipt.outputs | staging.outputs, **changes)


def _forget_partial_verdict(shard: StoredShard) -> None:
    """Its misfits and its rows of `alignment` stay. The folders that it served keep their finished parts."""
    home, verdict = shard.home, Verdict(shard)
    if verdict.facts:
        known = verdict.known.model_copy()
        known.reasons = {name: str(one.reason) for name, one in verdict.off_stride.items()}
        known.blocked = verdict.facts.blocked if verdict.facts.doubts_all else None
        if known != KnownMisfits():
            home.save_record(shard.id, MISFITS, known)
    for step, receipt in reversed(shard.receipts.items()):
        if _PARTIAL in receipt.inputs:
            if step == SCAN:
                home.delete(scan_name(shard.id))
            home.forget(shard.id, step)


def _upgrade_found_misfit(home: Home, entry: ShardEntry) -> None:
    """The first subsets recorded only the recordings that they had read."""
    path = Path(home.receipt_path(entry.shard_id, _FOUND_BY_SUBSET))
    if not path.exists():
        return
    found = _FoundBySubset.load_if_sound(path) or _FoundBySubset()
    suspects = [uuid for uuid in entry.episodes if found.trajectories.get(stated_trajectory(home.root, uuid) or "")]
    with home.lock(entry.shard_id):
        known = Verdict(_shard(home, entry)).known
        known.reasons |= dict.fromkeys(suspects or entry.episodes, found.reason)
        known.blocked = known.blocked or found.reason
        home.save_record(entry.shard_id, MISFITS, known)
        path.unlink()


# Output folders


def upgraded_part(home: Home, folder: Folder, entry: ShardEntry | None, receipt: Receipt) -> Receipt:
    """A part's older receipt as it would be written now. `entry` is that of its shard, in the home's release."""
    inputs, old = receipt.inputs, receipt.facts
    files = folder.files_in(receipt)
    try:
        samples = [sample for file in files for sample in _samples_in(file, old["clips"])]
    except (DamagedError, OSError):
        receipt = receipt.model_copy(update={"void": "its files cannot be read"})
        samples = []
    facts = PartFacts(
        clips={clip_id: split for split, clip_id, _ in samples},
        digests={clip_id: digest for _, clip_id, digest in samples},
        about=about_part(receipt),
        chunk=old.get("chunk", (0, 1)),
    )
    if "list" in inputs:
        facts.about["recipe"] = {key: inputs[key] for key in _RECIPE if key in inputs}
    if entry and any(package.startswith(entry.digest) for package in _packages_of(receipt)):
        StoredShard(home, entry).add_digests(facts.digests)
    layout = "h5" if any(isinstance(file, FlowsFile) for file in files) else inputs.get("format", "wds")
    new_inputs = part_inputs(samples, layout, inputs.get("TAR_SIZE"))
    if folder.kind == MIXTURE:  # Its samples may have been changed.
        facts.digests = dict.fromkeys(facts.clips)
        new_inputs["rows"] = digest_value([inputs["spec"], old.get("content"), inputs["skip"]])
    # The first mixtures listed their report and licence among their files.
    outputs = {file: held for file, held in receipt.outputs.items() if not file.startswith(("report.json", "LICENSE"))}
    changes = {"format": HOME_FORMAT, "inputs": new_inputs, "facts": facts.stored(), "outputs": outputs}
    return receipt.model_copy(update=changes)


def complete_command(home: Home, folder: Folder) -> None:
    """A folder that has no recipe is mended by its noted command, which lacked the settings that it was made under."""
    command = folder.command
    if folder.kind == CHECKOUT or not command or folder.holds(folder.recipe_name):
        return
    if any(word == "--allow-overlap" or word.startswith("--split=") for word in command):
        return
    settings = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        settings = dict(json.loads((folder.root / REPORT_FILE).read_bytes())["provenance"]["settings"])
    split = str(settings.get("split", ""))
    if split == Path(home.settings.split).name:
        settings["split"] = home.settings.split
    elif is_split_file(split) and (settings or folder.kind == SUBSET):
        settings["split"] = _split_file_of(home, folder)
    flags = [f"--{name.replace('_', '-')}={settings[name]}" for name in _MADE_UNDER if name in settings]
    folder.command = [command[0], *(["--allow-overlap"] if folder.kind == SUBSET else []), *flags, *command[1:]]
    note_folder(home, folder)


def _split_file_of(home: Home, folder: Folder) -> Path:
    """In place of one whose path was not recorded: it has the folder's own clips, in the splits that they have."""
    labels = {one: split for part in folder.parts().values() if part for one, split in _labels_in(part).items()}
    listed = {"test_clip_keys": in_split(labels, "test"), "include_clip_keys": list(labels)}
    content = json.dumps({"schema_version": "wds_manifest.v1", **listed}).encode()
    write_atomic(path := home.root / "elsewhere" / f"{digest_bytes(content)}.split", content)
    return path


def _labels_in(receipt: Receipt) -> dict[str, str]:
    clips = receipt.facts.get("clips")
    return clips if isinstance(clips, dict) else {}


def upgraded_row(home: Home, row: Row) -> Row:
    """A part's first rows had no scene path."""
    if "scene_path" not in row:
        with suppress(DamagedError, FileNotFoundError):
            return row | {"scene_path": read_calibration(home.root, row["episode_uuid"]).scene_path}
    return row


def about_part(receipt: Receipt) -> dict[str, Any]:
    """What a part's receipt keeps for its command's report, in any format."""
    earlier = {key: receipt.facts[key] for key in (*_ACCOUNT, "report", "folders", "tables") if key in receipt.facts}
    return dict(receipt.facts.get("about", earlier))


def _samples_in(file: ClipFile, splits: Any) -> Iterator[tuple[str, str, str]]:
    """Each clip's split, id and digest. A checkout's receipt had no splits, and its flows files have none."""
    if isinstance(file, TarFile):
        keyed = ((clip_id_in(key), digest) for key, digest in file.index.clip_digests())
        yield from ((file.index.split, clip_id, digest) for clip_id, digest in keyed if clip_id)
    else:
        for clip_id, digest in sorted(file.contents(), key=lambda clip: clip_order(clip[0])):
            yield splits.get(clip_id, "") if isinstance(splits, dict) else "", clip_id, digest


def _packages_of(receipt: Receipt) -> list[str]:
    return (
        [receipt.inputs["manifest entry"]] if "manifest entry" in receipt.inputs else receipt.facts.get("packages", [])
    )


def upgraded_report(report: Mapping[str, Any]) -> dict[str, Any]:
    """With `origin` and `provenance`, which the first reports had in other keys."""
    sources = {f"source {n}": source["source"] for n, source in enumerate(report.get("sources", ()), 1)}
    origin = report.get("chosen_by") or sources or {name: report[name] for name in report.keys() & {"snapshot"}}
    provenance = {"revision": report.get("revision", "unknown"), "settings": {}, "synthetic": False}
    stated = {"origin": {name: str(value) for name, value in origin.items()}, **report}
    return stated | {"provenance": report.get("provenance") or provenance}


def reading_of(folder: Folder, report: Mapping[str, Any]) -> Reading:
    """A folder that has no record of what its recipe read still names its tables and its sources."""
    if stored := stored_reading(folder):
        return stored
    mixed = folder.part(MIXTURE) if folder.kind == MIXTURE else None
    about = about_part(mixed) if mixed else report
    editions = {name: version.partition(", rows ")[0] for name, version in about.get("tables", {}).items()}
    sources = (tars.rpartition("/")[0] for tars in about.get("folders", ()))
    return Reading(sql=" ".join(editions), tables=editions, folders={address: Source() for address in sources})


def _upgrade_definition(folder: Folder) -> None:
    """What the folder was built from becomes a receipt."""
    path = folder.bookkeeping / "definition.json"
    with suppress(OSError, ValueError):
        built = json.loads(path.read_bytes())
        tables = {f"the table {name}": edition for name, edition in built.get("tables", {}).items()}
        with folder.staging(DEFINITION) as staging:
            inputs = {"its file": built["digest"], **built.get("inputs", {}), **tables}
            folder.publish(DEFINITION, DEFINITION, staging, inputs, Model())
        path.unlink()


# Snapshots


def _upgrade_snapshot(home: Home, version: Version) -> None:
    """The first snapshots had no table of their clips."""
    with home.staging(SNAPSHOTS) as staging:
        path = version_name(version.name)
        if not (home.root / path).exists():
            return
        if CONTENTS.name not in version.tables:
            snapshot, writer = Snapshot(home, version), BlobWriter(staging)
            tables = {shard_id: _contents_of(snapshot, shard_id) for shard_id in version.shards}
            blobs = {one: writer.put(encode_table(CONTENTS, rows), compress=False) for one, rows in tables.items()}
            writer.publish()
            version.tables[CONTENTS.name] = blobs
            rows = (row for rows in tables.values() for row in rows)
            version.id = id_of_samples((row["split"], row["clip_id"], row["clip_digest"]) for row in rows)
        version.format = HOME_FORMAT
        staging.write(path, version.to_bytes())
        staging.publish()


def _contents_of(snapshot: Snapshot, shard_id: str) -> list[Row]:
    """A digest comes from the scan of the same package, or from the snapshot's own data."""
    blobs, rows = SnapshotBlobs(snapshot, shard_id), []
    scanned = StoredShard(snapshot.home, blobs.listing.entry).digests
    for clip_id, clip in (clip for uuid in blobs.listing.episodes for clip in blobs.episode(uuid).clips.items()):
        digest = scanned.get(clip_id)
        if not digest and snapshot.version.with_data:
            digest = digest_payloads(blobs.read(clip_id, None))
        cameras = [chunk.field.split("_")[1] for chunk in clip.chunks if chunk.field.endswith(".jpg")]
        size = sum(chunk.size for chunk in clip.chunks)
        rows.append({"clip_id": clip_id, "split": clip.split, "clip_digest": digest, "size": size, "cameras": cameras})
    return rows
