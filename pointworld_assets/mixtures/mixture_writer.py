"""Writes a mixture as one tar, to a stream or as a folder. A shard is fetched when it is first drawn from."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import MIXTURE, PartFacts
from pointworld_assets.clips.legacy import without_description
from pointworld_assets.droid.ids import clip_id_in, clip_order, episode_of
from pointworld_assets.engine.access import bare_row, folder_rows
from pointworld_assets.engine.action_files import Recordings, ShardActions, write_action_files
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import refused_at
from pointworld_assets.fetching.prices import Plan, Price, clip_sizes
from pointworld_assets.fetching.route import Route
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.streams import ClipStream
from pointworld_assets.outputs import Destination, output_folder, peek_at_folder
from pointworld_assets.outputs.description import Description, Report
from pointworld_assets.outputs.folder import OutputFolder, describe_removed
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.sql import versions_read
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.training.tars import Payload, TarWriter, TrainingWriter
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import Bytes, Meter, digest_value, staging_beside
from pointworld_assets.workspace.home import Inputs, Receipt, Store
from pointworld_assets.workspace.records import FORMAT

_MOST_REHEARSED = 1_000_000
FROM_TARS = "other tars"
CODE_VERSION = 1
_WRITING = "writing"


class MixtureClips:
    """The clips that a mixture draws from shards that have no tars. Without `keeps`, it is written to a pipe."""

    def __init__(self, route: Route, mixture: Mixture, skip: int, keeps: bool = True) -> None:
        self._route = route
        self._mixture = mixture
        self._skip = skip
        self._keeps = keeps
        self._draws: dict[str, Counter[str]] = {}
        """How often each clip is still to be read, by shard."""
        self._exact = True
        self._releases_early = True
        self._sources: dict[str, ClipSource] = {}

    def plan(self) -> Plan:
        from_tars, at_once = self._rehearse()
        prices = [*map(self._price, sorted(self._draws)), *([Price(FROM_TARS, 0, 0, from_tars)] if from_tars else [])]
        prices = prices if self._keeps else [price._replace(keep_bytes=0) for price in prices]
        plan = Plan(self._route.project, "mix", prices, self._route.folder, len(prices), self._route.uploads)
        # If there is room, the fetched episodes stay until the end, so that a failure costs no second download.
        has_room = not (plan.project.settings.disk_budget or (plan.downloads and plan.shortfalls))
        self._releases_early = not (self._keeps and has_room)
        return replace(plan, at_once=at_once) if self._releases_early else plan

    @contextmanager
    def writing(self) -> Iterator[Meter]:
        """Around the writing. It gives the meter for the output."""
        route, least = self._route, 0
        if any(isinstance(stream, ClipStream) for stream in self._mixture.streams):
            route.announce(plan := self.plan())
            # Half a mixture is thrown away, so one that cannot fit must cost no download.
            least = plan.keep_bytes if plan.downloads and self._exact and not self._route.uploads else 0
        with route.reserving("The mixture", least) as meter:
            yield meter
            for shard_id in self._draws:
                route.release(shard_id)

    def read(self, shard_id: str, clip_id: str) -> list[Payload]:
        draws = self._draws[shard_id]
        if shard_id not in self._sources:
            self._sources[shard_id] = self._route.source(Shard(self._route.project, shard_id))
            self._route.supply(self._sources[shard_id], draws)
        payloads = self._sources[shard_id].read(clip_id)
        draws[clip_id] -= 1
        if self._exact and not draws.total():
            del self._sources[shard_id]
            if self._releases_early:
                self._route.release(shard_id)
        return payloads

    def _rehearse(self) -> tuple[int, int]:
        """Returns the bytes that come from tars, and the most shards that are in use at once."""
        streams, samples = self._mixture.streams, list(islice(self._mixture.rehearse(self._skip), _MOST_REHEARSED))
        self._exact = len(samples) < _MOST_REHEARSED and all(stream.count() is not None for stream in streams)
        clips = (s for s in streams if isinstance(s, ClipStream))
        drawn = samples if self._exact else [sample for stream in clips for sample in stream]
        last, in_use, at_once = {sample.shard_id: number for number, sample in enumerate(drawn)}, set(), 1
        for number, sample in enumerate(drawn):
            if sample.shard_id:
                self._draws.setdefault(sample.shard_id, Counter())[sample.key] += 1
                in_use.add(sample.shard_id)
                at_once = max(at_once, len(in_use))
                if self._exact and last[sample.shard_id] == number:
                    in_use.remove(sample.shard_id)
        return sum(sample.size for sample in samples), at_once

    def _price(self, shard_id: str) -> Price:
        shard, draws = Shard(self._route.project, shard_id), self._draws[shard_id]
        size = sum(size * draws[clip_id] for clip_id, size in clip_sizes(shard, draws).items())
        price = self._route.price(
            shard, set(map(episode_of, draws)), bool(self._route.source(shard).missing(draws)), size
        )
        return price._replace(certain=self._exact)


class MixtureFacts(PartFacts):
    report: dict[str, Any]
    folders: list[str] = Field(default_factory=list)
    """The folders that the source tars came from."""
    content: str = ""
    tables: dict[str, str] = Field(default_factory=dict)
    """The versions of the tables that its conditions read."""


@contextmanager
def retiring_refused(project: Project, place: Destination | None) -> Iterator[None]:
    """Around the making of a mixture. A failure removes nothing, unless the folder holds what the gate has refused."""
    try:
        yield
    except PointWorldError:
        if place and project.pinned and not is_tar(place) and (refused := refused_at(project, place, MIXTURE)):
            out = output_folder(project.home, place, MIXTURE)
            out.refresh()
            out.remove_part(MIXTURE)
            project.listener.say(f"{place} held {len(refused)} clips that the gate has refused.")
            project.listener.say(" ".join(describe_removed(out.removed)))
        raise


def is_tar(place: Destination) -> bool:
    return place.name.lower().endswith(".tar")


@dataclass
class MixtureWriter:
    project: Project
    mixture: Mixture
    skip: int = 0
    on_sample: Callable[[str], None] = lambda key: None

    def plan(self, place: Destination | None) -> Plan:
        """The plan that writing it would announce and carry out. Without a place, it goes to a pipe."""
        if not place or is_tar(place):
            return self._clips(place if isinstance(place, Path) else "-", keeps=bool(place)).plan()
        with peek_at_folder(self.project.home, place, MIXTURE) as out:
            return Plan(self.project, "mix", []) if self._finished(out) else self._clips(out).plan()

    def write(self, place: Destination, defined: bool = False) -> Report:
        address = place.resolve() if isinstance(place, Path) else place
        if any(f"{tar}/".startswith(f"{address}/") for tar in self.mixture.tars):
            raise UsageError(f"{place} is or holds one of the mixture's sources. Write to another place.")
        return self._write_tar(place) if is_tar(place) and not defined else self._write_folder(place, defined)

    def write_stream(self, write: Callable[[Bytes], object]) -> Report:
        clips = self._clips(f"pipe of {os.getpid()}", keeps=False)
        with clips.writing():
            return self._write_samples(clips, write)

    def _clips(self, output: Store | Path | str, keeps: bool = True) -> MixtureClips:
        return MixtureClips(Route(self.project, output), self.mixture, self.skip, keeps)

    def _write_tar(self, place: Destination) -> Report:
        home = self.project.home
        if isinstance(place, Path):
            home.refuse_as_output(place)
        target = place.absolute() if isinstance(place, Path) else str(place)
        staged = (
            staging_beside(target) if isinstance(target, Path) else home.staging(f"upload-{digest_value(target)[:8]}")
        )
        clips = self._clips(target)
        with clips.writing() as meter, staged as staging:
            staging.meter = meter
            with staging.open(place.name) as file:
                report = self._write_samples(clips, file.write)
            if isinstance(place, Path):
                staging.publish()
            else:
                place.upload(staging.staged(place.name))
        return report

    def _write_samples(self, clips: MixtureClips, write: Callable[[Bytes], object]) -> Report:
        tar = TarWriter(write)
        for _, key, payloads, _ in self.mixture.samples(self.skip, clips.read):
            tar.add(key, payloads)
            self.on_sample(key)
        tar.finish()
        return self.mixture.report()

    def _write_folder(self, place: Destination, defined: bool) -> Report:
        project, mixture = self.project, self.mixture
        out, tables = output_folder(project.home, place, MIXTURE), versions_read(project.tables, mixture.spec.sql)
        out.claim(
            [*mixture.command, *([f"--skip={self.skip}"] if self.skip else []), "-o", out.address], defined=defined
        )
        # The gate takes the lock of MIXTURE while it holds a shard's, so that lock is not held during downloads.
        with out.lock(_WRITING):
            if receipt := self._finished(out):
                facts = receipt.facts_as(MixtureFacts)
                mixture.ask_verdicts_again(facts.clips)
                facts.tables = tables  # Other versions may have chosen the same clips.
                out.save_record(MIXTURE, MIXTURE, without_description(receipt).with_facts(facts))
            else:
                facts = self._write_part(out, tables)
            description = self._describe(facts)  # It fetches the instructions.
            if facts.clips:
                self._add_actions(out, facts)
            return out.finish(description)

    def _add_actions(self, out: OutputFolder, facts: MixtureFacts) -> None:
        """A clip from a named tar brings the actions that lie beside that tar. The home knows those of the others."""
        project, recordings = self.project, Recordings(self.project.trajectories, self.project.tables)
        shard_ids = sorted(set(filter(None, (project.shard_ids.get(episode_of(one)) for one in facts.clips))))
        of_home = {shard_id: ShardActions(Shard(project, shard_id), recordings) for shard_id in shard_ids}
        beside = {index: found for index in self.mixture.named_indexes if (found := index.action_file()) is not None}
        copied = {clip_id_in(key): (beside[index], n, key) for index in beside for n, key in enumerate(index.keys())}

        def look_up(clip_id: str) -> ClipActions:
            if clip_id in copied:
                return ClipActions.read(*copied[clip_id])
            shard = of_home.get(project.shard_ids.get(episode_of(clip_id), ""))
            return shard(clip_id) if shard else recordings.actions_of({"clip_id": clip_id}, None)

        inputs = [*(shard.inputs for shard in of_home.values()), *(file.digest for file in beside.values())]
        write_action_files(out, MIXTURE, MIXTURE, inputs, look_up)

    @property
    def _inputs(self) -> Inputs:
        return {
            "spec": self.mixture.spec.recorded(),
            "tars": self.mixture.identity,
            "skip": self.skip,
            "TAR_SIZE": int(self.project.settings.tar_size),
            "code version": CODE_VERSION,
        }

    def _finished(self, out: Store) -> Receipt | None:
        receipt, inputs = out.receipt(MIXTURE, MIXTURE), self._inputs
        evicted = any(isinstance(stream, ClipStream) for stream in self.mixture.streams)
        if receipt and evicted and receipt.facts_as(MixtureFacts).content == self.mixture.content:
            inputs["tars"] = receipt.inputs["tars"]  # Only where the clips lie has changed.
        return None if out.why_outdated(receipt, inputs) else receipt

    def _write_part(self, out: OutputFolder, tables: dict[str, str]) -> MixtureFacts:
        project, mixture, clips, labels, inputs = self.project, self.mixture, self._clips(out), {}, self._inputs
        with clips.writing() as meter, out.staging(_WRITING, meter=meter) as staging:
            originals, others = set[str](), set[str]()
            with TrainingWriter(staging, "", MIXTURE, 0, project.settings.tar_size) as tars:
                for split, key, payloads, is_original in mixture.samples(self.skip, clips.read):
                    tars.add(split, key, payloads)
                    self.on_sample(key)
                    if clip_id := clip_id_in(key):
                        labels[clip_id] = split
                        (originals if is_original else others).add(episode_of(clip_id))
            # The folder can stand in for a shard's download only if all its samples of that shard are originals.
            shard_ids = {project.shard_ids[uuid] for uuid in originals}.difference(map(project.shard_ids.get, others))
            facts = MixtureFacts(
                report={"format": FORMAT, **mixture.report()},
                clips=labels,
                packages=sorted(project.entries[shard_id].digest for shard_id in shard_ids),
                folders=sorted({tar.rpartition("/")[0] for tar in mixture.tars}),
                content=mixture.content,
                tables=tables,
            )
            with out.lock(MIXTURE):
                mixture.ask_verdicts_again(labels)  # Writing may have taken hours.
                earlier = out.receipt(MIXTURE, MIXTURE)
                changed = bool(earlier and any(earlier.inputs[name] != inputs[name] for name in ("spec", "skip")))
                out.publish_part(MIXTURE, staging, inputs, facts, lambda clip_id: changed and clip_id not in labels)
        return facts

    def _describe(self, facts: MixtureFacts) -> Description:
        project, known = self.project, bool(facts.clips and self.project.pinned)
        notes = [*facts.report.get("notes", ()), *(project.fetch_instructions() if known else ())]
        report = facts.report | {"notes": notes}
        beside_sources = (
            path for folder in facts.folders if facts.clips for path in Path(folder).parent.glob("LICENSE*")
        )
        listed = {f"source {n}": source["source"] for n, source in enumerate(report["sources"], 1)}
        listed |= {f"table {name}": edition for name, edition in facts.tables.items()}
        return Description(
            "A mixture of PointWorld-DROID" if facts.clips else "A mixture",
            listed | {"seed": self.mixture.spec.seed, "samples": report["written"], "clips": len(facts.clips)},
            project.provenance() if known else None,
            project.licences() if known else {path.name: path.read_bytes() for path in beside_sources},
            _rows(project, facts.clips),
            project.tables.instructions if known else {},
            report,
        )


def _rows(project: Project, clips: dict[str, str] | list[str]) -> Iterator[Row]:
    by_shard: dict[str | None, dict[str, str]] = defaultdict(dict)
    for clip_id in sorted(clips, key=clip_order):
        split = clips[clip_id] if isinstance(clips, dict) else project.fetch_split().label(clip_id)
        by_shard[project.shard_ids.get(episode_of(clip_id))][clip_id] = split
    for shard_id, labels in by_shard.items():
        if shard_id:
            yield from folder_rows(Shard(project, shard_id), labels)
        else:
            yield from (bare_row(None, clip_id) | {"split": split} for clip_id, split in labels.items())
