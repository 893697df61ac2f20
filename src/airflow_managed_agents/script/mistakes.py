"""Finds what would be wrong in CPython too."""

import ast
import asyncio
import builtins
import difflib
from collections.abc import Collection, Iterator, Mapping
from itertools import islice

from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.script.analysis import MODULES, Analysis
from airflow_managed_agents.script.findings import Finding, doubt, never_awaited, place_of
from airflow_managed_agents.script.methods import ATTRIBUTES
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.tools.prompt import Details, PromptTool

_MOST_UNKNOWN_NAMES = 20  # Each is compared with every known name.
_WAITS = {f"asyncio.{name}" for name in ("gather", "sleep", "wait", "wait_for")}


def mistakes(script: Analysis, tools: Mapping[str, Tool], known: Collection[str]) -> Iterator[Finding]:
    """``known`` holds every name that the script is given: tools, withheld ones too, and inputs."""
    yield from islice(_unknown_names(script, known), _MOST_UNKNOWN_NAMES)
    for node in script.nodes:
        if isinstance(node, ast.Call):
            yield from (Finding(node.lineno, text, script.will_run(node)) for text in _in_call(script, node, tools))
    yield from _fields_as_attributes(script, tools)
    if _looks_like_a_result(script, last := script.tree.body[-1]) and not isinstance(last, ast.Expr):
        message = "The script's result is None, since its last statement is no expression. End with the value."
        yield doubt(last.lineno, message)


def may_have_key(call: ast.Call) -> bool:
    return any(keyword.arg in ("key", None) for keyword in call.keywords)


def missing_keys(script: Analysis, tools: Mapping[str, Tool], *, in_table: bool) -> Iterator[Finding]:
    for node in script.nodes:
        match node:
            case ast.Call(ast.Name(name)) if name in tools and not script.bindings(node.func):
                if not may_have_key(node) and (why := tools[name].why_a_key(in_table=in_table)):
                    yield Finding(node.lineno, f"TypeError: {name}: {why}.")


def field_as_attribute(name: str) -> str:
    return f'AttributeError: a dict has no attribute {name!r}. A typed answer is a dict too: write ["{name}"].'


def _unknown_names(script: Analysis, known: Collection[str]) -> Iterator[Finding]:
    if "*" in script.bound_names or "exec" in script.uses:
        return
    for name, uses in script.free_names.items():
        if name in known or name in EXCEPTION_NAMES or hasattr(builtins, name) or name == "__file__":
            continue
        if name in MODULES:
            hint = f"Add `import {name}`."
        elif name in script.bound_names:
            hint = "It is set only inside another function or a comprehension."
        elif close := difflib.get_close_matches(name, [*known, *EXCEPTION_NAMES, *script.bound_names], 1):
            hint = f"Did you mean {close[0]!r}?"
        else:
            hint = f"The script's tools and inputs are: {', '.join(sorted(known)) or 'none'}."
        if unguarded := [use for use in uses if not script.is_guarded(use)]:
            use = next(filter(script.will_run, unguarded), unguarded[0])
            yield Finding(use.lineno, f"NameError: name {name!r} is not defined. {hint}", script.will_run(use))


def _in_call(script: Analysis, call: ast.Call, tools: Mapping[str, Tool]) -> Iterator[str]:
    function = call.func
    tool = tools.get(function.id) if isinstance(function, ast.Name) and not script.bindings(function) else None
    if tool and (problem := _wrong_arguments(call, tool)):
        yield f"TypeError: {tool.name}{tool.signature}: {problem}."
    is_async = script.only(function, ast.AsyncFunctionDef) and not any(
        map(script.is_generator, script.bindings(function))
    )
    if (tool or is_async or script.origins.get(function) in _WAITS) and _is_dropped(script, call):
        yield never_awaited(f"{ast.unparse(function)}(...)")


def _is_dropped(script: Analysis, call: ast.Call) -> bool:
    def treats_as_value(node: ast.expr) -> bool:
        """Whether this is a place where a coroutine can only be a mistake."""
        parent = script.parents[node]
        if isinstance(parent, ast.Attribute):
            return not hasattr(asyncio.Future, parent.attr)
        return isinstance(parent, ast.Expr | ast.FormattedValue | ast.BinOp | ast.Subscript)

    match parent := script.parents[call]:
        case ast.Assign(targets=[ast.Name() as name]):
            return all(map(treats_as_value, script.reads(name)))
        case ast.Return():
            return parent in script.tree.body
    return treats_as_value(call)


def _fields_as_attributes(script: Analysis, tools: Mapping[str, Tool]) -> Iterator[Finding]:
    """A script's world is closed, so a field's name that nothing in it has as an attribute can only be a key."""
    used = script.free_names
    fields = {name for tool in tools.values() if tool.name in used for name in _property_names(tool.returns)}
    if any(isinstance(node, ast.keyword) and node.arg == "details" for node in script.nodes):
        fields |= {*Details.__annotations__, "url"}
    fields -= script.own_attributes
    for node in script.nodes:
        if not isinstance(node, ast.Attribute) or node.attr not in fields or node in script.origins:
            continue
        if script.is_guarded(node) or script.only(node.value, ast.ExceptHandler):
            continue
        if node.attr not in ATTRIBUTES:  # A handler would turn this into a row without a result.
            yield Finding(node.lineno, field_as_attribute(node.attr), script.will_run(node), place_of(node))
        elif not script.is_called(node):
            message = f'If .{node.attr} is meant for a typed answer, which is a dict, write ["{node.attr}"].'
            yield doubt(node.lineno, message)


def _property_names(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from properties if isinstance(properties := schema.get("properties"), dict) else ()
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _property_names(part)


def _endings(statement: ast.stmt) -> list[ast.stmt]:
    """The last statement of each of its branches."""
    match statement:
        case ast.If():
            branches = [statement.body, statement.orelse]
        case ast.Try():
            branches = [statement.orelse or statement.body, *(handler.body for handler in statement.handlers)]
        case ast.With() | ast.AsyncWith():
            branches = [statement.body]
        case _:
            return [statement]
    return [ending for branch in branches if branch for ending in _endings(branch[-1])]


def _looks_like_a_result(script: Analysis, statement: ast.stmt) -> bool:
    endings = _endings(statement)
    values = [ending.value for ending in endings if isinstance(ending, ast.Expr)]
    # A call may be there for its effect, unless each of several branches ends in one that is awaited.
    return (
        any(isinstance(ending, ast.Assign | ast.AnnAssign) for ending in endings)
        or any(not isinstance(value, ast.Call | ast.Await) for value in values)
        or not set(values).isdisjoint(script.calls_of("asyncio.run"))
        or sum(isinstance(value, ast.Await) for value in values) == len(endings) > 1
    )


def _wrong_arguments(call: ast.Call, tool: Tool) -> str | None:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    positional = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    whole = len(keywords) == len(call.keywords) and len(positional) == len(call.args)
    try:
        tool.signature.bind_partial(*positional, **keywords)
        if whole:
            tool.signature.bind(*positional, **keywords)
    except TypeError as error:
        return str(error)
    try:
        args = tuple(map(ast.literal_eval, positional))
        kwargs = {name: ast.literal_eval(value) for name, value in keywords.items()}
    except (ValueError, TypeError, RecursionError):
        if not isinstance(tool, PromptTool):
            return None
        # Some arguments are refused whatever they hold.
        args, kwargs = ("a prompt",), {}
        if isinstance(name := keywords.get("conversation"), ast.Constant | ast.JoinedStr):
            kwargs["conversation"] = getattr(name, "value", "a name")
        if isinstance(files := keywords.get("files"), ast.List) and not all(
            isinstance(f, ast.Starred) for f in files.elts
        ):
            kwargs["files"] = ["https://a/file"]
    try:
        if whole:
            tool.bind(args, kwargs)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
