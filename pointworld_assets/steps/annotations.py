"""The `annotations` step, as an asset takes it."""

from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.step import Shown
from pointworld_assets.tables.instructions import AnnotationsFacts, current_annotations, store_annotations
from pointworld_assets.workspace.store import Receipt


def restore_annotations(project: Project) -> Outcome:
    earlier = current_annotations(project.home, project.home)
    return Outcome(earlier or store_annotations(project.home, project.home, project.run_id), reused=bool(earlier))


def show_annotations(receipt: Receipt) -> Shown:
    facts = receipt.facts_as(AnnotationsFacts)
    return {
        "source": facts.source,
        "revision": facts.revision,
        "episodes with an instruction": facts.instructed,
        "episodes": facts.episodes,
    }
