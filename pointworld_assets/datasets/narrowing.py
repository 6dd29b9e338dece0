"""`subset --from FOLDER`: its rows come from another folder. It needs no home, and downloads no shard."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pointworld_assets.clips.clip_source import Copies
from pointworld_assets.clips.folder import SUBSET
from pointworld_assets.clips.places import Digests
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.choice import MOST_LISTED_MISSING, NO_SUCH_CLIP, UNKNOWN, WITHHELD, MissingIds, sift
from pointworld_assets.datasets.description import Description, Report
from pointworld_assets.datasets.destination import Destination, real_address
from pointworld_assets.datasets.holdouts import Splits, parse_holdout
from pointworld_assets.datasets.matching import search, with_lists_read
from pointworld_assets.datasets.quota import ANY_VALUE, Draw, Offer, as_value
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.datasets.recipe import Recipe, SplitListing
from pointworld_assets.datasets.report import build_report, commonest_instructions, describe_balance, describe_subset
from pointworld_assets.datasets.versions import Versions, refuse_outdated
from pointworld_assets.datasets.writer import Actions, Part, Writer
from pointworld_assets.droid.ids import clip_order, episode_in, episode_of
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit
from pointworld_assets.tables.sql import count_gaps
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Inputs

_NO_SHARD = "shard-000000"
"""For clips that a mixture drew from other tars, with no home to tell their shard."""


class FolderSubset(Writer):
    """If there is a home, its gate is asked too, and a condition sees its tables."""

    kind = SUBSET
    command_name = "subset"

    def __init__(self, project: Project, source: FolderReader, stated: Recipe) -> None:
        if stated.format == "h5" and not source.as_flows:
            raise UsageError(f"{source.address} holds tars, from which no flows files can be made. Leave out --format.")
        super().__init__(project, stated.format)
        self.tar_size = int(stated.tar_size or self.tar_size)
        replay = stated.replay
        recipe, notes = with_lists_read(replay or stated)
        recipe = recipe.with_settings({**source.provenance.settings, "tar_size": self.tar_size})
        source.join_home(project, recipe.sql)
        versions, among = Versions(project), set(project.shards_of(source.rows)) - recipe.excluded_shards
        refuse_outdated(versions.why_outdated(recipe.sql, among=among))
        self.reading = versions.read(stated.sql, among)
        self.reading.folders = versions.of_folders([real_address(source.place)])
        self.is_replay = bool(replay)
        self._rows = _relabelled(project, source, recipe)
        source.replace_rows(row for rows in self._rows.values() for row in rows)
        self._source = source
        self.request = request = search(source, recipe.model_copy(update={"source": source.address}), notes)
        if replay:
            request.replays(stated)
        if not request.entries:
            raise PointWorldError(request.why_empty)
        self._unknown = MissingIds(MOST_LISTED_MISSING)
        held = {*source.rows, *map(episode_of, source.rows)}
        for entry in (entry for entry in request.entries if entry not in held):
            reason = NO_SUCH_CLIP if episode_in(entry) in held else UNKNOWN
            self._unknown.add(entry, reason, f"{source.address} does not hold it")
        self._parts = self._choose(None if recipe.searches_catalog else recipe.where_sql)

    def part_names(self) -> list[str]:
        return list(self._parts)

    def expect(self, name: str) -> Part:
        return self._parts[name]

    def recipe_file(self, report: Report | None, rows: list[Row]) -> bytes:
        return self.request.recipe_file(report, rows)

    def identity(self) -> object:
        return [self.inputs(part) for part in self._parts.values()]

    def prepare(self, place: Destination | None) -> None:
        if place and real_address(place) == real_address(self._source.place):
            raise UsageError(f"--out is the folder that --from reads. Write to another place than {place}.")

    def copies(self, shard_id: str, digests: Digests) -> Copies:
        return Copies(digests, self._source.places(digests))

    def inputs(self, part: Part) -> Inputs:
        """By the bytes that are copied. The table has the digests from before a mixture changed any fields."""
        rows = [row | {"clip_digest": self._source.held_digest(row["clip_id"])} for row in part.rows]
        return super().inputs(Part(part.name, rows))

    def instructions(self) -> Mapping[str, list[str]]:
        return self._source.instructions

    def actions(self, part: Part) -> Actions:
        actions = {row["clip_id"]: self._source.actions(row["clip_id"]).with_columns(row) for row in part.rows}
        return actions, actions.__getitem__

    def plan(self, place: Destination | None) -> Plan:
        plan = super().plan(place)
        plan.notes[:0] = self.request.notes
        plan.matches = commonest_instructions(self.request, self._source.instructions)
        return plan

    def describe(self, pending: list[str]) -> Description:
        source = self._source
        if failure := next((outcome.failure for outcome in self.outcomes.values() if outcome.failure), None):
            raise PointWorldError(failure.message)
        stated = {"revision": source.provenance.revision, "output": self.layout, "tables": {}}
        report = build_report(self.request, self.outcomes, self._unknown, whole=True, **stated)
        provenance = source.provenance
        if self.request.stated.test:
            provenance = provenance._replace(settings={k: v for k, v in provenance.settings.items() if k != "split"})
        return describe_subset(self.request, report, provenance, source.licences())

    def _choose(self, where: str | None) -> dict[str, Part]:
        request, source, column = self.request, self._source, self.request.quota.balance
        found = clips_where(source, where or "true", "clip_id", column or "lab")
        matching = {clip_id: as_value(value) if column else ANY_VALUE for clip_id, value in found}
        request.gaps |= count_gaps(source, where or "")
        kept = (one for one, row in source.rows.items() if row["shard_id"] not in request.excluded_shards)
        listed = _by_shard(source, sorted(filter(request.lists, kept), key=clip_order))
        sifted, refusals = {}, {}
        for shard_id, clip_ids in sorted(listed.items()):
            refusals[shard_id] = self._refusals_of(shard_id, [one for one in clip_ids if one in matching])
            passing = [one for one in clip_ids if one not in refusals[shard_id]]
            labels = {row["clip_id"]: row["split"] for row in self._rows[shard_id]}
            sifted[shard_id] = sift(passing, labels, request, matching)
        offers = {one: Offer.of(request.quota, clips.offered, 1) for one, clips in sifted.items() if clips.offered}
        draw = Draw(request.quota, offers, _by_shard(source, request.earlier))
        for shard_id in draw.shards_to_open():
            draw.open(shard_id, sifted[shard_id].offered)
        request.notes += describe_balance(column, draw.counts) if column else []
        parts = {}
        for shard_id, clips in sifted.items():
            chosen = sorted(draw.chosen.get(shard_id, ()), key=clip_order)
            missing = [{"id": one, "reason": WITHHELD, "detail": why} for one, why in refusals[shard_id].items()]
            rows = [source.row_with_size(clip_id) | {"shard_id": shard_id} for clip_id in chosen]
            parts[shard_id] = Part(shard_id, rows, clips.account(chosen, missing=missing).stored())
        return parts

    def _refusals_of(self, shard_id: str, clip_ids: list[str]) -> dict[str, str]:
        """By this home's gate, or by one that has marked the folder."""
        verdict, refusals = self.verdict(shard_id), {}
        for clip_id in clip_ids:
            if verdict and (refusal := verdict.refusal_of_copy(clip_id, self._source.digest_of(clip_id))):
                refusals[clip_id] = refusal
            elif clip_id in self._source.marked:
                refusals[clip_id] = "the gate has refused it since its folder was written"
        return refusals


def _by_shard(source: FolderReader, clip_ids: Iterable[str]) -> dict[str, list[str]]:
    """Those that the folder holds."""
    by_shard = defaultdict(list)
    for clip_id in filter(source.rows.__contains__, clip_ids):
        by_shard[source.rows[clip_id]["shard_id"] or _NO_SHARD].append(clip_id)
    return by_shard


def _relabelled(project: Project, source: FolderReader, recipe: Recipe) -> dict[str, list[Row]]:
    """By shard, the folder's rows in the recipe's splits. For new splits, the home adds their episodes' other clips."""
    split = recipe.split.as_split() if isinstance(recipe.split, SplitListing) else None
    test, val = (parse_holdout(name, getattr(recipe, name), source, project.home) for name in ("test", "val"))
    by_shard = {}
    for shard_id, clip_ids in _by_shard(source, source.rows).items():
        rows = _scanned_rows(project, shard_id, clip_ids) if test or val else {}
        for clip_id in clip_ids:
            # A folder of an earlier release lacks some columns that the scan has.
            rows[clip_id] = rows.get(clip_id, {}) | source.rows[clip_id]
            rows[clip_id] |= {"split": split.label(clip_id)} if split else {}
        by_shard[shard_id] = list(rows.values())
    return Splits(source, test, val).relabelled(by_shard)


def _scanned_rows(project: Project, shard_id: str, clip_ids: list[str]) -> dict[str, Row]:
    """Of all the clips of their episodes, as train clips. Empty if the home has not judged the shard."""
    if shard_id not in project.entries or not (shard := Shard(project, shard_id)).verdict.has_rows:
        return {}
    rows = clip_rows(shard, set(map(episode_of, clip_ids)), shard.table(GATE), EpisodeSplit(0))
    return {row["clip_id"]: row for row in rows}
