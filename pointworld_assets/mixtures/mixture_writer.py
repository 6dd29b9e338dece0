"""A mixture as a folder: one part, whose rows have an order of their own and may repeat."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from pointworld_assets.clips.folder import PartFacts
from pointworld_assets.datasets.description import Description, Provenance, Report
from pointworld_assets.datasets.destination import Destination, output_folder, peek_at_folder, real_address
from pointworld_assets.datasets.supply import Supply
from pointworld_assets.datasets.writer import Actions, Part, Writer
from pointworld_assets.droid.ids import clip_id_in, clip_order, episode_of
from pointworld_assets.engine.access import bare_row, folder_rows
from pointworld_assets.engine.action_files import ShardActions
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import mark_if_refused
from pointworld_assets.fetching.prices import Price
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.rehearsal import Rehearsal
from pointworld_assets.mixtures.spec import read_spec
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.sql import versions_read
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.training.index import MIXTURE
from pointworld_assets.training.tars import Sample, stage_tars
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import Staging, digest_value
from pointworld_assets.workspace.home import Inputs
from pointworld_assets.workspace.records import FORMAT


class MixtureWriter(Writer):
    kind = MIXTURE
    command_name = "mix"

    def __init__(self, mixture: Mixture, on_sample: Callable[[str], None] = lambda key: None) -> None:
        super().__init__(mixture.project)
        self._mixture = mixture
        self._on_sample = on_sample
        self.reading = mixture.reading
        self.is_replay = bool(mixture.spec.expected and mixture.spec.conditions)
        self._tables = versions_read(self.project.tables, mixture.spec.sql)
        self._staged: PartFacts | None = None

    def part_names(self) -> list[str]:
        return [MIXTURE]

    def expect(self, name: str) -> Part:
        """A current part needs no rehearsal."""
        if self.out.is_current(name, self.inputs(Part(name, []))):
            return Part(name, [])
        return Part(name, self._rehearsal.rows, certain=self._rehearsal.is_exact)

    def command(self) -> list[str]:
        """A recipe that is handed on has no signed address, so only the spec can reach such a source."""
        return (
            [*self._mixture.command, "-o"] if self._mixture.spec.has_secrets else ["mix", self.out.recipe_address, "-o"]
        )

    def recipe_file(self, report: Report | None, rows: list[Row]) -> bytes:
        """Tars that stay keep the result that they were drawn by, since an eviction regroups a shard's clips."""
        recipe = self._mixture.as_recipe(report)
        if recipe.result and not self._staged and self.out.holds(self.out.recipe_name):
            with suppress(UsageError):
                earlier = read_spec(self.out.on_disk(self.out.recipe_name)).result
                if earlier and (earlier.recipe, earlier.id) == (recipe.result.recipe, recipe.result.id):
                    recipe = recipe.model_copy(update={"result": earlier})
        return recipe.to_bytes()

    def identity(self) -> object:
        return [self._mixture.spec.recorded(), self._mixture.identity, self._mixture.spec.skip]

    def prepare(self, place: Destination | None) -> None:
        require_apart(self._mixture, place)

    def inputs(self, part: Part) -> Inputs:
        """Its rows follow from the spec and the sources, some of which only reading would list."""
        return super().inputs(Part(part.name, [])) | {"rows": digest_value(self.identity())}

    def supply(self, part: Part) -> Supply:
        return self._rehearsal.supply

    def write_prices(self, part: Part, supply: Supply) -> list[Price]:
        return self._rehearsal.prices

    def stage(self, part: Part, supply: Supply, staging: Staging) -> None:
        facts = PartFacts(clips={}, digests={}, about={})
        of_catalog = {row["clip_id"]: row["clip_digest"] for row in part.rows}

        def samples() -> Iterator[Sample]:
            for sample, clip_id, digest in self._rehearsal.samples(self._on_sample, on_disk=not self.out.uploads):
                if clip_id:
                    digest = digest or of_catalog.get(clip_id)
                    facts.clips[clip_id] = sample.split
                    facts.digests[clip_id] = digest if facts.digests.get(clip_id, digest) == digest else None
                yield sample

        stage_tars(staging, "", MIXTURE, samples(), self.tar_size)
        for shard_id in {row["shard_id"] for row in part.rows if not row["clip_digest"]}:  # It was judged meanwhile.
            scanned = Shard(self.project, shard_id).digests
            facts.digests |= {one: scanned[one] for one in of_catalog if one in scanned and one in facts.digests}
        facts.about["report"] = {"format": FORMAT, **self._mixture.report()}
        facts.about["folders"] = sorted({tar.rpartition("/")[0] for tar in self._mixture.tars})
        self._staged = facts

    def facts(self, part: Part) -> PartFacts:
        """Other versions of a table may have chosen the same clips."""
        facts = self._staged or self.out.facts(MIXTURE)
        return facts.model_copy(update={"about": facts.about | {"tables": self._tables}})

    def table(self, part: Part) -> list[Row]:
        project, facts, rows = self.project, self.facts(part), []
        for shard_id, clip_ids in project.by_shard(sorted(facts.clips, key=clip_order)).items():
            labels = {clip_id: facts.clips[clip_id] for clip_id in clip_ids}
            if shard_id:
                rows += folder_rows(Shard(project, shard_id), labels)
            else:
                rows += [bare_row(None, clip_id) | {"split": split} for clip_id, split in labels.items()]
        return rows

    def instructions(self) -> Mapping[str, list[str]]:
        if not self._is_of_the_release:
            return {}
        self.project.fetch_instructions()
        return self.project.tables.instructions

    def actions(self, part: Part) -> Actions:
        """A clip from a named tar brings the actions that lie beside that tar. The home knows those of the others."""
        project = self.project
        shard_ids = project.shards_of(self.facts(part).clips)
        of_home = {shard_id: ShardActions(Shard(project, shard_id), self.recordings) for shard_id in shard_ids}
        beside = {index: found for index in self._mixture.named_indexes if (found := index.action_file()) is not None}
        copied = {clip_id_in(key): (beside[index], n, key) for index in beside for n, key in enumerate(index.keys())}

        def look_up(clip_id: str) -> ClipActions:
            if clip_id in copied:
                return ClipActions.read(*copied[clip_id])
            shard = of_home.get(project.shard_ids.get(episode_of(clip_id), ""))
            return shard(clip_id) if shard else self.recordings.actions_of({"clip_id": clip_id}, None)

        return [*(shard.inputs for shard in of_home.values()), *(file.digest for file in beside.values())], look_up

    def describe(self, pending: list[str]) -> Description:
        project, facts, known = self.project, self.outcomes[MIXTURE].facts, self._is_of_the_release
        report = facts.about["report"]
        report = report | {"notes": [*report.get("notes", ()), *(project.fetch_instructions() if known else ())]}
        report["recipe_gave"] = expected.id if (expected := self._mixture.spec.expected) else None
        folders = facts.about.get("folders", ()) if facts.clips else ()
        beside_sources = {path.name: path.read_bytes() for one in folders for path in Path(one).parent.glob("LICENSE*")}
        listed = {f"source {n}": source["source"] for n, source in enumerate(report["sources"], 1)}
        listed |= {f"table {name}": edition for name, edition in self._tables.items()}
        return Description(
            "A mixture of PointWorld-DROID" if facts.clips else "A mixture",
            listed | {"seed": self._mixture.spec.seed, "samples": report["written"], "clips": len(facts.clips)},
            Provenance.of(project) if known else None,
            project.licences() if known else beside_sources,
            report,
        )

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        return Rehearsal(self.route, self._mixture, self.out)

    @property
    def _is_of_the_release(self) -> bool:
        return bool(self.project.pinned and (self._staged or self.out.facts(MIXTURE)).clips)


def require_apart(mixture: Mixture, place: Destination | None) -> None:
    if place and any(f"{tar}/".startswith(f"{real_address(place)}/") for tar in mixture.tars):
        raise UsageError(f"{place} is or holds one of the mixture's sources. Write to another place.")


@contextmanager
def retiring_refused(project: Project, place: Destination | None) -> Iterator[None]:
    """Around the finding of a mixture's sources. If the gate has left it none, its folder can still be mended."""
    try:
        yield
    except PointWorldError:
        with peek_at_folder(project, place, MIXTURE) as found:
            refused = found.refused_clips()
        if place and refused:
            out = output_folder(project, place, MIXTURE)
            out.refresh()
            count = len(out.facts(MIXTURE).clips)
            out.retire_part(MIXTURE)
            mark_if_refused(project, out)
            project.listener.say(f"{place} held {len(refused)} clips that the gate has refused. Retired {count} clips.")
        raise
