"""
Finds what CPython would run and the sandbox cannot, or would run differently. Each finding says what to write instead.
"""

import ast
import builtins
import re
from collections.abc import Iterator
from typing import NamedTuple

from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.script.analysis import MODULES, NATIVE_MODULES, Analysis
from airflow_managed_agents.script.findings import Finding, place_of
from airflow_managed_agents.script.link import stand_in
from airflow_managed_agents.script.rewrite.classes import MARKER_BASES
from airflow_managed_agents.script.rewrite.dataclasses import fields_of, option
from airflow_managed_agents.script.rewrite.enums import is_enum
from airflow_managed_agents.script.scopes import Function, within

#: Monty ignores these, or fails where it should call them.
DUNDERS = {
    **dict.fromkeys(["__bool__", "__len__"], "Test an attribute, or call a method"),
    **dict.fromkeys(["__getattr__", "__getattribute__", "__setattr__", "__get__", "__set__"], "Use a dict"),
    **dict.fromkeys(["__iadd__", "__isub__", "__imul__", "__ior__", "__await__", "__missing__"], "Call a method"),
    "_generate_next_value_": "Write the values out",
    "__format__": "Define __str__",
    "__ne__": "Define __eq__ alone",
}
#: Attributes of built-in types that have no stand-in.
ATTRIBUTES = {
    **dict.fromkeys(["__dict__", "__annotations__"], "Name the fields, or use dataclasses.asdict"),
    **dict.fromkeys(["__notes__", "__traceback__", "with_traceback"], "Raise a new exception from this one"),
    **dict.fromkeys(["call_at", "call_later", "call_soon", "run_in_executor"], "Use a task that sleeps"),
    **dict.fromkeys(["bit_count", "from_bytes", "to_bytes"], "Go through a hex or binary string"),
    "__qualname__": "Use __name__",
    **dict.fromkeys(["ctime", "timetuple", "utctimetuple"], "Use strftime"),
    **dict.fromkeys(["numerator", "denominator"], "Use as_integer_ratio()"),
    **dict.fromkeys(["relative_to", "is_relative_to", "parents"], "Use the path's parts"),
    "reschedule": "Start another timeout",
}
#: For each function, the keywords that it lacks.
KEYWORDS = {
    "dataclasses.dataclass": dict.fromkeys(["kw_only", "unsafe_hash"], "Leave it out"),
    "dataclasses.field": dict.fromkeys(["hash", "kw_only", "metadata"], "Leave it out"),
    "json.dumps": {"cls": "Use default="},
    "json.loads": {"cls": "Use object_hook=", "strict": "Replace the control characters first"},
    **{
        f"textwrap.{name}": dict.fromkeys(
            ["drop_whitespace", "expand_tabs", "fix_sentence_endings", "replace_whitespace", "tabsize"], "Leave it out"
        )
        for name in ("fill", "shorten", "wrap")
    },
}
_INSTEAD = {
    "builtins.open": "Pass the data in inputs, or read it in a tool",
    "builtins.vars": "Use dataclasses.asdict",
    "collections.ChainMap": "Merge the dicts with |",
    "collections.OrderedDict": "A dict keeps its order",
    "contextlib.asynccontextmanager": "Write a class with __aenter__ and __aexit__",
    "contextlib.contextmanager": "Write a class with __enter__ and __exit__",
    "os.environ": "Pass the value in inputs",
    "os.getenv": "Pass the value in inputs",
    "sys.exit": "Use return at the top level, or raise",
    "pydantic": "Give the toolset an output_type, or use dataclasses",
    "traceback": "Use repr(error)",
}
_CODECS = re.compile(r"(?i)(us-)?ascii|utf[-_]?(8|(16|32)([-_]?[bl]e)?)")
#: These exist, and are denied when they are called.
_DENIED = ("builtins.open", "os.environ", "os.getenv")
_ELSEWHERE = "Do that work in a tool, or in another task"


class Probe(NamedTuple):
    """A finding that holds if the sandbox cannot run ``snippet``."""

    snippet: str
    finding: Finding


def lacks(script: Analysis) -> Iterator[Finding]:
    for node in script.nodes:
        if isinstance(node, ast.expr | ast.stmt):
            for what, instead in _lacks_in(script, node):
                if not script.is_guarded(node):
                    yield _lack(script, node, f"The sandbox has no {what}. {instead}.")


def probes(script: Analysis) -> Iterator[Probe]:
    """Yield a test for each module, module member and built-in name that the script needs and has no stand-in for."""
    for node in script.nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found = [probe for alias in node.names if (probe := _import_probe(script, node, alias))]
        elif isinstance(node, ast.expr) and node in script.origins:
            found = list(_member_probes(script, node))
        else:
            continue
        if found and not script.is_guarded(node):
            yield from (Probe(snippet, _lack(script, node, message)) for snippet, message in found)


def _lack(script: Analysis, node: ast.expr | ast.stmt, message: str) -> Finding:
    return Finding(node.lineno, message, script.will_run(node), place_of(node))


def _import_probe(script: Analysis, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> tuple[str, str] | None:
    module = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
    origin = script.imported(alias)
    if (
        module == "__future__"
        or (alias.name == "*" and module in MODULES)
        or script.is_for_types(alias)
        or origin in MARKER_BASES
    ):
        return None
    if module.startswith("airflow_managed_agents"):
        return "raise ImportError", "AgentRejected and AgentFailed are always defined in a script. Remove this import."
    if module.partition(".")[0] not in MODULES:
        instead = _INSTEAD.get(module, _ELSEWHERE)
        return f"import {module}", f"The sandbox has no module {module!r}. It has {', '.join(MODULES)}. {instead}."
    if isinstance(node, ast.ImportFrom):
        return _member_probe(origin)
    return None if module in MODULES else (f"import {module}", f"The sandbox has no module {module!r}. {_ELSEWHERE}.")


def _member_probes(script: Analysis, node: ast.expr) -> Iterator[tuple[str, str]]:
    module, _, name = (origin := script.origins[node]).partition(".")
    if module == "builtins":
        is_real = hasattr(builtins, name) and name not in (*EXCEPTION_NAMES, "super")
    else:
        is_real = isinstance(node, ast.Attribute) and script.origins[node.value] == module and module in MODULES
    if is_real and origin not in MARKER_BASES and (probe := _member_probe(origin)):
        yield probe


def _member_probe(origin: str) -> tuple[str, str] | None:
    module, _, name = origin.rpartition(".")
    if stand_in(origin):
        return None
    instead = _INSTEAD.get(origin, _ELSEWHERE)
    if module == "builtins":
        snippet, message = f"{name}\nNone", f"The sandbox has no built-in {name}. {instead}."
    else:
        snippet, message = f"from {module} import {name}", f"The sandbox's {module} module has no {name}. {instead}."
    return "raise ImportError" if origin in _DENIED else snippet, message


def _lacks_in(script: Analysis, node: ast.expr | ast.stmt) -> Iterator[tuple[str, str]]:
    """Yield what is lacking, and what to write instead."""
    match node:
        case ast.ClassDef():
            yield from _lacks_in_class(script, node)
        case ast.Attribute(attr=name) if name in ATTRIBUTES and name not in script.own_attributes:
            yield f"attribute {name}", ATTRIBUTES[name]
        case ast.Name() if script.origins.get(node) in {*MODULES} - NATIVE_MODULES:
            if not isinstance(script.parents[node], ast.Attribute):
                yield f"{node.id} module as a value", "Use its members"
        case ast.Name() if script.origins.get(node) == "builtins.super":
            if not (script.is_called(node) and isinstance(script.parents[script.parents[node]], ast.Attribute)):
                yield "super() as a value", "Call super().method(...)"
        case ast.Assign([ast.Attribute(owner)]) | ast.AugAssign(ast.Attribute(owner)) if script.only(
            owner, Function, decorated=True
        ):
            yield "attributes on a function", "Keep the value in a dict"
        case ast.Call(ast.Attribute(attr="encode" | "decode"), [ast.Constant(str(name)), *_]) if not _CODECS.fullmatch(
            name
        ):
            yield f"{name} codec", "Use UTF-8"
        case ast.Call(function, keywords=keywords) if script.origins.get(function) == "builtins.print":
            if any(k.arg == "file" and not script.origins.get(k.value, "").startswith("sys.") for k in keywords):
                yield "print to a file", "Use its write method"
        case ast.Call(function, keywords=keywords) if lacking := KEYWORDS.get(script.origins.get(function, "")):
            for name in (keyword.arg for keyword in keywords if keyword.arg in lacking):
                yield f"{name}= in {ast.unparse(function)}", lacking[name]
        case ast.Call(function, [_, _, *_]) if script.origins.get(function, "").startswith("enum."):
            yield "enum that is made by a call", "Write a class"
        case ast.Delete(targets) if any(isinstance(target, ast.Attribute) for target in targets):
            yield "del of an attribute", "Set it to None"
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            yield from _lacks_in_generator(script, node)


def _lacks_in_class(script: Analysis, node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for base in node.bases:
        origin = script.origins.get(base, "")
        if (
            origin.startswith(("builtins.", "collections."))
            and origin != "builtins.object"
            and not is_enum(script, node)
        ):
            if origin.removeprefix("builtins.") not in EXCEPTION_NAMES and not script.is_builtin_exception(base):
                yield f"subclass of {ast.unparse(base)}", "Keep one in an attribute"
        elif origin == "typing.NamedTuple" and any(isinstance(each, Function) for each in node.body):
            yield "NamedTuple with methods", "Use a dataclass"
    takes = [option(field.value, "init") is not False for field in fields_of(node)]
    if takes != sorted(takes, reverse=True):
        yield "init=False before another field", "Move that field to the end"
    if is_enum(script, node) and "__init__" in script.locals_of(node):
        yield "enum with __init__", "Read the parts of its value in a property"
    if any(keyword.arg == "metaclass" for keyword in node.keywords):
        yield "metaclass", "Leave it out"
    for name in script.locals_of(node):
        if name in DUNDERS:
            yield f"support for {name}", DUNDERS[name]
    for decorator in (each for method in node.body if isinstance(method, Function) for each in method.decorator_list):
        origin = script.origins.get(getattr(decorator, "func", decorator), "")
        if getattr(decorator, "attr", None) in ("setter", "deleter"):
            yield f"@{ast.unparse(decorator)}", "Write a method that sets it"
        elif origin in ("functools.cache", "functools.lru_cache"):
            yield f"@{ast.unparse(decorator)} on a method", "Cache a plain function"


def _lacks_in_generator(script: Analysis, function: Function) -> Iterator[tuple[str, str]]:
    for node in (inner for statement in function.body for inner in within(statement)):
        if not isinstance(node, ast.Yield | ast.YieldFrom):
            continue
        above = script.parents[node]
        while isinstance(above, ast.Expr | ast.If | ast.For | ast.AsyncFor | ast.While):
            above = script.parents[above]
        if above is not function or not isinstance(script.parents[node], ast.Expr):
            instead = "Make it a statement outside try, with and match, or return a list"
            yield f"yield in the place where line {node.lineno} has it", instead
