"""
The stored form of events. docs/journal.md describes the format.

Every later release must read what this module writes. ``tests/journal/fixtures`` holds journals to prove it.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from isal import isal_zlib

from airflow_managed_agents.journal.codec import EVENTS
from airflow_managed_agents.journal.damage import OutOfReach, Unreadable
from airflow_managed_agents.journal.shelf import PLAIN, Shelf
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
    ev.Unmasked,
)
_REPLAY_FIELDS = ("arguments", "answer", "parts", "handle", "session", "key")


class Sizes(NamedTuple):
    #: Characters. With its envelope, a part stays under the 65,535 bytes at which the state store warns.
    part: int = 60_000
    #: Events. A write is decoded whole, and the start of a replay can put 100,000 events into one batch.
    write: int = 5000
    #: Stored bytes, from which a write goes to object storage. A pointer takes 150.
    object: int = 1024
    #: Bytes of JSON. Past this much of a journal, prompts and answers are left in the store until they are needed.
    resident: int = 8 * 2**20
    #: A stream is merged from this many parts, into writes of this many bytes of JSON.
    parts_to_merge: int = 64
    merged: int = 2 * 2**20


SIZES = Sizes()


class Rows(NamedTuple):
    """One write's events as JSON data, and the bytes of their JSON."""

    rows: list[dict[str, Any]]
    size: int


def encode(
    events: Iterable[ev.Event], *, durable: bool, sizes: Sizes = SIZES, shelf: Shelf = PLAIN, keep: bool = False
) -> list[dict[str, Any]]:
    """Return the parts of one write, or of several if there are very many events."""
    writes = ([row_of(event, durable) for event in write] for write in as_writes(events, durable, sizes))
    return [part for rows in writes for part in pack(rows, sizes, shelf, keep)[0]]


def as_writes(events: Iterable[ev.Event], durable: bool, sizes: Sizes) -> list[list[ev.Event]]:
    kept = [event for event in events if durable or not isinstance(event, _REPLAY_EVENTS)]
    return [kept[start : start + sizes.write] for start in range(0, len(kept), sizes.write)]


def pack(rows: list[dict[str, Any]], sizes: Sizes, shelf: Shelf, keep: bool) -> tuple[list[dict[str, Any]], int]:
    """Return one write's sealed parts, and the bytes of its JSON."""
    # Python's JSON keeps NaN, any integer and lone surrogates, which the store's own would not.
    text = json.dumps(rows, separators=(",", ":")).encode()
    # It writes zlib's format, in under a third of the time. Compressing is the largest cost of a wordy call.
    parts = shelf.put(isal_zlib.compress(text), keep=keep, part_size=sizes.part, object_size=sizes.object)
    is_plain = parts[0].keys() == {"index", "count", "data"} and rows[0]["kind"] in EVENTS
    version = max(EVENTS[row["kind"]].format_of(row) for row in rows) if is_plain else 2
    return [seal(part, version) for part in parts], len(text)


def unpack(parts: Sequence[dict[str, Any]], shelf: Shelf) -> Rows:
    """Return one whole write, given its unsealed parts."""
    data = shelf.get(parts)
    with _as_unreadable():
        return Rows(list(json.loads(text := zlib.decompress(data))), len(text))


def events_of(write: Rows, names: dict[str, str]) -> list[ev.Event]:
    """
    :param names: Shared between writes, so that a call's name is in memory once. ``sys.intern`` would keep it for
        good on Python 3.12, in the API server too.
    """
    with _as_unreadable():
        return [_event(dict(row), names) for row in write.rows]


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except OutOfReach:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise Unreadable(f"holds what this release cannot read ({error!r})") from error


def seal(content: dict[str, Any], version: int = 1) -> dict[str, Any]:
    return {"version": version, "checksum": _checksum(content), **content}


def unseal(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("version"), int) or value["version"] < 1:
        raise Unreadable("is damaged, or is kept in a custom state store backend")
    if value["version"] > VERSION:
        raise OutOfReach(f"has format {value['version']}, and this release reads up to {VERSION}; upgrade the provider")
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
        raise OutOfReach(f"holds {what}, which a newer release wrote; upgrade the provider")
    return codec.decode(row)  # type: ignore[no-any-return]


def row_of(event: ev.Event, durable: bool) -> dict[str, Any]:
    row = {"kind": event.kind, **EVENTS[event.kind].encode(event)}
    if not durable:
        for name in _REPLAY_FIELDS:
            row.pop(name, None)
    return row
