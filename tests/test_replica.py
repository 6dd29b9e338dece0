"""Against answers that this project did not produce. Skipped where the replica is absent."""

import hashlib
import json
from pathlib import Path

import h5py
import pytest

from pointworld_assets import Dataset
from pointworld_assets.droid.annotations import FILE
from pointworld_assets.droid.fields import COMMANDS
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.trajectories import trajectory_name
from pointworld_assets.tables.splits import PAPER_SHA256
from pointworld_assets.transfer import ranges
from pointworld_assets.viewer.gallery import open_gallery
from tests.conftest import SHARED, as_hub
from tests.test_actions import samples
from tests.world import DRAWER, SETTLED, folder_samples, tar_keys


def assert_as_converted(folder, clip_ids):
    converted = json.loads((SHARED / "sample/expected_training_samples.json").read_text())
    samples = {sample.pop("__key__"): sample for sample in folder_samples(folder)}
    digests = {
        key: {f: hashlib.sha256(b).hexdigest()[:16] for f, b in fields.items()} for key, fields in samples.items()
    }
    assert digests == {clip: converted[clip] for clip in clip_ids}


def passing_clips():
    alignment = json.loads((SHARED / "sample/expected_alignment.json").read_text())
    return [c for c, a in alignment.items() if SETTLED[a["shard_id"]] == "done" and a["verdict"] != "unverified"]


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("command", "folder"), [(["run", "--all"], "home/wds"), (["subset", "--find", "true", "--out", "out"], "out")]
)
def test_through_the_hub_each_part_takes_one_request_and_no_range_is_refused(
    replica, serve, monkeypatch, command, folder
):
    monkeypatch.setattr(ranges, "_LEAST_RANGE_BYTES", 1 << 14)
    hub = as_hub(replica, serve)
    replica.set(trajectories=serve(replica.raw).url, annotations="none")
    replica.cli(*command, status=1)
    assert_as_converted(folder, passing_clips())
    assert_alignment_is_as_known(replica)
    parts = [path.relative_to(replica.hub) for path in replica.hub.glob("*/*/shard-*/*")]
    assert [len(hub.asked_for(str(part))) for part in parts] == [1] * 5 and hub.cdn.refused == []
    assert len(hub.cdn.asked_for("/shard-")) > 20


def test_after_the_readmes_commands_the_home_knows_its_shards_and_each_part_was_fetched_once(replica, serve):
    hub, drawers = as_hub(replica, serve), ["subset", "--find", DRAWER]
    uuids = sorted({episode_of(clip_id) for clip_id in passing_clips()})[::3]
    Path(FILE).write_text(json.dumps({uuid: {"language_instruction1": "Open the drawer"} for uuid in uuids}))
    replica.set(annotations=Path.cwd())
    needed = [s["shard_id"] for s in replica.json(*drawers, "--dry-run", "--json")["shards"] if s["fetch_bytes"]]
    replica.cli(*drawers, "--out", "drawers")
    meeting = replica.column(f"SELECT clip_id FROM clips JOIN inventory USING (episode_uuid) WHERE {DRAWER}")
    assert_as_converted("drawers", meeting)
    first = [clip_id for clip_id in meeting if "s-0:" in clip_id]
    assert sorted(open_gallery(replica.project(), "drawers", "start_frame = 0")[1]) == sorted(first) != []
    replica.cli(*drawers, "--where", "start_frame = 0", "--out", "narrow")
    assert_as_converted("narrow", first)
    replica.cli("snapshot", "create", "v1", "--where", DRAWER)
    replica.cli("snapshot", "checkout", "v1", "--out", "again")
    assert_as_converted("again", meeting)
    assert hub.downloads() == needed != []


def assert_alignment_is_as_known(replica):
    rows = replica.rows("SELECT clip_id, shard_id, verdict, stride, trajectory_rows FROM alignment")
    alignment = json.loads((SHARED / "sample/expected_alignment.json").read_text())
    assert {row.pop("clip_id"): row for row in rows} == alignment


@pytest.mark.dagster
def test_alignment_and_export_equal_the_known_answers(replica):
    replica.cli("run", "--all", status=1)
    assert replica.states() == SETTLED
    assert_alignment_is_as_known(replica)
    assert_as_converted(replica.home / "wds", passing := passing_clips())

    paper = (SHARED / "droid_paper_split_manifest.json").read_bytes()
    assert hashlib.sha256(paper).hexdigest() == PAPER_SHA256
    assert (
        set(tar_keys(replica.home / "wds", "test")) == set(passing) & set(json.loads(paper)["test_clip_keys"]) != set()
    )


def test_a_subset_has_the_real_recordings_commands_and_counts_the_papers_test_clips(replica):
    said = replica.cli("subset", "--find", "true", "--out", "out", status=1).stderr
    assert f"It holds {len(tar_keys('out', 'test'))} of the paper's 51,040 test clips, so a score" in said
    alignment, dataset = json.loads((SHARED / "sample/expected_alignment.json").read_text()), Dataset()
    found = samples("out", ["action_*", "has_actions", "idle_frames"])
    real = {key: sample for key, sample in found.items() if sample["action_joint_position"].any()}
    first = real["AUTOLab+5d05c5aa+2023-08-12-16h-26m-07s-5:16"]
    assert (first["action_sent"].tolist(), first["idle_frames"]) == ([False] * 3 + [True] * 8, 3)
    assert {(sample["has_actions"], sample["idle_frames"] == 0) for sample in real.values()} == {
        (True, True),
        (False, False),
    }
    assert real and f"{len(passing_clips()) - len(real)} clips have no actions" in said
    for key, sample in real.items():
        with h5py.File(replica.raw / trajectory_name(dataset.clip(key).episode.scene_path)) as file:
            for name in COMMANDS:
                assert (sample[f"action_{name}"] == file["action"][name][()][alignment[key]["trajectory_rows"]]).all()
