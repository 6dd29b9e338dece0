"""Writes a mixture: as one tar, to a stream, or as a training folder."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import Field

from pointworld_assets.clips.folders import MIXTURE, claim_folder, finish_folder, peek_at_folder
from pointworld_assets.curation.mix_fetching import MixtureClips
from pointworld_assets.curation.mix_streams import ClipStream
from pointworld_assets.curation.mixing import Mixture
from pointworld_assets.droid.ids import episode_of, parse_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.table_versions import versions_read
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.fetching.route import Route
from pointworld_assets.training.layout import part_globs
from pointworld_assets.training.tars import Payload, TarWriter, TrainingWriter
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.atomic import Staging, staging_beside
from pointworld_assets.workspace.digests import Bytes, digest_value
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.records import FORMAT, Model
from pointworld_assets.workspace.store import Inputs, Receipt, Store

CODE_VERSION = 1
_WRITING = "writing"
OnSample = Callable[[str], None]


class MixtureFacts(Model):
    report: dict[str, Any]
    clips: list[str]
    packages: list[str] = Field(default_factory=list)
    """The digests of the manifest entries whose clips it holds unchanged."""
    folders: list[str] = Field(default_factory=list)
    """Those that its tars came from."""
    content: str = ""
    tables: dict[str, str] = Field(default_factory=dict)
    """The versions of the tables that its conditions read."""


def plan_mixture(project: Project, mixture: Mixture, place: Path | BucketPath | None, skip: int) -> Plan:
    """The plan that writing it would announce and carry out. Without a place, it goes to a pipe."""
    if place and not is_tar(place):
        with peek_at_folder(place, MIXTURE) as out:
            if _finished(project, mixture, out, skip):
                return Plan(project, "mix", [])
    route = Route(project, place if isinstance(place, Path) else "-")
    return MixtureClips(route, mixture, skip, keeps=bool(place)).plan()


def is_tar(place: Path | BucketPath) -> bool:
    return place.name.lower().endswith(".tar")


def write_stream(
    project: Project, mixture: Mixture, write: Callable[[Bytes], object], skip: int, on_sample: OnSample
) -> dict[str, Any]:
    clips = MixtureClips(Route(project, f"pipe of {os.getpid()}"), mixture, skip, keeps=False)
    with clips.writing():
        return _write_samples(mixture, clips, write, skip, on_sample)


def write_tar(
    project: Project, mixture: Mixture, place: Path | BucketPath, skip: int, on_sample: OnSample
) -> dict[str, Any]:
    _refuse_own_source(mixture, place)
    if isinstance(place, Path):
        project.home.refuse_as_output(place)
    staged = (
        staging_beside(place.absolute())
        if isinstance(place, Path)
        else project.home.staging(f"upload-{digest_value(str(place))[:8]}")
    )
    clips = MixtureClips(Route(project, place.absolute() if isinstance(place, Path) else str(place)), mixture, skip)
    with clips.writing() as meter, staged as staging:
        staging.meter = meter
        with staging.open(place.name) as file:
            report = _write_samples(mixture, clips, file.write, skip, on_sample)
        if isinstance(place, Path):
            staging.publish()
        else:
            place.upload(staging.staged(place.name))
    return report


def write_folder(
    project: Project,
    mixture: Mixture,
    folder: Path | BucketPath,
    skip: int = 0,
    on_sample: OnSample = lambda key: None,
    defined: bool = False,
) -> dict[str, Any]:
    _refuse_own_source(mixture, folder)
    out, tables = claim_folder(project.home, folder, MIXTURE, defined), versions_read(project, mixture.spec.sql)
    # The gate takes the lock of MIXTURE while it holds a shard's, so that lock is not held while shards are fetched.
    with out.lock(_WRITING):
        if receipt := _finished(project, mixture, out, skip):
            facts = receipt.facts_as(MixtureFacts)
            mixture.ask_verdicts_again(facts.clips)
            if facts.tables != tables:  # Other versions chose the same clips.
                out.save_record(MIXTURE, MIXTURE, receipt.with_facts(facts.model_copy(update={"tables": tables})))
        else:
            clips = MixtureClips(Route(project, out), mixture, skip)
            with clips.writing() as meter, out.staging(_WRITING) as staging:
                staging.meter = meter
                facts = _stage_folder(project, mixture, mixture.samples(skip, clips.read), staging, on_sample)
                facts.tables, inputs = tables, _inputs(project, mixture, skip)
                with out.lock(MIXTURE):
                    mixture.ask_verdicts_again(facts.clips)  # Writing may have taken hours.
                    out.publish(MIXTURE, MIXTURE, staging, inputs, facts, owns=part_globs("", MIXTURE, 0))
    finish_folder(project.home, out, MIXTURE)
    return facts.report


def _write_samples(
    mixture: Mixture, clips: MixtureClips, write: Callable[[Bytes], object], skip: int, on_sample: OnSample
) -> dict[str, Any]:
    tar = TarWriter(write)
    for _, key, payloads in mixture.samples(skip, clips.read):
        tar.add(key, payloads)
        on_sample(key)
    tar.finish()
    return mixture.report()


def _inputs(project: Project, mixture: Mixture, skip: int) -> Inputs:
    return {
        "spec": mixture.spec.recorded(),
        "tars": mixture.identity,
        "skip": skip,
        "TAR_SIZE": int(project.settings.tar_size),
        "code version": CODE_VERSION,
    }


def _finished(project: Project, mixture: Mixture, out: Store, skip: int) -> Receipt | None:
    receipt, inputs = out.receipt(MIXTURE, MIXTURE), _inputs(project, mixture, skip)
    evicted = any(isinstance(stream, ClipStream) for stream in mixture.streams)
    if receipt and evicted and receipt.facts_as(MixtureFacts).content == mixture.content:
        inputs["tars"] = receipt.inputs["tars"]  # The same clips are not worth a download.
    return None if out.why_outdated(receipt, inputs) else receipt


def _stage_folder(
    project: Project,
    mixture: Mixture,
    samples: Iterable[tuple[str, str, list[Payload]]],
    staging: Staging,
    on_sample: OnSample,
) -> MixtureFacts:
    clips = set()
    with TrainingWriter(staging, "", MIXTURE, 0, project.settings.tar_size) as tars:
        for split, key, payloads in samples:
            tars.add(split, key, payloads)
            on_sample(key)
            if parsed := parse_id(key.partition("~")[0]):
                clips.add(str(parsed))
    report = {"format": FORMAT, **mixture.report()}
    staging.write("report.json", json.dumps(report, indent=1).encode())
    for licence in project.pinned.licences(project.home) if clips and project.pinned else ():
        staging.write(licence.name, licence.read_bytes())
    unchanged = all(source.where and not (source.rename or source.convert) for source in mixture.spec.sources)
    shard_ids = {project.release.shard_of(episode_of(clip_id)) for clip_id in clips if unchanged}
    return MixtureFacts(
        report=report,
        clips=sorted(clips),
        packages=sorted(project.manifest.entry(shard_id).digest for shard_id in shard_ids),
        folders=sorted({tar.rpartition("/")[0] for tar in mixture.tars}),
        content=mixture.content,
    )


def _refuse_own_source(mixture: Mixture, target: Path | BucketPath) -> None:
    address = target.resolve() if isinstance(target, Path) else target
    if any(f"{tar}/".startswith(f"{address}/") for tar in mixture.tars):
        raise UsageError(f"{target} is or holds one of the mixture's sources. Write to another place.")
