"""A synthetic release with all that people report of the real one's shape. The tests and the benchmarks share it."""

import random
from dataclasses import replace

from pointworld_assets.demo.episodes import EpisodeSpec, SyntheticEpisode
from pointworld_assets.demo.replica import write_annotations, write_release
from pointworld_assets.droid.trajectories import USUAL_TRAJECTORY_BYTES

SHARDS, EPISODES = 771, 42_935
PACKED_BYTES, RESTORED_BYTES = 2_670_478_819_773, 3_407_932_552_380
LAB_SHARES = {
    "TRI": 7757,
    "AUTOLab": 4115,
    "IPRL": 2253,
    "RAIL": 1987,
    "REAL": 1729,
    "IRIS": 1701,
    "CLVR": 1460,
    "RPL": 1336,
    "ILIAD": 1189,
    "WEIRD": 892,
    "PennPAL": 836,
    "GuptaLab": 494,
    "RAD": 320,
}
"""How many of each lab's episodes have one of the paper's test clips."""
ONE_LAB_SHARDS = 4
GZIPPED_SHARD = 737
DRAWER_INSTRUCTION = "Open the top drawer"
_OTHER_INSTRUCTIONS = ("Put the marker in the cup", "Wipe the table with the cloth", "Fold the towel")
_DROPPING_SHARE = 0.013
_UNRECORDED_SHARE = 8 / EPISODES
_FAILING_SHARE = 0.1


def real_shards(episodes=EPISODES, shards=SHARDS, seed=0, **alike):
    """The first shards are all AUTOLab's, and the others mix the labs. One episode in twenty is about a drawer."""
    rng = random.Random(seed)
    ends = [episodes * number // shards for number in range(shards + 1)]
    labs = ["AUTOLab"] * ends[ONE_LAB_SHARDS]
    labs += rng.choices(list(LAB_SHARES), list(LAB_SHARES.values()), k=episodes - len(labs))
    drawers, dropping, unrecorded, failing = (
        set(rng.sample(range(episodes), max(1, round(episodes * share))))
        for share in (1 / 20, _DROPPING_SHARE, _UNRECORDED_SHARE, _FAILING_SHARE)
    )

    def episode(number, shard):
        said = DRAWER_INSTRUCTION if number in drawers else _OTHER_INSTRUCTIONS[number % 3]
        spec = EpisodeSpec(
            labs[number],
            number,
            f"task {number % 997}",
            success=number in drawers or number not in failing,
            has_trajectory=number not in unrecorded,
            gzipped=shard == GZIPPED_SHARD,
            recording_bytes=USUAL_TRAJECTORY_BYTES,
            **alike,
        )
        return replace(
            spec,
            instructions=tuple(f"{said} {number}, wording {n}" for n in range(3) if spec.success),
            dropped_at=spec.frames - 3 if number in dropping else None,
        )

    return [[episode(number, shard) for number in range(ends[shard], ends[shard + 1])] for shard in range(shards)]


def write_real_shape(folder, shards):
    """Each shard's first episode also has a recording under the other outcome, which its clips do not fit."""
    write_release(folder, shards)
    write_annotations(folder / "annotations", (spec for shard in shards for spec in shard))
    for spec, *_ in shards:
        other = replace(spec, success=not spec.success, stride=spec.stride + 1, recording_bytes=0)
        SyntheticEpisode(other).write_trajectory(folder / "droid_raw")
