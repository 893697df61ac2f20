"""What Monty's dataclasses lack: inherited fields, an order, and fields that some of their methods leave out."""

import ast
from typing import Any

from airflow_managed_agents.script.analysis import Analysis
from airflow_managed_agents.script.rewrite.step import Step, expression, statements

_EQUALITY = """
def _wf_compared(self):
    return ({compared})
def __eq__(self, other):
    return _wf_python_type(other) is _wf_python_type(self) and self._wf_compared() == other._wf_compared()
"""


def fields_of(node: ast.ClassDef) -> list[ast.AnnAssign]:
    return [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]


def decorator_of(script: Analysis, node: ast.ClassDef) -> ast.expr | None:
    """Its ``@dataclass``, if it has one."""
    found = (d for d in node.decorator_list if script.origins.get(getattr(d, "func", d)) == "dataclasses.dataclass")
    return next(found, None)


def option(call: ast.expr | None, name: str) -> Any:
    """The value of a keyword that is written out as a constant, or ``None``."""
    keywords = call.keywords if isinstance(call, ast.Call) else ()
    return next((getattr(keyword.value, "value", None) for keyword in keywords if keyword.arg == name), None)


class Dataclasses(Step):
    def __init__(self, script: Analysis) -> None:
        super().__init__(script)
        #: For each field, the options that Monty lacks and that were set to False.
        self._left_out: dict[ast.AnnAssign, set[str]] = {}

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        self.generic_visit(node)
        if (decorator := decorator_of(self.script, node)) is None:
            return node
        owners = [*reversed(self._dataclasses_above(node)), node]
        fields = {ast.unparse(field.target): field for owner in owners for field in fields_of(owner)}
        if len(owners) > 1:
            node.body = [*(each for each in node.body if not isinstance(each, ast.AnnAssign)), *fields.values()]
        real = {name: self._options(f) for name, f in fields.items() if "ClassVar" not in ast.unparse(f.annotation)}
        compared = "".join(f"self.{name}, " for name, off in real.items() if "compare" not in off)
        methods = []
        if option(decorator, "order"):
            methods += [f"def _wf_rank(self): return ({compared})"]
        if any("compare" in off for off in real.values()):
            methods += [_EQUALITY.format(compared=compared)]
            methods += [f"def __hash__(self): return _wf_python_hash(({compared}))"] * bool(option(decorator, "frozen"))
        if any("repr" in off for off in real.values()):
            shown = ", ".join(f"{name}={{self.{name}!r}}" for name, off in real.items() if "repr" not in off)
            methods += [f'def __repr__(self): return f"{node.name}({shown})"']
        own = self.script.locals_of(node)
        node.body += [method for method in statements(node, "\n".join(methods)) if method.name not in own]
        if isinstance(decorator, ast.Call):
            decorator.keywords = [keyword for keyword in decorator.keywords if keyword.arg not in ("order", "slots")]
        return node

    def _dataclasses_above(self, node: ast.ClassDef) -> list[ast.ClassDef]:
        """The nearest ones, which hold the fields of their own bases by now."""
        bases = [base for base in map(self.script.class_behind, node.bases) if base and base.lineno < node.lineno]
        return [each for b in bases for each in ([b] if decorator_of(self.script, b) else self._dataclasses_above(b))]

    def _options(self, field: ast.AnnAssign) -> set[str]:
        """Take the options that Monty lacks off a field, and return those that were False."""
        if field not in self._left_out and isinstance(call := field.value, ast.Call):
            ours = ("compare", "init", "repr") if self.script.origins.get(call.func) == "dataclasses.field" else ()
            self._left_out[field] = {name for name in ours if option(call, name) is False}
            call.keywords = [keyword for keyword in call.keywords if keyword.arg not in ours]
            if "init" in self._left_out[field] and not call.keywords:
                field.value = expression(field, "None")
        return self._left_out.get(field, set())
