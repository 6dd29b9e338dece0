"""A clip or an episode as a picture, an animation or a point cloud."""

from collections.abc import Callable

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.droid.fields import Fields, cloud_ply
from pointworld_assets.droid.ids import episode_of, parse_id
from pointworld_assets.droid.pictures import clip_png, clips_gif, contact_sheet
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.route import Route
from pointworld_assets.viewer.gallery import ClipView, open_gallery
from pointworld_assets.workspace.errors import PointWorldError, UsageError

SUFFIXES = (".png", ".gif", ".ply")
_MARKS = {"misfit": "MISFIT", "dropped_frames": "DROPPED FRAMES"}


def draw_preview(project: Project, text: str, suffix: str, warn: Callable[[str], None]) -> bytes:
    """Clips that were judged and are no longer on disk are fetched, and not kept."""
    if not parse_id(project.tables.spelled(text)):
        raise UsageError(
            f"{text!r} is not a clip id or an episode uuid, such as AUTOLab+0d4edc83+2023-10-21-19h-03m-59s."
        )
    gallery, chosen = open_gallery(project, text, None)
    views = [gallery.look(one) for one in chosen[: 1 if suffix == ".ply" else None]]
    if absent := [view for view in views if view.is_absent and view.row]:
        _fetch(project, absent)
    clips = [_captioned(view, warn) for view in views]
    if suffix == ".gif":
        return clips_gif(clips)
    if suffix == ".ply":
        return cloud_ply(*clips[0])
    return clip_png(*clips[0]) if len(clips) == 1 else contact_sheet(clips) or b""


def _fetch(project: Project, views: list[ClipView]) -> None:
    """The clips are all of one episode."""
    shard = Shard(project, project.release.shard_of(episode_of(views[0].id)))
    route, source = Route(project, f"preview of {views[0].id}"), ClipSource(shard)
    with route.admitting(shard.id, [route.price(shard, {episode_of(views[0].id)}, downloads=True)]):
        route.supply(source, dict.fromkeys(view.id for view in views))
        for view in views:
            view.fields = source.fields(view.id)
        route.release(shard.id)


def _captioned(view: ClipView, warn: Callable[[str], None]) -> tuple[str, Fields]:
    if not view.fields:
        raise PointWorldError(
            f"{view.lack}" + " It is not checked yet: `pointworld-assets run` does both." * view.is_absent
        )
    mark = "BLOCKED" if view.blocked else _MARKS.get(view.row.get("verdict", ""), "")
    if mark:
        warn(f"Warning: {view.id} must not be used: {(view.blocked or view.row['reason']).rstrip('.')}.")
    return f"{mark} {view.id}".strip(), view.fields
