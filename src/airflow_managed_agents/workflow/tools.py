"""What the engine needs of anything that a script can call, and the managed agent as one such thing."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.common_ai import ref_of
from airflow_managed_agents.toolsets.failures import Failure, classify_by_type
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.options import WorkflowTool
from airflow_managed_agents.workflow.plain import to_plain, well_formed

_Parameter = inspect.Parameter
KEY = _Parameter("key", _Parameter.KEYWORD_ONLY, default=None)
SHARED_CONVERSATION = "shared"


@dataclass(slots=True)
class Request:
    """A script's call, checked against the tool's signature."""

    arguments: dict[str, Any]
    key: str | None = None
    conversation: str | None = None


class Tool(ABC):
    """One async function of a script."""

    signature: inspect.Signature
    holds_conversations = False
    conversation_lifetime: float | None = None
    max_concurrency: int | None = None
    #: The JSON schema of what the script gets, if known.
    returns: dict[str, Any] | None = None

    def __init__(self, entry: WorkflowTool, *, name: str, description: str, platform: str, agent: str) -> None:
        """``agent`` is part of each call's identity."""
        self.name = entry.name or name
        self.description = entry.description or description
        self.platform = platform
        self.agent = agent
        self.max_calls = entry.max_calls
        self.shared = bool(entry.shared)
        self.mode = entry.mode

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        """Check a call's arguments. Raises ``TypeError`` or ``ValueError``."""

    @abstractmethod
    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        """Make the call, or collect ``call.run_id`` if that is set. Returns masked JSON data to store."""

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        return classify_by_type(error)

    def prepare(self) -> None:  # noqa: B027
        """Raise what can be known to be wrong before any call. Blocking."""

    def stand_in(self, call: AgentCall) -> str | None:
        """The name of the fallback that had the call, if one did."""
        return None

    def read(self, answer: Any) -> Any:
        """Turn a stored answer into the script's value, or raise ``AgentRejected``."""
        return to_plain(answer, "The answer")

    def result_of(self, ending: ev.CallAnswered | ev.CallFailed) -> Any:
        """What the script is given: a value, or an ``AgentRejected`` or ``AgentFailed`` to raise."""
        if isinstance(ending, ev.CallFailed):
            kind = AgentRejected if ending.outcome == "rejected" else AgentFailed
            return kind(well_formed(ending.error), reached=Reached(ending.reached))
        try:
            return self.read(ending.answer)
        except AgentRejected as misfit:
            return misfit
        except Exception as error:  # A validator of the user's own must not lose an answer that is paid for.
            return AgentRejected(f"bad_output: reading the answer raised {type(error).__name__}: {error}")

    def why_no_conversation(self) -> str | None:
        if self.mode == "at_most_once":
            return "an at_most_once agent holds no conversation"
        return None if self.holds_conversations else "this agent cannot hold a conversation"

    @property
    def stub(self) -> str:
        """The function's declaration, for the type checker."""
        return f"async def {self.name}(*args: Any, **kwargs: Any) -> Any: ..."


def read_key(key: object) -> str | None:
    if key is not None and (isinstance(key, bool) or not isinstance(key, str | int) or key == ""):
        raise TypeError(f"key must be a non-empty string or an integer, not {key!r}")
    return None if key is None else str(key)


class PromptTool(Tool):
    """A tool that takes one prompt."""

    signature = inspect.Signature(
        [_Parameter("prompt", _Parameter.POSITIONAL_OR_KEYWORD), KEY, KEY.replace(name="conversation")]
    )
    TEXT: ClassVar[dict[str, Any]] = {"type": "string"}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        given = {"prompt": args[0], **kwargs} if len(args) == 1 else kwargs
        if len(given) != len(args) + len(kwargs) or not {"prompt"} <= given.keys() <= self.signature.parameters.keys():
            self.signature.bind(*args, **kwargs)  # Too slow for every call, but it words the error.
        prompt, conversation = given["prompt"], given.get("conversation")
        if not isinstance(prompt, str):
            raise TypeError(f"the prompt must be a string, not {type(prompt).__name__}. Use json.dumps or str")
        if conversation is not None:
            if not isinstance(conversation, str) or not conversation:
                raise TypeError(f"conversation must be a non-empty string, not {conversation!r}")
            if self.shared:
                raise ValueError("the agent is shared, so it has one conversation. Leave out conversation=")
            if problem := self.why_no_conversation():
                raise ValueError(f"{problem}. Leave out conversation= and put the context in the prompt")
        request = Request({"prompt": prompt}, read_key(given.get("key")), conversation)
        if self.shared:
            request.conversation = SHARED_CONVERSATION
        if request.key is not None and request.conversation is not None:
            raise ValueError("a turn of a conversation is identified by the turns before it. Leave out key=")
        return request

    @property
    def stub(self) -> str:
        returns = "str" if self.returns == self.TEXT else "Any"
        return f"async def {self.name}(prompt: str, *, key: Any = None, conversation: Any = None) -> {returns}: ..."


class ManagedTool(PromptTool):
    """A :class:`BaseManagedAgentToolset`."""

    def __init__(self, entry: WorkflowTool, toolset: BaseManagedAgentToolset) -> None:
        ref = ref_of(toolset)
        super().__init__(
            entry,
            name=toolset.tool_name,
            description=toolset.description,
            platform=ref.platform,
            agent=f"{ref.name}@{ref.version}" if ref.version else ref.name,
        )
        self._toolset, self._caller = toolset, Caller(toolset)
        self.shared = toolset.shared if entry.shared is None else entry.shared
        self.holds_conversations = toolset.holds_conversations
        self.conversation_lifetime = toolset.conversation_lifetime
        self.max_concurrency = toolset.max_concurrency
        self.returns = self._caller.output.schema if self._caller.output else self.TEXT

    async def send(self, arguments: dict[str, Any], call: AgentCall) -> str:
        return await self._caller.send(arguments["prompt"], call, at_most_once=self.mode == "at_most_once")

    def classify(self, error: BaseException, call: AgentCall) -> Failure:
        own = isinstance(error, AgentRejected | AgentFailed)
        return classify_by_type(error) if own else self._caller.member(call).classify(error)

    def prepare(self) -> None:
        for toolset in (self._toolset, *self._toolset.fallback):
            try:
                toolset.prepare()
            except Exception as error:
                if not toolset.classify(error).is_outage:  # An outage may pass, or not matter to a replay.
                    raise

    def stand_in(self, call: AgentCall) -> str | None:
        return ref_of(self._caller.member(call)).name if call.served_by else None

    def read(self, answer: Any) -> Any:
        text = well_formed(answer)
        return text if self._caller.output is None else to_plain(self._caller.read(text), "The answer")
