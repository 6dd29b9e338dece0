"""The steps that are for the whole home. Their assets, jobs and pages in the UI are made from this list."""

from collections.abc import Callable
from typing import NamedTuple

from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.step import Asset, Shown
from pointworld_assets.steps import catalog, confidence, release
from pointworld_assets.tables import table_sets
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.workspace.home import Receipt


class HomeStep(NamedTuple):
    asset: Asset
    code_version: int
    build: Callable[[Project], Outcome]
    show: Callable[[Project, Receipt], Shown]
    job: str | None = None


def _fetch_annotations(project: Project) -> Outcome:
    earlier = table_sets.current_annotations(project.home, project.home)
    receipt = earlier or table_sets.store_annotations(project.home, project.home, project.run_id)
    return Outcome(receipt, reused=bool(earlier))


def _show_annotations(project: Project, receipt: Receipt) -> Shown:
    facts = receipt.facts_as(table_sets.AnnotationsFacts)
    return facts.model_dump(exclude={"instructed"}) | {"episodes with an instruction": facts.instructed}


HOME_STEPS = {
    RELEASE: HomeStep(
        Asset(
            "Pins a revision, fetches the manifest and the cameras, and adds the partitions.", "source", "huggingface"
        ),
        release.CODE_VERSION,
        release.pin_release,
        release.show_release,
        "pin_release",
    ),
    table_sets.ANNOTATIONS_STEP: HomeStep(
        Asset("DROID's language instructions. A search fetches them by itself.", "source", "json", after=RELEASE),
        table_sets.CODE_VERSION,
        _fetch_annotations,
        _show_annotations,
    ),
    confidence.CONFIDENCE_STEP: HomeStep(
        Asset("Optional: the file for the paper's filtered metric, in wds/test/.", "training", "hdf5", after=RELEASE),
        confidence.CODE_VERSION,
        confidence.restore_confidence,
        confidence.show_confidence,
        "restore_confidence",
    ),
    catalog.CATALOG: HomeStep(
        Asset(
            "Every table, over the shards that are done, and what is blocked.",
            "verified",
            "duckdb",
            TABLES["clips"],
            "clips",
        ),
        catalog.CODE_VERSION,
        catalog.roll_up,
        catalog.show_catalog,
        "refresh_catalog",
    ),
}
