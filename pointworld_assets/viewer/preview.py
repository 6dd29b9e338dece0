"""A clip or an episode as a picture, an animation or a point cloud."""

from collections.abc import Callable

from pointworld_assets.droid.cloud import cloud_ply
from pointworld_assets.droid.fields import Fields
from pointworld_assets.droid.ids import episode_of, parse_id
from pointworld_assets.droid.pictures import clip_png, clips_gif, contact_sheet
from pointworld_assets.engine.fetching import Fetcher
from pointworld_assets.engine.project import Project
from pointworld_assets.viewer.playlist import open_gallery
from pointworld_assets.viewer.sight import Gallery
from pointworld_assets.workspace.errors import PointWorldError, UsageError

SUFFIXES = (".png", ".gif", ".ply")


def draw_preview(project: Project, text: str, suffix: str, warn: Callable[[str], None]) -> bytes:
    """Clips that were judged and are no longer on disk are fetched, and not kept."""
    if not parse_id(text):
        raise UsageError(
            f"{text!r} is not a clip id or an episode uuid, such as AUTOLab+0d4edc83+2023-10-21-19h-03m-59s."
        )
    gallery, chosen = open_gallery(project, text, None)
    with Fetcher(project) as fetcher:
        clips = [_captioned(gallery, fetcher, one, warn) for one in chosen[: 1 if suffix == ".ply" else None]]
    if suffix == ".gif":
        return clips_gif(clips)
    if suffix == ".ply":
        return cloud_ply(*clips[0])
    return clip_png(*clips[0]) if len(clips) == 1 else contact_sheet(clips) or b""


def _captioned(gallery: Gallery, fetcher: Fetcher, clip_id: str, warn: Callable[[str], None]) -> tuple[str, Fields]:
    sight = gallery.look(clip_id)
    if not sight.fields and sight.is_absent and sight.row:
        shard_id = gallery.project.release.shard_of(episode_of(clip_id))
        fetcher.want(shard_id, [clip_id])
        sight.fields = fetcher.source(shard_id).fields(clip_id)
    if not sight.fields:
        raise PointWorldError(
            f"{sight.lack}" + " It is not checked yet: `pointworld-assets run` does both." * sight.is_absent
        )
    if mark := "BLOCKED" if sight.blocked else "MISFIT" if sight.row.get("verdict") == "misfit" else "":
        warn(f"Warning: {clip_id} must not be used: {sight.blocked or sight.row['reason']}.")
    return f"{mark} {clip_id}".strip(), sight.fields
