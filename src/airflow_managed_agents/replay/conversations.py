"""Which recorded calls are the turns of each conversation, and whether the vendor's session can take another."""

import math
from collections.abc import Iterator

from airflow_managed_agents.replay.maps import Map, NewMap
from airflow_managed_agents.replay.record import CallRecord

#: Scope, tool and name.
Conversation = tuple[str, str, str]
# A turn needs time to get to the vendor, so it must leave within this share of a session's lifetime.
_SAFE_SHARE = 0.99


class Conversations:
    """``records`` is the history's own, by identity. A conversation that starts over takes its turns out of it."""

    def __init__(self, records: Map[str, CallRecord], new_map: NewMap) -> None:
        self._records = records
        self._by_scope: Map[str, dict[Conversation, list[str]]] = new_map()
        #: By scope: the tool of each billed session that a turn has used and no try has stopped, even if its
        #: conversation has started over.
        self.live: dict[str, dict[str, str]] = {}
        self._stopped: Map[str, None] = new_map()

    def add(self, conversation: Conversation, turn: str, parent: str | None) -> None:
        if parent is None:
            self.start_over(conversation)
        self._by_scope.setdefault(conversation[0], {}).setdefault(conversation, []).append(turn)

    def start_over(self, conversation: Conversation) -> None:
        for turn in self._by_scope.get(conversation[0], {}).pop(conversation, ()):
            self._records.pop(turn, None)

    def stop(self, sessions: list[str], scope: str | None) -> None:
        self._stopped.update(dict.fromkeys(sessions))
        for live in self.live.values() if scope is None else [self.live.get(scope, {})]:
            for session in live.keys() & sessions:
                del live[session]

    def _latest_first(self, conversation: Conversation) -> Iterator[CallRecord]:
        turns = self._by_scope.get(conversation[0], {}).get(conversation, ())
        return (self._records[turn] for turn in reversed(turns))

    def _was_stopped(self, conversation: Conversation) -> bool:
        if not self._stopped:
            return False
        endings = (turn.ending for turn in self._latest_first(conversation))
        return next((ending.session for ending in endings if ending and ending.session), "") in self._stopped

    def handle_after(self, turn: str) -> str | None:
        ending = self._records[turn].ending if turn in self._records else None
        return ending.handle if ending else None

    def broken(self, scope: str) -> list[Conversation]:
        """Those with a turn that may have arrived, has no ending and cannot be re-attached."""
        last = {c: self._last_turn(c) for c in self._by_scope.get(scope, ())}
        return [c for c, turn in last.items() if turn and not turn.finished and not turn.remote]

    def why_start_over(self, conversation: Conversation, parent: str, lifetime: float | None, now: float) -> str | None:
        """Say why the turn after ``parent`` cannot be sent, if it cannot."""
        last = self._last_turn(conversation)
        if last is None or last.ending is None or last.start.call != parent:
            return "the agent's history holds a turn that the script has not seen"
        if self._was_stopped(conversation):
            return "its session was stopped when an earlier try ended"
        if now > self.expiry(conversation, lifetime):
            return f"it was idle for about {lifetime:g} s or more, so the agent may have forgotten it"
        return None

    def expiry(self, conversation: Conversation, lifetime: float | None) -> float:
        """The last moment at which its next turn may leave."""
        turns = self._latest_first(conversation)
        used_at = next((turn.last_heard_of for turn in turns if not turn.never_arrived), math.inf)
        return math.inf if lifetime is None else used_at + lifetime * _SAFE_SHARE

    def _last_turn(self, conversation: Conversation) -> CallRecord | None:
        """The last turn that the vendor may know of, or that the script saw fail."""
        turns = self._latest_first(conversation)
        return next((turn for turn in turns if turn.finished or not turn.never_arrived), None)
