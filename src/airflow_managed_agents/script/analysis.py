"""What can be seen to be wrong with a script from its syntax tree alone."""

import ast
import builtins
import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.tools.prompt import PromptTool

#: The sandbox's modules. A test compares this list with Monty.
MODULES = re.findall(
    r"\w+",
    "asyncio base64 binascii bisect collections colorsys copy csv dataclasses datetime decimal fnmatch functools "
    "hashlib itertools json keyword math os pathlib posixpath random re stat statistics sys time tomllib typing "
    "unicodedata",
)
_MOST_UNKNOWN_NAMES = 20  # Each is compared with every known name.
_GUARDS = {"ImportError", "ModuleNotFoundError", "NameError"}


class Finding(NamedTuple):
    """``certain`` findings stop the run before any call; the others are warnings."""

    line: int
    message: str
    certain: bool = True


class Probe(NamedTuple):
    """A finding that holds if the sandbox cannot run ``snippet``."""

    snippet: str
    finding: Finding


def never_awaited(name: str) -> str:
    return f"{name} is never awaited, so it would not run. Put `await` before it."


class Analysis:
    """One script's names, as far as they can be known without running it."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._nodes = list(_evaluated(tree))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._bindings: dict[str, list[ast.AST]] = {}
        self._uses: dict[str, list[ast.Name]] = {}
        for node in self._nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._uses.setdefault(node.id, []).append(node)
            elif name := _bound_name(node):
                self._bindings.setdefault(name, []).append(node)

    @property
    def free_names(self) -> dict[str, list[ast.Name]]:
        """The names that the script reads and nowhere sets."""
        return {name: uses for name, uses in self._uses.items() if name not in self._bindings}

    @property
    def uses(self) -> dict[str, list[ast.Name]]:
        """Every name that the script reads."""
        return self._uses

    def calls_of(self, member: str) -> list[ast.Call]:
        """The calls that are certainly of this function of ``asyncio``, however it was imported."""
        spellings = set()
        for name, (first, *_) in self._bindings.items():
            if isinstance(first, ast.alias) and self._only(name, ast.alias):
                module = getattr(self._parents[first], "module", None)
                if (module, first.name) in ((None, "asyncio"), ("asyncio", member)):
                    spellings.add(name if module else f"{name}.{member}")
        return [node for node in self._nodes if isinstance(node, ast.Call) and _spelling(node) in spellings]

    def awaited(self) -> set[ast.expr]:
        """
        The expressions whose coroutine is certainly awaited.

        A branch of an awaited gather is, though it never starts if an earlier one raises at once. So is one that
        gets there in a list, where the script catches that.
        """
        awaited = {node.value for node in self._nodes if isinstance(node, ast.Await)}
        for gather in awaited.intersection(self.calls_of("gather")):
            assert isinstance(gather, ast.Call)
            for argument in gather.args:
                match argument:
                    case ast.Starred(ast.Name(name)) if self._in_try(gather):
                        awaited.update(self._put_into(name))
                    case ast.Starred(branches):
                        awaited.update(_elements(branches))
                    case _:
                        awaited.add(argument)
        return awaited

    def _put_into(self, name: str) -> Iterator[ast.expr]:
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Name(target)], value) if target == name:
                    yield from _elements(value)
                case ast.Call(ast.Attribute(ast.Name(target), "append"), [value]) if target == name:
                    yield value

    def _in_try(self, node: ast.AST) -> bool:
        while not isinstance(node, ast.Try | ast.Module):
            node = self._parents[node]
        return isinstance(node, ast.Try)

    def findings(self, tools: Mapping[str, Tool], known: Collection[str]) -> list[Finding]:
        """``known`` holds every name that the script is given: tools, withheld ones too, and inputs."""
        found = list(islice(self._unknown_names(known), _MOST_UNKNOWN_NAMES))
        for node in self._nodes:
            if isinstance(node, ast.Call):
                found += self._call_findings(node, tools)
        if _looks_like_a_result(last := self._tree.body[-1]) and not isinstance(last, ast.Expr):
            message = "The script's result is None, since its last statement is no expression. End with the value."
            found.append(Finding(last.lineno, message, certain=False))
        return found

    def probes(self, known: Collection[str]) -> Iterator[Probe]:
        """Yield a test for each module, module member and built-in name that the script needs."""
        modules: dict[str, str] = {}
        for node in self._nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and not self._guarded(node):
                yield from self._import_probes(node)
            if isinstance(node, ast.Import):
                modules.update((a.asname or a.name, a.name) for a in node.names if a.name in MODULES)
        for name, module in modules.items():
            for use in self._uses.get(name, ()) if self._only(name, ast.alias) else ():
                if isinstance(member := self._parents[use], ast.Attribute) and not self._guarded(use):
                    message = f"The sandbox's {module} module has no {member.attr}."
                    yield Probe(f"import {module}\n{module}.{member.attr}\nNone", self._lack(member, message))
        for name, uses in self.free_names.items():
            for use in uses if name not in known and hasattr(builtins, name) else ():
                # super() exists only inside a method, where no probe can ask for it.
                if name != "super" and not self._guarded(use):
                    yield Probe(f"{name}\nNone", self._lack(use, f"The sandbox has no built-in {name}."))

    def _import_probes(self, node: ast.Import | ast.ImportFrom) -> Iterator[Probe]:
        for alias in node.names:
            module = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
            if module == "__future__":
                continue
            if module.startswith("airflow_managed_agents"):
                message = "AgentRejected and AgentFailed are always defined in a script. Remove this import."
            elif module in MODULES:
                message = f"The sandbox's {module} module has no {alias.name}."
            else:
                message = f"The sandbox has no module {module!r}. It has {', '.join(MODULES)}. Do other work in a tool."
            code = f"import {module}" if isinstance(node, ast.Import) else f"from {module} import {alias.name}"
            if not module.startswith("."):
                yield Probe(code, Finding(node.lineno, message))

    def _lack(self, node: ast.expr, message: str) -> Finding:
        # An `except` clause's types are looked up only if something is raised.
        parent = self._parents[node]
        in_clause = isinstance(
            self._parents.get(parent) if isinstance(parent, ast.Tuple) else parent, ast.ExceptHandler
        )
        return Finding(node.lineno, message, certain=not in_clause)

    def _unknown_names(self, known: Collection[str]) -> Iterator[Finding]:
        if "*" in self._bindings or "exec" in self._uses:
            return
        for name, uses in self.free_names.items():
            if name in known or name in EXCEPTION_NAMES or hasattr(builtins, name) or name == "__file__":
                continue
            if name in MODULES:
                hint = f"Add `import {name}`."
            elif close := difflib.get_close_matches(name, [*known, *EXCEPTION_NAMES, *self._bindings], 1):
                hint = f"Did you mean {close[0]!r}?"
            else:
                hint = f"The script's tools and inputs are: {', '.join(sorted(known)) or 'none'}."
            if use := next((use for use in uses if not self._guarded(use)), None):
                yield Finding(use.lineno, f"NameError: name {name!r} is not defined. {hint}")

    def _call_findings(self, call: ast.Call, tools: Mapping[str, Tool]) -> Iterator[Finding]:
        name = _spelling(call)
        tool = None if name in self._bindings else tools.get(name)
        if tool and (problem := _wrong_arguments(call, tool)):
            yield Finding(call.lineno, f"TypeError: {name}{tool.signature}: {problem}.")
        if name == "asyncio.gather" and any(keyword.arg == "return_exceptions" for keyword in call.keywords):
            message = "The sandbox's gather has no return_exceptions. Catch the error inside each branch."
            yield Finding(call.lineno, message)
        waits = name in ("asyncio.gather", "asyncio.sleep", "asyncio.wait")
        if (tool or waits or self._only(name, ast.AsyncFunctionDef)) and self._is_dropped(call):
            yield Finding(call.lineno, never_awaited(f"{name}(...)"))

    def _is_dropped(self, call: ast.Call) -> bool:
        match parent := self._parents[call]:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return all(self._treats_as_value(use) for use in self._uses.get(name, ()))
            case ast.Return():
                return parent in self._tree.body
        return self._treats_as_value(call)

    def _treats_as_value(self, node: ast.expr) -> bool:
        """Whether this is a place where a coroutine can only be a mistake."""
        parent = self._parents[node]
        return isinstance(parent, ast.Expr | ast.FormattedValue | ast.BinOp | ast.Attribute | ast.Subscript)

    def _only(self, name: str, kind: type[ast.AST]) -> bool:
        """Whether the script binds ``name``, and only as ``kind``, with no decorator."""
        nodes = self._bindings.get(name, ())
        return bool(nodes) and all(isinstance(n, kind) and not getattr(n, "decorator_list", ()) for n in nodes)

    def _guarded(self, node: ast.AST) -> bool:
        """Whether the script expects that this may be missing, or never runs it."""
        while parent := self._parents.get(node):
            if isinstance(parent, ast.Try) and node in parent.body:
                caught = {n.id for h in parent.handlers for n in ast.walk(h.type or h) if isinstance(n, ast.Name)}
                if caught & _GUARDS:
                    return True
            if isinstance(parent, ast.If) and ast.unparse(parent.test).endswith("TYPE_CHECKING"):
                return True
            node = parent
        return False


@lru_cache(maxsize=16)
def analyse(tree: ast.Module) -> Analysis:
    """The tree's analysis, which the checks and the rewrite of one script share."""
    return Analysis(tree)


def _evaluated(tree: ast.AST) -> Iterator[ast.AST]:
    """Walk the tree, leaving out annotations, which the sandbox never evaluates."""
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
        pending += reversed([child for child in ast.iter_child_nodes(node) if child not in annotations])


def _spelling(call: ast.Call) -> str:
    match call.func:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(name), member):
            return f"{name}.{member}"
    return ""


def _elements(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        return [node.elt]
    return node.elts if isinstance(node, ast.List | ast.Tuple) else []


def _endings(statement: ast.stmt) -> list[ast.stmt]:
    """The last statement of each of its branches."""
    match statement:
        case ast.If():
            branches = [statement.body, statement.orelse]
        case ast.Try():
            branches = [statement.orelse or statement.body, *(handler.body for handler in statement.handlers)]
        case _:
            return [statement]
    return [ending for branch in branches if branch for ending in _endings(branch[-1])]


def _looks_like_a_result(statement: ast.stmt) -> bool:
    endings = _endings(statement)
    values = [ending.value for ending in endings if isinstance(ending, ast.Expr)]
    # A call may be there for its effect, unless each of several branches ends in one that is awaited.
    return (
        any(isinstance(ending, ast.Assign | ast.AnnAssign) for ending in endings)
        or any(not isinstance(value, ast.Call | ast.Await) for value in values)
        or any(isinstance(value, ast.Call) and _spelling(value) == "asyncio.run" for value in values)
        or sum(isinstance(value, ast.Await) for value in values) == len(endings) > 1
    )


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.MatchMapping():
            return node.rest
    # Functions, classes, `except ... as`, captures in patterns and type parameters.
    own = getattr(node, "name", None)
    return own if isinstance(own, str) else None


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
