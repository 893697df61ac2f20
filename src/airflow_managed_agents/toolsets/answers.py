"""An agent's answer as text, and as the data that an ``output_type`` asks for."""

import json
import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from airflow_managed_agents.exceptions import AgentRejected, Reached, TerminalAgentError

MAX_ANSWER_BYTES = 32 * 2**20

_FENCED = re.compile(r"^[ \t]*```([\w+-]*)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE | re.I)
#: How the vendor toolsets begin what they add to an answer.
_APPENDIX = re.compile(r"\n\n(?:Table: |Sources:\n)")


def answer_too_large() -> TerminalAgentError:
    return TerminalAgentError(
        "The answer is larger than the limit of 32 MB. Have the agent store it and answer with its location.",
        reached=Reached.YES,
    )


def check_size(text: str) -> str:
    if len(text) * 4 > MAX_ANSWER_BYTES and len(text.encode("utf-8", "surrogatepass")) > MAX_ANSWER_BYTES:
        raise answer_too_large()
    return text


class OutputType:
    """Reads answers as one type that pydantic validates."""

    def __init__(self, output_type: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(output_type)
            self.schema = self._adapter.json_schema()
        except PydanticUserError as error:
            raise ValueError(
                f"output_type={output_type!r} has no JSON schema. Use a pydantic model, a dataclass or a "
                f"built-in type. ({error.message})"
            ) from error

    def add_schema(self, prompt: str) -> str:
        return f"{prompt}\n\nAnswer only with JSON that fits this JSON schema:\n{json.dumps(self.schema)}"

    def read(self, answer: str) -> Any:
        """Return the answer as plain data, or raise ``AgentRejected``."""
        values: list[Any] = []
        problem = ""
        for candidate in [answer] if self.schema == {"type": "string"} else _candidates(answer):
            try:
                value = self._adapter.validate_json(candidate)
            except ValidationError as error:
                problem = problem or _describe(error)
                continue
            if (plain := self._adapter.dump_python(value, mode="json", by_alias=True)) not in values:
                values.append(plain)
        if len(values) > 1:
            raise AgentRejected("bad_output: the answer holds several JSON blocks that differ.")
        if not values and self.schema == {"type": "string"}:
            return answer
        if not values:
            raise AgentRejected(f"bad_output: the answer does not fit output_type: {problem}")
        return values[0]


def _candidates(answer: str) -> list[str]:
    """Return the pieces of JSON that may be the answer."""
    text = answer.strip().removeprefix("\ufeff")
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        end = -1
    if end == len(text):
        return [text]
    if blocks := [block for language, block in _FENCED.findall(text) if language.lower() in ("", "json")]:
        return blocks
    if appendix := _APPENDIX.search(text):
        return _candidates(text[: appendix.start()])
    if text.startswith(("{", "[")) and end > 0 and text[end:].startswith("\n\n"):
        return [text[:end]]  # What follows the blank line is a remark.
    return [json.dumps(text)]  # A bare word fits str, a Literal or an Enum.


def _describe(error: ValidationError) -> str:
    problems = error.errors(include_url=False, include_input=False)[:5]
    return "; ".join(": ".join(filter(None, (".".join(map(str, p["loc"])), p["msg"]))) for p in problems)
