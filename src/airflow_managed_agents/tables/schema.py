"""What a row's type asks for, as JSON Schema with a few more words."""

import operator
import sys
import types
import typing
from collections.abc import Iterator
from functools import reduce
from typing import Any

import typing_extensions
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]


class _Generator(GenerateJsonSchema):
    """Adds the format ``decimal``, a field's ``aliases``, and ``raw`` where a validator wants the value as it is."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": "number", "format": "decimal"}

    def function_before_schema(self, schema: Any) -> Schema:
        return {**self.generate_inner(schema["schema"]), "raw": True}

    function_wrap_schema = function_before_schema

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def model_field_schema(self, schema: Any) -> Schema:
        alias = schema.get("validation_alias") or []
        paths = [[alias]] if isinstance(alias, str) else [path for path in alias if isinstance(path, list)]
        return {**self.generate_inner(schema["schema"]), "aliases": [path[0] for path in paths if len(path) == 1]}

    dataclass_field_schema = typed_dict_field_schema = model_field_schema


def schema_of(adapter: TypeAdapter[Any]) -> tuple[Schema, Schema]:
    """Return the type's own schema, and the definitions that it refers to."""
    schema = adapter.json_schema(by_alias=False, schema_generator=_Generator, ref_template="{model}")
    definitions = schema.get("$defs", {})
    return definitions.get(schema.get("$ref"), schema), definitions


def choices(schema: Schema, definitions: Schema) -> Iterator[Schema]:
    """Yield each member of a union, or else the schema itself, with references followed."""
    if "$ref" in schema:
        yield from choices(definitions[schema["$ref"]], definitions)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from ({**one, "raw": True} if member.get("raw") else one for one in choices(member, definitions))
    else:
        yield schema


def for_pydantic(hint: Any, around: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, pydantic refuses ``typing.TypedDict``. Return the hint with the one that it takes."""
    if sys.version_info >= (3, 12) or hint in around:
        return hint
    if typing_extensions.is_typeddict(hint):
        hints = typing_extensions.get_type_hints(hint, include_extras=True)
        fields = {name: for_pydantic(field, (*around, hint)) for name, field in hints.items()}
        if not typing.is_typeddict(hint) and fields == hints:
            return hint
        for name in hint.__optional_keys__:
            if typing.get_origin(fields[name]) not in (typing.Required, typing.NotRequired):
                fields[name] = typing.NotRequired[fields[name]]
        copy = typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[misc]
        copy.__pydantic_config__ = getattr(hint, "__pydantic_config__", {})  # type: ignore[attr-defined]
        return copy
    given = typing.get_args(hint)
    if (arguments := tuple(for_pydantic(argument, around) for argument in given)) == given:
        return hint
    origin = typing.get_origin(hint)
    if origin is types.UnionType:
        return reduce(operator.or_, arguments)
    return origin[arguments if len(arguments) > 1 else arguments[0]]
