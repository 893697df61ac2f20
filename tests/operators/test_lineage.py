"""A table's files, as the OpenLineage provider extracts them."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.providers.openlineage.extractors import ExtractorManager
from airflow.providers.openlineage.utils.utils import translate_airflow_asset
from airflow.sdk import Asset, ObjectStoragePath, task


def datasets(runner, state="success", **places):
    @task.agent_for_each(toolsets=[], **{"result_path": "/out/a.jsonl", **places})
    async def t(row):
        return row

    context = runner.render(t())
    found = ExtractorManager().extract_metadata(SimpleNamespace(run_id="r"), context["task"], state, context["ti"])
    return [[(one.namespace, one.name) for one in side] for side in (found.inputs, found.outputs)]


@pytest.mark.parametrize("state", ["running", "success"])
def test_inputs_and_outputs_are_rendered_and_name_no_connection(runner, state):
    places = {"result_path": "gcs://google@lake/labels/{{ ds }}.parquet", "failure_path": Path("failed.jsonl")}
    assert datasets(runner, state, rows="s3a://aws@lake/tickets/{{ ds }}/part-*.parquet", **places) == [
        [("s3://lake", "tickets/2030-03-04")],
        [("gs://lake", "labels/2030-03-04.parquet"), ("file", str(Path.cwd() / "failed.jsonl"))],
    ]


@pytest.mark.parametrize("uri", ["s3://lake/in/a.csv", "file:///in/a.csv"])
def test_a_file_has_the_name_that_airflow_gives_its_asset(runner, uri):
    theirs = translate_airflow_asset(Asset(uri), None)
    assert datasets(runner, rows=[uri, ObjectStoragePath(uri)])[0] == [(theirs.namespace, theirs.name)]


@pytest.mark.parametrize("rows", [[{"file": "a.csv"}], ["a cell's text"]])
def test_rows_themselves_are_no_dataset(runner, rows):
    assert datasets(runner, rows=runner.xcom(rows)) == [[], [("file", "/out/a.jsonl")]]
