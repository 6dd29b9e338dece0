"""The package as users install it: in a clean environment, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.services import served
from tests.test_actions import recorded, rows_of
from tests.world import JITTERY, python

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def test_demo_and_ui_work_from_a_wheel_and_from_a_git_url(tmp_path):
    os.environ.pop("PYTHONPATH", None)
    wheels = CHECKOUT / ".venv/wheels"
    assert wheels.is_dir(), "run `make test-slow`, which gathers the dependencies"
    os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(wheels))
    run("git", "clone", "--quiet", CHECKOUT, "clone")
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
    run(sys.executable, "-m", "venv", "clean")
    pip, command = tmp_path / "clean/bin/pip", tmp_path / "clean/bin/pointworld-assets"
    for number, origin in enumerate([*tmp_path.glob("dist/*.whl"), f"git+file://{tmp_path}/clone"]):
        run(pip, "install", "--quiet", "--constraint", CHECKOUT / "constraints.txt", origin)
        home = f"home{number}"
        run(command, "demo", "--no-ui", "--home", home)
        with served([command, "ui", "--home", home]) as ui:
            assert len(ui.partitions()) == 4
            assert sorted(run["status"] for run in ui.runs() if run["jobName"] == "shards") == ["FAILURE"] + 3 * [
                "SUCCESS"
            ]
        run(pip, "uninstall", "--quiet", "--yes", "pointworld-assets")
        assert not command.exists()
    assert number == 1


RESUME = """
import json, pickle, sys
from pathlib import Path
from pointworld_assets import ClipLoader, SamplePoints, stack

fields, transform = ["action_joint_velocity", "instructions"], SamplePoints(64, cameras=True)
loader = ClipLoader(sys.argv[1], split="train", batch_size=1, seed=5, fields=fields, transform=transform, collate=stack)
if Path("state.json").exists():
    loader.load_state_dict(json.loads(Path("state.json").read_text()))
    plain = lambda batch: {name: getattr(value, "tolist", lambda: value)() for name, value in batch.items()}
    print(json.dumps([[plain(batch), loader.state_dict()] for _ in range(2) for batch in loader]))
else:
    next(iter(loader))
    Path("state.json").write_text(json.dumps(loader.state_dict()))
"""
INPUTS = """
import json, sys
from pointworld_assets import *

inputs = ModelInputs(64, 16, cameras=True, augment=True)
loader = ClipLoader(sys.argv[1], split="train", batch_size=2, fields=["idle_frames"], transform=inputs, collate=stack)
batch = next(iter(loader))
batch |= {"l2": score(batch, 0 * batch["scene_flows"])["l2"], "std": loader.statistics()["scene_features"]["std"]}
print(json.dumps({name: (1.0 * value).tolist() for name, value in batch.items() if name != "__key__"}))
"""


def test_the_light_install_fits_python_310_and_resumes_a_state_of_the_full_one(world, annotated, s3):
    environment = CHECKOUT / ".venv/python310"
    assert environment.is_dir(), "run `make test-slow`, which makes it"
    world.cli("subset", "--find", "lab IN ('Alpha', 'Beta')", "--out", "out")
    python(RESUME, "out", check=True), shutil.move("out", "moved"), shutil.rmtree(world.home)
    expected = python(RESUME, "moved", check=True).stdout
    os.environ.pop("PYTHONPATH", None)
    os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(environment / "wheels"))
    run("git", "clone", "--quiet", CHECKOUT, "clone"), run(environment / "bin/python", "-m", "venv", "light")

    def light(program, *arguments):
        return subprocess.run([f"light/bin/{program}", *arguments], capture_output=True, text=True)

    run("light/bin/pip", "install", "--quiet", "numpy==1.26.4")
    run("light/bin/pip", "install", "--quiet", f"git+file://{Path.cwd()}/clone#subdirectory=loader")
    assert 'pip install "pointworld-assets-loader[s3]"' in light("python", "-c", RESUME, "s3://bucket/x").stderr
    run("light/bin/pip", "install", "--quiet", "./clone/loader[s3]"), shutil.rmtree("clone")
    installed = light("pip", "freeze").stdout.lower()
    assert "numpy==1.26.4" in installed and not re.search("dagster|duckdb|pyarrow|h5py|huggingface", installed)
    for folder in ("moved", s3.upload("moved", "moved")):
        assert light("python", "-c", RESUME, folder).stdout == expected
    batches = {batch["__key__"][0]: batch["action_joint_velocity"][0] for batch, _ in json.loads(expected)}
    assert batches.keys() > set(JITTERY.clip_ids)
    assert batches == {key: recorded(world, key)["joint_velocity"][rows_of(key)].tolist() for key in batches}
    full, alone = (
        json.loads(done.stdout) for done in (python(INPUTS, "moved"), light("python", "-c", INPUTS, "moved"))
    )
    for name, value in full.items():
        np.testing.assert_allclose(alone[name], value, atol=1e-4, err_msg=name)
    asks = ["from pointworld_assets import Dataset", "import pointworld_assets.definitions"]
    for result in (light("pointworld-assets", "status"), *(light("python", "-c", ask) for ask in asks)):
        assert result.returncode and result.stderr.strip().endswith("on Python 3.11+: pip install .")
