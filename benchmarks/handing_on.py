"""A snapshot's file: its size for 10,000 clips, and the time and memory for the whole release's tables.

The snapshots are made of synthetic rows, with random values where the real ones are measurements.
"""

import os
from random import Random

from benchmarks.common import COMMAND, DATA, clear, environment, heading, measure
from benchmarks.scale import CLIPS_PER_EPISODE, write_source
from pointworld_assets.clips.snapshot_store import ShardListing
from pointworld_assets.snapshots.capture import new_version, store_contents
from pointworld_assets.snapshots.upkeep import add_snapshot
from pointworld_assets.steps import open_project
from pointworld_assets.steps.release import pin_release
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.training.identity import id_of_samples

SERIALS = ["20000001", "20000002"]


def rows_of(shard_id, spec, chosen, rng):
    shared = {"episode_uuid": spec.uuid, "shard_id": shard_id, "lab": spec.lab, "task": spec.task, "success": True}
    yield (
        "episodes",
        shared | {"clip_count": CLIPS_PER_EPISODE, "frame_count": 66, "scene_path": f"gs://{spec.folder}/"},
    )
    for serial in SERIALS:
        extrinsic = [[rng.random() for _ in range(4)] for _ in range(3)] + [[0, 0, 0, 1]]
        losses = {"initial_loss": rng.random(), "final_loss": rng.random(), "optimization_success": True}
        yield "cameras", shared | losses | {"camera_serial": serial, "extrinsic": extrinsic}
    for clip_id in filter(chosen, spec.clip_ids):
        start = int(clip_id.rpartition("-")[2].partition(":")[0])
        clip = shared | {"clip_id": clip_id, "verdict": "fits", "split": rng.choice(["test", *["train"] * 9])}
        yield "alignment", clip | {"stride": 2, "trajectory_rows": [2 * (start + t) for t in range(11)]}
        counts = {
            "start_frame": start,
            "end_frame": start + 11,
            "grasps": rng.randrange(2),
            "releases": rng.randrange(2),
        }
        yield "clips", clip | counts | {"usable": True, "gripper_path_m": round(rng.random(), 6)}
        yield (
            "contents",
            clip
            | {"clip_digest": rng.randbytes(8).hex(), "size": rng.randrange(8_000_000, 9_000_000), "cameras": SERIALS},
        )
        for serial in SERIALS:
            shares = {name: rng.random() for name in ("valid_fraction", "moving_fraction", "extrinsic_error")}
            view = {"camera_serial": serial, "track_count": rng.randrange(25_000, 28_000)}
            yield "views", clip | shares | view | {"depth_error_mm": round(rng.random(), 3)}


def make_snapshot(project, name, shards, chosen):
    def fill(writer):
        where = None if name == "whole" else "some condition"
        version, rng, contents = new_version(project, writer, name, "", where, with_data=False), Random(0), []
        for shard_id, specs in shards.items():
            tables = {table: [] for table in ("episodes", "cameras", "alignment", "clips", "views", "contents")}
            for spec in sorted((s for s in specs if any(map(chosen, s.clip_ids))), key=lambda spec: spec.uuid):
                for table, row in rows_of(shard_id, spec, chosen, rng):
                    tables[table].append(row)
            contents += store_contents(writer, version, shard_id, tables.pop("contents"))
            for table, rows in tables.items():
                version.tables[table][shard_id] = writer.put(encode_table(table, rows), compress=False)
            episodes = {row["episode_uuid"]: "" for row in tables["episodes"]}
            listing = ShardListing(entry=project.entries[shard_id], episodes=episodes)
            version.shards[shard_id] = writer.put(listing.to_bytes())
        version.id, version.clips = id_of_samples(contents), len(contents)
        return version

    return add_snapshot(project.home, name, fill)[0]


def main():
    heading("Handing on")
    clear(folder := DATA / "handing-on")
    shards = write_source(folder, 1)
    os.environ.update(environment(folder, folder / "home", annotations=folder))
    pin_release(project := open_project())
    project.fetch_instructions()
    # Scattered over all shards, which is the worst case: nearly every clip has an episode's rows to itself.
    some = set(Random(0).sample([c for specs in shards.values() for spec in specs for c in spec.clip_ids], 10_000))
    for name, chosen in {"some": some.__contains__, "whole": bool}.items():
        version, file = make_snapshot(project, name, shards, chosen), folder / f"{name}.jsonl.gz"
        steps = {"export": [name, "-o", file], "import": [file, "--home", folder / f"colleague-{name}"]}
        took = {step: measure([*COMMAND, "snapshot", step, *arguments], sync=True) for step, arguments in steps.items()}
        times = "; ".join(f"{step} {one.seconds:.1f} s, {one.peak_megabytes:.0f} MB" for step, one in took.items())
        print(f"{version.clips:,} clips: a file of {file.stat().st_size / 1e6:.2f} MB; {times}", flush=True)
    clear(folder)


if __name__ == "__main__":
    main()
