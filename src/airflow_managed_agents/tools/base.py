"""What the engine needs of anything that a script can call."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached
from airflow_managed_agents.masking import masked
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Failure, classify_by_type
from airflow_managed_agents.values import to_plain, well_formed

_Parameter = inspect.Parameter
KEY = _Parameter("key", _Parameter.KEYWORD_ONLY, default=None)
SHARED_CONVERSATION = "shared"


class CallArguments(NamedTuple):
    """What a script passed, checked against the tool's signature. Only ``values`` go to the tool."""

    values: dict[str, Any]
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
    #: The JSON schema that its text is read by, if it has an ``output_type``.
    output_schema: dict[str, Any] | None = None
    #: Whether its caller may be given a secret. A model's script may not.
    shows_secrets = True

    def __init__(self, entry: WorkflowTool, *, name: str, description: str, platform: str, agent: str) -> None:
        """``agent`` is part of each call's identity."""
        self.name = entry.name or name
        self.description = entry.description or description
        self.platform = platform
        self.agent = agent
        self.max_calls = entry.max_calls
        self.rate = entry.rate
        self.shared = bool(entry.shared)
        self.mode = entry.mode
        #: The tool inside all wrappers. Its calls share one queue and one cap.
        self.origin: Tool = self

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        """Check a call's arguments. Raises ``TypeError`` or ``ValueError``."""

    @abstractmethod
    async def send(self, arguments: dict[str, Any], call: AgentCall) -> Any:
        """Make the call, or collect ``call.run_id`` if that is set. Returns JSON data."""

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
        if ending.masked:  # All that can be replayed of it is a rejection.
            return AgentRejected(ending.misfit or "bad_output: the answer is stored only with its secrets masked.")
        try:
            return self.read(ending.answer)
        except AgentRejected as misfit:
            return AgentRejected(masked(str(misfit)), reached=misfit.reached)
        except Exception as error:  # A validator of the user's own must not lose an answer that is paid for.
            return AgentRejected(masked(f"bad_output: reading the answer raised {type(error).__name__}: {error}"))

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

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        given = {"prompt": args[0], **kwargs} if len(args) == 1 else kwargs
        if len(given) != len(args) + len(kwargs) or not {"prompt"} <= given.keys() <= self.signature.parameters.keys():
            self.signature.bind(*args, **kwargs)  # Raises Python's own error. It is too slow to run for every call.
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
        key, conversation = read_key(given.get("key")), SHARED_CONVERSATION if self.shared else conversation
        if key is not None and conversation is not None:
            raise ValueError("a turn of a conversation is identified by the turns before it. Leave out key=")
        return CallArguments({"prompt": prompt}, key, conversation)

    @property
    def stub(self) -> str:
        returns = "str" if self.returns == self.TEXT else "Any"
        return f"async def {self.name}(prompt: str, *, key: Any = None, conversation: Any = None) -> {returns}: ..."
