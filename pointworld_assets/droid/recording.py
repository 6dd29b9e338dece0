"""What the gate reads from a `trajectory.h5`: the robot's own joints and clock. Also the commands."""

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


class Commands:
    """What the robot was sent, a row for each of the recording's."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._joints = read_recording(path).joints
        try:
            with h5py.File(path, "r", locking=False) as file:
                datasets = {
                    name: data for name, data in file.get("action", {}).items() if isinstance(data, h5py.Dataset)
                }
                self.arrays: dict[str, NDArray[np.float64]] = {
                    name: data[()]
                    for name, data in datasets.items()
                    if data.dtype.kind in "fiub" and (data.shape or ())[:1] == (len(self._joints),)
                }
        except (OSError, KeyError, ValueError, AttributeError, RuntimeError) as error:
            raise DamagedError(f"The commands in {path} cannot be read: {error}") from error

    def of_clip(self, rows: list[int], joints: NDArray[np.float32]) -> dict[str, NDArray[np.float64]]:
        """From a clip's first row to its last, provided that the file is the one that the clip fits."""
        if rows[-1] >= len(self._joints) or not np.allclose(self._joints[rows], joints, rtol=0, atol=2e-6):
            raise DamagedError(f"{self._path} is not the recording that the clip was judged by. Run its shard again.")
        return {name: array[rows[0] : rows[-1] + 1] for name, array in self.arrays.items()}
