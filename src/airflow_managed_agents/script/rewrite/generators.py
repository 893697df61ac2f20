"""
A generator function becomes a state machine.

Its body is cut at each ``yield`` into numbered blocks, which an inner function runs from where it last stopped. The
variables stay in the outer function, so they live on between calls.
"""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from airflow_managed_agents.script.analysis import has_yield
from airflow_managed_agents.script.rewrite.step import Step, statements
from airflow_managed_agents.script.scopes import Function, Scopes, within

_MACHINE = """
{assigned} = None
_wf_block = 0
{keyword} _wf_resume():
    nonlocal {shared}
    DECLARATIONS
    while True:
        BLOCKS
return _wf_iterators_{kind}(_wf_resume)
"""
_FOR = """
{iterator} = _wf_python_iter(ITEMS)
while ({item} := _wf_python_next({iterator}, {iterator})) is not {iterator}:
    TARGET = {item}
    BODY
"""


class _Loop(NamedTuple):
    """The blocks that ``continue`` and ``break`` go to."""

    head: int
    after: int


class Generators(Step):
    def visit_FunctionDef(self, node: Function) -> Any:
        if not self.script.is_generator(self.generic_visit(node)):
            return node
        declarations = [n for each in node.body for n in within(each) if isinstance(n, ast.Global | ast.Nonlocal)]
        machine = _Machine(self.temporary)
        machine.add([*node.body, *statements(node, "return")], None)
        node.body = [*declarations, *(statement for block in machine.blocks for statement in block)]
        shared = Scopes(ast.Module([node], [])).locals_of(node)
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        is_async = isinstance(node, ast.AsyncFunctionDef)
        template = _MACHINE.format(
            assigned=" = ".join(["_wf_block", *(name for name in shared if name not in parameters)]),
            shared=", ".join(dict.fromkeys(["_wf_block", *shared])),
            keyword="async def" if is_async else "def",
            kind="AsyncGenerator" if is_async else "Generator",
        )
        blocks = [
            statements(node, f"if _wf_block == {n}: BLOCK", BLOCK=block)[0] for n, block in enumerate(machine.blocks)
        ]
        [plain] = statements(node, f"def {node.name}(): pass")
        plain.args, plain.decorator_list = node.args, node.decorator_list
        plain.body = statements(node, template, DECLARATIONS=declarations, BLOCKS=blocks)
        return plain

    visit_AsyncFunctionDef = visit_FunctionDef


class _Machine:
    def __init__(self, temporary: Callable[[], str]) -> None:
        self._temporary = temporary
        self.blocks: list[list[ast.stmt]] = [[]]
        self._current = 0

    def add(self, body: list[ast.stmt], loop: _Loop | None) -> None:
        for statement in body:
            if has_yield(statement):
                self._cut(statement, loop)
            else:
                self.blocks[self._current] += _Exits(loop).visit(ast.Module([statement], [])).body

    def _cut(self, node: ast.stmt, loop: _Loop | None) -> None:
        match node:
            case ast.Expr(ast.Yield(value)):
                after = self._new()
                self._end(statements(node, f"_wf_block = {after}; return (VALUE,)", VALUE=value), after)
            case ast.Expr(ast.YieldFrom(items)):
                item = self._temporary()
                self.add(statements(node, f"for {item} in ITEMS: yield {item}", ITEMS=items), loop)
            case ast.For(target, items, body, otherwise):
                template = _FOR.format(iterator=self._temporary(), item=self._temporary())
                made = statements(node, template, ITEMS=items, TARGET=target, BODY=body)
                made[-1].orelse = otherwise
                self.add(made, loop)
            case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                head, yes, no, after = (self._new() for _ in range(4))
                repeats = isinstance(node, ast.While)
                self._end(_jump(node, head), head)
                self._end(statements(node, f"_wf_block = {yes} if TEST else {no}; continue", TEST=test), yes)
                self.add(body, _Loop(head, after) if repeats else loop)
                self._end(_jump(node, head if repeats else after), no)
                self.add(otherwise, loop)
                self._end(_jump(node, after), after)
            case _:  # Monty's parser refuses it.
                self.blocks[self._current].append(node)

    def _new(self) -> int:
        self.blocks.append([])
        return len(self.blocks) - 1

    def _end(self, ending: list[ast.stmt], following: int) -> None:
        self.blocks[self._current] += ending
        self._current = following


def _jump(at: ast.stmt, block: int) -> list[ast.stmt]:
    return statements(at, f"_wf_block = {block}; continue")


class _Exits(ast.NodeTransformer):
    """Fits a statement that has no ``yield`` into the machine."""

    def __init__(self, loop: _Loop | None) -> None:
        self._loop = loop

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Break() | ast.Continue() if self._loop:
                return _jump(node, self._loop.after if isinstance(node, ast.Break) else self._loop.head)
            case ast.Return(value):
                return statements(node, "VALUE; return None", VALUE=value)
            case ast.AnnAssign(target, value=value) if value:  # A nonlocal name can have no annotation.
                return statements(node, "TARGET = VALUE", TARGET=target, VALUE=value)
            case ast.AnnAssign() | ast.Global() | ast.Nonlocal():
                return statements(node, "pass")
            case ast.For() | ast.While():
                node.body = _Exits(None).visit(ast.Module(node.body, [])).body
                node.orelse = self.visit(ast.Module(node.orelse, [])).body
                return node
        return node if isinstance(node, Function | ast.ClassDef | ast.expr) else self.generic_visit(node)
