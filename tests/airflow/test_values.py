"""Values on their way through real XComs and a real context, into a script."""

from types import SimpleNamespace

from airflow_managed_agents._rig.airflow_client import DagRun, wait_until
from tests.airflow.test_llm_workflow import answer, request_of


def test_xcoms_a_persons_reply_and_the_logical_date_arrive(airflow):
    wait_until(lambda: airflow.api.send("GET", "/api/v2/dags/values").is_success, "the Dag to be parsed")
    made = airflow.api.call("POST", "/dags/values/dagRuns", json={"logical_date": "2020-01-02T03:00:00Z"})
    run = DagRun(airflow.api, "values", made["dag_run_id"])
    request_of(SimpleNamespace(airflow=airflow), person := run.task("person"))
    answer(person, "yes")
    for upstream in ("row", "frame", "person"):
        run.task(upstream).wait("success")
    (read := run.task("read")).wait("success")
    assert read.xcom() == [
        ["Decimal('1.25')", "datetime.date(2026, 1, 2)", "'00000000-0000-0000-0000-000000000001'"],
        [{"n": 1.5}, {"n": None}],
        [["yes"], True],
        "2020-01-02T03:00:00+00:00",
    ]
