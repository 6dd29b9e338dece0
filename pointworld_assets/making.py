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
from pointworld_assets.tables.splits import holds_paper_split, labelling_split, note_labelling_split
from pointworld_assets.transfer.buckets import place_at
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import load_settings
from pointworld_assets.workspace.text import Listener
from pointworld_assets.workspace.yaml_files import parse_yaml


class _AnyRecipe(BaseModel):
    """The keys that a message suggests. Only a mixture has `sources`."""

    find: Any = None
    where: Any = None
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
            if home.settings.split != load_settings(home=home.root).split:
                listener.say("--from keeps the folder's splits, whatever --split says. To change them, give --test.")
            return FolderSubset(project, source, recipe)
    stated = recipe.split.name if isinstance(recipe.split, SplitListing) else recipe.split
    if stated and Path(stated).name != Path(home.settings.split).name and home.settings.was_given("split"):
        listener.say(f"The recipe's split, {stated}, is used, and not the home's. To change that, add --test.")
    own_split = _own_split(home)
    if own_split != home.settings.split:
        if not (recipe.split or recipe.expected):
            recipe = recipe.model_copy(update={"split": home.settings.split})
        home = Home(home.settings.model_copy(update={"split": own_split}))
    subset = Subset(open_project(home, listener, load=recipe.needs_measurements), recipe, chunk, workers)
    if not home.table_files("clips"):
        note_labelling_split(home)
    return subset


def last_lines(report: Report) -> list[str]:
    return [*summary_lines(report), *audit_lines(report.get("audit")), *report["notes"]]


def why_not_as_recipe(report: Report, recipe_file: Listed | None, out: Path | str) -> str | None:
    """If an unchanged recipe gave another id than it states. In its own folder, that is what mending does."""
    is_another = report.get("id") and report.get("recipe_gave") not in (None, report["id"])
    if not is_another or Path(str(recipe_file)).resolve().parent == Path(out).resolve():
        return None
    return (
        f"{out} is not the dataset that the recipe gave. "
        "The release, the recordings or a folder that it reads differ here, or the gate has refused some clips since."
    )


def _open_source(project: Project, recipe: Recipe) -> FolderReader | None:
    """None if the recipe lists its clips and the folder cannot give them. They then come from the release."""
    assert recipe.source
    listed = recipe.expected.clip_ids if recipe.expected else []
    if listed and recipe.trajectories == "none" and project.settings.trajectories != "none":
        return None  # No gate has seen them, and this home has one.
    try:
        source = FolderReader(place_at(recipe.source), project, leaves_out_refused=True)
    except (PointWorldError, OSError):
        if listed:
            return None
        raise
    return source if source.rows.keys() >= set(listed) else None


def _own_split(home: Home) -> str:
    """What labels the catalog: the SPLIT of the environment or the settings file, and not that of one call.

    A home that sets none goes by the last that labelled it. At first that is the call's, which spares a download.
    """
    standing, given = load_settings(home=home.root), home.settings.split
    if given == standing.split or standing.was_given("split"):
        return standing.split
    if earlier := labelling_split(home):
        return earlier
    if holds_paper_split(home):
        return standing.split
    return given
