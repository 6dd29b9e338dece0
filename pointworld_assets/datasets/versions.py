"""The versions of what a recipe reads: noting them for a folder, and telling later what has changed."""

from collections.abc import Collection, Iterable
from functools import cached_property

from pointworld_assets.clips.folder import KINDS, Folder
from pointworld_assets.clips.known_folders import address_of, known_folders
from pointworld_assets.clips.reading import Reading, Source, store_reading, stored_reading
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.recipe import Recipe
from pointworld_assets.engine.history import report_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import spell_ranges
from pointworld_assets.engine.shard import Shard
from pointworld_assets.steps.clips import ClipsStep
from pointworld_assets.tables.foresight import may_meet
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.tables.sql import tables_read, versions_read
from pointworld_assets.tables.sql_text import names_in
from pointworld_assets.tables.user_table import tables_named, way_to_measure
from pointworld_assets.upgrade import reading_of
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import some_of


class Versions:
    """Of a home, as they are now. One serves all the folders that are looked at together."""

    def __init__(self, project: Project, shards: Iterable[Shard] = ()) -> None:
        """`shards` are those that the caller has opened already."""
        self._project = project
        self._shards = {shard.id: shard for shard in shards}

    def read(self, sql: str, among: Iterable[str] | None = (), by_labels: bool = False, finds: bool = False) -> Reading:
        """To be taken before the choice, so that a change in between counts.

        It searches `among` these shards, or with None the whole catalog. `finds` says that it searches the release.
        """
        reading = Reading(sql=sql, tables=self._editions(sql), searched_catalog=among is None, by_labels=by_labels)
        reading.episodes = self._episodes if finds else None
        reading.shards = self._of_shards(self._catalogued() if among is None else among, reading)
        return reading

    def store(self, folder: Folder, reading: Reading, shard_ids: Iterable[str]) -> None:
        """It adds what only the write has brought: the instructions, and the shards that it took clips from."""
        tables = self._editions(reading.sql) | reading.tables
        # Choosing again would take nothing from a shard that is blocked by now, so its present version serves.
        blocked = (one for one in reading.shards if one in self._project.entries and self._shard(one).verdict.blocked)
        shards = self._of_shards(shard_ids, reading) | reading.shards | self._of_shards(blocked, reading)
        store_reading(folder, reading.model_copy(update={"tables": tables, "shards": shards}))

    def of_folders(self, addresses: Collection[str]) -> dict[str, Source]:
        """The datasets that the home knows at these real addresses."""
        known = known_folders(self._project.home, *KINDS) if addresses else []
        reports = ((one, report_of(one)) for one in known if address_of(one) in addresses)
        return {
            address_of(one): Source(id=report.get("id"), reading=reading_of(one, report)) for one, report in reports
        }

    def why_changed(self, then: Reading) -> str | None:
        """In a sentence or two. The folders that it copied from are not looked at."""
        project = self._project
        # A table that was dropped has no newer values, so it does not count.
        editions = self._editions(then.sql)
        if tables := [name for name, edition in editions.items() if then.tables.get(name, edition) != edition]:
            outdated = self.why_outdated(then.sql, among=then.shards) if then.searched_catalog else None
            return f"Since it was chosen, the table {' and '.join(tables)} has changed. {outdated or ''}".strip()
        has_other_episodes = then.episodes and then.episodes != self._episodes
        if project.pinned and (has_other_episodes or then.shards.keys() - project.entries.keys()):
            return "Since it was chosen, the release has gained or lost episodes."
        now = self._of_shards(then.shards, then) if editions.keys() >= then.tables.keys() else {}
        if changed := [shard_id for shard_id, version in now.items() if then.shards[shard_id] != version]:
            return f"Since it was chosen, the clips, verdicts or values of {some_of(changed)} have changed."
        if then.searched_catalog and (new := self._of_shards(self._catalogued() - then.shards.keys(), then)):
            return f"Since it was chosen, the catalog has gained {some_of(list(new))}."
        return None

    def why_outdated(self, sql: str, where: str | None = None, among: Collection[str] | None = None) -> str | None:
        """Which shards to run, if the SQL would read values of a measurement's earlier version.

        Only shards count that are `among` these, and that may meet `where` whatever their values are.
        """
        project = self._project
        for own in tables_named(project.tables.own, names_in(sql)):
            shards = (self._shard(one) for one in project.tables.outdated_shards(own) if one in project.entries)
            old = {shard.id: shard for shard in shards if among is None or shard.id in among}
            if old and where:
                episodes = {uuid: shard.id for shard in old.values() for uuid in shard.entry.episodes}
                hopeful = {episodes[uuid] for uuid in may_meet(project.tables, where, episodes)}
                old = {shard_id: shard for shard_id, shard in old.items() if shard_id in hopeful}
            if old:
                advice = way_to_measure(project.home, own, _commands_to_run(old.values()))
                return f"In {some_of(list(old))}, {own.name} is not of version {own.version}. {advice}"
        return None

    def why_outdated_for(self, recipe: Recipe) -> str | None:
        """Its splits do not count, nor a condition on candidates: those are measured first."""
        among = self._project.entries.keys() - recipe.excluded_shards
        if recipe.searches_catalog:
            return self.why_outdated(f"{recipe.where_sql}\n{recipe.balance or ''}", recipe.where_sql, among)
        return self.why_outdated(recipe.find_sql or "", among=among)

    def why_outdated_for_any(self, conditions: Iterable[str]) -> str | None:
        return next(filter(None, (self.why_outdated(condition, condition) for condition in conditions)), None)

    def reads_shards(self, sql: str) -> bool:
        """Whether it names a table that is stored by shard."""
        measurements = {name for name, own in self._project.tables.own.items() if own.kind == "measurement"}
        return not (measurements | TABLES.keys() - {"manifest"}).isdisjoint(tables_read(self._project.tables, sql))

    def _editions(self, sql: str) -> dict[str, str]:
        return versions_read(self._project.tables, sql, with_rows=False)

    def _of_shards(self, shard_ids: Iterable[str], reading: Reading) -> dict[str, str]:
        """Of those that the gate has judged. Evicting a shard, or fetching it again, does not change its version."""
        versions, step = {}, ClipsStep.name if reading.by_labels else GATE
        measured = [own.name for own in tables_named(self._project.tables.own, names_in(reading.sql))]
        for shard in (self._shard(one) for one in sorted(shard_ids) if one in self._project.entries):
            if step in shard.receipts:
                made = [shard.receipts[name].version for name in (step, *measured) if name in shard.receipts]
                versions[shard.id] = digest_value([shard.flows_version, shard.verdict.blocked, made])[:16]
        return versions

    @cached_property
    def _episodes(self) -> str:
        return digest_value(sorted(self._project.shard_ids))

    def _catalogued(self) -> set[str]:
        return {path.stem for path in self._project.home.table_files(ClipsStep.name)}

    def _shard(self, shard_id: str) -> Shard:
        if shard_id not in self._shards:
            self._shards[shard_id] = Shard(self._project, shard_id)
        return self._shards[shard_id]


def reading_of_replay(folder: Folder, reading: Reading, defined: bool) -> Reading:
    """Writing a folder's own clips again does not make their choice any newer. A file that lists them is the choice."""
    earlier = None if defined else stored_reading(folder)
    return earlier if earlier and earlier.sql == reading.sql else Reading(folders=reading.folders)


def refuse_outdated(why: str | None) -> None:
    if why:
        raise PointWorldError(f"The clips would be chosen by outdated values. {why}")


def _commands_to_run(shards: Collection[Shard]) -> str:
    """They leave an evicted shard evicted."""
    by_flags = {
        "": [shard.id for shard in shards if not shard.evicted],
        " --keep tables": [shard.id for shard in shards if shard.evicted],
    }
    return " and ".join(f"`pointworld-assets run {spell_ranges(ids)}{flags}`" for flags, ids in by_flags.items() if ids)
