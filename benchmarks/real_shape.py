"""What the README's commands cost on a manifest of the real shape and sizes, and what gzipped arrays cost."""

import json
import subprocess
from dataclasses import replace
from random import Random

from benchmarks.chain import ROUNDS
from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure, spread, tree_bytes
from benchmarks.scale import write_source
from pointworld_assets.workspace.text import format_bytes
from tests.real_shape import GZIPPED_SHARD, real_shards, write_real_shape

OUT = DATA / "out"
QUOTAS = (
    "--limit 200",
    "--limit 200 --allow-overlap",
    "--limit 2000 --per-episode 4",
    "--limit 2000 --per-episode 4 --balance lab",
    "",
)
SEARCHES = 10
# A dry run asks for no recording. An address makes it count them.
RECORDINGS = "http://127.0.0.1:9"


def planning(folder, env):
    def dry_run(quota, *options):
        return measure([*COMMAND, "subset", "--find", "true", *quota.split(), "--dry-run", *options], env=env)

    first = [dry_run(QUOTAS[3], "--home", folder / f"home-{number}") for number in range(ROUNDS)]
    print(f"the first dry run: {spread([one.seconds for one in first])}", end="; ")
    print(f"{spread([one.cpu_seconds for one in first])} of CPU")
    dry_run("")
    for quota in (QUOTAS[3], "--limit 15000 --balance date", "--limit 2000 --balance episode_uuid"):
        print(f"a later one, of {quota}: {spread([dry_run(quota).seconds for _ in range(ROUNDS)])}", flush=True)


def prices():
    folder = DATA / "real-shape"
    clear(folder)
    clip_ids = [clip_id for specs in write_source(folder).values() for spec in specs for clip_id in spec.clip_ids]
    # As the paper's split does, it takes a tenth of the clips one by one.
    split = {"schema_version": "wds_manifest.v1", "test_clip_keys": Random(0).sample(clip_ids, len(clip_ids) // 10)}
    (folder / "split.json").write_text(json.dumps(split))
    env = environment(folder, folder / "home", trajectories=RECORDINGS, annotations=folder, split=folder / "split.json")
    planning(folder, env)
    for quota in QUOTAS:
        plans = []
        for search in range(SEARCHES):
            find = f"md5_number(episode_uuid || '{search}') % 20 = 0"
            command = [*COMMAND, "subset", "--find", find, *quota.split(), "--dry-run", "--json"]
            plans.append(json.loads(subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL)))
        shards = [len(plan["shards"]) for plan in plans]
        print(f"{quota or 'no quota'}: {min(shards)} to {max(shards)} shards")
        for name in ("fetch_bytes", "recording_bytes", "keep_bytes", "peak_bytes"):
            sizes = [plan[name] for plan in plans]
            print(f"  {name}: {format_bytes(min(sizes))} to {format_bytes(max(sizes))}", flush=True)


def gzipped_arrays():
    specs = real_shards(frames=66, tracks=26_600)[GZIPPED_SHARD][:10]
    for name, shard in {"gzipped": specs, "plain": [replace(spec, gzipped=False) for spec in specs]}.items():
        source = DATA / f"{name}-shard"
        if not (source / "annotations").exists():
            write_real_shape(source, [shard])
        seconds = []
        for _ in range(3):
            clear(OUT)
            seconds.append(measure([*COMMAND, "run", "0"], sync=True, env=environment(source, OUT)).seconds)
        flows, tars = (format_bytes(tree_bytes(OUT / folder)) for folder in ("droid", "wds"))
        print(f"run, on {name} arrays: {spread(seconds)}; {flows} of flows files, {tars} of tars", flush=True)
    clear(OUT)


if __name__ == "__main__":
    heading("The real shape")
    prices(), gzipped_arrays()
