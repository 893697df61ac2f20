"""Which recorded at-most-once calls hold back a new one, since it could be the same action. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord

#: A set of recorded calls that hold together: all of them, those whose tool is gone, or those with one content.
Group = str
_ALL: Group = "all"
_TOOL_GONE: Group = "gone"


class Unmatched:
    """
    The recorded at-most-once calls that a script has not asked for yet.

    Each holds back a new call that has no key, and one with its own tool and arguments. If its tool is gone, it holds
    back every new call.
    """

    def __init__(self, records: Iterable[CallRecord], tools: Container[str]) -> None:
        self._groups: defaultdict[Group, dict[str, CallRecord]] = defaultdict(dict)
        self._group_of: dict[str, Group] = {}
        for record in records:
            start = record.start
            group = self._group_of[start.call] = (
                digest(start.tool, start.arguments) if start.tool in tools else _TOOL_GONE
            )
            self._groups[_ALL][start.call] = self._groups[group][start.call] = record

    def __len__(self) -> int:
        return len(self._group_of)

    def match(self, identity: str) -> list[Group]:
        """The script has asked for this call. Return the groups that no longer hold anything back."""
        if (own := self._group_of.pop(identity, None)) is None:
            return []
        for group in (_ALL, own):
            del self._groups[group][identity]
        return [group for group in (_ALL, own) if not self._groups[group]]

    def holding(self, tool: str, arguments: Any, key: str | None) -> list[Group]:
        """The groups that hold back a new call. Its ``arguments`` are masked, as the recorded ones are."""
        groups = [_ALL] if key is None else [_TOOL_GONE, digest(tool, arguments)]
        return [group for group in groups if self._groups.get(group)]

    def records(self, groups: Iterable[Group]) -> list[CallRecord]:
        return list({call: r for group in dict.fromkeys(groups) for call, r in self._groups[group].items()}.values())
