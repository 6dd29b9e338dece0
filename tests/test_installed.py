"""The package as users install it: in a clean environment, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services import served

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
