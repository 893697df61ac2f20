"""What a JSON schema says of the top of a value. The fields of a list's items count as the list's."""

import re
from typing import Any

from airflow_managed_agents.text import one_line
from airflow_managed_agents.toolsets._answers.candidate import Ambiguous, Candidate, Misfit, Place

Schema = dict[str, Any]

#: Keys that only say "here is the answer". Any other, such as "error" or "example", may change what its value means.
_WRAPPERS = ("answer", "data", "finalanswer", "items", "json", "output", "properties", "response", "result", "results")
_FIRST_KEY = re.compile(r'\{\s*"(?:[^"\\]|\\.)*+"\s*:')
_FIXED_FORMATS = ("date", "date-time", "time", "duration", "uuid")


class Shape:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        tops = self._members(schema)
        lists = [top for top in tops if top.get("type") == "array"]
        self._objects = [top for top in tops if top.get("type") == "object"]
        self._items = [item for top in lists for item in self._members(top.get("items"))]
        models = [part for part in (*self._objects, *self._items) if part.get("properties")]
        unfixed = [top for top in tops if not top.keys() & {"enum", "const"}]
        anything = any("type" not in top for top in unfixed)
        self._kinds = {top.get("format", top.get("type")) for top in tops}
        self.fields = {name for model in models for name in model["properties"]}
        self.brackets = "{" * bool(self._objects or anything) + "[" * bool(lists or anything)
        self.scalars = len(tops) > len(self._objects) + len(lists)
        self.free_text = any(
            x.get("type", "string") == "string" and x.get("format") not in _FIXED_FORMATS for x in unfixed
        )
        # In a union, a wrapper's name could say one member while pydantic picks another.
        titles = [_squeezed(model.get("title", "data")) for model in models if len(models) == 1]
        self._wrappers = {*_WRAPPERS, *titles, *(f"{title}s" for title in titles)}

    def _members(self, part: Any, seen: tuple[str, ...] = ()) -> list[Schema]:
        """The members of a union, with references followed."""
        if not isinstance(part, dict):
            return [{}]
        if name := part.get("$ref", "").rpartition("/")[2]:
            return [] if name in seen else self._members(self.schema.get("$defs", {}).get(name), (*seen, name))
        union = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
        return [member for branch in union for member in self._members(branch, seen)] if union else [part]

    def is_echo(self, data: Any) -> bool:
        """Whether ``data`` is the schema that was sent, perhaps shortened."""
        if not isinstance(data, dict) or not data:
            return False
        described = data.get("properties")
        if data.get("type") == "object" and isinstance(described, dict) and "properties" not in self.fields:
            names = {name for name, about in described.items() if isinstance(about, dict)}
            if names and names <= self.fields:
                return True
        return data == self.schema

    def is_wrapper(self, name: str) -> bool:
        """Whether a key or a tag only says "here is the answer"."""
        return _squeezed(name) in self._wrappers

    def mistaken(self, candidate: Candidate) -> Misfit | None:
        """Why a value that pydantic accepts is not what the agent meant, if the value itself shows that."""
        data, kinds = candidate.data, self._kinds - {"null"}
        if isinstance(data, dict) and self.fields & data.keys():
            if data.keys() == {"name", "arguments"} and "arguments" not in self.fields and len(self._objects) == 1:
                return Misfit("the answer is a tool call, in place of a value")
            for key, inner in data.items():
                shares = isinstance(inner, dict) and key not in self.fields and self.fields & inner.keys()
                if shares and self.is_wrapper(key) and any(inner[name] != data.get(name) for name in shares):
                    return Ambiguous(f'the answer gives its fields also inside "{one_line(key, 100)}", and they differ')
        elif isinstance(data, bool):
            if kinds <= {"integer", "number"}:
                return Misfit("the answer is true or false, not a number")
        elif kinds == {"integer"} and re.fullmatch(r"-?[1-9]\d{0,2}\.000", candidate.text):
            return Ambiguous('the answer ends in ".000", which may mean a thousand times as much')
        elif kinds <= {"date", "date-time"} and re.fullmatch(r'"?-?\d{1,8}(?:\.\d*)?"?', candidate.text):
            return Misfit("the answer is a number, not a date")  # pydantic takes 2026 for seconds since 1970.
        return None

    def unwrapped(self, candidate: Candidate) -> Candidate | None:
        """The value inside ``{"Review": ...}`` or ``{"result": ...}``."""
        outer = candidate.data
        if not isinstance(outer, dict) or len(outer) != 1 or outer.keys() & candidate.repeated:
            return None
        ((key, data),) = outer.items()
        start = _FIRST_KEY.match(candidate.text)
        if not start or not self.is_wrapper(key) or (self._objects and key in self.fields):
            return None
        return candidate._replace(text=candidate.text[start.end() : -1].strip(), data=data)

    def strangers(self, data: Any, plain: Any) -> set[int]:
        """The positions of the objects in ``data`` that share no field with what the type made of them."""
        kinds = [x for x in (self._items if isinstance(data, list) else self._objects) if x.get("type") == "object"]
        if not kinds or not all(kind.get("properties") for kind in kinds):
            return set()  # The type takes any object, or none.
        return {
            index
            for index, (own, made) in enumerate(zip(listed(data), listed(plain), strict=False))
            if isinstance(own, dict) and own and isinstance(made, dict) and self.fields.isdisjoint(own.keys() & made)
        }

    def no_field_shared(self) -> Misfit:
        names = one_line(", ".join(sorted(self.fields)))
        return Misfit(f"the answer does not fit output_type: an object in it has none of the fields {names}")

    def is_attempt(self, candidate: Candidate) -> bool:
        """Whether a candidate that cannot be read was meant to be of this type."""
        if not candidate.fault:
            first = next(iter(listed(candidate.data)), None)
            return isinstance(first, dict) and bool(first) and first.keys() <= self.fields
        if candidate.sketch:
            return False
        if not self.fields:
            return candidate.text[0] in self.brackets and candidate.place is not Place.INLINE
        if candidate.cut_off and ":" not in candidate.text:  # It ends before its first key does.
            return candidate.text[0] in self.brackets
        return bool(re.search(rf"""(?<!\w)(?:{"|".join(map(re.escape, self.fields))})\\?["'”]?\s*+:""", candidate.text))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _squeezed(name: str) -> str:
    """A name without what tells ``risk_review`` from ``RiskReview``."""
    return re.sub(r"[\s_-]", "", name).casefold()
