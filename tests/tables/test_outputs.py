import os
import sys

import pyarrow.parquet as pq
import pytest

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.tables.errors import TableUnavailable
from airflow_managed_agents.tables.outputs import Outputs, check_suffixes
from airflow_managed_agents.tables.source import Source


def values(uri):
    return [row.value for row in Source(uri)]


def test_suffixes_are_checked_unless_they_are_still_to_be_rendered():
    check_suffixes("s3://b/{{ ds }}.PARQUET", "{{ params.failed }}")
    check_suffixes("a.{{ params.format }}.gz", None)
    for paths in (("{{ ds }}.csv", None), ("a.jsonl", "b.parquet"), ("folder", None)):
        with pytest.raises(ValueError, match=r"must end with one of \.jsonl"):
            check_suffixes(*paths)
    with pytest.raises(WorkflowError, match="must end with"):
        Outputs("a.csv", None)


@pytest.mark.parametrize("name", ["r[1].jsonl", "r.jsonl.gz", "r.parquet"])
@pytest.mark.parametrize("results", [[], [{"id": 2**62, "text": "é\u2028", "more": {"a": [0.5, None], "b": {}}}] * 2])
def test_results_can_be_rows_again_and_no_stale_failure_stays(save, tmp_path, name, results):
    outputs = Outputs(tmp_path / "new" / name, save("failed.jsonl", '{"stale": 1}'))
    outputs.prepare(Source([]))
    assert os.listdir(tmp_path / "new") == []
    outputs.publish(iter(results), iter([]))
    assert (values(outputs.result_uri), values(outputs.failure_uri)) == (results, [])
    assert os.listdir(tmp_path / "new") == [name]


@pytest.mark.parametrize(
    ("result", "failure", "message"),
    [
        ("a.jsonl", "in/../a.jsonl", "are both"),
        ("in/t.jsonl", "f.jsonl", "result_path .* rows names too"),
        ("a.jsonl", "in/new.jsonl", "failure_path .* rows names too"),
        ("in/t.jsonl/a.jsonl", "f.jsonl", "cannot be used"),
        ("folder.jsonl", "f.jsonl", "is a folder"),
        ("a.parquet", "f.jsonl", r"\[parquet\]"),
    ],
)
def test_a_bad_place_is_refused_before_the_first_call(save, tmp_path, monkeypatch, result, failure, message):
    save("in/t.jsonl", "")
    save("folder.jsonl/part", "")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(WorkflowError, match=message):
        Outputs(tmp_path / result, tmp_path / failure).prepare(Source(tmp_path / "in/*.jsonl"))


@pytest.mark.parametrize(("error", "raised"), [(OSError("disk full"), TableUnavailable), (KeyError(), KeyError)])
def test_nothing_appears_until_both_files_are_written(save, tmp_path, error, raised):
    def failures():
        yield {"id": 2}
        raise error

    old = save("r.jsonl", "old")
    with pytest.raises(raised):
        Outputs(old, tmp_path / "f.jsonl").publish([{"id": 1}], failures())
    assert (os.listdir(tmp_path), old.read_text()) == (["r.jsonl"], "old")


def test_the_result_file_appears_last(tmp_path, monkeypatch):
    appeared = []
    monkeypatch.setattr(os, "replace", lambda _, path: appeared.append(os.path.basename(path)))
    Outputs(tmp_path / "r.jsonl", tmp_path / "f.jsonl").publish([], [])
    assert appeared == ["f.jsonl", "r.jsonl"]


def test_parquets_schema_grows_in_the_rows_order_whenever_they_ended(tmp_path):
    results = [{"id": 1, "score": None}] * 10_000 + [{"late": ["a"], "score": 1}, {"score": 0.5}]
    outputs = Outputs(path := tmp_path / "r.parquet", None)
    outputs.expect(results[::-1])
    outputs.publish(results, [])
    file = pq.ParquetFile(path)
    assert (file.schema_arrow.names, file.num_row_groups) == (["id", "score", "late"], 2)
    assert file.read_row_group(1).to_pylist() == [
        {"id": None, "score": 1, "late": ["a"]},
        {"id": None, "score": 0.5, "late": None},
    ]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, "1", "'a' has both numbers and text"),
        (0.5, True, "'a' has both numbers and booleans"),
        ({"b": [1]}, {"b": [[1]]}, r"'a.b\[\]' has both numbers and lists"),
        (2**53 + 1, 0.5, "'a' has floats, and integers that a float would round"),
        (1, 2**63, "'a' has an integer of more than 64 bits"),
        ({}, dict.fromkeys(map(str, range(2001))), "'a' has over 2,000 different keys"),
    ],
)
def test_values_that_parquet_would_alter_are_refused_as_they_come(tmp_path, first, second, message):
    Outputs(tmp_path / "r.jsonl", None).expect([{"a": first}, {"a": second}])
    outputs = Outputs(tmp_path / "r.parquet", None)
    outputs.expect([{"a": first}])
    with pytest.raises(WorkflowError, match=message):
        outputs.expect([{"a": second}])


def test_rows_with_no_column_are_not_lost_in_parquet(tmp_path):
    with pytest.raises(WorkflowError, match="every result is an empty dict"):
        Outputs(tmp_path / "r.parquet", None).publish([{}], [])
