"""How one pass over a script ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.record import CallRecord


@dataclass(frozen=True)
class Done:
    value: Any


@dataclass(frozen=True)
class Failed:
    """
    :param raised: An exception left the script, or it caught too many failures. Otherwise the host ended it.
    :param calls: Those that were parked or unknown by then.
    :param failed_call: The number of the call whose failure this is, if it is one.
    :param max_failures: That option's value, if the script went past it.
    """

    error: Exception
    line: int | None = None
    raised: bool = False
    calls: Sequence[Call] = ()
    failed_call: int | None = None
    max_failures: float | None = None


@dataclass(frozen=True)
class Restart:
    """These conversations had to be forgotten, so the script must run again from its first line."""

    conversations: list[Conversation]


@dataclass(frozen=True)
class Waiting:
    """
    The script cannot end in this try.

    :param calls: What it waits for: a retry of a parked call, the settling of an unknown one, or a release.
    :param unmatched: The recorded calls that keep the held ones back.
    """

    calls: Sequence[Call] = ()
    unmatched: Sequence[CallRecord] = ()


Outcome = Done | Failed | Restart | Waiting
