import pytest
from airflow.sdk import DAG

from tests.support.table_dags import Runner


@pytest.fixture
def runner(request, tmp_path, monkeypatch):
    """An open Dag, with the options of an indirect parameter. Relative paths are in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    with DAG("d", **getattr(request, "param", {})) as dag:
        yield Runner(dag)
