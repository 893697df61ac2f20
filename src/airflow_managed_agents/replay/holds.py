"""Which recorded at-most-once calls hold back a new one, since it could be the same action. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord

#: A set of recorded calls that hold together: all of them, those whose tool is gone, those of an agent whose tool has
#: another now, or those of a tool with the same arguments.
Group = tuple[str, ...]
_ALL: Group = ("all",)
_TOOL_GONE: Group = ("gone",)


class Unmatched:
    """
    The recorded at-most-once calls that a script has not asked for yet.

    Each holds back a new call that has no key, and one with its own tool and arguments. If its tool is gone, it holds
    back every new call; if that has another agent now, every new call of the former agent.

    :param agents: The agent of each of today's tools.
    """

    def __init__(self, records: Iterable[CallRecord], agents: Mapping[str, str]) -> None:
        self._agents = agents
        self._groups: defaultdict[Group, dict[str, CallRecord]] = defaultdict(dict)
        self._memberships: dict[str, tuple[CallRecord, list[Group]]] = {}
        for record in records:
            start = record.start
            groups = [_ALL, *(("arguments", start.tool, one) for one in _recorded(record))]
            if start.tool not in agents:
                groups.append(_TOOL_GONE)
            elif record.agent not in (None, agents[start.tool]):
                groups.append(("agent", record.agent or ""))
            self._memberships[start.call] = record, groups
            for group in groups:
                self._groups[group][start.call] = record

    def __bool__(self) -> bool:
        return bool(self._memberships)

    @property
    def unasked(self) -> int:
        return len(self._groups[_ALL])

    def match(self, identity: str, arguments: Any) -> list[Group]:
        """The script has asked for this call. Return the groups that no longer hold anything back."""
        if identity not in self._memberships:
            return []
        record, groups = self._memberships.pop(identity)
        if is_reworded(record, arguments):  # Its key may have gone to another item, so its arguments go on holding.
            self._memberships[identity] = record, [group for group in groups if group[0] == "arguments"]
            groups = [group for group in groups if group[0] != "arguments"]
        for group in groups:
            del self._groups[group][identity]
        return [group for group in groups if not self._groups[group]]

    def holding(self, tool: str, arguments: Any, key: str | None) -> list[Group]:
        """The groups that hold back a new call."""
        groups = [_TOOL_GONE, ("agent", self._agents[tool]), *(("arguments", tool, one) for one in _asked(arguments))]
        return [group for group in ([_ALL, *groups] if key is None else groups) if self._groups.get(group)]

    def records(self, groups: Iterable[Group]) -> list[CallRecord]:
        return list({call: r for group in dict.fromkeys(groups) for call, r in self._groups[group].items()}.values())


def is_reworded(record: CallRecord, arguments: Any) -> bool:
    """Whether a call has the record's key, but not its arguments."""
    return record.start.key is not None and set(_recorded(record)).isdisjoint(_asked(arguments))


# Each try may know other secrets, so arguments are compared both masked and as they are sent.
def _recorded(record: CallRecord) -> list[str]:
    return [digest(record.start.arguments), *filter(None, [record.start.sent])]


def _asked(arguments: Any) -> list[str]:
    return [digest(arguments)] if (hidden := masked(arguments)) is arguments else [digest(arguments), digest(hidden)]
