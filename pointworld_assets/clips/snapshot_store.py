"""How snapshots are stored. A version names a listing per shard, which names one per episode, which names blobs.

A blob is immutable, and named by the sha256 of its content. A compressed one has the suffix `.zst`.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from pydantic import Field

from pointworld_assets.droid.manifest import ShardEntry
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import CONTENTS, Row
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.tables.user_table import UserTable
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import Bytes, Staging
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import HOME_FORMAT, Model, Record

SNAPSHOTS = "snapshots"
BLOBS = "snapshots/blobs"
_PACKED = ".zst"
_BLOB_NAME = re.compile(r"[0-9a-f]{64}(\.zst)?")
_WORTH_COMPRESSING = 0.9
_MOST_BLOB_BYTES = 1 << 30
VERSIONS = "snapshots/versions"
OWN_BLOB_BYTES = 32 * 1024
"""A smaller array shares a blob with its clip's other small ones, which spares millions of tiny files."""
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}")


class Blobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, sha256: str) -> Path | None:
        plain = f"{self._root}/{_name(sha256)}"
        return next((Path(path) for path in (plain + _PACKED, plain) if os.path.exists(path)), None)

    def path(self, sha256: str) -> Path:
        return self.find(sha256) or self._root / _name(sha256)

    def read(self, sha256: str) -> bytes:
        """The content, checked against its name."""
        path = self.find(sha256)
        try:
            content = path.read_bytes() if path else None
            if path and content and path.suffix == _PACKED:
                sane = zstandard.frame_content_size(content) <= _MOST_BLOB_BYTES
                content = zstandard.ZstdDecompressor().decompress(content, allow_extra_data=False) if sane else None
        except (zstandard.ZstdError, FileNotFoundError):
            content = None
        if content is None or hashlib.sha256(content).hexdigest() != sha256:
            raise DamagedError(
                f"The snapshot blob {self.path(sha256)} is {'damaged' if path else 'missing'}. "
                "`pointworld-assets verify` names the snapshots that need it."
            )
        return content

    def checked_path(self, sha256: str) -> Path:
        """For a blob that was stored uncompressed."""
        self.read(sha256)
        return self.path(sha256)

    def __iter__(self) -> Iterator[tuple[str, Path]]:
        for folder in sorted((self._root / BLOBS).glob("??")):
            yield from ((path.stem, path) for path in sorted(folder.iterdir()) if _BLOB_NAME.fullmatch(path.name))


class BlobWriter:
    """Stages the blobs that the store lacks. With `only`, it writes no others."""

    def __init__(self, staging: Staging, compare: bool = False, only: Collection[str] | None = None) -> None:
        self.counts = Counter(chunks_written=0, chunks_reused=0, bytes_written=0)
        self._staging = staging
        self._blobs = Blobs(staging.root)
        self._compare = compare
        self._only = only
        self._staged: set[str] = set()
        self._compressor = zstandard.ZstdCompressor(level=1)

    def put(self, content: Bytes, compress: bool = True) -> str:
        sha256 = hashlib.sha256(content).hexdigest()
        self.put_known(sha256, lambda: content, compress)
        return sha256

    def put_known(self, sha256: str, load: Callable[[], Bytes], compress: bool = True) -> None:
        """The content is loaded only if it is needed."""
        if self._only is not None and sha256 not in self._only:
            return
        if sha256 in self._staged or self._is_stored(sha256, load):
            self.counts["chunks_reused"] += 1
            return
        content, name = load(), _name(sha256)
        if compress and len(packed := self._compressor.compress(content)) < _WORTH_COMPRESSING * len(content):
            content, name = packed, name + _PACKED
        self._staging.write(name, content)
        self._staged.add(sha256)
        self.counts.update(chunks_written=1, bytes_written=len(content))

    def publish(self) -> None:
        self._staging.publish()
        self._staging.outputs.clear()
        self._staged.clear()

    def _is_stored(self, sha256: str, load: Callable[[], Bytes]) -> bool:
        path = self._blobs.find(sha256)
        if not path or not self._compare:
            return path is not None
        try:
            stored = self._blobs.read(sha256)
        except DamagedError:
            load()  # Be sure of the replacement first.
            path.unlink()
            return False
        if stored != bytes(load()):
            raise PointWorldError(f"{path} and a different chunk have one sha256. Run `pointworld-assets verify`.")
        return True


def _name(sha256: str) -> str:
    return f"{BLOBS}/{sha256[:2]}/{sha256}"


class StoredChunk(NamedTuple):
    """A tar member. An array's bytes are in `.npy` form, so its digest covers type and shape too."""

    field: str
    size: int
    sha256: str
    bundled: bool


class ClipListing(Model):
    """It has chunks only in a snapshot with data."""

    split: str
    chunks: list[StoredChunk] = Field(default_factory=list)
    bundle: str = ""
    """The digest of the bundled chunks, joined in order."""
    extras: dict[str, bytes]
    """The joint arrays that flows files have and tars lack."""

    @property
    def blobs(self) -> list[str]:
        return list(filter(None, [self.bundle, *(chunk.sha256 for chunk in self.chunks if not chunk.bundled)]))


class EpisodeListing(Record):
    attributes: dict[str, Any]
    clips: dict[str, ClipListing]


class ShardListing(Record):
    entry: ShardEntry
    episodes: dict[str, str]
    """Their listings' blobs. Where that is empty, the snapshot's tables say all that is known."""
    actions: str | None = Field(default=None, exclude_if=lambda blob: not blob)
    """With data: the blob of its clips' actions."""


class StoredActions(Record):
    clips: dict[str, ClipActions]


class Version(Record):
    format: int = HOME_FORMAT
    name: str
    time: datetime
    message: str
    parent: str | None
    source: str
    revision: str
    settings: dict[str, Any]
    where: str | None
    with_data: bool
    clips: int
    tables: dict[str, dict[str, str]]
    """Blobs by table and shard."""
    shards: dict[str, str]
    licences: dict[str, str]
    synthetic: bool = Field(False, exclude_if=lambda synthetic: not synthetic)
    plain_indexes: list[str] = Field(default_factory=list, exclude_if=lambda shards: not shards)
    """The shards whose tars' indexes listed no SHA-256. A checkout writes each index as it was."""
    own: dict[str, UserTable] = Field(default_factory=dict, exclude_if=lambda own: not own)
    id: str | None = Field(default=None, exclude_if=lambda text: not text)
    """That of its checkout, if every clip's digest is known."""
    origin: dict[str, str] = Field(default_factory=dict, exclude_if=lambda origin: not origin)
    """How the clips were chosen, if it was made from a folder."""
    needs: dict[str, dict[str, float]] = Field(default_factory=dict, exclude_if=lambda needs: not needs)
    """By shard, the least MISFIT_SHARE and MAX_STRIDE with which the gate passed it."""
    imported: str | None = Field(default=None, exclude_if=lambda digest: not digest)
    """The SHA-256 of the file that it came from. What such a snapshot says is a stranger's word."""


class Snapshot(Tables):
    """Reads a version. It takes no lock: all that a published version names is immutable."""

    def __init__(self, home: Home, version: Version) -> None:
        super().__init__()
        self.home = home
        self.version = version
        self.blobs = Blobs(home.root)

    def files(self, table: str) -> list[Path]:
        return [self.blobs.checked_path(blob) for blob in self.version.tables.get(table, {}).values()]

    @property
    def own(self) -> Mapping[str, UserTable]:
        return self.version.own

    def shard(self, shard_id: str) -> ShardListing:
        blob = self.version.shards[shard_id]
        return ShardListing.from_bytes(self.blobs.read(blob), blob)

    def episode(self, blob: str) -> EpisodeListing:
        return EpisodeListing.from_bytes(self.blobs.read(blob), blob)

    def rows(self, table: str, part: str) -> list[Row]:
        blob = self.version.tables.get(table, {}).get(part)
        return read_rows(self.blobs.checked_path(blob)) if blob else []

    def contents(self, *shard_ids: str) -> dict[str, Row]:
        """The table of its clips, by id: of these shards, or of all."""
        if CONTENTS.name not in self.version.tables:
            raise PointWorldError(
                f"Snapshot {self.version.name} is of an earlier format, and could not be upgraded. "
                "`pointworld-assets verify` looks for damage; it must be run by somebody who may write to the home."
            )
        return {
            row["clip_id"]: row for one in shard_ids or self.version.shards for row in self.rows(CONTENTS.name, one)
        }

    def needed_blobs(self, unreadable: list[str]) -> Iterator[str]:
        """Every blob that it needs. Listings that cannot be read, and so hide others, are added to `unreadable`."""
        version = self.version
        yield from version.licences.values()
        yield from (blob for parts in version.tables.values() for blob in parts.values())
        for shard_id, shard_blob in version.shards.items():
            yield shard_blob
            try:
                listing = self.shard(shard_id)
            except DamagedError:
                unreadable.append(shard_blob)
                continue
            yield from filter(None, [listing.actions])
            for blob in filter(None, listing.episodes.values()):
                yield blob
                try:
                    clips = self.episode(blob).clips.values() if version.with_data else []
                except DamagedError:
                    unreadable.append(blob)
                    continue
                yield from (needed for clip in clips for needed in clip.blobs)


def version_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(f"A snapshot cannot be named {name!r}. Use up to 100 letters, digits and . _ + -")
    return f"{VERSIONS}/{name}.json"


def list_versions(home: Home) -> tuple[list[Version], list[Path]]:
    """The versions, oldest first, and the manifests that are damaged."""
    versions: list[Version] = []
    damaged = []
    for path in sorted((home.root / VERSIONS).glob("[!.]*.json")):
        try:
            versions += filter(None, [Version.load(path)])
        except DamagedError:
            damaged.append(path)
    return sorted(versions, key=lambda version: version.time), damaged


def open_snapshot(home: Home, name_or_time: str) -> Snapshot:
    """By name or id, or else the last one made by a date or time, which is in UTC unless it says otherwise."""
    version = Version.load(home.root / version_name(name_or_time)) if _NAME.fullmatch(name_or_time) else None
    if not version and (moment := _moment(name_or_time)):
        versions, damaged = list_versions(home)
        if damaged:
            raise DamagedError(f"{damaged[0]} is damaged, so its time is unknown. Give a snapshot's name.")
        version = next((version for version in reversed(versions) if version.time <= moment), None)
    version = version or next((one for one in list_versions(home)[0] if one.id == name_or_time), None)
    if not version:
        raise PointWorldError(
            f"No snapshot has the name or date {name_or_time!r}. See `pointworld-assets snapshot list`."
        )
    return Snapshot(home, version)


def _moment(text: str) -> datetime | None:
    try:
        if len(text) == len("2000-01-01"):
            return datetime.combine(date.fromisoformat(text), time.max, UTC)
        moment = datetime.fromisoformat(text) if "-" in text else None
    except ValueError:
        return None
    return moment and (moment if moment.tzinfo else moment.replace(tzinfo=UTC))
