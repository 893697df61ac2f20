"""Reads JSON Lines."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_managed_agents.tables.errors import Misfit, refusal, shown
from airflow_managed_agents.values import MAX_DEPTH, to_plain

_FORM = "JSON Lines has one whole object on each line. Convert an array with: jq -c '.[]'"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Misfit("an object has the key ", shown(twice), " twice. Rename or drop one.")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise Misfit("it has NaN, or a number that is infinite or too large. Use null or a string.")
    return number


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite).decode


def parse_json(text: str) -> Any:
    """Raises ``Misfit`` for what is no JSON, or is JSON that readers disagree on."""
    try:
        value = _decode(text)
        # The copy is slow. Only half a surrogate pair and deep nesting need it.
        if "\\ud" in text or "\\uD" in text or text.count("[") + text.count("{") > MAX_DEPTH:
            return to_plain(value, "It")
    except json.JSONDecodeError as error:
        raise Misfit(f"it is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}).") from None
    except (ValueError, RecursionError):
        raise Misfit(f"it is nested more than {MAX_DEPTH} deep, or has a number with thousands of digits.") from None
    return value


def read_json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[dict[str, Any], str]]:
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        where = f"{name}, line {number}"
        if not (text := line.strip()).startswith("{") or text == "{":
            raise refusal(f"{where}: ", shown(text), f" is not an object. {_FORM}")
        try:
            row = parse_json(line)
        except Misfit as error:
            raise refusal(f"{where}: ", *error.args) from None
        yield row, where
