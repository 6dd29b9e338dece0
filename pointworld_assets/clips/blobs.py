"""Immutable blobs, named by the sha256 of their content. A compressed one has the suffix `.zst`."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from pointworld_assets.workspace.atomic import Meter, Staging
from pointworld_assets.workspace.digests import Bytes
from pointworld_assets.workspace.errors import DamagedError, PointWorldError

BLOBS = "snapshots/blobs"
_PACKED = ".zst"
_NAME = re.compile(r"[0-9a-f]{64}(\.zst)?")
_WORTH_COMPRESSING = 0.9
_MOST_BLOB_BYTES = 1 << 30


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
            yield from ((path.stem, path) for path in sorted(folder.iterdir()) if _NAME.fullmatch(path.name))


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

    @contextmanager
    def metered(self, meter: Meter) -> Iterator[None]:
        self.publish()
        self._staging.meter = meter
        try:
            yield
        finally:
            self._staging.meter = Meter()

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
