"""Tables from outside, and one way to ask."""

import hashlib
import json
from datetime import datetime
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

from pointworld_assets import Dataset
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.sql import tables_read
from pointworld_assets.tables.user_table import store_table
from pointworld_assets.workspace.text import read_text
from tests.shown import Shown
from tests.test_automation import settle
from tests.world import DRAWER, EXPORTED, HOSTILE, JITTERY, PLAIN, S1, flip_byte, tar_keys

A, B, C = PLAIN.clip_ids[:3]
ROWS = [{"clip_id": A, "score": 0.25, "label": "café, 007"}, {"clip_id": B, "score": 1.5, "label": None}]
CLEAN = f'clip_id,score,label\n{A},0.25,"café, 007"\n{B},1.5,\n'


def add(world, content, name="mine", status=0):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return world.cli("table", "add", name, "file", status=status).stderr


def chosen(world, condition):
    return world.json("subset", "--where", condition, "--out", "out", "--json") and sorted(tar_keys("out"))


def test_a_table_reads_the_same_however_it_was_saved(built):
    frame = pd.DataFrame(ROWS)
    for content in (
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"sep=;\nClip ID;SCORE;Label;\n{A};0,25;café, 007;\n{B};1,5;;\n;;;\nTotal;1,75\n".encode("utf-8-sig"),
        f"My scores\n\nlabel\tclip_id\tscore\ncafé, 007\t {A.replace('s-', 's_flows-')} \t2.5E-1\n\t{B}\t+1.50",
        CLEAN + "clip_id,score,label\n# checked\n",
        frame.to_csv(),
        frame.set_index("clip_id").rename_axis(None).to_csv(),
        frame.to_json(orient="records", lines=True),
        *(frame.to_json(orient=orient) for orient in ("columns", "records", "index", "split", "table")),
        *(frame.set_index("clip_id").to_json(orient=orient) for orient in ("columns", "index", "split", "table")),
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
        frame.astype({"score": "float32"}).set_axis([7, 3]).to_parquet(),
        frame.assign(episode_uuid=PLAIN.uuid).set_index("clip_id").to_parquet(),
    ):
        add(built, content)
        assert built.rows("FROM mine") == ROWS, content
    assert len(list(built.home.glob("tables/mine/*.parquet"))) <= 2


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], ["007", "12"]),
        (["TRUE", "false"], [True, False]),
        (["NA", "3"], [None, 3]),
        (["NA", "EU"], ["NA", "EU"]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1.234", "2.000"], [1.234, 2.0]),
        (["−1", "nan"], [-1, None]),
        (["123456789012345678901", "1"], ["123456789012345678901", "1"]),
    ],
)
def test_values(built, cells, values):
    add(built, f"clip_id;value\n{A};{cells[0]}\n{B};{cells[1]}\n")
    assert repr(built.column("SELECT value FROM mine")) == repr(values)


def test_what_is_wrong_is_refused_and_the_table_stays(built):
    add(built, CLEAN)
    for content, said in {
        f"clip_id,score\n{A},1\n{A.replace('s-', 's_flows-')},2": "repeats 1 ids",
        f"clip_id,score\n{A},0,5": "more cells than its header",
        f"clip_id;score\n{A};1,234\n{B};2": "thousands separator",
        f"clip_id;score\n{A};1.234,5": "thousands separator",
        f"clip_id;score\n{A};1.234\n{B};0,5": "thousands separator",
        f"clip_id,score\n{A},1\n{HOSTILE.uuid},2": "mixes clip ids and episode uuids",
        f"{A},1\n{B},2": "no header",
        f"clip_id,score,Score\n{A},1,2": "two columns named score",
        f"clip_id,task\n{A},x": "cannot have the column task",
        f"clip_id\n{A}": "only ids",
        f"clip_id,score\n{A.replace('Alpha', 'Omega')},1": "None of the ids",
        "clip_id" + ",x" * 2000 + f"\n{A}": "limit",
        "": "no header",
        "clip_id,score\n": "a header and no rows",
        "clip_id,score\n17,1": "clip_id holds '17', and no id",
        '{"columns": ["clip_id"], "data": [3]}': "do not fit its columns",
        f"clip_id,seen\n{A},9999-12-31 23:59:59-05:00": "a time that no table can hold",
        f"clip_id,seen\n{A},0001-01-01 00:00\n{B},2024-01-01 00:00:00.123456789": "the years 1678 to 2261",
        "PAR1 and no more": "not readable Parquet",
    }.items():
        assert said in add(built, content, status=2), content
    for name in ("clips", "reviews", "../x", 'a"b'):
        assert "another name" in add(built, CLEAN, name, status=2)
    assert built.rows("FROM mine") == ROWS


def test_unknown_ids_and_words_among_numbers_are_reported(built):
    said = add(built, f"clip_id,score\n{A},1\n{B},2\n{C},high\n{PLAIN.uuid}-1:2,1\ntypo,3\n,4")
    assert f"2 ids are unknown, and match no clip: {PLAIN.uuid}-1:2, typo" in said
    assert "score is text and not numbers, because of 'high'" in said and "1 rows have no id" in said
    assert "score is text and not numbers, because of '50%'" in add(built, f"clip_id,score\n{A},50%")
    assert "1.234 is read as a decimal point" in add(built, f"clip_id;score\n{A};1.234")


def test_every_condition_can_name_the_columns(built, annotated):
    add(built, CLEAN)
    add(built, f"episode_uuid,operator\n{PLAIN.uuid},left\n{JITTERY.uuid},right", "people")
    assert chosen(built, f"score > 0.5 AND operator = 'left' AND {DRAWER}") == [B]
    assert chosen(built, "clip_id IN (SELECT clip_id FROM mine WHERE label IS NOT NULL)") == [A]
    report = json.loads(Path("out/report.json").read_text())
    assert report["no_value"] == {"mine": len(EXPORTED) - 1}
    assert hashlib.sha256(CLEAN.encode()).hexdigest() in built.cli("lineage", "out").stdout
    assert [row["shard_id"] for row in built.json("plan", "--find", "operator = 'right'", "--json")["shards"]] == [S1]
    assert "subset --where" in built.cli("plan", "--find", "score > 0", status=2).stderr
    assert (
        "SELECT clip_id FROM views" in built.cli("subset", "--where", "track_count > 0", "--dry-run", status=2).stderr
    )

    Path("mix.yaml").write_text("sources: [{where: score < 1, split: all}]")
    assert "have no value in mine" in built.cli("mix", "mix.yaml", "-o", "mixed").stderr
    assert tar_keys("mixed") == [A] and "table=mine" in built.cli("lineage", "mixed").stdout


@pytest.mark.slow
@pytest.mark.dagster
def test_snapshots_keep_it_and_a_defined_subset_and_the_ui_follow_it(built):
    add(built, CLEAN)
    built.cli("snapshot", "create", "one")
    settle(built.home / "subsets/good.sql", "score > 1")
    shown = Shown().mirror()
    assert shown.follow("subsets") == ["good"] and not shown.tick("subsets_sensor")
    assert dg.AssetKey("mine") in {
        dep.asset_key for dep in shown.definitions.resolve_assets_def("subsets").get_asset_spec().deps
    }

    add(built, changed := CLEAN.replace("0.25", "2"))
    assert shown.follow("subsets") == ["good"] and sorted(tar_keys(built.home / "subsets/good")) == sorted([A, B])
    event = shown.mirror().instance.get_latest_materialization_event(dg.AssetKey("mine"))
    assert event.asset_materialization.tags["dagster/data_version"] == hashlib.sha256(changed.encode()).hexdigest()
    built.cli("snapshot", "create", "two")
    assert built.json("snapshot", "diff", "one", "two", "--json")["changed"] == [A]

    flip_byte(built.project().tables.own["mine"].files(built.project().home)[0])
    assert "The table mine" in built.cli("verify", status=1).stdout
    built.cli("table", "drop", "mine")
    assert not shown.mirror().instance.get_latest_materialization_event(dg.AssetKey("mine"))
    assert (
        built.json("table", "list", "--json") == []
        and "no table" in built.cli("table", "drop", "mine", status=1).stderr
    )
    assert list(Dataset(at="one").table("mine").score) == [0.25, 1.5]


def test_a_typed_file_keeps_its_types(built):
    row = {"clip_id": A, "code": "12", "flag": "true", "place": "NA", "ratio": 1.0, "count": 3, "steps": [1, 2]}
    assert "code is text, since the file has its numbers as text" in add(built, json.dumps([row]))
    assert repr(built.rows("FROM mine")) == repr([row])
    assert "mixes numbers" in add(built, json.dumps([{"clip_id": A, "x": 1}, {"clip_id": B, "x": "n/a"}]))
    add(built, pd.DataFrame([row | {"seen": pd.Timestamp("2024-05-01 12:00+02:00")}]).to_parquet())
    assert built.rows("FROM mine") == [row | {"seen": datetime(2024, 5, 1, 10)}]
    built.cli("snapshot", "create", "one"), built.cli("snapshot", "export", "one", "-o", "one.file")
    built.cli("snapshot", "import", "one.file", "--name", "two")
    assert list(Dataset(at="two").table("mine").seen) == [datetime(2024, 5, 1, 10)]


def test_every_column_gets_a_name_that_sql_can_use(built):
    said = add(built, f"clip_id,3D error,TRUE,order\n{A},7,8,9")
    assert built.rows('SELECT _3d_error, _true, "order" FROM mine') == [{"_3d_error": 7, "_true": 8, "order": 9}]
    assert "with _3d_error BIGINT" in said and 'quotation marks: "order"' in said
    home, own = built.project().home, built.project().tables.own["mine"]
    released = own.model_copy(update={"columns": {"3d_error": "BIGINT"}})
    store_table(home, released, encode_table(released.table, [{"clip_id": A, "3d_error": 7}]))
    assert "needs quotation marks" in built.cli("query", "SELECT 3d_error FROM mine", status=2).stderr
    assert chosen(built, '"3d_error" = 7') == [A]


def test_two_tables_may_share_a_column(built):
    add(built, f"clip_id,err_m\n{A},1\n{B},4", "run1"), add(built, f"clip_id,err_m\n{A},2\n{B},3", "run2")
    assert chosen(built, "run2.err_m < run1.err_m") == [B] and chosen(built, "run2.err_m = 2") == [A]
    traced = built.cli("lineage", "out").stdout
    assert "table=run2" in traced and "table=run1" not in traced
    assert chosen(built, "clip_id IN (SELECT clip_id FROM run1 WHERE err_m = 4)") == [B]
    refusal = built.cli("subset", "--where", "err_m > 0", "--out", "out", status=2).stderr
    assert "run1.err_m" in refusal and "run2.err_m" in refusal
    built.cli("subset", "--where", "run1.err_m > 0", "--limit", "2", "--balance", "run2.err_m", "--out", "out")
    assert sorted(tar_keys("out")) == [A, B]


def test_ranges_by_scene_path_are_a_table_by_episode(built):
    def key(folder):
        path = f"gs://xembodiment_data/r2d2/r2d2-data-full/{folder}"
        return f"{path}/recordings/MP4--{path}/trajectory.h5"

    ranges = {
        key(PLAIN.folder): [[0, 24], [31, 171]],
        key(JITTERY.folder): [],
        key("Elsewhere/success/2023-01-01/Sun_Jan__1_10:00:00_2023"): [[1, 2]],
    }
    said = add(built, json.dumps(ranges))
    assert "2 rows by episode_uuid, with value BIGINT[][]" in said and "1 ids are unknown" in said
    assert built.rows("FROM mine") == [
        {"episode_uuid": PLAIN.uuid, "value": [[0, 24], [31, 171]]},
        {"episode_uuid": JITTERY.uuid, "value": []},
    ]
    assert chosen(built, "len(mine.value) > 1") == sorted(PLAIN.clip_ids)
    assert "table add" in built.cli("subset", "file", "--dry-run", status=2).stderr


def test_the_ids_may_be_paths_in_a_column_of_any_name(built):
    said = add(built, f"output,score\n/runs/7/{A}.npz,1\nruns/7/pred_{B.replace(':', '_')}.npz,2\n/home/me/other.npz,3")
    assert built.rows("FROM mine") == [{"clip_id": A, "score": 1}, {"clip_id": B, "score": 2}]
    assert "the ids are those in output" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_few_accents_are_never_taken_for_another_alphabet(encoding):
    for text in ("task = 'café'", "90°", "é", f"clip_id,label\n{A},Zoë\n", "Größe – 5 µm"):
        Path("file").write_bytes(text.encode(encoding))
        assert read_text(Path("file"), 1000) == text


def test_a_file_that_is_not_unicode_is_named(built):
    assert "was read as Windows-1252" in add(built, CLEAN.encode("cp1252"))
    assert built.rows("FROM mine") == ROWS


def test_a_name_counts_where_duckdb_reads_one(built):
    add(built, CLEAN)
    for sql, reads in {
        "E'it\\'s' <> $$ score $$ /* score */": False,
        "EXISTS (SELECT 1 AS \"it's\") AND score > 0 AND lab <> ''": True,
        "lab <> '--' AND \"Score\" > 0": True,
        "true\u00a0AND\u00a0score\u00a0>\u00a00;\u00a0": True,
    }.items():
        assert ("mine" in tables_read(built.project().tables, sql)) == reads, sql
        assert chosen(built, sql) == (sorted([A, B]) if reads else EXPORTED)
    add(built, json.dumps([{"clip_id": A, "label": "a\u00a0b"}, {"clip_id": B, "label": "a b"}]))
    assert chosen(built, "label\u00a0=\u00a0'a\u00a0b'") == [A]
    for option in ("--where", "--find"):  # The AND is missing.
        assert "syntax error" in built.cli("subset", option, "lab = 'Alpha' success", "--dry-run", status=2).stderr
    for source in ("query('FROM mine')", "query_table('main.mine')", "query_table($$mine$$)", "`mine`"):
        assert built.column(f"SELECT clip_id FROM {source}") == [A, B]
    assert "not UTF-8" in built.cli("query", "SELECT '\udcff'", status=2).stderr


def test_what_replaces_a_table_or_a_dataset_says_so(built):
    assert "replaces" not in add(built, CLEAN)
    assert "replaces the earlier table" in add(built, CLEAN)
    command = ["subset", "--where", "score > 0", "--out", "out"]
    first = built.json(*command, "--json")["id"]
    assert "replaces" not in built.cli(*command).stderr
    assert f"It replaces the dataset {first}" in built.cli(*command, "--test", "none").stderr


def test_a_query_of_a_folder_sees_what_the_home_has_about_its_clips(built):
    add(built, f"{CLEAN}{JITTERY.clip_ids[0]},9,elsewhere\n")
    Path("list").write_text(f"{A}\n{C}")
    built.cli("subset", "list", "--test", "true", "--out", "out")

    def rows(sql):
        return built.json("query", "--from", "out", "--format", "json", sql)

    assert rows("SELECT split, score FROM mine JOIN clips USING (clip_id)") == [{"split": "test", "score": 0.25}]
    assert rows("SELECT clip_id FROM mine") == [{"clip_id": A}]
    assert rows("SELECT DISTINCT clip_id FROM views ORDER BY 1") == [{"clip_id": one} for one in sorted([A, C])]
    assert rows("SELECT DISTINCT episode_uuid FROM cameras") == [{"episode_uuid": PLAIN.uuid}]
    assert rows("SELECT count(*) AS n FROM reviews") == [{"n": 0}]
