"""Which tables a condition reads that can change while the shards stay as they are."""

from pointworld_assets.engine.project import Project
from pointworld_assets.tables.instructions import ANNOTATIONS_STEP, AnnotationsFacts, current_annotations
from pointworld_assets.tables.sql import names_in


def versions_read(project: Project, sql: str) -> dict[str, str]:
    """What each such table holds now, in words for `lineage`."""
    annotations = "instructions" in names_in(sql) and current_annotations(project.home, project.home)
    return {ANNOTATIONS_STEP: f"revision {annotations.facts_as(AnnotationsFacts).revision}"} if annotations else {}
