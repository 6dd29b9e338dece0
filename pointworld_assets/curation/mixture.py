"""Writes a mixture: as one tar, to a stream, or as a training folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import Field

from pointworld_assets.clips.folders import MIXTURE, claim_folder, finish_folder
from pointworld_assets.curation.mix_streams import ClipStream
from pointworld_assets.curation.mixing import Mixture
from pointworld_assets.droid.ids import parse_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.table_versions import versions_read
from pointworld_assets.training.layout import part_globs
from pointworld_assets.training.tars import TarWriter, TrainingWriter
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.atomic import staging_beside
from pointworld_assets.workspace.digests import Bytes, digest_value
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.records import FORMAT, Model

CODE_VERSION = 1
OnSample = Callable[[str], None]


class MixtureFacts(Model):
    report: dict[str, Any]
    clips: list[str]
    folders: list[str] = Field(default_factory=list)
    """Those that its tars came from."""
    content: str = ""
    tables: dict[str, str] = Field(default_factory=dict)
    """The versions of the tables that its conditions read."""


def write_stream(mixture: Mixture, write: Callable[[Bytes], object], skip: int, on_sample: OnSample) -> dict[str, Any]:
    tar = TarWriter(write)
    for _, key, payloads in mixture.samples(skip):
        tar.add(key, payloads)
        on_sample(key)
    tar.finish()
    return mixture.report()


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
    with staged as staging:
        with staging.open(place.name) as file:
            report = write_stream(mixture, file.write, skip, on_sample)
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
    out, tar_size = claim_folder(project.home, folder, MIXTURE, defined), int(project.settings.tar_size)
    sources = digest_value([stream.identity() for stream in mixture.streams])
    inputs = {"spec": mixture.spec.recorded(), "tars": sources, "skip": skip, "TAR_SIZE": tar_size}
    inputs["code version"] = CODE_VERSION
    tables = versions_read(project, mixture.spec.sql)
    with out.staging(MIXTURE) as staging:
        receipt = out.receipt(MIXTURE, MIXTURE)
        evicted = any(isinstance(stream, ClipStream) for stream in mixture.streams)
        if receipt and evicted and receipt.facts_as(MixtureFacts).content == mixture.content:
            inputs["tars"] = receipt.inputs["tars"]  # The same clips are not worth a download.
        if receipt and not out.why_outdated(receipt, inputs):
            facts = receipt.facts_as(MixtureFacts)
            mixture.ask_verdicts_again(facts.clips)
            if facts.tables != tables:  # Other versions chose the same clips.
                out.save_record(MIXTURE, MIXTURE, receipt.with_facts(facts.model_copy(update={"tables": tables})))
            finish_folder(project.home, out, MIXTURE)
            return facts.report
        clips = set()
        with TrainingWriter(staging, "", MIXTURE, 0, tar_size) as tars:
            for split, key, payloads in mixture.samples(skip):
                tars.add(split, key, payloads)
                on_sample(key)
                if parsed := parse_id(key.partition("~")[0]):
                    clips.add(str(parsed))
        report = {"format": FORMAT, **mixture.report()}
        staging.write("report.json", json.dumps(report, indent=1).encode())
        for licence in project.pinned.licences(project.home) if clips and project.pinned else ():
            staging.write(licence.name, licence.read_bytes())
        folders = sorted({tar.rpartition("/")[0] for tar in mixture.tars})
        facts = MixtureFacts(
            report=report, clips=sorted(clips), folders=folders, content=mixture.content, tables=tables
        )
        mixture.ask_verdicts_again(clips)  # Writing may have taken hours.
        out.publish(MIXTURE, MIXTURE, staging, inputs, facts, owns=part_globs("", MIXTURE, 0))
    finish_folder(project.home, out, MIXTURE)
    return report


def _refuse_own_source(mixture: Mixture, target: Path | BucketPath) -> None:
    address = target.resolve() if isinstance(target, Path) else target
    if any(f"{tar}/".startswith(f"{address}/") for tar in mixture.tars):
        raise UsageError(f"{target} is or holds one of the mixture's sources. Write to another place.")
