"""One shard's share of a subset: judged by the gate, taken from the clip source, and published."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from pydantic import Field

from pointworld_assets.clips.folders import SUBSET, Layout, clips_in, keeper_of, subset_globs
from pointworld_assets.clips.places import Download
from pointworld_assets.clips.removal import prune_retired, replacing_in_subset, withdraw_from_subset
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.curation.choice import FAILED, Absences, Missing, choose, spelled_out
from pointworld_assets.curation.description import keep_rows
from pointworld_assets.curation.pricing import price_shard
from pointworld_assets.curation.request import Request
from pointworld_assets.droid.alignment import lets_through
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.flows_writer import copy_clips
from pointworld_assets.droid.ids import episode_in, episode_of, key_of, shard_number
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.trajectories import SeenFile
from pointworld_assets.engine.budget import Budget
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.table_versions import versions_read
from pointworld_assets.steps import STEPS
from pointworld_assets.steps.alignment import worth_rechecking
from pointworld_assets.steps.spot_check import judge_episodes
from pointworld_assets.training.tars import TrainingWriter
from pointworld_assets.workspace.atomic import Meter, Staging
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError, explain
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Inputs, Receipt, Store

CODE_VERSION = 1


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
    passed_over: int = 0
    """How many clips of its episodes do not meet the condition."""
    no_value: dict[str, int] = Field(default_factory=dict)


class Filled(NamedTuple):
    facts: SubsetFacts
    size: int
    skipped: bool = False


@dataclass
class SubsetShard:
    project: Project
    shard_id: str
    wanted: list[str]
    request: Request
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
        } | self._narrowing()

    def _narrowing(self) -> Inputs:
        excluded = sorted(name for name in self.request.excluded if episode_in(name) in self._episodes)
        condition = self.request.condition
        inputs = {
            "excluded": excluded and digest_value(excluded),
            "condition": condition and [condition, versions_read(self.project, condition, with_rows=False)],
        }
        return {name: value for name, value in inputs.items() if value}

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
        keep_rows(self.out, shard, facts.clips, afresh=False)
        return Filled(facts.model_copy(update={"fetched_bytes": 0}), receipt.size, skipped=True)

    def _write(self) -> Filled:
        project, out, shard_id = self.project, self.out, self.shard_id
        with out.staging(shard_id) as staging, out.staging(shard_id, "fetched") as scratch:
            entry = project.manifest.entry(shard_id)
            staging.meter = scratch.meter = self._claim_room()
            download = Download(entry, self._episodes, project.pinned_origin, scratch, project.progress(shard_id))
            restored = project.home.receipt(shard_id, RESTORE)
            shard = judge_episodes(project, shard_id, self._episodes, download, self._keeper)
            source = ClipSource(shard, subsets=[out], download=download)
            labels, absent, passed_over, gaps = choose(shard, self.wanted, self.request, self.most_missing, source)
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
                passed_over=len(passed_over),
                no_value=gaps,
            )
            inputs = self._inputs(shard)
            keep_rows(out, shard, labels, afresh=True)

            def listed(clip_id: str) -> bool:
                return self.request.lists(clip_id) and clip_id not in passed_over

            with replacing_in_subset(self._keeper, out, shard_id, listed, inputs, labels):
                receipt = out.publish(shard_id, SUBSET, staging, inputs, facts, owns=subset_globs(shard_id))
        if shard.home.writable:
            prune_retired(shard)
        return Filled(facts, receipt.size)

    def _claim_room(self) -> Meter:
        """The estimate spares a download that is bound to fail, and the meter holds the budget if it is wrong."""
        budget = Budget(self.project, beside=self.out.root)
        if budget.room is not None:
            price = price_shard(Shard(self.project, self.shard_id), self.wanted, self.request, self.out)
            budget.require(self.shard_id, price.passing_bytes + (0 if self.request.condition else price.keep_bytes))
        return budget.meter(self.shard_id)

    def _keep(self, error: str) -> Filled:
        """A failure removes nothing, unless the gate has refused it."""
        shard, receipt = Shard(self.project, self.shard_id), self._receipt
        if any(map(shard.verdict.refusal, clips_in(receipt))):
            withdraw_from_subset(self._keeper, self.out, self.shard_id)
            receipt = None
        earlier = receipt.facts_as(SubsetFacts).clips if receipt and not self.out.why_lost(receipt) else {}
        labels = {clip_id: split for clip_id, split in earlier.items() if self.request.lists(clip_id)}
        scanned: dict[str, list[str]] = {}
        with suppress(DamagedError, OSError):
            scanned = {episode.uuid: [clip.id for clip in episode.clips] for episode in shard.scan if labels}
        absent = Absences(self.most_missing)
        lacking = [
            name for name in spelled_out(self.wanted, scanned) if name not in labels and not self.request.excludes(name)
        ]
        for name in lacking or [self.shard_id]:
            absent.add(name, FAILED, error)
        facts = SubsetFacts(clips=labels, missing=absent.listed, unlisted=absent.unlisted, chunk=self.chunk)
        return Filled(facts, receipt.size if receipt else 0)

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
