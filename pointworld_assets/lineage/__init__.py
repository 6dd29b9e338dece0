"""Where something came from, and all that was made from it."""

import os
from pathlib import Path
from typing import Any

from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.droid.ids import parse_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection, names_a_shard
from pointworld_assets.engine.shard import Shard
from pointworld_assets.lineage.datasets import trace_folder, trace_id, trace_state
from pointworld_assets.lineage.shards import trace_clip, trace_episode, trace_shard
from pointworld_assets.training.identity import ID
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.settings import scheme_of


def trace(project: Project, text: str) -> dict[str, Any]:
    # An output folder or a saved state may be named after an episode.
    is_ours = FolderReader.is_at(Path(text)) or (text.endswith(".json") and os.path.isfile(text))
    if (parse_id(text) or not is_ours) and (parsed := parse_id(project.tables.spelled(text))):
        shard = Shard(project, project.release.shard_of(parsed.episode))
        return trace_clip(shard, str(parsed)) if parsed.key else trace_episode(shard, parsed.episode)
    if names_a_shard(text):
        [shard_id] = Selection([text]).shard_ids(project)
        return trace_shard(Shard(project, shard_id))
    if Path(text).is_dir() or scheme_of(text):
        return trace_folder(project, text)
    if Path(text).exists():
        return trace_state(project, Path(text))
    if ID.fullmatch(text.lower()):
        return trace_id(project, text.lower())
    raise UsageError(f"{text!r} is not a clip id, an episode uuid, a shard, a folder, a dataset's id or a saved state.")
