"""What ``managed-agents check`` looks for. Scripts get the same checks as before a real run."""

import ast
import builtins
import os
import re
import traceback
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, chdir
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from airflow_managed_agents.cli.check_memories import wrong_paths
from airflow_managed_agents.cli.dag_file import DagFile
from airflow_managed_agents.cli.dag_tasks import Task, tasks_of
from airflow_managed_agents.exceptions import ScriptError, WorkflowError
from airflow_managed_agents.memories import shared_ledger
from airflow_managed_agents.operators.table_arguments import options_of
from airflow_managed_agents.options import EXCEPTION_NAMES, Options, WorkflowTool, as_entries, check_deferral, picked
from airflow_managed_agents.script.analysis import MODULES, analyse
from airflow_managed_agents.script.inputs import check_inputs
from airflow_managed_agents.script.mistakes import may_have_key
from airflow_managed_agents.script.per_row import ANY_ROW, NAME_IS_TAKEN, ROW
from airflow_managed_agents.script.preflight import find_problems
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.stores import look_for_connections_everywhere
from airflow_managed_agents.tables.row_type import RowType
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.text import is_template, one_line
from airflow_managed_agents.threads import BlockingRunner, SerialThread, in_thread
from airflow_managed_agents.tools.catalog import Catalog
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.leaves import leaves
from airflow_managed_agents.toolsets.remote import can_reattach
from airflow_managed_agents.toolsets.vendor import VendorToolset

_DISTRIBUTION = "airflow-provider-managed-agents"
_IMPORTS_AIRFLOW = re.compile(rb"^\s*(from|import)\s+airflow\b", re.MULTILINE)


@dataclass(frozen=True)
class Problem:
    file: str
    line: int
    message: str
    is_error: bool = True

    def __str__(self) -> str:
        file = os.path.relpath(self.file) if Path(self.file).is_relative_to(Path.cwd()) else self.file
        return f"{file}:{self.line}: {'' if self.is_error else 'warning: '}{one_line(self.message, 2000)}"


def check_file(path: Path, *, tools: Collection[str], inputs: Collection[str], connections: bool) -> list[Problem]:
    try:
        if path.is_file() and _IMPORTS_AIRFLOW.search(path.read_bytes().removeprefix(b"\xef\xbb\xbf")):
            return check_dag_file(DagFile(path, path.resolve().parent), connections)
        return _collected(_check_lone_script(Script.from_file(path), tools, inputs))
    except Exception as error:
        return [from_error(error, path)]


def check_dag_file(file: DagFile, connections: bool, on_imported: Callable[[], object] = lambda: None) -> list[Problem]:
    look_for_connections_everywhere()
    try:
        with chdir(Path.cwd()):  # The file may change it, and the paths are relative.
            dags = file.load()
        on_imported()
        return _collected(_check_tasks(file.path, tasks_of(dags, file.lines()), connections))
    except (Exception, SystemExit) as error:
        return [from_error(error, file.path)]


def _collected(problems: AsyncIterator[Problem]) -> list[Problem]:
    async def collect() -> list[Problem]:
        return list(dict.fromkeys([problem async for problem in problems]))

    return BlockingRunner[list[Problem]]().run(collect())


def from_error(error: BaseException, path: Path, line: int = 1) -> Problem:
    if isinstance(error, ScriptError) and error.script:
        script = error.script if error.script.filename != "script" else error.script.located_in(str(path))
        if script.filename != "script":
            file, number = script.place(error.line)
            return Problem(file, number, error.problem)
    if isinstance(error, SyntaxError) and error.filename:
        return Problem(error.filename, error.lineno or 1, f"{type(error).__name__}: {error.msg}")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
    message = str(error) if isinstance(error, WorkflowError) else f"{type(error).__name__}: {error}"
    return Problem(str(path), (frames[-1].lineno or 1) if frames else line, " ".join(message.split()))


async def _check_lone_script(script: Script, tools: Collection[str], inputs: Collection[str]) -> AsyncIterator[Problem]:
    if not tools and not inputs:
        inputs = _undefined_names(script)
        if inputs:
            message = (
                f"Taken on trust as tools or inputs: {', '.join(sorted(inputs))}. Name them with --tool and --input."
            )
            yield Problem(script.filename, 1, message, is_error=False)
    async with AsyncExitStack() as resources:
        catalog = Catalog(resources, durable=False, context=None)
        # Only the name of each agent is known, so it may hold conversations.
        await catalog.add(WorkflowTool(FakeAgent(name, conversations=True)) for name in tools)
        async for problem in _check_script(script, catalog, inputs):
            yield problem


def _undefined_names(script: Script) -> set[str]:
    return analyse(script.tree).free_names.keys() - {*dir(builtins), *MODULES, *EXCEPTION_NAMES}


async def _check_script(
    script: Script, catalog: Catalog, inputs: Collection[str], row: str | None = None
) -> AsyncIterator[Problem]:
    if row and ROW in (*inputs, *catalog.names):
        raise WorkflowError(NAME_IS_TAKEN)
    check_inputs(dict.fromkeys(inputs), catalog.names)
    async with Sandbox(Options().limits, SerialThread()) as sandbox:
        findings = await find_problems(script, catalog, inputs, sandbox, row=row)
    for finding in findings:
        yield Problem(*script.place(finding.line), finding.message, finding.certain)
    for node in ast.walk(script.tree):
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in catalog.at_most_once and not row:
                if not may_have_key(node) and not catalog.tools[name].has_ledger:  # With one, it is among the findings.
                    message = f"{name} is at_most_once and has no key=, so a changed prompt will stop a retry."
                    yield Problem(*script.place(node.lineno), message, is_error=False)


async def _check_tasks(path: Path, tasks: list[Task], connections: bool) -> AsyncIterator[Problem]:
    for task in tasks:
        try:
            async for problem in _check_task(path, task, connections):
                yield problem
        except Exception as error:
            yield from_error(error, path, task.line)


async def _check_task(path: Path, task: Task, connections: bool) -> AsyncIterator[Problem]:
    def about_task(message: str, *, is_error: bool = True) -> Problem:
        return Problem(str(path), task.line, f"Task {task.task_id}: {message}", is_error)

    toolsets = task.options.get("toolsets", ())
    for agent in _managed_agents(toolsets):
        if not task.is_workflow and agent.at_most_once:
            yield about_task(f"{agent.tool_name} is at_most_once, which needs a workflow operator with durable=True.")
        elif not task.is_workflow and agent._shared_memory:
            yield about_task(f"{agent.tool_name} has a cache, which only a workflow uses.", is_error=False)
        if problem := _missing_extra(agent) or (connections and await in_thread(_connection_problem, agent)):
            yield about_task(problem)
    if not task.is_workflow:
        return
    if task.shared_files:
        yield about_task(task.shared_files)
    for line, stored in task.stored:
        for kind in _with_addresses(stored):
            message = (
                f"Airflow stores the repr of this {kind}, whose memory address makes a new version of the Dag at "
                f"every parse. Wrap it: WorkflowTool({kind}(...))."
            )
            yield Problem(str(path), line, message, is_error=False)
    durable = task.options.get("durable", False)
    entries = as_entries(toolsets, durable=durable)
    for problem in await in_thread(lambda: list(wrong_paths(entries, connections))):
        yield about_task(problem)
    options = options_of(task.options) if task.is_table else picked(Options, task.options)
    options.check_for(durable=durable)
    # An operator's `deferrable` may come from Airflow's configuration, which is no choice about this task.
    told_to_defer = task.options.get("_was_told_to_defer", task.options.get("deferrable"))
    check_deferral(
        told_to_defer, task.options.get("defer_after", 1), task.options.get("poll_interval", 1), durable=durable
    )
    if options.give_up_after and not any(entry.mode == "replayable" for entry in entries):
        yield about_task("give_up_after has no effect, since no agent is marked replayable=True.", is_error=False)
    if durable and entries and all(entry.mode == "default" for entry in entries):
        message = "it is durable, but a retry pays for every call again: no tool is replayable or at_most_once."
        yield about_task(message, is_error=False)
    if not durable and task.options.get("on_clear", "auto") != "auto":
        yield about_task("on_clear does nothing without durable=True.", is_error=False)
    if "toolsets" not in task.options and (task.expanded is None or "toolsets" in task.expanded):
        return  # They are known only when the task runs.
    if told_to_defer and not any(map(can_reattach, _managed_agents(toolsets))):
        message = "it is deferrable, but can defer only for a sleep or a quota: none of its agents can be re-attached."
        yield about_task(message, is_error=False)
    async with AsyncExitStack() as resources:
        catalog = await _catalog_of(entries, resources, durable)
        # This finds one entry with several tools. Two entries have been compared as the task was made.
        if shared := shared_ledger((name, tool.memory) for name, tool in catalog.tools.items() if tool.has_ledger):
            yield about_task(shared)
        if found := _script_of(path, task, catalog):
            script, inputs = found
            async for in_script in _check_script(script, catalog, inputs, _row_of(task)):
                if in_script.file == "script":
                    message = f"line {in_script.line} of its script: {in_script.message}"
                    in_script = about_task(message, is_error=in_script.is_error)
                yield in_script


def _row_of(task: Task) -> str | None:
    if not task.is_table:
        return None
    return RowType(kind).stub if (kind := task.options.get("row_type")) else ANY_ROW


def _with_addresses(toolsets: Any) -> list[str]:
    entries = toolsets if isinstance(toolsets, list | tuple) else ()
    return [type(entry).__name__ for entry in entries if " at 0x" in str(entry)]


async def _catalog_of(entries: list[WorkflowTool], resources: AsyncExitStack, durable: bool) -> Catalog:
    catalog = Catalog(resources, durable=durable, context=None)
    await catalog.add(entry for entry in entries if entry.when is None)
    certain = list(catalog.tools.values())
    # Of the tools that `when` chooses between, one stands for its name.
    for entry in entries:
        if entry.when is not None:
            chosen = catalog.with_tools(certain)
            await chosen.add([replace(entry, when=None)])
            catalog.tools.update(chosen.tools)
    await catalog.add([])  # Checks their modes together.
    return catalog


def _script_of(path: Path, task: Task, catalog: Catalog) -> tuple[Script, Collection[str]] | None:
    """The task's script and the names of its inputs."""
    options = task.options
    if function := getattr(options.get("python_callable"), "function_script", None):
        given = None if task.expanded is None else {*(options.get("op_kwargs") or ()), *task.expanded}
        names = function.input_names(catalog.names, given)
        script, constants = function.program(names, catalog.names)
        return script, [*names, *constants]
    text, file = options.get("script"), options.get("script_file")
    if text is None and file is None:
        return None
    script = Script.load(text, file and path.parent / file)
    script = script.located_in(str(path)) if text else script
    mapped: Any = None if task.expanded is None else task.expanded.get("inputs", [{}])
    each = [options["inputs"]] if "inputs" in options else mapped
    if isinstance(each, list) and all(isinstance(inputs, Mapping) for inputs in each):
        return script, {name for inputs in each for name in inputs}
    # The inputs come from another task, so any name that is not called may be one.
    calls = (node.func for node in ast.walk(script.tree) if isinstance(node, ast.Call))
    others = {*catalog.names, *(f.id for f in calls if isinstance(f, ast.Name)), *[ROW] * task.is_table}
    return script, _undefined_names(script) - others


def _managed_agents(toolsets: Any) -> Iterator[BaseManagedAgentToolset]:
    for entry in toolsets if isinstance(toolsets, list | tuple) else ():
        for agent in leaves(entry.tool if isinstance(entry, WorkflowTool) else entry, BaseManagedAgentToolset):
            yield from (agent, *agent.fallback)


def _missing_extra(agent: BaseManagedAgentToolset) -> str | None:
    if not isinstance(agent, VendorToolset):
        return None
    for requirement in metadata.requires(_DISTRIBUTION) or ():
        if needed := re.fullmatch(rf"""([\w.-]+).*extra == ["']{agent.extra}["']""", requirement):
            try:
                metadata.version(needed[1])
            except metadata.PackageNotFoundError:
                install = f"pip install '{_DISTRIBUTION}[{agent.extra}]'"
                return f"{agent.tool_name} needs {needed[1]}. Install it with: {install}"
    return None


def _connection_problem(agent: BaseManagedAgentToolset) -> str | None:
    def templated(value: object) -> bool:
        return is_template(str(value))

    try:
        if not any(templated(getattr(agent, name)) for name in agent.agent_template_fields):
            agent.prepare()
        elif isinstance(agent, VendorToolset) and not templated(agent.conn_id):
            agent.check_connection()
    except Exception as error:
        return " ".join(str(error).split())
    return None
