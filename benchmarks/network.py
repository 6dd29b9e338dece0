"""From a strict stand-in for the Hub, at 10 MB/s a connection after 50 ms: one shard, then `run` beside `subset`."""

import os
import re
import sys
from contextlib import contextmanager
from unittest import mock

from benchmarks.chain import PROCESSORS, ROUNDS, in_turns, long_episodes, ours, subset
from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure, release, spread
from tests.servers import Cdn, Server

OUT, HUB = DATA / "out", "hf://datasets/acme/replica"
# It notes its own peak: what wait4 tells of a child includes that of this process, which plays the server.
RESTORE = """
import sys
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import open_project
materialize(open_project(), "shard", "shard-000000")
open(sys.argv[1], "w").write(open("/proc/self/status").read())
"""
NOTING_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


@contextmanager
def throttled_hub(release_folder, rate=10e6):
    with Server(release_folder / "hub") as hub, Cdn(release_folder / "hub") as cdn:
        hub.cdn, hub.delay, cdn.delay, cdn.rate = cdn, 0.05, 0.05, rate
        with mock.patch.dict(os.environ, HF_ENDPOINT=hub.url, NO_PROXY="127.0.0.1"):
            yield cdn
        assert not cdn.refused


def one_shard():
    source = release("large-shard", 1, 10)
    [part] = source.glob("hub/droid/flows-fs-optimized/*/package*")
    megabytes = part.stat().st_size / 1e6
    with throttled_hub(source) as cdn:

        def restore(connections, **variables):
            env = environment(source, OUT, source=HUB, connections=connections) | variables
            clear(OUT), measure([*COMMAND, "plan"], env=env)
            seconds = measure([sys.executable, "-c", RESTORE, OUT / "status"], env=env).seconds
            return seconds, int(re.search(r"VmHWM:\s*(\d+)", (OUT / "status").read_text())[1]) / 1000

        one, _ = restore(1)
        print(f"{megabytes:.0f} MB on one connection: {one:.1f} s")
        for processor, variables in PROCESSORS.items():
            seconds, peak = restore(8, **variables)
            print(f"on eight, {processor}: {seconds:.1f} s, {one / seconds:.1f} x; {peak:.0f} MB")
        url = cdn.sign(str(part.relative_to(source / "hub")), None)
        seconds = measure(["aria2c", "-x8", "-s8", "--no-conf", "--no-proxy=127.0.0.1", "-d", OUT, url]).seconds
        print(f"aria2c -x8, which only saves the archive: {seconds:.1f} s, {one / seconds:.1f} x")


def four_shards():
    source = release("chain", 4, 11)
    print("four shards")
    with throttled_hub(source):
        in_turns(
            {
                "KEEP=training": lambda: ours(source, keep="training", source=HUB),
                "subset": lambda: subset(source, source=HUB),
            }
        )


def worker_memory():
    """At its worst: the longest episodes that are read in memory, behind a download that is ahead of them."""
    source = long_episodes()
    run, take = ["run", "--all", "--keep", "training"], ["subset", "--find", "true", "--out", OUT / "subsets/all"]
    with throttled_hub(source, rate=None):
        for command in (run, [*take, "--test", "lab = 'IRIS'"]):
            peaks = []
            for _ in range(ROUNDS):
                clear(OUT)
                env = environment(source, OUT, source=HUB, annotations="none")
                measure([sys.executable, "-c", NOTING_PEAK, DATA / "peak", *COMMAND, *command], env=env)
                peaks.append(int((DATA / "peak").read_text()) / 1000)
            print(f"{command[0]}, of long episodes: largest process {spread(peaks, 'MB')}", flush=True)


def main():
    heading("The network")
    one_shard(), four_shards(), worker_memory(), clear(OUT)


if __name__ == "__main__":
    main()
