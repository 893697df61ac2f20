"""A piece of an answer that may be its value, parsed as JSON."""

import json
import re
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple


class Misfit(Exception):
    """Why a value, or a whole answer, cannot be read."""


class Ambiguous(Misfit):
    """A value that fits, but has no one meaning. No other value may be taken in its place."""


class Place(IntEnum):
    """Where a candidate stands, from the weakest sign that it is the answer to the surest."""

    ASIDE = auto()  #: It is never the answer, but can contradict one that is not a block. An example is one.
    INLINE = auto()  #: It is in the middle of a sentence.
    STATED = auto()  #: It starts a line or a sentence, or follows a colon or "is".
    BLOCK = auto()  #: It is the whole answer, its first paragraph, or all that is in a JSON fence.


class Candidate(NamedTuple):
    text: str
    place: Place
    data: Any = None
    fault: str = ""  #: Why ``text`` is not JSON.
    repeated: frozenset[str] = frozenset()  #: The keys that one object gives twice, with values that differ.
    doubt: str = ""  #: Why it cannot be the answer, wherever it stands. It can still contradict one.
    cut_off: bool = False
    sketch: bool = False  #: It only shows a format, as ``{"risky": <bool>}`` does.
    worded: bool = False  #: It is a word or a number that was taken from prose.


_PLACEHOLDER = re.compile(r"<|\.\.\.|…|\||/(?:true|false)|(?:bool(?:ean)?|str(?:ing)?|int(?:eger)?|number|float)\b")


def parse(text: str, place: Place, *, cut_off: bool = False) -> Candidate:
    repeated: set[str] = set()

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            repeated.update(key for key, value in pairs if value is not members[key] and not same(value, members[key]))
        return members

    try:
        return Candidate(text, place, json.loads(text, object_pairs_hook=note_repeats), repeated=frozenset(repeated))
    except json.JSONDecodeError as error:
        sketch = not cut_off and bool(_PLACEHOLDER.match(text, error.pos))
        return Candidate(text, place, fault=_fault(error, cut_off), cut_off=cut_off, sketch=sketch)
    except (RecursionError, ValueError):
        return Candidate(text, place, fault="it is nested too deeply, or a number in it is too long", cut_off=cut_off)


def _fault(error: json.JSONDecodeError, cut_off: bool) -> str:
    """Name a syntax error. It quotes nothing, because an excerpt could hold half of a secret."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    if cut_off and (cause.startswith("unterminated") or re.fullmatch(r"[\w.+\\-]{0,10}", after)):
        return "it is cut off before its end"
    if "trailing comma" in cause or (before.endswith(",") and after.startswith(("]", "}"))):
        cause = "it has a comma before a closing bracket"
    elif after.startswith(("//", "/*", "#")):
        cause = "it has a comment"
    elif after.startswith(("'", "“")):
        cause = "it has quotation marks other than plain double ones"
    return f"{cause}, at line {error.lineno}, column {error.colno} of the value"


def same(one: Any, other: Any) -> bool:
    """Whether two values are equal as JSON. Python's ``==`` alone takes ``true`` for 1."""
    return bool(one == other) and all(
        isinstance(x, bool) == isinstance(y, bool) for x, y in zip(parts(one), parts(other), strict=True)
    )


def parts(value: Any) -> Iterator[Any]:
    """A value, and everything in it."""
    waiting = [value]
    while waiting:
        yield (part := waiting.pop())
        if isinstance(part, dict | list | tuple | set | frozenset):
            waiting += map(part.get, sorted(part, key=str)) if isinstance(part, dict) else part
