"""Which clips a person wants to see, and all that can be shown of each. Nothing here fetches."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.clips.clip_source import ClipSource, NotOnDiskError
from pointworld_assets.clips.folder import SUBSET
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.droid.annotations import local_file
from pointworld_assets.droid.fields import Fields
from pointworld_assets.droid.flows import read_fields
from pointworld_assets.droid.gate import expected_rows
from pointworld_assets.droid.ids import Id, clip_order, episode_in, episode_of, key_of, parse_id
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.recording import read_recording
from pointworld_assets.droid.scan import ClipScan, EpisodeScan
from pointworld_assets.droid.trajectories import trajectory_name
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.launching import parts_complete
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection, names_a_shard
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import describe_search
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit
from pointworld_assets.tables.sql import as_candidates, query, selected_ids
from pointworld_assets.tables.sql_text import is_select, literal
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.transfer.sources import abilities_of
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError, explain
from pointworld_assets.workspace.text import some_of

_EVERY_CLIP = "SELECT clip_id FROM alignment"


class Fit(NamedTuple):
    recorded: NDArray[np.float32]
    """The recording's joints."""
    rows: list[int]
    """Where the clip's frames belong."""
    joints: NDArray[np.float32]


@dataclass
class ClipView:
    id: str
    """Of a clip, or of an episode whose clips are not known yet."""
    row: Row = field(default_factory=dict)
    """As in `clips` and `alignment`, as far as that is known."""
    blocked: str | None = None
    fields: Fields | None = None
    lack: str | None = None
    """Why there are no fields."""
    is_absent: bool = False
    can_fetch: bool = False
    instructions: list[str] | None = None
    measures: dict[str, object] = field(default_factory=dict)
    fit: Fit | None = None


class Gallery:
    """A home's clips, or with `folder` a subset's, and what the home knows of them."""

    def __init__(self, project: Project, folder: FolderReader | None = None) -> None:
        self.project = project
        self._folder = folder

    def clips_of(self, uuid: str) -> list[str]:
        """The episode's clips that the gate has seen, or else that a subset holds."""
        if self._folder and uuid not in self.project.shard_ids:
            return [clip_id for clip_id in self._folder.rows if episode_of(clip_id) == uuid]
        shard = Shard(self.project, self.project.release.shard_of(uuid))
        if scanned := shard.scanned_episodes.get(uuid):
            return [clip.id for clip in scanned.clips]
        held = (folder.clips(shard.id) for folder in known_folders(shard.home, SUBSET))
        return sorted(
            {clip_id for clip_ids in held for clip_id in clip_ids if episode_of(clip_id) == uuid}, key=clip_order
        )

    def look(self, published_id: str) -> ClipView:
        project, shown = self.project.renewed(), ClipView(published_id)  # Afresh: runs may have ended.
        uuid = episode_in(published_id)
        shard_id = project.shard_ids.get(uuid)
        shard = Shard(project, shard_id) if shard_id else None
        try:
            if self._folder:
                shown.row = dict(self._folder.rows[published_id])
                shown.instructions = shown.row["instruction_list"] or None
            if shard:
                self._add_what_is_known(shard, shown)
            if self._folder:
                shown.fields = read_fields(self._folder.episode(uuid).clip(key_of(published_id)))
            else:
                shown.fields = _fields(shard or Shard(project, project.release.shard_of(uuid)), shown)
        except (PointWorldError, OSError) as error:
            shown.lack = explain(error)
            shown.is_absent = isinstance(error, NotOnDiskError)
            if shown.is_absent and shard:
                obstacle = _why_no_fetch(shard, shown)
                shown.can_fetch, shown.lack = not obstacle, f"{shown.lack} {obstacle}".strip()
        return shown

    def _add_what_is_known(self, shard: Shard, shown: ClipView) -> None:
        project, uuid = self.project, episode_in(shown.id)
        shown.blocked = shard.verdict.why_withheld
        if project.settings.annotations != "none" and local_file(project.settings.annotations):
            with suppress(PointWorldError):
                project.tables.prepare(["instructions"])
        if project.tables.instructions:
            shown.instructions = project.tables.instructions.get(uuid.lower(), [])
        episode, clip = shard.scanned_episodes.get(uuid), shard.scanned_clips.get(shown.id)
        if episode and episode.problem and not self._folder:
            raise PointWorldError(f"{uuid} has no clips: {episode.problem}.")
        if not episode or not clip:
            return
        shown.row |= {"task": episode.task, "contract_problem": clip.contract_problem}
        if shard.verdict.has_rows:
            shown.row |= next(row for row in shard.table(GATE) if row["clip_id"] == clip.id)
        of_views = {f"{name} ({view.serial})": value for view in clip.views for name, value in view.measures.items()}
        shown.measures = {**_user_values(shard.project.tables, clip.id), **clip.measures, **of_views}
        shown.fit = _fit(shard, episode, clip, shown.row.get("trajectory_rows"))


def _why_no_fetch(shard: Shard, shown: ClipView) -> str:
    split, verdict = shard.project.split_on_disk, shown.row.get("verdict")
    if not shard.home.writable:
        return "You may only read this home."
    if shown.blocked or (verdict and not allows_export(verdict, shard.settings)):
        return "The gate withholds it, so it is not kept; `pointworld-assets preview` fetches and draws it."
    if verdict and split and split.label(shown.id) == "excluded":
        return "SPLIT excludes it, so it is not kept; `pointworld-assets preview` fetches and draws it."
    if abilities_of(shard.settings.source).on_disk and not parts_complete(shard):
        return "Its package is not in SOURCE."
    return ""


def _fields(shard: Shard, shown: ClipView) -> Fields:
    source = ClipSource(shard)
    if problem := shown.row.get("contract_problem"):
        raise PointWorldError(f"{shown.id} is not usable, and cannot be drawn: {problem}.")
    if shown.id == episode_in(shown.id):
        raise NotOnDiskError(f"{shown.id} is not on disk. {source.cost}")
    return source.fields(shown.id)


def _user_values(tables: Tables, clip_id: str) -> dict[str, object]:
    values: dict[str, object] = {}
    for own in (own for own in tables.own.values() if own.kind != "reviews"):
        key = clip_id if own.key == "clip_id" else episode_of(clip_id)
        names, rows = query(tables, f'SELECT * EXCLUDE {own.key} FROM "{own.name}" WHERE {own.key} = {literal(key)}')
        values |= dict(zip(names, rows[0], strict=True)) if rows else {}
    return values


def _fit(shard: Shard, episode: EpisodeScan, clip: ClipScan, rows: list[int] | None) -> Fit | None:
    """None if the recording is not at hand."""
    trajectories, name, own = shard.project.trajectories, trajectory_name(episode.scene_path), clip.for_gate()
    if not name or trajectories.disabled or own.joints is None:
        return None
    try:
        recording = read_recording(trajectories.local_path(name))
    except DamagedError:
        return None
    every = [one.for_gate() for one in episode.clips]
    rows = rows or expected_rows(own, every, episode.timestamps, recording, shard.settings.max_stride)
    return Fit(recording.joints, rows, own.joints)


def open_gallery(project: Project, what: str | None, where: str | None) -> tuple[Gallery, list[str]]:
    """`what` is a clip, an episode, a shard or an output folder. An unfetched episode stands for itself."""
    parsed, gallery = parse_id(project.tables.spelled(what or "")), Gallery(project)
    folder = None
    if what is None:
        chosen = _meeting(project, where or _EVERY_CLIP)
    elif FolderReader.is_at(Path(what)):
        folder = FolderReader(Path(what), project)
        gallery, chosen = Gallery(project, folder), list(folder.rows)
    elif parsed:
        chosen = _named(gallery, parsed)
    elif names_a_shard(what):
        [shard_id] = Selection([what]).shard_ids(project)
        chosen = list(Shard(project, shard_id).scanned_clips) or project.manifest.entry(shard_id).episodes
    else:
        raise UsageError(f"{what!r} is not a clip id, an episode uuid, a shard or an output folder on disk.")
    if what is not None and where is not None:
        places = {one: place for place, one in enumerate(_meeting(project, where, folder))}
        found = {one: places.get(one, places.get(episode_in(one))) for one in chosen}
        chosen = sorted((one for one in chosen if found[one] is not None), key=lambda one: found[one] or 0)
    if not chosen:
        also = " The clips of blocked shards were tried too." if where and not (folder or is_select(where)) else ""
        raise PointWorldError(f"There is no clip to show. {describe_search(project)}{also}")
    return gallery, _as_clips(project, chosen)


def _as_clips(project: Project, chosen: list[str]) -> list[str]:
    """With each episode that the gate has judged as its clips."""
    episodes = {one for one in chosen if one == episode_in(one)}
    clip_ids = defaultdict(list)
    for uuid, clip_id in query(project.tables, "SELECT episode_uuid, clip_id FROM alignment")[1] if episodes else ():
        if uuid in episodes:
            clip_ids[uuid].append(clip_id)
    return list(
        dict.fromkeys(clip for one in chosen for clip in sorted(clip_ids.get(one, ()), key=clip_order) or [one])
    )


def _named(gallery: Gallery, named: Id) -> list[str]:
    clip_ids = gallery.clips_of(named.episode)
    if not named.key:
        return clip_ids or [named.episode]
    if clip_ids and str(named) not in clip_ids:
        raise PointWorldError(
            f"Cannot find {named}: its episode has no such clip. It has {some_of(list(map(key_of, clip_ids)), 20)}."
        )
    return [str(named)]


def _meeting(project: Project, sql: str, folder: FolderReader | None = None) -> list[str]:
    """In a SELECT's own order. A condition is also tried on the clips of blocked shards, which `clips` lacks."""
    tables = project.tables
    if is_select(sql):
        return list(filter(parse_id, selected_ids(tables, sql)))
    if folder:
        stored, rows = {}, defaultdict(list)
        for row in folder.rows.values():
            rows[row["shard_id"] or "unknown"].append(row)
    else:
        stored, rows = {path.stem: path for path in tables.files("clips")}, defaultdict(list)
        for shard_id in ({path.stem for path in tables.files(GATE)} - stored.keys()) & project.entries.keys():
            if (shard := Shard(project, shard_id)).verdict.covers_scan:
                split = project.split_on_disk or EpisodeSplit(0)
                clips = clip_rows(shard, shard.entry.episodes, shard.table(GATE), split)
                rows[shard_id] = [row | {"usable": False} for row in clips]
    with as_candidates(rows.items()) as others:
        return [clip_id for (clip_id,) in clips_where(tables, sql, "clip_id", among=stored | others)]
