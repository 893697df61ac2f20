"""What can be known of a script from its syntax tree alone."""

import ast
import builtins
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

from airflow_managed_agents.script.link import LIBRARY
from airflow_managed_agents.script.scopes import Function, Scopes, within

#: Monty's own modules. A test compares this list with Monty.
NATIVE_MODULES = frozenset(
    "asyncio base64 binascii bisect collections colorsys copy csv dataclasses datetime decimal fnmatch functools "  # noqa: SIM905
    "hashlib itertools json keyword math os pathlib posixpath random re stat statistics sys time tomllib typing "
    "unicodedata".split()
)
#: What a script can import.
MODULES = sorted(NATIVE_MODULES | LIBRARY - {"builtins"})
_GUARDS = {"ImportError", "ModuleNotFoundError", "NameError", "AttributeError"}
#: These read their first argument to its end, at once.
_CONSUMERS = {
    *(f"builtins.{name}" for name in ("dict", "frozenset", "list", "max", "min", "set", "sorted", "sum", "tuple")),
    "collections.Counter",
}
_CANCELLERS = {f"asyncio.{name}" for name in ("TaskGroup", "timeout", "timeout_at", "wait_for")}


class Analysis(Scopes):
    def __init__(self, tree: ast.Module, given: Collection[str] = ()) -> None:
        super().__init__(tree, given)
        #: As they were written, since a rewrite changes them.
        self._bases = {node: list(node.bases) for node in self.nodes if isinstance(node, ast.ClassDef)}

    def _module_with(self, name: str) -> str:
        stars = self._bindings.get((self.tree, "*"), ())
        starred = (self.imported(star).removesuffix(".*") for star in stars if isinstance(star, ast.alias))
        return next(
            (m for m in starred if m in LIBRARY and name in getattr(import_module(m), "__all__", ())), "builtins"
        )

    def calls_of(self, origin: str) -> list[ast.Call]:
        """The calls that are certainly of this function, however it was imported."""
        return [node for node in self.nodes if isinstance(node, ast.Call) and self.origins.get(node.func) == origin]

    def only(self, node: ast.AST, kind: Any, *, decorated: bool = False) -> bool:
        """Whether this is a name that the script binds, and only as ``kind``. Unless ``decorated``, none may be."""
        nodes = self.bindings(node) if isinstance(node, ast.Name) else ()
        plain = decorated or not any(getattr(each, "decorator_list", ()) for each in nodes)
        return bool(nodes) and plain and all(isinstance(each, kind) for each in nodes)

    def is_generator(self, node: ast.AST) -> bool:
        """Whether this is a function with a ``yield`` of its own."""
        statements = node.body if isinstance(node, Function) else ()
        return any(map(has_yield, statements))

    def is_called(self, node: ast.AST) -> bool:
        return isinstance(parent := self.parents.get(node), ast.Call) and parent.func is node

    def is_builtin_exception(self, node: ast.AST) -> bool:
        module, _, name = self.origins.get(node, "").partition(".")
        kind = getattr(builtins, name, None) if module == "builtins" else None
        return isinstance(kind, type) and issubclass(kind, BaseException)

    def class_behind(self, node: ast.AST) -> ast.ClassDef | None:
        """The class of the script that this name certainly stands for."""
        bindings = self.bindings(node) if isinstance(node, ast.Name) and node in self.parents else []
        return bindings[0] if len(bindings) == 1 and isinstance(bindings[0], ast.ClassDef) else None

    def base_origins(self, node: ast.ClassDef) -> set[str]:
        """The origins of what a class inherits from, through the script's own classes too."""
        bases = self._bases.get(node, [])
        own = [each for each in map(self.class_behind, bases) if each and each.lineno < node.lineno]
        return {self.origins[base] for base in bases if base in self.origins}.union(*map(self.base_origins, own))

    def is_for_types(self, alias: ast.alias) -> bool:
        """Whether an import serves annotations alone."""
        return self.imported(alias).startswith(("typing.", "collections.abc.")) and not self.reads(alias)

    @cached_property
    def needs_tasks(self) -> bool:
        """Whether the script asks more of asyncio than Monty's own does right."""
        awaited = {call.func for call in self.calls_of("asyncio.gather") if self._is_plainly_awaited(call)}
        return any(
            origin.startswith("asyncio.") and origin not in ("asyncio.sleep", "asyncio.run") and node not in awaited
            for node, origin in self.origins.items()
        )

    @cached_property
    def can_cancel(self) -> bool:
        cancels = any(isinstance(node, ast.Attribute) and node.attr == "cancel" for node in self.nodes)
        return self.needs_tasks and (cancels or not _CANCELLERS.isdisjoint(self.origins.values()))

    @property
    def may_converse(self) -> bool:
        return any(isinstance(node, ast.keyword) and node.arg in ("conversation", None) for node in self.nodes)

    def _is_plainly_awaited(self, call: ast.Call) -> bool:
        return isinstance(self.parents[call], ast.Await) and not call.keywords

    @cached_property
    def awaited(self) -> set[ast.expr]:
        """
        The expressions whose coroutine is certainly awaited.

        A branch of an awaited gather is, though it never starts if an earlier one raises at once. So is one that
        gets there in a list, where the script catches that.
        """
        awaited = {node.value for node in self.nodes if isinstance(node, ast.Await)}
        for gather in awaited.intersection(self.calls_of("asyncio.gather")):
            assert isinstance(gather, ast.Call)
            in_try = any(isinstance(above, ast.Try) for above, _ in self.ancestors(gather))
            for argument in gather.args:
                match argument:
                    case ast.Starred(ast.Name(name)) if in_try:
                        awaited.update(self._put_into(name))
                    case ast.Starred(branches):
                        awaited.update(_elements(branches))
                    case _:
                        awaited.add(argument)
        return awaited

    def _put_into(self, name: str) -> Iterator[ast.expr]:
        for node in self.nodes:
            match node:
                case ast.Assign([ast.Name(target)], value) if target == name:
                    yield from _elements(value)
                case ast.Call(ast.Attribute(ast.Name(target), "append"), [value]) if target == name:
                    yield value

    @cached_property
    def results(self) -> set[ast.expr]:
        """The expressions whose value would be the script's."""
        last = self.tree.body[-1]
        returns = [node for node in self.nodes if isinstance(node, ast.Return) and not self.function_around(node)]
        return {node.value for node in (last, *returns) if isinstance(node, ast.Expr | ast.Return) and node.value}

    @cached_property
    def own_attributes(self) -> set[str]:
        """The names of the attributes that the script's own objects may have."""
        own = {node.attr for node in self.nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        own.update(name for node in self.nodes if isinstance(node, ast.ClassDef) for name in self.locals_of(node))
        if not {"builtins.setattr", "collections.namedtuple"}.isdisjoint(self.origins.values()):
            strings = (node.value for node in self.nodes if isinstance(node, ast.Constant))
            own.update(word for text in strings if isinstance(text, str) for word in text.replace(",", " ").split())
        return own

    def function_around(self, node: ast.AST) -> Function | None:
        return next((above for above, _ in self.ancestors(node) if isinstance(above, Function)), None)

    def is_consumed(self, node: ast.expr) -> bool:
        """Whether an iterator made here is read to its end at once, so that a list does as well."""
        match self.parents.get(node):
            case ast.Starred() | ast.Assign([ast.Tuple()]):
                return True
            case ast.Call(function, [first, *_]) if first is node:
                return self.origins.get(function) in _CONSUMERS or getattr(function, "attr", "") == "join"
        return node in self.results

    def is_guarded(self, node: ast.AST) -> bool:
        """Whether the script expects that this may be missing, or never runs it."""
        for above, child in self.ancestors(node):
            if isinstance(above, ast.Try) and child in above.body:
                caught = {n.id for h in above.handlers for n in ast.walk(h.type or h) if isinstance(n, ast.Name)}
                if caught & _GUARDS:
                    return True
            if isinstance(above, ast.If) and ast.unparse(above.test).endswith("TYPE_CHECKING"):
                return True
        return False

    def will_run(self, node: ast.AST) -> bool:
        """
        False for what stands in a branch or a handler, or in a function that only those use. A loop is taken to run.
        """
        return self._will_run(node, set())

    def _will_run(self, node: ast.AST, tried: set[ast.AST]) -> bool:
        for above, child in self.ancestors(node):
            if _is_optional(child, above):
                return False
            if isinstance(above, Function) and child in above.body:
                if above in tried:
                    return False
                tried.add(above)
                return any(self._will_run(use, tried) for use in self._uses_of(above))
        return True

    def _uses_of(self, function: Function) -> Collection[ast.AST]:
        if not isinstance(owner := self.parents[function], ast.ClassDef):
            return self.reads(function)
        if function.name.startswith("__"):
            return self.reads(owner)
        return [node for node in self.nodes if isinstance(node, ast.Attribute) and node.attr == function.name]


@lru_cache(maxsize=16)
def analyse(tree: ast.Module, given: frozenset[str] = frozenset()) -> Analysis:
    return Analysis(tree, given)


def has_yield(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in within(statement))


def _is_optional(child: ast.AST, parent: ast.AST) -> bool:
    match parent:
        case ast.If(test) | ast.IfExp(test) | ast.Assert(test):
            return child is not test and ast.unparse(test) != "__name__ == '__main__'"
        case ast.BoolOp(values=[first, *_]):
            return child is not first
    return isinstance(parent, ast.ExceptHandler | ast.match_case)


def _elements(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        return [node.elt]
    return node.elts if isinstance(node, ast.List | ast.Tuple) else []
