"""What the gate reads from a `trajectory.h5`: the robot's own joints and clock."""

from dataclasses import dataclass

import h5py
import numpy as np
from numpy.typing import NDArray

from pointworld_assets.workspace.errors import DamagedError, PointWorldError

# action/robot_state/joint_positions is another reading, up to 0.08 rad away.
JOINTS = "observation/robot_state/joint_positions"
CLOCK = "observation/timestamp/robot_state/read_end"
MOST_ROWS = 1_000_000


@dataclass(frozen=True)
class Recording:
    joints: NDArray[np.float32]
    clock: NDArray[np.int64]


def read_recording(path: str) -> Recording:
    try:
        with h5py.File(path, "r", locking=False) as file:
            joints, clock = file[JOINTS], file[CLOCK]
            if clock.ndim != 1 or joints.shape != (len(clock), 7) or not 0 < len(clock) <= MOST_ROWS:
                raise ValueError(f"its joints have shape {joints.shape} and its clock {clock.shape}")
            return Recording(joints[()].astype(np.float32), clock[()].astype(np.int64))
    except FileNotFoundError:
        raise DamagedError("the trajectory does not exist") from None
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        cause = str(error).replace(path, "trajectory.h5")  # Tables must not depend on where the home is.
        raise DamagedError(f"the trajectory cannot be read: {cause}") from error


def read_actions(path: str, rows: list[int], joints: NDArray[np.float32]) -> dict[str, NDArray[np.float64]]:
    """The commands from a clip's first row to its last, provided that the file is the one that the clip fits."""
    recorded = read_recording(path).joints
    if rows[-1] >= len(recorded) or not np.allclose(recorded[rows], joints, rtol=0, atol=2e-6):
        raise DamagedError(f"{path} is not the recording that the clip was judged by. Run its shard again.")
    with h5py.File(path, "r", locking=False) as file:
        commands = file.get("action", {}).items()
        actions = {
            name: data[rows[0] : rows[-1] + 1]
            for name, data in commands
            if isinstance(data, h5py.Dataset) and data.shape
        }
    if not actions:
        raise PointWorldError(f"{path} holds no commands under action/.")
    return actions
