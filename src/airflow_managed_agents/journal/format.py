"""
The stored form of events. Nothing here does I/O; docs/journal.md describes the format.

Every later release must read what this module writes. ``tests/journal/fixtures`` holds journals to prove it.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from airflow_managed_agents.journal.codec import EVENTS
from airflow_managed_agents.replay import events as ev

#: The newest format. A write has the oldest one that can hold it, so that an earlier release reads what it can.
VERSION = 2
#: What only replay needs, and a run that is not durable does not store.
_REPLAY_EVENTS = (
    ev.Delivered,
    ev.EditionNamed,
    ev.SleepBegan,
    ev.Slept,
    ev.Remembered,
    ev.RemoteRunStarted,
    ev.SessionsEnded,
)
_REPLAY_FIELDS = ("arguments", "answer", "parts", "handle", "session", "key")


class Sizes(NamedTuple):
    #: Characters. With its envelope, a part stays under the 65,535 bytes at which the state store warns.
    part: int = 60_000
    #: Events. A write is decoded whole, and the start of a replay can put 100,000 events into one batch.
    write: int = 5000


SIZES = Sizes()


class Unreadable(ValueError):
    """A stored value that cannot be trusted. The text completes "Part N of try M ..."."""


class TooNew(Unreadable):
    """A later release wrote the value."""


def encode(events: Iterable[ev.Event], *, durable: bool, sizes: Sizes = SIZES) -> list[dict[str, Any]]:
    """Return the parts of one write, or of several if there are very many events."""
    kept = [event for event in events if durable or not isinstance(event, _REPLAY_EVENTS)]
    writes = (kept[start : start + sizes.write] for start in range(0, len(kept), sizes.write))
    return [part for write in writes for part in _parts(write, durable, sizes.part)]


def _parts(events: Sequence[ev.Event], durable: bool, size: int) -> list[dict[str, Any]]:
    # Python's JSON keeps NaN, any integer and lone surrogates, which the store's own would not.
    rows = [_row(event, durable) for event in events]
    version = max(EVENTS[row["kind"]].format_of(row) for row in rows)
    text = base64.b64encode(zlib.compress(json.dumps(rows, separators=(",", ":")).encode(), 1)).decode()
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return [seal({"index": i, "count": len(pieces), "data": piece}, version) for i, piece in enumerate(pieces)]


def decode(parts: Sequence[dict[str, Any]], names: dict[str, str] | None = None) -> list[ev.Event]:
    """
    Return the events of one whole write, given its unsealed parts.

    :param names: Shared between writes, so that a call's name is in memory once. ``sys.intern`` would keep it for
        good on Python 3.12, in the API server too.
    """
    names = {} if names is None else names
    try:
        rows = json.loads(zlib.decompress(base64.b64decode("".join(part["data"] for part in parts))))
        return [_event(row, names) for row in rows]
    except TooNew:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise Unreadable(f"holds what this release cannot read ({error!r})") from error


def seal(content: dict[str, Any], version: int = 1) -> dict[str, Any]:
    return {"version": version, "checksum": _checksum(content), **content}


def unseal(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("version"), int) or value["version"] < 1:
        raise Unreadable("is damaged, or is kept in a custom state store backend")
    if value["version"] > VERSION:
        raise TooNew(f"has format {value['version']}, and this release reads up to {VERSION}; upgrade the provider")
    content = {name: item for name, item in value.items() if name not in ("version", "checksum")}
    if value.get("checksum") != _checksum(content):
        raise Unreadable("is damaged")
    return content


def _checksum(content: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _event(row: dict[str, Any], names: dict[str, str]) -> ev.Event:
    for field in ("call", "tool"):
        if isinstance(name := row.get(field), str):
            row[field] = names.setdefault(name, name)
    if isinstance(calls := row.get("calls"), list):
        row["calls"] = [names.setdefault(name, name) if isinstance(name, str) else name for name in calls]
    # The checksum has passed, so a name that this release does not know is no damage.
    codec = EVENTS.get(kind := row.pop("kind"))
    if codec is None or not row.keys() <= codec.names:
        what = f"the event {kind!r}" + (f" with {min(row.keys() - codec.names)!r}" if codec else "")
        raise TooNew(f"holds {what}, which a newer release wrote; upgrade the provider")
    return codec.decode(row)  # type: ignore[no-any-return]


def _row(event: ev.Event, durable: bool) -> dict[str, Any]:
    row = {"kind": event.kind, **EVENTS[event.kind].encode(event)}
    if not durable:
        for name in _REPLAY_FIELDS:
            row.pop(name, None)
    return row
