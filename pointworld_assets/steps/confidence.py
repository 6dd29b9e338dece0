"""The `confidence` step: the optional file that the paper's filtered metric needs."""

import shutil

from pointworld_assets.droid.manifest import CONFIDENCE
from pointworld_assets.engine.budget import Budget
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.step import Shown
from pointworld_assets.steps.release import package_parts, unpack_package
from pointworld_assets.transfer.packages import Contents
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import WDS, Home, Inputs, Receipt, Store
from pointworld_assets.workspace.records import Model

CODE_VERSION = 1
CONFIDENCE_STEP = "confidence"
_FILE = "expert_confidence-seed=42.h5"
CONFIDENCE_COPY = f"{WDS}/test/{_FILE}"
NOT_THE_PAPERS_SPLIT = (
    "Warning: SPLIT is not the paper's. The confidence file covers only the paper's test clips, "
    "and NVIDIA's evaluation stops at any other."
)
_MOST_BYTES = 200_000_000_000


class ConfidenceFacts(Model):
    revision: str
    path: str


def confidence_inputs(project: Project) -> Inputs:
    parts = package_parts(project, project.release.facts.files, CONFIDENCE)
    return {"package": [part.sha256 or part.size for part in parts], "code version": CODE_VERSION}


def restore_confidence(project: Project, subset: Store | None = None) -> Outcome:
    """Into the home's `wds/`, or into a subset's folder."""
    home, store, name = project.home, subset or project.home, f"test/{_FILE}" if subset else CONFIDENCE_COPY
    parts, inputs = package_parts(project, project.release.facts.files, CONFIDENCE), confidence_inputs(project)
    is_current = not store.why_outdated(store.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP), inputs)
    budget, what = Budget(project, subset.root if subset else None), "The confidence file"
    with (
        budget.writing(what, in_output=0 if is_current else sum(part.size for part in parts)) as granted,
        store.staging(CONFIDENCE_STEP) as staging,
    ):
        receipt = store.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP)
        if receipt and not store.why_outdated(receipt, inputs):
            return Outcome(receipt, reused=True)
        if home.why_outdated(home.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP), inputs):
            source, revision = project.pinned_origin()
            targets = {f"{CONFIDENCE}/{_FILE}": name}
            unpack_package(project, revision, parts, staging, Contents(targets.get, _MOST_BYTES, targets.get))
            if name not in staging.outputs:
                raise DamagedError(f"{source.describe(CONFIDENCE)} lacks {_FILE}. Check the source.")
        else:
            with (home.root / CONFIDENCE_COPY).open("rb") as held, staging.open(name) as copy:
                shutil.copyfileobj(held, copy)
        budget.extend(what, in_output=max(0, staging.outputs[name][0] - granted))  # Only its packed size is stated.
        facts = ConfidenceFacts(revision=project.release.revision, path=name)
        receipt = store.publish(CONFIDENCE_STEP, CONFIDENCE_STEP, staging, inputs, facts, run_id=project.run_id)
        return Outcome(receipt, reused=False)


def show_confidence(project: Project, receipt: Receipt) -> Shown:
    return receipt.facts_as(ConfidenceFacts).stored() | {"bytes": receipt.size}


def confidence_is_damaged(home: Home) -> bool:
    receipt = home.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP)
    return bool(receipt and home.why_unsound(receipt))
