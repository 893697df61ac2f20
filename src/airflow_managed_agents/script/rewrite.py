"""
Rewrites a script, line for line, so that its calls know their line and none can go unawaited.

Monty hands a host function's call over at once, awaited or not. So a tool is an ``async def`` inside the
sandbox, and, as in Python, nothing is sent until it is awaited. Each call that may make a coroutine is wrapped
to count it until it starts. The wrapper is named after its line, so even its ``repr`` in a prompt gives it away.
"""

import ast
import builtins
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from airflow_managed_agents.script.analysis import analyse
from airflow_managed_agents.script.source import Script

#: A script cannot define exception classes, so ours are two built-in ones that a sandbox has no other use for.
STAND_INS: dict[str, type[OSError]] = {"AgentRejected": IsADirectoryError, "AgentFailed": NotADirectoryError}
ASK = "_wf_ask"
ASK_BATCH = "_wf_ask_batch"
#: Line 0 stands for a tool that was called from a place that is not wrapped, as by ``map``.
UNAWAITED_LINES = "[_wf_line for _wf_line in _wf_open if _wf_open[_wf_line]]"
#: Monty turns what it cannot hand over into its repr, so the result is tested while it is still inside.
CHECK_RESULT = "_wf_check_result()"
#: The line and the exception's type of each task that ended with one.
CRASHED_TASKS = "_wf_crashes()"
STRAY_COROUTINE = re.compile(r"<coroutine (?:object _wf_(?:(?:line_)?(\d+)\w*|tool)>|external_future\()")

_PRELUDE = files(__package__).joinpath("runtime", "prelude.py").read_text("utf-8")
_LINE = """
async def _wf_line_{line}(call):
    _wf_open[{line}] -= 1
    _wf_here[0] = {line}
    return await call
"""
_TOOL = """
def {name}(*args, **kwargs):
    _wf_open[0] += 1
    return _wf_tool({name!r}, args, kwargs)
"""
#: For ``await tool(...)``, which needs no counting, and no coroutine to keep it from being sent too early.
_AWAITED_TOOL = """
def _wf_now_{line}_{name}(*args, **kwargs):
    return _wf_ask({name!r}, {line}, args, kwargs)
"""
#: For a branch of an awaited gather, which needs no counting.
_GATHERED_TOOL = """
async def _wf_{line}_{name}(*args, **kwargs):
    return await _wf_ask({name!r}, {line}, args, kwargs)
"""
#: For ``await gather(*[tool(...) for ...])``. A task for each call would take many times the memory, so the calls
#: are only described until the whole list exists, and are then handed to the host in batches.
_FANNED_OUT_TOOL = """
def _wf_each_{line}_{name}(*args, **kwargs):
    return (*args, *kwargs.values())
"""


class Program(NamedTuple):
    """``prelude`` is fed first, with the variables ``given``, so that ``source`` keeps the script's line numbers."""

    prelude: str
    given: dict[str, Any]
    source: str


class _FanOut(NamedTuple):
    gather: ast.expr
    branches: ast.ListComp
    function: ast.Name
    keywords: tuple[str, ...]


@lru_cache(maxsize=4)
def rewrite(script: Script, tools: tuple[str, ...]) -> Program:
    tree, analysis = script.tree, analyse(script.tree)
    awaited = analysis.awaited()
    unshadowed = analysis.free_names.keys() & tools
    direct = {
        node.func
        for node in awaited
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in unshadowed
    }
    calls = [call for call in _coroutine_calls(tree, tools, awaited) if call.func not in direct]
    wraps: list[tuple[ast.expr, str, str]] = [(node, "_wf_result((", "))") for node in _results(tree)]
    wraps += [(call, f"_wf_track({call.lineno}, _wf_line_{call.lineno}, ", ")") for call in calls]
    wraps += [
        (node, "_wf_name(", ")")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr == "__name__" and isinstance(node.value, ast.Call)
    ]
    wraps += [(call, f"_wf_task({call.lineno}, ", ")") for call in analysis.calls_of("create_task")]
    forms = {
        node.value.func: "now_"
        for node in ast.walk(tree)
        if isinstance(node, ast.Await) and isinstance(node.value, ast.Call)
    }
    for gather, branches, tool, keywords in _fan_outs(tree, awaited.intersection(analysis.calls_of("gather"))):
        if tool in direct:
            forms[tool] = "each_"
            fan_out = f"_wf_fan_out({tool.id!r}, {tool.lineno}, {keywords!r}, "
            wraps += [(gather, "_wf_joined(", ")"), (branches, fan_out, ")")]
    wraps += [(name, f"_wf_{forms.get(name, '')}{name.lineno}_", "") for name in direct]
    lines = sorted({call.lineno for call in calls})
    names = {stand_in.__name__: name for name, stand_in in STAND_INS.items()}
    given = {"_wf_names": names, "_wf_open": dict.fromkeys([0, *lines], 0), **STAND_INS}
    prelude = _PRELUDE + "".join(_LINE.format(line=line) for line in lines)
    prelude += "".join(_TOOL.format(name=name) for name in tools)
    for line, name in sorted({(name.lineno, name.id) for name in direct}):
        prelude += (_AWAITED_TOOL + _GATHERED_TOOL + _FANNED_OUT_TOOL).format(line=line, name=name)
    return Program(prelude, given, _wrap(script, wraps))


def _results(tree: ast.Module) -> Iterator[ast.expr]:
    if isinstance(last := tree.body[-1], ast.Expr):
        yield last.value
    pending: list[ast.AST] = list(tree.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Return) and node.value:
            yield node.value
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            pending.extend(ast.iter_child_nodes(node))


def _fan_outs(tree: ast.Module, gathers: set[ast.expr]) -> Iterator[_FanOut]:
    """Yield each ``gather(*[function(...) for ...])`` whose keywords are written out."""
    for node in gathers - _in_strings(tree):
        match node:
            case ast.Call(_, [ast.Starred(ast.ListComp(ast.Call(ast.Name() as name, _, given)) as branches)], []):
                if len(keywords := tuple(keyword.arg for keyword in given if keyword.arg)) == len(given):
                    yield _FanOut(node, branches, name, keywords)


def _in_strings(tree: ast.Module) -> set[ast.AST]:
    return {inner for node in ast.walk(tree) if isinstance(node, ast.FormattedValue) for inner in ast.walk(node.value)}


def _coroutine_calls(tree: ast.Module, tools: Collection[str], awaited: set[ast.expr]) -> Iterator[ast.Call]:
    nodes = list(ast.walk(tree))
    asynchronous = {node.name for node in nodes if isinstance(node, ast.AsyncFunctionDef)}
    plain = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    plain |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    plain = (plain | set(dir(builtins))) - asynchronous - set(tools)
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in plain:
                pass
            case ast.Call(func=ast.Name(id=name)) if name in asynchronous and node in awaited:
                pass
            case ast.Call(func=ast.Attribute(attr=name)) if name not in asynchronous or node in awaited:
                pass
            case ast.Call():
                yield node


def _wrap(script: Script, wraps: list[tuple[ast.expr, str, str]]) -> str:
    """Put text before and after each node. Of two wraps of one node, the earlier is the outer."""
    lines = [line.encode() for line in script.source.split("\n")]
    in_strings = _in_strings(script.tree)
    insertions: list[tuple[int, int, tuple[int, ...], str]] = []
    for rank, (node, before, after) in enumerate(wraps):
        start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        if node in in_strings and not _stands_at(node, lines):
            continue
        insertions.append((*start, (1, -end[0], -end[1], rank), before))
        insertions.append((*end, (0, -start[0], -start[1], -rank), after))
    for number, column, _, text in sorted(insertions, reverse=True):
        line = lines[number - 1]
        lines[number - 1] = line[:column] + text.encode() + line[column:]
    return b"\n".join(lines).decode()


def _stands_at(node: ast.expr, lines: list[bytes]) -> bool:
    """Whether a node in an f-string is safe to wrap: Python 3.11 can misplace it, and ``{x=}`` prints it."""
    if node.lineno != node.end_lineno or node.lineno > len(lines):
        return False
    line = lines[node.lineno - 1]
    if re.search(rb"=\s*[}!:]", line):
        return False
    try:
        return ast.dump(ast.parse(line[node.col_offset : node.end_col_offset], mode="eval").body) == ast.dump(node)
    except (SyntaxError, ValueError):
        return False
