"""The suite passes a sound toolset, and fails each deliberately faulty one at the right check."""

import asyncio
import logging
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest import SkipTest

import pytest
import structlog
from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from pydantic_ai.exceptions import ModelRetry

from airflow_managed_agents import AgentFailed, BaseManagedAgentToolset
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.testing import Play, Scenario, ToolsetConformance
from airflow_managed_agents.toolsets.failures import Bucket, Failure

CHECKS = {
    Scenario.ANSWER: "test_an_answer_is_returned_without_its_envelope",
    Scenario.SPLIT_TEXT: "test_text_split_inside_a_character_is_put_together",
    Scenario.REJECTED: "test_a_refused_prompt_can_be_rephrased",
    Scenario.BAD_CREDENTIALS: "test_bad_credentials_are_terminal",
    Scenario.OUTAGE: "test_an_outage_is_transient",
    Scenario.THROTTLED: "test_a_throttle_is_recognised",
    Scenario.ERROR_IN_200: "test_an_error_inside_a_200_is_no_answer",
    Scenario.CUT_STREAM: "test_a_cut_stream_is_transient",
    Scenario.OVERSIZE: "test_an_oversize_answer_is_terminal",
    Scenario.TIMEOUT: "test_a_silent_agent_times_out",
}
LEFT_RUN = "test_a_run_that_is_left_can_be_polled_and_cancelled"


class SlowDown(Exception):
    pass


class Sound(BaseManagedAgentToolset):
    """Acts out each scenario correctly, unless ``fault`` takes over."""

    def __init__(self, play, fault):
        super().__init__(**play.options)
        self.play, self.fault, self.requests = play, fault, 0

    @property
    def agent_ref(self):
        return {"platform": "test", "name": "sound"}

    async def invoke(self, prompt):
        self.requests += 1
        if self.fault and (result := self.fault(self)) is not None:
            if isinstance(result, Exception):
                raise result
            return result
        if self.play.scenario is Scenario.TIMEOUT:
            await asyncio.Event().wait()
        error = {
            Scenario.REJECTED: ModelRetry("filtered"),
            Scenario.BAD_CREDENTIALS: ManagedAgentInvocationError("who?"),
            Scenario.OUTAGE: ConnectionError("503"),
            Scenario.THROTTLED: SlowDown(),
            Scenario.ERROR_IN_200: AgentFailed(self.play.text),
            Scenario.CUT_STREAM: ConnectionResetError(),
        }.get(self.play.scenario)
        if error:
            raise error
        return self.play.text

    def classify(self, error):
        if isinstance(error, SlowDown):
            return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True)
        return super().classify(error)


class TestSoundToolset(ToolsetConformance):
    fault = None

    @contextmanager
    def stage(self, play):
        toolset = Sound(play, self.fault)
        yield toolset, lambda: toolset.requests


def check(scenario, **attributes):
    suite = TestSoundToolset()
    vars(suite).update(attributes)
    getattr(suite, CHECKS[scenario])()


def decode_each_chunk(toolset):
    return "".join(chunk.decode(errors="replace") for chunk in Play.split(toolset.play.text.encode()))


def secret_in_the_cause(toolset):
    error = ConnectionError("503")
    error.__cause__ = ValueError(f"Bearer {toolset.play.secret}")
    return error


def block_the_loop(toolset):
    toolset.play.over.wait()


def test_every_scenario_has_a_check():
    assert set(CHECKS) == set(Scenario)
    assert {*CHECKS.values(), LEFT_RUN} == {name for name in dir(ToolsetConformance) if name.startswith("test")}


@pytest.mark.parametrize(
    ("scenario", "fault", "complaint"),
    [
        (Scenario.ANSWER, lambda t: {"result": t.play.text}, "Expected the answer"),
        (Scenario.ANSWER, lambda t: KeyError("result"), "Expected an answer"),
        (Scenario.SPLIT_TEXT, decode_each_chunk, "Expected the answer"),
        (Scenario.SPLIT_TEXT, lambda t: "\n".join(t.play.text.splitlines()), "Expected the answer"),
        (Scenario.REJECTED, lambda t: "I cannot help with that.", "yet the toolset returned"),
        (Scenario.REJECTED, lambda t: RuntimeError("400"), "Expected Bucket.REPHRASE"),
        (Scenario.BAD_CREDENTIALS, lambda t: RuntimeError("401"), "Expected Bucket.TERMINAL"),
        (Scenario.OUTAGE, lambda t: ManagedAgentInvocationError("503"), "Expected Bucket.TRANSIENT"),
        (Scenario.OUTAGE, lambda t: AgentFailed("503"), "able to catch an outage"),
        (Scenario.THROTTLED, lambda t: RuntimeError("429"), "throttled=True"),
        (Scenario.ERROR_IN_200, lambda t: {"error": t.play.text}, "yet the toolset returned"),
        (Scenario.ERROR_IN_200, lambda t: AgentFailed("it failed"), "quote the agent's words"),
        (Scenario.CUT_STREAM, lambda t: t.play.text, "yet the toolset returned"),
        (Scenario.CUT_STREAM, lambda t: TransientAgentError("cut", reached=Reached.NO), "done twice"),
        (Scenario.OVERSIZE, lambda t: t.play.text[:1000], "yet the toolset returned"),
        (Scenario.TIMEOUT, lambda t: TimeoutError("read"), "own timeout must end it"),
        (Scenario.OUTAGE, lambda t: setattr(t, "requests", 3), "one request, not 3"),
        (Scenario.ANSWER, lambda t: setattr(t, "requests", 0), "one request, not 0"),
        (Scenario.OUTAGE, secret_in_the_cause, "secret was shown"),
        (Scenario.ANSWER, lambda t: logging.getLogger(__name__).debug(t.play.secret), "secret was shown"),
        (Scenario.ANSWER, lambda t: logging.getLogger("some.sdk").info(t.play.secret), "secret was shown"),
        (Scenario.ANSWER, lambda t: structlog.get_logger().info("sent", key=t.play.secret), "secret was"),
        (Scenario.ANSWER, lambda t: print(t.play.secret), "secret was shown"),
        (Scenario.ANSWER, lambda t: t.current_call.warnings.append(t.play.secret), "secret was shown"),
    ],
)
def test_a_faulty_toolset_fails(scenario, fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(scenario, fault=fault)


class Remote(BaseManagedAgentToolset):
    """Has one run, whose statuses ``says`` gives in turn."""

    agent_ref = None
    says = refuses = None

    def __init__(self, key=None, **options):
        super().__init__(**{"tool_name": "ask", "description": "Answers.", **options})
        self.key = key

    def polling_arguments(self):
        return {"key": self.key}

    async def invoke(self, prompt):
        self.current_call.started("r1")
        await asyncio.Event().wait()

    async def reattach(self, run_id): ...

    async def poll(self, run_id):
        return self.says.pop(0)

    async def cancel(self, run_id):
        if self.refuses and not self.says:
            raise RuntimeError("409")


@pytest.mark.parametrize(
    ("says", "refuses", "key", "complaint"),
    [
        (["running", "ended"], False, lambda play: "k", None),
        (["ended"], False, lambda play: "k", "must say 'running'"),
        (["running", "completed"], False, lambda play: "k", "must say 'ended'"),
        (["running", "ended"], True, lambda play: "k", "must be no error"),
        (["running", "ended"], False, lambda play: play.secret, "secret was shown"),
        ([], False, lambda play: print, "could not build"),
    ],
)
def test_a_left_run_is_checked(monkeypatch, says, refuses, key, complaint):
    monkeypatch.setattr(Remote, "says", says)
    monkeypatch.setattr(Remote, "refuses", refuses)
    suite = TestSoundToolset()
    suite.stage = lambda play: nullcontext((Remote(key(play)), lambda: 1))
    with pytest.raises(AssertionError, match=complaint) if complaint else nullcontext():
        getattr(suite, LEFT_RUN)()


def test_a_toolset_that_blocks_the_event_loop_fails():
    with pytest.raises(AssertionError, match="had not ended"):
        check(Scenario.TIMEOUT, fault=block_the_loop, patience=0.2)


def test_a_declared_gap_is_a_skip_and_a_warning():
    with pytest.warns(UserWarning, match="REJECTED: no filter"), pytest.raises(SkipTest, match="no filter"):
        check(Scenario.REJECTED, cannot_play={Scenario.REJECTED: "no filter"})


@pytest.mark.parametrize(
    ("scenario", "reason", "complaint"),
    [(Scenario.REJECTED, " ", "must say why"), (Scenario.CUT_STREAM, "too hard", "Any server can play")],
)
def test_a_gap_needs_a_reason_and_a_signal_that_vendors_may_lack(scenario, reason, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(scenario, cannot_play={scenario: reason})


@pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail])
def test_a_stage_cannot_skip(leave):
    with pytest.raises(AssertionError, match="may not skip"):
        check(Scenario.REJECTED, stage=lambda play: leave("later"))


def test_split_cuts_inside_characters_and_refuses_escaped_text():
    assert Play.split("aé€".encode()) == [b"a\xc3", b"\xa9\xe2", b"\x82", b"\xac"]
    with pytest.raises(AssertionError, match="ensure_ascii"):
        Play.split(rb'"\u00e9"')


@pytest.mark.slow
def test_the_suite_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; import airflow_managed_agents.testing.conformance"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
