"""
Turns a script into one that Monty runs as CPython would run the original.

Each step changes the syntax tree, and calls on ``runtime/`` by linked names (see ``link.py``). A new node takes the
line of the one that it replaces, so errors point at the author's lines.
"""

import ast
from collections.abc import Iterable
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
from airflow_managed_agents.script.rewrite.dataclasses import Dataclasses
from airflow_managed_agents.script.rewrite.enums import Enums
from airflow_managed_agents.script.rewrite.errors import Errors
from airflow_managed_agents.script.rewrite.generators import Generators
from airflow_managed_agents.script.rewrite.names import Names
from airflow_managed_agents.script.rewrite.ordering import Ordering
from airflow_managed_agents.script.rewrite.statements import Statements
from airflow_managed_agents.script.rewrite.step import Refusals
from airflow_managed_agents.script.rewrite.strings import Strings
from airflow_managed_agents.script.source import Script, parse

#: Of every rewritten script. A check that must not run it puts a ``raise`` there.
FIRST_LINE = "pass"
#: What the host calls once the script has ended.
_ENDING = ["_wf_ending_loose_ends", "_wf_ending_next_piece"]


@dataclass(frozen=True)
class Program:
    """``prelude`` is fed first, with the variables ``given``."""

    script: Script
    prelude: str
    given: dict[str, Any]
    source: str
    #: It may have timeouts, and may cancel calls.
    has_tasks: bool
    _tree: ast.Module

    def authors_lines(self, spans: list[tuple[int, int, int]]) -> list[int]:
        """The script's line for each span of ``source``, which is a line and two columns, in characters from 0."""
        lines, written, found = self.source.split("\n"), ast.parse(self.source), dict.fromkeys(spans, 0)
        for span in found:
            line, text = span[0], lines[span[0] - 1]
            start, end = (len(text[:column].encode()) for column in span[1:])
            for made, node in _pairs(self._tree, written, line):
                if isinstance(node, ast.stmt) or node.col_offset <= start <= end <= node.end_col_offset:
                    found[span] = getattr(made, "lineno", found[span])
        return [found[span] for span in spans]


def _pairs(made: ast.AST, written: ast.AST, line: int) -> list[tuple[ast.AST, Any]]:
    """Each node that was written out on this line, outermost first, with the node that it was written from."""
    found = []
    for one, other in zip(ast.iter_child_nodes(made), ast.iter_child_nodes(written), strict=False):
        first, last = getattr(other, "lineno", line), getattr(other, "end_lineno", line)
        if type(one) is type(other) and first <= line <= last:
            found += [(one, other)] * hasattr(other, "lineno") + _pairs(one, other, line)
    return found


def rewrite(script: Script, tools: Iterable[str], inputs: Iterable[str], findings: Iterable[Finding]) -> Program:
    """The script is to end at each of the findings that is a lack, if it gets there."""
    return _rewrite(script, frozenset(tools), frozenset(inputs), tuple(each for each in findings if each.lack))


@lru_cache(maxsize=16)
def _rewrite(script: Script, tools: frozenset[str], inputs: frozenset[str], lacks: tuple[Finding, ...]) -> Program:
    analysis = Analysis(tree := parse(script.source), tools | inputs)
    calls = Calls(analysis, tools)
    steps = (Ordering, Dataclasses, Enums, Classes, Errors, Comprehensions, Statements, Generators, Names, Strings)
    for step in (Refusals(analysis, lacks), calls, *(step(analysis) for step in steps)):
        step.visit(tree)
    tree.body[:0] = ast.parse(FIRST_LINE).body
    ours = "".join(f"{name} = _wf_errors_{name}\n" for name in EXCEPTION_NAMES if name in analysis.uses)
    definitions = ours + calls.definitions()
    runtime, needed = link([*_ENDING, *linked_names(ast.parse(definitions)), *linked_names(tree)])
    given = {"_wf_host_methods": METHODS} if "_wf_host_methods" in needed else {}
    return Program(script, f"{runtime}\n{definitions}", given, ast.unparse(tree), analysis.needs_tasks, tree)
