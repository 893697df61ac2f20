import glob
import gzip
import os
import subprocess
import sys
import tracemalloc
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk import ObjectStoragePath
from fsspec.implementations.local import LocalFileOpener
from pydantic import BaseModel

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.observe.privacy import outline_of
from airflow_managed_agents.tables.errors import TableUnavailable
from airflow_managed_agents.tables.outputs import Outputs
from airflow_managed_agents.tables.source import Source
from airflow_managed_agents.threads import supervisor_lock
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type

DAY = date(2030, 3, 4)


class Model(BaseModel):
    due: date


@dataclass
class Record:
    due: date


class LazyXComs(Sequence):
    def __len__(self):
        return 1

    def __getitem__(self, position):
        assert supervisor_lock._is_owned()
        return [{"due": DAY}][position]


def values(rows):
    return [row.value for row in Source(rows)]


def parquet(table):
    pq.write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "rows",
    [
        [{"due": DAY, "_error": "x"}],
        (Model(due=DAY),),
        [Record(DAY)],
        LazyXComs(),
        pd.DataFrame({"due": [DAY]}),
        pl.DataFrame({"due": [DAY]}),
    ],
)
def test_objects_become_json_data(rows):
    assert list(Source(rows)) == [({"due": "2030-03-04"}, {"due": "2030-03-04"}, "row 1", None)]


def test_the_callers_rows_are_left_alone():
    assert values(rows := [{"a": 1, "_error": "x"}]) == [{"a": 1}]
    assert (rows, values([])) == ([{"a": 1, "_error": "x"}], [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "rows is None"),
        ({"a": 1}, "not dict"),
        ([{"a": 1}, [1]], "row 2: it is of type list"),
        ([{"a": float("nan")}], r"row 1: .*row\['a'\] is nan"),
        ("[{'text': 'PRIVATE a/b'}]", "no table's path.*template"),
        (["PRIVATE"], "no table's path"),
        (["a.csv", {"a": 1}], "both paths and"),
        ("nowhere://bucket/a.csv", "rows cannot be used"),
        ("s3://bucket/a.csv", r"pip install 'apache-airflow-providers-amazon\[s3fs\]'"),
    ],
)
def test_what_is_no_table_is_refused(rows, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(WorkflowError, match=message) as refused:
        values(rows)
    assert "PRIVATE" not in outline_of(refused.value)


def test_files_are_listed_once_sorted_and_each_read_once(save, tmp_path, monkeypatch):
    last = save("b/part[1].csv", "n\n3\n")
    save("a/2.NDJSON.gz", gzip.compress(b'{"n": 2}'))
    save("a/1.json", '\ufeff{"n": 1}\r\n \n')
    for litter in ("a/_SUCCESS", "a/.1.json.crc"):
        save(litter, "")
    (tmp_path / "link").symlink_to("b")
    monkeypatch.chdir(tmp_path)
    source = Source([last, "a/*", ObjectStoragePath(f"file://{tmp_path}/a/1.json"), "link/*.csv"])
    save("a/3.json", "{}")
    source.check_unchanged()
    assert [file.name for file in source.files] == ["1.json", "2.NDJSON.gz", "part[1].csv"]
    assert [(row.value["n"], row.where) for row in source] == [
        (1, "a/1.json, line 1"),
        (2, "a/2.NDJSON.gz, line 1"),
        ("3", "b/part[1].csv, line 2"),
    ]


@pytest.mark.parametrize(
    ("path", "message"),
    [("a/*.csv", "no file matches"), ("b.csv", "no file matches"), ("a", "is a folder"), ("a/*", "format .* unknown")],
)
def test_a_path_that_names_no_table_is_refused(save, tmp_path, path, message):
    save("a/t.xlsx", "")
    with pytest.raises(WorkflowError, match=message):
        Source(tmp_path / path)


@pytest.mark.parametrize("pattern", ["*/*.csv", "*/1.csv", "**/*.csv", "**", "?/**/[12].csv", ".*/*.csv", "**/c/*"])
def test_a_local_glob_finds_what_pythons_does(save, tmp_path, pattern):
    for name in ("t/0.csv", "t/a/1.csv", "t/a/.2.csv", "t/.old/1.csv", "elsewhere/1.csv", "elsewhere/c/2.csv"):
        save(name, "")
    (tmp_path / "t/b").symlink_to("../elsewhere")
    found = glob.glob(pattern := f"{tmp_path}/t/{pattern}", recursive=True)
    assert [file.path for file in Source(pattern).files] == sorted(filter(os.path.isfile, found))


def test_links_that_lead_in_a_circle_are_followed_once(save, tmp_path):
    file = save("a/1.csv", "")
    for name in ("up", "back"):
        (tmp_path / "a" / name).symlink_to("..")
    assert [one.path for one in Source(tmp_path / "**/*.csv").files] == [str(file)]


def test_a_change_behind_a_link_is_seen(save, tmp_path):
    file = save("a/1.csv", "n\n1\n")
    (tmp_path / "link.csv").symlink_to(file)
    source = Source(tmp_path / "*.csv")
    os.utime(file, (0, 0))
    with pytest.raises(TableUnavailable, match="changed"):
        source.check_unchanged()


@pytest.mark.parametrize("pattern", ["*/*.csv", "**/*.csv", "b/*.csv"])
@pytest.mark.parametrize("error", [PermissionError, OSError])
def test_a_folder_that_cannot_be_listed_is_transient(save, tmp_path, monkeypatch, pattern, error):
    def scandir(path, scandir=os.scandir):
        if path == str(tmp_path / "b"):
            raise error("not listed")
        return scandir(path)

    save("a/1.csv", "")
    save("b/1.csv", "")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(TableUnavailable, match="not listed"):
        Source(tmp_path / pattern)


def test_a_name_with_two_colons_is_refused_as_such(save, tmp_path):
    path = save("a::b.jsonl", "{}")
    for use in (Source, lambda path: Outputs(path, None)):
        for given in (path, f"file://{path}"):
            with pytest.raises(WorkflowError, match=r"a::b\.jsonl has '::'.*Rename"):
                use(given)
    with pytest.raises(WorkflowError, match=r"a::b\.jsonl has '::'"):
        Source(tmp_path / "*.jsonl")


def test_an_unknown_encoding_and_a_missing_pyarrow_are_refused(save, monkeypatch):
    with pytest.raises(WorkflowError, match="encoding='ansi 1' is unknown"):
        Source([], encoding="ansi 1")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(WorkflowError, match=r"managed-agents\[parquet\]"):
        Source(save("t.parquet", ""))


@pytest.mark.parametrize("change", [lambda path: path.write_text('{"a": '), lambda path: path.unlink()])
def test_a_file_that_changes_is_transient(save, change):
    source = Source(path := save("t.jsonl", "{}"))
    change(path)
    for step in (source.check_unchanged, lambda: list(source)):
        with pytest.raises(TableUnavailable, match=r"t\.jsonl changed") as failed:
            step()
        assert classify_by_type(failed.value).bucket is Bucket.TRANSIENT


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet"])
def test_an_outage_in_mid_file_is_not_taken_for_damage(read, monkeypatch, name):
    def reset(*_):
        raise ConnectionResetError

    monkeypatch.setattr(LocalFileOpener, "read", reset)
    with pytest.raises(TableUnavailable, match="ConnectionResetError"):
        read(b"x" * 100, name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": {"PRIVATE": 1, "PRIVATE": 2}}', "has the key .* twice"),
        ('{"a": "PRIVATE', "not JSON"),
        ('[{"a": "PRIVATE"}]', "not an object.*jq -c"),
        ('{"a": NaN}', "NaN"),
        ('{"a": 1e999}', "too large"),
        (f'{{"a": {"[" * 200}{"]" * 200}}}', "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_json_line_is_refused(read, line, message):
    with pytest.raises(WorkflowError, match=f"t.jsonl, line 3: .*{message}") as refused:
        read(f"{{}}\n\n{line}\n", "t.jsonl")
    assert "PRIVATE" not in outline_of(refused.value)


def test_half_an_emoji_is_replaced_as_it_is_in_any_input(read):
    assert read('{"a": "x\\ud83d"}', "t.jsonl") == [{"a": "x\ufffd"}]


def test_parquets_values_are_spelled_as_json(read):
    columns = {
        "at": [datetime(2030, 3, 4, 5, tzinfo=UTC)],
        "days": [[DAY]],
        "price": [Decimal("1.250")],
        "took": [timedelta(seconds=90)],
        "tags": pa.array([{"a": 1}], pa.map_(pa.string(), pa.int8())),
    }
    assert read(parquet(pa.table(columns)), "t.parquet") == [
        {"at": "2030-03-04T05:00:00+00:00", "days": ["2030-03-04"], "price": "1.250", "took": "PT90S", "tags": {"a": 1}}
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.parquet", parquet(pa.table({"a": [1]}))[:-9], "cannot be read as Parquet"),
        ("t.parquet", parquet(pa.table({"a": [None, b"x"]})), "row 2: .*bytes"),
        ("t.parquet", parquet(pa.table([[1], [2]], names=["a", "a"])), "column 'a' twice"),
        ("t.parquet", parquet(pa.table({"a": pa.array([1], pa.time64("ns"))})), "lose data"),
        ("t.jsonl.gz", gzip.compress(b"{}\n" * 9)[:-9], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_binary_file_that_cannot_be_read_whole_is_refused(read, name, content, message):
    with pytest.raises(WorkflowError, match=message):
        read(content, name)


@pytest.mark.parametrize(("name", "line"), [("t.csv", "{}\n"), ("t.jsonl", '{{"a": "{}"}}\n')])
def test_a_file_is_never_in_memory_whole(save, name, line):
    source = Source(save(name, line.format("x" * 5000) * 2000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in source) >= 1999
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_pyarrow_is_not_imported_until_it_is_needed():
    modules = "airflow_managed_agents.tables.source, airflow_managed_agents.tables.outputs"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'pyarrow' not in sys.modules"], check=True)
