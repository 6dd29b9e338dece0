import json
import os
import subprocess
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import pytest

from pointworld_assets import ClipLoader, Dataset, UsageError
from pointworld_assets.datasets import lists
from pointworld_assets.datasets.lists import read_list
from tests.world import COMMAND, PLAIN, SHORT, tar_keys

EPISODE = "AUTOLab+t3d58310+2023-08-12-12h-08m-02s"
A, B = f"{EPISODE}-5:16", "RAIL+ah6fcd56+2023-06-05-16h-11m-49s-0:8"


def read(tmp_path, content):
    (tmp_path / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_list(tmp_path / "list")


@pytest.mark.parametrize(
    "content",
    [
        f"{A}\n{B}",
        f"\ufeff{A}\r\n\r\n  {B}\u00a0\r\n{A}\r\n",
        f"{A}\r{B}\r".encode("utf-16"),
        f"Clips for Zoë\n# not {EPISODE}\n{EPISODE}_flows-5:16\n{B}\n".encode("cp1252"),
        f"{A}, {B}",
        f"задача;clip_id\nоткрыть ящик;{A}\nзакрыть;{B}\n".encode("cp1251"),
        f"{A}\n{B}\n".encode("utf-32"),
        f'task,clip_id\n#2 block goes in the bowl,{A}\n"# not a comment\n# nor this",{B}\n',
        f"score (a,b);clip_id\n1,5;{A}\n2,5;{B}\n",
        f"clip_id similar_to\n{A} {EPISODE}-0:11\n{B} none\n",
        f"{A}  # a good grasp\n{B}\n",
        f"Clip ID\n{A}\n{B}\n",
        f"```csv\nclip_id,score\n\x1b[32m{A}\x1b[0m,1\n{B},2\nTotal,3\n```",
        f"note,clip_id\ntotal failure,{A}\nx,{B}",
        f'// picks\n["{A}", "{B}"]',
        f"{A} {B}",
        f"{EPISODE} {A}\n{B}",
        f"out/{A}.npz out/{B}.npz",
        f"my runs/{EPISODE}/{A}.scene_flows.npy\nC:\\clips\\{B.replace(':', '_')}.npy",
        f"file,size\nexport/{EPISODE}/5:16/tracks.npy,1\nhttps://host/{quote(B)}.npz,2",
        f"clips\n{A};{B}",
        f"sep=;\nMy picks;;\n;;\nNote; Clip ID ;Episode\n1,5;{A};{EPISODE}\n;;\nx;{B};\n",
        f'task,clip_id,similar_to\n"two\nlines, ""quoted""",{A},{EPISODE}-0:11\nx,"{B}",\n',
        f",CLIP_ID\n0,{A}\n,CLIP_ID\n1,{B}\n",
        f"{EPISODE}\t{A}\t0.5\n\t{B}\t0.7\n",
        json.dumps([A, B, A]),
        pd.DataFrame({"episode_uuid": [EPISODE] * 2, "clip_id": [A, B]}).to_json(),
        json.dumps({"name": "picks", "clips": [A, B]}),
        json.dumps([{"episode_uuid": EPISODE, "clip_id": A}, {"clip_id": B}]),
        f'{{"clip_id": "{A}"}}\n{{"clip_id": "{B}"}}\n',
        json.dumps({"schema_version": "wds_manifest.v1", "test_clip_keys": [A, B]}),
        json.dumps({"test_clip_keys": [A], "include_clip_keys": [A, B]}),
        pd.DataFrame({"episode_uuid": [EPISODE] * 3, "clip_id": [A, B, A]}).to_parquet(),
    ],
    ids=lambda content: "",
)
def test_lists_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == [A, B]


@pytest.mark.parametrize("header", ["", "clip_id\n"])
def test_a_mistyped_id_is_kept_to_be_reported_even_on_the_first_line(tmp_path, header):
    assert read(tmp_path, f"{header}{A[:-3]}\n{B}\noops\n") == [A[:-3], B, "oops"]


@pytest.mark.parametrize(
    "path",
    [
        "/data/droid/flows-fs-optimized/{}_flows.h5",
        "export/{}/tracks.npy",
        "D:\\PointWorld data\\{}_cameras.json",
        "./{}.mp4",
        "export/{}/2023_100/",
        "{}/06-12/log_12:30.txt",
        "{}/cam_0_1.png",
        "IPRL/success/2023-08-12/Sat_Aug_12_16:26:07_2023/{}.json",
        "0a1b2c  flows/{}_flows.h5",
    ],
)
@pytest.mark.parametrize("form", ["{}\n", "path,size\n{},7\n", "name\n{}\n"])
def test_a_path_names_its_episode(tmp_path, path, form):
    assert read(tmp_path, form.format(path.format(EPISODE))) == [EPISODE]


@pytest.mark.parametrize(
    "path",
    [
        f"out/{EPISODE}-5.npy",
        f"{EPISODE}_flows-5",
        f"{EPISODE}-clip5.npy",
        f"{EPISODE}_flows.h5 0:11 5:16",
        f"{EPISODE}/{B}.npy",
    ],
)
def test_a_path_that_may_mean_less_never_stands_for_an_episode(tmp_path, path):
    assert read(tmp_path, f"{path}\n{B}") == [path, B]


@pytest.mark.parametrize("rest", ["/clip_5_16.npy", "_flows.h5/5_16", "/cam0/00005-00016.npy", "_s5_e16.npy"])
def test_a_path_with_a_clips_frames_names_the_clip(tmp_path, rest):
    assert read(tmp_path, f"out/{EPISODE}{rest}") == [A]
    assert read(tmp_path, f"episode_uuid,file\n{EPISODE},out/{EPISODE}{rest}") == [A]


def test_paths_serve_wherever_ids_do(built):
    paths = [f"/data/{PLAIN.uuid}_flows.h5", f"raw/metadata_{SHORT.uuid.lower()}.json"]
    Path("paths.txt").write_text("\n".join(paths))
    built.cli("subset", "paths.txt", "--out", PLAIN.uuid + ".set")
    Dataset().subset(paths, out="again")
    assert sorted(tar_keys(PLAIN.uuid + ".set")) == sorted(tar_keys("again")) == sorted(PLAIN.clip_ids + SHORT.clip_ids)
    assert sorted(ClipLoader("again", split="test", batch_size=1, keys=paths[:1]).clip_ids) == sorted(PLAIN.clip_ids)
    assert built.json("lineage", paths[0], "--json") == built.json("lineage", PLAIN.uuid, "--json")
    assert built.json("lineage", PLAIN.uuid + ".set", "--json")["id"] == built.json("lineage", "again", "--json")["id"]


def test_no_other_column_stands_in_for_a_blank_clip_id(tmp_path):
    assert read(tmp_path, f"clip_id,episode_uuid\n{A},{EPISODE}\n,{EPISODE}\n") == [A, f"(no id in the row ,{EPISODE})"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no clip id"),
        ("a,b\n1,2\n", "holds no clip id"),
        (b"PK\x03\x04rest", "Save the list as CSV"),
        (b"PAR1 cut short", "not readable Parquet"),
        (f'["{A}",', "not valid JSON"),
        (f'// picks\n[\n"{A}",\noops]', "at line 4"),
        (f'{{"id": "{A}"}}\n\n{{"id": oops}}', "at line 3"),
        (json.dumps({"good": [A], "bad": [B]}), "several lists"),
        (f'clip_id,note\n{A},"open\n{B},x\n', "not closed, in line 2"),
        (f"episode,clip\n{EPISODE},5:16\n", "two columns"),
        (f"file,start,end\nx/{EPISODE}_flows.h5,5,16\n", "two columns"),
        (f"x/{EPISODE}_flows.h5,5:16\n", "two columns"),
        (json.dumps({EPISODE: "5:16"}), "two columns"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


def test_a_list_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "MOST_LIST_BYTES", 50)
    with pytest.raises(UsageError, match="limit"):
        read(tmp_path, f"{A}\n{B}")


def test_a_row_that_may_be_commented_out_is_named(world):
    first, second = PLAIN.clip_ids[:2]
    Path("list.csv").write_text(f"task,clip_id\n# old pick,{first}\nkept,{second}\n")
    assert f"line 2 (# old pick,{first})" in world.cli("subset", "list.csv", "--out", "out").stderr
    assert tar_keys("out") == [second]


@pytest.mark.parametrize("columns", ["task, clip_id", "clip_id, task", "task, *", "task, episode_uuid, clip_id"])
def test_what_query_prints_as_csv_reads_back_whole(built, tmp_path, columns):
    tasks = "['# x', '// y', '```', 'Total', 'a' || chr(10) || '# b', '\"', 'a;b;c;d', '=1', '', '[', ' #']"
    sql = f"SELECT {columns} FROM (SELECT * REPLACE ({tasks}[row_number() OVER ()] AS task) FROM clips)"
    printed = built.cli("query", sql, "--format", "csv").stdout
    assert read(tmp_path, printed) == built.column("SELECT clip_id FROM clips")


@pytest.mark.slow
def test_a_list_at_the_limit_needs_under_2_gb(world):
    uuid = PLAIN.uuid
    lines = (f"{uuid}-{n}:{n + 12}\n" if n % 2 else f"L{n}{uuid[5:]}-0:11\n" for n in range(3_750_000))
    Path("list.txt").write_text("".join(lines) + PLAIN.clip_ids[0])
    assert 0.9 < Path("list.txt").stat().st_size / lists.MOST_LIST_BYTES < 1
    process = subprocess.Popen([*COMMAND, "subset", "list.txt", "--out", "out"], stderr=subprocess.PIPE, text=True)
    said, (_, _, usage) = process.stderr.read(), os.wait4(process.pid, 0)
    assert "Found 1 of 3750001" in said and "1875000 unknown episode, 1875000 no such clip" in said
    assert usage.ru_maxrss < 2_000_000
