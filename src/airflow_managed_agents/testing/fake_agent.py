"""An agent that runs in the test's own process."""

import asyncio
import copy
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    RunLost,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.testing._quota import Quota
from airflow_managed_agents.testing._runs import RUNS, FakeRun
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.calling import with_data
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from airflow_managed_agents.toolsets.parts import Parts
from airflow_managed_agents.toolsets.vendor import VendorToolset


class Fail(Enum):
    """Given in place of an answer, it makes the call fail in that way."""

    #: A script can catch ``AgentRejected``.
    REJECTED = auto()
    #: A script can catch ``AgentFailed``.
    CRASHED = auto()
    #: The same, as when the toolset's ``timeout`` runs out, but at once.
    TIMEOUT = auto()
    #: A 429, which a workflow waits out.
    THROTTLED = auto()
    #: A 503, which may have reached the agent.
    OUTAGE = auto()
    #: An outage that certainly did not.
    UNREACHABLE = auto()
    #: Bad credentials.
    TERMINAL = auto()


class _Throttled(TransientAgentError):
    pass


_ERRORS: dict[Fail, Callable[[str], Exception]] = {
    Fail.REJECTED: lambda name: AgentRejected(f"content_filter: {name} refused the prompt."),
    Fail.CRASHED: lambda name: AgentFailed(f"crashed: {name} raised an error."),
    Fail.TIMEOUT: lambda name: AgentFailed(f"timeout: {name} gave no answer in time.", reached=Reached.MAYBE),
    Fail.THROTTLED: lambda name: _Throttled(f"429 from {name}.", reached=Reached.NO),
    Fail.OUTAGE: lambda name: TransientAgentError(f"503 from {name}.", reached=Reached.MAYBE),
    Fail.UNREACHABLE: lambda name: TransientAgentError(f"No connection to {name}.", reached=Reached.NO),
    Fail.TERMINAL: lambda name: TerminalAgentError(f"403 from {name}."),
}


@dataclass(kw_only=True)
class FakeCall:
    """One request that a :class:`FakeAgent` received. Until it ends it has neither ``answer`` nor ``error``."""

    prompt: str
    key: str | None
    call_id: str
    data: dict[str, Any] | None = None
    files: tuple[str, ...] = ()
    #: In ``run_task``, what the real toolset would have sent: for example, what its ``build_payload`` returned.
    payload: Any = None
    #: The prompts of the earlier turns of its conversation that were answered.
    history: tuple[str, ...] = ()
    answer: Any = None
    error: Exception | None = None
    #: Whether it was a remote run, and was cancelled before its end.
    cancelled: bool = False


class FakeAgent(BaseManagedAgentToolset):
    """
    A managed agent whose answers and failures are scripted. Its copies share its script and its record.

    :param answers: One answer for every call; a list with one for each call, of which the last repeats; or a
        function of the prompt, which may be async. An answer that is a :class:`Fail` or an exception fails the
        call. By default the answer is ``tool_name(prompt)``.
    :param by_prompt: Like ``answers``, for the prompts that contain a text. The first text that matches is used.
    :param delay: The seconds that a call takes, or a function of the prompt that gives them.
    :param tokens: The input and output tokens that each answer reports.
    :param parts: The citations, tables and files of each answer, which a script gets with ``details=True``.
    :param conversations: Whether it holds conversations.
    :param quota: A rate such as ``"5/s"``, or a number of calls at once. A request beyond it is throttled.
    :param remote: Whether each call is a remote run, which lasts ``delay`` whether or not anyone waits for it, and can
        be re-attached, polled and cancelled from the same process. With ``None`` that holds in a deferrable task,
        if the fake replaces an agent that has such runs.

    The other arguments are those of any managed-agent toolset, such as ``replayable`` and ``output_type``.
    """

    takes_data = takes_files = True
    _real: BaseManagedAgentToolset | None = None

    def __init__(
        self,
        tool_name: str,
        answers: Any = None,
        *,
        by_prompt: Mapping[str, Any] | None = None,
        delay: float | Callable[[str], float] = 0,
        tokens: tuple[int, int] = (0, 0),
        parts: Parts | None = None,
        conversations: bool = False,
        quota: str | int | None = None,
        remote: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tool_name=tool_name, **{"description": f"A fake of {tool_name}.", **options})
        self._answers, self._by_prompt = answers, dict(by_prompt or {})
        if any(_is_list(script) and not script for script in (answers, *self._by_prompt.values())):
            raise ValueError("A list of answers cannot be empty. To answer with an empty list, give [[]].")
        self._delay, self._parts = delay, parts or Parts()
        self._input_tokens, self._output_tokens = tokens
        self.holds_conversations = self.holds_conversations or conversations
        self._lock = threading.Lock()
        self._served: Counter[str | None] = Counter()
        self._histories: dict[str, tuple[str, ...]] = {}
        self._reworded: Container[str] = ()
        self.quota, self._quota = quota, Quota(quota)
        self._remote, self._runs = remote, list[FakeRun]()
        #: The prompts of the requests that the quota refused.
        self.refused: list[str] = []
        #: Every other request, in order.
        self.calls: list[FakeCall] = []
        #: Their prompts.
        self.prompts: list[str] = []

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)

    @property
    def agent_ref(self) -> Any:
        return {"platform": "fake", "name": self.tool_name}

    async def invoke(self, prompt: str) -> Any:
        with self._quota.request(asyncio.get_running_loop().time()) as allowed:
            if allowed:
                return await self._serve(prompt)
        self.refused.append(prompt)
        raise TransientAgentError(f"429 from {self.tool_name}.", reached=Reached.NO, throttled=True)

    async def _serve(self, prompt: str) -> Any:
        call = self.current_call
        history = self._histories.get(call.handle or "", ())
        record = FakeCall(prompt=prompt, key=call.key, call_id=call.call_id, history=history)
        record.data, record.files, record.payload = call.data, call.files, self._real_payload(call)
        script, position = self._receive(record)
        run = FakeRun(
            record, script, position, seconds := self._delay(prompt) if callable(self._delay) else self._delay
        )
        if self._remote or (call.deferrable and self._has_runs):
            self._runs.append(run)
            call.started(run.announced())
        if seconds:
            await asyncio.sleep(seconds)
        return await self._finish(run)

    async def reattach(self, run_id: str) -> Any:
        if (run := RUNS.get(run_id)) is None:
            raise RunLost(f"{self.tool_name} has no run {run_id}.")
        if seconds := run.seconds_left:
            await asyncio.sleep(seconds)
        if run.record.cancelled or run.record.error:
            raise RunLost(f"Run {run_id} has ended with no answer.")
        return await self._finish(run)

    async def poll(self, run_id: str) -> RunStatus:
        if (run := RUNS.get(run_id)) is None or run.record.cancelled or run.record.error:
            return "ended"
        if run.seconds_left:
            return "running"
        return "ended" if isinstance(_scripted(run.script, run.position), Fail | Exception) else "completed"

    async def cancel(self, run_id: str) -> bool | None:
        if (run := RUNS.get(run_id)) is None or not run.seconds_left:
            return False
        run.record.cancelled = True
        return True

    def polling_arguments(self) -> dict[str, Any] | None:
        return {"tool_name": self.tool_name, "remote": True} if self._has_runs else None

    @property
    def _has_runs(self) -> bool:
        if self._remote is not None or self._real is None:
            return bool(self._remote)
        return self._real._offers("reattach") and getattr(self._real, "background", None) is not False

    def _offers(self, method: str) -> bool:
        return self._has_runs or getattr(type(self), method) is not getattr(FakeAgent, method)

    async def _finish(self, run: FakeRun) -> Any:
        call, record = self.current_call, run.record
        handle = call.handle
        if record.cancelled:
            raise TransientAgentError(f"The run of {self.tool_name} was cancelled.")
        if not run.is_over:
            try:
                record.answer = await self._answer(run.script, run.position, record.prompt)
            except Exception as error:
                record.error = error
                raise
            if isinstance(record.answer, str) and call.call_id in self._reworded:
                record.answer += " "
            run.is_over = True
        call.parts = self._parts
        call.input_tokens += self._input_tokens
        call.output_tokens += self._output_tokens
        # A function that answers may keep sessions of its own.
        if call.in_conversation and call.handle == handle and (handle is None or handle in self._histories):
            call.handle = call.call_id
            self._histories[call.handle] = (*record.history, record.prompt)
        return record.answer

    def _real_payload(self, call: AgentCall) -> Any:
        if not isinstance(real := self._real, VendorToolset):
            return None
        return real._payload(
            call if real.takes_data else replace(call, prompt=with_data(call.prompt, call.data), data=None)
        )

    def classify(self, error: BaseException) -> Failure:
        if isinstance(error, _Throttled):
            return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True, retry_after=0.01)
        return super().classify(error)

    def _receive(self, record: FakeCall) -> tuple[Any, int]:
        """Record a request, and return the answers that it falls under and its position among them."""
        text = next((text for text in self._by_prompt if text in record.prompt), None)
        with self._lock:
            self.calls.append(record)
            self.prompts.append(record.prompt)
            self._served[text] += 1
            return self._answers if text is None else self._by_prompt[text], self._served[text] - 1

    async def _answer(self, script: Any, position: int, prompt: str) -> Any:
        if script is None:
            return f"{self.tool_name}({prompt})"
        answer = script(prompt) if callable(script) else _scripted(script, position)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Fail):
            raise _ERRORS[answer](self.tool_name)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _rewound(self, finished: Container[str]) -> Self:
        """A copy with a record of its own, which has had only these call ids."""
        other = copy.copy(self)
        other.calls, other.prompts, other.refused, other._served = [], [], [], Counter()
        other._histories = dict(self._histories)
        for record in self.calls:
            if record.call_id in finished:
                other._receive(record)
        # A real agent does not repeat itself when a conversation starts over.
        other._reworded = set(self._histories)
        return other


def _scripted(script: Any, position: int) -> Any:
    return script[min(position, len(script) - 1)] if _is_list(script) else script


def _is_list(answers: Any) -> bool:
    return isinstance(answers, Sequence) and not isinstance(answers, str | bytes)
