"""The release's manifest, which says which shard holds which episode, and the revision that a home is pinned to."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from pointworld_assets.droid.ids import EPISODE, SHARD
from pointworld_assets.transfer.packages import leads_out
from pointworld_assets.transfer.sources import RemoteFile
from pointworld_assets.workspace.errors import PointWorldError, explain
from pointworld_assets.workspace.files import digest_bytes, digest_file, digest_value
from pointworld_assets.workspace.home import Home, Receipt
from pointworld_assets.workspace.records import Model

FLOWS = "droid/flows-fs-optimized"
CAMERAS = "droid/cameras"
CONFIDENCE = "droid/confidence"
MANIFEST_PATH = f"{FLOWS}/_shards_manifest.json"
MOST_MANIFEST_BYTES = 200_000_000
FLOWS_SUFFIX = "_flows.h5"
DEPTH_REFUSAL = (
    "The depth package is never fetched: it is 1.23 TB in one zstd stream with no index, so no episode can be "
    "taken without reading all that precedes it. Each clip already holds its first frame's depth, as initial_depth."
)
_MEMBER = re.compile(rf"{FLOWS}/{EPISODE}_flows\.h5", re.ASCII)
_LEAST_PLAIN_RATIO = 1.1
_PLAIN_GROWTH, _GZIPPED_GROWTH = 1.03, 1.55
"""Even in a plain flows file the depth images are compressed."""
RELEASE = "release"
PASSED_OVER = "of the release's files matched no episode: passed over"
MANIFEST_COPY = "release/manifest.json"


class Part(BaseModel):
    size_bytes: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-fA-F]{64}$")


class ShardEntry(BaseModel):
    shard_id: str
    remote_prefix: str = ""
    members: list[str]
    """Its flows files, one for each episode."""
    passed_over: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)
    """The other files that the manifest lists for it. `raw_member_bytes` counts them too."""
    raw_member_bytes: int = Field(ge=0)
    parts: list[Part] = Field(min_length=1)

    @model_validator(mode="after")
    def _safe_and_sorted_out(self) -> Self:
        if not re.fullmatch(SHARD, self.shard_id):
            raise ValueError(f"{self.shard_id!r} is not a shard id such as shard-000007")
        if is_depth(self.remote_prefix):
            raise ValueError(DEPTH_REFUSAL)
        if ".." in self.remote_prefix.split("/"):  # It is never followed: parts are found by the shard's id.
            raise ValueError(f"remote_prefix {self.remote_prefix!r} leads out of the release")
        listed, self.members = self.members, []
        for name in (name.removeprefix("./") for name in listed):
            if _MEMBER.fullmatch(name):
                self.members.append(name)
            elif leads_out(name):
                raise ValueError(f"{name!r} is not a path inside the release")
            else:
                self.passed_over.append(name)
        return self

    @cached_property
    def episodes(self) -> list[str]:
        return sorted(map(episode_of_file, self.members))

    @cached_property
    def digest(self) -> str:
        return digest_value([self.episodes, self.raw_member_bytes, [part.sha256.lower() for part in self.parts]])

    @property
    def packed_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    @property
    def tar_growth(self) -> float:
        """About how much larger its tars are than its flows files. If zstd could not shrink those, they are gzipped."""
        is_gzipped = self.raw_member_bytes < _LEAST_PLAIN_RATIO * self.packed_bytes
        return _GZIPPED_GROWTH if is_gzipped else _PLAIN_GROWTH

    def bytes_of(self, episodes: int) -> int:
        """About what so many of its flows files take."""
        return self.raw_member_bytes * min(episodes, len(self.members)) // max(len(self.members), 1)

    @property
    def files(self) -> list[RemoteFile]:
        return [
            RemoteFile(path=part_path(f"{FLOWS}/{self.shard_id}", n), size=part.size_bytes, sha256=part.sha256.lower())
            for n, part in enumerate(self.parts)
        ]


class Manifest(BaseModel):
    schema_name: Literal["pointworld_droid_flow_shards_v1"] = Field(alias="schema")
    shards: list[ShardEntry]
    synthetic: bool = False

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        """An episode that is listed again stays with its first shard, since a clip id must name one clip."""
        for shard_id, count in Counter(shard.shard_id for shard in self.shards).items():
            if count > 1:
                raise ValueError(f"{shard_id} is listed twice")
        seen: set[str] = set()
        for shard in self.entries.values():
            listed, shard.members = shard.members, []
            for name in listed:
                (shard.passed_over if name in seen else shard.members).append(name)
                seen.add(name)
        return self

    @cached_property
    def entries(self) -> dict[str, ShardEntry]:
        return {shard.shard_id: shard for shard in sorted(self.shards, key=lambda shard: shard.shard_id)}

    def entry(self, shard_id: str) -> ShardEntry:
        if shard_id not in self.entries:
            raise PointWorldError(f"The release has no shard {shard_id!r}. `pointworld-assets plan` lists them.")
        return self.entries[shard_id]

    @cached_property
    def shard_by_episode(self) -> dict[str, str]:
        return {episode: shard.shard_id for shard in self.shards for episode in shard.episodes}


def parse_manifest(content: bytes, origin: object) -> Manifest:
    try:
        return Manifest.model_validate(json.loads(content))
    except (ValueError, RecursionError) as error:
        cause = explain(error).rstrip(".") if isinstance(error, ValidationError) else f"Invalid JSON: {error}"
        way_out = "Check SOURCE. On the Hub, SOURCE@REVISION gives an earlier manifest."
        raise PointWorldError(f"{origin} is not a usable manifest: {cause}. {way_out}") from None


def flows_name(episode: str) -> str:
    return f"{FLOWS}/{episode}{FLOWS_SUFFIX}"


def episode_of_file(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(FLOWS_SUFFIX)


def part_path(package: str, number: int) -> str:
    return f"{package}/package.tar.zst.part-{number:04d}"


def is_depth(path: str) -> bool:
    return "depth_320x180" in path.lower()


class CamerasOfShard(Model):
    """What `plan` and staleness need of the cameras files, so that neither opens all 42,935."""

    digest: str
    successes: int


class ReleaseFacts(Model):
    files: list[RemoteFile]
    cameras: dict[str, CamerasOfShard]
    passed_over: int = 0
    """How many files in the cameras' package are no cameras files."""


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

    @property
    def passed_over(self) -> int:
        """How many files are known to be of no episode, before any shard is downloaded."""
        return self.facts.passed_over + sum(len(shard.passed_over) for shard in self.manifest.shards)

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
