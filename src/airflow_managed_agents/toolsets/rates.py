"""A quota that the user knows, as it is written in ``rate_limit``."""

import math
import re
from dataclasses import dataclass

_SECONDS = {
    **dict.fromkeys(["s", "sec", "second"], 1),
    **dict.fromkeys(["min", "minute"], 60),
    **dict.fromkeys(["h", "hour"], 3600),
}
_RATE = re.compile(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*/\s*([a-z]+)\s*", re.ASCII)


@dataclass(frozen=True, eq=False)
class RateLimit:
    """At most ``calls`` in any ``seconds``. Tools that hold the same object share the quota."""

    calls: int
    seconds: float


def read_rate(text: object, option: str = "rate_limit") -> RateLimit | None:
    if text is None:
        return None
    found = _RATE.fullmatch(text.lower()) if isinstance(text, str) else None
    if not found or found[2] not in _SECONDS or not float(found[1]):
        raise ValueError(f'{option} must be a positive rate such as "5/s", "50/min" or "1000/h", not {text!r}.')
    calls = max(math.floor(amount := float(found[1])), 1)
    return RateLimit(calls, _SECONDS[found[2]] * calls / amount)
