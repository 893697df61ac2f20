"""Hides the secrets that Airflow knows, for people and models. Airflow's own masker misses one that is escaped."""

import re
import sys
from functools import lru_cache
from html.entities import codepoint2name
from typing import Any, TypeVar, cast

T = TypeVar("T")

_MASKER = "airflow.sdk._shared.secrets_masker.secrets_masker"
#: A secret that is not spelt as it is has one of these.
_ESCAPES = "\\%&+"
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
#: JSON inside JSON doubles each backslash. This allows three levels.
_BACKSLASHES = r"\\{1,8}"


def masked(value: T) -> T:
    """Return text or JSON data with ``***`` for each secret. If it holds none, that is the very same object."""
    # Until Airflow has loaded its masker it knows no secret, and importing it would slow the commands down.
    if (module := sys.modules.get(_MASKER)) is None or (masker := module._secrets_masker()).replacer is None:
        return value
    return cast(T, _mask(value, masker.replacer)) if _may_hold(value, _signs(masker.replacer)) else value


def mask_error(error: BaseException | None) -> None:
    """Mask, in place, the message of an error and of those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = masked(error.args)
        error = error.__cause__ or error.__context__


def _may_hold(value: Any, signs: list[str]) -> bool:
    """Most data holds no secret, and a search for each sign is several times faster than one pattern for all."""
    if isinstance(value, str):
        return any(map(value.__contains__, signs))
    items = (*value, *value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(_may_hold(item, signs) for item in items)


def _mask(value: Any, known: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        may_be_escaped = any(map(value.__contains__, _ESCAPES))
        text, count = (_in_any_spelling(known) if may_be_escaped else known).subn("***", value)
        return text if count else value
    if isinstance(value, dict):
        items = list(value.items())
        return value if (hidden := _mask(items, known)) is items else dict(hidden)
    if isinstance(value, list | tuple):
        hidden = [_mask(item, known) for item in value]
        if any(new is not old for new, old in zip(hidden, value, strict=True)):
            return hidden if isinstance(value, list) else tuple(hidden)
    return value


@lru_cache(maxsize=1)
def _signs(known: re.Pattern[str]) -> list[str]:
    return [*_ESCAPES, *_secrets(known)]


def _secrets(known: re.Pattern[str]) -> list[str]:
    """``known`` is the secrets, each through ``re.escape``, with bars between."""
    return [re.sub(r"(?s)\\(.)", r"\1", one) for one in re.findall(r"(?s)(?:\\.|[^|\\])+", known.pattern)]


@lru_cache(maxsize=1)
def _in_any_spelling(known: re.Pattern[str]) -> re.Pattern[str]:
    secrets = _secrets(known)
    spelled = "|".join("".join(map(_spellings, secret)) for secret in sorted(secrets, key=len, reverse=True))
    # Many secrets begin alike, as JSON and keys do. One look ahead spares trying each of them at every position.
    beginnings = "|".join(map(_spellings, sorted({secret[0] for secret in secrets})))
    return re.compile(f"(?={beginnings})(?:{spelled})")


def _spellings(character: str) -> str:
    """The ways in which JSON, Python's ``repr``, a URL and HTML write one character."""
    if character.isascii() and character.isalnum():
        return character
    code, utf8 = ord(character), character.encode("utf-8", "surrogatepass")
    units = re.findall("....", character.encode("utf-16-be", "surrogatepass").hex())
    numbers = dict.fromkeys(
        [
            _BACKSLASHES.join(f"u{unit}" for unit in units),
            _BACKSLASHES.join(f"x{byte:02x}" for byte in utf8),
            f"x{code:02x}",
            f"U{code:08x}",
        ]
    )
    short = _SHORT_ESCAPES.get(character, re.escape(character))
    # Only a backslash can need one of the run for itself. For any other character, giving some back is wasted time.
    run = _BACKSLASHES if character == "\\" else f"{_BACKSLASHES}+"
    spellings = [
        f"{run}(?:(?i:{'|'.join(numbers)})|{short})",
        f"%(?i:{'%'.join(f'{byte:02x}' for byte in utf8)})",
        f"&(?i:#0*{code}|#x0*{code:x}|{codepoint2name.get(code, 'apos')});",
        "[ +]" if character == " " else re.escape(character),
    ]
    return f"(?:{'|'.join(spellings)})"
