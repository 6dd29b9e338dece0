"""Starts one download while Dagster is still being imported. This module must not import it."""

import multiprocessing
import os
import uuid

from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.engine.attempts import failed_attempt, take_back_attempt
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.workspace.workers import follow_parent


def start_download(project: Project, shard_id: str) -> str:
    """Returns the id for the shard's run, which finds the work done or under way."""
    run_id = str(uuid.uuid4())
    multiprocessing.get_context("fork").Process(
        target=_download, args=(project, shard_id, run_id, os.getpid()), daemon=True
    ).start()
    return run_id


def _download(project: Project, shard_id: str, run_id: str, parent: int) -> None:
    follow_parent(parent)
    own, step = Project(project.home, project.steps, project.state_of, run_id=run_id), RESTORE
    with own.home.lock(shard_id):
        try:
            materialize(own, step, shard_id)
        except Exception:  # The run meets the same failure, and reports it.
            shard = Shard(own, shard_id)
            if failed := failed_attempt(shard, step):
                take_back_attempt(shard, step, failed)
