"""The steps that NVIDIA's scripts take, written anew: checksum, restore, integrity pass and conversion.

Usage: python -m benchmarks.baseline HUB OUT PROCESSES
"""

import io
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import webdataset

ROBOT = ("gripper_open", "gripper_pose", "gripper_positions", "joint_positions")


def restore(hub, out):
    shards = json.loads((hub / "droid/flows-fs-optimized/_shards_manifest.json").read_text())["shards"]
    sums = "".join(
        f"{shard['parts'][0]['sha256']}  {shard['remote_prefix']}/package.tar.zst.part-0000\n" for shard in shards
    )
    subprocess.run(["sha256sum", "--check", "--quiet"], input=sums.encode(), cwd=hub, check=True)
    for package in [*(shard["remote_prefix"] for shard in shards), "droid/cameras"]:
        script = 'cat "$1"/package.tar.zst.part-* | zstd -dc | tar x -C "$2"'
        subprocess.run(["bash", "-o", "pipefail", "-c", script, "restore", hub / package, out], check=True)


def open_every_dataset(out):
    clips = []
    for path in sorted(out.glob("droid/flows-fs-optimized/*.h5")):
        with h5py.File(path) as file:
            file.visititems(lambda name, item: None if isinstance(item, h5py.Group) or item.shape else name)
            clips += [(path, key) for key in file if ":" in key]
    return clips


def saved(dataset):
    content = io.BytesIO()
    np.save(content, dataset[()])
    return content.getvalue()


def convert(clips, pattern):
    with webdataset.ShardWriter(pattern, maxsize=1e9, encoder=False, verbose=0) as writer:
        for path, key in clips:
            with h5py.File(path) as file:
                clip = file[key]
                sample = {"__key__": f"{path.stem}-{key}"} | {f"{name}.npy": saved(clip[name]) for name in ROBOT}
                for camera in (name for name in clip if name.startswith("camera_")):
                    for name, dataset in clip[camera].items():
                        if name == "initial_rgb":
                            sample[f"{camera}_{name}.jpg"] = dataset[0].tobytes()
                        else:
                            sample[f"{camera}_{name}.npy"] = saved(dataset)
            writer.write(sample)


def main(hub, out, processes):
    (out / "wds/train").mkdir(parents=True)
    restore(hub, out)
    clips = open_every_dataset(out)
    shares = [(clips[rank::processes], f"{out}/wds/train/train-{rank}-%06d.tar") for rank in range(processes)]
    with multiprocessing.Pool(processes) as pool:
        pool.starmap(convert, shares)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
