"""What may cross into and out of a script: JSON's own types."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
MAX_DEPTH = 100
_LEAST_BYTES = 8


class NotPlain(ValueError):
    """A value that JSON cannot hold. The text says where it is."""


def to_plain(value: Any, path: str, *, strict: bool = False, depth: int = 0) -> Any:
    """
    Copy ``value`` as lists, dicts and scalars.

    :param strict: Also refuse NaN and infinity, which Airflow would store as ``None``, and make keys strings.
    """
    return Copier(strict=strict).copy(value, path, depth)


class Copier:
    """Does :func:`to_plain`. A subclass can admit more kinds of keys and values."""

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict

    def copy(self, value: Any, path: str, depth: int = 0) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return well_formed(str.__str__(value))
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float):
            if self._strict and not math.isfinite(value):
                raise NotPlain(f"{path} is {value}, which JSON cannot hold. Use None or a string")
            return float(value)
        if depth > MAX_DEPTH:
            raise NotPlain(f"{path[:80]}... contains itself, or is nested more than {MAX_DEPTH} deep")
        if isinstance(value, Mapping):
            copy = {}
            for key, item in value.items():
                if (name := self.key(key, path)) in copy:
                    raise NotPlain(f"{path} has two keys that are both {name!r} in JSON. Rename one")
                copy[name] = self.copy(item, f"{path}[{key!r}]", depth + 1)
            return copy
        # A mapped task's XComs come as a lazy Sequence.
        if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
            return [self.copy(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
        return self.other(value, path, depth)

    def key(self, key: Any, path: str) -> Any:
        """Return the copy of a key of the mapping at ``path``."""
        if isinstance(key, bool) or not isinstance(key, str | int):
            raise NotPlain(f"{path} has the key {key!r}. JSON's keys are strings")
        return well_formed(str.__str__(key)) if isinstance(key, str) else str(key) if self._strict else key

    def other(self, value: Any, path: str, depth: int) -> Any:
        """Return the copy of a value that is none of JSON's."""
        kind = getattr(value, "name", "") if type(value).__name__ == "MontyClassProxy" else type(value).__name__
        raise NotPlain(
            f"{path} is of type {kind}, which JSON cannot hold. Convert it to a string, number, list or dict"
        )


def size_of(value: Any, depth: int = 0) -> int:
    """The least bytes that JSON data takes in the sandbox."""
    if isinstance(value, str):
        return len(value) + _LEAST_BYTES
    if depth > MAX_DEPTH or not isinstance(value, dict | list | tuple):
        return _LEAST_BYTES
    return _LEAST_BYTES + sum(
        size_of(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)
    )


def well_formed(text: str) -> str:
    """Replace lone surrogates, which the sandbox's strings cannot hold, with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
