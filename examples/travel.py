"""A measurement: how far the points that move in a clip travel.

pointworld-assets run --all --measurements examples/travel.py
pointworld-assets subset --where "travel_m > 0.1" --out far
"""

import numpy as np

from pointworld_assets import measurement

MOVED_METRES = 0.01


@measurement(columns={"travel_m": "DOUBLE", "moved_points": "INTEGER"}, version=1)
def travel(clip):
    """The median path length, in metres, of the points that move and are valid in every frame."""
    lengths = []
    for camera in clip.cameras.values():
        valid = (camera.scene_visibility & camera.scene_depth_valid_mask).all(axis=0)
        tracks = camera.scene_flows[:, valid].astype(np.float32)
        # By the farthest that a point gets from its start: noise adds up along a path, even for a still one.
        moved = np.linalg.norm(tracks - tracks[0], axis=-1).max(axis=0) > MOVED_METRES
        lengths.append(np.linalg.norm(np.diff(tracks[:, moved], axis=0), axis=-1).sum(axis=0))
    paths = np.concatenate(lengths)
    return {"travel_m": np.median(paths) if len(paths) else 0.0, "moved_points": len(paths)}
