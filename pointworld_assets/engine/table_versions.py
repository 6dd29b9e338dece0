"""Which tables a condition reads that can change while the shards stay as they are."""

from pointworld_assets.engine.project import Project
from pointworld_assets.tables.instructions import ANNOTATIONS_STEP, AnnotationsFacts, current_annotations
from pointworld_assets.tables.own import tables_named
from pointworld_assets.tables.sql import names_in
from pointworld_assets.workspace.digests import digest_value


def versions_read(project: Project, sql: str, with_rows: bool = True) -> dict[str, str]:
    """What each such table holds now, in words for `lineage`. A measurement's rows grow with each shard."""
    words, versions = names_in(sql), {}
    if "instructions" in words and (annotations := current_annotations(project.home, project.home)):
        versions[ANNOTATIONS_STEP] = f"revision {annotations.facts_as(AnnotationsFacts).revision}"
    for own in tables_named(project.tables.own, words):
        versions[own.name] = own.edition
        if with_rows and (receipts := project.tables.receipts_of(own)):
            used = " and ".join(sorted({receipt.inputs["code version"] for receipt in receipts}))
            rows = digest_value([receipt.version for receipt in receipts])
            versions[own.name] = f"{own.model_copy(update={'version': used}).edition}, rows {rows[:16]}"
    return versions
