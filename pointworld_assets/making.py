"""Makes a dataset from a recipe, for the command and for Python alike, and says how that went."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pointworld_assets.datasets.audit import audit_lines
from pointworld_assets.datasets.chunks import ALL_CHUNKS, Chunk
from pointworld_assets.datasets.description import Report
from pointworld_assets.datasets.narrowing import FolderSubset
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.datasets.recipe import Listed, Recipe, SplitListing, is_recipe_file, recipe_content
from pointworld_assets.datasets.report import summary_lines
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.engine.project import Project
from pointworld_assets.steps import open_project
from pointworld_assets.tables.splits import holds_paper_split
from pointworld_assets.transfer.buckets import place_at
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import load_settings
from pointworld_assets.workspace.text import Listener, parse_yaml


class _AnyRecipe(BaseModel):
    sources: Any = None


def is_mixture_recipe(listed: Listed | None) -> bool:
    return is_recipe_file(listed) and bool(parse_yaml(recipe_content(str(listed)), listed, _AnyRecipe).sources)


def subset_writer(
    home: Home, listener: Listener, recipe: Recipe, chunk: Chunk = ALL_CHUNKS, workers: int = 1
) -> Subset | FolderSubset:
    if recipe.source and (recipe.confidence or chunk.of > 1):
        raise UsageError("--from goes with neither --confidence nor --chunk.")
    if recipe.source:
        project = open_project(home, listener)
        if source := _open_source(project, recipe):
            return FolderSubset(project, source, recipe)
    stated = recipe.split.name if isinstance(recipe.split, SplitListing) else recipe.split
    if stated and Path(stated).name != Path(home.settings.split).name and home.settings.was_given("split"):
        listener.say(f"The recipe's split, {stated}, is used, and not the home's. To change that, add --test.")
    own_split = _own_split(home)
    if own_split != home.settings.split:
        if not (recipe.split or recipe.expected):
            recipe = recipe.model_copy(update={"split": home.settings.split})
        home = Home(home.settings.model_copy(update={"split": own_split}))
    return Subset(open_project(home, listener, load=recipe.needs_measurements), recipe, chunk, workers)


def last_lines(report: Report) -> list[str]:
    return [*summary_lines(report), *audit_lines(report.get("audit")), *report["notes"], *describe_new_id(report)]


def describe_new_id(report: Report) -> list[str]:
    if not report.get("id") or report.get("recipe_gave") in (None, report["id"]):
        return []
    return [f"When the recipe was written, it gave the id {report['recipe_gave']}."]


def why_not_as_recipe(report: Report, recipe_file: Listed | None, out: Path | str) -> str | None:
    """If an unchanged recipe gave another id than it states. In its own folder, that is what mending does."""
    if not describe_new_id(report) or Path(str(recipe_file)).resolve().parent == Path(out).resolve():
        return None
    return (
        f"{out} is not the dataset that the recipe gave. "
        "The release, the recordings or a folder that it reads differ here, or the gate has refused some clips since."
    )


def _open_source(project: Project, recipe: Recipe) -> FolderReader | None:
    """None if the recipe lists its clips and the folder cannot give them. They then come from the release."""
    assert recipe.source
    pinned = recipe.expected.clip_ids if recipe.expected else []
    try:
        source = FolderReader(place_at(recipe.source), project, leaves_out_refused=True)
    except (PointWorldError, OSError):
        if pinned:
            return None
        raise
    return source if source.rows.keys() >= set(pinned) else None


def _own_split(home: Home) -> str:
    """What labels the catalog: the SPLIT of the environment or the settings file, and not that of one call.

    A home that has never had one goes by the call's, so that it needs no download of the paper's.
    """
    standing = load_settings(home=home.root)
    return standing.split if standing.was_given("split") or holds_paper_split(home) else home.settings.split
