"""Training folders of numbered samples."""

import numpy as np

from pointworld_assets.droid.fields import encode_field
from pointworld_assets.training.tars import Payload, TrainingWriter
from pointworld_assets.workspace.files import Staging


def numbered_folder(folder, count, per_tar=7):
    """Sample n has the key `k<n>` and the array `number`."""
    with Staging(folder, folder / "staging") as staging:
        for part, first in enumerate(range(0, max(count, 1), per_tar)):
            with TrainingWriter(staging, "", f"part{part:03d}", part, 10**9) as tars:
                for number in range(first, min(count, first + per_tar)):
                    array = Payload(*encode_field("number", np.full(3, number)))
                    tars.add("train", f"k{number}", [array, Payload("label.txt", [b"text"])])
        staging.publish()
    return folder
