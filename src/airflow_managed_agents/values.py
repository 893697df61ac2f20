"""What may cross into and out of a script: JSON's own types."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
MAX_DEPTH = 100


class NotPlain(ValueError):
    """A value that JSON cannot hold. The text says where it is."""


def to_plain(value: Any, path: str, *, strict: bool = False, depth: int = 0) -> Any:
    """
    Copy ``value`` as lists, dicts and scalars.

    :param strict: Also refuse NaN and infinity, which Airflow would store as ``None``, and make keys strings.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return well_formed(str.__str__(value))
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if strict and not math.isfinite(value):
            raise NotPlain(f"{path} is {value}, which JSON cannot hold. Use None or a string")
        return float(value)
    if depth > MAX_DEPTH:
        raise NotPlain(f"{path[:80]}... contains itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        copy = {}
        for key, item in value.items():
            if isinstance(key, bool) or not isinstance(key, str | int):
                raise NotPlain(f"{path} has the key {key!r}. JSON's keys are strings")
            name = well_formed(str.__str__(key)) if isinstance(key, str) else str(key) if strict else key
            if name in copy:
                raise NotPlain(f"{path} has two keys that are both {name!r} in JSON. Rename one")
            copy[name] = to_plain(item, f"{path}[{key!r}]", strict=strict, depth=depth + 1)
        return copy
    # A mapped task's XComs come as a lazy Sequence.
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [to_plain(item, f"{path}[{i}]", strict=strict, depth=depth + 1) for i, item in enumerate(value)]
    kind = getattr(value, "name", "") if type(value).__name__ == "MontyClassProxy" else type(value).__name__
    raise NotPlain(f"{path} is of type {kind}, which JSON cannot hold. Convert it to a string, number, list or dict")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which the sandbox's strings cannot hold, with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
