"""Pictures of clips and of the catalog."""

import io
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pointworld_assets.droid.fields import HEIGHT, WIDTH, Fields, by_camera, moving_tracks, project
from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.workspace.images import decode_image

_DRAWN_TRACKS = 40
_CAPTION = 18
_PAPER, _INK = (24, 27, 36), (232, 234, 240)
_COLOURS = {
    "fits": "#3fb984",
    "jitter": "#4c9be8",
    "unverified": "#e8b339",
    "dropped_frames": "#e07b39",
    "misfit": "#e5534b",
    "blocked": "#8b6bb8",
}
_font = cache(ImageFont.load_default)


def clip_png(clip_id: str, fields: Fields) -> bytes:
    """Each camera's first frame, with the moving tracks drawn on."""
    tiles = [_tile(view, f"{clip_id}  {name}", 2) for name, view in by_camera(fields).items()]
    return _encode(_grid(tiles, len(tiles)), "PNG")


def clips_gif(clips: Iterable[tuple[str, Fields]]) -> bytes:
    """The tracks growing frame by frame, with the points moving along: one clip after another."""
    frames: list[Image.Image] = []
    for caption, fields in clips:
        views = by_camera(fields).values()
        frames += (
            _grid([_tile(view, f"{caption}  frame {t}", 2, until=t) for view in views], len(views))
            for t in range(FRAMES)
        )
    return _encode(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=140, loop=0)


def contact_sheet(clips: Iterable[tuple[str, Fields]]) -> bytes | None:
    tiles = [_tile(next(iter(by_camera(fields).values())), clip_id, 1) for clip_id, fields in clips]
    if not tiles:
        return None
    # A palette keeps it small: it is stored in Dagster's event log for every shard.
    return _encode(_grid(tiles, 3).quantize(256, Image.Quantize.FASTOCTREE), "PNG", compress_level=3)


def coverage_chart(coverage: Mapping[str, Mapping[str, int]]) -> bytes:
    """A bar per lab, of clips by verdict. `blocked` counts the other clips of blocked shards."""
    left, span, pitch = 110, 540, 26
    image = Image.new("RGB", (left + span + 70, pitch * len(coverage) + 52), _PAPER)
    draw, font = ImageDraw.Draw(image), _font(13)
    x = float(left)
    for verdict, colour in _COLOURS.items():
        draw.rectangle((x, 14, x + 11, 25), colour)
        draw.text((x + 17, 12), verdict, _INK, font)
        x += 42 + draw.textlength(verdict, font)
    longest = max([1, *(sum(counts.values()) for counts in coverage.values())])
    for n, (lab, counts) in enumerate(sorted(coverage.items())):
        top, x = 42 + pitch * n, float(left)
        draw.text((left - 10, top + 2), lab[:13], _INK, font, anchor="ra")
        for verdict, colour in _COLOURS.items():
            if count := counts.get(verdict):
                draw.rectangle((x, top, x + span * count / longest, top + 18), colour)
                x += span * count / longest
        draw.text((x + 8, top + 2), f"{sum(counts.values()):,}", _INK, font)
    return _encode(image, "PNG")


def _tile(view: Fields, caption: str, scale: int, until: int | None = None) -> Image.Image:
    tile = Image.new("RGB", (WIDTH * scale, HEIGHT * scale + _CAPTION), _PAPER)
    tile.paste(Image.fromarray(decode_image(view["initial_rgb"])).resize((WIDTH * scale, HEIGHT * scale)))
    draw = ImageDraw.Draw(tile)
    flows, valid = view["scene_flows"], view["scene_visibility"] & view["scene_depth_valid_mask"]
    moving = np.flatnonzero(moving_tracks(flows) & valid[0] & valid[-1])
    if until is not None:
        pixels, seen = _pixels(view, moving, scale)
        for (x, y), colour in zip(
            pixels[until][seen[until]], view["scene_colors"][until, moving][seen[until]], strict=True
        ):
            draw.rectangle((x - 1, y - 1, x + 1, y + 1), tuple(colour.tolist()))
    drawn = moving[:: len(moving) // _DRAWN_TRACKS + 1]
    pixels, seen = _pixels(view, drawn, scale)
    seen &= valid[:, drawn]
    for t in range(FRAMES - 1 if until is None else until):
        for track in np.flatnonzero(seen[t] & seen[t + 1]):
            draw.line(pixels[t : t + 2, track].ravel().tolist(), (255, 235 - 20 * t, 40 + 18 * t))
    draw.rectangle((0, HEIGHT * scale, tile.width, tile.height), _PAPER)
    draw.text((4, HEIGHT * scale + 2), caption, _INK, _font(11))
    return tile


def _pixels(view: Fields, tracks: NDArray[Any], scale: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    projected = project(view["scene_flows"][:, tracks], view["extrinsic"], view["intrinsic"])
    near = (projected[..., 2] > 0) & (np.abs(projected[..., :2]) < 4 * WIDTH).all(axis=-1)
    return projected[..., :2] * scale, near


def _grid(tiles: list[Image.Image], columns: int) -> Image.Image:
    width, height = tiles[0].size
    columns = min(columns, len(tiles))
    sheet = Image.new("RGB", (width * columns, height * -(-len(tiles) // columns)), _PAPER)
    for n, tile in enumerate(tiles):
        sheet.paste(tile, (width * (n % columns), height * (n // columns)))
    return sheet


def _encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()
