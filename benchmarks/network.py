"""One shard from a strict stand-in for the Hub, at 10 MB/s a connection after 50 ms, beside `aria2c -x8`."""

import re
import sys

from benchmarks.chain import PROCESSORS
from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure, release
from tests.servers import Cdn, Server

OUT = DATA / "out"
# It notes its own peak: what wait4 tells of a child includes that of this process, which plays the server.
RESTORE = """
import sys
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import open_project
materialize(open_project(), "shard", "shard-000000")
open(sys.argv[1], "w").write(open("/proc/self/status").read())
"""


def main():
    heading("The network")
    source = release("large-shard", 1, 10)
    [part] = source.glob("hub/droid/flows-fs-optimized/*/package*")
    megabytes = part.stat().st_size / 1e6
    with Server(source / "hub") as hub, Cdn(source / "hub") as cdn:
        hub.cdn, hub.delay, cdn.delay, cdn.rate = cdn, 0.05, 0.05, 10e6

        def restore(connections, **variables):
            settings = {"source": "hf://datasets/acme/replica", "connections": connections}
            env = environment(source, OUT) | {f"POINTWORLD_{k.upper()}": str(v) for k, v in settings.items()}
            env |= {"HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1", **variables}
            clear(OUT), measure([*COMMAND, "plan"], env=env)
            seconds = measure([sys.executable, "-c", RESTORE, OUT / "status"], env=env).seconds
            return seconds, int(re.search(r"VmHWM:\s*(\d+)", (OUT / "status").read_text())[1]) / 1000

        one, _ = restore(1)
        print(f"{megabytes:.0f} MB on one connection: {one:.1f} s")
        for processor, variables in PROCESSORS.items():
            seconds, peak = restore(8, **variables)
            print(f"on eight, {processor}: {seconds:.1f} s, {one / seconds:.1f} x; {peak:.0f} MB")
        assert not cdn.refused
        url = cdn.sign(str(part.relative_to(source / "hub")), None)
        seconds = measure(["aria2c", "-x8", "-s8", "--no-conf", "--no-proxy=127.0.0.1", "-d", OUT, url]).seconds
        print(f"aria2c -x8, which only saves the archive: {seconds:.1f} s, {one / seconds:.1f} x")
    clear(OUT)


if __name__ == "__main__":
    main()
