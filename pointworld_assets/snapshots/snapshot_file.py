"""A snapshot as one file with no clips in it: gzipped JSON Lines, with a header, and then shards and batches of rows.

A file that is read is a stranger's. Each value is checked against its declared type and is written anew.
"""

import gzip
import hashlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, count, groupby, islice, takewhile
from pathlib import Path
from typing import Annotated, Literal

import pyarrow as pa
from pydantic import BaseModel, Field, StrictBool, StrictInt
from pydantic_core import from_json, to_json

from pointworld_assets.clips.snapshot_store import BlobWriter, ShardListing, Snapshot, Version, list_versions
from pointworld_assets.datasets.description import public_settings
from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, SHARD, clip_order, episode_of
from pointworld_assets.droid.manifest import RELEASE, ShardEntry
from pointworld_assets.snapshots.table_lines import LimitError, Meter, from_line, to_lines
from pointworld_assets.snapshots.upkeep import add_snapshot
from pointworld_assets.tables.limits import MOST_CELLS
from pointworld_assets.tables.parquet import TYPE, encode_batches
from pointworld_assets.tables.schemas import ANNOTATIONS, CONTENTS, INVENTORY, STORED_INVENTORY, TABLES, Row, Table
from pointworld_assets.tables.user_table import TABLE_NAME, UserTable
from pointworld_assets.training.identity import Labelled, id_of_samples
from pointworld_assets.training.index import SPLITS
from pointworld_assets.training.tars import LEAST_TAR_BYTES
from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.files import staging_beside
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import FORMAT, require_known_format
from pointworld_assets.workspace.text import format_bytes

MOST_FILE_BYTES = 500_000_000
MOST_TEXT_BYTES = 2_000_000_000
"""The limit on a file once it is unpacked."""
_MOST_HEADER_BYTES = 20_000_000
_MOST_LINE_BYTES = 250_000_000
"""Files of version 0.1 have 5,000 rows on a line, however wide they are."""
_MOST_LISTS = 3_000_000
_MOST_LINES = 200_000
_KIND = "pointworld-assets snapshot"
_BUILT_IN = {**TABLES, INVENTORY.name: STORED_INVENTORY, ANNOTATIONS.name: ANNOTATIONS, CONTENTS.name: CONTENTS}
_PLACE = re.compile(r"""(\w+:/)?/[^,'"]*/""")
Text = Annotated[str, Field(max_length=1_000_000)]


class _OwnTable(BaseModel):
    kind: Literal["measurement", "file", "reviews"]
    key: Literal["clip_id", "episode_uuid"]
    columns: dict[
        Annotated[str, Field(pattern=r'^[^"\x00-\x1f]+$')], Annotated[str, Field(pattern=f"^{TYPE.pattern}$")]
    ]
    version: Text
    origin: Annotated[str, Field(pattern=r"^[^/]*$")]
    description: Text


class _Header(BaseModel):
    kind: Literal["pointworld-assets snapshot"]
    format: int
    name: str
    id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")] | None
    time: datetime
    message: Text
    revision: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
    settings: dict[str, StrictBool | StrictInt | float | Text]
    where: Text | None
    origin: dict[str, Text]
    synthetic: bool
    needs: dict[str, dict[str, Annotated[float, Field(ge=0, le=64)]]] = Field(default_factory=dict)
    own: dict[Annotated[str, Field(pattern=f"^{TABLE_NAME.pattern}$")], _OwnTable]


def export_snapshot(snapshot: Snapshot, path: Path) -> int:
    """Returns the file's size. Equal snapshots give equal bytes."""
    if os.path.lexists(path) and not _is_snapshot_file(path):
        raise UsageError(f"{path} exists, and is not a snapshot's file. Choose another name.")
    snapshot.contents(next(iter(snapshot.version.shards)))  # It raises if the snapshot lacks that table.
    lines = (to_json(line, inf_nan_mode="constants", bytes_mode="base64") + b"\n" for line in _lines_of(snapshot))
    with staging_beside(path.absolute()) as staging:
        try:
            with staging.open(path.name) as file, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:  # type: ignore[call-overload]
                for line in _within_limits(lines):
                    packed.write(line)
            _require_small_file(file.size)
        except LimitError as error:
            raise UsageError(
                f"Nobody could import {snapshot.version.name}, since {error}. Nothing was written. "
                "Make a snapshot of fewer clips, or drop a table first."
            ) from None
        staging.publish()
    return path.stat().st_size


def _require_small_file(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise LimitError(f"its file is larger than the limit of {format_bytes(MOST_FILE_BYTES)}")


def _is_snapshot_file(path: Path) -> bool:
    with suppress(OSError, EOFError, ValueError, AttributeError, zlib.error):
        return bool(from_json(next(_read_lines(path), b"")).get("kind") == _KIND)
    return False


def _lines_of(snapshot: Snapshot) -> Iterator[object]:
    version = snapshot.version
    own = {name: table.model_dump() | {"origin": Path(table.origin).name} for name, table in version.own.items()}
    public = {
        name: text if name in ("find", "where", "test", "val") else _PLACE.sub("", text)
        for name, text in version.origin.items()
    }
    stated = {
        "kind": _KIND,
        "format": FORMAT,
        "settings": public_settings(version.settings),
        "origin": public,
        "own": own,
    }
    yield _Header.model_validate(dict(version) | stated)
    episodes = set[str]()
    for shard_id in version.shards:
        listing = snapshot.shard(shard_id)
        episodes.update(listing.episodes)
        yield {"shard": listing.entry.model_dump(exclude={"remote_prefix"})}
    # A snapshot of chosen clips stores some tables whole. Its file holds only their rows about those clips.
    is_choice = version.where is not None or bool(version.origin)
    clip_ids = [row["clip_id"] for one in version.shards for row in snapshot.rows("clips", one)] if is_choice else []
    among = {"episode_uuid": episodes, "uuid": {uuid.lower() for uuid in episodes}, "clip_id": clip_ids}
    meter = Meter()
    for name, table in _declared(version.own).items():
        for part, blob in version.tables.get(name, {}).items():
            key = next(column for column in table.names if column in among) if is_choice and part == RELEASE else ""
            for columns in to_lines(snapshot.blobs.checked_path(blob), table, meter, key, among.get(key, ())):
                yield {"table": name, "part": part, "columns": columns}


def _declared(own: dict[str, UserTable]) -> dict[str, Table]:
    return _BUILT_IN | {name: table.table for name, table in own.items()}


def import_snapshot(home: Home, path: Path, name: str | None = None) -> tuple[Version, bool]:
    """Returns the version, and whether it is new to the home."""
    try:
        _require_small_file(path.stat().st_size)
        header, *_ = (line for number, line in enumerate(_read_lines(path)) if not number)  # It checks all the bytes.
        require_known_format(stated.get("format") if isinstance(stated := from_json(header), dict) else None, path)
        version = _version_of(_Header.model_validate(stated), name)
        with path.open("rb") as file:
            version.imported = hashlib.file_digest(file, "sha256").hexdigest()
        for earlier in list_versions(home)[0]:
            if (earlier.name, earlier.imported) == (version.name, version.imported):
                return earlier, False
        return add_snapshot(home, version.name, lambda writer: _store(path, writer, version))[0], True
    except LimitError as error:
        raise UsageError(f"{path} cannot be imported, since {error}. Nothing was imported.") from None
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        EOFError,
        OverflowError,
        RecursionError,
        gzip.BadGzipFile,
        zlib.error,
        pa.ArrowException,
    ) as error:
        cause = " ".join(explain(error).split())[:200].removeprefix("ValueError: ")
        raise UsageError(f"{path} is not a snapshot's file, or is damaged: {cause}. Nothing was imported.") from None


def _read_lines(path: Path) -> Iterator[bytes]:
    with gzip.open(path) as file:
        lines = (file.readline(_most_bytes(number) + 1) for number in count())
        yield from _within_limits(takewhile(bool, lines))


def _most_bytes(line_number: int) -> int:
    return _MOST_LINE_BYTES if line_number else _MOST_HEADER_BYTES


def _within_limits(lines: Iterable[bytes]) -> Iterator[bytes]:
    total = 0
    for number, line in enumerate(lines):
        total += len(line)
        if total > MOST_TEXT_BYTES or number > _MOST_LINES:
            raise LimitError(
                f"it unpacks to more than the limit of {format_bytes(MOST_TEXT_BYTES)} or {_MOST_LINES:,} lines"
            )
        if len(line) > _most_bytes(number):
            raise LimitError(f"a line of it is over the limit of {format_bytes(_most_bytes(number))}")
        # These signs tell how much a line may hold, before that takes any memory.
        if line.count(b",") > MOST_CELLS or line.count(b"[") + line.count(b"{") > _MOST_LISTS:
            raise LimitError(f"a line of it is over the limit of {MOST_CELLS:,} values or {_MOST_LISTS:,} lists")
        yield line


def _version_of(header: _Header, name: str | None) -> Version:
    tar_size = header.settings["tar_size"]
    if not isinstance(tar_size, int) or tar_size < LEAST_TAR_BYTES or header.own.keys() & _BUILT_IN:
        raise ValueError("its TAR_SIZE or the name of a table is wrong")
    own = {table: UserTable(name=table, **dict(declared)) for table, declared in header.own.items()}
    return Version(
        **header.model_dump(include={"id", "time", "message", "revision", "settings", "where", "origin", "synthetic"}),
        name=name or header.name,
        needs=header.needs,
        parent=None,
        source="this home's SOURCE",
        with_data=False,
        clips=0,
        tables={table: {} for table in _declared(own)},
        shards={},
        licences={},
        own=own,
    )


def _store(path: Path, writer: BlobWriter, version: Version) -> Version:
    declared, entries = _declared(version.own), dict[str, ShardEntry]()
    held, episodes = defaultdict[str, list[Labelled]](list), defaultdict[str, set[str]](set)
    meter = Meter()
    lines = (from_json(line, allow_inf_nan=True) for line in islice(_read_lines(path), 1, None))
    for (table, part), group in groupby(lines, lambda line: (line.get("table"), line.get("part"))):
        if table is None:
            entries |= {entry.shard_id: entry for entry in (ShardEntry.model_validate(line["shard"]) for line in group)}
            continue
        if not re.fullmatch(f"{SHARD}|{RELEASE}", part) or part in version.tables[table]:
            raise ValueError(f"it has a wrong or repeated part of {table}")
        meter.begin_part()
        batches = [from_line(declared[table], line["columns"], meter) for line in group]
        version.tables[table][part] = writer.put(encode_batches(declared[table], batches), compress=False)
        if table == CONTENTS.name:
            held[part] = _checked_contents([row for batch in batches for row in batch.to_pylist()], entries[part])
        elif table == "episodes":
            episodes[part] = {uuid for batch in batches for uuid in batch["episode_uuid"].to_pylist()}
    for shard_id, entry in sorted(entries.items()):
        for table in ("episodes", "clips", "alignment", "views", "cameras"):
            if shard_id not in version.tables[table]:
                version.tables[table][shard_id] = writer.put(encode_batches(TABLES[table], []), compress=False)
        uuids = (episodes[shard_id] & set(entry.episodes)).union(episode_of(one) for _, one, _ in held[shard_id])
        listing = ShardListing(entry=entry, episodes=dict.fromkeys(sorted(uuids), ""))
        version.shards[shard_id] = writer.put(listing.to_bytes())
    if (
        not entries
        or version.tables["manifest"].keys() != {RELEASE}
        or id_of_samples(chain.from_iterable(held.values())) != version.id
    ):
        raise ValueError("its clips do not add up to its id")
    version.clips = sum(map(len, held.values()))
    return version


def _checked_contents(rows: list[Row], entry: ShardEntry) -> list[Labelled]:
    episodes, clip_ids = set(entry.episodes), [row["clip_id"] for row in rows]
    for row in rows:
        named = PUBLISHED_CLIP_ID.fullmatch(row["clip_id"]) and episode_of(row["clip_id"]) in episodes
        if not (named and row["split"] in SPLITS and row["size"] >= 0 and "".join(row["cameras"]).isalnum()):
            raise ValueError(f"it lists a wrong clip for {entry.shard_id}")
    if clip_ids != sorted(set(clip_ids), key=clip_order):
        raise ValueError(f"the clips of {entry.shard_id} are repeated or out of order")
    return [(row["split"], row["clip_id"], row["clip_digest"]) for row in rows]
