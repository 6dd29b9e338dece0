"""PointWorld-DROID as verified, searchable, versioned, training-ready data.

The names in `__all__` are the public API. Each is imported on first use, and none loads dagster until it is called.
`PointWorldResource` is public too. It does load dagster, so `import *` leaves it out.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pointworld_assets.workspace.install import is_light, needs_full_install

if TYPE_CHECKING:
    from pointworld_assets.dataset import Dataset
    from pointworld_assets.droid.calibration import Calibration
    from pointworld_assets.droid.flows import Camera, Clip, Episode
    from pointworld_assets.orchestration.guest import build_definitions
    from pointworld_assets.orchestration.resource import PointWorldResource as PointWorldResource
    from pointworld_assets.training.batches import SamplePoints, stack
    from pointworld_assets.training.clip_dataset import ClipDataset
    from pointworld_assets.training.gripper import GripperPoints
    from pointworld_assets.training.loader import ClipLoader
    from pointworld_assets.training.model_inputs import ModelInputs
    from pointworld_assets.training.scoring import score
    from pointworld_assets.user_tables.measurements import measurement
    from pointworld_assets.workspace.errors import BlockedError, DamagedError, PointWorldError, UsageError

__all__ = [
    "BlockedError",
    "Calibration",
    "Camera",
    "Clip",
    "ClipDataset",
    "ClipLoader",
    "DamagedError",
    "Dataset",
    "Episode",
    "GripperPoints",
    "ModelInputs",
    "PointWorldError",
    "SamplePoints",
    "UsageError",
    "build_definitions",
    "measurement",
    "score",
    "stack",
]

_MODULES = {
    "dataset": ("Dataset",),
    "droid.calibration": ("Calibration",),
    "droid.flows": ("Camera", "Clip", "Episode"),
    "orchestration.guest": ("build_definitions",),
    "orchestration.resource": ("PointWorldResource",),
    "user_tables.measurements": ("measurement",),
    "training.batches": ("SamplePoints", "stack"),
    "training.clip_dataset": ("ClipDataset",),
    "training.gripper": ("GripperPoints",),
    "training.loader": ("ClipLoader",),
    "training.model_inputs": ("ModelInputs",),
    "training.scoring": ("score",),
    "workspace.errors": ("BlockedError", "DamagedError", "PointWorldError", "UsageError"),
}
_LIGHT = [name for module, names in _MODULES.items() if module.startswith(("training", "workspace")) for name in names]
if not TYPE_CHECKING and is_light():
    __all__ = sorted(_LIGHT)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            if name not in _LIGHT and is_light():
                raise ImportError(needs_full_install(name))
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
