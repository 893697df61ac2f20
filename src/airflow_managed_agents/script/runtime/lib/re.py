"""Monty's engine, with CPython's anchors, flags, empty matches and replacements."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ..patterns import VERBOSE, Reading

__all__ = [
    "UNICODE",
    "VERBOSE",
    "Match",
    "Pattern",
    "U",
    "X",
    "compile",
    "findall",
    "finditer",
    "fullmatch",
    "match",
    "search",
    "split",
    "sub",
    "subn",
]

X = VERBOSE
UNICODE = 32
U = UNICODE
_MOST_KEPT = 512
_IN_TEMPLATE = re.compile(r"(?s)\\g<[^>]*>|\\0[0-7]{0,2}|\\[0-7]{3}|\\\d\d?|\\.?|[^\\]+")
_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_compiled: dict[tuple[str, int], "Pattern"] = {}


class Match:
    def __init__(self, found: Any, pattern: "Pattern", string: str) -> None:
        self._found, self.re, self.string = found, pattern, string

    def __repr__(self) -> str:
        return f"<re.Match object; span={self.span()}, match={repr(self[0])[:50]}>"

    def __getitem__(self, group: int | str) -> Any:
        return self._found.group(group)

    def group(self, *groups: int | str) -> Any:
        return self._found.group(*groups)

    def groups(self, default: Any = None) -> tuple[Any, ...]:
        return tuple([default if text is None else text for text in self._found.groups()])

    def groupdict(self, default: Any = None) -> dict[str, Any]:
        return {name: default if self[name] is None else self[name] for name in self.re.groupindex}

    def span(self, group: Any = 0) -> Any:
        return self._found.span(self.re.groupindex.get(group, group))

    def start(self, group: int | str = 0) -> Any:
        return self.span(group)[0]

    def end(self, group: int | str = 0) -> Any:
        return self.span(group)[1]

    def expand(self, template: str) -> str:
        return self.re._replacer(template)(self)

    def _last_index(self) -> int | None:
        matched = [number for number in self.re._reading.closing if self[number] is not None]
        return max(matched[::-1], key=self.end, default=None)

    def _last_group(self) -> str | None:
        return {number: name for name, number in self.re.groupindex.items()}.get(self._last_index() or 0)


class Pattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self._reading = reading = Reading(pattern, flags)
        self.pattern, self.flags = pattern, reading.flags if reading.flags & re.ASCII else reading.flags | UNICODE
        self.groups, self.groupindex = reading.groups, reading.names
        self._engines = {(False, False): reading.compile(False, False)}

    def __repr__(self) -> str:
        return repr(re.compile(self.pattern, self.flags & (re.I | re.M | re.S | re.A)))

    def match(self, string: str) -> Match | None:
        found = self._engine(string).match(string)
        return found and Match(found, self, string)

    def fullmatch(self, string: str) -> Match | None:
        found = self._engine(string).fullmatch(string)
        return found and Match(found, self, string)

    def search(self, string: str) -> Match | None:
        found = self._engine(string).search(string)
        return found and Match(found, self, string)

    def finditer(self, string: str) -> Iterator[Match]:
        return iter(self._matches(string, 0))

    def findall(self, string: str) -> Any:
        if not self._reading.may_be_empty:
            return self._engine(string).findall(string)
        rows = [found.groups("") or (found[0],) for found in self._matches(string, 0)]
        return rows if self.groups > 1 else [row[0] for row in rows]

    def split(self, string: str, maxsplit: int = 0) -> Any:
        if not self._reading.may_be_empty:
            return self._engine(string).split(string, maxsplit)
        pieces, done = [], 0
        for found in self._matches(string, maxsplit):
            pieces += [string[done : found.start()], *found.groups()]
            done = found.end()
        return [*pieces, string[done:]]

    def sub(self, repl: Any, string: str, count: int = 0) -> Any:
        if isinstance(repl, str) and "\\" not in repl and not self._reading.may_be_empty:
            return self._engine(string).sub(repl, string, count)
        return self.subn(repl, string, count)[0]

    def subn(self, repl: Any, string: str, count: int = 0) -> tuple[str, int]:
        replace = self._replacer(repl) if isinstance(repl, str) else repl
        kept, matches = self.split(string, count)[:: self.groups + 1], self._matches(string, count)
        pieces = [before + _replacement(replace(found)) for before, found in zip(kept, matches, strict=False)]
        return "".join(pieces) + kept[-1], len(matches)

    def _engine(self, string: str, ahead: bool = False) -> Any:
        which = "$" in self.pattern and isinstance(string, str) and string.endswith("\n"), ahead
        if which not in self._engines:
            self._engines[which] = self._reading.compile(*which)
        return self._engines[which]

    def _matches(self, string: str, most: int) -> list[Match]:
        matches = list(self._engine(string).finditer(string))
        if self._reading.may_be_empty:
            # Monty skips an empty match right after another match.
            skipped = {found.end() for found in matches} - {found.start() for found in matches}
            ahead = self._engine(string, True).finditer(string) if skipped else ()
            matches += [found for found in ahead if found.start() in skipped]
            matches.sort(key=lambda found: found.start())
        return [Match(found, self, string) for found in (matches[: max(most, 0)] if most else matches)]

    def _replacer(self, template: str) -> Callable[[Match], str]:
        parts = [self._part(token) for token in _IN_TEMPLATE.findall(template)]
        return lambda found: "".join([part if isinstance(part, str) else found[part] or "" for part in parts])

    def _part(self, token: str) -> str | int:
        """Text, or a group's number."""
        if token[0] != "\\":
            return token
        if re.fullmatch(r"\\(0[0-7]*|[0-7]{3})", token):
            return chr(int(token[1:], 8))
        name = token[3:-1] if token.startswith("\\g<") else token[1:]
        if name.isdigit():
            if int(name) > self.groups:
                raise re.error(f"invalid group reference {name}")
            return int(name)
        if token.startswith("\\g<"):
            if name not in self.groupindex:
                raise IndexError(f"unknown group name {name!r}")
            return self.groupindex[name]
        if name not in _ESCAPES and (not name or (name.isascii() and name.isalpha())):
            raise re.error(f"bad escape {token}")
        return _ESCAPES.get(name, token)


def _replacement(text: Any) -> Any:
    return "" if text is None else text


def compile(pattern: Any, flags: int = 0) -> Pattern:
    if isinstance(pattern, Pattern):
        if flags:
            raise ValueError("cannot process flags argument with a compiled pattern")
        return pattern
    if (pattern, flags) not in _compiled:
        if len(_compiled) >= _MOST_KEPT:
            _compiled.clear()
        _compiled[pattern, flags] = Pattern(pattern, flags)
    return _compiled[pattern, flags]


def match(pattern: Any, string: str, flags: int = 0) -> Match | None:
    return compile(pattern, flags).match(string)


def fullmatch(pattern: Any, string: str, flags: int = 0) -> Match | None:
    return compile(pattern, flags).fullmatch(string)


def search(pattern: Any, string: str, flags: int = 0) -> Match | None:
    return compile(pattern, flags).search(string)


def finditer(pattern: Any, string: str, flags: int = 0) -> Iterator[Match]:
    return compile(pattern, flags).finditer(string)


def findall(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).findall(string)


def split(pattern: Any, string: str, maxsplit: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).split(string, maxsplit)


def sub(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).sub(repl, string, count)


def subn(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> tuple[str, int]:
    return compile(pattern, flags).subn(repl, string, count)
