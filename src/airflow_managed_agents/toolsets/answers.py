"""An agent's answer as text, and as the data that an ``output_type`` asks for."""

import json
import math
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from airflow_managed_agents.exceptions import AgentRejected, Reached, TerminalAgentError
from airflow_managed_agents.text import one_line
from airflow_managed_agents.toolsets._answers.candidate import Ambiguous, Candidate, Misfit, parts
from airflow_managed_agents.toolsets._answers.choosing import Reading
from airflow_managed_agents.toolsets._answers.shape import Schema, Shape, listed

MAX_ANSWER_BYTES = 32 * 2**20
_MAY_NOT_BE_FINITE = re.compile(r"NaN|Infinity|\d[eE]\+?\d")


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
        self._shape = Shape(self.schema)

    @property
    def brackets(self) -> str:
        """Those that open the JSON which the type asks for. One that also takes any text asks for none."""
        return "" if self._shape.free_text else self._shape.brackets

    def add_schema(self, prompt: str) -> str:
        return f"{prompt}\n\nAnswer only with JSON that fits this JSON schema:\n{json.dumps(self.schema)}"

    def read(self, answer: str) -> Any:
        """Return the answer as plain data, or raise ``AgentRejected``."""
        try:
            return Reading(self._shape, self._fit).of(answer)
        except Misfit as cause:
            quote = f'It begins: "{one_line(answer, 200)}"' if answer.strip() else "It is empty."
            raise AgentRejected(f"bad_output: {cause}. {quote}") from None

    def _fit(self, candidate: Candidate) -> Any:
        try:
            value = self._adapter.validate_json(candidate.text)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
            raise _does_not_fit((problem["loc"], problem["msg"]) for problem in problems) from None
        plain = self._adapter.dump_python(value, mode="json", by_alias=True)
        if (strangers := self._shape.strangers(candidate.data, plain)) and self._ignores(candidate, strangers):
            raise self._shape.no_field_shared()
        # Where the type says Any, pydantic turns NaN and Infinity into None.
        may_be_lost = _MAY_NOT_BE_FINITE.search(candidate.text)
        if may_be_lost and _not_finite(plain) < _not_finite(self._adapter.dump_python(value)):
            raise Ambiguous("the answer holds NaN or Infinity, which is not JSON and would turn into null")
        return plain

    def _ignores(self, candidate: Candidate, strangers: set[int]) -> bool:
        """
        Whether the type makes the same of one of these objects as of an empty one.

        The schema cannot tell, because it shows neither a field's other aliases nor a validator that renames keys.
        The empty one is read twice, so that defaults such as the time or a new id can be left out of the comparison.
        """
        given = listed(candidate.data)
        emptied: list[Any] = [{} if index in strangers else item for index, item in enumerate(given)]
        blank = json.dumps(emptied if isinstance(candidate.data, list) else {})
        try:
            values = [self._adapter.validate_json(text) for text in (blank, candidate.text, blank)]
        except Exception:  # The type cannot do without what the objects hold.
            return False
        dumps = (listed(self._adapter.dump_python(v, mode="json", by_alias=True, exclude_unset=True)) for v in values)
        return any(
            all(first.get(key, ...) == read[key] for key in read.keys() - own if first.get(key) == last.get(key))
            for index, (own, first, read, last) in enumerate(zip(given, *dumps, strict=False))
            if index in strangers
        )


def misfit(schema: Schema, text: str) -> str | None:
    """
    Say why ``text`` would not be read as a value of a JSON schema, or return ``None``.

    A schema is not the type. It refuses the ``"7"`` that pydantic takes for a number, and runs none of the type's
    validators. A schema that cannot be applied says nothing against the text.
    """
    # These are slow to import, and a Dag file imports this module.
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    def fit(candidate: Candidate) -> Any:
        errors = (best_match([error]) for error in validator.iter_errors(candidate.data))
        if problems := [(error.absolute_path, _rule_broken(error)) for error in islice(errors, 5)]:
            raise _does_not_fit(problems)
        if shape.strangers(candidate.data, candidate.data):
            raise shape.no_field_shared()
        return candidate.data

    try:
        # With a registry of its own, jsonschema does not fetch a reference that is a URL.
        shape, validator = Shape(schema), Draft202012Validator(schema, registry=Registry())
        Reading(shape, fit).of(text)
    except Misfit as cause:
        return f"{cause}."
    except Exception:  # For example, Python lacks some of the regular expressions that pydantic allows.
        return None
    return None


def _rule_broken(error: Any) -> str:
    """jsonschema's own messages quote the value, with escapes that would hide a secret from the masker."""
    if error.validator in ("required", "additionalProperties"):
        return str(error.message)
    return f"must have {error.validator} {json.dumps(error.validator_value)}"


def _does_not_fit(problems: Iterable[tuple[Any, str]]) -> Misfit:
    lines = (": ".join(filter(None, (".".join(map(str, path)), message))) for path, message in islice(problems, 5))
    return Misfit(f"the answer does not fit output_type: {'; '.join(map(one_line, lines))}")


def _not_finite(value: Any) -> int:
    return sum(isinstance(part, float) and not math.isfinite(part) for part in parts(value))
