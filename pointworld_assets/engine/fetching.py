"""Clips that were judged and are no longer on disk, fetched for one command and not kept."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Self

from pointworld_assets.clips.folders import SUBSET, folders_anywhere
from pointworld_assets.clips.places import Download
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.budget import Budget
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.store import Store


class Fetcher:
    """Name all that may be needed with `want` first, so that no shard is downloaded twice."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._wanted: dict[str, set[str]] = {}
        self._sources: dict[str, ClipSource] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def want(self, shard_id: str, clip_ids: Iterable[str]) -> None:
        self._wanted.setdefault(shard_id, set()).update(map(episode_of, clip_ids))

    def source(self, shard_id: str) -> ClipSource:
        """It downloads the shard when it first meets a clip that is not on disk."""
        project = self._project
        if shard_id not in self._sources:
            shard, progress = Shard(project, shard_id), project.progress(shard_id)
            download = Download(shard.entry, self._wanted[shard_id], project.pinned_origin, self._scratch, progress)
            self._sources[shard_id] = ClipSource(
                shard, subsets=folders_anywhere(project.home, SUBSET), download=download
            )
        return self._sources[shard_id]

    @cached_property
    def _scratch(self) -> Staging:
        home, scope = self._project.home, f"fetch-{os.urandom(8).hex()}"
        store = home if home.writable else Store(Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())))
        store.sweep()
        self._cleanup.callback(store.lock_path(scope).unlink, missing_ok=True)
        scratch = self._cleanup.enter_context(store.staging(scope))
        scratch.durable, scratch.meter = False, Budget(self._project).meter("Fetching clips")
        return scratch
