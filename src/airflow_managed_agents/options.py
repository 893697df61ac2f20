"""What a user can set on a workflow, checked when the Dag is parsed."""

import copy
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from inspect import iscoroutinefunction
from typing import Any, Literal, Self, TypeVar

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.toolsets import AbstractToolset

from airflow_managed_agents.memories import Cache, Ledger, check_memories, place_of, shared_ledger
from airflow_managed_agents.replay.events import Mode, Observer
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.common_ai import CommonAgentToolset
from airflow_managed_agents.toolsets.leaves import with_templates
from airflow_managed_agents.toolsets.rates import RateLimit, read_rate

__all__ = ["WorkflowTool"]

T = TypeVar("T")
ResourceLimits = Mapping[str, float] | Literal["unlimited"] | None

EXCEPTION_NAMES = ("AgentRejected", "AgentFailed")
_DEFAULT_LIMITS = {"max_memory": 256 * 2**20, "max_duration_secs": 60.0}


def picked(kind: type[T], arguments: Mapping[str, Any]) -> T:
    """Build a dataclass of options from those of a constructor's ``arguments`` that are its fields."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})  # type: ignore[arg-type]


def check_name(name: object, what: str, fix: str) -> None:
    """Refuse a name that cannot be a variable in a script."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"The {what} name {name!r} is not a Python identifier. {fix}")
    if name in EXCEPTION_NAMES or name.startswith("_wf_"):
        raise ValueError(f"The {what} name {name!r} is reserved in scripts. {fix}")


def is_share(max_failures: object) -> bool:
    return isinstance(max_failures, float) and 0 < max_failures < 1


def _check_number(name: str, value: object, least: float, *, whole: bool = True) -> None:
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not value >= least:
        kind = "an integer" if whole else "a number"
        raise ValueError(f"{name} must be {kind} of at least {least:g}, not {value!r}.")


@dataclass(frozen=True)
class WorkflowTool:
    """
    Renames, marks or caps one entry of ``toolsets``.

    :param tool: A managed-agent toolset, any other pydantic-ai toolset, or a pydantic-ai ``Agent``.
    :param name: The function's name in the script. Only for an entry that has one tool.
    :param description: Replaces the tool's own. Only for an entry that has one tool.
    :param replayable: With ``durable=True``, a retry uses the stored result.
    :param at_most_once: A call whose outcome is unknown is not sent again until a person settles it.
    :param shared: All calls in a run are turns of one conversation.
    :param max_calls: A ceiling for each of this entry's tools, under the workflow's own.
    :param rate_limit: Such as ``"50/min"``, for all of this entry's tools together. It replaces the toolset's own.
    :param cache: For a replayable entry. It replaces the toolset's own.
    :param ledger: For an at-most-once entry that has one tool. It replaces the toolset's own.
    :param when: Called with the task's context (in a plain ``Workflow``, its inputs). If it returns false,
        that run cannot call the tool.
    """

    tool: AbstractToolset[Any] | AbstractAgent[Any, Any]
    _: KW_ONLY
    name: str | None = None
    description: str | None = None
    replayable: bool | None = None
    at_most_once: bool | None = None
    shared: bool | None = None
    max_calls: int | None = None
    rate_limit: str | None = None
    cache: Cache | None = None
    ledger: Ledger | None = None
    when: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tool, AbstractToolset | AbstractAgent):
            raise TypeError(
                f"{self.tool!r} is neither a toolset nor a pydantic-ai Agent. "
                "Give a plain function as FunctionToolset([function])."
            )
        if self.replayable and self.at_most_once:
            raise ValueError("A tool cannot be both replayable and at_most_once. Keep one of the two.")
        if self.replayable and self.mode == "at_most_once":
            raise ValueError("This toolset is at_most_once. To make it replayable, add at_most_once=False.")
        if self.mode != "at_most_once" and any(other.at_most_once for other in getattr(self.tool, "fallback", ())):
            raise ValueError("This toolset has an at_most_once fallback, so it must stay at_most_once.")
        if self.max_calls is not None:
            _check_number("max_calls", self.max_calls, 0)
        read_rate(self.rate_limit)
        own = self.memory if self.cache is None and self.ledger is None else None
        given = (own, None) if isinstance(own, Cache) else (self.cache, own or self.ledger)
        modes = {"replayable": self.mode == "replayable", "at_most_once": self.mode == "at_most_once"}
        check_memories(repr(self.known_name or type(self.tool).__name__), *given, **modes)
        if self.known_name is not None:
            check_name(self.known_name, "tool", "Give it another with WorkflowTool(..., name=).")

    def __repr__(self) -> str:
        # Airflow stores this in default_args and expand(), where an address would make a new Dag version at each parse.
        options = {field.name: getattr(self, field.name) for field in fields(self)} | {"tool": None, "when": None}
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"WorkflowTool({type(self.tool).__name__}{given})"

    def __deepcopy__(self, memo: object) -> Self:
        # A task group deep-copies its default_args, which an Agent or a live client does not survive.
        return self

    @property
    def known_name(self) -> str | None:
        """The tool's name, where that is known without asking the toolset."""
        if self.name is None and isinstance(self.tool, AbstractAgent):
            return self.tool.name
        if self.name is None and isinstance(self.tool, BaseManagedAgentToolset):
            return self.tool.tool_name
        return self.name

    @cached_property
    def rate(self) -> RateLimit | None:
        own = self.tool._rate_limit if isinstance(self.tool, BaseManagedAgentToolset) else None
        return read_rate(self.rate_limit) or own

    @property
    def memory(self) -> Cache | Ledger | None:
        own = self.tool._shared_memory if isinstance(self.tool, BaseManagedAgentToolset) else None
        return self.cache or self.ledger or own

    def rendered(self, render: Callable[[Any], object]) -> "WorkflowTool":
        """Have ``render`` change a copy of each of its parts that has templated fields."""
        entry = replace(self, tool=with_templates(self.tool, render))
        if self.memory is None:
            return entry
        render(memory := copy.copy(self.memory))
        return entry.remembering_in(memory)

    def remembering_in(self, memory: Cache | Ledger) -> "WorkflowTool":
        return replace(self, cache=memory) if isinstance(memory, Cache) else replace(self, ledger=memory)

    @property
    def mode(self) -> Mode:
        # Other common.ai toolsets say that they are replayable even when they write.
        own = self.tool if isinstance(self.tool, CommonAgentToolset) else None
        if getattr(own, "at_most_once", False) if self.at_most_once is None else self.at_most_once:
            return "at_most_once"
        replayable = getattr(own, "replayable", False) if self.replayable is None else self.replayable
        return "replayable" if replayable else "default"


Toolsets = Sequence[AbstractToolset[Any] | AbstractAgent[Any, Any] | WorkflowTool]


def as_entries(toolsets: Toolsets, *, durable: bool = False) -> list[WorkflowTool]:
    """Wrap each entry, and check what can be checked without asking any toolset for its tools."""
    if not isinstance(toolsets, Sequence) or isinstance(toolsets, str):
        raise TypeError(f"toolsets must be a list, not {type(toolsets).__name__}.")
    entries = [entry if isinstance(entry, WorkflowTool) else WorkflowTool(entry) for entry in toolsets]
    # Two entries may share a name if `when` picks between them.
    certain = [entry for entry in entries if entry.when is None]
    _check_unique([entry.known_name for entry in certain if entry.known_name])
    ledgers = [(each.known_name or "a tool", each.memory) for each in certain if isinstance(each.memory, Ledger)]
    if problem := shared_ledger((name, place_of(ledger)) for name, ledger in ledgers):
        raise ValueError(problem)
    check_modes({entry.known_name or type(entry.tool).__name__: entry.mode for entry in certain}, durable=durable)
    return entries


def check_modes(modes: dict[str, Mode], *, durable: bool) -> None:
    """Refuse at-most-once tools where that promise could not be kept."""
    guarded = [name for name, mode in modes.items() if mode == "at_most_once"]
    unmarked = [name for name, mode in modes.items() if mode == "default"]
    if guarded and not durable:
        raise ValueError(
            f"{guarded[0]!r} is at_most_once, which needs a journal. Run it in AgentWorkflowOperator or "
            "LLMWorkflowOperator with durable=True."
        )
    if guarded and unmarked:
        raise ValueError(
            f"{guarded[0]!r} is at_most_once, but a retry would ask {', '.join(map(repr, unmarked))} again, and a "
            "fresh answer could change its prompt. Mark every tool replayable=True or at_most_once=True; for one "
            "that is not a managed agent, use WorkflowTool(tool, replayable=True)."
        )


def check_deferral(deferrable: object, defer_after: object, poll_interval: object, *, durable: bool) -> None:
    if not isinstance(deferrable, bool | None):
        raise ValueError(f"deferrable must be True or False, not {deferrable!r}.")
    if deferrable and not durable:
        raise ValueError("deferrable=True needs durable=True: a task that wakes goes on from its journal.")
    _check_number("defer_after, in seconds,", defer_after, 0, whole=False)
    _check_number("poll_interval, in seconds,", poll_interval, 1, whole=False)


def _check_unique(names: Sequence[str]) -> None:
    for position, name in enumerate(names):
        if name in names[:position]:
            raise ValueError(f"Two tools are named {name!r}. Rename one with WorkflowTool(..., name=).")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The budgets and limits of one run. ``Workflow`` describes each."""

    max_calls: int = 1000
    max_concurrency: int = 16
    max_tokens: int | None = None
    throttle_wait: float = 60
    call_retries: int = 0
    give_up_after: int | None = None
    max_failures: float | None = 10
    on_event: Observer | None = None
    resource_limits: ResourceLimits = None

    def __post_init__(self) -> None:
        _check_number("max_calls", self.max_calls, 0)
        _check_number("max_concurrency", self.max_concurrency, 1)
        _check_number("throttle_wait", self.throttle_wait, 0, whole=False)
        _check_number("call_retries", self.call_retries, 0)
        if self.give_up_after is not None:
            _check_number("give_up_after", self.give_up_after, 2)
        if self.max_tokens is not None:
            _check_number("max_tokens", self.max_tokens, 1)
        if self.max_failures is not None and not is_share(self.max_failures):
            _check_number("max_failures, unless it is a fraction between 0 and 1,", self.max_failures, 0)
        if self.on_event is not None and (not callable(self.on_event) or iscoroutinefunction(self.on_event)):
            raise TypeError(f"on_event must be a plain function that takes one event, not {self.on_event!r}.")
        for name, value in self.limits.items():
            if name not in _DEFAULT_LIMITS:
                raise ValueError(f"resource_limits has no {name!r}. Its keys are {', '.join(_DEFAULT_LIMITS)}.")
            whole = name == "max_memory"
            _check_number(f"resource_limits[{name!r}]", value, 2**20 if whole else 0.001, whole=whole)

    def check_for(self, *, durable: bool) -> Self:
        """Refuse a ``give_up_after`` that could never be reached."""
        if not durable and self.give_up_after is not None and self.call_retries < self.give_up_after - 1:
            raise ValueError(
                f"Without a journal, each try counts a call's failures anew, so give_up_after={self.give_up_after} "
                f"needs call_retries={self.give_up_after - 1} or more. Set that, or durable=True on an operator."
            )
        return self

    @property
    def limits(self) -> dict[str, float]:
        if self.resource_limits == "unlimited":
            return {}
        if not isinstance(self.resource_limits, Mapping | None):
            raise ValueError(f'resource_limits must be a mapping or "unlimited", not {self.resource_limits!r}.')
        return {**_DEFAULT_LIMITS, **(self.resource_limits or {})}
