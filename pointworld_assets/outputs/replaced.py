"""What becomes of a part's old files, once they are replaced or taken out.

A clip is deleted only if a changed request no longer wants it, or if the same bytes are still in use. Any other is
retired.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import MIXTURE, clips_in, packages_in
from pointworld_assets.clips.removal import holds_only, prune, retire, retire_samples
from pointworld_assets.clips.retired import retired_files
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.droid.ids import clip_id_in, episode_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, Manifest
from pointworld_assets.training.index import StoredSample, TarIndex
from pointworld_assets.workspace.home import Home, Receipt

ClipTest = Callable[[str], bool]
_UNKNOWN = "unknown"
"""The package of clips that a mixture changed, or took from other tars."""


class PartVersion:
    """One version of a part. `home` is where its clips are retired to, under the mark `owner`."""

    def __init__(self, home: Home, manifest: Manifest | None, owner: str, part: str, receipt: Receipt) -> None:
        self._home = home
        self._manifest = manifest
        self._entries = manifest.entries if manifest else {}
        self._owner = owner
        self._part = part
        self._packages = packages_in(receipt) if receipt.version else None
        self._sources: dict[str, ClipSource] = {}
        self.receipt = receipt
        self.clips = clips_in(receipt)
        self.as_flows = any(name.endswith(FLOWS_SUFFIX) for name in receipt.outputs)

    def can_delete(self, clip_id: str, successor: "PartVersion | None", unwanted: ClipTest) -> bool:
        shard_id = self._shard_of(clip_id)
        if unwanted(clip_id):
            return True
        if (
            successor
            and clip_id in successor.clips
            and successor._package_and_format(shard_id) == self._package_and_format(shard_id)
        ):
            return True
        entry = self._entries.get(shard_id)
        if not entry or self.as_flows or self._package(shard_id) != entry.digest:
            return False
        if shard_id not in self._sources:
            self._sources[shard_id] = ClipSource(StoredShard(self._home, entry))
        return self._sources[shard_id].home_holds(clip_id)

    def retire(self, files: Iterable[Path], needless: ClipTest) -> None:
        """Move what is needed of its files to the home's `retired/`."""
        for path in files:
            if self._part == MIXTURE:
                self._retire_by_shard(path, needless)
            elif not holds_only(path, needless):
                moved = retire(self._home, self._part, self._package(self._part), [path], self._owner)
                prune(self._home, moved, needless)

    def prune_retired(self) -> None:
        """Delete what its folder retired earlier and holds again."""
        for shard_id in set(map(self._shard_of, self.clips)):
            files = retired_files(self._home, shard_id, self._package(shard_id))
            own = [path for path in files if self._owner in str(path) and (path.suffix != ".tar") == self.as_flows]
            prune(self._home, own, self.clips.__contains__)

    def _retire_by_shard(self, tar: Path, needless: ClipTest) -> None:
        by_shard: dict[str, dict[str, StoredSample]] = defaultdict(dict)
        for sample in TarIndex(tar).samples():
            if (clip_id := clip_id_in(sample.key)) and not needless(clip_id):
                by_shard[self._shard_of(clip_id)][clip_id] = sample
        for shard_id, samples in by_shard.items():
            retire_samples(self._home, shard_id, self._package(shard_id), samples, self._owner)

    def _shard_of(self, clip_id: str) -> str:
        if self._part == MIXTURE and self._manifest:
            return self._manifest.shard_by_episode.get(episode_of(clip_id), MIXTURE)
        return self._part

    def _package_and_format(self, shard_id: str) -> tuple[str, bool]:
        return self._package(shard_id), self.as_flows

    def _package(self, shard_id: str) -> str:
        """Which bytes its clips of this shard are. If its receipt was lost, they are taken to be the present ones."""
        present = self._entries[shard_id].digest if shard_id in self._entries else _UNKNOWN
        if self._part == MIXTURE:
            return present if present in (self._packages or ()) else _UNKNOWN
        return present if self._packages is None else next(iter(self._packages), _UNKNOWN)
