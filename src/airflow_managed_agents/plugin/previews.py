"""A line for each prompt that tells it from the others, however long the opening that they share."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

PREVIEW = 100
#: A narrow list shows about this many characters, so the first that differs must come before them.
_IN_VIEW = 40
_OPENING = _LEAD_IN = 16


def prompt_of(arguments: dict[str, Any] | None, indent: int | None = 2) -> str | None:
    return as_text(arguments["prompt"] if arguments and list(arguments) == ["prompt"] else arguments, indent)


def as_text(value: Any, indent: int | None = 2) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def previews(prompts: Sequence[str]) -> list[str]:
    # In sorted order, the text that shares most with another is next to it.
    shared = dict.fromkeys(prompts, 0)
    for one, other in pairwise(sorted(shared)):
        shared[other] = _shared_length(one, other)
        shared[one] = max(shared[one], shared[other])
    return [_preview(prompt, shared[prompt]) for prompt in prompts]


def _shared_length(one: str, other: str) -> int:
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))


def _preview(prompt: str, differs_at: int) -> str:
    if differs_at < _IN_VIEW:
        return prompt[:PREVIEW]
    start = prompt.find(" ", differs_at - _LEAD_IN, differs_at) + 1 or differs_at - _LEAD_IN
    return f"{prompt[:_OPENING].rstrip()} … {prompt[start : start + PREVIEW - _OPENING]}"
