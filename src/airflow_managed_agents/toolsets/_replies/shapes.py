"""Reading JSON whose shape cannot be trusted. A value of the wrong type counts as an empty one."""

import json
from collections.abc import Container
from typing import Any

Json = dict[str, Any]


def load_json(text: str | bytes) -> Any:
    """Return the value, or ``None`` if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def at(value: Any, *path: str) -> Any:
    """Return what lies under these keys of nested objects, or ``None``."""
    for key in path:
        value = as_object(value).get(key)
    return value


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_objects(value: object) -> list[Json]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_count(value: object) -> int:
    return max(value, 0) if type(value) is int else 0


def first_text(value: object, *keys: str) -> str | None:
    """Return the first of these fields that holds some text."""
    return next((text for key in keys if isinstance(text := at(value, key), str) and text), None)


def add_once(items: list[Any], *more: Any) -> None:
    for item in more:
        if item not in items:
            items.append(item)


def holds_field(answer: Any, name: str) -> bool:
    """Whether this is, or is the text of, JSON with that field."""
    return f'"{name}"' in str(answer) + json.dumps(answer)


def other_fields(value: object, known: Container[str]) -> set[str]:
    """Return the fields that are not ``known``. One that is null is passed over, as a library's next may well be."""
    return {key for key, item in as_object(value).items() if key not in known and item is not None}
