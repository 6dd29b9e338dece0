"""From packages to checked tables and tars: ours, the baseline and the floor. Also memory and peak disk."""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import COMMAND, CORES, DATA, clear, environment, heading, measure, release, spread, tree_bytes

OUT = DATA / "out"
ROUNDS = 3


def ours(source, *options, **settings):
    return measure([*COMMAND, "run", "--all", *options], sync=True, env=environment(source, OUT, **settings))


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
        "ours": lambda: ours(source),
        "baseline, one conversion process": module("baseline", 1),
        "baseline, one per core": module("baseline", CORES),
        "floor": module("floor", written),
    }
    results = {name: [] for name in contenders}
    for _ in range(ROUNDS):  # In turns, so that a slow spell of the machine hits all alike.
        for name, contender in contenders.items():
            clear(OUT)
            results[name].append(contender())
    own = statistics.median(run.seconds for run in results["ours"])
    for name, runs in results.items():
        seconds, cpu = [run.seconds for run in runs], statistics.median(run.cpu_seconds for run in runs)
        print(
            f"{name}: {spread(seconds)}, {cpu:.1f} s of CPU; {statistics.median(seconds) / own:.2f} x ours", flush=True
        )


def memory():
    for source in (release("small-shard", 1, 1), release("large-shard", 1, 10)):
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
    source = release("chain", 4, 11)
    speed(source), memory(), peak_disk(source), clear(OUT)


if __name__ == "__main__":
    main()
