"""What the gate reads from a `trajectory.h5`: the robot's own joints and clock."""

from dataclasses import dataclass

import h5py
import numpy as np
from numpy.typing import NDArray

from pointworld_assets.workspace.errors import DamagedError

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
