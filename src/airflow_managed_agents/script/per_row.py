"""What is asked of a script that runs once for each row of a table."""

import ast
from collections.abc import Iterator
from typing import TypeGuard

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.findings import Finding, doubt
from airflow_managed_agents.script.source import MAIN

ROW = "row"
ANY_ROW = f"{ROW}: dict[str, Any]"
NAME_IS_TAKEN = f"{ROW!r} is the script's name for its row. Rename the input or tool of that name."
_NO_VALUE = "so every row would be skipped. Give a dict, which is the row's result, or None to skip the row."


def mistakes(script: Analysis) -> Iterator[Finding]:
    for node in script.nodes:
        match node:
            case ast.Attribute(ast.Name("row") as row, name) if not hasattr(dict, name) and _is_the_row(script, row):
                message = f'AttributeError: `{ROW}` is a dict, whatever its row_type. Write {ROW}["{name}"].'
                yield Finding(node.lineno, message, script.will_run(node) and not script.is_guarded(node))
    first, last = script.tree.body[0], script.tree.body[-1]
    is_function = _is_main(first)
    values = [node.value for node in _own(first if is_function else script.tree) if isinstance(node, ast.Return)]
    if is_function and not any(values):
        yield Finding(first.lineno, f"The function returns no value, {_NO_VALUE}")
    elif not (any(values) or isinstance(last, ast.Expr)):
        yield Finding(last.lineno, f"The script's last statement is no expression, {_NO_VALUE}")
    for value in (*values, getattr(last, "value", None) if isinstance(last, ast.Expr) else None):
        if isinstance(value, ast.List | ast.ListComp | ast.Tuple | ast.Set | ast.JoinedStr):
            yield Finding(value.lineno, f"{no_dict('this')}.")
    body = ast.Module(first.body, []) if is_function else script.tree  # type: ignore[attr-defined]
    if not any(isinstance(node, ast.Name) and node.id == ROW for node in ast.walk(body)):
        yield doubt(first.lineno, f"The script does not read `{ROW}`, so it does the same for every row.")


def no_dict(what: str) -> str:
    return f'TypeError: a row\'s result must be a dict or None, not {what}. Wrap it, as in {{"answer": value}}'


def _is_the_row(script: Analysis, name: ast.Name) -> bool:
    """A decorated function has it as a parameter."""
    first = script.tree.body[0]
    parameters = first.args.args if _is_main(first) else []
    return all(binding in parameters for binding in script.bindings(name))


def _is_main(node: ast.stmt) -> TypeGuard[ast.AsyncFunctionDef]:
    return isinstance(node, ast.AsyncFunctionDef) and f"async def {node.name}(" == MAIN


def _own(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes inside it, less those of the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
            yield from _own(child)
