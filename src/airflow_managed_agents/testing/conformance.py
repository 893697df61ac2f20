"""The checks that every vendor toolset passes, for a pytest file to subclass."""

import asyncio
import threading
import traceback
import uuid
import warnings
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple, TypeVar
from unittest import SkipTest

from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from pydantic_ai.exceptions import ModelRetry

from airflow_managed_agents.exceptions import AgentFailed, Reached
from airflow_managed_agents.testing._left_run import leave, sound_recipe, watch_and_cancel
from airflow_managed_agents.testing._logs import captured_logs
from airflow_managed_agents.threads import BlockingRunner, in_thread
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.failures import Bucket, Failure

T = TypeVar("T")

_PROMPT = "Is claim 17 unusual?"
_NAMED = {"tool_name": "ask_agent", "description": "Answers questions."}


class Scenario(Enum):
    """What the server does with every request, in the vendor's own protocol."""

    ANSWER = "answers with play.text"
    SPLIT_TEXT = "answers with play.text in unescaped UTF-8, sent as play.split(body)"
    REJECTED = "refuses the prompt, as a content filter does"
    BAD_CREDENTIALS = "refuses the credentials"
    OUTAGE = "is unavailable, as with a 503"
    THROTTLED = "asks for a slower pace, as with a 429"
    ERROR_IN_200 = "sends a 200 that reports a failure whose message is play.text"
    CUT_STREAM = "starts to answer with play.text and breaks off"
    OVERSIZE = "answers with play.text, which is past the limit for an answer"
    TIMEOUT = "gives no answer until play.over is set"


# Any HTTP server can play the others.
_VENDOR_SIGNALS = frozenset({Scenario.REJECTED, Scenario.THROTTLED, Scenario.ERROR_IN_200})


@dataclass(frozen=True)
class Play:
    """
    What one check asks of :meth:`ToolsetConformance.stage`.

    :param text: The agent's words.
    :param options: Keyword arguments for the toolset's constructor.
    :param secret: The password or token to give the toolset.
    :param over: Set once the call has ended, before the stage is left.
    """

    scenario: Scenario
    text: str
    options: Mapping[str, Any]
    secret: str = field(default_factory=lambda: f"secret-{uuid.uuid4().hex}")
    over: threading.Event = field(default_factory=threading.Event)

    @staticmethod
    def split(body: bytes) -> list[bytes]:
        """Cut ``body`` inside each multi-byte character. Send the pieces as separate chunks."""
        cuts = [i for i, byte in enumerate(body) if byte & 0xC0 == 0x80]
        _require(bool(cuts), "The body is all ASCII. Encode it with ensure_ascii=False.")
        return [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


class _Outcome(NamedTuple):
    answer: str | None = None
    error: Exception | None = None
    failure: Failure | None = None


def _require(holds: bool, otherwise: str) -> None:
    if not holds:  # Not an assert statement, which -O removes.
        raise AssertionError(otherwise)


def _require_hidden(play: Play, shown: list[str]) -> None:
    leaks = [line for line in shown if play.secret in line]
    _require(not leaks, f"The secret was shown in: {leaks}")


async def _consult(toolset: BaseManagedAgentToolset, call: AgentCall) -> _Outcome:
    try:
        return _Outcome(await Caller(toolset).send(_PROMPT, call))
    except Exception as error:
        return _Outcome(None, error, toolset.classify(error))


class ToolsetConformance:
    """
    Subclass this as ``Test<Vendor>`` in a pytest file and write :meth:`stage`.

    Each check makes one call. Besides its own point, it requires that the server saw exactly one request
    and that the secret is in no log line, error or warning.
    """

    #: The scenarios for which the vendor has no signal, each with the reason. Each is reported as a skip and
    #: a warning. Only ``REJECTED``, ``THROTTLED`` and ``ERROR_IN_200`` may be listed.
    cannot_play: ClassVar[Mapping[Scenario, str]] = {}
    #: The seconds after which a call counts as hung.
    patience: ClassVar[float] = 60.0

    def stage(self, play: Play) -> AbstractContextManager[tuple[BaseManagedAgentToolset, Callable[[], int]]]:
        """
        Serve ``play.scenario``, and yield a toolset for that server and a function that counts its requests.

        Count each request that asks for a run, refused ones too; leave out polls, cancels and token requests.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement stage().")

    def test_an_answer_is_returned_without_its_envelope(self) -> None:
        self._expect_answer(Scenario.ANSWER, 'Claim 17 is "unusual":\n\n  paid twice, {see} C:\\new.')

    def test_text_split_inside_a_character_is_put_together(self) -> None:
        self._expect_answer(Scenario.SPLIT_TEXT, "Größe\u2028東京 🙂 fin")

    def test_a_refused_prompt_can_be_rephrased(self) -> None:
        error, _ = self._expect_failure(Scenario.REJECTED, Bucket.REPHRASE)
        _require(isinstance(error, ModelRetry), f"A refusal must be raised as ModelRetry, not {error!r}.")

    def test_bad_credentials_are_terminal(self) -> None:
        error, _ = self._expect_failure(Scenario.BAD_CREDENTIALS, Bucket.TERMINAL)
        _require(
            isinstance(error, ManagedAgentInvocationError),
            f"Bad credentials must be raised as ManagedAgentInvocationError, not {error!r}.",
        )

    def test_an_outage_is_transient(self) -> None:
        self._expect_outage(Scenario.OUTAGE)

    def test_a_throttle_is_recognised(self) -> None:
        failure = self._expect_outage(Scenario.THROTTLED)
        _require(failure.throttled, "classify() must mark a throttle with throttled=True.")

    def test_an_error_inside_a_200_is_no_answer(self) -> None:
        words = "the ledger tool broke"
        error, _ = self._expect_failure(Scenario.ERROR_IN_200, None, words, reached=True)
        _require(words in str(error), f"The error must quote the agent's words, but is {error!r}.")

    def test_a_cut_stream_is_transient(self) -> None:
        self._expect_outage(Scenario.CUT_STREAM, reached=True)

    def test_an_oversize_answer_is_terminal(self) -> None:
        self._expect_failure(Scenario.OVERSIZE, Bucket.TERMINAL, "x" * (MAX_ANSWER_BYTES + 1), reached=True)

    def test_a_silent_agent_times_out(self) -> None:
        error, _ = self._expect_failure(Scenario.TIMEOUT, Bucket.TRANSIENT, reached=True)
        _require(
            isinstance(error, AgentFailed) and str(error).startswith("timeout:"),
            f"The call's own timeout must end it, as AgentFailed('timeout: ...'), not {error!r}.",
        )

    def test_a_run_that_is_left_can_be_polled_and_cancelled(self) -> None:
        """A toolset with no ``polling_arguments`` passes."""
        play, call = Play(Scenario.TIMEOUT, "The total is", _NAMED), AgentCall(deferrable=True)
        with _no_skipping(), self.stage(play) as (toolset, count_requests):
            try:
                if (recipe := sound_recipe(toolset)) is None:
                    return
                with captured_logs(type(toolset).__module__) as shown:
                    run_id = self._in_time(leave(toolset, _PROMPT, call), "The run had not been announced")
                    if call.detachable:
                        self._in_time(watch_and_cancel(recipe, run_id, _require), "The cancelled run had not ended")
            finally:
                play.over.set()
            requests = count_requests()
        _require(requests == 1, f"A poll or a cancel must start no run, but there were {requests} requests for one.")
        _require_hidden(play, [*shown, repr(recipe), run_id])

    def _expect_answer(self, scenario: Scenario, text: str) -> None:
        outcome = self._play(scenario, text)
        if outcome.error is not None:
            raise AssertionError(f"Expected an answer, but got {outcome.error!r}.") from outcome.error
        _require(outcome.answer == text, f"Expected the answer {text!r}, but got {outcome.answer!r}.")

    def _expect_outage(self, scenario: Scenario, *, reached: bool = False) -> Failure:
        error, failure = self._expect_failure(scenario, Bucket.TRANSIENT, reached=reached)
        _require(failure.is_outage, f"A script must not be able to catch an outage, but can catch {error!r}.")
        return failure

    def _expect_failure(
        self, scenario: Scenario, bucket: Bucket | None, text: str = "The total is", *, reached: bool = False
    ) -> tuple[Exception, Failure]:
        answer, error, failure = self._play(scenario, text)
        if error is None or failure is None:
            raise AssertionError(f"The server {scenario.value}, yet the toolset returned {answer!r:.200}.")
        if bucket not in (None, failure.bucket):
            raise AssertionError(f"Expected {bucket}, but {error!r} is {failure.bucket}.") from error
        _require(
            not (reached and failure.reached is Reached.NO),
            f"The agent ran, but {error!r} is classified as not reached: a side effect could be done twice.",
        )
        return error, failure

    def _play(self, scenario: Scenario, text: str) -> _Outcome:
        self._skip_if_declared(scenario)
        options: dict[str, Any] = dict(_NAMED)
        if scenario is Scenario.TIMEOUT:
            options["timeout"] = 3.0
        play, call = Play(scenario, text, options), AgentCall()
        with _no_skipping(), self.stage(play) as (toolset, count_requests):
            try:
                with captured_logs(type(toolset).__module__) as shown:
                    toolset.prepare()
                    outcome = self._in_time(_consult(toolset, call), "The call had not ended")
            finally:
                play.over.set()
            requests = count_requests()
        _require(requests == 1, f"One call must be one request, not {requests}. It ended in {outcome!r:.500}")
        shown += call.warnings
        if outcome.error is not None:
            shown += [repr(outcome.error), repr(outcome.failure), *traceback.format_exception(outcome.error)]
        _require_hidden(play, shown)
        return outcome

    def _in_time(self, work: Coroutine[Any, Any, T], otherwise: str) -> T:
        # On a loop of its own, so that a toolset which blocks its loop cannot hold up this deadline.
        runner: BlockingRunner[T] = BlockingRunner()
        try:
            return asyncio.run(asyncio.wait_for(in_thread(runner.run, work), self.patience))
        except TimeoutError:
            runner.stop()
            raise AssertionError(f"{otherwise} after {self.patience:g} s.") from None

    def _skip_if_declared(self, scenario: Scenario) -> None:
        if scenario not in self.cannot_play:
            return
        reason = self.cannot_play[scenario].strip()
        _require(scenario in _VENDOR_SIGNALS, f"Any server can play {scenario}: take it out of cannot_play.")
        _require(bool(reason), f"cannot_play must say why the vendor has no signal for {scenario}.")
        notice = f"{type(self).__name__} was not checked for {scenario}: {reason}"
        warnings.warn(notice, stacklevel=2)
        raise SkipTest(notice)


@contextmanager
def _no_skipping() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, SkipTest) or type(error).__name__ in ("Skipped", "XFailed"):
            raise AssertionError("stage() may not skip. List the scenario in cannot_play.") from error
        raise
