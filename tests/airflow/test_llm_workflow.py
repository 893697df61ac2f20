"""Workflows that a model writes, in real Airflow, through a real ``pydanticai`` connection to a loopback server."""

import json
import re
import uuid
from collections import Counter

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.loopback import serve
from tests.airflow.scene import log, stored_values
from tests.support.airflow import clear
from tests.support.models import ChatServer
from tests.support.stand_ins import ARN


def serve_model(scene, *scripts, conn_id=None):
    server = ChatServer(*scripts)
    port = scene.enter_context(serve(server.app))
    scene.conf["llm"] = scene.airflow.add_connection(conn_id or f"llm_{uuid.uuid4().hex}", **server.connection(port))
    return server


def refuse_once(server, prompt):
    outages = {prompt: GatewayError()}
    server.refuse = lambda asked: outages.pop(asked, None)


def request_of(scene, task, try_number=1):
    task.wait("awaiting_input", try_number=try_number)
    # Airflow fails a try whose answer comes before its scheduler has heard that the worker left.
    left = re.compile(rf"executor event with state success .*{re.escape(task.run.run_id)}', try_number={try_number},")
    output = scene.airflow.home / "scheduler.out"
    wait_until(lambda: left.search(output.read_text(errors="replace")), "the worker to leave")
    return task.run.api.call("GET", f"{task.path}/-1/hitlDetails")


def answer(task, option):
    task.run.api.call("PATCH", f"{task.path}/-1/hitlDetails", json={"chosen_options": [option], "params_input": {}})


def ask_again(scene, task, try_number):
    task.run.wait()
    clear(task)
    return request_of(scene, task, try_number)


def test_a_wrong_script_a_right_one_an_outage_and_a_retry_pay_for_nothing_twice(scene):
    start = 'import asyncio\nparts = await asyncio.gather(*[ask(q) for q in ["a", "b", "c"]])\n'
    wrong, right = start + "int(parts[0])", start + '[*parts, *await asyncio.gather(ask("d"), ask("e"))]'
    model = serve_model(scene, 'await ask(["a"])', wrong, right)
    server, ledger = scene.agentcore()
    refuse_once(server, "d")

    task = scene.start("llm_durable")

    assert task.wait("success")["try_number"] == 2
    assert (model.turns, ledger.paid, server.requests) == ([1, 2, 3, 4], Counter("abcde"), 6)
    assert json.loads(task.xcom()) == {"result": ledger.latest("abcde"), "calls_left": 45}
    first = model.requests[0]
    assert first["messages"][-1]["content"] == "Look into llm_durable."
    assert "async def ask(prompt: str" in first["tools"][0]["function"]["description"]
    assert all(f"    {line}" in log(task, 2) for line in right.split("\n"))
    assert "Model turn 3 replayed" in log(task, 2)


def test_the_approved_script_is_the_one_that_runs_after_a_retry_and_after_a_clear(scene):
    model = serve_model(scene, "def", 'await ask("{{ ds }}")')
    server, ledger = scene.agentcore()
    refuse_once(server, "{{ ds }}")
    task = scene.start("llm_approval")

    request = request_of(scene, task)
    assert ('```python\nawait ask("{{ ds }}")\n```' in request["body"], server.requests) == (True, 0)
    assert stored_values(task)["managed-agents-approval/script"]["expires_at"] is None
    model.scripts[:] = ['await ask("another")'] * 2
    answer(task, "Approve")
    assert task.wait("success")["try_number"] == 2

    assert ask_again(scene, task, 3)["body"] == request["body"]
    answer(task, "Approve")
    task.wait("success", try_number=3)
    assert (ledger.paid, model.turns) == ({"{{ ds }}": 2}, [1, 2, 3, 3])


def test_a_refusal_fails_with_no_retry_and_its_request_approves_no_later_script(scene):
    model = serve_model(scene, 'await ask("first")')
    server, _ = scene.agentcore()
    task = scene.start("llm_approval")

    request_of(scene, task)
    answer(task, "Reject")
    assert task.wait("failed")["try_number"] == 1
    assert "admin refused the script" in log(task)

    # As [state_store] clear_on_success would.
    task.run.api.call("DELETE", f"{task.path}/state-store/managed-agents-approval/script")
    model.scripts[:] = ['await ask("second")']
    task.run.wait()
    clear(task)
    assert task.wait("failed", try_number=2)["try_number"] == 2
    assert ("still shows an earlier request" in log(task, 2), server.requests) == (True, 0)


def test_under_agent_operator_the_agents_are_rendered_and_no_script_is_skipped(scene):
    model = serve_model(scene, 'await ask("a")', 'await ask("b")', 'await ask("c")')
    server, ledger = scene.agentcore()
    refuse_once(server, "b")

    task = scene.start("llm_agent_operator")

    assert task.wait("success")["try_number"] == 2
    assert ledger.paid == {"a": 2, "b": 1}
    assert "2 calls that ask allows" in task.xcom()
    assert model.turns.count(1) == 1


def test_the_example_dag(scene):
    script = 'await ask_policy(await ask_claims("north"))'
    model = serve_model(scene, script, conn_id="pydanticai_default")
    _, ledger = scene.agentcore()
    fields = scene.airflow.api.call("GET", f"/connections/{scene.conf['ask']}")
    scene.airflow.add_connection("aws_default", conn_type="aws", login="KEY", password="dummy", extra=fields["extra"])
    for name in ("claims", "policy"):
        scene.airflow.add_variable(f"{name}_agent", ARN.replace("demo", name))

    task = scene.airflow.api.trigger("llm_workflow", {"question": "Why {{ ds }}?"}).task("investigate")

    assert script in request_of(scene, task)["body"]
    answer(task, "Approve")
    assert task.wait("success")["try_number"] == 1
    assert json.loads(task.xcom())["result"] == ledger.latest(ledger.latest(["north"]))[0]
    assert [body["messages"][1]["content"] for body in model.requests] == ["Why {{ ds }}?"] * 2
