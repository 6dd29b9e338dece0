"""The `training_shards` step: a shard's usable clips as tars in `wds/`."""

import time
from collections.abc import Iterator
from functools import partial

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.staged import ReadyTars
from pointworld_assets.clips.stored import EXPORT, labelled_tar_bytes
from pointworld_assets.clips.waiting import run_owner
from pointworld_assets.droid.ids import shard_number
from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.engine.failures import was_attempted
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, Job, Rows, Shown, Step, StepResult
from pointworld_assets.steps.clips import ClipsStep, lacks_clips
from pointworld_assets.tables.rows import export_labels
from pointworld_assets.tables.splits import overlapping_test_clips
from pointworld_assets.training.actions import NO_ACTIONS
from pointworld_assets.training.index import TRAINER_SPLITS, metadata_name, part_globs
from pointworld_assets.training.tars import Sample, digest_payloads, stage_tars
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import require_free_space
from pointworld_assets.workspace.home import WDS, Inputs
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.text import format_bytes


class ExportFacts(Model):
    counts: dict[str, int]
    overlapping: int
    """Test clips that share frames with a train clip."""
    seconds: float


class ExportStep(Step[ExportFacts]):
    name = EXPORT
    facts = ExportFacts
    reads = (ClipsStep.name,)
    asset = Asset("The usable clips as indexed WebDataset tars in wds/.", "training", "webdataset")
    reads_clips = True

    def inputs(self, shard: Shard) -> Inputs:
        return {
            "flows files": shard.flows_version,
            "exported clips": ClipsStep().facts_of(shard).selection,
            "TAR_SIZE": int(shard.settings.tar_size),
        }

    def build(self, job: Job) -> StepResult[ExportFacts]:
        shard, began = job.shard, time.monotonic()
        labels, source, total = export_labels(shard.table("clips")), self._source(shard), shard.entry.raw_member_bytes
        _refuse_foreign_metadata(shard)
        require_free_space(job.staging.folder, self.bytes_to_write(shard), f"the tars of {shard.id}")
        progress = job.progress("export")
        digests = {}

        def samples() -> Iterator[Sample]:
            for done, (clip_id, split) in enumerate(labels.items(), 1):
                payloads = source.read(clip_id)
                digests[clip_id] = source.digests[clip_id] or digest_payloads(payloads)
                yield Sample(split, clip_id, payloads)
                progress(total * done // len(labels), total)

        if (ready := _ready_tars(shard, labels)) and ready.stage(job.staging, WDS):
            written = ready.record.counts
        else:
            if ready and not job.admit_more(labelled_tar_bytes(shard, labels)):
                raise OverBudgetError(f"{shard.id} waits for disk: its tars have to be copied. Raise DISK_BUDGET.")
            written = stage_tars(job.staging, WDS, shard.id, samples(), shard.settings.tar_size)
        shard.add_digests(digests)
        counts = {split: written[split] for split in TRAINER_SPLITS}
        overlapping = overlapping_test_clips(labels)
        return StepResult(ExportFacts(counts=counts, overlapping=overlapping, seconds=time.monotonic() - began))

    def files(self, shard_id: str) -> list[str]:
        return part_globs(WDS, shard_id)

    def show(self, shard: Shard) -> Shown:
        facts, receipt = self.facts_of(shard), shard.receipts[self.name]
        return {
            **{f"{split} clips": count for split, count in facts.counts.items()},
            "test clips that share frames with a train clip": facts.overlapping,
            "size": format_bytes(receipt.size),
            "MB per second": round(receipt.size / 1e6 / facts.seconds, 1),
            "files": Rows(["file", "bytes", "xxh3-128"], ([name, *file] for name, file in receipt.outputs.items())),
        }

    def notes(self, shard: Shard) -> dict[str, int]:
        if added := shard.receipts[self.name].added:
            return {NO_ACTIONS.format(cause): count for cause, count in added.gaps.items()}
        return {
            "clips in wds/ have no actions beside them yet (`run` adds them)": sum(self.facts_of(shard).counts.values())
        }

    def is_due(self, shard: Shard) -> bool:
        """KEEP=tables makes no tars. Those that exist are kept current until they are evicted."""
        return shard.settings.keep != "tables" or (self.name in shard.receipts and not shard.evicted)

    def bytes_to_write(self, shard: Shard) -> int:
        labels = export_labels(shard.table("clips"))
        return ready.bytes_to_add if (ready := _ready_tars(shard, labels)) else labelled_tar_bytes(shard, labels)

    def needs_download(self, shard: Shard) -> bool:
        return lacks_clips(shard, self.name, partial(self._source, shard))

    def _source(self, shard: Shard) -> ClipSource:
        receipt = shard.receipts.get(self.name)
        suspect = bool(receipt and receipt.void) or was_attempted(shard, self.name)
        return ClipSource(shard, originals=True, thorough=suspect)


def _ready_tars(shard: Shard, labels: dict[str, str]) -> ReadyTars | None:
    rows = ((split, clip_id, shard.digests[clip_id]) for clip_id, split in labels.items())
    return ReadyTars.find(shard.home, shard.id, run_owner(shard.entry), rows, int(shard.settings.tar_size))


def _refuse_foreign_metadata(shard: Shard) -> None:
    """NVIDIA's converter uses the same name, and ours says its format."""
    path = shard.home.root / metadata_name(WDS, shard_number(shard.id))
    if EXPORT not in shard.receipts and path.exists() and b'"format"' not in path.read_bytes():
        raise UsageError(f"{path} was written by another program. Move that program's output out of {path.parent}.")
