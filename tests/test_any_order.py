"""Settings, files and commands in random order: on clips whose source is gone, and with the source at hand."""

import io
import json
import os
import re
import shutil
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path

import pytest
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pointworld_assets import Dataset
from pointworld_assets.droid.manifest import FLOWS
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.workspace.errors import PointWorldError
from tests.disk import SMALL_FILES, watch_disk
from tests.test_actions import assert_actions_as_recorded
from tests.test_keeping import remove_packages
from tests.test_measurements import measure
from tests.test_on_a_mac import browse
from tests.test_outputs import WRITERS
from tests.world import (
    DESCRIPTION,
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
    invoke,
    split_file,
    tar_keys,
    tar_samples,
    tree,
    way_past,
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
    return invoke(*arguments).exit_code == 0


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


@pytest.mark.parametrize("examples", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_the_right_settings_bring_every_clip_back_and_no_misfit_gets_out(world, examples):
    split_file(Path("narrow.json"), PLAIN.clip_ids[:1], include_clip_keys=[*PLAIN.clip_ids[:2], *SHIFTED.clip_ids])
    world.set(**RIGHT)
    tars = tree(world.build().home / "wds")
    for shard_id in (S0, S1, S2):
        toggle(world.part(shard_id))
    shutil.copytree(world.root, "start")
    run_state_machine_as_test(lambda: AnyOrder(world, tars), settings=limits(examples))


class OnlyCopy(RuleBasedStateMachine):
    """One output folder holds the only copy of every clip, and its command stays the same."""

    def __init__(self, world, command, out, s3):
        super().__init__()
        self.world, self.s3 = world, s3
        shutil.rmtree(world.root), shutil.copytree("start", world.root)
        world.set(**RIGHT | {"keep": "tables"})
        self.out = os.urandom(4).hex() if s3 else out
        self.command = [*command, s3.address(self.out) if s3 else out]
        world.cli(*self.command), world.cli("evict", "--all"), remove_packages(world)
        self.files = self.data_files()

    def data_files(self):
        files = self.s3.tree(self.out) if self.s3 else tree(self.out)
        return {name: digest for name, digest in files.items() if not name.startswith((".", *DESCRIPTION))}

    @rule(change=st.sampled_from([(n, value) for n in CHOICES if n != "keep" for value in CHOICES[n]]))
    def change_a_setting(self, change):
        self.world.set(**dict([change]))

    @rule(spec=st.sampled_from(RECORDED))
    def hide_or_restore_a_trajectory(self, spec):
        toggle(self.world.trajectory(spec))

    @rule(then_write=st.booleans())
    def run(self, then_write):
        attempt("run", "0-1")
        if then_write:
            attempt(*self.command)

    @rule(chunk=st.sampled_from(["1/1", "1/2", "2/2", "1/3"]))
    def write_again(self, chunk):
        attempt(*self.command, *(["--chunk", chunk, "--workers", 1] if self.command[0] == "subset" else []))

    @rule(shards=st.sampled_from(["0", "--all"]))
    def evict(self, shards):
        assert attempt("evict", shards)

    def teardown(self):
        for spec in RECORDED:
            if not self.world.trajectory(spec).exists():
                toggle(self.world.trajectory(spec))
        self.world.set(**RIGHT | {"keep": "tables"})
        self.world.cli("run", "0-1"), self.world.cli(*self.command)
        assert self.data_files() == self.files != {}


@pytest.mark.parametrize(
    ("kind", "out", "examples"),
    [
        ("subset", "world/home/subsets/mine", 1),
        ("mixture", "world/home/mixtures/mine", 1),
        *(pytest.param(kind, f"world/home/{kind}s/mine", 5, marks=pytest.mark.slow) for kind in ("subset", "mixture")),
        *(pytest.param(kind, out, 4, marks=pytest.mark.slow) for kind in WRITERS for out in ("world/out", "bucket")),
    ],
)
def test_no_folder_loses_an_only_copy(built, kind, out, examples, request):
    split_file(Path("narrow.json"), PLAIN.clip_ids[:1], include_clip_keys=[*PLAIN.clip_ids[:2], *SHIFTED.clip_ids])
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    built.cli("snapshot", "create", "v1"), shutil.copytree(built.root, "start")
    s3 = request.getfixturevalue("s3") if out == "bucket" else None
    run_state_machine_as_test(lambda: OnlyCopy(built, WRITERS[kind], out, s3), settings=limits(examples, steps=15))


FINDS = ["true", "lab = 'Alpha'", "lab IN ('Beta', 'Delta')"]
WHERES = [
    "true",
    "start_frame = 0",
    "begins = 5",
    "clip_id IN (SELECT clip_id FROM clips ORDER BY 1 LIMIT 3)",
    "idle_frames = 0",
]
FOLDERS = st.sampled_from(["world/outside", "world/home/subsets/inside"])
BUDGETS = ["", "", 5_000_000, 9_000_000]


class WithTheSource(RuleBasedStateMachine):
    """Each command downloads what its dry run said, announces it first, and stays within the budget."""

    def __init__(self, world, hub):
        super().__init__()
        self.world, self.hub = world, hub
        shutil.rmtree(world.root), shutil.copytree("start", world.root)
        world.set(**RIGHT, disk_budget="")

    @rule(
        change=st.sampled_from(
            [
                *(("keep", keep) for keep in ("all", "training", "tables")),
                *(("disk_budget", budget) for budget in BUDGETS),
                *((name, value) for name in ("max_stride", "misfit_share", "split") for value in CHOICES[name]),
            ]
        )
    )
    def change_a_setting(self, change):
        self.world.set(**dict([change]))

    @rule(shards=st.sampled_from(["0", "1", "2", "--all"]))
    def run(self, shards):
        self.as_planned("run", shards)

    @rule(shard_id=SHARD_IDS)
    def download_and_stop(self, shard_id):
        """Its clips wait in tars, for whatever comes next."""
        with self.within_budget(), suppress(PointWorldError):
            materialize(self.world.project(), "shard", shard_id)
        assert self.hub.downloads() in ([], [shard_id])

    @rule(shards=st.sampled_from(["0", "1", "--all", "--retired"]))
    def evict(self, shards):
        assert attempt("evict", shards) and self.hub.downloads() == []

    @rule(
        choice=st.one_of(
            st.tuples(st.just("--find"), st.sampled_from(FINDS)),
            st.tuples(st.just("--where"), st.sampled_from(WHERES)),
            st.tuples(st.just("--find"), st.sampled_from(FINDS), st.just("--where"), st.sampled_from(WHERES)),
        ),
        layout=st.sampled_from(["wds", "wds", "h5"]),
        out=FOLDERS,
    )
    def subset(self, choice, layout, out):
        self.as_planned("subset", *choice, "--format", layout, "--workers", 1, "--out", out, output=out)

    @rule(find=st.sampled_from(FINDS), limit=st.integers(1, 9), balanced=st.booleans(), out=FOLDERS)
    def subset_with_a_quota(self, find, limit, balanced, out):
        quota = ["--limit", limit, "--per-episode", 2, *["--balance", "lab"] * balanced]
        command = ["subset", "--find", find, *quota, "--workers", 1, "--out", out]
        dry_run = invoke(*command, "--dry-run", "--json")
        with self.within_budget(out):
            result = invoke(*command)
        downloads = self.hub.downloads()
        sizes = [self.world.project().manifest.entry(shard_id).packed_bytes for shard_id in downloads]
        note(f"{command}: downloaded {downloads}: {result.stderr}")
        assert len(set(downloads)) == len(downloads)
        assert sum(sizes) <= (json.loads(dry_run.stdout)["worst_fetch_bytes"] if dry_run.exit_code == 0 else 0)
        if result.exit_code == 0:
            episodes = [clip_id.rpartition("-")[0] for clip_id in tar_keys(out)]
            assert 0 < len(episodes) <= limit and max(map(episodes.count, episodes)) <= 2

    @rule(where=st.sampled_from(WHERES[:2]), out=st.sampled_from(["world/mixed", "world/home/mixtures/mine"]))
    def mix(self, where, out):
        Path("mix.yaml").write_text(f"sources: [{{where: '{where}', split: all}}]")
        self.as_planned("mix", "mix.yaml", "-o", out, output=out)

    @rule(name=st.sampled_from(["v1", "v2"]), with_data=st.booleans())
    def snapshot(self, name, with_data):
        with self.within_budget():
            said = invoke("snapshot", "create", name, *["--with-data"] * with_data).stderr
        downloads = self.hub.downloads()
        assert len(downloads) <= announced(said) <= 3 * with_data

    @rule(name=st.sampled_from(["v1", "v2"]))
    def checkout(self, name):
        self.as_planned("snapshot", "checkout", name, "--out", f"world/{name}", output=f"world/{name}")

    @rule(folder=FOLDERS, name=st.sampled_from(["v1", "v2"]))
    def hand_on(self, folder, name):
        """The snapshot of a folder goes through a file and takes the name, which `checkout` may then use."""
        if attempt("snapshot", "create", "mine", "--from", folder):
            assert attempt("snapshot", "export", "mine", "-o", "mine.gz") and attempt("snapshot", "delete", "mine")
            attempt("snapshot", "delete", name), shutil.rmtree(f"world/{name}", ignore_errors=True)
            assert (
                json.loads(Path(folder, "report.json").read_text())["id"]
                in self.world.cli("snapshot", "import", "mine.gz", "--name", name).stderr
            )
        assert self.hub.downloads() == []

    @rule(spec=st.sampled_from(RECORDED))
    def fetch(self, spec):
        with self.within_budget(), redirect_stderr(io.StringIO()) as said, suppress(PointWorldError):
            assert SHIFTED.clip_ids[1] not in [clip.id for clip in Dataset().fetch(spec.uuid).clips]
        assert len(self.hub.downloads()) <= announced(said.getvalue()) <= 1

    @rule(shard_id=SHARD_IDS, limit=st.integers(1, 12), out=FOLDERS)
    def get_past_a_damaged_package(self, shard_id, limit, out):
        flip_byte(self.world.part(shard_id))
        with self.within_budget(out):
            said = invoke("subset", "--find", "true", "--limit", limit, "--workers", 1, "--out", out).stderr
            if "To go on without" in said:
                assert way_past(said)[-2:] == ["--exclude", shard_id]
                assert shard_id in self.hub.downloads() and "sha256" not in invoke(*way_past(said)).stderr
                assert shard_id not in self.hub.downloads()
        flip_byte(self.world.part(shard_id)), self.hub.downloads()

    @rule()
    def look_at_it_all_in_finder(self):
        browse(self.world.root)

    @rule(folder=FOLDERS)
    def delete_a_folder(self, folder):
        shutil.rmtree(folder, ignore_errors=True)

    @invariant()
    def no_output_holds_the_misfit(self):
        assert not [tar for tar in self.world.root.rglob("*.tar") if holds_the_misfit(tar)]

    def as_planned(self, *command, output=None):
        dry_run = invoke(*command, "--dry-run", "--json")
        assert self.hub.downloads() == []
        prices = json.loads(dry_run.stdout)["shards"] if dry_run.exit_code == 0 else []
        planned = {price["shard_id"]: price["certain"] for price in prices if price["fetch_bytes"]}
        with self.within_budget(*filter(None, [output])):
            said = (result := invoke(*command)).stderr
        if output and result.exit_code == 0 and "h5" not in command:
            assert_actions_as_recorded(self.world, output)
            assert "and the snapshot's is" not in said or "Left out" in said
        downloads = self.hub.downloads()
        note(f"{command}: planned {planned}, downloaded {downloads}: {said}")
        assert announced(said) == len(planned) or (not downloads and "Error:" in said)
        assert len(set(downloads)) == len(downloads) and planned.keys() >= set(downloads)
        if "waits for disk" not in said and "does not fit" not in said:
            assert set(downloads) >= {shard_id for shard_id, certain in planned.items() if certain}

    @contextmanager
    def within_budget(self, *folders):
        outside = [folder for folder in folders if not folder.startswith("world/home/")]
        with watch_disk(self.world, *outside) as sizes:
            yield
        if budget := os.environ["POINTWORLD_DISK_BUDGET"]:
            assert max(sizes) <= max(int(budget), sizes[0]) + SMALL_FILES


def announced(said):
    return sum(map(int, re.findall(r"` downloads (?:at most )?(\d+) shard", said))) + said.count("Downloading shard-")


def holds_the_misfit(tar):
    return "retired" not in tar.parts and SHIFTED.clip_ids[1] in [sample["__key__"] for sample in tar_samples(tar)]


@pytest.mark.parametrize("examples", [2, pytest.param(15, marks=pytest.mark.slow)])
def test_each_command_downloads_what_it_said_and_stays_within_the_budget(world, hub, examples):
    split_file(Path("narrow.json"), PLAIN.clip_ids[:1], include_clip_keys=[*PLAIN.clip_ids[:2], *SHIFTED.clip_ids])
    measure(world), world.cli("plan")
    shutil.copytree(world.root, "start")
    run_state_machine_as_test(lambda: WithTheSource(world, hub), settings=limits(examples))


def limits(examples, steps=30):
    """`ANY_ORDER_EXAMPLES=200 pytest tests/test_any_order.py -m slow` runs long, with fresh seeds."""
    phases = [Phase.generate]  # Shrinking would take hours.
    if longer := os.environ.get("ANY_ORDER_EXAMPLES"):
        return settings(max_examples=int(longer), stateful_step_count=steps, derandomize=False, phases=phases)
    return settings(max_examples=examples, stateful_step_count=steps, phases=phases)
