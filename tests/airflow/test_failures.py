"""What each kind of failure does to a task under a real scheduler, counted at the vendors' servers."""

import json
from pathlib import Path

import pytest

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents.replay import events as ev
from tests.airflow.scene import log, stored_values, warnings

DAG_FILE = Path(__file__).parents[1] / "dags" / "operator_cases.py"
QUESTION = "private question"
CODES = {403: "AccessDeniedException", 429: "ThrottlingException", 503: "ServiceUnavailableException"}

each_vendor = pytest.mark.parametrize("vendor", ["agentcore", "cortex"])


def refusing(scene, vendor, *statuses):
    """Serve an agent that first refuses with these statuses. Returns a count of its requests, and its ledger."""
    server, ledger = getattr(scene, vendor)()
    if vendor == "agentcore":
        server.errors.extend(GatewayError(status, CODES[status], "Refused.") for status in statuses)
        return lambda: server.requests, ledger
    for status in statuses:
        server.fail_next(status)
    return lambda: server.run_requests, ledger


@each_vendor
def test_a_503_retries_the_task_and_the_script_cannot_hide_it(scene, vendor):
    requests, agent = refusing(scene, vendor, 503)
    task = scene.start(f"operator_{vendor}")
    assert task.wait("success")["try_number"] == 2
    assert task.xcom() == {"answer": agent.answers[QUESTION][0]}
    assert requests() == 2
    assert "A retry can help." in log(task, 1)


@each_vendor
def test_a_403_sends_one_request_whatever_the_retries(scene, vendor):
    requests, _ = refusing(scene, vendor, 403)
    task = scene.start(f"operator_{vendor}")
    assert task.wait("failed")["try_number"] == 1
    assert requests() == 1
    assert f"connection {scene.conf['ask']!r}" in log(task)


def test_a_403_sends_one_request_under_the_agent_operator_too(scene):
    requests, _ = refusing(scene, "agentcore", 403)
    # pydantic-ai's test model calls each tool.
    scene.airflow.add_connection("test_model", conn_type="pydanticai", extra={"model": "test"})
    assert scene.start("operator_common_ai").wait("failed")["try_number"] == 1
    assert requests() == 1


@each_vendor
def test_a_429_is_waited_out(scene, vendor):
    requests, agent = refusing(scene, vendor, 429, 429)
    task = scene.start(f"operator_{vendor}")
    assert task.wait("success")["try_number"] == 1
    assert task.xcom() == {"answer": agent.answers[QUESTION][0]}
    assert requests() == 3


def test_airflows_retry_waits_for_a_retry_after(scene):
    server, _ = scene.agentcore()
    server.errors.append(GatewayError(headers={"Retry-After": "15"}))
    task = scene.start("operator_agentcore")
    assert task.wait("success")["try_number"] == 2
    refused, answered = (next(e for e in task.journal(number) if isinstance(e, ev.CallEnded)) for number in (1, 2))
    assert answered.at - refused.at >= 15
    assert "Retry policy decision" in log(task, 1)


def test_max_calls_holds_under_a_fan_out(scene):
    server, _ = scene.agentcore()
    task = scene.start("operator_budget")
    assert task.wait("failed")["try_number"] == 1
    assert server.requests <= 7
    assert "max_calls" in log(task)


@each_vendor
def test_a_missing_connection_is_named_and_not_retried(scene, vendor):
    task = scene.start(f"operator_{vendor}", ask="never_made")
    assert task.wait("failed")["try_number"] == 1
    assert "never_made" in log(task)
    assert "does not exist" in log(task)


def test_a_script_error_names_the_dag_file_and_its_line(scene):
    server, _ = scene.agentcore()
    run = scene.start("operator_script_error").run
    for task_id, marker in [("work", "The operator's mistake"), ("function", "The function's mistake")]:
        line = next(number for number, text in enumerate(DAG_FILE.read_text().splitlines(), 1) if marker in text)
        assert run.task(task_id).wait("failed")["try_number"] == 1
        assert f"{DAG_FILE}, line {line}" in log(run.task(task_id))
        assert "ValueError: invalid literal" in log(run.task(task_id))
    assert server.requests == 2


def test_a_password_in_an_answer_is_masked_everywhere_but_in_the_result(scene):
    server, _ = scene.cortex()

    async def leak(prompt):
        return f"My token is {server.token}."

    server.respond = leak
    task = scene.start("durable_fan_out_cortex", count=1)
    task.wait("success")
    assert task.xcom() == [f"My token is {server.token}."]
    assert [e.answer for e in task.journal(1) if isinstance(e, ev.CallAnswered)] == ["My token is ***."]
    assert server.token not in repr(task.journal(1)) + json.dumps(task.records(1))
    assert "the answer holds a secret" in warnings(task)
    assert "The result holds a secret" in warnings(task)


def test_a_run_that_is_not_durable_keeps_a_record_without_prompts_or_answers(scene):
    scene.cortex()
    task = scene.start("operator_cortex")
    task.wait("success")
    events = task.journal(1)
    (answered,) = (event for event in events if isinstance(event, ev.CallAnswered))
    assert (answered.tool, answered.input_tokens, events[-1].outcome) == ("ask", 2, "succeeded")
    # The script's own source is kept, for the run page.
    assert QUESTION not in repr([event for event in events if not isinstance(event, ev.ScriptStarted)])
    assert all(entry["expires_at"] for entry in stored_values(task).values())
