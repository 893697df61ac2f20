"""Reads a regular expression as CPython does, and spells it so that Monty's engine does the same."""

import re
from typing import Any

VERBOSE, ASCII = 64, 256
_FLAGS = {"a": ASCII, "i": re.I, "m": re.M, "s": re.S, "u": 0, "x": VERBOSE}
_TOKEN = re.compile(
    r"(?s)\\N\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?#[^)]*\)|\(\?[a-z]*(?:-[a-z]+)?[:)]|\(\?P<\w+>|\(\?P=\w+\)"
    r"|\(\?<?[=!]|\(\?>|\(\?\(\w+\)|(?:[*+?]|\{\d*,\d*\}|\{\d+\})[?+]?|."
)
_IN_ASCII = {"w": "a-zA-Z0-9_", "d": "0-9", "s": r" \t\n\r\f\v"}
_ASCII_EDGE = r"(?:(?<=[a-zA-Z0-9_])(?![a-zA-Z0-9_])|(?<![a-zA-Z0-9_])(?=[a-zA-Z0-9_]))"
_NO_WIDTH = ("^", "$", r"\A", r"\Z", r"\b", r"\B")


class _Group:
    def __init__(self, opening: str, flags: int, number: int = 0) -> None:
        self.opening, self.flags, self.number = opening, flags, number
        #: Whether each item of its current alternative can match no text, and whether an earlier alternative can.
        self.items: list[bool] = []
        self.had_empty = False

    def may_be_empty(self) -> bool:
        return self.had_empty or all(self.items) or self.opening.startswith(("(?=", "(?!", "(?<", "(?("))


class Reading:
    def __init__(self, pattern: str, flags: int) -> None:
        self.names: dict[str, int] = {}
        self.groups = 0
        #: The groups' numbers, in the order in which they close.
        self.closing: list[int] = []
        self._open = [_Group("", flags)]
        #: ``None`` stands for a ``$`` outside MULTILINE.
        self._pieces: list[str | None] = []
        in_comment = False
        for token in _TOKEN.findall(pattern):
            if in_comment or (self._open[-1].flags & VERBOSE and token == "#"):
                in_comment = "\n" not in token
            elif not (token.startswith("(?#") or (self._open[-1].flags & VERBOSE and token.isspace())):
                self._pieces.append(self._read(token, self._open[-1]))
        self.flags, self.may_be_empty = self._open[0].flags, self._open[0].may_be_empty()

    def compile(self, before_newline: bool, ahead: bool) -> Any:
        """
        :param before_newline: The text ends in a newline, before which CPython's ``$`` matches too. That spelling is
            slower, so no other text gets it.
        :param ahead: Find each place at which it matches, and take no text.
        """
        end = r"(?=\n?\Z)" if before_newline else "$"
        source = "".join([end if piece is None else piece for piece in self._pieces])
        return re.compile(f"(?={source})" if ahead else source, self.flags & (re.I | re.M | re.S))

    def _read(self, token: str, group: _Group) -> str | None:
        if setting := re.fullmatch(r"\(\?([aimsux]*)(?:-([imsx]+))?([:)])", token):
            return self._set_flags(group, setting[1], setting[2] or "", setting[3] == ":")
        if token[0] == "(" and not token.startswith("(?P="):
            captures = token == "(" or token.startswith("(?P<")
            self.groups += captures
            if token.startswith("(?P<"):
                self.names[token[4:-1]] = self.groups
            self._open.append(_Group(token, group.flags, self.groups if captures else 0))
        elif token == ")" and len(self._open) > 1:
            self.closing += [group.number] if group.number else []
            self._open.pop()
            self._open[-1].items.append(group.may_be_empty())
        elif token == "|":
            group.had_empty, group.items = group.may_be_empty(), []
        elif token[0] in "*+?" or (token[0] == "{" and len(token) > 1):
            if group.items and re.match(r"[*?]|\{0*[,}]", token):
                group.items[-1] = True
        else:
            group.items.append(token in _NO_WIDTH or bool(re.match(r"\\[1-9]|\(", token)))
            if token == "$" and not group.flags & re.M:
                return None
            return _in_ascii(token) if group.flags & ASCII else token
        return token

    def _set_flags(self, group: _Group, on: str, off: str, opens: bool) -> str:
        flags = (group.flags | sum({_FLAGS[letter] for letter in on})) & ~sum({_FLAGS[letter] for letter in off})
        if not opens:
            group.flags = flags
            return ""
        self._open.append(_Group("(?:", flags))
        on, off = re.sub("[aux]", "", on), off.replace("x", "")
        return f"(?{on}-{off}:" if off else f"(?{on}:"


def _in_ascii(token: str) -> str:
    if token in (r"\b", r"\B"):
        return _ASCII_EDGE if token == r"\b" else f"(?!{_ASCII_EDGE})"
    if token[0] == "\\" and token[1:].lower() in _IN_ASCII:
        return f"[{'^' if token[1].isupper() else ''}{_IN_ASCII[token[1].lower()]}]"
    return "".join([_IN_ASCII.get(part[1:], part) for part in re.findall(r"(?s)\\.|.", token)])
