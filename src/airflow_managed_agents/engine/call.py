"""
One call of a script, and every state that it can be in. Nothing here does I/O.

The broker moves a call out of ``ASKED`` and into its last state. From ``QUEUED`` until it lands, the dispatcher has it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, Protocol

from airflow_managed_agents.engine.pacing import Send
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.sharing.claims import Log
from airflow_managed_agents.sharing.files import Said
from airflow_managed_agents.sharing.found import Found
from airflow_managed_agents.tools.base import Tool


class State(IntEnum):
    ASKED = auto()  # The script awaits it, and the replay rules are about to decide.
    BEHIND = auto()  # It waits for the turn before it in its conversation.
    FOLLOWING = auto()  # It waits for another call that has its key.
    HELD = auto()  # It waits for the script to ask for the recorded at-most-once calls that it could be.
    WITHHELD = auto()  # The script cancelled it in an earlier pass, and is expected to do so again.
    POSTPONED = auto()  # It waits for its woken script to be where it was.
    LOOKING = auto()  # Its tool's cache or ledger is being read, or it waits for another task's claim on its key.
    QUEUED = auto()  # It waits for its tool's pace and for room, and after a failure for its backoff.
    STARTING = auto()  # Its start is emitted, and may have to be stored first. The agent certainly lacks it.
    SENT = auto()  # The agent may have it.
    DOUBTED = auto()  # It has failed, and `give_up_after` waits to learn whether its agent is up.
    RECALLED = auto()  # It is being cancelled, and never left.
    ABANDONED = auto()  # It is being cancelled, and the agent may have it.
    ANSWERED = auto()  # The script gets the agent's answer, or a failure that it may catch.
    REPLAYED = auto()  # The script gets the same, from the journal.
    PARKED = auto()  # It is left for the next try.
    UNKNOWN = auto()  # It may have acted, and needs settling.
    DETACHED = auto()  # Its run goes on while the task is deferred.
    DROPPED = auto()  # The script has cancelled it, or its pass has ended without it.


_S = State
#: The states that each state can be left for. One that is not a key is a call's last.
MOVES: dict[State, set[State]] = {
    _S.ASKED: {
        _S.BEHIND,
        _S.FOLLOWING,
        _S.HELD,
        _S.WITHHELD,
        _S.POSTPONED,
        _S.LOOKING,
        _S.QUEUED,
        _S.REPLAYED,
        _S.PARKED,
        _S.UNKNOWN,
        _S.DROPPED,
    },
    _S.WITHHELD: {_S.ASKED, _S.DROPPED},
    _S.POSTPONED: {_S.ASKED},
    _S.BEHIND: {_S.ASKED, _S.PARKED},
    _S.FOLLOWING: {_S.ASKED, _S.PARKED},
    _S.HELD: {_S.ASKED},
    _S.LOOKING: {_S.QUEUED, _S.ASKED, _S.ANSWERED, _S.PARKED, _S.UNKNOWN},
    _S.QUEUED: {_S.STARTING, _S.SENT, _S.ASKED, _S.PARKED, _S.DROPPED},  # One that is re-attached was sent long ago.
    _S.STARTING: {_S.SENT, _S.RECALLED, _S.ASKED, _S.PARKED},  # A turn's session can expire before it leaves.
    # A run can be lost.
    _S.SENT: {_S.QUEUED, _S.ASKED, _S.DOUBTED, _S.ABANDONED, _S.ANSWERED, _S.PARKED, _S.UNKNOWN, _S.DETACHED},
    _S.DOUBTED: {_S.QUEUED, _S.ASKED, _S.ANSWERED, _S.PARKED},
    _S.RECALLED: {_S.DROPPED},
    _S.ABANDONED: {_S.ASKED, _S.ANSWERED, _S.UNKNOWN, _S.DROPPED},  # It may end before the cancellation arrives.
}
#: A call in one of these may still get a result in this try, whatever the script does.
UNDER_WAY = frozenset(
    {
        _S.BEHIND,
        _S.FOLLOWING,
        _S.POSTPONED,
        _S.LOOKING,
        _S.QUEUED,
        _S.STARTING,
        _S.SENT,
        _S.DOUBTED,
        _S.RECALLED,
        _S.ABANDONED,
    }
)


class Owner(Protocol):
    """Whoever has a call sent: the broker of one pass."""

    @property
    def halted(self) -> object:
        """True once it wants no more results."""

    def delayed(self, call: "Call") -> None:
        """The call has met an outage, and the dispatcher keeps it, to send it again or to judge it."""

    def landed(self, call: "Call") -> None:
        """The dispatcher is done with the call, and has set its ``ending``, ``result`` and ``error``."""

    def shared(self, call: "Call") -> None:
        """Another call has its key, so it may go on after this owner has ended."""

    def rejoin(self, call: "Call", leader: "Call") -> None:
        """The call that this one was following has landed."""


@dataclass(slots=True, eq=False)
class Call:
    """docs/architecture.md says how ``identity``, ``name`` and ``number`` differ."""

    owner: Owner
    identity: str
    name: str
    number: int
    tool: Tool
    arguments: dict[str, Any]
    key: str | None
    #: Masked, as the journal knows it. ``parent`` is the identity of the turn before.
    conversation: str | None
    parent: str | None
    scope: str
    line: int | None
    #: How many deliveries the script had seen when it asked.
    seen: int
    details: bool = False
    #: No script asked for it. See ``doubts.py``.
    probe: bool = False

    state: State = State.ASKED
    on_move: "Callable[[Call], None] | None" = None
    #: The script has cancelled it, and it is not to be sent any more.
    cancelled: bool = False
    #: The reason that the replay rules gave for the state.
    why: str | None = None
    next_turn: "Call | None" = None
    followers: "list[Call] | None" = None

    #: A stashed answer from the journal, and what the tool made of it.
    read: tuple[ev.CallAnswered, Any] | None = None
    #: From the journal: the conversation's handle, and a run to collect.
    handle: str | None = None
    remote: ev.RemoteRunStarted | None = None
    #: While a waking collects it: the seconds since it was sent, and for how long it is waited for at least.
    waited: float = 0.0
    look: float | None = None
    #: Above 0, it waits behind other calls: it met outages in earlier tries, or is throttled again and again.
    setbacks: int = 0
    #: For a turn, the last moment at which it may leave.
    expires_at: float = math.inf
    #: It was first queued behind other calls, so it most likely goes on with a branch that is under way.
    continues: bool | None = None
    #: How often it has started in this pass, and its tool's pace's note of the send in flight.
    starts: int = 0
    send: Send | None = None
    #: After a failure that ``call_retries`` allows another send for, the seconds to wait first.
    backoff: float | None = None
    #: The dispatcher has kept it after a failure, to send it again or to judge it.
    was_kept: bool = False
    #: It has met an outage in this pass. If that ends the try, ``advice`` names the option that could have helped.
    met_outage: bool = False
    advice: str = ""

    #: For a cache: how many like it its script has asked for before.
    occurrence: int = 0
    #: For a ledger: its key's log as it was last read, and the token of its own claim.
    log: Log | None = None
    claim: str | None = None
    #: While it is ``LOOKING``: its key may have been acted on, so its script can neither cancel it nor end before it.
    in_doubt: bool = False
    #: What its cache or ledger had for it.
    found: Found | None = None
    #: What its agent answered, secrets and all, until its cache or ledger has taken that.
    said: Said | None = None

    #: The last event of its last send, or ``None`` if it landed without one.
    ending: ev.CallAnswered | ev.CallFailed | None = None
    #: What the script gets, unless there is an ``error``, which no script may catch.
    result: Any = None
    error: Exception | None = None

    def move(self, state: State) -> None:
        if state not in MOVES.get(self.state, ()):
            raise RuntimeError(f"Call {self.number} cannot go from {self.state.name} to {state.name}.")
        self.state = state
        if self.on_move:
            self.on_move(self)

    @property
    def at_most_once(self) -> bool:
        return self.tool.mode == "at_most_once"

    @property
    def is_remembered(self) -> bool:
        """Whether other runs share it, through a cache or a ledger."""
        return self.tool.memory is not None and self.conversation is None and not self.probe

    @property
    def owners(self) -> list[Owner]:
        """All who wait for it. A key spans a run's scripts, so its followers may have other owners."""
        return [self.owner, *(follower.owner for follower in self.followers or ())]

    @property
    def wanted(self) -> bool:
        return not all(owner.halted for owner in self.owners)

    def failed_as(self, outcome: ev.FailedAs) -> bool:
        return isinstance(self.ending, ev.CallFailed) and self.ending.outcome == outcome
