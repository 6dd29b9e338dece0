"""The `cameras` step: the calibration of a shard's episodes, as a table."""

from pointworld_assets.droid.calibration import cameras_digest, cameras_name
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, Job, Shown, Step, StepResult
from pointworld_assets.tables.rows import LISTED_PROBLEMS, Problem, camera_rows
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_file
from pointworld_assets.workspace.home import Inputs
from pointworld_assets.workspace.records import Model

CAMERA_FILES = "camera_files"
"""The release's receipt for the files that this step reads."""


class CamerasFacts(Model):
    rows: int
    problems: list[Problem]
    revision: str | None = None


class CamerasStep(Step[CamerasFacts]):
    name = "cameras"
    facts = CamerasFacts
    asset = Asset("The calibration of the shard's episodes.", "source", "parquet", TABLES["cameras"], after="manifest")

    def inputs(self, shard: Shard) -> Inputs:
        packaged = shard.project.pinned.facts.cameras.get(shard.id) if shard.project.pinned else None
        return {"cameras files": packaged.digest if packaged else None}

    def build(self, job: Job) -> StepResult[CamerasFacts]:
        shard, root = job.shard, job.shard.home.root
        names = map(cameras_name, shard.entry.episodes)
        on_disk = {name: digest_file(root / name) for name in names if (root / name).exists()}
        if cameras_digest(shard.entry.episodes, on_disk) != self.inputs(shard)["cameras files"]:
            shard.home.void(RELEASE, CAMERA_FILES, "a cameras file is missing or altered")
            raise DamagedError(f"A cameras file of {shard.id} is missing or altered. The next `run` fetches it again.")
        rows, problems = camera_rows(root, shard.id, shard.entry.episodes)
        job.stage_table("cameras", rows)
        return StepResult(
            CamerasFacts(rows=len(rows), problems=problems[:LISTED_PROBLEMS], revision=shard.project.release.revision)
        )

    def notes(self, shard: Shard) -> dict[str, int]:
        return {"episodes have no readable cameras file": len(self.facts_of(shard).problems)}

    def show(self, shard: Shard) -> Shown:
        return {"revision": self.facts_of(shard).revision or shard.revision}
