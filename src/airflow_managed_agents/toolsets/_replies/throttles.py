"""
Telling a throttle from a crash, by the words in which an agent reports a failure. Nothing here does I/O.

An agent passes its model's error on as text, in the spelling of whichever SDK it uses. Only those spellings count:
a throttle is never given up on, so a crash that was taken for one would block its batch. An answer is never read here.
"""

import re

from airflow_managed_agents.exceptions import TransientAgentError

_THROTTLE = re.compile(
    r"Throttl(ing|ed)Exception|RateLimitError|TooManyRequests|Resource_?Exhausted"
    r"|\brate_limit_(exceeded|error)\b|\btoo many requests\b"
    r"|\brate limit (is |was )?(exceeded|reached)|\bexceeded (\w+ ){0,3}rate limit"
    r"|\b((status|error)_?code|code|status|HTTP)\W{1,5}429(?![\w-])|\b429 (Resource|Quota)",
    re.IGNORECASE,
)

_NUMBER = r"\d{1,9}(?:\.\d{1,12})?"
_PART = re.compile(rf"({_NUMBER}) ?(ms|millisecond|s|sec|second|m|min|minute|h|hour)s?(?![a-z])")
_DURATION = re.compile(rf"(?:retry (?:in|after)|try again (?:in|after)|retry_?delay)\W{{1,5}}((?:{_PART.pattern})+)")
_FIELD = re.compile(rf"retry[_-]?after([_-]?ms)?['\"]?[:=] ?['\"]?({_NUMBER})(?![\w-])")
_SECONDS = {"ms": 0.001, "millisecond": 0.001, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}


def is_throttle(words: str) -> bool:
    return _THROTTLE.search(words) is not None


def stated_wait(words: str) -> float | None:
    """Return the seconds in "try again in 6m30s", ``'retryDelay': '26s'`` and the like."""
    if duration := _DURATION.search(words := words.lower()):
        return sum(float(number) * _SECONDS.get(unit, 1) for number, unit in _PART.findall(duration[1]))
    if field := _FIELD.search(words):
        return float(field[2]) / (1000 if field[1] else 1)
    return None


def throttled(words: str) -> TransientAgentError:
    """Return the error for a throttle that the agent reported itself. It was reached, and may have acted."""
    return TransientAgentError(f"The agent is throttled: {words}", throttled=True, retry_after=stated_wait(words))
