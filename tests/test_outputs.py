"""The one output folder: it loses no clip, says when it is not whole, and is the same whoever wrote it."""

import json
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from pointworld_assets import ClipDataset, DamagedError, Dataset, PointWorldError
from pointworld_assets.datasets.writer import Writer
from pointworld_assets.engine.materialize import retire_refused
from pointworld_assets.steps.catalog import roll_up, show_catalog
from pointworld_assets.training.index import TarIndex
from pointworld_assets.transfer.buckets import place_at
from tests.processes import killed
from tests.shortcuts import save_review
from tests.shown import GREEN, RED, Shown
from tests.test_keeping import remove_packages, retired
from tests.test_route import MANY
from tests.test_subsets import data, subset
from tests.world import (
    COMMAND,
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    SHORT,
    flip_byte,
    split_file,
    tar_keys,
    tree,
    wait_until,
)

USABLE = ["subset", "--where", "usable", "--out"]
WRITERS = {
    "subset": USABLE,
    "mixture": ["mix", "mix.yaml", "-o"],
    "checkout": ["snapshot", "checkout", "v1", "--out"],
}


@pytest.fixture
def ready(built):
    """For each of the `WRITERS`."""
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    built.cli("snapshot", "create", "v1")
    return built


def keep_only_tables(world):
    world.set(keep="tables"), world.cli("evict", "--all"), remove_packages(world)


def loaded(folder):
    return sorted(sample["__key__"] for split in ("train", "test") for sample in ClipDataset(folder, split=split))


def test_evicting_one_shards_retired_clips_touches_nothing_else(built):
    built.set(split=split_file(Path("narrow.json").absolute(), [], include_clip_keys=[PLAIN.clip_ids[0]]))
    built.set(keep="training"), built.build()
    exported = tree(built.home / "wds")
    built.cli("evict", "0", "--retired")
    assert (retired(built), tree(built.home / "wds")) == (sorted(JITTERY.clip_ids + SHORT.clip_ids), exported)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("cause", ["stride", "split", "table"])
def test_the_same_request_retires_what_it_no_longer_finds_and_gets_it_back(built, cause):
    def grade(*grades):
        Path("grades.csv").write_text("episode_uuid,grade\n" + "".join(f"{s.uuid},{g}\n" for s, g in grades))
        built.cli("table", "add", "grades", "grades.csv")

    command, split = ["subset", "--where", "grade IS DISTINCT FROM 0", "--out", "out"], built.project().settings.split
    grade((PLAIN, 1)), built.cli(*command), keep_only_tables(built)
    before = data("out")
    if cause == "table":
        grade((PLAIN, 0), (JITTERY, 0))
    else:
        narrow = split_file(Path("narrow.json").absolute(), [], include_clip_keys=SHORT.clip_ids)
        built.set(**{"max_stride": 2} if cause == "stride" else {"split": narrow}), Dataset().run("0-1")
    said = built.cli(*command).stderr
    assert sorted(tar_keys("out") + (gone := retired(built, "out"))) == EXPORTED
    assert f"Retired {len(gone)} clips" in said and gone
    grade((PLAIN, 1)), built.set(max_stride=4, split=split), Dataset().run("0-1"), built.cli(*command)
    assert {n: d for n, d in data("out").items() if n != "README.md"}.items() <= before.items()
    assert (sorted(tar_keys("out")), tree("out/.pointworld-subset/retired")) == (EXPORTED, {})


def test_a_changed_request_retires_clips_and_evict_deletes_them(built):
    built.cli(*USABLE, "out"), keep_only_tables(built)
    command = ["subset", "--where", f"episode_uuid = '{PLAIN.uuid}'", "--out", "out"]
    gone = sorted(set(EXPORTED) - set(PLAIN.clip_ids))
    assert f"Retired {len(gone)} clips" in built.cli(*command).stderr
    assert (tar_keys("out"), retired(built, "out")) == (PLAIN.clip_ids, gone)
    assert f"{Path('out').absolute()} keeps" in built.cli("status").stdout
    built.cli("evict", "--retired", "1")
    assert retired(built, "out") == HOSTILE.clip_ids
    built.cli("evict", "--retired")
    assert (loaded("out"), tree("out/.pointworld-subset/retired")) == (sorted(PLAIN.clip_ids), {})


@pytest.mark.parametrize("change", ["", ", rename: [{from: gripper_open.npy, to: open.npy}]"])
def test_a_block_loses_nothing_of_a_mixture_in_the_home(built, change):
    Path("mix.yaml").write_text(f"sources: [{{where: 'true', split: all, nrepeats: 2{change}}}]")
    command = ["mix", "mix.yaml", "-o", mine := built.home / "mixtures/mine"]
    built.cli(*command), keep_only_tables(built)
    before = data(mine)
    built.set(max_stride=2), Dataset().run("0-1")
    assert (tar_keys(mine), retired(built, mine)) == ([], EXPORTED)
    built.set(max_stride=4), Dataset().run("0-1")
    built.cli(*command, status=int(bool(change)))  # Changed samples cannot stand in for the clips.
    assert (data(mine), retired(built, mine)) == (before, []) or (change and retired(built, mine) == EXPORTED)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind", WRITERS)
def test_a_folder_with_refused_clips_is_named_until_its_command_has_mended_it(ready, kind):
    def said():
        catalog = show_catalog(ready.project(), roll_up(ready.project()).receipt)["left out or warned about"]
        texts = [ready.cli("run", "0").stderr, ready.cli("status").stdout, catalog]
        return {found for text in texts for found in re.findall(r"(/\S*my out) holds (\d+).*?`(.*?)`", text) or [None]}

    ready.cli(*WRITERS[kind], "my out")
    assert said() == {None}
    ready.spoil_trajectory(JITTERY), ready.build()
    [(folder, count, command)] = said()
    assert (folder, int(count)) == (str(Path("my out").absolute()), len(JITTERY.clip_ids + SHORT.clip_ids))
    if kind != "checkout":
        assert list(Shown().mirror().statuses(f"{kind}s").values()) == [RED]
    ready.cli(*shlex.split(command)[1:])
    assert (said(), loaded("my out")) == ({None}, sorted(PLAIN.clip_ids + HOSTILE.clip_ids))
    if kind != "checkout":
        assert list(Shown().mirror().statuses(f"{kind}s").values()) == [GREEN]


def test_a_subset_of_which_nothing_is_left_can_be_mended_too(built):
    built.cli(*USABLE, "out")
    built.set(max_stride=1), built.build()
    assert "No clip is left" in built.cli(*USABLE, "out", status=1).stderr
    assert tar_keys("out") == [] and "To mend it" not in built.cli("status").stdout


@pytest.mark.slow
def test_an_unfinished_folder_is_refused(world, hub):
    world.republish(MANY)
    hub.cdn.fail("shard-000002/package", "stall")
    command = ["subset", "--find", "true", "--out", "out", "--workers", "1"]
    with subprocess.Popen([*COMMAND, *command]) as process:
        wait_until(lambda: not any(hub.cdn.faults.values()))
        process.kill()
    Path("mix.yaml").write_text("sources: [{shards: out/*/*.tar}]")
    assert len(tar_keys("out")) == 18 and "not whole" in world.cli("mix", "mix.yaml", "-o", "mixed", status=1).stderr
    for reader in (loaded, Dataset):
        with pytest.raises(DamagedError, match="not whole"):
            reader("out")
    world.cli(*command)
    assert len(loaded("out")) == 36


def test_a_failure_leaves_a_new_folder_unfinished_and_an_unchanged_one_readable(world):
    subset(world, PLAIN.clip_ids, out="old")
    world.part(S1).unlink()
    for out in ("old", "new"):
        subset(world, [*PLAIN.clip_ids, SHORT.uuid], out=out, status=1)
    assert loaded("old") == sorted(PLAIN.clip_ids)
    with pytest.raises(DamagedError, match="not whole") as refusal:
        loaded("new")
    Path("new", re.search(r"delete (\S+) there", str(refusal.value))[1]).unlink()
    assert loaded("new") == sorted(PLAIN.clip_ids)


def test_one_chunk_is_refused_and_chunks_copied_together_open(built):
    for number in (1, 2):
        built.cli(*USABLE, f"part{number}", "--chunk", f"{number}/2")
        with pytest.raises(DamagedError, match="only 1 of a subset's 2 chunks"):
            loaded(f"part{number}")
        shutil.copytree(f"part{number}", "together", dirs_exist_ok=True)
    assert loaded("together") == EXPORTED


def test_chunks_say_that_the_catalog_grew_between_them(world):
    world.republish(MANY)
    world.build(S0, S1).cli(*USABLE, "out", "--chunk", "1/2")
    assert "do not cover one choice" in world.build().cli(*USABLE, "out", "--chunk", "2/2", status=1).stderr
    with pytest.raises(DamagedError, match="chose from different clips"):
        loaded("out")
    world.cli(*USABLE, "out", "--chunk", "1/2")
    assert len(loaded("out")) == json.loads(Path("out/report.json").read_text())["found"] == 36


def test_a_finished_subset_stays_whole_when_one_chunk_is_run_again(built):
    built.cli(*USABLE, "out")
    before = data("out")
    for chunk in ("1/8", "8/8", "1/8"):
        built.cli(*USABLE, "out", "--chunk", chunk)
        assert (data("out"), loaded("out")) == (before, EXPORTED)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_subset_finishes_although_its_reader_has_left(world, options):
    command = shlex.join([*COMMAND, "subset", "--find", "lab = 'Alpha'", "--out", "out", *options])
    subprocess.run(["bash", "-o", "pipefail", "-c", f"{command} 2>&1 | head -1"], check=True)
    assert loaded("out") == sorted(PLAIN.clip_ids + JITTERY.clip_ids)


def test_a_command_reads_one_version_of_a_table_throughout(built, monkeypatch):
    home, fill = built.project().home, Writer.fill
    save_review(home, PLAIN.clip_ids[0], "review", "keep"), save_review(home, JITTERY.clip_ids[0], "review", "keep")

    def review_meanwhile(*arguments):
        save_review(home, JITTERY.clip_ids[0], "review", "reject"), save_review(home, SHORT.clip_ids[0], "note", "?")
        return fill(*arguments)

    monkeypatch.setattr(Writer, "fill", review_meanwhile)
    built.cli("subset", "--find", "lab = 'Alpha'", "--where", "review = 'keep'", "--out", "out", "--workers", 1)
    assert loaded("out") == [PLAIN.clip_ids[0], JITTERY.clip_ids[0]]


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind", WRITERS)
def test_every_kind_of_folder_describes_itself_and_reads_as_a_dataset(ready, annotated, kind, monkeypatch):
    ready.cli("query", "SELECT instructions FROM inventory")
    ready.cli("snapshot", "delete", "v1"), ready.cli("snapshot", "create", "v1"), ready.cli(*WRITERS[kind], "out")
    assert {"README.md", "LICENSE.txt", "clips.parquet", "report.json"} <= tree("out").keys()
    assert json.loads(Path("out/report.json").read_text())["content_digest"] in Path("out/README.md").read_text()
    folder, live = Dataset("out"), Dataset()
    assert sorted(folder.table("clips").clip_id) == EXPORTED
    for clip_id in EXPORTED:
        found, expected = folder.clip(clip_id), live.clip(clip_id)
        assert (found.trajectory_rows, found.instructions) == (expected.trajectory_rows, expected.instructions)
        assert (found.gripper_pose == expected.gripper_pose).all()
    monkeypatch.setattr(TarIndex, "samples", None)  # From now on, a clip is a lookup.
    assert folder.clip(EXPORTED[0]).joint_positions.shape == (11, 7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_in_a_bucket_clips_are_retired_without_a_download_and_come_back(ready, s3, kind):
    command = [*WRITERS[kind], out := s3.address("out")]
    ready.cli(*command), keep_only_tables(ready)
    before = data(s3.tree("out"))
    ready.set(max_stride=2), Dataset().run("0-1"), s3.requests.clear()
    assert f"Retired {len(JITTERY.clip_ids + SHORT.clip_ids)} clips" in ready.cli(*command).stderr
    assert not [r for r in s3.requests if r.method == "GET" and r.path.endswith(".tar") and kind != "mixture"]
    assert (loaded(out), retired(ready)) == (sorted(PLAIN.clip_ids + HOSTILE.clip_ids), [])
    ready.set(max_stride=4), Dataset().run("0-1"), ready.cli(*command)
    assert data(s3.tree("out")) == before and not [name for name in s3.tree("out") if "/retired" in name]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["wds", "h5"])
def test_a_subset_in_a_bucket_keeps_other_chunks_shares_and_is_narrowed_from_itself(built, s3, layout):
    options = ["--format", layout, "--out", s3.address("out")]
    built.cli("subset", "--where", "usable", *options), keep_only_tables(built)
    before = data(s3.tree("out"))
    s3.requests.clear(), built.cli("subset", "--where", "usable", *options, "--chunk", "1/8")
    assert data(s3.tree("out")) == before and not [r for r in s3.requests if r.path.endswith((".tar", ".h5"))]
    assert built.json("subset", "--where", "usable AND start_frame = 0", *options, "--json")["found"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_a_rewrite_of_the_only_copy_killed_at_any_point_loses_nothing(ready, kind):
    command = [*WRITERS[kind], "world/out"]
    ready.cli(*command), keep_only_tables(ready)
    before = data("world/out")
    ready.set(max_stride=2, tar_size="1MiB"), Dataset().run("0-1"), shutil.copytree(ready.root, "before")
    for point in random.Random(0).sample(range(1, killed(0, *command)), 15):
        shutil.rmtree(ready.root), shutil.copytree("before", ready.root), ready.set(max_stride=2, tar_size="1MiB")
        killed(point, *command)
        ready.set(max_stride=4, tar_size="1GB"), Dataset().run("0-1"), ready.cli(*command)
        assert data("world/out") == before, point


def test_a_mixture_with_a_new_rename_retires_the_originals(ready):
    ready.cli(*WRITERS["mixture"], "out"), keep_only_tables(ready)
    before = data("out")
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all, rename: [{from: gripper_pose.npy, to: p.npy}]}]")
    assert f"Retired {len(EXPORTED)} clips" in ready.cli(*WRITERS["mixture"], "out").stderr
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    ready.cli(*WRITERS["mixture"], "out")
    assert data("out") == before


def test_a_mixture_of_tars_retires_the_clips_of_a_tar_that_is_gone(built):
    built.cli(*USABLE, "source")
    Path("mix.yaml").write_text("sources: [{shards: 'source/*/*.tar'}]")
    built.cli("mix", "mix.yaml", "-o", "out", "--home", "new")
    next(Path("source").glob(f"test/{S0}*.tar")).unlink()
    built.cli("mix", "mix.yaml", "-o", "out", "--home", "new")
    assert sorted(tar_keys("out") + retired(built, "out")) == EXPORTED


def test_a_source_of_other_tars_does_not_hide_a_mixtures_clips(built):
    subset(built, [SHORT.uuid], out="source")
    Path("mix.yaml").write_text(
        f"stop: all\nsources: [{{where: \"shard_id = '{S0}'\", split: all}}, {{shards: 'source/*/*.tar'}}]"
    )
    built.cli("mix", "mix.yaml", "-o", "out"), keep_only_tables(built)
    subset(built, [PLAIN.uuid], out="copy")
    assert tar_keys("copy") == PLAIN.clip_ids


def test_a_mixture_that_fails_keeps_what_it_downloaded(ready, hub):
    ready.cli("plan"), ready.cli("evict", "--all"), hub.downloads()
    hub.fail(f"{S1}/package", 404)
    ready.cli(*WRITERS["mixture"], "out", status=1)
    assert hub.downloads() == [S0, S1]
    ready.cli(*WRITERS["mixture"], "out")
    assert (hub.downloads(), sorted(tar_keys("out")), retired(ready)) == ([S1], EXPORTED, [])


def test_a_mixture_of_which_nothing_is_left_can_be_mended_too(built):
    Path("mix.yaml").write_text(f"sources: [{{where: \"shard_id = '{S0}'\", split: all}}]")
    built.cli("mix", "mix.yaml", "-o", "out")
    built.spoil_trajectory(PLAIN), built.build()
    assert "Retired" in built.cli("mix", "mix.yaml", "-o", "out", status=1).stderr
    assert not tar_keys("out") and "refused since" not in built.cli("status").output


def test_a_folder_is_not_sealed_without_a_part_that_the_gate_took_meanwhile(built, monkeypatch):
    fill, out = Writer.fill, built.home / "subsets" / "all"

    def fill_after_the_gate(self, name, price):
        if name == S1:
            retire_refused(self.project.home, S0, set(PLAIN.clip_ids))
        return fill(self, name, price)

    monkeypatch.setattr(Writer, "fill", fill_after_the_gate)
    assert "Run the command again" in built.cli(*USABLE, out, "--workers", "1", status=1).stderr
    with pytest.raises(DamagedError):
        loaded(out)


def test_a_misfit_that_the_gate_has_not_recorded_yet_reaches_no_reader(ready):
    ready.cli(*USABLE, "source")
    Path("tars.yaml").write_text("sources: [{shards: 'source/*/*.tar'}]")
    ready.trajectory(JITTERY).write_bytes(ready.trajectory(JITTERY).read_bytes() + b"\0")
    ready.spoil_trajectory(PLAIN)
    assert "Left out" in ready.cli(*WRITERS["checkout"], "out").stderr
    assert sorted(tar_keys("out")) == sorted(JITTERY.clip_ids + SHORT.clip_ids)
    assert f"run {S0}" in ready.cli("mix", "tars.yaml", "-o", "mixed", status=1).stderr
    ready.cli("subset", "--from", "source", "--out", "copy", status=1)
    assert sorted(tar_keys("copy")) == sorted(tar_keys("out"))
    for dataset in (Dataset(), Dataset(at="v1")):
        assert dataset.clip(JITTERY.clip_ids[0])
        with pytest.raises(PointWorldError):
            dataset.clip(PLAIN.clip_ids[0])


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind", WRITERS)
def test_verify_finds_damage_in_a_folder_outside_the_home_and_its_command_mends_it(ready, kind):
    ready.cli(*WRITERS[kind], "out")
    before = data("out")
    flip_byte(next(Path("out").glob("test/*.tar")), 2000)
    assert "out/test/" in ready.cli("verify", status=1).output
    ready.cli(*WRITERS[kind], "out"), ready.cli("verify")
    assert data("out") == before


@pytest.mark.slow
def test_a_damaged_receipt_in_a_bucket_loses_no_tar(built, s3):
    built.cli(*USABLE, out := s3.address("out"))
    before = {digest for name, digest in s3.tree("out").items() if name.endswith(".tar")}
    (place_at(out) / f".pointworld-subset/receipts/{S0}/subset.json").write(b"{")
    built.cli("subset", "--where", f"shard_id = '{S1}'", "--out", out)
    assert before == {digest for name, digest in s3.tree("out").items() if name.endswith(".tar")}
