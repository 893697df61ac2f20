"""What ``invoke`` returned, as text. It is common.ai's text for a model, but with no secret masked."""

import base64
import dataclasses
import json
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def as_text(answer: Any) -> str:
    if isinstance(answer, str):
        return answer
    try:
        return answer.decode() if isinstance(answer, bytes) else json.dumps(answer, default=_as_data)
    except UnicodeDecodeError:
        return json.dumps({"base64": base64.b64encode(answer).decode()})
    except (TypeError, ValueError):
        return str(answer)


def _as_data(value: object) -> Any:
    if isinstance(value, BaseModel):
        return to_jsonable_python(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
