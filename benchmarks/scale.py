"""`status`, `plan`, sensor ticks and queries on a home of the release's size, or of a multiple given as argument.

Every shard is done, which is the slowest case. Restoring that much is out of the question, so the home is made
of real receipts, scans and tables around empty stand-ins for the flows files, trajectories and tars.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from random import Random

import dagster as dg

from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure, spread, timed
from pointworld_assets import build_definitions
from pointworld_assets.clips.stored import scan_name
from pointworld_assets.demo.episodes import EpisodeSpec, SyntheticEpisode
from pointworld_assets.demo.replica import STRAY_FILE, write_annotations, write_package
from pointworld_assets.droid.calibration import cameras_name
from pointworld_assets.droid.manifest import CAMERAS, FLOWS, MANIFEST_PATH, flows_name
from pointworld_assets.droid.scan import EpisodeFile, ShardScan, scan_episode
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import survey
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.steps import STEPS, open_project
from pointworld_assets.steps.release import pin_release
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.rows import gated_rows
from pointworld_assets.workspace.files import digest_bytes, digest_value, stamp
from pointworld_assets.workspace.home import Receipt, table_name
from tests.real_shape import EPISODES, PACKED_BYTES, RESTORED_BYTES, SHARDS, real_shards

CLIPS_PER_EPISODE = 12
QUERY = "SELECT lab, count(*), avg(gripper_path_m) FROM clips WHERE grasps > 0 AND task LIKE '%7%' GROUP BY lab"
SEARCH = "SELECT shard_id, count(*) FROM inventory WHERE instructions ILIKE '%drawer%' GROUP BY shard_id"


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return len(content), digest_bytes(content)


def cameras_file(spec):
    """Of the release's size, about 2 kB."""
    rng = Random(spec.number)
    poses = {serial: {"optimized_extrinsics": [[rng.random() for _ in range(4)] for _ in range(4)]} for serial in "12"}
    summary = {"initial_loss": 0.2, "final_loss": 0.05, **{f"loss_{n}": rng.random() for n in range(20)}}
    document = {"uuid": spec.uuid, "scene_path": spec.folder, "optimization_summary": summary, **poses}
    return json.dumps(document, indent=2).encode()


def write_source(folder, times=1):
    """The manifest, the cameras and the instructions of a release of the real shape and sizes, with no shard."""
    shards = real_shards(EPISODES * times, SHARDS * times, frames=66)
    shards = {f"shard-{number:06d}": specs for number, specs in enumerate(shards)}
    specs = [spec for members in shards.values() for spec in members]
    entries = [
        {
            "shard_id": shard_id,
            "remote_prefix": f"{FLOWS}/{shard_id}",
            "members": [flows_name(spec.uuid) for spec in members],
            "raw_member_bytes": RESTORED_BYTES * len(members) // EPISODES,
            "parts": [{"size_bytes": PACKED_BYTES * len(members) // EPISODES, "sha256": digest_value(shard_id) * 2}],
        }
        for shard_id, members in shards.items()
    ]
    entries[5]["members"].append(STRAY_FILE)
    entries = [entry | {"member_count": len(entry["members"])} for entry in entries]
    put(
        folder / "hub" / MANIFEST_PATH,
        json.dumps({"schema": "pointworld_droid_flow_shards_v1", "shards": entries}).encode(),
    )
    write_package(folder / "hub", CAMERAS, ((cameras_name(spec.uuid), cameras_file(spec)) for spec in specs))
    write_annotations(folder, specs)
    tests = [clip for spec in specs for clip in spec.clip_ids][::10]
    put(folder / "split.json", json.dumps({"schema_version": "wds_manifest.v1", "test_clip_keys": tests}).encode())
    return shards


@cache
def scanned_episode():
    spec = EpisodeSpec("Synth", 0, frames=66, tracks=26_600)
    with tempfile.TemporaryDirectory() as folder:
        SyntheticEpisode(spec).write_flows(path := Path(folder, "flows.h5"))
        return scan_episode(EpisodeFile(path, spec.uuid))


def scan_of(spec):
    """A real scan, under this episode's names."""

    def renamed(number, clip, clip_id):
        measures = clip.measures | {"grasps": number % 3, "gripper_path_m": spec.number % 89 / (number + 100)}
        return clip.model_copy(update={"id": clip_id, "measures": measures, "digest": digest_value(clip_id)[:16]})

    scan = scanned_episode()
    clips = list(map(renamed, range(CLIPS_PER_EPISODE), scan.clips, spec.clip_ids))
    return scan.model_copy(update={"uuid": spec.uuid, "task": spec.task, "scene_path": spec.folder, "clips": clips})


def pretend_done(project, shard_id, specs):
    root, raw = project.home.root, Path(project.settings.trajectories)
    scans = [scan_of(spec) for spec in specs]
    alignment = [
        {"clip_id": clip.id, "episode_uuid": scan.uuid, "shard_id": shard_id, "verdict": "fits", "stride": 2}
        | {"trajectory_rows": list(range(2 * clip.start, 2 * clip.end, 2)), "reason": None, "idle_frames": 0}
        for scan in scans
        for clip in scan.clips
    ]
    tables = gated_rows(shard_id, scans, alignment, [], project.fetch_split(), project.settings)
    rows = tables["clips"]
    seen = {}
    for name in (f"{spec.folder}/trajectory.h5" for spec in specs):
        _, digest = put(raw / name)
        seen[name] = [*stamp(raw / name), digest]
    files = {
        "shard": dict.fromkeys((flows_name(spec.uuid) for spec in specs), b""),
        "cameras": {table_name("cameras", shard_id): encode_table("cameras", [])},
        "scan": {scan_name(shard_id): ShardScan(episodes=scans).to_bytes()},
        "alignment": {table_name("alignment", shard_id): encode_table("alignment", alignment)},
        "clips": {table_name(name, shard_id): encode_table(name, of_table) for name, of_table in tables.items()},
        "training_shards": {f"wds/{folder}/{shard_id}-{n}": b"" for folder in ("train", "index") for n in range(5)},
    }
    entry = project.manifest.entry(shard_id)
    counts = {"fits": len(rows), "jitter": 0, "dropped_frames": 0, "unverified": 0, "misfit": 0}
    sound = {"count": 0, "worst": []}
    facts = {
        "manifest": {"revision": "", "entry": entry.model_dump()},
        "cameras": {"rows": 0, "problems": []},
        "shard": {"source": "folder", "revision": "", "parts": [], "seconds": 1},
        "alignment": {"blocked": None, "by_lab": {}, "verdicts": counts, "strides": {}, "worst": []}
        | {"trajectories_at": "", "trajectories": seen, "unread": []},
        "clips": {"rows": {}, "usable": len(rows), "selection": "", "contract": sound, "calibration": sound}
        | {"contract_version": 2},
        "training_shards": {"counts": {"train": len(rows), "test": 0}, "overlapping": 0, "seconds": 1},
    }
    for step in STEPS:
        outputs = {
            name: put(root / name, content)
            for name, content in files.get(step, {f"other/{step}-{shard_id}": b""}).items()
        }
        receipt = Receipt(
            inputs=Shard(project, shard_id).inputs(step),
            outputs=outputs,
            version=step,
            facts=facts.get(step, {}),
            time=datetime.now(UTC),
        )
        put(Path(project.home.receipt_path(shard_id, step)), receipt.to_bytes())
        if step == "shard" or STEPS[step].reads_clips:
            put(Path(project.home.receipt_path(shard_id, f"spare/{step}")), receipt.to_bytes())


def finished_home(times):
    """It also puts the home's settings into this process's environment."""
    folder = DATA / f"scale-{times}"
    os.environ.update(environment(folder, folder / "home", split=folder / "split.json", annotations=folder))
    project = open_project()
    if not (folder / "finished").exists():  # It takes minutes to write, so it is kept.
        clear(folder)
        shards = write_source(folder, times)
        pin_release(project)
        for shard_id, specs in shards.items():
            pretend_done(project, shard_id, specs)
        (folder / "finished").touch()
    return folder


def bench(times):
    finished_home(times)
    project = open_project()
    assert {state.state for state in survey(project)} == {"done"}
    os.sync()
    print(f"{SHARDS * times:,} shards, {EPISODES * times:,} episodes, {EPISODES * times * CLIPS_PER_EPISODE:,} clips")
    print(f"  the first search, which builds inventory: {measure([*COMMAND, 'query', SEARCH]).seconds:.2f} s")
    for name, command in {
        "status": ["status"],
        "plan": ["plan"],
        "query": ["query", QUERY],
        "search": ["query", SEARCH],
    }.items():
        print(f"  {name}: {spread([measure([*COMMAND, *command]).seconds for _ in range(5)])}", flush=True)
    definitions, instance = build_definitions(), open_instance(project.home)
    instance.add_dynamic_partitions("shards", list(project.manifest.entries))
    for name in ("release_sensor", "shard_sensor", "catalog_sensor", "mirror_sensor"):

        def tick(name=name):
            with dg.build_sensor_context(instance_ref=instance.get_ref(), definitions=definitions) as context:
                return definitions.resolve_sensor_def(name).evaluate_tick(context).skip_message

        mending = 0
        while name == "mirror_sensor" and tick().startswith("Brought"):
            mending += 1
        if mending:
            print(f"  {name}: {mending} ticks to fill an empty history")

        print(f"  {name} tick: {spread([timed(tick) for _ in range(3)])}", flush=True)


if __name__ == "__main__":
    heading("At the release's size")
    for times in map(int, sys.argv[1:] or (1,)):
        with ProcessPoolExecutor(1) as pool:  # Dagster remembers a process's first instance.
            pool.submit(bench, times).result()
