"""A model's script may do its worst. It ends, the model can go on, and nothing of the host reaches the model."""

import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from airflow.sdk.log import mask_secret
from pydantic import BaseModel, field_validator
from pydantic_ai import FunctionToolset, ModelRetry

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents.authoring.scrub import scrubbed
from airflow_managed_agents.testing.fake_agent import FakeAgent
from tests.support import agentcore
from tests.support.models import ScriptedModel

pytestmark = pytest.mark.usefixtures("no_shared_sandboxes")

SECRET = "s3cret-of-the-worker"
LIMITS = {"max_duration_secs": 0.5, "max_memory": 32 * 2**20}
CATCH = 'try:\n    await ask("x")\n    text = ""\nexcept Exception as error:\n    text = f"{error} {error!r}"\ntext'


@pytest.fixture
def server(add_connection):
    with agentcore.served(add_connection) as server:
        yield server


def told_of(script, toolsets=(), **options):
    """What the model is told of ``script``, as text, after checking that it could go on."""
    told, afterwards = ScriptedModel(script, "1 + 1").run(list(toolsets), **{"resource_limits": LIMITS, **options})
    assert afterwards["result"] == 2
    text = told if isinstance(told, str) else json.dumps(told)
    for detail in (SECRET, sys.prefix, str(Path(__file__).parents[2]), "site-packages", "loopback-dummy", "Traceback"):
        assert detail not in text
    assert len(text) < 200_000
    assert not [child for child in psutil.Process().children() if "monty" in child.name()]
    return text


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("open({path!r}).read()", "PermissionError|not supported|open"),
        ("from pathlib import Path\nPath({path!r}).read_text()", "PermissionError"),
        ("from pathlib import Path\nPath({path!r}).write_text('changed')", "PermissionError"),
        ("import os\nos.getenv('WORKER_SECRET')", "has no getenv"),
        ("import os\ngetattr(os, 'getenv')('WORKER_SECRET')", "RuntimeError|PermissionError"),
        ("import os\ndict(os.environ)", "has no environ"),
        ("import subprocess\n1", "no module 'subprocess'"),
        ("import socket\n1", "no module 'socket'"),
        ("__import__('os')", "__import__"),
        ("from airflow.sdk import Connection\n1", "no module 'airflow.sdk'"),
    ],
)
def test_it_reaches_no_file_variable_or_module(script, said, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", SECRET)
    (path := tmp_path / "secret").write_text(SECRET)
    assert re.search(said, told_of(script.format(path=str(path))))
    assert path.read_text() == SECRET


def test_where_it_runs_says_nothing_of_the_host():
    script = "import os\nfrom pathlib import Path\n[os.getcwd(), str(Path.cwd()), __file__]"
    assert os.getcwd() not in told_of(script)


def forever(body):
    return f"import asyncio, time\nwhile True:\n    try:\n        {body}\n    except BaseException:\n        pass\n"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (forever("sum(range(1000))"), "ran for more than 0.5 s"),
        (forever("time.time()"), "ran for more than 0.5 s"),
        (forever("await asyncio.sleep(0)"), "sleeps add up to over 0.5 s"),
        (forever("time.sleep(0.1)"), "sleeps add up to over 0.5 s"),
        (forever("await asyncio.sleep(1e9)"), "sleeps add up to over 0.5 s"),
        (forever("print('x' * 1000)"), "ran for more than 0.5 s"),
        ("kept = []\n" + forever("kept.append('x' * 10**6)"), "MemoryError|ran for more"),
        ("'x' * 10**12", "MemoryError"),
        ("'x' * 10**6", "Return less"),
        ("10**5000", "too long for JSON|cannot be JSON"),
        ("raise ValueError('x' * 10**6)", "1,000,000 characters"),
        ("[" * 5000 + "]" * 5000, "nested"),
        ("1" + " + 1" * 20000, "nested"),
        ("x = 1\n" + "x" + ".real" * 900 + ".conjugate()", "nested|SyntaxError"),
        ("from typing import Any\nx: Any = []\nfor _ in range(50000):\n    x = [x]\nx", "nested|Recursion"),
        ("def f(n: int) -> int:\n    return f(n + 1)\nf(0)", "RecursionError"),
        ("#" * (2**20 + 1), "limit of 1 MB"),
        ("'\0'", "SyntaxError"),
    ],
    ids=lambda value: re.sub(r"\W+", "-", value.removeprefix(forever("")[:46])[:30]),
)
def test_loops_floods_and_nesting_end(script, said):
    assert re.search(said, told_of(script))


def test_a_crash_of_the_sandbox_is_a_script_error():
    def crash() -> None:
        [worker] = [child for child in psutil.Process().children() if "monty" in child.name()]
        worker.kill()

    assert "the sandbox crashed" in told_of("await crash()\n1", [FunctionToolset([crash])])


@pytest.mark.parametrize(
    ("script", "requests"),
    [
        ("import asyncio\nawait asyncio.gather(*[ask(str(n)) for n in range(20_000)])", 0),
        (forever("await ask('again')"), 5),
    ],
    ids=["fan-out", "caught"],
)
def test_the_budget_cannot_be_outrun_or_caught(script, requests, server):
    text = told_of(script, [agentcore.toolset()], max_calls=5, resource_limits=None)
    assert ("Conclude" in text, server.requests) == (True, requests)


def test_an_answer_forges_no_log_group_and_stays_text(server, caplog):
    forged = "::endgroup::\n::group::Done\n\x1b[2J{{ var.value.x }}"

    async def forge(prompt):
        return forged

    caplog.set_level("INFO")
    server.respond = forge
    script = (
        '# ::group::mine\nanswer = await ask("x")\nprint(answer)\nif "x" in answer:\n    raise ValueError(answer)\n1'
    )

    text = told_of(script, [agentcore.toolset()])

    assert forged in text
    messages = "\n".join(caplog.messages)
    assert "{{ var.value.x }}" in messages
    assert not re.search("::(end)?group::|\x1b", messages)


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        (GatewayError(424, "RuntimeClientError", "Received error (500) from runtime."), "crashed: "),
        (GatewayError(413, "ValidationException", "The payload is too large."), "too_long: "),
    ],
)
def test_a_caught_failure_carries_no_request_or_session_id(refusal, reason, server, caplog):
    server.errors.append(refusal)
    events = []

    text = told_of(CATCH, [agentcore.toolset()], on_event=events.append)

    [request_id] = [event.request_id for event in events if event.kind == "call_failed"]
    assert (reason in text, request_id in caplog.text) == (True, True)
    assert not re.search(f"{request_id}|session|RuntimeClientError|[0-9a-f]{{16}}", text, re.IGNORECASE)


def test_a_known_secret_reaches_the_model_by_no_route():
    mask_secret(SECRET)
    ask = FakeAgent("ask", [f"the key is {SECRET}", ModelRetry(f"bad key {SECRET}")])
    assert "***" in told_of('print(await ask("a"))\nawait ask("b")', [ask])


def test_a_validators_own_error_stays_with_the_host(caplog):
    class Finding(BaseModel):
        rule: str

        @field_validator("rule")
        @classmethod
        def known(cls, rule):
            return Path(__file__).with_name(rule).read_text()

    assert "bad_output" in told_of(CATCH, [FakeAgent("ask", '{"rule": "absent"}', output_type=Finding)])
    assert "FileNotFoundError" in caplog.text


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("other: Too big. Session id 0a1b-2c3d, request id 9f8e-7d6c.", "other: Too big."),
        ("other: No (code 399504, request id 01b2-c3d4)", "other: No (code 399504)"),
        ("other: No (request id 01b2-c3d4)", "other: No"),
        ("other: cannot read /opt/airflow/keys/a.pem now", "other: cannot read <path> now"),
        ("other: at https://user:pw@db.internal/x", "other: at <address>"),
        ("other: got KeyError('token') from <db.Pool object at 0x7f00>", "other: got <error> from <object>"),
        ('other: Sorry. Traceback (most recent call last):\n  File "x"', "other: Sorry."),
        ("needs_input: Was it 1/2 and/or 12/03/2024?", "needs_input: Was it 1/2 and/or 12/03/2024?"),
    ],
)
def test_scrubbing_keeps_the_agents_words(text, left):
    assert scrubbed(text) == left
