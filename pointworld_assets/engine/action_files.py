"""Writes the action files of a part that has been published, in `wds/` or in an output folder.

They join the part's receipt afterwards, so new instructions rewrite no tar, and an earlier release's part gains them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.ids import clip_id_in, episode_of
from pointworld_assets.droid.trajectories import Trajectories, trajectory_name
from pointworld_assets.engine.access import folder_rows, open_commands
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.schemas import ANNOTATIONS, Row
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.training.actions import ClipActions, Gap
from pointworld_assets.training.identity import sum_of_tar
from pointworld_assets.training.index import ACTIONS, Entry, TarIndex, encode_lines, index_name
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, RecordingError, UnreachableError
from pointworld_assets.workspace.files import digest_file, digest_value
from pointworld_assets.workspace.home import Addition, Store

CODE_VERSION = 2
_CACHED_RECORDINGS = 1024
_MOST_UNFETCHED = 3
_NO_CLIP = ClipActions([], why_none=Gap.NO_CLIP)


def write_action_files(
    store: Store, part: str, step: str, inputs: object, look_up: Callable[[str], ClipActions]
) -> bool:
    """`look_up` takes a clip id, and `inputs` are all that its answers depend on. Returns whether it wrote them."""
    version, gaps, is_whole = digest_value([CODE_VERSION, inputs]), Counter[str](), True

    def entries(index: TarIndex) -> Iterator[Entry]:
        nonlocal is_whole
        earlier = _earlier_actions(store, index)
        for key in index.keys():  # noqa: SIM118 - it is no mapping
            found = look_up(clip_id) if (clip_id := clip_id_in(key)) else _NO_CLIP
            is_whole &= found.why_none not in (Gap.OUT_OF_REACH, Gap.OTHER_COMMANDS)
            found = found.completed_by(earlier.get(key, found))  # The tar is the same, so a failure replaces nothing.
            is_whole &= found.sent is not None or not found.commands
            gaps.update(filter(None, [clip_id and found.why_none]))
            yield {"key": key, **found._asdict()}

    with store.lock(part):
        receipt = store.receipt(part, step)
        if not receipt or (receipt.added and receipt.added.version == version) or store.why_unsound(receipt):
            return False
        with store.staging(part, ACTIONS) as staging:
            for tar in (name for name in receipt.outputs if name.endswith(".tar")):
                store.on_disk(index_name(tar))
                index = TarIndex(store.root / tar)
                staging.write(index_name(tar, ACTIONS), encode_lines(entries(index), {index.digest: sum_of_tar(index)}))
            if not staging.outputs:
                return False
            staging.publish()
        added = Addition(version=version if is_whole else None, gaps=gaps)
        store.save_record(
            part, step, receipt.model_copy(update={"outputs": receipt.outputs | staging.outputs, "added": added})
        )
    return True


def _earlier_actions(store: Store, index: TarIndex) -> dict[str, ClipActions]:
    name = index_name(Path(index.tar).relative_to(store.root), ACTIONS)
    with suppress(DamagedError):
        if store.holds(name) and store.on_disk(name) and (action_file := index.action_file()):
            return {key: ClipActions.read(action_file, number, key) for number, key in enumerate(index.keys())}
    return {}


class Recordings:
    """Cuts clips' actions from their recordings. `tables` has the instructions."""

    def __init__(self, trajectories: Trajectories, tables: Tables) -> None:
        self._trajectories = trajectories
        self._tables = tables
        self._open = lru_cache(_CACHED_RECORDINGS)(partial(open_commands, trajectories))
        self._unfetched: set[str] = set()
        """The scenes whose recordings could not be fetched. Each further try would wait as long."""

    @property
    def _unreachable(self) -> bool:
        return len(self._unfetched) >= _MOST_UNFETCHED

    @cached_property
    def instructions_digest(self) -> str | None:
        return next(map(digest_file, self._tables.files(ANNOTATIONS.name)), None)

    def begin_fetching(self, rows: Iterable[Row]) -> None:
        self._trajectories.begin_fetching("reader", [] if self._unreachable else _recordings_of(rows))

    def are_on_disk(self, rows: Iterable[Row]) -> bool:
        return all(Path(self._trajectories.local_path(name)).exists() for name in _recordings_of(rows))

    def instructions_of(self, clip_id: str) -> list[str] | None:
        return self._tables.instructions.get(episode_of(clip_id).lower(), []) if self.instructions_digest else None

    def actions_of(self, row: Row, joints: NDArray[np.float32] | None) -> ClipActions:
        """`row` is the clip's in an output folder."""
        return self._commands_of(row, joints).with_columns(row)

    def _commands_of(self, row: Row, joints: NDArray[np.float32] | None) -> ClipActions:
        instructions = self.instructions_of(row["clip_id"])
        if row.get("verdict") == "unverified":
            return ClipActions(instructions, why_none=Gap.UNVERIFIED)
        in_reach = not self._unreachable and row.get("scene_path") not in self._unfetched
        if (rows := row.get("trajectory_rows")) and row.get("scene_path") and joints is not None and in_reach:
            try:
                recorded = self._open(row["scene_path"])
                if commands := recorded.of_clip(rows, joints):
                    return ClipActions.of(instructions, rows, commands, recorded.sent(rows).tolist())
                return ClipActions(instructions, why_none=Gap.NO_COMMANDS)
            except PointWorldError as error:
                if isinstance(error, UnreachableError | RecordingError):
                    self._unfetched.add(row["scene_path"])
        return ClipActions(instructions, why_none=Gap.OUT_OF_REACH)


def _recordings_of(rows: Iterable[Row]) -> list[str]:
    names = {trajectory_name(row.get("scene_path") or "") for row in rows if row.get("trajectory_rows")}
    return sorted(filter(None, names))


def judged_by(verdict: Verdict) -> list[object]:
    """Changes when a shard's clips may have other commands."""
    seen = verdict.facts.trajectories.values() if verdict.facts else ()
    return [verdict.receipt and verdict.receipt.version, [file and file.digest for file in seen]]


class ShardActions:
    """The actions of a shard's clips, by the home's verdict. Nothing is read before the first is asked for."""

    def __init__(self, shard: Shard, recordings: Recordings | None = None) -> None:
        self._shard = shard
        self._recordings = recordings or Recordings(shard.project.trajectories, shard.project.tables)

    @property
    def inputs(self) -> object:
        return [*judged_by(self._shard.verdict), self._recordings.instructions_digest]

    def __call__(self, clip_id: str) -> ClipActions:
        return self._recordings.actions_of(*self._located.get(clip_id, ({"clip_id": clip_id}, None)))

    @cached_property
    def _located(self) -> Mapping[str, tuple[Row, Any]]:
        clips = self._shard.scanned_clips
        rows = folder_rows(self._shard, dict.fromkeys(clips, ""))
        return {row["clip_id"]: (row, clips[row["clip_id"]].joint_array("joint_positions")) for row in rows}


def add_export_actions(shard: Shard) -> bool:
    """For `wds/`. Returns whether it wrote them."""
    if not shard.home.writable or shard.why_outdated(EXPORT):
        return False
    for note in shard.project.fetch_instructions():
        shard.project.listener.say(note)
    actions = ShardActions(shard)
    written = write_action_files(shard.home, shard.id, EXPORT, actions.inputs, actions)
    shard.back_up(EXPORT)
    return written
