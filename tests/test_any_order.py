"""Settings, files and commands in random order, on clips whose source is gone."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from typer.testing import CliRunner

from pointworld_assets.cli.commands import app
from pointworld_assets.droid.manifest import FLOWS
from pointworld_assets.workspace.errors import PointWorldError
from tests.world import (
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SETTLED,
    SHIFTED,
    SHORT,
    SPLIT,
    flip_byte,
    split_file,
    tar_keys,
    tree,
)

RECORDED = [PLAIN, HOSTILE, JITTERY, SHORT, SHIFTED]
SHARD_IDS = st.sampled_from([S0, S1, S2])
CHOICES = {
    "max_stride": [4, 1, 2],
    "misfit_share": [0, 0.5],
    "allow_unverified": [False, True],
    "tar_size": ["1GB", "1.1MB"],
    "keep": ["training", ""],
    "split": [SPLIT, "episode:0", "narrow.json"],
    "trajectories": ["world/droid_raw", "none"],
}
RIGHT = {name: values[0] for name, values in CHOICES.items()}


def attempt(*arguments):
    """It may fail, but not crash."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0


class AnyOrder(RuleBasedStateMachine):
    def __init__(self, world, tars):
        super().__init__()
        self.world, self.tars = world, tars
        shutil.rmtree(world.root), shutil.copytree("start", world.root)
        world.set(**RIGHT)

    @rule(change=st.sampled_from([(name, value) for name, values in CHOICES.items() for value in values]))
    def change_a_setting(self, change):
        self.world.set(**dict([change]))

    @rule(spec=st.sampled_from(RECORDED))
    def hide_or_restore_a_trajectory(self, spec):
        toggle(self.world.trajectory(spec))

    @rule(shard_id=SHARD_IDS)
    def hide_or_restore_a_package(self, shard_id):
        toggle(self.world.part(shard_id))

    @rule(shard_id=SHARD_IDS, data=st.data(), damage=st.sampled_from([flip_byte, os.unlink]))
    def damage_a_receipt(self, shard_id, data, damage):
        if names := sorted(path.name for path in self.world.home.glob(f"receipts/{shard_id}/*.json")):
            damage(self.world.home / "receipts" / shard_id / data.draw(st.sampled_from(names)))

    @rule(shard_id=SHARD_IDS)
    def run(self, shard_id):
        with suppress(PointWorldError):
            self.world.build(shard_id)

    @rule()
    def run_all(self):
        for shard_id in (S0, S1, S2):
            self.run(shard_id)

    @rule(specs=st.sets(st.sampled_from(RECORDED), min_size=1))
    def subset(self, specs):
        Path("list.txt").write_text("\n".join(sorted(spec.uuid for spec in specs)))
        attempt("subset", "list.txt", "--out", self.world.home / "subsets/mine")

    @rule(source=st.sampled_from(["where: 'true'", "shards: 'world/home/subsets/mine/*/*.tar'"]))
    def mix(self, source):
        Path("mix.yaml").write_text(f"sources: [{{{source}}}]")
        attempt("mix", "mix.yaml", "-o", self.world.home / "mixtures/mine")

    @rule(command=st.sampled_from(["verify", "status", "plan"]))
    def look(self, command):
        assert attempt(command) or command == "verify"

    @invariant()
    def no_output_holds_a_known_misfit(self):
        misfits = {SHIFTED.clip_ids[1], *self.world.column("SELECT clip_id FROM alignment WHERE verdict = 'misfit'")}
        for folder in ("wds", "subsets/mine", "mixtures/mine"):
            assert misfits.isdisjoint(tar_keys(self.world.home / folder))
        assert misfits.isdisjoint(self.world.column("SELECT clip_id FROM clips WHERE usable"))

    def teardown(self):
        for spec in RECORDED:
            if not self.world.trajectory(spec).exists():
                toggle(self.world.trajectory(spec))
        shutil.rmtree(self.world.hub / FLOWS / S0), shutil.rmtree(self.world.hub / FLOWS / S1)
        self.world.set(**RIGHT)
        assert self.world.build().states() == SETTLED
        assert tree(self.world.home / "wds") == self.tars


def toggle(path):
    hidden = path.with_name("hidden")
    path.rename(hidden) if path.exists() else hidden.rename(path)


@pytest.mark.parametrize("examples", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_the_right_settings_bring_every_clip_back_and_no_misfit_gets_out(world, examples):
    split_file(Path("narrow.json"), PLAIN.clip_ids[:1], include_clip_keys=[*PLAIN.clip_ids[:2], *SHIFTED.clip_ids])
    world.set(**RIGHT)
    tars = tree(world.build().home / "wds")
    for shard_id in (S0, S1, S2):
        toggle(world.part(shard_id))
    shutil.copytree(world.root, "start")
    limits = settings(max_examples=examples, stateful_step_count=30)
    run_state_machine_as_test(lambda: AnyOrder(world, tars), settings=limits)
