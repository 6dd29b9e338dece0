"""One shard's share of a subset: found on disk or fetched, judged by the gate, and staged."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py

from pointworld_assets.catalog.alignment import align
from pointworld_assets.catalog.rows import gated_rows
from pointworld_assets.catalog.scan import EpisodeScan, scan_episode
from pointworld_assets.catalog.tables import Row, read_rows
from pointworld_assets.catalog.verdicts import lets_through, why_blocked
from pointworld_assets.pipeline.folders import Layout
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.pipeline.stored_clips import exported_samples, flows_payloads, load_scan
from pointworld_assets.release.adoption import find_restored
from pointworld_assets.release.flows import Episode
from pointworld_assets.release.ids import CLIP_KEY, Id, episode_of, shard_number
from pointworld_assets.release.manifest import FLOWS_SUFFIX, flows_name
from pointworld_assets.release.packages import restore_shard
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.training.tars import TrainingWriter, stored_payloads
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.home import table_name
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.store import Inputs, Store

_MISFIT_FOUND = "misfit.found"
WITHHELD = "withheld by the gate"


def missing(entry: object, reason: str, detail: str | None = None) -> dict[str, Any]:
    return {"id": str(entry), "reason": reason, "detail": detail}


class _MisfitFound(Record):
    """A subset's proof that the shard would be blocked, kept in the home for other subsets."""

    inputs: Inputs
    trajectories: dict[str, Any]
    reason: str


def misfit_found(state: ShardState) -> str | None:
    """Why the shard is known to be blocked, though the home has not judged it."""
    project = state.project
    found = _MisfitFound.load_if_sound(project.home.receipt_path(state.shard_id, _MISFIT_FOUND))
    if not found or found.inputs != _gate_inputs(state) or not state.why_outdated("alignment"):
        return None
    return None if project.trajectories.first_replaced(found.trajectories) else found.reason


def _gate_inputs(state: ShardState) -> Inputs:
    settings, identity = state.project.settings, state.project.trajectories.identity
    return {"entry": state.entry.digest, "gate": [identity, settings.max_stride, settings.misfit_share]}


@dataclass
class ShardShare:
    state: ShardState
    wanted: list[Id]
    output: Layout
    out: Store
    fetched_bytes: int = 0
    garbled: bool = False
    trajectories: dict[str, Any] = field(default_factory=dict)
    """Those that the verdicts rest on."""

    def stage(self, staging: Staging) -> dict[str, Any]:
        """Returns the facts for the receipt."""
        with ExitStack() as self._cleanup:
            self._flows = self.state.flows_files()
            episodes, verdicts, blocked = self._judge()
            project = self.state.project
            rows = gated_rows(self.state.shard_id, episodes, verdicts, [], project.fetch_split(), project.settings)
            labels, absent = self._choose(rows["clips"], blocked)
            if self.output == "h5":
                self._stage_flows(staging, labels)
            elif labels:
                self._stage_tars(staging, labels, episodes)
        return {
            "clips": labels,
            "missing": absent,
            "fetched_bytes": self.fetched_bytes,
            "trajectories": self.trajectories,
            "garbled": self.garbled,
        }

    def _judge(self) -> tuple[list[EpisodeScan], list[Row], str | None]:
        state, home = self.state, self.state.project.home
        uuids = {entry.episode for entry in self.wanted}
        scanned = not state.why_outdated("scan")
        episodes = [episode for episode in load_scan(home, state.shard_id) if episode.uuid in uuids] if scanned else []
        if not state.why_outdated("alignment"):
            self.trajectories = state.receipts["alignment"].facts["trajectories"]
            return episodes, read_rows(home.root / table_name("alignment", state.shard_id)), state.blocked
        if state.blocked:
            return [], [], f"{state.blocked}; its inputs changed since, so run it again"
        if known := misfit_found(state):
            return [], [], known
        if scanned:  # The whole shard can be judged at no cost.
            result = align(home, state.shard_id, load_scan(home, state.shard_id))
            blocked = result.blocked
        else:
            episodes = [scan_episode(path, uuid) for uuid, path in self._flows_of(uuids).items()]
            result = align(home, state.shard_id, episodes)
            # A misfit condemns the shard. A few unverified episodes say nothing of its others.
            blocked = why_blocked((r["verdict"] for r in result.rows if r["verdict"] != "unverified"), home.settings)
            if blocked and not home.settings.misfit_share:
                found = _MisfitFound(inputs=_gate_inputs(state), trajectories=result.trajectories, reason=blocked)
                home.save_record(state.shard_id, _MISFIT_FOUND, found)
        self.trajectories = result.trajectories
        self.garbled = state.project.trajectories.remote and any(result.trajectories[name] for name in result.unread)
        return episodes, result.rows, blocked

    def _choose(self, clips: list[Row], blocked: str | None) -> tuple[dict[str, str], list[dict[str, Any]]]:
        by_id = {row["clip_id"]: row for row in clips}
        by_episode = {
            uuid: [row["clip_id"] for row in rows] for uuid, rows in groupby(clips, lambda r: r["episode_uuid"])
        }
        asked: dict[str, None] = {}
        for entry in self.wanted:
            asked.update(dict.fromkeys([str(entry)] if entry.key else by_episode.get(entry.episode, [entry.episode])))
        absent = []
        for name in asked:
            row = by_id.get(name)
            if blocked and (row or not clips):
                absent.append(missing(name, WITHHELD, f"{self.state.shard_id} is blocked: {blocked}"))
            elif not row:
                absent.append(missing(name, "no such clip"))
            elif not row["usable"]:
                gated = not lets_through(row["verdict"], self.state.project.settings)
                absent.append(missing(name, WITHHELD if gated else "breaks the contract", row["reason"]))
            elif row["split"] not in SPLITS:
                absent.append(missing(name, "excluded by the split"))
        found = asked.keys() - {item["id"] for item in absent}
        return {name: row["split"] for name, row in by_id.items() if name in found}, absent

    def _flows_of(self, uuids: set[str]) -> dict[str, Path]:
        state, project = self.state, self.state.project
        if absent := uuids - self._flows.keys():
            if project.settings.restored:
                self._flows |= find_restored(project.settings.restored, state.entry)
            else:
                scratch = self._cleanup.enter_context(self.out.staging(state.shard_id, "fetched"))
                source, progress = project.pinned_source(), project.progress(state.shard_id)
                restore_shard(
                    source, project.release.revision, state.entry, scratch, episodes=absent, progress=progress
                )
                self.fetched_bytes += state.entry.packed_bytes
                self._flows |= {uuid: scratch.staged(flows_name(uuid)) for uuid in absent}
        return {uuid: self._flows[uuid] for uuid in sorted(uuids)}

    def _stage_tars(self, staging: Staging, labels: dict[str, str], episodes: list[EpisodeScan]) -> None:
        shard_id, samples = self.state.shard_id, exported_samples(self.state)
        clips: Iterator[tuple[str, Any]]
        if samples.keys() >= labels.keys():
            clips = ((clip_id, stored_payloads(samples[clip_id])) for clip_id in labels)
        else:
            scans = [clip for episode in episodes for clip in episode.clips if clip.id in labels]
            clips = flows_payloads(self._flows_of(set(map(episode_of, labels))), scans)
        with TrainingWriter(
            staging, "", shard_id, shard_number(shard_id), self.state.project.settings.tar_size
        ) as tars:
            for clip_id, payloads in clips:
                tars.add(labels[clip_id], clip_id, payloads)

    def _stage_flows(self, staging: Staging, labels: dict[str, str]) -> None:
        for uuid, path in self._flows_of(set(map(episode_of, labels))).items():
            with Episode(path, uuid=uuid) as episode, staging.path(f"{uuid}{FLOWS_SUFFIX}") as target:
                _copy_clips(episode, target, {key for key in episode.clip_keys if f"{uuid}-{key}" in labels})


def _copy_clips(episode: Episode, target: Path, keys: set[str]) -> None:
    with h5py.File(target, "w", locking=False) as copy:
        copy.attrs.update(episode.h5.attrs)
        for name in episode.h5:
            if name in keys or not CLIP_KEY.fullmatch(name):
                episode.h5.copy(name, copy)
                # Groups such as has_gripper_movement hold an attribute per clip.
                for key in [key for key in copy[name].attrs if CLIP_KEY.fullmatch(key) and key not in keys]:
                    del copy[name].attrs[key]
