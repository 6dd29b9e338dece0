"""A clip or an episode as a picture, an animation or a point cloud."""

from collections.abc import Callable

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.droid.fields import Fields, cloud_ply
from pointworld_assets.droid.ids import episode_of, parse_id
from pointworld_assets.droid.pictures import clip_png, clips_gif, contact_sheet
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.route import Route
from pointworld_assets.viewer.gallery import Sight, open_gallery
from pointworld_assets.workspace.errors import PointWorldError, UsageError

SUFFIXES = (".png", ".gif", ".ply")


def draw_preview(project: Project, text: str, suffix: str, warn: Callable[[str], None]) -> bytes:
    """Clips that were judged and are no longer on disk are fetched, and not kept."""
    if not parse_id(text):
        raise UsageError(
            f"{text!r} is not a clip id or an episode uuid, such as AUTOLab+0d4edc83+2023-10-21-19h-03m-59s."
        )
    gallery, chosen = open_gallery(project, text, None)
    sights = [gallery.look(one) for one in chosen[: 1 if suffix == ".ply" else None]]
    if absent := [sight for sight in sights if sight.is_absent and sight.row]:
        _fetch(project, absent)
    clips = [_captioned(sight, warn) for sight in sights]
    if suffix == ".gif":
        return clips_gif(clips)
    if suffix == ".ply":
        return cloud_ply(*clips[0])
    return clip_png(*clips[0]) if len(clips) == 1 else contact_sheet(clips) or b""


def _fetch(project: Project, sights: list[Sight]) -> None:
    """They are all of one episode."""
    shard = Shard(project, project.release.shard_of(episode_of(sights[0].id)))
    route, source = Route(project, f"preview of {sights[0].id}"), ClipSource(shard)
    with route.reserving(shard.id):
        route.supply(source, [sight.id for sight in sights])
        for sight in sights:
            sight.fields = source.fields(sight.id)
        route.release(shard.id)


def _captioned(sight: Sight, warn: Callable[[str], None]) -> tuple[str, Fields]:
    if not sight.fields:
        raise PointWorldError(
            f"{sight.lack}" + " It is not checked yet: `pointworld-assets run` does both." * sight.is_absent
        )
    if mark := "BLOCKED" if sight.blocked else "MISFIT" if sight.row.get("verdict") == "misfit" else "":
        warn(f"Warning: {sight.id} must not be used: {sight.blocked or sight.row['reason']}.")
    return f"{mark} {sight.id}".strip(), sight.fields
