"""What a call is known by. These digests are stored, so what goes into them never changes."""

import hashlib
import json
from typing import Any, NamedTuple

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
#: In seconds. A shorter sleep is not worth a deadline or a place.
_LONG_SLEEP = 1.0
_TIMEOUT = "sleep-timeout-"
_ROW = "row:"


def digest(*content: Any) -> str:
    return hashlib.blake2b(_canonical(content).encode(), digest_size=12).hexdigest()


class SleepId(NamedTuple):
    name: str
    #: For a long sleep: which one of its length it is since the last call's result.
    place: str | None


class Identities:
    """Names what one pass over a script asks for."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._counts: dict[str, int] = {}
        self._last_turns: dict[tuple[str, str], str] = {}
        self._last_result = ""

    def call(self, tool: str, agent: str, arguments: Any, conversation: str | None) -> tuple[str, str | None]:
        """Return the call's identity, and that of the turn before it."""
        parent = None if conversation is None else self._last_turns.get((tool, conversation))
        name = self._next(digest(self._scope, tool, agent, arguments, conversation, parent))
        if conversation is not None:
            self._last_turns[tool, conversation] = name
        return name, parent

    def keyed(self, tool: str, key: str) -> tuple[str, str]:
        """Return this call's own name, and the identity that all calls with the key share."""
        identity = keyed_identity(tool, key)
        return self._next(identity.removesuffix(".0")), identity

    def delivered(self, names: list[str]) -> None:
        self._last_result = next((name for name in names if not is_sleep(name)), self._last_result)

    def sleep(self, seconds: float) -> SleepId:
        place = self._next(digest(self._scope, self._last_result, seconds, ())) if seconds >= _LONG_SLEEP else None
        return SleepId(self._next(f"sleep-{self._scope}-{seconds!r}"), place)

    def timeout(self, seconds: float) -> tuple[str, str]:
        """Return the name that release 0.1.0 gave a timeout, and the one that it has until it limits a call."""
        own = self._next(f"{_TIMEOUT}{digest(self._scope, seconds, self._last_result)}")
        return self._next(f"sleep-{self._scope}-{seconds!r}"), own

    def _next(self, content: str) -> str:
        # Most calls occur once. Counting under the first occurrence's name lets them share that one string.
        first = f"{content}.0"
        occurrence = self._counts.get(first, 0)
        self._counts[first] = occurrence + 1
        return f"{content}.{occurrence}" if occurrence else first


def row_scope(content: str, occurrence: int) -> str:
    """A row is known by the digest of its content, and by which occurrence of that it is."""
    return f"{_ROW}{content}.{occurrence}"


def is_row(scope: str) -> bool:
    return scope.startswith(_ROW)


def keyed_identity(tool: str, key: str) -> str:
    return f"{digest(tool, key)}.0"


def call_id(journal_id: str, call: str) -> str:
    """What an agent may use as an idempotency key."""
    return hashlib.blake2b(f"{journal_id}/{call}".encode(), digest_size=16).hexdigest()


def expiry_over(scope: str, seconds: float, call: str, count: int) -> str:
    """
    A timeout that expires is known by the oldest call that it then limits.

    Were it known by its place, as a sleep is, one more item would have one call's timeout end another call at once.
    ``count`` tells apart the timeouts of one length over that call.
    """
    return f"{_TIMEOUT}{digest(scope, seconds)}.{count}/{call}"


def expiry_after(scope: str, seconds: float, call: str, count: int) -> str:
    """One that expires between two calls is known by the last call that it limited."""
    return f"{_TIMEOUT}{digest(scope, seconds, call, ())}.{count}"


def timed_out_call(name: str) -> str | None:
    """For a timeout, the name of the call that it expired over, or "" if there was none."""
    return name.partition("/")[2] if name.startswith(_TIMEOUT) else None


def is_sleep(name: str) -> bool:
    return name.startswith("sleep-")
