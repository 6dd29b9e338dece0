"""Single episodes, fetched from Python. They are kept together as one subset of flows files."""

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.folder import FETCHED, SUBSET, Folder
from pointworld_assets.clips.places import FlowsFile
from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.datasets.choice import WITHHELD
from pointworld_assets.datasets.recipe import Recipe
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.datasets.writer import Part
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.ids import episode_in
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.engine.access import open_episode
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.prices import Price
from pointworld_assets.fetching.route import Route
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import format_bytes


class _FetchedEpisodes(Subset):
    """It chooses in one shard only. Of the others, it keeps the clips that are still there."""

    def __init__(self, project: Project, folder: Folder, uuid: str) -> None:
        held = {file.uuid for file in _files(folder) if file.uuid in project.shard_ids}
        super().__init__(project, Recipe.of(sorted({*held, uuid}), format="h5", allow_overlap=True))
        self._shard_id = project.release.shard_of(uuid)

    def expect(self, name: str) -> Part | Price:
        return super().expect(name) if name == self._shard_id else self._as_it_is(name)

    def choose(self, name: str) -> Part:
        return super().choose(name) if name == self._shard_id else self._as_it_is(name)

    def _as_it_is(self, shard_id: str) -> Part:
        verdict, uuids = self.verdict(shard_id), self._episodes(shard_id)
        rows = [row for row in self.out.rows(shard_id) if row["episode_uuid"] in uuids]
        return Part(shard_id, [r for r in rows if not (verdict and verdict.refusal(r["clip_id"], r["clip_digest"]))])


def fetch_episode(project: Project, uuid: str) -> Episode:
    """Open an episode behind a current verdict. It is downloaded and kept, unless its usable clips are on disk."""
    shard_id, out = project.release.shard_of(uuid), Folder(project.home.root / FETCHED, SUBSET)
    route = Route(project, out.root, out.root)
    if route.predict(shard_id) or not project.home.writable:
        with route.admitting(shard_id, [route.price_to_judge(shard_id, {uuid}, 0)]):
            judged = route.judge(shard_id, {uuid})
        if judged.refusal:
            raise BlockedError(f"Cannot fetch {uuid}: {WITHHELD}: {judged.refusal}")
        usable = judged.usable({uuid})
        if not project.home.writable:
            route.supply(ClipSource(judged.shard), dict.fromkeys(usable))
        if not project.home.writable or (usable and not ClipSource(judged.shard).missing(usable)):
            return open_episode(project, uuid)
    elif RESTORE not in Shard(project, shard_id).receipts and (path := out.root / f"{uuid}{FLOWS_SUFFIX}").exists():
        # The home lacks the shard's tables, and trusts the part that was judged when it was fetched.
        return Episode(path, hidden=Shard(project, shard_id).verdict.refused(out.clips(shard_id)))
    with project.home.lock("fetched-episodes"):
        report = _FetchedEpisodes(project, out, uuid).write(out.root)
    if uuid not in {file.uuid for file in _files(out)}:
        lack = next(item for item in report["missing"] if episode_in(item["id"]) in (uuid, shard_id))
        cause = ": ".join(filter(None, [lack["reason"], lack["detail"]]))
        raise (BlockedError if lack["reason"] == WITHHELD else PointWorldError)(f"Cannot fetch {uuid}: {cause}")
    return open_episode(project, uuid)


def survey_fetched(home: Home) -> dict[str, int]:
    files = _files(Folder(home.root / FETCHED, SUBSET))
    return {"episodes": len(files), "bytes": sum(file.path.stat().st_size for file in files)}


def describe_fetched(home: Home) -> list[str]:
    if not (held := survey_fetched(home))["episodes"]:
        return []
    return [
        f"{FETCHED}/ holds {held['episodes']} episodes that were fetched one by one ({format_bytes(held['bytes'])}). "
        "`evict` frees them with their shards."
    ]


def _files(folder: Folder) -> list[FlowsFile]:
    return [file for part in folder.parts() for file in folder.live_files(part) if isinstance(file, FlowsFile)]
