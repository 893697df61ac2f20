"""What the engine needs of anything that a script can call."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached
from airflow_managed_agents.masking import masked
from airflow_managed_agents.memories import Ledger
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Failure, classify_by_type
from airflow_managed_agents.toolsets.remote import Recipe
from airflow_managed_agents.toolsets.sessions import Session
from airflow_managed_agents.values import to_plain, well_formed

_Parameter = inspect.Parameter
KEY = _Parameter("key", _Parameter.KEYWORD_ONLY, default=None)


class CallArguments(NamedTuple):
    """What a script passed, checked against the tool's signature. Only ``values`` go to the tool."""

    values: dict[str, Any]
    key: str | None = None
    conversation: str | None = None
    details: bool = False


class Tool(ABC):
    """One async function of a script."""

    signature: inspect.Signature
    holds_conversations = False
    max_concurrency: int | None = None
    timeout: float | None = None
    #: The JSON schema of what the script gets, if known.
    returns: dict[str, Any] | None = None
    #: The JSON schema that its text is read by, if it has an ``output_type``.
    output_schema: dict[str, Any] | None = None
    #: Whether its caller may be given a secret. A model's script may not.
    shows_secrets = True
    #: What its answers depend on besides ``agent``: whom it is asked for, and a pydantic-ai run's ``deps``.
    user: str | None = None
    sees_deps = False

    def __init__(self, entry: WorkflowTool, *, name: str, description: str, platform: str, agent: str) -> None:
        """``agent`` is part of each call's identity."""
        self.name = entry.name or name
        self.description = entry.description or description
        self.platform = platform
        self.agent = agent
        self.max_calls = entry.max_calls
        self.rate = entry.rate
        self.shared = bool(entry.shared)
        self.mode, self.memory = entry.mode, entry.memory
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

    @property
    def conversation_lifetime(self) -> float | None:
        return None

    def prepare(self) -> None:  # noqa: B027
        """Raise what can be known to be wrong before any call. Blocking."""

    def stand_in(self, call: AgentCall) -> str | None:
        """The name of the fallback that had the call, if one did."""
        return None

    def recipes(self) -> list[Recipe | None]:
        """How to build the toolset and each of its fallbacks outside their Dag."""
        return []

    def can_leave(self, call: AgentCall) -> bool:
        """Whether a call in flight has a run that goes on with nobody waiting, and can be collected later."""
        return False

    def session(self, session_id: str) -> Session | None:
        """A conversation's billed session, from the id that was recorded."""
        return None

    def read(self, answer: Any, parts: dict[str, Any]) -> Any:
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
            return self.read(ending.answer, ending.parts or {})
        except AgentRejected as misfit:
            return AgentRejected(masked(str(misfit)), reached=misfit.reached)
        except Exception as error:  # A validator of the user's own must not lose an answer that is paid for.
            return AgentRejected(masked(f"bad_output: reading the answer raised {type(error).__name__}: {error}"))

    @property
    def has_ledger(self) -> bool:
        return isinstance(self.memory, Ledger)

    def why_a_key(self, *, in_table: bool) -> str | None:
        """Say why each of its calls must have a key, if so."""
        if not (self.has_ledger or (in_table and self.mode == "at_most_once")):
            return None
        which = "with a ledger, each call" if self.has_ledger else "in a table, an at-most-once call"
        return f"{which} needs key=, a name for what it acts on, such as an order's id"

    def why_no_conversation(self) -> str | None:
        if self.mode == "at_most_once":
            return "an at_most_once agent holds no conversation"
        return None if self.holds_conversations else "this agent cannot hold a conversation"

    @property
    def stub(self) -> str:
        """The function's declaration, for the type checker."""
        return f"async def {self.name}(*args: Any, **kwargs: Any) -> Any: ..."


def is_key(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""


def read_key(key: object) -> str | None:
    if key is not None and not is_key(key):
        raise TypeError(f"key must be a non-empty string or an integer, not {key!r}")
    return None if key is None else str(key)
