"""Finds what a recipe matches, and leaves out what is known to give no clip."""

import re
from contextlib import nullcontext
from pathlib import Path

from pointworld_assets.datasets.condition import Condition
from pointworld_assets.datasets.holdouts import BySplit
from pointworld_assets.datasets.lists import read_list
from pointworld_assets.datasets.quota import as_value
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.datasets.recipe import IdList, Recipe
from pointworld_assets.datasets.request import Request
from pointworld_assets.datasets.rules import Rules
from pointworld_assets.datasets.versions import Versions, refuse_outdated
from pointworld_assets.droid.ids import SHARD, episode_in, parse_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import describe_search
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables import conditions, sql
from pointworld_assets.tables.foresight import is_local, is_steady, may_meet
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.tables.sql_text import is_select, names_in
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.tables.user_table import tables_named
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import counted, some_of


def make_request(project: Project, stated: Recipe) -> tuple[Request, Rules]:
    """Over the home's release. It also pins the release, if that is not pinned."""
    # A wrong list or condition is told before anything is fetched.
    replay = stated.replay
    recipe, notes = with_lists_read(replay or stated)
    if recipe.where_sql is not None:
        conditions.clips_where(project.tables, recipe.where_sql, "clip_id", among={})
    pin_unless_pinned(project, project.listener.say)
    rules = Rules(project, recipe)
    project, recipe = rules.project, recipe.with_settings(project.settings.shaping)
    versions = Versions(project)
    refuse_outdated(versions.why_outdated_for(recipe))
    reads_catalog = recipe.searches_catalog or versions.reads_shards(recipe.find_sql or "")
    reading = versions.read(stated.sql, None if reads_catalog else (), finds=bool(recipe.find))
    reads_split = "split" in names_in(f"{recipe.where_sql} {recipe.balance}")
    with rules.catalog(reads_split) if recipe.searches_catalog else nullcontext() as among:
        request = search(project.tables, recipe.model_copy(update={"split": rules.portable_split}), notes, among)
    request.reading = reading
    request.states_the_gate = stated.misfit_share is not None
    if replay:
        request.replays(stated)
    if recipe.searches_catalog:
        request.notes.insert(0, describe_search(project))
        request.why_empty += f" {request.notes[0]}"
    where = None if recipe.searches_catalog else recipe.where_sql
    column = recipe.balance if request.values is None else None
    held_out_by = f"{recipe.test or ''}\n{recipe.val or ''}"
    if where is not None or column or sql.tables_read(project.tables, held_out_by):
        request.condition = Condition(project, where or "true", column, also_reads=held_out_by)
    _foresee(request, rules, where, column)
    return request, rules


def with_lists_read(recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Also gives what the reader of the files has to say."""
    notes: list[str] = []

    def read(listed: Path | IdList | None) -> IdList | None:
        return IdList(name=str(listed), ids=read_list(listed, notes.append)) if isinstance(listed, Path) else listed

    return recipe.model_copy(update={"listed": read(recipe.listed), "exclude": list(map(read, recipe.exclude))}), notes


def search(tables: Tables, recipe: Recipe, notes: list[str], among: sql.Candidates | None = None) -> Request:
    """The entries that a list and `find` give, or else `where`. The recipe's lists must have been read."""
    listed = _spelled(tables, recipe.listed) if isinstance(recipe.listed, IdList) else None
    exclusions = [_spelled(tables, one) for one in recipe.exclude if isinstance(one, IdList)]
    kept = {
        "listed": listed and _known_only(tables, listed),
        "exclude": [_known_only(tables, one) for one in exclusions],
    }
    recipe = recipe.model_copy(update=kept)
    request = Request(recipe, listed.ids if listed else [], recipe, notes)
    if recipe.searches_catalog:
        _search_catalog(tables, request, among)
    elif recipe.find_sql is not None:
        found = dict.fromkeys(
            uuid for uuids in conditions.episodes_where(tables, recipe.find_sql).values() for uuid in uuids
        )
        # An id that the release lacks stays, to be reported.
        narrowed = (one for one in request.entries if episode_in(one) in found or not tables.spelled.knows(one))
        request.entries = list(narrowed if listed else found)
        request.why_empty = f"No {'listed ' if listed else ''}episode meets {recipe.chosen_by['find']!r}."
    if _reads_the_home(tables, recipe):
        versions = {own.name: own.edition for own in tables_named(tables.queryable, names_in(recipe.sql))}
        request.matches = digest_value([sorted(request.entries), versions])
        request.earlier = recipe.grown_from(request.matches)
        if request.earlier:  # No draw from these matches alone gives this set, so further growth starts from it too.
            request.matches = digest_value([request.matches, request.earlier])
    if recipe.result and recipe.result.clip_ids:
        request.notes.append("The recipe was changed, so its conditions were tried again, on this home's tables.")
    request.notes += tables.notes
    request.why_empty = " ".join([request.why_empty, *request.notes, *sql.describe_gaps(request.gaps)])
    for exclusion in (one for one in exclusions if one.ids):
        _exclude(tables, request, exclusion)
    if recipe.balance:
        _find_values(tables, request, recipe.balance, among)
    return request


def _spelled(tables: Tables, listed: IdList) -> IdList:
    return listed.model_copy(update={"ids": list(dict.fromkeys(map(tables.spelled, listed.ids)))})


def _known_only(tables: Tables, listed: IdList) -> IdList:
    """Anything else in a list chooses nothing, and has no place in a recipe that is handed on."""
    known = (one for one in listed.ids if (tables.spelled.knows(one) and parse_id(one)) or re.fullmatch(SHARD, one))
    return listed.model_copy(update={"ids": list(known)})


def _reads_the_home(tables: Tables, recipe: Recipe) -> bool:
    words, found_by = names_in(recipe.sql), names_in(recipe.find_sql or "")
    return bool(
        recipe.searches_catalog
        or recipe.source
        or words & {"instructions", "state"}
        or tables_named(tables.queryable, words)
        or found_by & {"sample", *TABLES.keys() - {"manifest"}}
        or not is_steady(recipe.sql)
        or not all(map(is_local, recipe.where))
    )


def _search_catalog(tables: Tables, request: Request, among: sql.Candidates | None) -> None:
    condition = request.recipe.where_sql or "true"
    place = tables.address if isinstance(tables, FolderReader) else "the catalog"
    request.gaps = sql.count_gaps(tables, condition, among)
    request.why_empty = f"No usable clip in {place} meets {request.recipe.chosen_by.get('where', condition)!r}."
    if is_select(condition):
        request.entries = sql.selected_ids(tables, condition, among)
        return
    rows = conditions.clips_where(tables, condition, "clip_id", "usable", "split", among=among)
    request.entries = [clip_id for clip_id, usable, split in rows if usable and split != "excluded"]
    request.taken_out["gate"] = sum(not usable for _, usable, _ in rows)
    request.taken_out["split"] = len(rows) - len(request.entries) - request.taken_out["gate"]
    if rows and not request.entries:
        request.notes.append(f"{len(rows)} clips meet the condition, but are not usable or are excluded by the split.")


def _exclude(tables: Tables, request: Request, exclusion: IdList) -> None:
    shard_ids = {entry for entry in exclusion.ids if re.fullmatch(SHARD, entry)}
    ids = [entry for entry in exclusion.ids if entry not in shard_ids]
    request.excluded |= set(ids)
    kept = [entry for entry in request.entries if not request.excludes(entry)]
    name = Path(exclusion.name).name
    if ids:
        request.notes.append(f"Excluded {counted(len(exclusion.ids), 'id')} ({name}).")
    else:
        request.notes.append(f"Left out {some_of(sorted(shard_ids))}.")
    unknown = [entry for entry in ids if not tables.spelled.knows(entry)]
    if shard_ids:
        unknown += sorted(shard_ids - {row["shard_id"] for row in tables.all_rows("manifest")})
    if unknown:
        place = "the folder" if isinstance(tables, FolderReader) else "the release"
        request.notes.append(f"{len(unknown)} of those are not in {place}, and exclude nothing: {some_of(unknown)}.")
    if request.entries and not kept:
        request.why_empty = f"{name} excludes all that was chosen."
    request.entries = kept


def _find_values(tables: Tables, request: Request, column: str, among: sql.Candidates | None) -> None:
    """Of the balanced column, where they are known now. An entry that has none is left out."""
    cells = conditions.values_by_episode(tables, column)
    if cells is None and request.recipe.searches_catalog:
        cells = dict(conditions.clips_where(tables, "true", "clip_id", column, among=among))
    if cells is None:
        return
    request.values = {name: value for name, cell in cells.items() if (value := as_value(cell))}
    lacking = {one for one in request.entries if not request.value_of(one) and {one, episode_in(one)} & cells.keys()}
    episodes = {one for one in lacking if one == episode_in(one)}
    request.taken_out["no_value"] += len(lacking - episodes)
    _leave_out(request, lacking, episodes, f"no value in {column}")


def _foresee(request: Request, rules: Rules, where: str | None, column: str | None) -> None:
    """Leave out the episodes that cannot give a clip by what is known, so that they cost no download."""
    project, tables = rules.project, rules.project.tables

    def candidates() -> dict[str, str]:
        uuids = map(episode_in, request.entries)
        return {uuid: project.shard_ids[uuid] for uuid in uuids if uuid in project.shard_ids}

    def narrow(condition: str, cause: str) -> set[str]:
        known = candidates()
        hopeless = known.keys() - may_meet(tables, condition, known, lambda: rules.splits.possible(known, rules.split))
        _leave_out(request, {one for one in request.entries if episode_in(one) in hopeless}, hopeless, cause)
        return hopeless

    if where is not None:
        hopeless = narrow(where, "no clip that can meet the condition")
        request.gaps = sql.count_gaps(tables, where, episodes=hopeless) if hopeless else {}
    if column and (where is None or is_local(where)):
        narrow('"' + '"."'.join(column.split(".")) + '" IS NOT NULL', f"no value in {column}")
    for name, held in {"test": rules.splits.test, "val": rules.splits.val}.items():
        if held and not isinstance(held, BySplit) and request.entries and not held.may_hold(tables, candidates()):
            project.listener.say(
                f"Warning: --{name} holds out none of the episodes that were chosen. Check it, or raise its share."
            )


def _leave_out(request: Request, entries: set[str], episodes: set[str], cause: str) -> None:
    if not entries:
        return
    request.entries = [one for one in request.entries if one not in entries]
    if episodes:
        request.notes.append(f"Left out {counted(len(episodes), 'episode')} with {cause}.")
    if not request.entries:
        request.why_empty = f"All that was chosen has {cause}."
