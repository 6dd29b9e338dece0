"""A dataset owns its splits, they share no frame, and its recipe gives it again in any home."""

import hashlib
import json
import os
import shutil
import warnings
from collections import Counter
from itertools import combinations
from pathlib import Path

import h5py
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pointworld_assets import ClipDataset, ClipLoader, Dataset, SamplePoints, UsageError
from pointworld_assets.droid.ids import clip_id_in, clip_order, lab_of
from pointworld_assets.tables import splits
from tests.world import (
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    SHORT,
    SPLIT,
    EpisodeSpec,
    folder_samples,
    invoke,
    split_file,
    tar_keys,
    tree,
)

SMALL = {"tracks": 20, "cameras": 1, "frames": 36}
VARIED = [
    [EpisodeSpec("A", 0, **SMALL), EpisodeSpec("A", 1, stride=3, **SMALL), EpisodeSpec("B", 2, **SMALL)],
    [EpisodeSpec("B", 4, **SMALL), EpisodeSpec("C", 6, **SMALL), EpisodeSpec("C", 8, has_trajectory=False, **SMALL)],
    [EpisodeSpec("A", 10, **SMALL), EpisodeSpec("D", 12, shifted_start=5, **SMALL)],
]
EPISODES = [spec for shard in VARIED for spec in shard]


def labels(folder):
    """By what its tars hold."""
    return {key: split for split in ("train", "val", "test") for key in tar_keys(folder, split)}


def frames(clip_ids):
    return {(uuid, frame) for uuid, start, end in map(clip_order, clip_ids) for frame in range(start, end)}


def shared_frames(labelled):
    by_split = [frames(one for one in labelled if labelled[one] == split) for split in ("train", "val", "test")]
    return set().union(*(first & second for first, second in combinations(by_split, 2)))


def report_of(folder):
    return json.loads(Path(folder, "report.json").read_text())


def by_clip(world):
    """A split like the paper's, which puts one clip of an episode in the test set."""
    world.set(split=split_file(Path("split.json").absolute(), [PLAIN.clip_ids[0], JITTERY.clip_ids[2]]))


SPECS = ["none", "lab = 'B'", "scene_id:0.4", "episode_uuid:0.3", "start_frame = 10", "clip_id:0.2", "score > 0.7"]
CHOICES = [
    ["--find", "true"],
    ["--find", "lab <> 'C'", "--where", "start_frame < 25"],
    ["--find", "true", "--where", "score < 0.8"],
    ["--find", "true", "--where", "split <> 'val'"],
    ["--where", "usable"],
    ["episodes.txt", "--exclude", "worst.txt"],
]
HOMES = st.fixed_dictionaries(
    {
        "split": st.sampled_from(["episode:0", "episode:0.4", "by-clip.json"]),
        "misfit_share": st.sampled_from([0, 0.2]),
        "max_stride": st.sampled_from([2, 4]),
        "allow_unverified": st.booleans(),
    }
)
LOOSE = {"split": "by-clip.json", "misfit_share": 0.2, "max_stride": 4, "allow_unverified": True}
STRICT = {"split": "episode:0.4", "misfit_share": 0, "max_stride": 2, "allow_unverified": False}


@pytest.mark.slow
def test_splits_share_no_frame_growth_moves_no_clip_and_a_recipe_gives_its_id_in_any_home(world):
    world.republish(VARIED)
    clip_ids = [clip_id for spec in EPISODES for clip_id in spec.clip_ids]
    split_file(Path("by-clip.json"), clip_ids[::7])
    Path("episodes.txt").write_text("\n".join(spec.uuid for spec in EPISODES[1:]))
    Path("worst.txt").write_text("\n".join(clip_ids[::9]))
    Path("scores.csv").write_text("clip_id,score\n" + "".join(f"{c},0.{n * 7 % 10}\n" for n, c in enumerate(clip_ids)))
    Path("other.csv").write_text(f"clip_id,score\n{clip_ids[0]},0.9\n")

    def made(*arguments, out):
        result = invoke("subset", *arguments, "--workers", 1, "--out", f"made/{out}")
        assert result.exit_code in (0, 1), result.output
        return labels(f"made/{out}")

    @settings(max_examples=int(os.environ.get("ANY_ORDER_EXAMPLES", 12)))
    @given(
        choice=st.sampled_from(CHOICES),
        test=st.none() | st.sampled_from(SPECS),
        val=st.none() | st.sampled_from(SPECS),
        quota=st.sampled_from([[], ["--per-episode", 2], ["--balance", "lab"], ["--balance", "building", "--seed", 1]]),
        limit=st.integers(2, 20),
        own=HOMES,
        other=HOMES,
    )
    @example(choice=CHOICES[0], test=None, val="scene_id:0.4", quota=[], limit=30, own=LOOSE, other=STRICT)
    @example(choice=CHOICES[0], test=None, val="clip_id:0.2", quota=[], limit=30, own=STRICT, other=LOOSE)
    def check(choice, test, val, quota, limit, own, other):
        shutil.rmtree("made", ignore_errors=True)
        world.set(home="made/own", keep="tables", **own)
        Dataset().run("0-1"), world.cli("table", "add", "scores", "scores.csv")
        held_out = [*(["--test", test] if test else []), *(["--val", val] if val else [])]
        request = [*choice, *held_out, *quota]
        small = made(*request, "--limit", limit, out="small")
        grown = made(*request, "--limit", limit + 15, out="grown")
        apart = made("--find", "true", "--where", "split <> 'train'", *held_out, out="apart")
        assert not shared_frames(grown | apart)
        assert all(grown[one] == apart[one] for one in grown.keys() & apart.keys())
        assert all(grown[one] == small[one] for one in grown.keys() & small.keys())
        assert small.keys() <= grown.keys() or choice[0] == "--where"  # The catalog may have grown.
        if not grown:
            return
        world.set(home="made/other", **other)
        Dataset().run("0,2"), world.cli("table", "add", "scores", "other.csv")
        catalog = world.rows("SELECT clip_id, split FROM clips")
        shutil.copy("made/grown/recipe.yaml", "made/handed-on.yaml")
        assert made("made/handed-on.yaml", out="again") == grown
        assert report_of("made/again")["id"] == report_of("made/grown")["id"]
        assert all(row in world.rows("SELECT clip_id, split FROM clips") for row in catalog)

    check()


def test_a_lab_and_whole_scenes_are_held_out_and_the_audit_says_so(world):
    world.republish(VARIED[:2])
    said = world.cli(
        "subset", "--find", "lab <> 'C'", "--test", "lab = 'B'", "--val", "start_frame = 25", "--out", "out"
    )
    held, audit = labels("out"), report_of("out")["audit"]
    assert Counter((lab_of(one), split) for one, split in held.items()) == {
        ("A", "train"): 6,
        ("A", "val"): 2,
        ("B", "test"): 12,
    }
    assert audit["splits"]["test"] == {"clips": 12, "episodes": 2, "scenes": 2, "labs": 1}
    assert audit["shared"][0] == {
        "splits": ["train", "val"],
        "clips_sharing_frames": 0,
        "episodes": 2,
        "scenes": 1,
        "labs": 1,
    }
    for line in (
        "Taken out: 4 sharing frames with a test or val clip",
        "train and val share no frame, but 2 episodes, 1 scene and 1 lab.",
        "train and test share no frame, episode, scene or lab.",
    ):
        assert line in said.stderr and line in Path("out/README.md").read_text()
    assert " 0 " not in said.stderr
    assert Dataset("out").table("clips").set_index("clip_id").split.to_dict() == held


def test_a_fraction_holds_out_whole_values_and_test_and_val_both_get_theirs(world):
    world.republish([[EpisodeSpec("A", n, frames=11, tracks=5, cameras=1) for n in range(60)]])
    world.cli("subset", "--find", "true", "--test", "scene_id:0.3", "--val", "scene_id:0.3", "--out", "out")
    clips = Dataset("out").table("clips")
    assert clips.groupby("scene_id").split.nunique().max() == 1 and clips.scene_id.nunique() == 30
    assert all(4 <= count <= 16 for count in clips.groupby("split").scene_id.nunique()) and clips.split.nunique() == 3


@pytest.mark.parametrize("spec", ["scene_id:0.5", "scene_id = '1'"])
def test_a_clip_whose_scene_is_unknown_is_in_no_split(world, spec):
    def forget_the_scene(spec, path):
        with h5py.File(path, "r+") as file:
            if spec == PLAIN:
                del file.attrs["scene_id"]

    world.republish(edit=forget_the_scene)
    report = world.json("subset", "--find", "lab = 'Alpha'", "--test", spec, "--out", "out", "--json")
    assert (set(labels("out")), report["taken_out"]["no_value"]) == (set(JITTERY.clip_ids), len(PLAIN.clip_ids))


def test_train_clips_keep_clear_of_test_clips_in_another_folder_and_before_the_quota_draws(built):
    by_clip(built)
    choice = ["--find", "lab = 'Alpha'", "--where", "split = 'train'"]
    report = built.json("subset", *choice, "--limit", 1, "--out", "out", "--json")
    assert labels("out") == {PLAIN.clip_ids[3]: "train"} and report["taken_out"]["overlap"] == 4
    assert not any("Warning: the set has no t" in note for note in report["notes"])
    assert "4 clips share frames" in built.cli("subset", *choice, "--allow-overlap", "--out", "out").stderr
    assert len(labels("out")) == 5


def test_a_list_of_clip_ids_and_the_homes_tars_keep_their_overlap_and_the_audit_tells(world):
    by_clip(world), world.build()
    Path("clips.txt").write_text("\n".join(PLAIN.clip_ids)), Path("episode.txt").write_text(PLAIN.uuid)
    assert "train and test share frames in 1 test clip" in world.cli("subset", "clips.txt", "--out", "a").stderr
    world.cli("subset", "episode.txt", "--out", "b")
    assert (len(labels("a")), len(labels("b"))) == (4, 2) and labels("a").items() <= labels(world.home / "wds").items()
    world.cli("subset", "--from", "a", "--out", "c")
    assert labels("c") == labels("b")


def test_the_papers_recipe_is_exact(world, monkeypatch):
    by_clip(world)
    monkeypatch.setattr(splits, "PAPER_SHA256", hashlib.sha256(Path("split.json").read_bytes()).hexdigest())
    said = world.cli("subset", "--find", "has_test_clips", "--where", "split = 'test'", "--out", "out").stderr
    assert labels("out") == {PLAIN.clip_ids[0]: "test", JITTERY.clip_ids[2]: "test"}
    assert "2 of the paper's" in said and "Warning" not in said
    world.cli("subset", "--find", "lab = 'Alpha'", "--test", "none", "--val", "paper", "--out", "val")
    assert tar_keys("val", "val") == sorted(labels("out"))


@pytest.mark.one_quick_case
@pytest.mark.parametrize("way", ["flag", "environment", "python", "test"])
def test_a_subset_never_changes_the_homes_labels(world, way):
    world.build(S0)
    before, find = tree(world.home / "tables/clips"), "lab IN ('Alpha', 'Beta')"
    if way == "python":
        Dataset(split="episode:1").subset(find=find, out="out")
    else:
        world.set(split="episode:1" if way == "environment" else SPLIT)
        options = {"flag": ["--split", "episode:1"], "test": ["--test", "true"]}.get(way, [])
        world.cli("subset", "--find", find, *options, "--out", "out")
    assert set(labels("out").values()) == {"test"} and before.items() <= tree(world.home / "tables/clips").items()
    world.set(split=SPLIT)
    assert world.states()[S0] == "done"
    if way != "environment":  # The shard that it downloaded has the home's labels too.
        assert set(world.column(f"SELECT split FROM clips WHERE episode_uuid = '{JITTERY.uuid}'")) == {"train"}


def test_a_home_that_sets_no_split_keeps_the_one_that_labelled_it(world):
    world.cli("run", "0", "--split", "episode:0"), world.set(split="")
    world.cli("subset", "--find", "lab = 'Alpha'", "--split", "episode:1", "--out", "out")
    assert set(labels("out").values()) == {"test"} and world.column("SELECT DISTINCT split FROM clips") == ["train"]


def test_a_folder_that_is_split_anew_keeps_clear_of_held_out_clips_that_it_lacks(built):
    built.cli("subset", "--where", "lab = 'Alpha' AND start_frame > 0", "--test", "none", "--out", "later")
    built.cli("subset", "--from", "later", "--test", "start_frame = 0", "--out", "out")
    assert labels("out") == {PLAIN.clip_ids[3]: "train"}


def test_a_folder_is_split_anew_with_no_home(built):
    built.cli("subset", "--where", "true", "--out", "all")
    built.set(home="none")
    built.cli("subset", "--from", "all", "--val", "lab = 'Beta'", "--out", "with-val")
    assert (tar_keys("with-val", "val"), tar_keys("with-val", "test")) == (HOSTILE.clip_ids, tar_keys("all", "test"))
    built.cli("subset", "--from", "with-val", "--test", "none", "--where", "split = 'train'", "--out", "train")
    assert set(labels("train")) == {*PLAIN.clip_ids, *JITTERY.clip_ids, *SHORT.clip_ids}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("0.1", "no condition"),
        ("lab", "no condition"),
        ("IRIS", "not found"),
        ("scene:0.1", "not found"),
        ("scene_id:10%", "from 0 to 1"),
        ("scene_id:1.5", "from 0 to 1"),
        ("random() < 0.1", "by chance"),
        ("state = 'done'", "state"),
        ("split.json", "goes with --split"),
        ("start_frame > (SELECT avg(start_frame) FROM clips)", "compares clips"),
    ],
)
def test_a_wrong_split_is_refused_before_any_download(world, hub, spec, cause):
    said = world.cli("subset", "--find", "true", "--val", spec, "--out", "out", status=2).stderr
    assert cause in said and "COLUMN:FRACTION" in said and not hub.downloads() and not Path("out").exists()


def test_only_a_split_that_was_asked_for_is_missed(built):
    def said(*options):
        return built.cli("subset", "--find", f"episode_uuid = '{JITTERY.uuid}'", *options, "--out", "out").stderr

    assert "no test clip" in said() and "no val clip" in said("--test", "none", "--val", "lab = 'Beta'")
    assert "holds out none" in said("--test", "lab = 'alpha'")
    assert "Warning" not in said("--test", "none") + said("--split", "episode:0") + said("--where", "split = 'train'")


def test_the_audit_counts_neighbours_of_excluded_clips_and_bad_calibration(world):
    def move_a_camera(spec, path):
        with h5py.File(path, "r+") as file:
            if spec == JITTERY:
                file["0:11/camera_20000001_ext/extrinsic"][0, 3] += 0.5

    world.republish(edit=move_a_camera)
    said = world.cli("subset", "--find", "lab = 'Alpha'", "--exclude", PLAIN.clip_ids[0], "--out", "out").stderr
    for line in ("share frames with an excluded clip: 2.", "calibration disagrees with their data: 1."):
        assert line in said and line in Path("out/README.md").read_text()


def test_val_is_a_split_for_loaders_snapshots_and_lineage(built):
    built.cli("subset", "--where", "true", "--val", f"episode_uuid = '{JITTERY.uuid}'", "--out", "out")
    loader = ClipLoader("out", split="val", batch_size=2)
    assert loader.clip_ids == JITTERY.clip_ids and loader.id == report_of("out")["id"]
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    assert built.json("lineage", "state.json", "--json")["split"] == "val"
    built.cli("snapshot", "create", "v1", "--from", "out"), built.cli("snapshot", "export", "v1", "-o", "v1.gz")
    built.set(home="other"), built.cli("snapshot", "import", "v1.gz")
    built.cli("snapshot", "checkout", "v1", "--out", "copy")
    assert tree("copy/val") == tree("out/val") != {} and report_of("copy")["id"] == loader.id
    built.cli("subset", "--find", "lab = 'Alpha'", "--out", "out")
    assert not Path("out/val").exists()
    with pytest.raises(UsageError, match=r"no val samples.*--val"):
        ClipDataset("out", split="val")


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_val_or_test_loader_gives_each_clip_once_with_the_same_draws(built, split):
    built.cli("subset", "--where", "true", "--test", "none", "--out", "all")
    options = ["--test", "none", "--val", "lab = 'Alpha'"] if split == "val" else ["--test", "lab = 'Alpha'"]
    built.cli("subset", "--from", "all", *options, "--out", "out")

    def loader(**told):
        return ClipLoader("out", split=split, batch_size=2, transform=SamplePoints(8), **told)

    def one_pass(batches):
        return [(sample["__key__"], sample["scene_flows"].tobytes()) for batch in batches for sample in batch]

    with warnings.catch_warnings(action="error"):
        default = loader()
        next(iter(default))
        first = one_pass(default)
        assert [key for key, _ in first] == [*PLAIN.clip_ids, *JITTERY.clip_ids] and one_pass(default) == first
        assert sorted(one for rank in (0, 1) for one in one_pass(loader(rank=rank, world_size=2))) == sorted(first)
        assert sorted(shuffled := one_pass(loader(shuffle=True))) == sorted(first) and shuffled != first
        assert one_pass(loader(remainder="drop")) == first[:6]
    # An earlier release's test loaders were shuffled.
    earlier = loader(evaluation=False, remainder="uneven")
    seen = one_pass([next(iter(earlier))])
    default.load_state_dict(earlier.state_dict())
    assert sorted(key for key, _ in [*seen, *one_pass(default)]) == sorted(key for key, _ in first)


def mixed(world, spec, out="mixed", status=0):
    Path("mix.yaml").write_text(yaml.safe_dump(spec))
    return world.cli("mix", "mix.yaml", "-o", out, status=status).stderr


def test_a_mixture_of_differently_split_subsets_has_no_clip_on_both_sides(built):
    built.cli("subset", "--where", "true", "--test", "none", "--out", "a")
    built.cli("subset", "--where", "lab = 'Alpha'", "--test", "start_frame = 0", "--out", "b")
    spec = {"stop": "all", "sources": [{"shards": "a/*/*.tar"}, {"shards": "b/*/*.tar"}]}
    said = mixed(built, spec)
    assert tar_keys("mixed", "test") == tar_keys("b", "test") and not shared_frames(labels("mixed"))
    assert set(tar_keys("mixed", "train")) == {PLAIN.clip_ids[3], *HOSTILE.clip_ids, *SHORT.clip_ids}
    assert "split 2 clips in different ways" in said and "Left out 4 clips" in said
    mixed(built, spec | {"allow_overlap": True})
    assert set(map(clip_id_in, tar_keys("mixed", "train"))) == set(labels("a")) - set(tar_keys("b", "test"))
    for folder in "ab":  # Without indexes, only reading tells.
        shutil.copytree(folder, f"bare/{folder}", ignore=shutil.ignore_patterns("index", ".*", "report.json"))
    bare = {"stop": "all", "sources": [{"shards": "bare/*/*/*.tar"}]}
    assert "both in" in mixed(built, bare, out="refused", status=1) and not folder_samples("refused")


def test_a_mixture_of_train_tars_takes_no_clip_that_another_of_their_folders_holds_out(built):
    built.cli("subset", "--where", "true", "--test", "none", "--out", "a")
    built.cli("subset", "--where", "true", "--test", "lab = 'Beta'", "--val", "start_frame = 15", "--out", "b")
    mixed(
        built, {"stop": "all", "sources": [{"shards": "a/train/*.tar"}, {"shards": "b/train/*.tar"}, {"where": True}]}
    )
    assert (
        set(map(clip_id_in, labels("mixed"))) == set(tar_keys("b", "train")) == {PLAIN.clip_ids[0], *JITTERY.clip_ids}
    )


def test_a_mixtures_condition_keeps_clear_of_the_homes_test_clips(world):
    by_clip(world), world.build()
    spec = {"sources": [{"where": f"episode_uuid = '{PLAIN.uuid}'"}]}
    assert "Left out 2 train clips" in mixed(world, spec) and tar_keys("mixed") == PLAIN.clip_ids[3:]
    mixed(world, spec | {"allow_overlap": True})
    assert tar_keys("mixed") == PLAIN.clip_ids[1:]


def test_a_dry_run_expects_fewer_clips_of_episodes_that_have_test_clips(world):
    world.republish([[EpisodeSpec("A", n, frames=66, tracks=5, cameras=1)] for n in range(3)])
    world.set(split=split_file(Path("split.json").absolute(), [EpisodeSpec("A", n).uuid + "-25:36" for n in range(3)]))
    plans = (
        world.json("subset", "--find", "true", "--limit", 12, *more, "--dry-run", "--json")
        for more in ([], ["--allow-overlap"])
    )
    assert [len(plan["shards"]) for plan in plans] == [2, 1]
