"""What a table of clips and one writer make impossible."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import pytest

from pointworld_assets import BlockedError, DamagedError, Dataset, PointWorldError
from pointworld_assets.workspace.home import Store
from tests.disk import SMALL_FILES, stored_bytes
from tests.processes import Command, killed
from tests.shortcuts import save_review
from tests.test_handing_on import edit_file, hand_on, id_of
from tests.test_keeping import remove_packages, retired
from tests.test_measurements import measure
from tests.test_outputs import USABLE, keep_only_tables, loaded
from tests.test_route import LARGE, MANY
from tests.world import (
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    SHARDS,
    SHIFTED,
    SHORT,
    UNRECORDED,
    data_files,
    folder_samples,
    tar_keys,
    tar_samples,
    tree,
    wait_until,
)

OF_S0, OF_S1 = sorted(PLAIN.clip_ids + HOSTILE.clip_ids), sorted(JITTERY.clip_ids + SHORT.clip_ids)
MISFIT = SHIFTED.clip_ids[1]
EVERYTHING = "sources: [{where: 'true', split: all}]"


def of_shard(shard_id):
    return ["subset", "--find", f"shard_id = '{shard_id}'", "--where", "usable", "--out", "out"]


# A write deletes no last copy.


def test_a_request_whose_download_fails_leaves_the_folder_as_it_was(world):
    world.cli(*of_shard(S0))
    before = data_files("out"), id_of("out")
    world.part(S1).unlink()
    world.cli(*of_shard(S1), status=1)
    assert (data_files("out"), id_of("out")) == before
    assert loaded("out") == sorted(Dataset("out").table("clips").clip_id) == OF_S0


def test_a_higher_limit_over_a_grown_catalog_loses_none_of_the_first_clips(world):
    world.republish(MANY)
    world.set(keep="tables")
    world.cli("run", "0")
    world.cli(*USABLE, "out", "--limit", 4)
    first = tar_keys("out")
    world.cli("run", "--all")
    world.cli(*USABLE, "out", "--limit", 8)
    assert retired(world, "out") == sorted(set(first) - set(tar_keys("out"))) != []
    remove_packages(world)
    Dataset().subset(first, out="again")
    assert tar_keys("again") == first


@pytest.mark.parametrize("same", ["link", "other/../out"])
def test_a_folder_is_not_narrowed_into_itself_by_another_name(built, same):
    built.cli(*USABLE, "out")
    Path("link").symlink_to("out")
    Path("other").mkdir()
    before = tree("out")
    assert "another place" in built.cli("subset", "--from", "out", "--limit", 1, "--out", same, status=2).stderr
    assert tree("out") == before


def test_a_lone_tar_that_is_written_again_retires_its_only_copies(built):
    Path("mix.yaml").write_text(EVERYTHING)
    built.cli("mix", "mix.yaml", "-o", "x.tar")
    before = Path("x.tar").read_bytes()
    assert "Retired" not in built.cli("mix", "mix.yaml", "-o", "x.tar").stderr
    built.trajectory(HOSTILE).rename("away")
    built.cli("run", "0")
    assert f"Retired {len(HOSTILE.clip_ids)} clips" in built.cli("mix", "mix.yaml", "-o", "x.tar").stderr
    assert len(tar_samples("x.tar")) == len(EXPORTED) - len(HOSTILE.clip_ids)
    keep_only_tables(built)
    built.cli("evict", "--retired", "0-1")
    Path("away").rename(built.trajectory(HOSTILE))
    built.cli("run", "0")
    built.cli("mix", "mix.yaml", "-o", "y.tar")
    assert tar_samples("y.tar") and sorted(map(str, tar_samples("y.tar"))) == sorted(
        map(str, tar_samples(next(built.home.glob("retired/mixture/*/*/*.tar"))))
    )
    assert next(built.home.glob("retired/mixture/*/*/*.tar")).read_bytes() == before


@pytest.mark.one_quick_case
@pytest.mark.parametrize("name", ["paper.tex", "backup.tar", "text.tar", "out/test/shard-000000-test-00000.tar"])
def test_a_file_that_we_did_not_write_under_that_name_is_never_replaced(built, name):
    Path("mix.yaml").write_text(EVERYTHING)
    built.cli(*USABLE, "out")
    built.cli("snapshot", "create", "v1")
    Path("paper.tex").write_text("mine")
    shutil.copy("paper.tex", "text.tar")
    shutil.make_archive("backup", "tar", ".", "paper.tex")
    before = Path(name).read_bytes()
    command = ["mix", "mix.yaml"] if name.endswith(".tar") else ["snapshot", "export", "v1"]
    assert "exists, and is not" in built.cli(*command, "-o", name, status=2).stderr
    assert Path(name).read_bytes() == before
    for _ in range(2):
        built.cli("snapshot", "export", "v1", "-o", "v1.gz")


@pytest.mark.one_quick_case
@pytest.mark.parametrize("command", [USABLE, ["subset", "--from", "all", "--where", "usable", "--out"]])
def test_a_dry_run_counts_the_clips_that_would_leave(built, command):
    built.cli(*USABLE, "all")
    built.cli(*command, "out")
    narrower = [*command, "out", "--where", f"episode_uuid = '{PLAIN.uuid}'"]
    leaving = len(EXPORTED) - len(PLAIN.clip_ids)
    assert f"{leaving} clips would leave" in built.cli(*narrower, "--dry-run").stderr
    assert built.json(*narrower, "--dry-run", "--json")["leaving"] == built.json(*narrower, "--json")["retired"]
    assert "would leave" not in built.cli(*narrower, "--dry-run").stderr


def test_retired_versions_do_not_pile_up(built):
    for count in range(4):
        Dataset().subset(PLAIN.clip_ids[count:], out="out")
    assert len(list(Path("out").rglob("retired/**/*.tar"))) == 1 and retired(built, "out") == sorted(PLAIN.clip_ids[:3])


# A clip is its id and its digest, and has one verdict.


@pytest.mark.one_quick_case
@pytest.mark.parametrize("known", [True, False], ids=["in a folder that the home knows", "in a copy"])
def test_a_corrected_package_does_not_clear_the_misfit_in_an_old_snapshot_or_folder(world, known):
    world.set(trajectories="none")
    world.cli("run", "2")
    world.cli("snapshot", "create", "old", "--with-data")
    world.cli(*USABLE, "old")
    shutil.copytree("old", "copy")
    world.activate().cli("run", "2", status=1)
    world.republish([*SHARDS[:2], [replace(SHIFTED, shifted_start=None), SHARDS[2][1]]])
    world.cli("run", "2")
    assert MISFIT in world.exported()
    others = sorted(set(world.exported()) - {MISFIT})
    assert "Left out 1" in world.cli("snapshot", "checkout", "old", "--out", "checkout").stderr
    world.cli("subset", "--from", "old" if known else "copy", "--out", "narrowed", status=1)
    assert loaded("checkout") == loaded("narrowed") == others
    assert [clip.id for clip in Dataset(at="old").episode(SHIFTED.uuid).clips] == SHIFTED.clip_ids[::2]
    with pytest.raises(BlockedError):
        loaded("old" if known else "copy")
    world.cli(*USABLE, "old")
    assert folder_samples("old") == folder_samples(world.home / "wds")


def test_a_later_packages_misfit_says_nothing_of_an_earlier_copy(built):
    built.cli("snapshot", "create", "v1", "--with-data")
    built.republish([[replace(PLAIN, shifted_start=5), HOSTILE], *SHARDS[1:]])
    built.cli("run", "0", "--misfit-share", 0.5)
    assert PLAIN.clip_ids[1] not in built.exported()
    assert "the same as the snapshot's" in built.cli("snapshot", "checkout", "v1", "--out", "out").stderr


@pytest.mark.parametrize("layout", ["wds", "h5"])
def test_every_reader_refuses_a_folder_with_a_refused_clip_and_names_the_cure(built, layout):
    built.cli(*USABLE, "my out", "--format", layout)
    built.spoil_trajectory(JITTERY)
    built.cli("run", "1", status=1)
    Path("mix.yaml").write_text("sources: [{shards: 'my out/*/*.tar'}]")
    commands = [["query", "FROM clips", "--from", "my out"], ["snapshot", "create", "v1", "--from", "my out"]]
    commands += [["mix", "mix.yaml", "-o", "mixed", "--home", "other"]] if layout == "wds" else []
    said = [built.cli(*command, status=1).stderr for command in commands]
    for reader in (Dataset, loaded) if layout == "wds" else (Dataset,):
        with pytest.raises(BlockedError) as refusal:
            reader("my out")
        said.append(str(refusal.value))
    [cure] = {re.search(r"holds 4 clips .* run `(.*?)` again", text)[1] for text in said}
    built.cli("subset", "--from", "my out", "--out", "copy", "--home", "other", status=1)
    built.cli(*shlex.split(cure)[1:], "--home", built.home)
    assert sorted(Dataset("my out").table("clips").clip_id) == loaded("copy") == OF_S0


def test_a_mark_goes_once_a_recording_clears_its_clips_and_not_before(built):
    built.cli(*USABLE, "out")
    built.cli("run", "1", "--max-stride", 2, status=1)
    built.cli("run", "1", "--trajectories", "none", status=1)
    with pytest.raises(BlockedError):
        loaded("out")
    built.activate().cli("run", "1", "--max-stride", 4)
    assert loaded("out") == EXPORTED


def test_a_checkout_with_misfits_is_not_marked(built):
    built.cli("snapshot", "create", "v1")
    built.cli("snapshot", "checkout", "v1", "--out", "out")
    built.spoil_trajectory(JITTERY)
    built.cli("run", "1", status=1)
    built.cli("snapshot", "checkout", "v1", "--out", "out", "--with-misfits")
    built.cli("run", "1", "--recheck", status=1)
    assert loaded("out") == EXPORTED


@pytest.mark.parametrize("is_read_first", [True, False])
def test_the_home_follows_a_moved_folder_and_names_one_that_it_has_lost(built, is_read_first):
    built.cli(*USABLE, "out")
    Path("out").rename("moved")
    assert "no longer there" not in built.cli("status").stdout
    if is_read_first:
        Dataset("moved")
    built.spoil_trajectory(JITTERY)
    said = built.cli("run", "1", status=1).stderr
    assert (f"{Path('out').absolute()} held 4 clips" in said) != is_read_first
    if not is_read_first:
        built.cli("lineage", "moved")
    with pytest.raises(BlockedError, match=f"--out {Path('moved').absolute()}`"):
        loaded("moved")
    assert "no longer there" not in built.cli("status").stdout


@pytest.mark.slow
def test_a_folder_in_a_bucket_is_marked_too(built, s3):
    built.cli(*USABLE, out := s3.address("out"))
    built.spoil_trajectory(JITTERY)
    built.cli("run", "1", status=1)
    with pytest.raises(BlockedError, match="holds 4 clips"):
        loaded(out)
    built.cli("subset", "--from", out, "--out", "copy", status=1)
    built.cli(*USABLE, out)
    assert loaded(out) == loaded("copy") == OF_S0


def test_an_episode_gives_no_unverified_clip_unless_that_is_allowed(built):
    assert Dataset().episode(UNRECORDED.uuid).clips == []
    with pytest.raises(BlockedError):
        Dataset().clip(UNRECORDED.clip_ids[0])
    assert [clip.id for clip in Dataset(allow_unverified=True).episode(UNRECORDED.uuid).clips] == UNRECORDED.clip_ids


# A condition reads real, current tables.


@pytest.mark.parametrize("where", ["split = 'train'", "clip_id IN (SELECT clip_id FROM clips WHERE split = 'train')"])
def test_a_condition_sees_the_present_split(built, where):
    built.set(split="episode:1")
    assert "No usable clip" in built.cli("subset", "--where", where, "--out", "out", status=1).stderr
    built.set(split="episode:0")
    built.cli("subset", "--where", where, "--out", "out")
    assert (sorted(tar_keys("out", "train")), tar_keys("out", "test")) == (EXPORTED, [])


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "where", ["review IS DISTINCT FROM 'reject'", "clip_id NOT IN (SELECT clip_id FROM reviews)", "begins IS NULL"]
)
def test_from_sees_the_homes_tables_or_refuses(built, where):
    measure(built, f"{{'begins': 1 if clip.id == {PLAIN.clip_ids[0]!r} else None}}")
    built.cli("run", "0-1")
    built.cli(*USABLE, "all")
    save_review(built.project().home, PLAIN.clip_ids[0], "review", "reject")
    built.cli("subset", "--from", "all", "--where", where, "--out", "out")
    Dataset("all").subset(where=where, out="python")
    assert loaded("out") == loaded("python") == sorted(set(EXPORTED) - {PLAIN.clip_ids[0]})
    for condition in (where, "clip_id NOT IN (SELECT clip_id FROM views WHERE valid_fraction < 2)"):
        built.cli("subset", "--from", "all", "--where", condition, "--out", "none", "--home", "other", status=2)
    assert not Path("none").exists()


@pytest.mark.one_quick_case
@pytest.mark.parametrize("table", ["clips", "opening"])
def test_a_condition_that_compares_clips_gives_the_same_in_any_home(world, table):
    column = {"clips": "start_frame", "opening": "begins"}[table]
    measure(world)
    command = [
        "subset",
        "--find",
        "lab = 'Beta'",
        "--where",
        f"{column} > (SELECT avg({column}) FROM {table})",
        "--out",
    ]
    world.cli(*command, "fresh")
    world.cli("run", "--all", "--misfit-share", 0.5)
    world.cli(*command, "used")
    assert tar_keys("fresh") == tar_keys("used") == HOSTILE.clip_ids[1:]


# A folder is checked against its table.


def test_a_new_version_copied_over_an_old_one_is_refused_until_its_command_has_run(built):
    built.cli(*USABLE, "out")
    narrower = ["subset", "--where", f"episode_uuid = '{PLAIN.uuid}'", "--out"]
    built.cli(*narrower, "new")
    shutil.copytree("new", "out", dirs_exist_ok=True)
    Path("mix.yaml").write_text("sources: [{shards: 'out/*/*.tar'}]")
    assert "another version" in built.cli("mix", "mix.yaml", "-o", "mixed", status=1).stderr
    for reader in (loaded, Dataset):
        with pytest.raises(DamagedError, match="another version"):
            reader("out")
    built.cli(*narrower, "out")
    assert data_files("out") == data_files("new")


@pytest.mark.parametrize("layout", ["wds", "h5"])
def test_chunks_that_were_copied_together_are_read_whole_or_not_at_all(built, layout):
    for number in (1, 2):
        built.cli(*USABLE, f"part{number}", "--chunk", f"{number}/2", "--format", layout)
        assert "1 of a subset's 2" in built.cli("subset", "--from", f"part{number}", "--out", "out", status=1).stderr
        shutil.copytree(f"part{number}", "together", dirs_exist_ok=True)
    assert "Found 10 of 10" in built.cli("subset", "--from", "together", "--out", "out").stderr
    assert loaded("out") == EXPORTED
    if layout == "wds":
        shutil.copytree("together", "unhidden", ignore=shutil.ignore_patterns(".*"))
        assert "hidden files" in built.cli("subset", "--from", "unhidden", "--out", "other", status=1).stderr


def test_two_requests_cannot_write_one_folder_at_once(world, hub):
    hub.cdn.fail(f"{S0}/package", "stall")
    with Command(*of_shard(S0)) as first:
        wait_until(lambda: hub.cdn.asked_for(S0))
        assert "Another command is writing" in world.cli(*of_shard(S1), status=1).stderr
        first.kill()
    world.cli(*of_shard(S1))
    assert loaded("out") == OF_S1


# A snapshot is such a table with a name.


def test_other_commands_are_not_the_same_dataset(built):
    hand_on(built)
    with h5py.File(built.trajectory(PLAIN), "r+") as file:
        file["action/joint_position"][...] += 1
    said = built.cli("snapshot", "checkout", "v1", "--out", "out", status=1).stderr
    assert f"lacks the actions of {len(PLAIN.clip_ids)} clips" in said and "the same as" not in said
    built.cli("run", "0-1")
    built.cli("snapshot", "create", "v2")
    assert built.json("snapshot", "diff", "v1", "v2", "--json")["changed"] == PLAIN.clip_ids
    assert f"{PLAIN.clip_ids[0]}: actions\n" in built.cli("snapshot", "diff", "v1", "v2").stdout


def test_diff_sees_changed_instructions(built, annotated):
    for name in ("v1", "v2"):
        built.cli("query", "SELECT instructions FROM inventory")
        built.cli("snapshot", "create", name)
        annotated.write_text(annotated.read_text().replace("Wipe the table", "Wipe it"))
    assert built.cli("snapshot", "diff", "v1", "v2").stdout.splitlines()[:-1] == [
        f"~ {SHORT.clip_ids[0]}: instructions"
    ]


@pytest.mark.parametrize("is_handed_on", [False, True])
def test_the_checkout_of_a_shuffled_mixture_has_its_tars(built, is_handed_on):
    Path("mix.yaml").write_text(f"shuffle: 99\n{EVERYTHING}")
    built.cli("run", "0-1", "--tar-size", "1.1MB")
    built.cli("mix", "mix.yaml", "-o", "mixed")
    if is_handed_on:
        hand_on(built, "--from", "mixed")
    else:
        built.cli("snapshot", "create", "v1", "--from", "mixed")
    assert "the same as" in built.cli("snapshot", "checkout", "v1", "--out", "out", "--tar-size", "1GB").stderr
    assert data_files("out") == data_files("mixed") and tar_keys("out") != sorted(tar_keys("out"))
    built.spoil_trajectory(JITTERY)
    built.cli("run", "1", status=1)
    with pytest.raises(BlockedError):
        loaded("out")


def test_a_file_without_an_id_moves_no_test_clip(built):
    hand_on(built)

    def without_id(lines, split=None):
        lines[0]["id"] = None
        for columns in (line["columns"] for line in lines if "split" in line.get("columns", ())):
            columns["clip_digest"] = [None] * len(columns["split"])
            columns["split"] = [split or label for label in columns["split"]]

    built.cli("snapshot", "import", edit_file(lambda lines: without_id(lines, "train")), "--name", "moved")
    assert "has no id" in built.cli("snapshot", "checkout", "moved", "--out", "out", status=1).stderr
    assert not Path("out").exists()
    built.cli("snapshot", "import", edit_file(without_id), "--name", "honest")
    built.cli("snapshot", "checkout", "honest", "--out", "out")
    assert data_files("out") == tree("their home/wds")


# The budget admits whole writes.


@pytest.mark.slow
def test_a_quota_that_is_killed_under_a_tight_budget_ends_when_it_is_run_again(world):
    world.republish(LARGE)
    world.cli("plan")
    shutil.copytree(world.root, "before")
    command = ["subset", "--find", "true", "--limit", 15, "--out", "world/out"]
    world.cli(*command)
    expected = data_files("world/out")
    world.set(
        disk_budget=stored_bytes(world, "world/out") + world.project().manifest.entry(S0).raw_member_bytes * 3 // 2
    )

    def start_again():
        shutil.rmtree(world.root)
        shutil.copytree("before", world.root)

    start_again()
    changes = killed(0, *command)
    assert data_files("world/out") == expected
    for point in range(1, changes, changes // 15):
        start_again()
        killed(point, *command)
        world.cli(*command)
        assert data_files("world/out") == expected, point


@pytest.mark.slow
@pytest.mark.parametrize("what_fills", ["budget", "disk"])
def test_four_workers_download_nothing_that_they_cannot_keep(world, hub, monkeypatch, what_fills):
    world.republish([[replace(spec, tracks=3000) for spec in shard] for shard in MANY])
    world.cli("plan")
    limit = stored_bytes(world) + world.project().manifest.entry(S0).raw_member_bytes * 7 // 2
    if what_fills == "budget":
        world.set(disk_budget=limit)
    else:
        usage = shutil.disk_usage(".")
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=limit - stored_bytes(world, "out")))
    world.cli("subset", "--find", "true", "--out", "out", "--workers", 4, status=1)
    written = sorted({path.name[:12] for path in Path("out").glob("*/*.tar")})
    assert sorted(hub.downloads()) == written and 0 < len(written) < 4
    assert stored_bytes(world, "out") <= limit + SMALL_FILES


def test_a_subset_anywhere_in_the_home_counts_towards_the_budget(built):
    built.cli(*USABLE, built.home / "a")
    room = stored_bytes(built) + sum(path.stat().st_size for path in built.home.glob("a/*/*.tar")) // 3
    assert "waits for disk" in built.cli(*USABLE, built.home / "b", "--disk-budget", room, status=1).stderr
    assert stored_bytes(built) <= room + SMALL_FILES


# Fetching one episode.


def test_a_fetch_downloads_its_own_shard_alone_when_others_were_deleted(world, hub):
    world.republish(MANY)
    for shard in MANY[:3]:
        Dataset().fetch(shard[0].uuid)
    Dataset().fetch(MANY[0][1].uuid)
    for spec in (MANY[0][0], MANY[1][0], MANY[2][0]):
        (world.home / f"subsets/fetched-episodes/{spec.uuid}_flows.h5").unlink()
    hub.downloads()
    assert Dataset().fetch(MANY[3][0].uuid).clips and hub.downloads() == ["shard-000003"]
    assert Dataset().fetch(MANY[0][1].uuid).clips and hub.downloads() == []
    assert Dataset(world.home / "subsets/fetched-episodes").episodes() == [MANY[0][1].uuid, MANY[3][0].uuid]


def test_a_read_only_home_copies_and_says_that_a_download_needs_ones_own(world, hub, monkeypatch):
    world.cli("run", "0")
    hub.downloads()
    monkeypatch.setattr(Store, "writable", property(lambda store: store.root != world.home))
    before = tree(world.home)
    assert [clip.id for clip in Dataset().fetch(PLAIN.uuid).clips] == PLAIN.clip_ids
    with pytest.raises(PointWorldError, match="a home of your own"):
        Dataset().fetch(SHORT.uuid)
    said = world.cli("subset", "--find", "lab = 'Alpha'", "--out", "out", "--max-stride", 3, status=1).stderr
    assert "a home of your own" in said and tar_keys("out") == PLAIN.clip_ids
    assert (hub.downloads(), tree(world.home)) == ([], before)
