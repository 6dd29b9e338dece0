"""One shard's share of a subset: judged by the gate, taken from the clip source, and published."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from pydantic import Field

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import SUBSET, Layout, clips_in
from pointworld_assets.clips.removal import prune_retired
from pointworld_assets.droid.flows import Episode, copy_clips
from pointworld_assets.droid.gate import OFF_STRIDE
from pointworld_assets.droid.ids import episode_in, episode_of, key_of
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.trajectories import SeenFile
from pointworld_assets.engine.access import folder_rows
from pointworld_assets.engine.action_files import add_shard_actions
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.blame import ShardFailure
from pointworld_assets.fetching.prices import Price, tar_bytes
from pointworld_assets.fetching.route import JudgedShard, Route
from pointworld_assets.outputs.folder import Chunk, OutputFolder
from pointworld_assets.outputs.reader import FolderReader
from pointworld_assets.outputs.replaced import ClipTest
from pointworld_assets.steps import STEPS
from pointworld_assets.steps.alignment import should_refetch_trajectories
from pointworld_assets.steps.measurement import MeasurementStep
from pointworld_assets.subsets.choice import FAILED, WITHHELD, Missing, MissingIds, choose, spelled_out
from pointworld_assets.subsets.condition import Candidates
from pointworld_assets.subsets.quota import CLIPS_PER_EPISODE
from pointworld_assets.subsets.request import Request
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.rows import export_labels
from pointworld_assets.tables.schemas import FOLDER_CLIPS, Row
from pointworld_assets.tables.sql import versions_read
from pointworld_assets.training.index import SPLITS
from pointworld_assets.training.tars import LEAST_TAR_BYTES, stage_tars
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import Meter, Staging, digest_value
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.records import Model

CODE_VERSION = 1


class SubsetFacts(Model):
    clips: dict[str, str]
    """The split of each clip."""
    missing: list[Missing]
    unlisted: dict[str, int] = Field(default_factory=dict)
    fetched_bytes: int = 0
    trajectories: dict[str, SeenFile | None] = Field(default_factory=dict)
    """The recordings that the verdicts rest on."""
    garbled: bool = False
    chunk: tuple[int, int]
    revision: str | None = None
    passed_over: int = 0
    """How many clips of its episodes do not meet the condition."""
    no_value: dict[str, int] = Field(default_factory=dict)
    share_to_pass: float | None = None
    """The MISFIT_SHARE that would lift the shard's block."""
    sql: str | None = None
    """The wording of the request that chose it."""
    over_quota: int = 0
    seconds: float = 0


class ShardPart(NamedTuple):
    facts: SubsetFacts
    size: int
    skipped: bool = False
    failure: ShardFailure | None = None


@dataclass
class SubsetShard:
    route: Route
    shard_id: str
    wanted: list[str]
    request: Request
    output: Layout
    out: OutputFolder
    chunk: Chunk
    most_missing: int

    def __post_init__(self) -> None:
        self.project = self.route.project
        self.episodes = set(map(episode_in, self.wanted))
        self.drawn: list[str] | None = None
        """The clips that the request's limit takes of this shard, once that is settled."""

    def predicted_offer(self) -> dict[str, str] | None:
        """What `offer` will give, if that is known with no download."""
        if not (judged := self.route.predict(self.shard_id, self.episodes)):
            return None
        unmeasured = self.request.condition and self.request.condition.unmeasured(judged)
        return None if unmeasured else self._offer(Candidates(judged, self.episodes, {}))

    def offer(self) -> dict[str, str]:
        """The clips that a limit may take, each with its value in the balanced column. It may take a download."""
        return self._offer(self.candidates())

    def _offer(self, candidates: Candidates) -> dict[str, str]:
        request, matching = self.request, self.request.matching
        if request.condition and request.condition.is_local:
            matching = request.condition.decide([candidates]).matching
        labels = choose(candidates.judged, self.wanted, request, matching).labels
        return {clip_id: request.value_of(clip_id) or (matching or {}).get(clip_id, "") for clip_id in labels}

    def price(self) -> Price:
        if self.finished():
            return Price(self.shard_id, len(self.episodes))
        if not (judged := self.route.predict(self.shard_id, self.episodes)):
            return self._replacing(self.route.price_to_judge(self.shard_id, self.episodes, self._guess_size()))
        condition, matching, source = self.request.condition, self.request.matching, self.route.source(judged.shard)
        unmeasured = condition.unmeasured(judged) if condition else []
        if condition and condition.is_local and not unmeasured:
            matching = condition.decide([Candidates(judged, self.episodes, {})]).matching
        labels = choose(judged, self.wanted, self.request, matching, 0, self.drawn).labels
        to_measure = source.missing(self._to_measure(judged, unmeasured))
        if not to_measure and self._identical_part(judged.shard, labels):
            return self.route.price(judged.shard, self.episodes, downloads=False)
        downloads = bool(to_measure or source.missing(labels, as_flows=self.output == "h5"))
        kept = self.episodes if unmeasured or (condition and matching is None) else set(map(episode_of, labels))
        price = self.route.price(judged.shard, kept, downloads, tar_bytes(judged.shard, labels))
        certain = judged.certain and bool(to_measure or not condition or matching is not None)
        return self._replacing(price._replace(episodes=len(self.episodes), certain=certain))

    def fill(self, price: Price) -> ShardPart:
        least = price.room_bytes - price.keep_bytes if self.request.condition else price.room_bytes
        try:
            with self.route.reserving(self.shard_id, least, price.room_bytes) as meter, self._locked():
                filled = self._reuse() or self._write(meter)
                self.route.release(self.shard_id, but=self._waiting_episodes(filled.facts))
                return filled
        except UsageError:
            raise
        except (PointWorldError, OSError) as error:
            return self.fail(self.route.blame(self.shard_id, error))

    def candidates(self) -> Candidates:
        """Judged, and measured for the condition."""
        judged = self.route.judge(self.shard_id, self.episodes)
        if not self.request.condition:
            return Candidates(judged, self.episodes, {})
        source = self.route.source(judged.shard)
        self.route.supply(
            source, self._to_measure(judged, self.request.condition.unmeasured(judged)), also=self.episodes
        )
        judged = judged._replace(shard=Shard(judged.shard.project, self.shard_id))  # The download may have measured it.
        steps, usable = self.request.condition.unmeasured(judged), judged.usable(self.episodes)
        return Candidates(judged, self.episodes, {s.name: s.measure(judged.shard, source, usable) for s in steps})

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.project.home.lock(self.shard_id), self.out.lock(self.shard_id):
            yield

    @property
    def _receipt(self) -> Receipt | None:
        return self.out.receipt(self.shard_id, SUBSET)

    def _to_measure(self, judged: JudgedShard, steps: list[MeasurementStep]) -> list[str]:
        learned = [step.learned(judged.shard, judged.alignment) for step in steps]
        return [clip_id for clip_id in judged.usable(self.episodes) if any(clip_id not in rows for rows in learned)]

    def _guess_size(self) -> int:
        clips: Counter[str] = Counter()
        for name in self.wanted:
            clips[episode_in(name)] += CLIPS_PER_EPISODE if name in self.episodes else 1
        quota = self.request.quota
        share = sum(min(count, quota.per_episode or CLIPS_PER_EPISODE, CLIPS_PER_EPISODE) for count in clips.values())
        share = min(share, quota.per_shard or share) if self.drawn is None else len(self.drawn)
        entry = self.project.manifest.entry(self.shard_id)
        size = int(entry.bytes_of(1) * entry.tar_growth * share / CLIPS_PER_EPISODE)
        return max(size, LEAST_TAR_BYTES * min(share, len(SPLITS)))

    def _replacing(self, price: Price) -> Price:
        """The part that the folder holds now goes once the new one is written."""
        held = min(price.keep_bytes, self.out.size_of(self.shard_id))
        return price._replace(keep_bytes=price.keep_bytes - held, passing_bytes=price.passing_bytes + held)

    def _waiting_episodes(self, facts: SubsetFacts) -> set[str]:
        """The episodes that another setting would let through. A clip that is off the stride stays withheld."""
        withheld = {item["id"] for item in facts.missing if item["reason"] == WITHHELD}
        if withheld and not (verdict := Shard(self.project, self.shard_id).verdict).refusal():
            withheld -= verdict.off_stride.keys()
        return set(map(episode_in, withheld))

    def _inputs(self, shard: Shard) -> Inputs:
        project, settings, verdict = self.project, self.project.settings, shard.verdict
        counts = verdict.facts.verdicts if verdict.facts else Counter()
        doubtful = verdict.blocked or any(map(counts.get, (*OFF_STRIDE, "unverified")))
        return {
            "code version": [CODE_VERSION, *(step.code_version for step in STEPS.values())],
            "list": digest_value(sorted(self.wanted)),
            "format": self.output,
            "manifest entry": shard.entry.digest,
            "SPLIT": project.fetch_split().digest(sorted(self.episodes)),
            "TAR_SIZE": int(settings.tar_size),
            "gate": [project.trajectories.identity, settings.max_stride, settings.misfit_share],
            "ALLOW_UNVERIFIED": allows_export("unverified", settings),
            # A later, clean verdict changes nothing.
            "verdict": verdict.receipt.version if verdict.receipt and doubtful else None,
            "misfit found": None if verdict.receipt else verdict.blocked,
        } | self._narrowing()

    def _narrowing(self) -> Inputs:
        request, condition = self.request, self.request.condition
        excluded = sorted(name for name in request.excluded if episode_in(name) in self.episodes)
        inputs = {
            "excluded": excluded and digest_value(excluded),
            "quota": digest_value(sorted(self.drawn or ())) if request.quota.limit else request.quota.given,
            "condition": condition
            and [condition.sql, versions_read(self.project.tables, condition.sql, with_rows=False)],
            "clips that meet it": condition
            and not condition.is_local
            and digest_value(sorted(name for name in request.matching or "?" if episode_in(name) in self.episodes)),
        }
        return {name: value for name, value in inputs.items() if value}

    def finished(self) -> Receipt | None:
        """The folder's part, if it is what `_write` would give."""
        shard, receipt = Shard(self.project, self.shard_id), self._receipt
        if not receipt:
            return None
        inputs, facts = self._inputs(shard), receipt.facts_as(SubsetFacts)
        if inputs["verdict"] != receipt.inputs.get("verdict") and self.episodes.isdisjoint(shard.scanned_episodes):
            inputs["verdict"] = receipt.inputs.get("verdict")  # The home has no verdict on these episodes.
        if self.out.why_outdated(receipt, inputs) or shard.verdict.refused(facts.clips):
            return None
        if any(clip.id in facts.clips and clip.contract_problem for clip in shard.scanned_clips.values()):
            return None
        return None if facts.garbled or self.project.trajectories.first_replaced(facts.trajectories) else receipt

    def _identical_part(self, shard: Shard, labels: dict[str, str]) -> Receipt | None:
        """The folder's part, if writing these clips would give the same files."""
        if not (receipt := self._receipt) or receipt.facts["clips"] != labels:
            return None
        inputs = self._inputs(shard)
        shaping = {name: inputs[name] for name in ("code version", "format", "manifest entry", "TAR_SIZE")}
        return None if self.out.why_outdated(receipt, receipt.inputs | shaping) else receipt

    def _reuse(self) -> ShardPart | None:
        if not (receipt := self.finished()):
            return None
        facts = receipt.facts_as(SubsetFacts)
        if (facts.chunk, facts.sql) != (self.chunk, self.request.wording):
            facts.chunk, facts.sql = self.chunk, self.request.wording
            self.out.save_record(self.shard_id, SUBSET, receipt.with_facts(facts))
        shard = Shard(self.project, self.shard_id)
        if not self.out.holds(self._rows_name):
            self._keep_rows(shard, facts.clips)
        return self._completed(shard, facts.model_copy(update={"fetched_bytes": 0, "seconds": 0}), skipped=True)

    def _completed(self, shard: Shard, facts: SubsetFacts, skipped: bool = False) -> ShardPart:
        add_shard_actions(shard, self.out, SUBSET)
        return ShardPart(facts, self.out.size_of(self.shard_id), skipped)

    def rows(self, labels: dict[str, str]) -> list[Row]:
        """For `clips.parquet`. Another chunk may have kept them, from another home."""
        path = self.out.root / self._rows_name
        kept = {row["clip_id"]: row for row in read_rows(path)} if path.exists() else {}
        if kept.keys() >= labels.keys():
            return [kept[clip_id] | {"split": split} for clip_id, split in labels.items()]
        return folder_rows(Shard(self.project, self.shard_id), labels)

    @property
    def _rows_name(self) -> str:
        return f"{self.out.bookkeeping.name}/rows/{self.shard_id}.parquet"

    def _keep_rows(self, shard: Shard, labels: dict[str, str]) -> None:
        self.out.write(self.shard_id, self._rows_name, encode_table(FOLDER_CLIPS, folder_rows(shard, labels)))

    def _write(self, meter: Meter) -> ShardPart:
        out, shard_id, condition, began = self.out, self.shard_id, self.request.condition, time.monotonic()
        matching, gaps = self.request.matching, dict[str, int]()
        if condition and condition.is_local:
            candidates = self.candidates()
            judged, (matching, gaps) = candidates.judged, condition.decide([candidates])
        else:
            judged = self.route.judge(shard_id, self.episodes)
        shard, source = judged.shard, self.route.source(judged.shard)
        choice = choose(judged, self.wanted, self.request, matching, self.most_missing, self.drawn)
        labels, absent, passed_over, over_quota = choice
        if not (same := self._identical_part(shard, labels)):
            self.route.supply(source, labels, as_flows=self.output == "h5")
        facts = SubsetFacts(
            clips=labels,
            missing=absent.listed,
            unlisted=absent.unlisted,
            trajectories=shard.verdict.facts.trajectories if shard.verdict.facts else {},
            garbled=should_refetch_trajectories(shard),
            chunk=self.chunk,
            revision=shard.revision,
            passed_over=len(passed_over),
            over_quota=len(over_quota),
            no_value=gaps,
            share_to_pass=shard.verdict.share_to_pass,
            sql=self.request.wording,
        )
        if same:
            self._keep_rows(shard, labels)
            out.save_record(shard_id, SUBSET, same.with_facts(facts).model_copy(update={"inputs": self._inputs(shard)}))
            return self._completed(shard, facts)
        with out.staging(shard_id, meter=meter) as staging:
            stage_clips(source, staging, shard_id, labels, self.output, self.project.settings.tar_size)
            facts.fetched_bytes, facts.seconds = self.route.fetched.get(shard_id, 0), time.monotonic() - began
            self._keep_rows(shard, labels)
            unwanted = unwanted_clips(self.project, self.request, out, shard_id, passed_over | over_quota)
            out.publish_part(shard_id, staging, self._inputs(shard), facts, unwanted)
        if shard.home.writable:
            prune_retired(shard)
        return self._completed(shard, facts)

    def fail(self, failure: ShardFailure) -> ShardPart:
        """A failure removes nothing, unless the gate has refused it."""
        shard, receipt = Shard(self.project, self.shard_id), self._receipt
        if shard.verdict.refused(clips_in(receipt)):
            self.out.remove_part(self.shard_id)
            receipt = None
        earlier = receipt.facts_as(SubsetFacts).clips if receipt and not self.out.why_lost(receipt) else {}
        labels = {clip_id: split for clip_id, split in earlier.items() if self.request.lists(clip_id)}
        scanned: dict[str, list[str]] = {}
        with suppress(DamagedError, OSError):
            scanned = {episode.uuid: [clip.id for clip in episode.clips] for episode in shard.scan if labels}
        absent = MissingIds(self.most_missing)
        lacking = [
            name for name in spelled_out(self.wanted, scanned) if name not in labels and not self.request.excludes(name)
        ]
        for name in lacking or [self.shard_id]:
            absent.add(name, FAILED, failure.message)
        facts = SubsetFacts(clips=labels, missing=absent.listed, unlisted=absent.unlisted, chunk=self.chunk)
        return ShardPart(facts, receipt.size if receipt else 0, failure=failure)


def stage_clips(
    source: ClipSource | FolderReader,
    staging: Staging,
    shard_id: str,
    labels: dict[str, str],
    layout: Layout,
    tar_size: int,
) -> None:
    if layout == "h5":
        for uuid, group in groupby(labels, episode_of):
            path = source.flows_file(clip_ids := list(group))
            with Episode(path, uuid=uuid) as episode, staging.path(f"{uuid}{FLOWS_SUFFIX}") as target:
                copy_clips(episode, target, set(map(key_of, clip_ids)))
    elif labels:
        stage_tars(staging, shard_id, labels, source.read, tar_size)


def unwanted_clips(
    project: Project, request: Request, out: OutputFolder, shard_id: str, passed_over: Collection[str] = ()
) -> ClipTest:
    """Which of the clips that a folder holds of a shard the request has dropped. Only those may be deleted.

    The same conditions may choose other clips after a verdict, a setting or a table has changed. That is no request.
    """
    receipt, tried = out.receipt(shard_id, SUBSET), set[str]()
    if not receipt or receipt.facts_as(SubsetFacts).sql in (None, request.wording):
        passed_over = ()
    elif shard_id in project.manifest.entries:
        shard = Shard(project, shard_id)
        if "find" in request.chosen_by:
            tried = {clip_id for clip_id in clips_in(receipt) if episode_of(clip_id) in shard.entry.episodes}
        elif shard.has_table("clips"):
            tried = set(export_labels(shard.table("clips")))

    def is_unwanted(clip_id: str) -> bool:
        is_decided = "list" in request.chosen_by or clip_id in tried or request.excludes(clip_id)
        return clip_id in passed_over or (is_decided and not request.lists(clip_id))

    return is_unwanted
