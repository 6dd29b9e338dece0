"""Against answers that this project did not produce. Skipped where the replica is absent."""

import hashlib
import json
import os

import pytest

from pointworld_assets.tables.splits import PAPER_SHA256
from tests.conftest import SHARED
from tests.world import SETTLED, folder_samples, tar_keys


@pytest.mark.parametrize("over_http", [False, True])
def test_alignment_and_export_equal_the_known_answers(replica, serve, over_http):
    if over_http:
        os.environ["HF_ENDPOINT"] = serve(replica.hub).url
        replica.set(source="hf://datasets/nvidia/PointWorld-DROID", trajectories=serve(replica.raw).url)
    replica.cli("run", "--all", status=1)
    assert replica.states() == SETTLED
    rows = replica.rows("SELECT clip_id, shard_id, verdict, stride, trajectory_rows FROM alignment")
    alignment = json.loads((SHARED / "sample/expected_alignment.json").read_text())
    assert {row.pop("clip_id"): row for row in rows} == alignment

    converted = json.loads((SHARED / "sample/expected_training_samples.json").read_text())
    passing = [c for c, a in alignment.items() if SETTLED[a["shard_id"]] == "done" and a["verdict"] != "unverified"]
    samples = {sample.pop("__key__"): sample for sample in folder_samples(replica.home / "wds")}
    digests = {
        key: {f: hashlib.sha256(b).hexdigest()[:16] for f, b in fields.items()} for key, fields in samples.items()
    }
    assert digests == {clip: converted[clip] for clip in passing}

    paper = (SHARED / "droid_paper_split_manifest.json").read_bytes()
    assert hashlib.sha256(paper).hexdigest() == PAPER_SHA256
    assert (
        set(tar_keys(replica.home / "wds", "test")) == set(passing) & set(json.loads(paper)["test_clip_keys"]) != set()
    )
