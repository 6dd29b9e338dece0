import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import webdataset
import yaml
from PIL import Image

from pointworld_assets import ClipDataset
from tests.world import HOSTILE, JITTERY, PLAIN, SHORT, World, flip_byte, tar_keys, tar_samples


def write_tar(name, samples):
    with webdataset.TarWriter(name) as tar:
        for sample in samples:
            tar.write(sample)


@pytest.fixture
def mix(tmp_path):
    """Tars from another tool: a-0 to a-2 and b-0 to b-2, of 100 samples each."""
    for name in (f"{letter}-{number}" for letter in "ab" for number in range(3)):
        write_tar(f"{name}.tar", ({"__key__": f"{name}/{n:02d}", "cls": n, "txt": name} for n in range(100)))

    def run(spec, *options, status=0, out="out.tar"):
        Path("spec.yaml").write_text(spec if isinstance(spec, str) else yaml.safe_dump(spec))
        result = World(tmp_path).cli("mix", "spec.yaml", "-o", out, *options, status=status)
        run.said, run.stdout = result.stderr, result.stdout_bytes
        return [sample["__key__"] for sample in tar_samples(out)] if not status and out.endswith(".tar") else None

    return run


A, B = {"shards": "a-{0..2}.tar"}, {"shards": "b-{0..2}.tar"}
ALL_A = [f"a-{tar}/{n:02d}" for tar in range(3) for n in range(100)]


def share_of_a(keys):
    return sum(key.startswith("a") for key in keys) / len(keys)


def test_one_source_is_copied_in_order(mix):
    assert mix({"sources": [A]}) == ALL_A
    assert tar_samples("out.tar") == tar_samples("a-0.tar", "a-1.tar", "a-2.tar")


def test_weights_and_probabilities_set_the_shares_which_are_reported(mix):
    endless = {"nrepeats": 1000}
    keys = mix({"sources": [A | endless | {"weight": 6, "probability": 0.5}, B | endless]}, "-c", "3000")
    assert (len(keys), share_of_a(keys)) == (3000, pytest.approx(0.75, abs=0.03))
    assert f"asked 75.0%, achieved {share_of_a(keys):.1%}" in mix.said


def test_stop_first_says_what_was_left_and_stop_all_leaves_nothing(mix):
    spec = {"sources": [A | {"weight": 5}, B], "shuffle": 50}
    keys = mix(spec)
    assert set(ALL_A) < set(keys) and len(keys) < 400
    assert "a-{0..2}.tar ran out" in mix.said and "the rest left unread" in mix.said
    assert len(set(mix(spec | {"stop": "all"}))) == 600


def test_nstreams_nrepeats_and_shuffle(mix):
    assert mix({"sources": [A | {"nstreams": 2}]})[:4] == ["a-0/00", "a-1/00", "a-0/01", "a-1/01"]
    assert mix({"sources": [A | {"nrepeats": 2}]}) == ALL_A * 2
    for keys in (mix({"sources": [A | {"shuffle": 40}]}), mix({"sources": [A]}, "--shuffle", "40")):
        assert sorted(keys) == ALL_A != keys


def test_equal_seeds_give_equal_bytes_so_skip_resumes(mix):
    spec = {"sources": [A | {"shuffle": 9, "probability": 0.8}, B], "shuffle": 30, "seed": 5}
    whole = mix(spec)
    mix(spec, out="-")
    assert mix.stdout == Path("out.tar").read_bytes()
    assert mix(spec, "-c", "120") + mix(spec, "--skip", "120") == whole
    assert mix(spec, "--skip", "7", "--count", "2", "-v") == whole[7:9] == mix.said.splitlines()[:2]
    assert mix(spec | {"seed": 6}) != whole


def test_repeated_keys_stay_separate_samples(mix):
    write_tar("same.tar", ({"__key__": "same", "cls": n} for n in range(3)))
    mix({"sources": [{"shards": "same.tar", "nrepeats": 2}]})
    assert [sample["cls"] for sample in webdataset.WebDataset("out.tar", shardshuffle=False).decode()] == [0, 1, 2] * 2


def test_rename_deletes_and_convert_changes_image_formats(mix):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 8, 4), np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    write_tar("images.tar", [{"__key__": "x", "png": png.getvalue(), "mask.png": png.getvalue(), "cls": 1, "txt": "t"}])
    rename = [{"from": "cls", "to": "label.cls"}, {"from": "txt", "to": ""}, {"from": "absent", "to": "other"}]
    convert = [{"from": "png", "to": "jpg"}, {"from": "mask.png", "to": "mask.ppm"}]
    mix({"sources": [{"shards": "images.tar", "rename": rename, "convert": convert}]})
    [sample] = tar_samples("out.tar")
    assert sorted(sample) == ["__key__", "jpg", "label.cls", "mask.ppm"]
    assert Image.open(io.BytesIO(sample["jpg"])).format == "JPEG"
    np.testing.assert_array_equal(Image.open(io.BytesIO(sample["mask.ppm"])), pixels[..., :3])


def test_compressed_and_missing_tars(mix):
    Path("a-3.tar").write_bytes(gzip.compress(Path("b-0.tar").read_bytes()))
    mix({"sources": [{"shards": "a-{0..4}.tar"}]}, status=1)
    assert "a-4.tar does not exist" in mix.said
    assert len(mix({"sources": [{"shards": "a-{0..4}.tar", "allow_missing": True}]})) == 400


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 40_960), lambda path: flip_byte(path, 40_970)])
def test_a_damaged_tar_is_an_error_and_the_old_output_stays(mix, damage):
    mix({"sources": [B]})
    before = Path("out.tar").read_bytes()
    damage("a-1.tar")
    mix({"sources": [A]}, status=1)
    assert "a-1.tar is not a readable tar" in mix.said
    assert (Path("out.tar").read_bytes(), list(Path().glob(".*partial"))) == (before, [])


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"sources": [A | {"wieght": 1}]}, "sources.0.wieght: unknown key"),
        ({"sources": [A], "shufle": 1}, "shufle: unknown key"),
        ({"sources": [A, B | {"weight": -1}]}, "sources.1.weight"),
        ({"sources": [A | {"weight": 0}]}, "weight 0"),
        ({"sources": [{"weight": 1}]}, "either shards or where"),
        ({"sources": [{"shards": "pipe:cat a-0.tar"}]}, "no command is run"),
        ({"sources": [{"shards": "a-{0..9999}{0..9999}.tar"}]}, "limit"),
        ({"sources": [A | {"rename": [{"from": "cls", "to": "txt"}]}]}, "has that field already"),
        ({"sources": [A | {"convert": [{"from": "png", "to": "mp4"}]}]}, "cannot convert to 'mp4'"),
        ({"sources": [{"shards": "d-{000000000..999999999}.tar"}]}, "limit of 1,000,000 tars"),
        ({"sources": [{"shards": "{{0..99999}{0..99999},x}"}]}, "limit of 1,000,000 tars"),
        ({"sources": [{"shards": "{" * 2000 + "a" + "}" * 2000}]}, "limit of 100 braces"),
        ({"sources": [A], "count": 10**19}, "less than or equal to 1000000000000000"),
        ("sources: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("sources:\n- shards: a-0.tar\n  shards: b-0.tar", "appears twice"),
    ],
)
def test_a_wrong_spec_is_named(mix, spec, cause):
    mix(spec, status=2)
    assert cause in mix.said


def test_a_source_is_never_overwritten(mix):
    mix({"sources": [A]}, out="a-1.tar", status=2)
    assert len(tar_samples("a-1.tar")) == 100


@pytest.mark.parametrize("out", ["pointworld-data/wds/test/x.tar", "pointworld-data/staging/mine"])
def test_nothing_is_written_into_the_homes_own_folders(mix, out):
    mix({"sources": [A]}, out=out, status=2)
    assert not Path(out).exists()


def test_globs_are_taken_and_a_folder_is_told_apart_from_a_missing_tar(mix):
    assert mix({"sources": [{"shards": "a-*.tar"}]}) == ALL_A
    mix({"sources": [{"shards": ".", "allow_missing": True}]}, status=2)
    assert "is a folder" in mix.said


def test_where_sources_hold_test_clips_only_when_asked(built, mix):
    assert mix({"sources": [{"where": "true"}]}) == HOSTILE.clip_ids + JITTERY.clip_ids
    assert mix({"sources": [{"where": "lab = 'Beta' OR split <> 'test'"}]}) == HOSTILE.clip_ids + JITTERY.clip_ids
    assert mix({"sources": [{"where": "lab = 'Beta' OR NOT split = 'test'"}]}) == HOSTILE.clip_ids + JITTERY.clip_ids
    assert "1 test clips meet" in mix.said and "Searched 2 of 3 shards; 1 blocked" in mix.said
    for condition in ("split = 'test'", "'test' = split", "split LIKE 'te%'", "NOT split IN ('train', 'excluded')"):
        assert mix({"sources": [{"where": condition}]}) == PLAIN.clip_ids + SHORT.clip_ids
    assert len(mix({"sources": [{"where": "split IN ('train', 'test')"}]})) == 10
    mix({"sources": [{"where": "lab = 'Alpha'", "split": "all", "nrepeats": 2}]}, "-c", "9", out="mixed")
    assert tar_keys("mixed", "train") == JITTERY.clip_ids
    assert [sample["__key__"] for sample in ClipDataset("mixed", split="test")] == (PLAIN.clip_ids * 2)[:6]
    assert json.loads(Path("mixed/report.json").read_text())["sources"][0]["unread"] == 5
    built.spoil_trajectory(JITTERY)
    mix({"sources": [{"where": "true"}]}, status=1)
    assert "not current" in mix.said


def test_older_tars_cannot_bring_a_refused_clip_back(built, mix):
    built.cli("subset", "--where", "true", "--out", "older")
    built.spoil_trajectory(JITTERY), built.build()
    mix({"sources": [{"shards": "older/train/shard-00000{0,1}-train-00000.tar"}]}, status=1)
    assert "the gate has refused" in mix.said


def test_buffers_hold_references_and_not_samples(built, mix):
    spec = {"sources": [{"where": "true", "nrepeats": 200, "shuffle": 500}], "shuffle": 500}
    mix(spec, "-c", "1")
    tracemalloc.start()
    mix(spec, "-c", "3")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000_000  # The thousand buffered samples are 280 MB.


@pytest.mark.parametrize("compress", [partial(gzip.compress, compresslevel=0), bz2.compress, lzma.compress])
def test_a_flipped_bit_in_a_compressed_tar_is_found_even_if_only_its_start_is_drawn(mix, compress):
    Path("c.tar.gz").write_bytes(compress(Path("a-0.tar").read_bytes()))
    assert mix({"sources": [{"shards": "c.tar.gz"}]}) == ALL_A[:100]
    flip_byte("c.tar.gz")
    mix({"sources": [{"shards": "c.tar.gz"}]}, "-c", "1", out="new.tar", status=1)
    assert "not a readable tar" in mix.said and not Path("new.tar").exists()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_tars_joined_by_cat_are_refused(mix, pack):
    Path("c.tar").write_bytes(b"".join(pack(Path(f"a-{n}.tar").read_bytes()) for n in range(2)))
    mix({"sources": [{"shards": "c.tar"}]}, status=1)
    assert "list them one by one" in mix.said


def test_fields_match_whatever_their_case(mix):
    write_tar("upper.tar", [{"__key__": "a", "txt": "t"}])
    with tarfile.open("upper.tar", "a") as tar:
        tar.addfile(tarfile.TarInfo("a.JPEG"))
    mix({"sources": [{"shards": "upper.tar", "rename": [{"from": "jpeg", "to": "jpg"}]}]})
    assert sorted(tar_samples("out.tar")[0]) == ["__key__", "jpg", "txt"]


@pytest.mark.parametrize(("kind", "status"), [("tiff", 0), ("pgm", 0), ("jpg", 1), ("ppm", 1), ("webp", 1), ("gif", 1)])
def test_convert_keeps_16_bits_or_refuses(mix, kind, status):
    depth = np.array([[0, 200, 900, 2500]], np.uint16)
    Image.fromarray(depth).save(png := io.BytesIO(), "PNG")
    write_tar("depth.tar", [{"__key__": "x", "png": png.getvalue()}])
    mix({"sources": [{"shards": "depth.tar", "convert": [{"from": "png", "to": kind}]}]}, status=status)
    assert status or np.array_equal(Image.open(io.BytesIO(tar_samples("out.tar")[0][kind])), depth)


def test_without_an_output_the_tar_goes_to_a_pipe(mix, tmp_path):
    mix({"sources": [A]})
    assert World(tmp_path).cli("mix", "spec.yaml").stdout_bytes == Path("out.tar").read_bytes()
