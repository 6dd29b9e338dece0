"""The `clips` step: the tables `episodes`, `clips` and `views`, and a contact sheet."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Self

from pointworld_assets.clips.clip_source import ClipSource, NotOnDiskError
from pointworld_assets.clips.stored import GATE, RESTORE, SCAN
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, Check, Finding, Job, Picture, Shown, Step, StepResult, warning
from pointworld_assets.steps.alignment import predict
from pointworld_assets.tables.rows import LISTED_PROBLEMS, Problem, calibration_problems, export_labels, gated_rows
from pointworld_assets.tables.schemas import GATED_TABLES, TABLES, Row
from pointworld_assets.tables.splits import EpisodeSplit, ListedSplit, Split, in_split
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Inputs, table_name
from pointworld_assets.workspace.records import Model

_CONTRACT = Check(
    "clips_meet_contract", "Fields, shapes, types, finite values and a JPEG that decodes. Others are not usable."
)
_CALIBRATION = Check(
    "calibration_agrees", "The flows file agrees with the cameras file, and frame 0 with its depth image."
)
_BREAK = "clips or episodes break the contract and are not exported"
SHEET_CLIPS = 6


class Problems(Model):
    count: int
    worst: list[Problem]

    @classmethod
    def of(cls, problems: list[Problem]) -> Self:
        return cls(count=len(problems), worst=problems[:LISTED_PROBLEMS])


class ClipsFacts(Model):
    rows: dict[str, int]
    usable: int
    selection: str
    """A digest of which clips are to be exported, in which split."""
    contract: Problems
    calibration: Problems
    excluded: int = 0


class ClipsStep(Step[ClipsFacts]):
    name = "clips"
    facts = ClipsFacts
    reads = (RESTORE, SCAN, GATE, "cameras")
    asset = Asset("The tables `episodes`, `clips` and `views`.", "verified", "parquet", TABLES["clips"])
    checks = (_CONTRACT, _CALIBRATION)

    def inputs(self, shard: Shard) -> Inputs:
        split, gate = shard.project.split_on_disk, shard.verdict.facts
        unverified = bool(gate and gate.verdicts["unverified"])
        if self._keeps_labels(shard):
            labelled_by = shard.receipts[self.name].inputs["SPLIT"]
        else:
            labelled_by = split and split.digest(shard.entry.episodes)
        return {read: shard.receipts[read].version for read in (SCAN, GATE, "cameras")} | {
            "SPLIT": labelled_by,
            "ALLOW_UNVERIFIED": unverified and allows_export("unverified", shard.settings),
        }

    def build(self, job: Job) -> StepResult[ClipsFacts]:
        shard = job.shard
        split = _split_in(shard.table("clips")) if self._keeps_labels(shard) else shard.project.fetch_split()
        tables = gated_rows(shard.id, shard.scan, shard.table(GATE), shard.table("cameras"), split, shard.settings)
        for table, rows in tables.items():
            job.stage_table(table, rows)
        version = digest_value(job.staging.outputs)
        usable = [row["clip_id"] for row in tables["clips"] if row["usable"]]
        if sheet := _contact_sheet(shard, usable):
            job.staging.write(_sheet_name(shard.id), sheet)
        facts = ClipsFacts(
            rows={table: len(rows) for table, rows in tables.items()},
            usable=len(usable),
            selection=digest_value(export_labels(tables["clips"])),
            contract=Problems.of(list(_contract_problems(shard.scan))),
            excluded=sum(row["usable"] and row["split"] == "excluded" for row in tables["clips"]),
            calibration=Problems.of(calibration_problems(tables["views"])),
        )
        return StepResult(facts, version)

    def _keeps_labels(self, shard: Shard) -> bool:
        receipt = shard.receipts.get(self.name)
        if not (shard.project.keeps_labels and receipt):
            return False
        return receipt.inputs[SCAN] == shard.receipts[SCAN].version and not shard.home.why_unsound(receipt)

    def files(self, shard_id: str) -> list[str]:
        return [_sheet_name(shard_id), *(table_name(table, shard_id) for table in GATED_TABLES)]

    def show(self, shard: Shard) -> Shown:
        facts, sheet = self.facts_of(shard), _sheet_name(shard.id)
        shown: Shown = {**{f"{table} rows": count for table, count in facts.rows.items()}, "usable": facts.usable}
        if sheet in shard.receipts[self.name].outputs:
            shown["contact sheet"] = Picture((shard.home.root / sheet).read_bytes())
        return shown

    def findings(self, shard: Shard) -> list[Finding]:
        contract, calibration = self.facts_of(shard).contract, self.facts_of(shard).calibration
        return [
            warning(_CONTRACT, contract.count, _BREAK, contract.worst),
            warning(_CALIBRATION, calibration.count, "cameras disagree with their calibration", calibration.worst),
        ]

    def notes(self, shard: Shard) -> dict[str, int]:
        facts = self.facts_of(shard)
        return {
            f"{_BREAK} (`lineage` of the shard says why)": facts.contract.count,
            "clips are excluded by SPLIT": facts.excluded,
            "cameras disagree with their calibration (see the table `views`)": facts.calibration.count,
        }


def lacks_clips(
    shard: Shard,
    step: str,
    source: Callable[[], ClipSource],
    done: Callable[[list[Row]], Collection[str]] = lambda rows: (),
) -> bool:
    """Whether a step that reads the usable clips has work to do on some that are not on disk.

    `source` is not called while the scan may be damaged.
    `done` gives the clips that it need not read, if these are the rows of `alignment`.
    """
    if shard.why_outdated(SCAN) or not shard.why_outdated(step) or shard.has_all_flows:
        return False
    if not (absent := source().missing(shard.scanned_clips)):
        return False
    if not shard.why_outdated(ClipsStep.name):
        rows, clips = shard.table(GATE), shard.table("clips")
    else:
        rows, facts = predict(shard)
        split = shard.project.split_on_disk or EpisodeSplit(0)
        clips = [] if facts.blocked else clip_rows(shard, shard.scanned_episodes, rows, split)
    return bool(set(absent).intersection(export_labels(clips)).difference(done(rows)))


def _split_in(clips: list[Row]) -> Split:
    labels = {row["clip_id"]: row["split"] for row in clips}
    return ListedSplit(in_split(labels, "test"), in_split(labels, "train", "test"))


def _contract_problems(episodes: list[EpisodeScan]) -> Iterator[Problem]:
    for episode in episodes:
        if episode.problem:
            yield episode.uuid, episode.problem
        yield from ((clip.id, clip.contract_problem) for clip in episode.clips if clip.contract_problem)


def evenly(names: list[str]) -> list[str]:
    """As many as a contact sheet shows."""
    return names[:: max(1, len(names) // SHEET_CLIPS)][:SHEET_CLIPS]


def _contact_sheet(shard: Shard, clip_ids: list[str]) -> bytes | None:
    """Of those clips that are on disk and sound: a picture is worth no download."""
    from pointworld_assets.droid.pictures import contact_sheet

    source, clips = ClipSource(shard), []
    absent = set(source.missing(clip_ids))
    for clip_id in evenly([one for one in clip_ids if one not in absent]):
        with suppress(NotOnDiskError, DamagedError):
            clips.append((clip_id, source.fields(clip_id)))
    return contact_sheet(clips)


def _sheet_name(shard_id: str) -> str:
    return f"scans/{shard_id}.png"
