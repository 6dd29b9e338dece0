"""A measurement's definition includes the user's own modules that it imports."""

import json
import subprocess

import pytest

from pointworld_assets.tables.measurement_code import read_code
from tests.test_automation import settle
from tests.test_measurements import measure
from tests.world import COMMAND, python

FILES = {
    "lab/__init__.py": "",
    "lab/reach.py": "import numpy, pointworld_assets\nfrom . import units\ndef f():\n    from lab.arm import size\n",
    "lab/units.py": "from .arm.size import LENGTH\nimport lab.reach\nimport half_written",
    "lab/arm/size.py": "LENGTH = 1",
    "lab/unused.py": "X = 1",
    "half_written.py": "def f(:",
    "numpy.py": "X = 1",
    "pointworld_assets/__init__.py": "X = 1",
    "script.py": "from lab.units import *\nimport pointworld_assets",
}


@pytest.mark.parametrize(
    ("folder", "entry", "watched"),
    [
        ("code", "script.py", "script lab/__init__ lab/reach lab/units lab/arm/size numpy"),
        ("code", "lab.reach", "lab/__init__ lab/reach lab/units lab/arm/size numpy"),
        ("site-packages", "lab.reach", "lab/__init__ lab/reach lab/units lab/arm/size"),
    ],
)
def test_an_edit_counts_in_what_it_imports_but_not_in_a_library(tmp_path, monkeypatch, folder, entry, watched):
    root = tmp_path / folder
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)
    entry = str(root / entry) if entry.endswith(".py") else entry
    before, counted = read_code(entry).digest, set()
    for name, text in FILES.items():
        (root / name).write_text(f"# A comment.\n\n{text}")
        assert read_code(entry).digest == before
        (root / name).write_text(f"{text}\nEDITED = 1")
        if read_code(entry).digest != before:
            counted.add(name.removesuffix(".py"))
        (root / name).write_text(text)
    assert counted == set(watched.split())


def with_a_module(world, version=1):
    path = measure(world, "{'begins': limits.LEAST}", version=version)
    path.write_text(f"from parts import limits\n{path.read_text()}")
    return path


def command(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_an_edited_module_stops_the_measuring(built):
    settle(built.root / "parts/limits.py", "LEAST = 0")
    with_a_module(built)
    assert command("run", "0").returncode == 0
    settle(built.root / "parts/limits.py", "LEAST = 10")
    refused = command("run", "1")
    assert refused.returncode and "6 clips have opening from before its code was edited" in refused.stderr
    assert built.column("SELECT DISTINCT begins FROM opening") == [0]
    with_a_module(built, version=2)
    assert command("run", "0", "1").returncode == 0
    assert built.column("SELECT DISTINCT begins FROM opening") == [10]


@pytest.mark.slow
def test_a_notebook_measures_with_the_module_as_it_is_now(built):
    settle(built.root / "parts/limits.py", "LEAST = 0")
    program = """
import sys
from pathlib import Path
from pointworld_assets import Dataset
Dataset().run("0")
file = Path(sys.argv[1])
file.write_text(file.read_text().replace("version=1", "version=2"))
file.with_name("parts").joinpath("limits.py").write_text("LEAST = 10")
Dataset().run("0")
"""
    assert python(program, with_a_module(built)).returncode == 0
    assert built.column("SELECT DISTINCT begins FROM opening") == [10]


@pytest.mark.slow
def test_two_modules_of_one_name_are_refused(built):
    settle(built.root / "parts/limits.py", "LEAST = 0")
    first = with_a_module(built)
    second = built.root / "other/second.py"
    settle(second, first.read_text().replace("opening", "closing"))
    settle(built.root / "other/parts/limits.py", "LEAST = 10")
    built.set(measurements=f"{first},{second}")
    refused = command("run", "0")
    assert refused.returncode == 2 and "other/parts/limits.py" in refused.stderr and "Rename" in refused.stderr
    assert json.loads(command("table", "list", "--json").stdout) == []
