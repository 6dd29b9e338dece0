"""The `manifest` step: a shard's entry in the pinned release."""

from pointworld_assets.droid.manifest import ShardEntry
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, Job, Rows, Shown, Step, StepResult
from pointworld_assets.workspace.home import Inputs
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.text import format_bytes


class ManifestFacts(Model):
    revision: str
    entry: ShardEntry


class ManifestStep(Step[ManifestFacts]):
    name = "manifest"
    facts = ManifestFacts
    asset = Asset("The shard's episodes, sizes and checksums.", "source", "json", after="release")

    def inputs(self, shard: Shard) -> Inputs:
        return {"manifest entry": shard.entry.digest}

    def build(self, job: Job) -> StepResult[ManifestFacts]:
        shard = job.shard
        return StepResult(ManifestFacts(revision=shard.project.release.revision, entry=shard.entry), shard.entry.digest)

    def show(self, shard: Shard) -> Shown:
        facts = self.facts_of(shard)
        return show_entry(facts.entry) | {
            "revision": facts.revision,
            "dagster/partition_row_count": len(facts.entry.members),
            "members": Rows(["episode_uuid"], ([episode] for episode in facts.entry.episodes)),
        }


def show_entry(entry: ShardEntry) -> Shown:
    return {
        "episodes": len(entry.members),
        "packed": format_bytes(entry.packed_bytes),
        "restored": format_bytes(entry.raw_member_bytes),
        "checksums": Rows(["part", "bytes", "sha256"], ([file.path, file.size, file.sha256] for file in entry.files)),
    }
