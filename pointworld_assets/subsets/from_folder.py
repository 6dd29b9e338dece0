"""`subset --from FOLDER`: a subset of a folder that we wrote. It needs no home, and downloads no shard."""

from collections import defaultdict
from functools import cache

from pointworld_assets.clips.known_folders import SUBSET, Layout
from pointworld_assets.droid.ids import clip_order, episode_in, episode_of
from pointworld_assets.engine.action_files import write_action_files
from pointworld_assets.engine.budget import Budget
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.outputs import Destination, output_folder
from pointworld_assets.outputs.description import Report
from pointworld_assets.outputs.folder import ALL_CHUNKS, OutputFolder
from pointworld_assets.outputs.reader import FolderReader
from pointworld_assets.subsets.choice import WITHHELD, MissingIds
from pointworld_assets.subsets.part import ShardPart, SubsetFacts, stage_clips
from pointworld_assets.subsets.quota import Draw, Offer, as_value
from pointworld_assets.subsets.report import build_report, commonest_instructions, describe_balance, describe_subset
from pointworld_assets.subsets.request import Arguments, search
from pointworld_assets.subsets.subset_writer import MOST_LISTED_MISSING
from pointworld_assets.tables.sql import clips_where
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value

_NO_SHARD = "shard-000000"
"""For clips that a mixture drew from other tars, with no home to tell their shard."""


class FolderSubset:
    """If there is a home, its gate is asked too."""

    def __init__(self, project: Project, source: FolderReader, arguments: Arguments, layout: Layout) -> None:
        if layout == "h5" and not source.as_flows:
            raise UsageError(f"{source.address} holds tars, from which no flows files can be made. Leave out --format.")
        self._project, self._source, self._layout = project, source, layout
        self._request = request = search(source, arguments)
        request.chosen_by["from"] = source.address
        if not request.entries:
            raise PointWorldError(request.why_empty.replace("in the catalog", f"in {source.address}"))
        self._unknown = MissingIds(MOST_LISTED_MISSING)
        held = {*source.rows, *map(episode_of, source.rows)}
        for entry in (entry for entry in request.entries if entry not in held):
            reason = "no such clip" if episode_in(entry) in held else "unknown episode"
            self._unknown.add(entry, reason, f"{source.address} does not hold it")
        self._parts = self._choose(arguments)

    def plan(self, place: Destination | None) -> Plan:
        size, count = self._source.size, max(len(self._source.rows), 1)
        prices = [
            Price(shard_id, len(set(map(episode_of, facts.clips))), 0, size * len(facts.clips) // count)
            for shard_id, facts in self._parts.items()
            if facts.clips
        ]
        matches = commonest_instructions(self._request, self._source.instructions)
        output = output_folder(self._project.home, place, SUBSET).root if place else None
        return Plan(self._project, "subset", prices, output, notes=self._request.notes, matches=matches)

    def write(self, place: Destination) -> Report:
        request, source, out = self._request, self._source, output_folder(self._project.home, place, SUBSET)
        if out.address == source.address:
            raise UsageError(f"--out is the folder that --from reads. Write to another place than {place}.")
        out.claim(request.command(self._layout, out.address), self._layout)
        parts = {shard_id: self._write_part(out, shard_id, facts) for shard_id, facts in self._parts.items()}
        for shard_id in out.parts().keys() - parts.keys():
            out.remove_part(shard_id, source.rows.__contains__)
        stated = {"revision": source.provenance.revision, "output": self._layout, "tables": {}}
        report = build_report(request, parts, self._unknown, whole=True, **stated)
        rows = (source.rows[clip_id] for part in parts.values() for clip_id in part.facts.clips)
        licences = source.licences()
        return out.finish(describe_subset(request, report, source.provenance, licences, rows, source.instructions))

    def _choose(self, arguments: Arguments) -> dict[str, SubsetFacts]:
        request, source, project = self._request, self._source, self._project
        where, column = arguments.where if arguments.find else None, request.quota.balance
        matching = {
            one: as_value(v) if column else ""
            for one, v in clips_where(source, where or "true", "clip_id", column or "lab")
        }
        parts: dict[str, SubsetFacts] = defaultdict(lambda: SubsetFacts(clips={}, missing=[], chunk=ALL_CHUNKS))
        offered: dict[str, dict[str, str]] = defaultdict(dict)
        verdict = cache(lambda shard_id: Shard(project, shard_id).current_verdict)
        for clip_id in sorted(filter(request.lists, source.rows), key=clip_order):
            if source.rows[clip_id]["shard_id"] in request.excluded_shards:
                continue
            facts = parts[shard_id := source.rows[clip_id]["shard_id"] or _NO_SHARD]
            if clip_id not in matching:
                facts.passed_over += 1
            elif shard_id in project.entries and (refusal := verdict(shard_id).refusal(clip_id)):
                facts.missing.append({"id": clip_id, "reason": WITHHELD, "detail": refusal})
            else:
                offered[shard_id][clip_id] = matching[clip_id]
        draw = Draw(request.quota, {one: Offer.of(request.quota, clips, 1) for one, clips in offered.items()})
        for shard_id in draw.shards_to_open():
            draw.open(shard_id, offered[shard_id])
        for shard_id, clips in offered.items():
            chosen = sorted(draw.chosen.get(shard_id, ()), key=clip_order)
            parts[shard_id].clips = {clip_id: source.rows[clip_id]["split"] for clip_id in chosen}
            parts[shard_id].over_quota = len(clips) - len(chosen)
        request.notes += describe_balance(column, draw.counts) if column else []
        return dict(sorted(parts.items()))

    def _write_part(self, out: OutputFolder, shard_id: str, facts: SubsetFacts) -> ShardPart:
        project, source = self._project, self._source
        shaping = [source.content_digest, facts.clips, self._layout, int(project.settings.tar_size)]
        inputs = {"copy of": digest_value(shaping), **source.package_of(shard_id)}
        skipped = not out.why_outdated(out.receipt(shard_id, SUBSET), inputs)
        if not skipped:
            budget = Budget(project, out.disk_path)
            with budget.reserve(shard_id) as claim, out.staging(shard_id, meter=claim.in_output) as staging:
                stage_clips(source, staging, shard_id, facts.clips, self._layout, project.settings.tar_size)
                # What the source still holds is no only copy.
                out.publish_part(shard_id, staging, inputs, facts, source.rows.__contains__)
        actions = {clip_id: source.actions(clip_id) for clip_id in facts.clips}
        write_action_files(out, shard_id, SUBSET, actions, actions.__getitem__)
        return ShardPart(facts, out.size_of(shard_id), skipped)
