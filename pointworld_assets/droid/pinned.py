"""The release that a home is pinned to: its revision, manifest and small files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pointworld_assets.droid.manifest import Manifest, parse_manifest
from pointworld_assets.transfer.sources import RemoteFile
from pointworld_assets.workspace.digests import digest_bytes, digest_file
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Receipt

RELEASE = "release"
MANIFEST_COPY = "release/manifest.json"


class CamerasOfShard(Model):
    """What `plan` and staleness need of the cameras files, so that neither opens all 42,935."""

    digest: str
    successes: int


class ReleaseFacts(Model):
    files: list[RemoteFile]
    cameras: dict[str, CamerasOfShard]


@dataclass(frozen=True)
class Release:
    manifest: Manifest
    receipt: Receipt

    @property
    def revision(self) -> str:
        return str(self.receipt.inputs["revision"])

    @property
    def source(self) -> str:
        return str(self.receipt.inputs["source"])

    @cached_property
    def facts(self) -> ReleaseFacts:
        return self.receipt.facts_as(ReleaseFacts)

    def has_manifest(self, path: Path) -> bool:
        return digest_file(path) == self.receipt.outputs[MANIFEST_COPY][1]

    def shard_of(self, episode: str) -> str:
        if episode not in self.manifest.shard_by_episode:
            raise PointWorldError(f"The release has no episode {episode!r}. The `manifest` table lists them.")
        return self.manifest.shard_by_episode[episode]


def load_release(home: Home) -> Release | None:
    if release := _read(home):
        return release
    if not (home.root / MANIFEST_COPY).exists():
        return None
    with home.lock(RELEASE):  # Another process may be replacing it.
        return _read(home)


def _read(home: Home) -> Release | None:
    receipt, path = home.receipt(RELEASE, RELEASE), home.root / MANIFEST_COPY
    if not receipt or not path.exists():
        return None
    content = path.read_bytes()
    if digest_bytes(content) != receipt.outputs[MANIFEST_COPY][1]:
        return None
    return Release(parse_manifest(content, path), receipt)
