"""
Turns a script into one that Monty runs as CPython would run the original.

Each step changes the syntax tree, and calls on ``runtime/`` by linked names (see ``link.py``). A new node takes the line of
the one that it replaces, so errors point at the author's lines.
"""

import ast
import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.findings import Finding
from airflow_managed_agents.script.link import link, linked_names
from airflow_managed_agents.script.methods import METHODS
from airflow_managed_agents.script.rewrite.calls import Calls
from airflow_managed_agents.script.rewrite.classes import Classes
from airflow_managed_agents.script.rewrite.comprehensions import Comprehensions
from airflow_managed_agents.script.rewrite.errors import Errors
from airflow_managed_agents.script.rewrite.generators import Generators
from airflow_managed_agents.script.rewrite.names import Names
from airflow_managed_agents.script.rewrite.statements import Statements
from airflow_managed_agents.script.rewrite.step import Refusals
from airflow_managed_agents.script.rewrite.strings import Strings
from airflow_managed_agents.script.source import Script

#: What the host calls once the script has ended.
_ENDING = [f"_wf_ending_{name}" for name in ("unawaited_lines", "crashed_tasks", "check_result", "converted_result")]


@dataclass(frozen=True)
class Program:
    """``prelude`` is fed first, with the variables ``given``."""

    prelude: str
    given: dict[str, Any]
    source: str
    #: It may have timeouts, and may cancel calls.
    has_tasks: bool
    _tree: ast.Module

    def authors_line(self, line: int, column: int, end_column: int) -> int:
        """The line of the script that a span of ``source`` comes from. Columns count characters from 0."""
        text = self.source.split("\n")[line - 1]
        start, end = len(text[:column].encode()), len(text[:end_column].encode())
        found = 0
        for made, written in _pairs(self._tree, ast.parse(self.source), line):
            spans = written.end_lineno != line or written.col_offset <= start <= end <= (written.end_col_offset or 0)
            if spans or isinstance(written, ast.stmt):
                found = getattr(made, "lineno", found)
        return found


def _pairs(made: ast.AST, written: ast.AST, line: int) -> list[tuple[ast.AST, Any]]:
    """Each node that was written out on this line, outermost first, with the node that it was written from."""
    found = []
    for one, other in zip(ast.iter_child_nodes(made), ast.iter_child_nodes(written), strict=False):
        first, last = getattr(other, "lineno", line), getattr(other, "end_lineno", line)
        if type(one) is type(other) and first <= line <= last:
            found += [(one, other)] * hasattr(other, "lineno") + _pairs(one, other, line)
    return found


@lru_cache(maxsize=4)
def rewrite(script: Script, tools: frozenset[str], inputs: frozenset[str], lacks: tuple[Finding, ...] = ()) -> Program:
    """:param lacks: The findings at which the script is to end, if it gets there."""
    analysis = Analysis(tree := copy.deepcopy(script.tree), tools | inputs)
    calls = Calls(analysis, tools)
    steps = (Classes, Errors, Comprehensions, Statements, Generators, Names, Strings)
    for step in (Refusals(analysis, lacks), calls, *(step(analysis) for step in steps)):
        step.visit(tree)
    ours = "".join(f"{name} = _wf_errors_{name}\n" for name in EXCEPTION_NAMES if name in analysis.uses)
    definitions = ours + calls.definitions()
    runtime, needed = link([*_ENDING, *linked_names(ast.parse(definitions)), *linked_names(tree)])
    given = {"_wf_host_methods": METHODS} if "_wf_host_methods" in needed else {}
    return Program(f"{runtime}\n{definitions}", given, ast.unparse(tree), analysis.needs_tasks, tree)
