"""What a subset costs besides its download: a limit's time on a slow network, the bytes written, and a draw's disk."""

import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

from benchmarks.chain import ROUNDS
from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure, release, spread, tree_bytes
from benchmarks.network import HUB, throttled_hub
from pointworld_assets.datasets.quota import Quota
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_release
from tests.drawing import drawn, real_rows
from tests.real_shape import LAB_SHARES, real_shards

OUT = DATA / "out"
FOLDER = OUT / "subsets/chosen"
DAYS = 300


def eight_shards():
    """Of ten episodes with 4 to 20 clips, from four uneven labs. Returns the folder and the number of clips."""
    rng, folder, labs = Random(0), DATA / "eight-shards", dict(list(LAB_SHARES.items())[:4])

    def episode(number):
        [lab] = rng.choices(list(labs), list(labs.values()))
        return EpisodeSpec(lab, number, frames=6 + 5 * rng.randint(4, 20), tracks=4000)

    shards = [[episode(10 * shard + n) for n in range(10)] for shard in range(8)]
    if not (folder / "hub/droid/flows-fs-optimized/_shards_manifest.json").exists():
        write_release(folder, shards)
    return folder, sum(len(spec.clip_ids) for specs in shards for spec in specs)


def subset(source, *options, find="true", **settings):
    clear(OUT)
    command = [*COMMAND, "subset", "--find", find, *options, "--out", FOLDER]
    return measure(command, sync=True, env=environment(source, OUT, annotations="none") | settings)


def limit_on_a_slow_network():
    source, clips = eight_shards()
    limit = ["--limit", clips * 15 // 16]
    contenders = {"no limit": [], "--limit": limit, "--limit --balance lab": [*limit, "--balance", "lab"]}
    seconds, downloads = {name: [] for name in contenders}, {}
    with throttled_hub(source, rate=1.5e6) as cdn:
        for _ in range(ROUNDS):
            for name, options in contenders.items():
                cdn.requests.clear()
                seconds[name].append(subset(source, *options, POINTWORLD_SOURCE=HUB).seconds)
                downloads[name] = len({one.path.split("/")[-2] for one in cdn.asked_for("/shard-")})
    print(f"eight shards, {tree_bytes(source / 'hub') / 1e9:.2f} GB, at 1.5 MB/s a connection")
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["no limit"])
        print(f"  {name}: {spread(times)}, {ratio:.2f} times; {downloads[name]} shards", flush=True)


def bytes_written():
    source = release("chain", 4, 11)
    uuids = ", ".join(f"'{EpisodeSpec('Synth', number).uuid}'" for number in (5, 15, 25, 35))
    ratios = []
    for _ in range(ROUNDS):
        ratios.append(subset(source, find=f"episode_uuid IN ({uuids})").written_bytes / tree_bytes(FOLDER))
    print(f"4 episodes of 44: {spread(ratios, 'bytes')} written for each byte kept", flush=True)


def peak_disk():
    source, _ = eight_shards()
    quota, ratios = ["--limit", 200, "--per-episode", 4, "--balance", "lab", "--workers", 1], []
    for _ in range(ROUNDS):
        peak = 0
        clear(OUT)
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(subset, source, *quota)
            while not run.done():
                peak = max(peak, tree_bytes(OUT))
                time.sleep(0.01)
            run.result()
        ratios.append(peak / tree_bytes(FOLDER))
    clear(OUT)
    command = [*COMMAND, "subset", "--find", "true", *map(str, quota), "--dry-run", "--json"]
    plan = json.loads(subprocess.check_output(command, env=environment(source, OUT, annotations="none")))
    planned = plan["peak_bytes"] / plan["keep_bytes"]
    print(f"a balanced quota's peak disk, for each byte kept: {spread(ratios, 'bytes')}; planned {planned:.2f}")


def draws_at_the_real_shape():
    """On rows alone, with four workers and downloads that take 0.8 to 1.2 of a unit of time."""
    specs, days = real_shards(), Random(0)
    day_of = {spec.uuid: str(days.randrange(DAYS)) for shard in specs for spec in shard}
    values = {None: lambda spec: "", "lab": lambda spec: spec.lab, "date": lambda spec: day_of[spec.uuid]}
    for share, quota, rounds in (
        (1 / 20, Quota(limit=200), 30),
        (1, Quota(limit=5000), 30),
        (1, Quota(limit=3000, balance="lab"), 30),
        (1 / 20, Quota(limit=2000, per_episode=4), 5),
        (1 / 20, Quota(limit=2000, per_episode=4, balance="lab"), 5),
        (1, Quota(limit=15000, balance="date"), 3),
    ):
        draws = []
        for rng in map(Random, range(rounds)):
            rows = real_rows(specs, values[quota.balance], rng, share)
            draws.append(drawn(rows, quota, 4, lambda shard_id, rng=rng: rng.uniform(0.8, 1.2)))
        downloads = sum(len(one.downloads) for one in draws)
        print(
            f"{quota.given} of {share:.0%} of the episodes, {rounds} rounds: {downloads / rounds:.0f} downloads, "
            f"{downloads / sum(one.seconds for one in draws):.1f} at once, "
            f"{sum(len(one.wasted) for one in draws) / downloads:.1%} wasted; "
            f"at most {max(one.most_on_disk / one.draw.taken for one in draws):.2f} clips on disk for each kept",
            flush=True,
        )


if __name__ == "__main__":
    heading("Quotas")
    limit_on_a_slow_network(), bytes_written(), peak_disk(), clear(OUT), draws_at_the_real_shape()
