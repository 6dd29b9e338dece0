"""The synthetic full-size release, and timing."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_annotations, write_release

DATA = Path(os.environ.get("BENCH_DATA", "bench-data")).absolute()
COMMAND = [sys.executable, "-m", "pointworld_assets"]
CORES = len(os.sched_getaffinity(0))


def release(name, shards, episodes, first=0):
    """Episodes of 12 clips with 26,600 tracks a camera. It is written once and kept."""
    folder = DATA / name
    if not (folder / "hub/droid/flows-fs-optimized/_shards_manifest.json").exists():
        print(f"Writing the synthetic release {name} ...", file=sys.stderr)
        numbers = [range(first + shard * episodes, first + (shard + 1) * episodes) for shard in range(shards)]
        write_release(folder, [[EpisodeSpec("Synth", n, frames=66, tracks=26_600) for n in shard] for shard in numbers])
    return folder


def environment(source, home, /, **settings):
    settings = {
        "home": home,
        "source": source / "hub",
        "trajectories": source / "droid_raw",
        "split": "episode:0.1",
    } | settings
    kept = {name: value for name, value in os.environ.items() if not name.startswith("POINTWORLD_")}
    return kept | {f"POINTWORLD_{name.upper()}": str(value) for name, value in settings.items()}


def exported_home():
    """A home that holds one run of a 1 GB shard, in eight tars that processes can share evenly."""
    source, home = release("large-shard", 1, 10), DATA / "exported"
    write_annotations(
        source, [EpisodeSpec("Synth", n, instructions=("Move the block", "Carry it over")) for n in range(10)]
    )
    settings = {"split": "episode:0", "tar_size": "126MB", "annotations": source}
    measure([*COMMAND, "run", "--all"], env=environment(source, home, **settings))
    return home


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    """Of the largest single process."""
    written_bytes: int
    """As the kernel counts them, also those of files that were deleted before they reached the disk."""


def measure(command, sync=False, status=(0,), **options):
    began = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options
    ) as process:
        errors = process.stderr.read()
        _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) not in status:
        raise SystemExit(f"{command} failed:\n{errors.decode()}")
    if sync:
        os.sync()
    seconds = time.perf_counter() - began
    return Measured(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, 512 * usage.ru_oublock)


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def spread(values, unit="s"):
    return f"{statistics.median(values):.2f} {unit} ({min(values):.2f} to {max(values):.2f})"


def tree_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(f"{parent}/{name}").st_size
            except FileNotFoundError:
                continue
    return total


def clear(folder):
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def heading(title):
    model = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    print(f"\n{title} ({CORES} cores,{model.partition(':')[2]}, Python {platform.python_version()})", flush=True)
