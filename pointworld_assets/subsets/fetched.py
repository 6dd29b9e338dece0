"""Single episodes, fetched from Python. They are kept together as one subset of flows files."""

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import FETCHED, SUBSET, Folder
from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.route import Route
from pointworld_assets.subsets.choice import WITHHELD
from pointworld_assets.subsets.part import SubsetFacts
from pointworld_assets.subsets.request import IN_PYTHON, Request
from pointworld_assets.subsets.subset_writer import HomeSubset
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from pointworld_assets.workspace.home import Home, Receipt
from pointworld_assets.workspace.text import format_bytes


def fetch_episode(project: Project, uuid: str) -> None:
    """Raises unless some of its clips are then on disk, behind a current verdict."""
    shard_id, out = project.release.shard_of(uuid), Folder(project.home.root / FETCHED, SUBSET)
    route = Route(project, out)
    if route.predict(shard_id, {uuid}):
        with route.reserving(shard_id):
            judged = route.judge(shard_id, {uuid})
        if judged.refusal:
            raise BlockedError(f"Cannot fetch {uuid}: {WITHHELD}: {judged.refusal}")
        if (usable := judged.usable({uuid})) and not ClipSource(judged.shard).missing(usable):
            return
    with project.home.lock("fetched-episodes"):
        parts = [receipt.facts_as(SubsetFacts) for receipt in _parts(out)]
        withheld = (item["id"] for part in parts for item in part.missing if item["reason"] == WITHHELD)
        earlier = map(episode_in, [*withheld, *(clip_id for part in parts for clip_id in part.clips)])
        report = HomeSubset(project, Request(sorted({*earlier, uuid}), {"list": IN_PYTHON}), "h5").write(out.root)
    if uuid not in map(episode_of, out.clips(shard_id)):
        lack = next(item for item in report["missing"] if episode_in(item["id"]) in (uuid, shard_id))
        cause = ": ".join(filter(None, [lack["reason"], lack["detail"]]))
        raise (BlockedError if lack["reason"] == WITHHELD else PointWorldError)(f"Cannot fetch {uuid}: {cause}")


def survey_fetched(home: Home) -> dict[str, int]:
    parts = _parts(Folder(home.root / FETCHED, SUBSET))
    return {"episodes": sum(len(part.outputs) for part in parts), "bytes": sum(part.size for part in parts)}


def describe_fetched(home: Home) -> str | None:
    if not (held := survey_fetched(home))["episodes"]:
        return None
    return (
        f"{FETCHED}/ holds {held['episodes']} episodes that were fetched one by one ({format_bytes(held['bytes'])}). "
        "`evict` frees them with their shards."
    )


def _parts(out: Folder) -> list[Receipt]:
    return list(filter(None, out.parts().values()))
