"""The versions of what a recipe reads: noting them for a folder, and telling later what has changed."""

from collections.abc import Collection, Iterable

from pointworld_assets.clips.folder import KINDS
from pointworld_assets.clips.known_folders import address_of, known_folders
from pointworld_assets.clips.reading import Reading
from pointworld_assets.clips.stored import GATE
from pointworld_assets.engine.history import report_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import spell_ranges
from pointworld_assets.engine.shard import Shard
from pointworld_assets.steps.clips import ClipsStep
from pointworld_assets.tables.foresight import may_meet
from pointworld_assets.tables.sql import names_in, versions_read
from pointworld_assets.tables.user_table import tables_named, way_to_measure
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import some_of


class Versions:
    """Of a home, as they are now. One serves all the folders that are looked at together."""

    def __init__(self, project: Project, shards: Iterable[Shard] = ()) -> None:
        """`shards` are those that the caller has opened already."""
        self._project = project
        self._shards = {shard.id: shard for shard in shards}

    def read(self, sql: str, searches_catalog: bool = False, by_labels: bool = False) -> Reading:
        """To be taken before the choice, so that a change in between counts."""
        project = self._project
        return Reading(
            sql=sql,
            tables=versions_read(project.tables, sql, with_rows=False),
            rows=versions_read(project.tables, sql) if searches_catalog else {},
            searched_catalog=searches_catalog,
            by_labels=by_labels,
            shards=self.of_shards(self._catalogued() if searches_catalog else (), by_labels),
        )

    def of_folders(self, addresses: Collection[str]) -> dict[str, str | None]:
        """The ids of the datasets that the home knows at these real addresses."""
        known = known_folders(self._project.home, *KINDS) if addresses else []
        return {address_of(one): report_of(one).get("id") for one in known if address_of(one) in addresses}

    def of_shards(self, shard_ids: Iterable[str], by_labels: bool = False) -> dict[str, str]:
        """Of those that the gate has judged. Evicting a shard, or fetching it again, does not change its version."""
        versions = {}
        for shard in (self._shard(one) for one in shard_ids if one in self._project.entries):
            if receipt := shard.receipts.get(ClipsStep.name if by_labels else GATE):
                versions[shard.id] = digest_value([shard.flows_version, receipt.version, shard.verdict.blocked])[:16]
        return versions

    def changed_tables(self, then: Reading) -> list[str]:
        """One that was dropped has no newer values, so it does not count."""
        tables = self._project.tables
        editions = versions_read(tables, then.sql, with_rows=False)
        rows = versions_read(tables, then.sql) if then.rows else {}
        return [
            name
            for name, edition in editions.items()
            if then.tables.get(name, edition) != edition or then.rows.get(name) != rows.get(name)
        ]

    def why_changed(self, then: Reading) -> str | None:
        """In a sentence or two. The folders that it copied from are not looked at."""
        if tables := self.changed_tables(then):
            outdated = self.why_outdated(then.sql, among=then.shards) if then.searched_catalog else None
            return f"Since it was chosen, the table {' and '.join(tables)} has changed. {outdated or ''}".strip()
        now = self.of_shards(then.shards, then.by_labels)
        if changed := [shard_id for shard_id, version in now.items() if then.shards[shard_id] != version]:
            return f"Since it was chosen, the clips or verdicts of {some_of(changed)} have changed."
        if then.searched_catalog and (new := self.of_shards(sorted(self._catalogued() - then.shards.keys()))):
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

    def require_current(self, sql: str, where: str | None = None, among: Collection[str] | None = None) -> None:
        if outdated := self.why_outdated(sql, where, among):
            raise PointWorldError(f"The clips would be chosen by outdated values. {outdated}")

    def _catalogued(self) -> set[str]:
        return {path.stem for path in self._project.home.table_files(ClipsStep.name)}

    def _shard(self, shard_id: str) -> Shard:
        if shard_id not in self._shards:
            self._shards[shard_id] = Shard(self._project, shard_id)
        return self._shards[shard_id]


def _commands_to_run(shards: Collection[Shard]) -> str:
    """They leave an evicted shard evicted."""
    by_flags = {
        "": [shard.id for shard in shards if not shard.evicted],
        " --keep tables": [shard.id for shard in shards if shard.evicted],
    }
    return " and ".join(f"`pointworld-assets run {spell_ranges(ids)}{flags}`" for flags, ids in by_flags.items() if ids)
