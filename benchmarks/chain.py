"""From packages to checked tables and tars: ours, the baseline and the floor. Also memory and peak disk."""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

from benchmarks.common import COMMAND, CORES, DATA, clear, environment, heading, measure, release, spread, tree_bytes
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_release

OUT = DATA / "out"
ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))
PROCESSORS = {"with SHA instructions": {}, "without SHA instructions": {"OPENSSL_ia32cap": ":~0x20000000"}}


def ours(source, /, *options, **settings):
    return measure([*COMMAND, "run", "--all", *options], sync=True, env=environment(source, OUT, **settings))


def subset(source, /, **settings):
    command = [*COMMAND, "subset", "--find", "true", "--out", OUT / "subsets/all"]
    return measure(command, sync=True, env=environment(source, OUT, annotations="none", **settings))


def in_turns(contenders):
    """So that a slow spell of the machine hits all alike. Returns the median seconds of each."""
    results = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            clear(OUT)
            results[name].append(contender())
    for name, runs in results.items():
        cpu = statistics.median(run.cpu_seconds for run in runs)
        print(f"  {name}: {spread([run.seconds for run in runs])}, {cpu:.1f} s of CPU")
    took = {name: statistics.median(run.seconds for run in runs) for name, runs in results.items()}
    print(f"  subset takes {took['subset'] / took['KEEP=training']:.2f} times as long as KEEP=training", flush=True)
    return took


def shard_sizes(source):
    manifest = json.loads((source / "hub/droid/flows-fs-optimized/_shards_manifest.json").read_text())
    return [shard["raw_member_bytes"] for shard in manifest["shards"]]


def speed(source):
    clear(OUT), ours(source)
    raw, packed, written = sum(shard_sizes(source)), tree_bytes(source / "hub"), tree_bytes(OUT)
    print(
        f"{raw / 1e9:.2f} GB restored from {packed / 1e9:.2f} GB ({raw / packed:.2f}x); we write {written / 1e9:.2f} GB"
    )

    def module(name, argument):
        return lambda: measure([sys.executable, "-m", f"benchmarks.{name}", source / "hub", OUT, argument], sync=True)

    contenders = {
        "KEEP=training": lambda: ours(source, keep="training"),
        "subset": lambda: subset(source),
        "KEEP=all": lambda: ours(source),
        "baseline": module("baseline", 1),
        "floor": module("floor", written),
    }
    for processor, variables in PROCESSORS.items():
        print(processor)
        with mock.patch.dict(os.environ, variables):
            took = in_turns(contenders)
        for name in ("KEEP=training", "subset"):
            print(f"  {name} is {took['baseline'] / took[name]:.2f} times as fast as the baseline")
        print(f"  KEEP=all takes {took['KEEP=all'] / took['floor']:.2f} times the floor", flush=True)


def long_episodes():
    """Some are just small enough to be read in memory, and one is three times that."""
    folder = DATA / "long-episodes"
    if not (folder / "hub/droid/flows-fs-optimized/_shards_manifest.json").exists():
        frames = [86, 86, 251, 86, 86, 86]
        write_release(folder, [[EpisodeSpec("Synth", n, frames=f, tracks=26_600) for n, f in enumerate(frames)]])
    return folder


def shards_of_three_sizes():
    return release("small-shard", 1, 1), release("large-shard", 1, 10), long_episodes()


def memory():
    with ProcessPoolExecutor(1) as pool:  # This process's own peak would be counted as its children's.
        sources = pool.submit(shards_of_three_sizes).result()
    for source in sources:
        clear(OUT)
        print(f"a shard of {shard_sizes(source)[0] / 1e9:.2f} GB: largest process {ours(source).peak_megabytes:.0f} MB")


def peak_disk(source):
    clear(OUT)
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(ours, source, "--workers", CORES, keep="training")
        while not run.done():
            peak = max(peak, tree_bytes(OUT))
            time.sleep(0.02)
        run.result()
    allowed = tree_bytes(OUT / "wds") + CORES * max(shard_sizes(source))
    print(f"KEEP=training: peak disk {peak / 1e9:.2f} GB; the export plus a shard a worker is {allowed / 1e9:.2f} GB")


def main():
    heading("The chain")
    with ProcessPoolExecutor(1) as pool:
        source = pool.submit(release, "chain", 4, 11).result()
    speed(source), memory(), peak_disk(source), clear(OUT)


if __name__ == "__main__":
    main()
