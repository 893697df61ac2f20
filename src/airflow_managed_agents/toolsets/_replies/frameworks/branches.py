"""The answers of branches that ran side by side, as the one object that an ``output_type`` reads."""

import json
import re
from collections.abc import Mapping
from typing import Any

from airflow_managed_agents.toolsets._replies.shapes import load_json

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


def as_one_object(answers: Mapping[str, Any]) -> str:
    fields = (f"{json.dumps(name)}: {_as_json(answer)}" for name, answer in answers.items())
    return f"{{{', '.join(fields)}}}"


def _as_json(value: Any) -> str:
    """A branch that answers with an object or a list keeps its own spelling, so that ``output_type`` judges that."""
    if isinstance(value, str):
        text = fenced[1] if (fenced := _FENCED.fullmatch(value.strip())) else value
        if isinstance(load_json(text), dict | list):
            return text.strip()
    return json.dumps(value, ensure_ascii=False)
