import re
from typing import Any

__all__ = [
    "Template",
    "ascii_letters",
    "ascii_lowercase",
    "ascii_uppercase",
    "capwords",
    "digits",
    "punctuation",
    "whitespace",
]

ascii_lowercase = "abcdefghijklmnopqrstuvwxyz"
ascii_uppercase = ascii_lowercase.upper()
ascii_letters = ascii_lowercase + ascii_uppercase
digits = "0123456789"
punctuation = "".join([chr(code) for code in range(33, 127) if not chr(code).isalnum()])
whitespace = " \t\n\r\v\f"
_PLACEHOLDER = re.compile(r"(\$(?:\$|[A-Za-z_][A-Za-z0-9_]*|\{[A-Za-z_][A-Za-z0-9_]*\})?)")


def capwords(s: str, sep: str | None = None) -> str:
    return (sep or " ").join([word.capitalize() for word in s.split(sep)])


class Template:
    def __init__(self, template: str) -> None:
        self.template = template

    def substitute(self, mapping: Any = None, /, **kws: Any) -> str:
        return self._filled({} if mapping is None else mapping, kws, False)

    def safe_substitute(self, mapping: Any = None, /, **kws: Any) -> str:
        return self._filled({} if mapping is None else mapping, kws, True)

    def _filled(self, mapping: Any, keywords: dict[str, Any], safe: bool) -> str:
        pieces = _PLACEHOLDER.split(self.template)
        for place in range(1, len(pieces), 2):
            name = pieces[place][1:].strip("{}")
            if not name and not safe:
                raise ValueError("Invalid placeholder in string")
            try:
                pieces[place] = "$" if name in ("$", "") else str(keywords[name] if name in keywords else mapping[name])
            except KeyError:
                if not safe:
                    raise
        return "".join(pieces)
