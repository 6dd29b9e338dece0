"""Which clips a person wants to see."""

from pathlib import Path

from pointworld_assets.curation.reading import FolderReader
from pointworld_assets.droid.ids import Id, key_of, parse_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection, names_a_shard
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import describe_search
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.reading import Tables
from pointworld_assets.tables.sql import is_select, selected_ids
from pointworld_assets.viewer.sight import Gallery
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.text import some_of

_EVERY_CLIP = "SELECT clip_id FROM alignment"
_MISFITS = "--where \"SELECT clip_id FROM alignment WHERE verdict = 'misfit'\""


def open_gallery(project: Project, what: str | None, where: str | None) -> tuple[Gallery, list[str]]:
    """`what` is a clip, an episode, a shard or an output folder. An unfetched episode stands for itself."""
    parsed, gallery = parse_id(what or ""), Gallery(project)
    if what is None:
        chosen = _meeting(project.tables, where or _EVERY_CLIP)
    elif parsed:
        chosen = _named(gallery, parsed)
    elif FolderReader.is_at(Path(what)):
        folder = FolderReader(Path(what))
        gallery, chosen = Gallery(project, folder), list(folder.rows)
    elif names_a_shard(what):
        [shard_id] = Selection([what]).shard_ids(project)
        chosen = [clip.id for episode in Shard(project, shard_id).scan for clip in episode.clips]
        chosen = chosen or project.manifest.entry(shard_id).episodes
    else:
        raise UsageError(f"{what!r} is not a clip id, an episode uuid, a shard or an output folder on disk.")
    if what is not None and where is not None:
        chosen = list(filter(set(_meeting(project.tables, where)).__contains__, chosen))
    if not chosen:
        hint = f" `clips` has no rows of blocked shards; for those, try: {_MISFITS}" if where else ""
        raise PointWorldError(f"There is no clip to show. {describe_search(project)}{hint}")
    return gallery, chosen


def _named(gallery: Gallery, named: Id) -> list[str]:
    clip_ids = gallery.clips_of(named.episode)
    if not named.key:
        return clip_ids or [named.episode]
    if clip_ids and str(named) not in clip_ids:
        raise PointWorldError(
            f"Cannot find {named}: its episode has no such clip. It has {some_of(list(map(key_of, clip_ids)), 20)}."
        )
    return [str(named)]


def _meeting(tables: Tables, sql: str) -> list[str]:
    if not is_select(sql):
        return [clip_id for (clip_id,) in clips_where(tables, sql, "clip_id")]
    return [str(parsed) for text in selected_ids(tables, sql) if (parsed := parse_id(text))]
