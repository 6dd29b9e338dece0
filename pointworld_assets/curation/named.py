"""Subsets and mixtures that a file in the home defines: `subsets/NAME.csv` is built in `subsets/NAME/`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.folders import MIXTURES, SUBSET, SUBSETS, folders_in_home
from pointworld_assets.curation import mixture, subset_shard
from pointworld_assets.curation.lists import read_list
from pointworld_assets.curation.mix_sources import find_streams
from pointworld_assets.curation.mix_spec import MOST_SPEC_BYTES, read_spec
from pointworld_assets.curation.mixing import Mixture
from pointworld_assets.curation.mixture import write_folder
from pointworld_assets.curation.subset import entries_where, make_subset
from pointworld_assets.curation.subset_shard import FAILED, SubsetFacts
from pointworld_assets.engine.launching import has_settled
from pointworld_assets.engine.project import Project
from pointworld_assets.steps import STEPS
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.workspace.digests import digest_file, digest_value, stamp
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.settings import SHAPING_SETTINGS
from pointworld_assets.workspace.text import decode_text, read_user_file

_SUFFIXES = {SUBSETS: (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".sql"), MIXTURES: (".yaml", ".yml")}
# It leaves out editors' hidden and lock files, and what Dagster's partition keys cannot hold.
_NAME = re.compile(r"\w[\w ()+.-]{0,99}")


def definitions(project: Project, kind: str) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted(project.home.root.glob(f"{kind}/*")):
        if (
            path.suffix.lower() in _SUFFIXES[kind]
            and _NAME.fullmatch(path.stem)
            and "..." not in path.stem
            and path.is_file()
        ):
            found.setdefault(path.stem, []).append(path)
    return found


class Named(NamedTuple):
    name: str
    digest: str
    goal: str
    """Changes with the file, what it draws on, the settings and any damage."""
    reads_catalog: bool
    damaged: bool
    whole: bool


def survey_named(project: Project, kind: str) -> list[Named]:
    """The definitions whose files are not being written just now."""
    stores = {store.root.name: store for store in folders_in_home(project.home, kind.removesuffix("s"))}
    catalog, found = project.home.receipt(CATALOG, CATALOG), []
    shared = [
        catalog and catalog.version,
        project.pinned and project.pinned.revision,
        project.settings.model_dump(mode="json", include=SHAPING_SETTINGS),
        stamp(project.settings.split),
        [subset_shard.CODE_VERSION, mixture.CODE_VERSION, *(step.code_version for step in STEPS.values())],
    ]
    for name, paths in definitions(project, kind).items():
        if not all(map(has_settled, paths)):
            continue
        store, digest = stores.get(name), digest_value([digest_file(path) for path in paths])
        receipts = (
            [store.receipt(scope, step) for scope in store.scopes() for step in store.steps(scope)] if store else []
        )
        harmed = [str(r and r.time) for r in receipts if store and (not r or r.void or store.why_lost(r))]
        report = project.home.root / kind / name / "report.json"
        shards = (store.receipt(scope, SUBSET) for scope in store.scopes()) if store else ()
        seen = {name: then for r in shards if r for name, then in r.facts_as(SubsetFacts).trajectories.items()}
        replaced = project.trajectories.first_replaced(seen)
        outside = (
            _source_tars(project, paths[0])
            if kind == MIXTURES
            else replaced and project.trajectories.identify(replaced)
        )
        goal = digest_value([digest, shared, harmed, outside])
        whole = report.exists() and f'"{FAILED}"'.encode() not in report.read_bytes()
        found.append(
            Named(name, digest, goal, kind == MIXTURES or paths[0].suffix.lower() == ".sql", bool(harmed), whole)
        )
    return found


def _source_tars(project: Project, path: Path) -> object:
    try:
        sources = [source for source in read_spec(path).sources if source.shards]
        return [stamp(stream.tar) for source in sources for stream in find_streams(project, source, path.parent)[0]]
    except PointWorldError as error:  # The run will report it.
        return str(error)


def build_named(project: Project, kind: str, name: str) -> dict[str, Any]:
    """Returns the report."""
    paths = definitions(project, kind).get(name, [])
    if len(paths) != 1:
        listed = " and ".join(path.name for path in paths) or "none"
        raise PointWorldError(f"{project.home.root / kind} must hold one file named {name!r}, and holds {listed}.")
    path, folder = paths[0], paths[0].parent / name
    if kind == MIXTURES:
        return write_folder(project, Mixture(project, read_spec(path), path.parent), folder)
    if path.suffix.lower() == ".sql":
        return make_subset(project, entries_where(project, decode_text(read_user_file(path, MOST_SPEC_BYTES))), folder)
    return make_subset(project, read_list(path), folder)
