"""A recipe or a spec that YAML would read otherwise than it is meant is refused, with its line."""

from pathlib import Path

import pytest

from pointworld_assets import UsageError
from pointworld_assets.datasets.recipe import read_recipe
from pointworld_assets.mixtures.spec import names_for, read_spec


def recipe(text):
    Path("r.yaml").write_text(f"# mine\nfind: success\n{text}\n")
    return read_recipe("r.yaml")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("limit:", "line 3: limit has no value"),
        ("limit:   # 200\nseed: 1", "line 3: limit has no value"),
        ("seed: 1\nwhere:", "line 4: where has no value"),
        ("exclude:\n  - a.csv\n  -", "line 5: exclude has no value"),
        ("limit: 010", "line 3: limit is 010, which YAML reads as another number"),
        ("limit: 0200", "line 3: limit is 0200"),
        ("seed: 1:30", "line 3: seed is 1:30"),
        ("per_episode: 2\nper-episode: 3", "line 4: the key per-episode appears twice"),
        ("limit: yes", r"limit: it takes a number, and not true or false \(line 3\)"),
        ("seed: 1\nlimt: 5", r"limt: unknown key \(line 4\). Did you mean limit\?"),
    ],
)
def test_a_doubtful_recipe_is_refused(text, said):
    with pytest.raises(UsageError, match=said):
        recipe(text)


@pytest.mark.parametrize(("text", "limit"), [("007", 7), ("09", 9), ("1_000", 1000), ("'010'", 10), ("null", None)])
def test_a_number_with_one_reading_is_taken(text, limit):
    assert recipe(f"limit: {text}").limit == limit


@pytest.mark.parametrize(
    ("line", "said"),
    [("weight:", "line 3: weight has no value"), ("nrepeats: 012", "line 3"), ("shuffle: true", r"number.*line 3")],
)
def test_a_doubtful_spec_is_refused(line, said):
    Path("mix.yaml").write_text(f"sources:\n  - where: success\n    {line}\n")
    with pytest.raises(UsageError, match=said):
        read_spec(Path("mix.yaml"))


def test_braces_expand_as_in_tarmix():
    assert names_for("{a${08..10},b\\}.tar") == ["a$08.tar", "a$09.tar", "a$10.tar", "b\\.tar"]
    assert len(names_for("{train-{0..1999},val-{0..1999},test-{0..1999}}")) == 6000


def test_an_empty_recipe_is_told_the_keys_of_a_subset(world):
    Path("r.yaml").write_text("# mine\n")
    assert "keys such as find, where" in world.cli("subset", "r.yaml", "--out", "out", status=2).stderr
