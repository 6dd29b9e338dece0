"""A subset of the home's release: its rows come from a recipe, shard by shard, behind the gate."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from pointworld_assets.clips.folder import SUBSET
from pointworld_assets.clips.stored import EXPORT, StoredShard, labelled_tar_bytes
from pointworld_assets.datasets.choice import (
    FAILED,
    MOST_LISTED_MISSING,
    UNKNOWN,
    WITHHELD,
    Account,
    MissingIds,
    choose,
    foresee,
    spelled_out,
)
from pointworld_assets.datasets.chunks import ALL_CHUNKS, Chunk
from pointworld_assets.datasets.condition import Matches
from pointworld_assets.datasets.crew import Shards
from pointworld_assets.datasets.description import Description, Provenance, Report
from pointworld_assets.datasets.destination import Destination, peek_at_folder
from pointworld_assets.datasets.forecast import Known
from pointworld_assets.datasets.limit import Limit
from pointworld_assets.datasets.matching import make_request
from pointworld_assets.datasets.quota import CLIPS_PER_EPISODE, Offered
from pointworld_assets.datasets.recipe import Recipe, SplitListing
from pointworld_assets.datasets.report import (
    build_report,
    commonest_instructions,
    describe_subset,
)
from pointworld_assets.datasets.rules import ShardClips
from pointworld_assets.datasets.writer import Outcome, Part, Writer
from pointworld_assets.droid.ids import episode_in, parse_id
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.manifest import CONFIDENCE, PASSED_OVER
from pointworld_assets.engine.access import folder_rows
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.blame import ShardFailure
from pointworld_assets.fetching.prices import Plan, Price, price_confidence
from pointworld_assets.fetching.queue import ShardQueue
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.steps.confidence import NOT_THE_PAPERS_SPLIT, restore_confidence
from pointworld_assets.steps.release import package_parts
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import PAPER_TEST_CLIPS
from pointworld_assets.tables.sql import describe_gaps, versions_read
from pointworld_assets.training.index import TRAINER_SPLITS
from pointworld_assets.training.tars import LEAST_TAR_BYTES
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.files import digest_value

_USABLE = {"usable": True, "reason": None}
"""The recipe may allow clips that the home does not."""
_CATALOG_FIRST = "Catalog the shards first, with `run --find ... --keep tables`."
_ALL_WAIT = "The condition compares clips, so all candidates wait on disk until the last is judged."


class Subset(Writer):
    kind = SUBSET
    command_name = "subset"

    def __init__(self, project: Project, recipe: Recipe, chunk: Chunk = ALL_CHUNKS, workers: int = 1) -> None:
        request, self._rules = make_request(project, recipe)
        super().__init__(self._rules.project, recipe.format, chunk, workers)
        self.reading = request.reading
        self.is_replay = request.is_replay
        self.request = request
        self._home_project = project
        self._confidence = recipe.confidence
        self._unknown = MissingIds(MOST_LISTED_MISSING)
        self._wanted: dict[str, list[str]] = defaultdict(list)
        """The request's entries by shard, also in the shards that it excludes."""
        for entry in request.entries:
            parsed = parse_id(entry)
            if parsed and (shard_id := project.shard_ids.get(parsed.episode)):
                self._wanted[shard_id].append(entry)
            else:
                self._unknown.add(entry, UNKNOWN, None if parsed else "it is not a clip id or episode uuid")
        self._wanted = dict(sorted(self._wanted.items()))
        self._drawn: dict[str, list[str]] | None = None
        """With a limit: the clips that it takes of each shard that it has opened."""
        self._limit: Limit | None = None
        self._compared: Matches | None = None
        """With a condition that compares clips: what it gave, once that is decided."""

    def part_names(self) -> list[str]:
        names = self._wanted if self._drawn is None else self._drawn.keys() | self.outcomes.keys()
        return sorted(name for name in names if name not in self.request.excluded_shards)

    def own_parts(self) -> list[str]:
        """Leaving a shard out moves no other to another chunk."""
        left_out, entries = self.request.excluded_shards & self._wanted.keys(), self.project.manifest.entries
        share = self.chunk.shards({one: entries[one].packed_bytes for one in (*self.part_names(), *left_out)})
        return [shard_id for shard_id in share if shard_id not in left_out]

    def recipe_file(self, report: Report | None, rows: list[Row]) -> bytes:
        return self.request.recipe_file(report, rows)

    def identity(self) -> object:
        request, recipe = self.request, self.request.recipe
        excluded = sorted(request.excluded | request.excluded_shards)
        splits = [self._rules.split.digest(sorted(set(map(episode_in, request.entries)))), recipe.allow_overlap]
        return digest_value(
            [sorted(request.entries), recipe.sql, request.quota.given, excluded, splits, recipe.stated_settings]
        )

    def prepare(self, place: Destination | None) -> None:
        project, request = self.project, self.request
        project.trajectories.validate()
        project.fetch_split()
        if not request.entries:  # That is taken for a mistake, unless the folder holds refused clips to retire.
            with peek_at_folder(project, place, SUBSET) as out:
                if not out.refused_clips():
                    raise PointWorldError(request.why_empty)
        request.notes += project.fetch_instructions()
        if self._confidence:
            package_parts(project, project.release.facts.files, CONFIDENCE)  # An absence is told early.
            request.notes += [] if self._rules.test_split.is_paper else [NOT_THE_PAPERS_SPLIT]

    # One shard's rows

    def expect(self, name: str) -> Part | Price:
        judged, uuids = self.route.predict(name), self._episodes(name)
        if not judged:
            return self._trusted(name) or self.route.price_to_judge(name, uuids, self._guess_size(name))
        if self._is_decidable(judged):
            return self._part(judged)
        labels = choose(self._clips(judged), self._wanted[name], self.request, None).labels
        size = labelled_tar_bytes(judged.shard, labels)
        must_measure = self._downloads_to_measure(judged)
        may_lack = bool(self.copies(name, judged.shard.digests).missing(labels, self.layout == "h5"))
        price = self.route.price(judged.shard, uuids, must_measure or may_lack, size)
        return price._replace(certain=judged.certain and must_measure)

    def choose(self, name: str) -> Part:
        trusted = None if self.route.predict(name) else self._trusted(name)
        return trusted or self._part(self._judge(name))

    def least_to_keep(self, planned: Price | None) -> int | None:
        """The condition may keep none of what was counted."""
        return 0 if self.request.condition and planned and not (planned.certain and not planned.fetch_bytes) else None

    def outcome_of_failure(self, name: str, failure: ShardFailure) -> Outcome:
        """What the folder holds of the shard still counts, as far as it is asked for."""
        facts, receipt, request = self.out.facts(name), self.out.part(name), self.request
        is_there = receipt and not self.out.why_lost(receipt)
        labels = {one: split for one, split in facts.clips.items() if is_there and request.lists(one)}
        scanned: dict[str, list[str]] = {}
        with suppress(DamagedError, OSError):
            scanned = {e.uuid: [clip.id for clip in e.clips] for e in Shard(self.project, name).scan if labels}
        lacking = [one for one in spelled_out(self._wanted[name], scanned) if one not in labels]
        absent = MissingIds(self._most_missing(name))
        for entry in [one for one in lacking if not request.excludes(one)] or [name]:
            absent.add(entry, FAILED, failure.message)
        account = Account(missing=absent.listed, unlisted=absent.unlisted)
        facts = facts.model_copy(update={"clips": labels, "about": account.stored()})
        return Outcome(facts, self.out.size_of(name), failure=failure)

    def _part(self, judged: JudgedShard, drawn: Collection[str] | None = None) -> Part:
        shard, wanted = judged.shard, self._wanted[judged.shard.id]
        clips, matches = self._matches(judged)
        judged = clips.judged
        if drawn is None and self._drawn is not None:
            drawn = self._drawn[shard.id]
        choice = choose(clips, wanted, self.request, matches and matches.values, self._most_missing(shard.id), drawn)
        account = choice.sifted.account(
            choice.labels,
            missing=choice.absent.listed,
            unlisted=choice.absent.unlisted,
            no_value=matches.gaps if matches and not self._compared else {},
            revision=shard.revision,
            share_to_pass=shard.verdict.share_to_pass,
            recipe=self._recipe(shard.id),
        )
        # A clip that is off the stride stays withheld under any setting, unless its whole shard is.
        withheld = {item["id"] for item in account.missing if item["reason"] == WITHHELD}
        waiting = self._episodes(shard.id) if judged.refusal else withheld - shard.verdict.off_stride.keys()
        rows = [row | _USABLE for row in folder_rows(shard, choice.labels, judged.alignment)]
        return Part(shard.id, rows, account.stored(), judged.certain, waiting)

    def _judge(self, shard_id: str) -> JudgedShard:
        labeller = partial(foresee, self._rules, self.request, shard_id) if self.layout == "wds" else None
        return self.route.judge(shard_id, self._episodes(shard_id), self._measurements, labeller)

    def _clips(self, judged: JudgedShard) -> ShardClips:
        condition = self.request.condition
        return self._rules.clips(condition.on_tables(judged) if condition else judged, self._episodes(judged.shard.id))

    def _matches(self, judged: JudgedShard) -> tuple[ShardClips, Matches | None]:
        clips, condition = self._clips(judged), self.request.condition
        return clips, (self._compared or condition.decide([clips])) if condition else None

    def _is_decidable(self, judged: JudgedShard) -> bool:
        """Whether all that the condition reads is at hand."""
        return self._is_measured(judged) and not self._must_compare

    def _is_measured(self, judged: JudgedShard) -> bool:
        shard = judged.shard
        return bool(judged.refusal) or shard.held_by_gate or not any(map(shard.why_outdated, self._measurements))

    def _downloads_to_measure(self, judged: JudgedShard) -> bool:
        return any(self.project.steps[one].needs_download(judged.shard) for one in self._measurements)

    def _trusted(self, shard_id: str) -> Part | None:
        """The folder's finished part, if the same recipe chose it and the home cannot choose again."""
        facts, verdict = self.out.facts(shard_id), Shard(self.project, shard_id).verdict
        recipe = Account(**facts.about).recipe
        if not recipe or recipe != self._recipe(shard_id) or verdict.refused(facts.digests):
            return None
        size = self.out.size_of(shard_id) // max(len(facts.clips), 1)
        part = Part(shard_id, [row | {"size": size} for row in self.out.rows(shard_id)], facts.about)
        # Another TAR_SIZE only moves its clips to other tars.
        receipt = self.out.part(shard_id)
        inputs = self.inputs(part) | {"TAR_SIZE": receipt and receipt.inputs.get("TAR_SIZE")}
        return part if self.out.is_current(shard_id, inputs) else None

    def _recipe(self, shard_id: str) -> dict[str, Any] | None:
        """None where other shards have a say in this one's clips."""
        project, settings, request, uuids = self.project, self._rules.settings, self.request, self._episodes(shard_id)
        condition, excluded = request.condition, sorted(one for one in request.excluded if episode_in(one) in uuids)
        if request.quota.limit or (condition and not condition.is_local):
            return None
        narrowing = {
            "excluded": excluded and digest_value(excluded),
            "quota": request.quota.given,
            "condition": condition and [condition.sql, versions_read(project.tables, condition.sql, with_rows=False)],
            "held out": self._held_out_by,
            "leaves out overlap": self._leaves_out_overlap(shard_id),
        }
        return {
            "list": digest_value(sorted(self._wanted[shard_id])),
            "manifest entry": project.manifest.entry(shard_id).digest,
            "SPLIT": self._rules.split.digest(sorted(uuids)),
            "gate": [project.trajectories.identity, settings.max_stride, settings.misfit_share],
            "ALLOW_UNVERIFIED": allows_export("unverified", settings),
            **{name: value for name, value in narrowing.items() if value},
        }

    @cached_property
    def _held_out_by(self) -> list[object]:
        test, val = self.request.recipe.test, self.request.recipe.val
        return [test, val, versions_read(self.project.tables, f"{test}\n{val}", with_rows=False)] if test or val else []

    def _leaves_out_overlap(self, shard_id: str) -> bool:
        """False if the shard gives the same clips as it would with `--allow-overlap`."""
        recipe, split, wanted = self.request.recipe, self._rules.split, self._wanted[shard_id]
        splits_episodes = self._held_out_by or split.has_val or split.test_clip_count(sorted(self._episodes(shard_id)))
        is_asked_for = recipe.allow_overlap or (recipe.listed and all(one != episode_in(one) for one in wanted))
        return bool(splits_episodes and not is_asked_for)

    @property
    def _is_paper_split(self) -> bool:
        stated = self.request.stated
        if not self.request.is_replay:
            return self._rules.test_split.is_paper
        spec = stated.test or stated.split
        return spec.as_split().is_paper if isinstance(spec, SplitListing) else spec == "paper"

    def _guess_size(self, shard_id: str) -> int:
        """An episode that was never scanned is taken to have the usual number of clips."""
        clips, quota, entry = Counter[str](), self.request.quota, self.project.manifest.entry(shard_id)
        for name in self._wanted[shard_id]:
            clips[episode_in(name)] += CLIPS_PER_EPISODE if name == episode_in(name) else 1
        share = sum(min(count, quota.per_episode or CLIPS_PER_EPISODE, CLIPS_PER_EPISODE) for count in clips.values())
        share = min(share, quota.per_shard or share)
        if self._drawn and shard_id in self._drawn:
            share = len(self._drawn[shard_id])
        size = int(entry.bytes_of(1) * entry.tar_growth * share / CLIPS_PER_EPISODE)
        return max(size, LEAST_TAR_BYTES * min(share, len(TRAINER_SPLITS)))

    def _episodes(self, shard_id: str) -> set[str]:
        return set(map(episode_in, self._wanted[shard_id]))

    def _most_missing(self, shard_id: str) -> int:
        room = MOST_LISTED_MISSING - len(self._unknown.listed)
        return max(1, room * len(self._wanted[shard_id]) // len(self.request.entries))

    @property
    def _measurements(self) -> list[str]:
        return self.request.condition.measurements if self.request.condition else []

    @property
    def _must_compare(self) -> bool:
        return bool(self.request.condition and not self.request.condition.is_local and not self._compared)

    # All shards

    def make_plan(self) -> Plan:
        request, plan = self.request, self.new_plan()
        if self._must_compare and not self._compare():
            plan.notes.append(_ALL_WAIT)
            plan.at_once, plan.uploads = len(self._wanted), True
        guessed: list[str] = []
        if request.quota.limit and not self._must_compare:
            self._limit = self._new_limit()
            self._drawn, guessed = self._limit.rehearse()
        if guessed and self.chunk.of > 1:
            raise UsageError(f"A limit is shared by all chunks, so one cannot draw it alone. {_CATALOG_FIRST}")
        self.add_to_plan(plan, self.own_parts())
        if guessed and self._limit:
            self._limit.count_what_waits(plan)
            plan.prices = [price._replace(certain=False) for price in plan.prices]
            names = self._wanted.keys() - request.excluded_shards
            plan.worst_case = [one for one in names if not os.path.exists(self.project.home.receipt_path(one, EXPORT))]
        if request.condition and plan.downloads and not request.quota.limit:
            plan.notes.append("Episodes that are not judged yet are counted whole, so the condition may keep less.")
        if self._confidence:
            plan.prices.append(price_confidence(self.project, self.out))
        return plan

    def plan(self, place: Destination | None) -> Plan:
        plan, request = super().plan(place), self.request
        plan.matches = commonest_instructions(request, self.project.tables.instructions)
        unknown = [f"{len(self._unknown)} ids are not in the release."] if len(self._unknown) else []
        plan.notes = [*request.notes, *unknown, *plan.notes, *describe_gaps(request.gaps)]
        return plan

    def fill_all(self, plan: Plan) -> None:
        project, request, downloads = self.project, self.request, plan.downloads
        compares = request.condition and not request.condition.is_local
        if compares:
            self._judge_all_candidates(plan)
        if request.quota.limit:
            limit = self._limit if self._limit and not compares else self._new_limit()
            limit.draw(plan)
            self._drawn = limit.chosen
        if compares or request.quota.limit:
            plan = self.add_to_plan(self.new_plan(), [name for name in self.own_parts() if name not in self.outcomes])
        super().fill_all(plan)
        if downloads and project.home.writable:
            roll_up(self._home_project.renewed())
        if self._confidence:
            restore_confidence(project, self.out)

    def describe(self, pending: list[str]) -> Description:
        project, request, outcomes = self.project, self.request, self.outcomes
        whole = not pending and not any(outcome.failure for outcome in outcomes.values())
        # One chunk reports the unknown ids, so that reports add up.
        is_partial = self.chunk.number and (pending or len(outcomes) == len(self.own_parts()))
        stated = {"revision": project.release.revision, "tables": versions_read(project.tables, request.recipe.sql)}
        unknown = MissingIds(0) if is_partial else self._unknown
        report = build_report(request, outcomes, unknown, whole, output=self.layout, **stated)
        if self._is_paper_split:
            share = f"{report['test_clips']:,} of the paper's {PAPER_TEST_CLIPS:,} test clips"
            is_short = report["test_clips"] < PAPER_TEST_CLIPS
            report["notes"].append(
                f"It holds {share}" + (", so a score on it is not the paper's." if is_short else ".")
            )
        restored = filter(None, (StoredShard(project.home, project.manifest.entry(one)).restored for one in outcomes))
        if count := sum(len(facts.passed_over) for facts in restored):
            report["notes"].append(f"{count} {PASSED_OVER}.")
        if pending:
            report["notes"].append(
                f"The subset is whole once the other chunks have written their {len(pending)} shards."
            )
        revisions = (shard["revision"] or project.release.revision for shard in report["shards"])
        provenance = Provenance.of(project, revisions)._replace(settings=self._rules.shaping)
        return describe_subset(request, report, provenance, project.licences())

    # A condition that compares clips

    def _compare(self) -> bool:
        """Try it, if every candidate's shard is judged and measured."""
        condition, candidates, own = self.request.condition, [], set(self.own_parts())
        assert condition
        for shard_id in self.part_names():
            if (judged := self.route.predict(shard_id)) and self._is_measured(judged):
                candidates.append(self._clips(judged))
            elif shard_id not in own:
                raise UsageError(f"The condition compares clips, so a chunk cannot decide it alone. {_CATALOG_FIRST}")
        if len(candidates) < len(self.part_names()):
            return False
        self._compared = condition.decide(candidates)
        self.request.gaps = self._compared.gaps
        return True

    def _judge_all_candidates(self, plan: Plan) -> None:
        if self._must_compare and plan.shortfalls:
            raise PointWorldError(f"{plan.shortfalls[0]} {_ALL_WAIT} {_CATALOG_FIRST}")
        self._drawn = None

        def judge(shard_id: str) -> tuple[int | None, ShardFailure | None]:
            try:
                self._open(shard_id)
            except (PointWorldError, OSError) as error:
                return None, self.route.blame(shard_id, error)
            return self.route.fetched.get(shard_id), None

        queue, failures = ShardQueue(self.project, self.own_parts(), plan.downloads), {}
        for shard_id, (fetched, failure) in self.in_workers(queue, plan, judge):
            if fetched is not None:  # It may have been another process.
                self.route.fetched[shard_id] = fetched
            if failure:
                queue.stop(f"{shard_id} failed: {failure.message}")
                failures[shard_id] = failure
        if failures or queue.held_back or not self._compare():
            cause = queue.cause or "The condition could not be decided."
            raise ShardsFailedError(
                f"{cause} What was fetched waits in retired/, and is not downloaded again.",
                (shard_id for shard_id, failure in failures.items() if failure.is_own),
            )

    def _open(self, shard_id: str) -> JudgedShard:
        with self.route.admitting(shard_id, self._price_to_open(shard_id), least=0):
            return self._judge(shard_id)

    def _price_to_open(self, shard_id: str) -> list[Price]:
        """Of judging and measuring a shard, with a guess at what it then gives."""
        judged, uuids = self.route.predict(shard_id), self._episodes(shard_id)
        if not judged:
            return [self.route.price_to_judge(shard_id, uuids, self._guess_size(shard_id))]
        return [self.route.price(judged.shard, uuids, self._downloads_to_measure(judged))]

    # A limit

    def _new_limit(self) -> Limit:
        shards = Shards(self._look_up, lambda name: self._offer(self._open(name)), self._part_with, self._write_with)
        return Limit(self, self.request, self._wanted, self._rules.test_split, shards)

    def _look_up(self, shard_id: str) -> Known | None:
        judged = self.route.predict(shard_id)
        return Known(self._offer(judged), judged.certain) if judged and self._is_measured(judged) else None

    def _part_with(self, shard_id: str, drawn: Collection[str]) -> Part:
        return self._part(self._judge(shard_id), drawn)

    def _write_with(self, shard_id: str, drawn: Collection[str]) -> Outcome:
        """A worker's own draw has not come to the shard."""
        self._drawn = (self._drawn or {}) | {shard_id: list(drawn)}
        return self.fill(shard_id)

    def _offer(self, judged: JudgedShard) -> Offered:
        clips, matches = self._matches(judged)
        choice = choose(clips, self._wanted[judged.shard.id], self.request, matches and matches.values)
        return choice.sifted.offered
