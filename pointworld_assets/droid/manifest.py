"""The release's manifest, which says which shard holds which episode, and the revision that a home is pinned to."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from pointworld_assets.droid.ids import EPISODE, SHARD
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
RELEASE = "release"
MANIFEST_COPY = "release/manifest.json"


class Part(BaseModel):
    size_bytes: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-fA-F]{64}$")


class ShardEntry(BaseModel):
    shard_id: str
    remote_prefix: str = ""
    member_count: int
    members: list[str]
    raw_member_bytes: int = Field(ge=0)
    parts: list[Part] = Field(min_length=1)

    @field_validator("members")
    @classmethod
    def _only_flows_files(cls, members: list[str]) -> list[str]:
        members = [member.removeprefix("./") for member in members]
        for member in members:
            if not _MEMBER.fullmatch(member):
                raise ValueError(DEPTH_REFUSAL if is_depth(member) else f"{member!r} is not {FLOWS}/<uuid>_flows.h5")
        return members

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not re.fullmatch(SHARD, self.shard_id):
            raise ValueError(f"{self.shard_id!r} is not a shard id such as shard-000007")
        if is_depth(self.remote_prefix):
            raise ValueError(DEPTH_REFUSAL)
        if ".." in self.remote_prefix.split("/"):  # It is never followed: parts are found by the shard's id.
            raise ValueError(f"remote_prefix {self.remote_prefix!r} leads out of the release")
        if self.member_count != len(self.members):
            raise ValueError(f"member_count is {self.member_count}, but {len(self.members)} members are listed")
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
        for names in ([s.shard_id for s in self.shards], [member for s in self.shards for member in s.members]):
            if len(set(names)) < len(names):
                raise ValueError(f"{Counter(names).most_common(1)[0][0]} is listed twice")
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
        raise PointWorldError(
            f"{origin} is not a usable manifest: {cause}. Replace it with the release's own."
        ) from None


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
