"""A typed file keeps its types, in the home and through a snapshot's file."""

import gzip
import io
import json
import tracemalloc
from datetime import date, datetime, time, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pointworld_assets import Dataset
from pointworld_assets.clips.snapshot_store import open_snapshot
from pointworld_assets.snapshots import snapshot_file, table_lines
from pointworld_assets.tables import parquet
from pointworld_assets.tables.sql import query
from pointworld_assets.user_tables import added
from tests.test_added_tables import A, B, C, add, chosen
from tests.test_handing_on import OWN, edit_file
from tests.world import PLAIN

HOURS = [timedelta(hours=2), timedelta(hours=10), timedelta(days=1, milliseconds=1)]
NANOSECONDS = [999_999_999_999_999_999, 1_700_000_000_123_456_789, 1_700_000_000_123_456_790]
VALUES = {
    "VARCHAR": st.text(max_size=8),
    "BOOLEAN": st.booleans(),
    "BIGINT": st.integers(-(2**63), 2**63 - 1),
    "UBIGINT": st.integers(2**63, 2**64 - 1),
    "DOUBLE": st.floats(allow_nan=False),
    "DATE": st.dates(),
    "TIME": st.times(),
    "TIMESTAMP": st.datetimes(),
    "TIMESTAMP_NS": st.integers(-(2**52), 2**52).map(lambda micro: pd.Timestamp(micro * 1000 + 7)),
    "INTERVAL": st.timedeltas(timedelta(days=-10_000), timedelta(days=10_000)),
    "BLOB": st.binary(max_size=8).map(lambda content: content + b"\xff"),
}


def as_parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def handed_on(world, name="sent"):
    """The snapshot that an exported file gives."""
    world.cli("snapshot", "create", name)
    world.cli("snapshot", "export", name, "-o", "v1.gz")
    world.cli("snapshot", "import", "v1.gz", "--name", f"{name}-again")
    return open_snapshot(world.project().home, f"{name}-again")


def test_durations_sort_as_durations_from_any_file(built):
    frame = pd.DataFrame({"clip_id": [A, B, C], "took": HOURS})
    add(built, frame.to_parquet())
    printed = built.cli("query", "FROM mine", "--format", "csv").stdout
    duckdb.from_df(frame).to_parquet("duck.parquet")
    as_json = frame.to_json(orient="table", index=False)
    for content in (frame.to_parquet(), frame.to_csv(index=False), printed, as_json, Path("duck.parquet").read_bytes()):
        assert "took INTERVAL" in add(built, content)
        assert built.column("SELECT took FROM mine ORDER BY took") == HOURS
    assert chosen(built, "took > INTERVAL 3 HOUR") == sorted([B, C])


def test_nanoseconds_stay_whole(built):
    frame = pd.DataFrame({"clip_id": [A, B, C], "count_ns": NANOSECONDS, "seen": pd.to_datetime(NANOSECONDS, utc=True)})
    add(built, frame.to_parquet())
    printed = built.cli("query", "FROM mine;", "--format", "csv").stdout
    for content in (frame.to_csv(index=False), frame.to_parquet(), printed):
        assert "count_ns BIGINT, seen TIMESTAMP_NS" in add(built, content)
        assert built.column("SELECT count_ns FROM mine ORDER BY count_ns") == NANOSECONDS
        assert built.column("SELECT epoch_ns(seen) FROM mine ORDER BY seen") == NANOSECONDS


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["2024-05-01", "NA"], [date(2024, 5, 1), None]),
        (["2024-05-01T12:00:00+02:00", "2024-05-01 09:00Z"], [datetime(2024, 5, 1, 10), datetime(2024, 5, 1, 9)]),
        (["2024-05-01", "2024-13-01"], ["2024-05-01", "2024-13-01"]),
        (["01/02/2024", "02/01/2024"], ["01/02/2024", "02/01/2024"]),
        (["01/02/2024", "25/01/2024"], [date(2024, 2, 1), date(2024, 1, 25)]),
        (["1/25/2024 9:05", "2/1/2024 13:00"], [datetime(2024, 1, 25, 9, 5), datetime(2024, 2, 1, 13)]),
        (["01.02.2024", "02.01.2024"], [date(2024, 2, 1), date(2024, 1, 2)]),
        (["１．５", "2"], [1.5, 2.0]),
        (["23/06/01", "23/06/15"], ["23/06/01", "23/06/15"]),
        (["5:16", "10:21"], ["5:16", "10:21"]),
        (["[[0, 24]]", "[]"], [[[0, 24]], []]),
        (["[draft]", "[1]"], ["[draft]", "[1]"]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
    ],
)
@pytest.mark.one_quick_case
def test_a_csv_has_the_types_that_its_cells_leave_no_doubt_of(built, cells, values):
    said = add(built, f"clip_id;x\n{A};{cells[0]}\n{B};{cells[1]}\n")
    assert ("may come first" in said) == (values[0] in ("01/02/2024", "23/06/01"))
    assert repr(built.column("SELECT x FROM mine")) == repr(values)


def test_parquet_keeps_the_type_of_an_empty_column_and_of_bytes(built):
    columns = {
        "label": pa.array([None], pa.string()),
        "words": [b"caf\xc3\xa9"],
        "digest": [b"\xff\x00"],
        "noon": [time(12)],
        "tags": pa.array([[]], pa.list_(pa.string())),
        "vector": pa.array([[0.1]], pa.list_(pa.float32(), 1)),
    }
    assert "label VARCHAR, words VARCHAR, digest BLOB, noon TIME, tags VARCHAR[]" in add(
        built, as_parquet(clip_id=[A], **columns)
    )
    assert built.rows("SELECT words, digest, vector FROM mine") == [
        {"words": "café", "digest": b"\xff\x00", "vector": [0.1]}
    ]


def test_lists_that_query_prints_are_read_back(built):
    rows = [{"clip_id": A, "tags": ["it's", "a, b"], "steps": [[1, None], []]}]
    add(built, json.dumps(rows))
    add(built, built.cli("query", "FROM mine", "--format", "csv").stdout)
    assert built.rows("FROM mine") == rows


@st.composite
def columns_of_every_type(draw):
    columns = {}
    for kind, filled in VALUES.items():
        anything = st.none() | filled
        for _ in range(depth := draw(st.integers(0, 4))):
            filled = filled.map(lambda value: [value])
            anything = st.none() | st.lists(anything, max_size=2)
        columns[kind + "[]" * depth] = [draw(filled), draw(anything), draw(anything)]
    return columns


def test_every_type_comes_back_from_an_exported_file(built):
    assert {*VALUES, "INTEGER", "FLOAT"} == set(parquet._TYPES)  # Those two are in the built-in tables.
    names = (f"v{number}" for number in range(100))

    @settings(max_examples=8, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(columns_of_every_type())
    def check(columns):
        arrays = {
            f"c{n}": pa.array(values, parquet.arrow_type(kind)) for n, (kind, values) in enumerate(columns.items())
        }
        add(built, as_parquet(clip_id=[A, B, C], **arrays))
        received = handed_on(built, next(names))
        assert list(received.own["mine"].columns.values()) == list(columns)
        assert [row[1] for row in query(received, "DESCRIBE mine")[1]] == ["VARCHAR", *columns]
        rows = list(received.all_rows("mine"))
        assert [[row[name] for row in rows] for name in arrays] == list(columns.values())
        assert query(received, "FROM mine") == query(built.project().tables, "FROM mine")
        for table in ("clips", "cameras", "alignment"):
            assert sorted(map(repr, received.all_rows(table))) == sorted(
                map(repr, built.project().tables.all_rows(table))
            )

    check()


@pytest.mark.slow
def test_embeddings_are_imported_also_from_the_one_line_that_earlier_releases_wrote(built):
    embeddings = np.random.default_rng(0).normal(size=(2500, 512))
    ids = [f"{PLAIN.uuid}-{n}:{n + 11}" for n in range(2500)]
    add(built, as_parquet(clip_id=ids, embedding=list(embeddings), days=[[date(2024, 5, 1)]] * 2500))
    handed_on(built)
    assert max(map(len, gzip.decompress(Path("v1.gz").read_bytes()).splitlines())) < 10_000_000

    def on_one_line(lines):
        first, *rest = (line for line in lines if line.get("table") == "mine")
        for line in rest:
            lines.remove(line)
            for name, values in line["columns"].items():
                first["columns"][name] += values
        assert len(json.dumps(first)) > 20_000_000

    built.cli("snapshot", "import", edit_file(on_one_line), "--name", "earlier")
    for name in ("sent-again", "earlier"):
        table = Dataset(at=name).table("mine")
        assert np.array_equal(np.stack(table.embedding), embeddings) and list(table.clip_id) == ids


def test_a_small_file_that_declares_a_vast_table_is_refused_before_it_takes_memory(built):
    def vast(lines):
        lines[0]["own"] = {"mine": OWN | {"columns": {f"c{n}": "DOUBLE" for n in range(200)}}}
        lines.append({"table": "mine", "part": "release", "columns": {"clip_id": [None] * 1_000_000}})

    handed_on(built)
    file, before = edit_file(vast), built.outputs()
    tracemalloc.start()
    try:
        said = built.cli("snapshot", "import", file, "--name", "vast", status=2).stderr
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "mine is over the limit of 30,000,000 cells" in said and peak < 100_000_000
    assert Path(file).stat().st_size < 20_000 and built.outputs() == before


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (table_lines, "MOST_VALUES"),
        (table_lines, "MOST_CELLS_IN_ALL"),
        (snapshot_file, "MOST_TEXT_BYTES"),
        (snapshot_file, "MOST_FILE_BYTES"),
        (snapshot_file, "_MOST_LINE_BYTES"),
        (snapshot_file, "_MOST_LISTS"),
    ],
)
@pytest.mark.one_quick_case
def test_what_could_not_be_imported_is_not_exported(built, monkeypatch, module, limit):
    add(built, json.dumps([{"clip_id": A, "steps": [[n] for n in range(1000)]}]))
    handed_on(built)
    monkeypatch.setattr(module, limit, 500)
    assert "limit" in built.cli("snapshot", "import", "v1.gz", "--name", "other", status=2).stderr
    assert "Nobody could import sent" in built.cli("snapshot", "export", "sent", "-o", "v2.gz", status=2).stderr
    assert not Path("v2.gz").exists()


def test_the_items_of_lists_count_towards_a_limit(built, monkeypatch):
    monkeypatch.setattr(added, "MOST_VALUES", 500)
    assert "limit of 500 values" in add(built, as_parquet(clip_id=[A], steps=[[0] * 500]), status=2)
