"""The random changes that training makes to a scene."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import squared_lengths
from pointworld_assets.training.draws import uniform
from pointworld_assets.training.gripper import turn_about_z

Floats = NDArray[np.float32]
_MOST_SPHERES = 3
_SPHERE_RADII = (0.1, 0.5)
_CLEARANCE = 0.15
"""In metres. No sphere comes nearer to the gripper in any frame, so the contact is never cut out."""
_SCALES = (0.9, 1.1)
_CONTRASTS, _MOST_TINT, _MOST_NOISE = (0.8, 1.2), 0.05, 0.02


class Change(NamedTuple):
    """Of a centred scene: x is mirrored first, and then it is turned about z and scaled."""

    mirrors: bool = False
    angle: float = 0
    scale: float = 1

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Change":
        """Any turn follows, so mirroring y would give the same scenes as mirroring x."""
        [mirror] = uniform(rng, 0, 1, 1)
        [angle] = uniform(rng, -np.pi, np.pi, 1)
        [scale] = uniform(rng, *_SCALES, 1)
        return cls(bool(mirror < 0.5), float(angle), float(scale))

    @property
    def of_directions(self) -> NDArray[np.float64]:
        return turn_about_z(self.angle) * (-1 if self.mirrors else 1, 1, 1)

    def of_quaternions(self, quaternions: NDArray[Any]) -> NDArray[np.float64]:
        """For x y z w of the flange. The gripper is its own mirror image, so a mirrored one still has a rotation."""
        x, y, z, w = (quaternions * ((1, -1, -1, 1) if self.mirrors else 1)).T
        cos, sin = np.cos(self.angle / 2), np.sin(self.angle / 2)
        return np.stack([cos * x - sin * y, cos * y + sin * x, cos * z + sin * w, cos * w - sin * z], axis=-1)


def outside_spheres(points: Floats, robot: Floats, rng: np.random.Generator) -> NDArray[np.bool_]:
    """The points that stay when up to three spheres around some of them are cut out. At least half do."""
    kept = np.ones(len(points), bool)
    count = int(uniform(rng, 0, _MOST_SPHERES + 1, 1)[0]) if len(points) else 0
    centres = points[uniform(rng, 0, len(points), count).astype(np.intp)]
    for centre, radius in zip(centres, uniform(rng, *_SPHERE_RADII, count), strict=True):
        room = np.sqrt(squared_lengths(robot - centre).min()) - _CLEARANCE
        if room > 0:
            rest = kept & (squared_lengths(points - centre) > float(min(radius, room)) ** 2)
            kept = rest if 2 * np.count_nonzero(rest) >= len(points) else kept
    return kept


def jittered(colours: Floats, rng: np.random.Generator) -> Floats:
    """From 0 to 1, with another contrast and tint, and some noise on each point."""
    [contrast], tint = uniform(rng, *_CONTRASTS, 1), uniform(rng, -_MOST_TINT, _MOST_TINT, 3)
    noise = uniform(rng, -_MOST_NOISE, _MOST_NOISE, colours.size).reshape(colours.shape)
    return np.asarray(((colours - 0.5) * contrast + 0.5 + tint + noise).clip(0, 1), np.float32)
