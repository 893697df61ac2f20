"""With encryption_keys set, a marker word in the data reaches neither the log nor an error. The journal has it."""

import json
import sys
import traceback

import pytest
from airflow.sdk import DAG, BaseOperator, task
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.execution_time.task_runner import _serialize_rendered_fields
from cryptography.fernet import Fernet
from pydantic import TypeAdapter, ValidationError
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.toolsets import FunctionToolset

from airflow_managed_agents import Ledger, Workflow
from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import (
    AgentRejected,
    BudgetExceeded,
    ReplayError,
    ScriptError,
    TerminalAgentError,
    UnknownOutcome,
    WorkflowError,
)
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.settings import shelf_for
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.observe.privacy import outline_of
from airflow_managed_agents.testing import FakeAgent
from tests.support.dag_agents import agentcore
from tests.support.instance import Instance
from tests.support.stand_ins import AgentCoreServer
from tests.support.tries import Task

KEYS = "AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS"
MARKER = "hushhush"


class Log(list):
    def info(self, message, *args):
        self.append(message % args)

    warning = info

    def exception(self, message):
        self.append(message + traceback.format_exc())


@pytest.fixture
def ti(monkeypatch):
    instance = Instance(monkeypatch)
    instance.log = Log()
    monkeypatch.setattr(BaseOperator, "log", instance.log)
    monkeypatch.setenv(KEYS, Fernet.generate_key().decode())
    return instance


def said(ti, error=None):
    """The log and the error, which must not hold the marker."""
    text = "\n".join([*ti.log, *(traceback.format_exception(error) if error else ()), repr(error)])
    assert MARKER not in text
    return text


def journal(ti):
    shelf = shelf_for(TaskInstanceKey("d", "r", "t"))
    return repr(streams.read_stream(ti.get, streams.try_stream(ti.ti.try_number), shelf).events)


class Agent(FakeAgent):
    """Repeats its prompt in a warning, and in its answer or error."""

    def __init__(self, error=None, **options):
        super().__init__("ask", self._reply, **options)
        self._error = error

    def _reply(self, prompt):
        self.current_call.warnings.append(f"cut {prompt} short")
        if self._error:
            raise self._error(prompt)
        return prompt


def chained(prompt):
    error = ConnectionError(104, prompt)
    error.add_note(prompt)
    error.__cause__ = ExceptionGroup(prompt, [SyntaxError(prompt)])
    return error


def invalid(prompt):
    try:
        TypeAdapter(int).validate_python(prompt)
    except ValidationError as error:
        return error


ASK = "await ask(name)"
FAILURES = {
    "script": ("{}[await ask(name)]", Agent(), ScriptError, ["KeyError: [withheld]", "line 1"]),
    "literal": (f"int('{MARKER}')", Agent(), ScriptError, ["ValueError: [withheld]", "line 1"]),
    "result": ("{name: {1j}}", Agent(), ScriptError, ["TypeError: [withheld]", "line 1"]),
    "rejection": (ASK, Agent(lambda p: AgentRejected(f"too_long: {p}")), Exception, ["too_long: [withheld]"]),
    "misfit": (ASK, Agent(output_type=int), Exception, ["bad_output: [withheld]", "did not catch"]),
    "terminal": (ASK, Agent(TerminalAgentError), TerminalAgentError, ["terminal failure", "In call 1, of ask"]),
    "causes": (ASK, Agent(chained), ConnectionError, ["ConnectionError: [withheld]", "ExceptionGroup", "replayable"]),
    "status": (ASK, Agent(lambda p: ModelHTTPError(503, "m", p)), ModelHTTPError, ["HTTP 503"]),
    "final class": (ASK, Agent(invalid), ValueError, ["ValidationError: [withheld]"]),
    "budget": ("[await ask(name) for _ in range(4)]", Agent(), BudgetExceeded, ["max_calls=3"]),
}


@pytest.mark.parametrize(("script", "agent", "kind", "kept"), FAILURES.values(), ids=FAILURES)
def test_a_failure_keeps_its_type_and_place_but_no_data(ti, script, agent, kind, kept):
    ti.define_script(script, toolsets=[agent], inputs={"name": MARKER}, max_calls=3)
    text = said(ti, ti.fail(kind))
    assert [part for part in kept if part not in text] == [], text
    assert MARKER in journal(ti)


def test_a_gather_that_is_too_large_still_says_what_it_needs(ti):
    script = "import asyncio\nawait asyncio.gather(*[ask(str(n)) for n in range(900)])"
    ask = FakeAgent("ask", lambda prompt: prompt + MARKER * 20_000)
    ti.define_script(script, toolsets=[ask], resource_limits={"max_memory": 20 * 2**20})
    error = ti.fail(ScriptError, match=r"MemoryError: .* about [\d,]+ MB")
    said(ti, error)


def test_a_vendors_error_keeps_its_fix(ti, add_connection):
    server = AgentCoreServer(lambda prompt: prompt)
    server.errors.append(GatewayError(403, "AccessDeniedException", f"no {MARKER}"))
    with serve(server.app) as port:
        toolset = agentcore(aws_conn_id=add_connection("aws", **server.connection(port)))
        ti.define_script(ASK, toolsets=[toolset], inputs={"name": MARKER})
        error = ti.fail(TerminalAgentError)
    assert "AccessDeniedException" in said(ti, error)
    assert "Allow bedrock-agentcore:InvokeAgentRuntime" in str(error)


def test_every_unknown_call_is_in_the_errors_fields(ti):
    script = "import asyncio\nawait asyncio.gather(*[ask(name, key=f'{name}{n}') for n in range(2)])"
    ti.define_script(script, toolsets=[Agent(TimeoutError, at_most_once=True)], inputs={"name": MARKER})
    error = ti.fail(UnknownOutcome)
    assert [(call.number, call.tool, call.line, call.key, call.arguments) for call in error.calls] == [
        (n + 1, "ask", 2, f"{MARKER}{n}", {"prompt": MARKER}) for n in range(2)
    ]
    assert all(f"{call.settle_command} --resend" in said(ti, error) for call in error.calls)
    assert MARKER not in repr(error.calls)


def test_the_holder_of_a_ledgers_key_is_named(ti, tmp_path):
    def agent():
        return Agent(TimeoutError, at_most_once=True, ledger=Ledger(tmp_path.as_uri()), timeout=0.2)

    with pytest.raises(UnknownOutcome):
        Task("await ask(name, key=name)", [agent()]).run({"name": MARKER})
    ti.define_script("await ask(name, key=name)", toolsets=[agent()], inputs={"name": MARKER})
    error = ti.fail(UnknownOutcome)
    assert "outcome unknown: its key is claimed by " in said(ti, error)
    assert "key [withheld]: its key is claimed by " in str(error)


def test_a_changed_or_reworded_action_is_not_quoted(ti):
    script = "await ask(name, key=key)\n1 / zero"
    ti.define_script(script, toolsets=[Agent(at_most_once=True)], inputs={"name": MARKER, "key": MARKER, "zero": 0})
    ti.fail(ScriptError)
    assert "--release" in said(ti, ti.fail(ReplayError, inputs={"name": f"{MARKER}!", "key": None, "zero": 0}))
    ti.run(inputs={"name": f"{MARKER}!", "key": MARKER, "zero": 1})
    assert "with a known key, such as [withheld]" in said(ti)


def test_prints_and_events_stay_plain(ti):
    events = []

    def on_event(event):
        events.append(event)
        if event.kind == "call_answered":
            raise KeyError(event.answer)

    ti.define_script("print('mine')\nawait ask(name)", toolsets=[Agent()], inputs={"name": MARKER}, on_event=on_event)
    assert ti.run() == MARKER
    assert "print: mine" in said(ti)
    assert "KeyError" in said(ti)
    assert f"cut {MARKER} short" in repr(events)


def test_a_workflow_with_no_journal_withholds_too(ti):
    with pytest.raises(ScriptError) as raised:
        Workflow("{}[name]", toolsets=[]).run_sync({"name": MARKER})
    said(ti, raised.value)


def test_a_models_scripts_and_prints_are_not_logged(ti):
    ti.define(*[f"print('{MARKER}')\n{{}}[await ask('{MARKER}')]"] * 9, prompt=MARKER, toolsets=[Agent()])
    assert "no working script within max_retries=1" in said(ti, ti.fail(WorkflowError, max_retries=1))
    assert MARKER in journal(ti)


def test_the_function_that_makes_a_prompt_is_not_quoted(ti):
    with DAG("d"):
        prompted = task.llm_workflow(lambda name: {}[name], task_id="t", toolsets=[], llm_conn_id="llm")(MARKER)
    with pytest.raises(KeyError) as raised:
        prompted.operator.execute({})
    said(ti, raised.value)


def test_rendered_fields_hold_only_settings(ti):
    ti.define(prompt="{{ name }}", system_prompt=MARKER)
    (operator := ti.operator()).render_template_fields({"name": MARKER})
    fields = _serialize_rendered_fields(operator)
    assert (operator.prompt, fields["llm_conn_id"], MARKER in json.dumps(fields)) == (MARKER, "llm", False)


def test_a_field_that_cannot_be_rendered_is_named_but_not_quoted(ti, capfd):
    ti.define_script("1", inputs={"name": MARKER, "wrong": "{{ {}[name].x }}"})
    with pytest.raises(Exception, match="While rendering inputs") as raised:
        ti.operator().render_template_fields({"name": MARKER})
    assert MARKER not in said(ti, raised.value) + "".join(capfd.readouterr())


class TestApproval:
    def test_the_proposal_is_encrypted_and_the_request_shows_only_the_script(self, ti, monkeypatch):
        ti.define("await ask('a')", prompt=MARKER, toolsets=[ask := Agent()])
        ti.pause()
        assert "await ask('a')" in ti.request.body
        assert MARKER not in json.dumps([ti.values, ti.request.body])
        with monkeypatch.context() as patch:
            patch.setenv(KEYS, Fernet.generate_key().decode())
            with pytest.raises(WorkflowError, match=r"encryption_keys lacks; add it\. Then clear the task"):
                ti.answer()
        assert (ti.answer(), len(ask.calls)) == ("done", 1)

    def test_a_plain_proposal_still_opens(self, ti, monkeypatch):
        ti.define("await ask('a')", toolsets=[ask := Agent()])
        with monkeypatch.context() as patch:
            patch.delenv(KEYS)
            ti.pause()
        assert (ti.answer(), len(ask.calls)) == ("done", 1)


def test_a_tools_exit_is_withheld_and_no_status_is_made_up(ti):
    def leave(text: str) -> None:
        sys.exit(text)

    ti.define_script("await leave(text=name)", toolsets=[FunctionToolset([leave])], inputs={"name": MARKER})
    said(ti, ti.fail(RuntimeError))
    ti.define_script(f"await aks('{MARKER}')", toolsets=[Agent()])
    text = said(ti, ti.fail(ScriptError))
    assert ("HTTP" in text, "`managed-agents check` prints" in text) == (False, True)
    assert outline_of(AirflowNotFoundException(MARKER)) == "[withheld]"
