"""The `confidence` step: the optional file that the paper's filtered metric needs."""

from pointworld_assets.droid.manifest import CONFIDENCE
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.step import Shown
from pointworld_assets.steps.release import package_parts, unpack_package
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import WDS, Home
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Receipt

CODE_VERSION = 1
CONFIDENCE_STEP = "confidence"
_FILE = "expert_confidence-seed=42.h5"
CONFIDENCE_COPY = f"{WDS}/test/{_FILE}"
_MOST_BYTES = 200_000_000_000


class ConfidenceFacts(Model):
    revision: str
    path: str


def restore_confidence(project: Project) -> Outcome:
    home, release = project.home, project.release
    with home.staging(CONFIDENCE_STEP) as staging:
        parts = package_parts(project, release.facts.files, CONFIDENCE)
        inputs = {"package": [part.sha256 or part.size for part in parts], "code version": CODE_VERSION}
        receipt = home.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP)
        if receipt and not home.why_outdated(receipt, inputs):
            return Outcome(receipt, reused=True)
        source, revision = project.pinned_origin()
        destination = {f"{CONFIDENCE}/{_FILE}": CONFIDENCE_COPY}.get
        unpack_package(project, revision, parts, CONFIDENCE, staging, _MOST_BYTES, destination)
        if CONFIDENCE_COPY not in staging.outputs:
            raise DamagedError(f"{source.describe(CONFIDENCE)} lacks {_FILE}. Check the source.")
        facts = ConfidenceFacts(revision=revision, path=CONFIDENCE_COPY)
        return Outcome(project.publish(CONFIDENCE_STEP, CONFIDENCE_STEP, staging, inputs, facts), reused=False)


def show_confidence(receipt: Receipt) -> Shown:
    return receipt.facts_as(ConfidenceFacts).stored() | {"bytes": receipt.size}


def confidence_is_damaged(home: Home) -> bool:
    receipt = home.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP)
    return bool(receipt and home.why_outdated(receipt, receipt.inputs))
