"""One shard's share of a subset: judged by the gate, taken from the clip source, and published."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from pydantic import Field
from typing_extensions import TypedDict

from pointworld_assets.clips.folders import SUBSET, Layout, clips_in, keeper_of, subset_globs
from pointworld_assets.clips.places import Download
from pointworld_assets.clips.removal import prune_retired, replacing_in_subset, withdraw_from_subset
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.droid.alignment import lets_through
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.flows_writer import copy_clips
from pointworld_assets.droid.ids import episode_in, episode_of, key_of, shard_number
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.trajectories import SeenFile
from pointworld_assets.engine.access import judged_clips
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.steps import STEPS
from pointworld_assets.steps.alignment import worth_rechecking
from pointworld_assets.steps.spot_check import judge_episodes
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.training.tars import TrainingWriter
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError, explain
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Inputs, Receipt, Store

CODE_VERSION = 1
WITHHELD, FAILED = "withheld by the gate", "shard failed"
_BROKEN = "breaks the contract"


class Missing(TypedDict):
    id: str
    reason: str
    detail: str | None


class Absences:
    """What is missing. Past `most`, it is only counted."""

    def __init__(self, most: int) -> None:
        self.listed: list[Missing] = []
        self.unlisted: Counter[str] = Counter()
        self._most = most

    def add(self, entry: str, reason: str, detail: str | None = None) -> None:
        if len(self.listed) < self._most:
            self.listed.append(Missing(id=entry, reason=reason, detail=detail))
        else:
            self.unlisted[reason] += 1


class SubsetFacts(Model):
    clips: dict[str, str]
    """The split of each clip."""
    missing: list[Missing]
    unlisted: dict[str, int] = Field(default_factory=dict)
    fetched_bytes: int = 0
    trajectories: dict[str, SeenFile | None] = Field(default_factory=dict)
    """Those that the verdicts rest on."""
    garbled: bool = False
    chunk: tuple[int, int]
    revision: str | None = None


class Filled(NamedTuple):
    facts: SubsetFacts
    size: int
    skipped: bool = False


@dataclass
class SubsetShard:
    project: Project
    shard_id: str
    wanted: list[str]
    listed: Callable[[str], bool]
    """Whether the whole list asks for a clip."""
    output: Layout
    out: Store
    chunk: tuple[int, int]
    most_missing: int

    def fill(self) -> Filled:
        with self.project.home.lock(self.shard_id), self.out.lock(self.shard_id):
            try:
                return self._reuse() or self._write()
            except UsageError:
                raise
            except (PointWorldError, OSError) as error:
                return self._keep(explain(error))

    @cached_property
    def _episodes(self) -> set[str]:
        return set(map(episode_in, self.wanted))

    @property
    def _keeper(self) -> Home:
        return keeper_of(self.project.home, self.out)

    @property
    def _receipt(self) -> Receipt | None:
        return self.out.receipt(self.shard_id, SUBSET)

    def _inputs(self, shard: Shard) -> Inputs:
        project, settings, verdict = self.project, self.project.settings, shard.verdict
        counts = verdict.facts.verdicts if verdict.facts else {}
        doubtful = verdict.blocked or counts.get("misfit") or counts.get("unverified")
        return {
            "code version": [CODE_VERSION, *(step.code_version for step in STEPS.values())],
            "list": digest_value(sorted(self.wanted)),
            "format": self.output,
            "manifest entry": shard.entry.digest,
            "SPLIT": project.fetch_split().digest(sorted(self._episodes)),
            "TAR_SIZE": int(settings.tar_size),
            "gate": [project.trajectories.identity, settings.max_stride, settings.misfit_share],
            "ALLOW_UNVERIFIED": lets_through("unverified", settings),
            # A later, clean verdict changes nothing.
            "verdict": verdict.receipt.version if verdict.receipt and doubtful else None,
            "misfit found": None if verdict.receipt else verdict.blocked,
        }

    def _reuse(self) -> Filled | None:
        shard, receipt = Shard(self.project, self.shard_id), self._receipt
        if not receipt:
            return None
        inputs, facts = self._inputs(shard), receipt.facts_as(SubsetFacts)
        if inputs["verdict"] != receipt.inputs["verdict"] and self._episodes.isdisjoint(e.uuid for e in shard.scan):
            inputs["verdict"] = receipt.inputs["verdict"]  # It is about other episodes.
        if self.out.why_outdated(receipt, inputs) or any(map(shard.verdict.refusal, facts.clips)):
            return None
        if any(clip.id in facts.clips and clip.contract_problem for episode in shard.scan for clip in episode.clips):
            return None
        if facts.garbled or self.project.trajectories.first_replaced(facts.trajectories):
            return None
        if facts.chunk != self.chunk:
            facts.chunk = self.chunk
            self.out.save_record(self.shard_id, SUBSET, receipt.with_facts(facts))
        return Filled(facts.model_copy(update={"fetched_bytes": 0}), receipt.size, skipped=True)

    def _write(self) -> Filled:
        project, out, shard_id = self.project, self.out, self.shard_id
        with out.staging(shard_id) as staging, out.staging(shard_id, "fetched") as scratch:
            entry = project.manifest.entry(shard_id)
            download = Download(entry, self._episodes, project.pinned_origin, scratch, project.progress(shard_id))
            restored = project.home.receipt(shard_id, RESTORE)
            shard = judge_episodes(project, shard_id, self._episodes, download, self._keeper)
            labels, absent = self._choose(shard)
            source = ClipSource(shard, subsets=[out], download=download)
            (self._stage_flows if self.output == "h5" else self._stage_tars)(source, staging, labels)
            restored_anew = project.home.receipt(shard_id, RESTORE) != restored and not project.settings.restored
            seen = shard.verdict.facts
            facts = SubsetFacts(
                clips=labels,
                missing=absent.listed,
                unlisted=absent.unlisted,
                fetched_bytes=download.fetched_bytes + entry.packed_bytes * restored_anew,
                trajectories=seen.trajectories if seen else {},
                garbled=worth_rechecking(shard),
                chunk=self.chunk,
                revision=shard.revision,
            )
            inputs = self._inputs(shard)
            with replacing_in_subset(self._keeper, out, shard_id, self.listed, inputs, labels):
                receipt = out.publish(shard_id, SUBSET, staging, inputs, facts, owns=subset_globs(shard_id))
        if shard.home.writable:
            prune_retired(shard)
        return Filled(facts, receipt.size)

    def _keep(self, error: str) -> Filled:
        """A failure removes nothing, unless the gate has refused it."""
        shard, receipt = Shard(self.project, self.shard_id), self._receipt
        if any(map(shard.verdict.refusal, clips_in(receipt))):
            withdraw_from_subset(self._keeper, self.out, self.shard_id)
            receipt = None
        earlier = receipt.facts_as(SubsetFacts).clips if receipt and not self.out.why_lost(receipt) else {}
        labels = {clip_id: split for clip_id, split in earlier.items() if self.listed(clip_id)}
        scanned: dict[str, list[str]] = {}
        with suppress(DamagedError, OSError):
            scanned = {episode.uuid: [clip.id for clip in episode.clips] for episode in shard.scan if labels}
        absent = Absences(self.most_missing)
        for name in [name for name in self._names(scanned) if name not in labels] or [self.shard_id]:
            absent.add(name, FAILED, error)
        facts = SubsetFacts(clips=labels, missing=absent.listed, unlisted=absent.unlisted, chunk=self.chunk)
        return Filled(facts, receipt.size if receipt else 0)

    def _names(self, by_episode: Mapping[str, list[str]]) -> list[str]:
        """What is asked for, with each episode as its clips where those are known."""
        return list(dict.fromkeys(name for entry in self.wanted for name in by_episode.get(entry) or [entry]))

    def _choose(self, shard: Shard) -> tuple[dict[str, str], Absences]:
        refusal = shard.verdict.shard_refusal
        clips = judged_clips(shard, self._episodes, self.project.fetch_split()) if shard.verdict.covers_scan else []
        by_id = {row["clip_id"]: row for row in clips}
        names = self._names({uuid: list(ids) for uuid, ids in groupby(by_id, episode_of)})
        judged = {episode.uuid: episode.problem for episode in shard.scan}
        found, absent = set(), Absences(self.most_missing)
        for name in names:
            row = by_id.get(name)
            if refusal and (row or episode_in(name) not in judged):
                absent.add(name, WITHHELD, refusal)
            elif not row:
                problem = judged.get(episode_in(name))
                absent.add(name, _BROKEN if problem else "no such clip", problem)
            elif not row["usable"]:
                absent.add(
                    name, _BROKEN if lets_through(row["verdict"], self.project.settings) else WITHHELD, row["reason"]
                )
            elif row["split"] not in SPLITS:
                absent.add(name, "excluded by the split")
            else:
                found.add(name)
        return {name: row["split"] for name, row in by_id.items() if name in found}, absent

    def _stage_tars(self, source: ClipSource, staging: Staging, labels: dict[str, str]) -> None:
        if labels:
            rank, tar_size = shard_number(self.shard_id), self.project.settings.tar_size
            with TrainingWriter(staging, "", self.shard_id, rank, tar_size) as tars:
                for clip_id, split in labels.items():
                    tars.add(split, clip_id, source.read(clip_id))

    def _stage_flows(self, source: ClipSource, staging: Staging, labels: dict[str, str]) -> None:
        for uuid, group in groupby(labels, episode_of):
            clip_ids = list(group)
            path = source.flows_file(uuid, clip_ids)
            with Episode(path, uuid=uuid) as episode, staging.path(f"{uuid}{FLOWS_SUFFIX}") as target:
                copy_clips(episode, target, set(map(key_of, clip_ids)))
