"""Every command and `Dataset` method on the demo, and those that need no clip on a home of the release's size."""

import os
import shlex
import shutil
import statistics
from functools import partial
from unittest import mock

from benchmarks import scale
from benchmarks.chain import ROUNDS
from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure, timed
from pointworld_assets import Dataset

WORK = DATA / "commands"
ON_ANY_HOME = [
    "--version",
    "status",
    "plan",
    "plan --find success --rank matches --top 20",
    "run --all --dry-run",
    "run --all",
    "query 'FROM clips LIMIT 5'",
    "table add grades grades.csv",
    "table list",
    "table drop grades",
    "datasets",
    "snapshot list",
    "lineage shard-000000",
    "evict --retired",
    "lineage {clip}",
    "subset --where 'grasps > 0' --dry-run",
    "subset --where 'grasps > 0' --limit 2000 --balance lab --dry-run",
    "subset --find true --limit 2000 --per-episode 4 --balance lab --dry-run",
    "subset --find 'hash(episode_uuid) % 2 = 0' --where 'gripper_path_m > 0.2' --dry-run",
    "snapshot create tables",
    "snapshot show tables",
    "snapshot delete tables",
]
ON_THE_DEMO = [
    "preview {clip} -o clip.png",
    "subset --where usable --out all",
    "subset --from all --limit 5 --out few",
    "subset all/recipe.yaml --out again",
    "mix mix.yaml -o mixed",
    "snapshot create v1 --with-data",
    "snapshot show v1",
    "snapshot diff v1 few",
    "snapshot checkout v1 --out v1",
    "snapshot export v1 -o v1.gz",
    "snapshot import v1.gz --name v2",
    "snapshot delete v2",
    "verify",
    "evict few",
    "evict 0",
]


def methods(clip_id, has_clips):
    uuid = clip_id.rpartition("-")[0]
    calls = {
        "episodes": lambda dataset: dataset.episodes(),
        "calibration": lambda dataset: dataset.calibration(uuid),
        "shard_of": lambda dataset: dataset.shard_of(uuid),
        "table": lambda dataset: dataset.table("clips"),
        "query": lambda dataset: dataset.query("SELECT lab, count(*) FROM clips GROUP BY lab"),
        "add_table": lambda dataset: dataset.add_table("marks", {"clip_id": [clip_id], "mark": [1]}),
        "datasets": lambda dataset: dataset.datasets(),
        "snapshots": lambda dataset: dataset.snapshots(),
        "lineage": lambda dataset: dataset.lineage(clip_id),
        "run": lambda dataset: dataset.run("0"),
    }
    with_clips = {
        "episode": lambda dataset: dataset.episode(uuid).close(),
        "clip": lambda dataset: dataset.clip(clip_id).joint_positions,
        "fetch": lambda dataset: dataset.fetch(uuid).close(),
        "subset": lambda dataset: dataset.subset(where="usable", out=WORK / "python"),
        "snapshot": lambda dataset: dataset.snapshot("python"),
    }
    return calls | with_clips if has_clips else calls


def time_all(env, lines, has_clips, renew):
    seconds = {}
    for _ in range(ROUNDS):
        clear(WORK), WORK.mkdir(), renew()
        with mock.patch.dict(os.environ, env, clear=True):
            clip_id = Dataset().query("SELECT min(clip_id) AS id FROM clips WHERE usable")["id"][0]
            for name, call in methods(clip_id, has_clips).items():
                seconds.setdefault(f"Dataset.{name}", []).append(timed(partial(call, Dataset())))
        (WORK / "grades.csv").write_text(f"clip_id,grade\n{clip_id},1\n")
        (WORK / "mix.yaml").write_text("sources: [{where: 'true', split: all}]")
        for line in lines:
            words = shlex.split(line.format(clip=clip_id))
            allowed = (0, 1) if line == "run --all" else (0,)  # The demo has a blocked shard.
            seconds.setdefault(line, []).append(measure([*COMMAND, *words], env=env, cwd=WORK, status=allowed).seconds)
    for name, times in sorted(seconds.items(), key=lambda item: -statistics.median(item[1])):
        print(f"  {statistics.median(times):6.2f} s  {name}", flush=True)


def main():
    heading("Commands")
    env = {name: value for name, value in os.environ.items() if not name.startswith("POINTWORLD_")}
    env["POINTWORLD_HOME"] = str(home := DATA / "demo")

    def new_demo():
        shutil.rmtree(home, ignore_errors=True)
        print(f"  demo --no-ui: {measure([*COMMAND, 'demo', '--no-ui'], env=env).seconds:.2f} s")

    print("on the demo")
    time_all(env, ON_ANY_HOME + ON_THE_DEMO, True, new_demo)
    print("at the release's size")
    folder = scale.finished_home(1)
    env = environment(folder, folder / "home", split=folder / "split.json", annotations=folder)
    time_all(env, ON_ANY_HOME, False, lambda: None)


if __name__ == "__main__":
    main()
