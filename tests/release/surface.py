"""
Describes the installed release's public surface as JSON data, in ``SECTIONS``.

It says nothing of where a thing is defined, of private names or of annotations. Wherever a user must give something,
the list of what is ``required`` is pinned whole, since an addition to it would break that user.
"""

import dataclasses
import inspect
import logging
from collections import defaultdict
from enum import Enum
from importlib import import_module
from importlib.metadata import distribution

import click
import pytest
from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from airflow.providers.common.ai.toolsets.managed_agent import BaseManagedAgentToolset as CommonAiToolset
from airflow.sdk import DAG, BaseOperator, task
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelRetry
from pydantic_ai.toolsets import AbstractToolset

from airflow_managed_agents import Workflow
from airflow_managed_agents.cli import main
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.release.cases import Remote, Task
from tests.release.pins import at_least
from tests.support.metrics import collect_metrics

PACKAGE = "airflow_managed_agents"
MODULES = ["", ".exceptions", ".testing", ".toolsets.call", ".toolsets.failures", ".workflow.errors"] + [
    f".toolsets.{vendor}" for vendor in ("a2a", "agentcore", "cortex", "foundry", "vertex")
]

_CONTRACT = "agent_ref invoke invoke_sync classify prepare reattach cancel current_call"
_SETTINGS = """
    tool_name description timeout replayable at_most_once fallback default_timeout holds_conversations
    conversation_lifetime agent_template_fields
"""
#: The members that a user calls, reads or overrides. The others have no underscore only because the engine uses them.
MEMBERS = {
    "AgentCall": "started",
    "AgentFunction": "__call__",
    "AgentWorkflowOperator": "execute on_kill partial template_fields",
    "BaseManagedAgentToolset": f"{_CONTRACT} {_SETTINGS}",
    "Failure": "is_outage",
    "LLMWorkflowOperator": "execute execute_complete on_kill partial template_fields",
    "Play": "split",
    "ToolsetConformance": "stage cannot_play patience",
    "Workflow": "run run_sync",
    "WorkflowToolset": "reveal",
}
#: These decide what an error leads to, so not being one of them is pinned too.
_BUCKETS = [AirflowFailException, ManagedAgentInvocationError, ModelRetry]
_FOREIGN_BASES = [*_BUCKETS, Exception, RuntimeError, BaseOperator, AbstractToolset, Enum]

#: Arguments for each vendor, the least and then all that go into its agent's identity.
VENDORS = {
    "A2AAgentToolset": ({"http_conn_id": "conn"}, {"endpoint": "/agents/one/", "card_path": "/cards/one.json"}),
    "AgentCoreToolset": (
        {"agent_runtime_arn": "arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/one"},
        {"qualifier": "live", "aws_conn_id": "conn"},
    ),
    "AgentEngineToolset": (
        {"project_id": "project", "location": "us-central1", "agent_engine_id": "1"},
        {"adk": True, "class_method": "stream_query", "user_id": "a user", "gcp_conn_id": "conn"},
    ),
    "CortexAgentToolset": ({"database": "DB", "schema": "AGENTS", "agent_name": "ONE"}, {"snowflake_conn_id": "conn"}),
    "FoundryAgentToolset": (
        {"agent_name": "one"},
        {"endpoint": "https://example.com/api/projects/one/", "protocol": "invocations", "user_isolation_key": "user"},
    ),
}


def _exported():
    modules = [import_module(PACKAGE + name) for name in MODULES]
    return [(module.__name__, name, getattr(module, name)) for module in modules for name in module.__all__]


def _public():
    return {name: thing for _, name, thing in _exported()}


def _plain(value):
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def _signature(parameters):
    arguments, required = {}, []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        described = arguments[parameter.name] = {"kind": parameter.kind.name.lower()}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            described["position"] = position
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            described["default"] = _plain(parameter.default)
    return {"arguments": dict(sorted(arguments.items())), "required": sorted(required)}


def _parameters(function):
    return [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]


def _constructor(cls, less=()):
    """Its arguments, with those that ``**kwargs`` hands on to the provider's own base classes."""
    found = {}
    for base in cls.__mro__:
        if "__init__" in vars(base) and base.__module__.startswith(PACKAGE):
            parameters = _parameters(base.__init__)
            for parameter in parameters:
                found.setdefault(parameter.name, parameter)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                break
    return _signature(parameter for name, parameter in found.items() if name not in less)


def _members(thing, names):
    described = {}
    for name in filter(lambda name: hasattr(thing, name), names.split()):
        member = getattr(thing, name)
        if isinstance(member, property):
            described[name] = "property"
        elif callable(member):
            described[name] = {"async": inspect.iscoroutinefunction(member), **_signature(_parameters(member))}
        else:
            described[name] = at_least(member) if name.endswith("template_fields") else _plain(member)
    return described


def _class(name, cls):
    bases = {**{base.__name__: base for base in _FOREIGN_BASES}, "common.ai's toolset": CommonAiToolset}
    bases |= {other: base for other, base in _public().items() if isinstance(base, type) and base is not cls}
    described = {"bases": at_least(other for other, base in bases.items() if base in cls.__mro__)}
    if issubclass(cls, Enum):
        # A Fail's value is its place in the list, and a Scenario's is a sentence.
        return described | {"members": {m.name: None if name in ("Fail", "Scenario") else m.value for m in cls}}
    if issubclass(cls, BaseException):
        described["is no"] = at_least(base.__name__ for base in _BUCKETS if not issubclass(cls, base))
    if dataclasses.is_dataclass(cls) and not issubclass(cls, BaseOperator):  # An operator's fields are Airflow's.
        described["fields"] = at_least(field.name for field in dataclasses.fields(cls))
    if name == "BaseManagedAgentToolset":
        described["abstract"] = sorted(cls.__abstractmethods__)
    if name == "ToolsetConformance":
        described["checks"] = at_least(check for check in dir(cls) if check.startswith("test_"))
    if name != "AgentFunction":  # A protocol, which nobody constructs.
        described |= _constructor(cls, less=["description"] if name == "FakeAgent" else [])
    return described | {"members": _members(cls, MEMBERS.get(name, ""))}


def names(monkeypatch):
    """Each import path, with its arguments, members and bases."""
    return {
        f"{module}.{name}": _class(name, thing) if isinstance(thing, type) else _signature(_parameters(thing))
        for module, name, thing in _exported()
    }


def attributes(monkeypatch):
    """What only an instance has."""
    public = _public()
    errors = ["AgentFailed", "AgentRejected", "TerminalAgentError", "TransientAgentError"]
    return {
        **{name: _members(public[name]("other: text"), "reached") for name in errors},
        "ScriptError": _members(public["ScriptError"]("text", 3), "line"),
        "FakeAgent": _members(
            FakeAgent("ask"),
            "calls prompts tool_name description timeout replayable at_most_once output_type send_schema "
            "max_concurrency shared fallback",
        ),
    }


def vendors(monkeypatch):
    """Each vendor's side of the contract. Its ``agent_ref`` is in the identity of every call in a user's journal."""
    described = defaultdict(list)
    for name, (least, more) in VENDORS.items():
        for arguments in least, least | more:
            toolset = _public()[name](tool_name="ask", description="Answers.", **arguments)
            ref = toolset.agent_ref
            described[name].append({"agent_ref": [ref.platform, ref.name, ref.version], **_members(toolset, _SETTINGS)})
    return dict(described)


async def _script():
    return 1


def decorators(monkeypatch):
    """A decorator hands its arguments to an operator."""
    with DAG("surface"):
        operators = {
            "agent_workflow": task.agent_workflow(toolsets=[])(_script)().operator,
            "llm_workflow": task.llm_workflow(task_id="plan", llm_conn_id="llm", toolsets=[])(lambda: "Go.")().operator,
        }
    return {
        name: {
            "decorator": _signature(_parameters(getattr(task, name))),
            **_constructor(type(operator), less=["python_callable", "op_args", "op_kwargs", "prompt"]),
            **_members(operator, "operator_name template_fields"),
        }
        for name, operator in operators.items()
    }


def _command(command):
    described, required = {}, []
    for parameter in command.params:
        info = parameter.to_info_dict()
        is_option = isinstance(parameter, click.Option)
        variables = [info["envvar"]] if isinstance(info["envvar"], str) else info["envvar"] or []
        flags = parameter.opts + parameter.secondary_opts if is_option else [f"argument {len(described) + 1}"]
        for flag in flags:
            described[flag] = {
                "takes": 0 if info.get("is_flag") else info["nargs"],
                "repeats": info["multiple"],
                # To click, no default is None in some versions and a sentinel in others.
                "default": info["default"] if isinstance(info["default"], str | int) and info["default"] else None,
                "variables": at_least(variables),
            }
        required += flags[:1] if info["required"] else []
    return {"flags": described, "required": sorted(required)}


def commands(monkeypatch):
    (script,) = distribution("airflow-provider-managed-agents").entry_points.select(name="managed-agents")
    context = click.Context(main)
    return {
        script.name: _command(script.load()) | {"help": at_least(main.context_settings["help_option_names"])},
        **{name: _command(main.get_command(context, name)) for name in main.list_commands(context)},
    }


def _schema(schema, components):
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]] | schema
    described = {"types": at_least(one["type"] for one in schema.get("anyOf", [schema]) if "type" in one)}
    described |= {"default": schema["default"]} if "default" in schema else {}
    described |= {"values": at_least(schema["enum"])} if "enum" in schema else {}
    if "properties" in schema:
        described["fields"] = {name: _schema(field, components) for name, field in schema["properties"].items()}
        described["required"] = sorted(schema.get("required", ()))
    return described


def plugin(monkeypatch):
    """The plugin as Airflow finds it, by its entry point."""
    (entry,) = distribution("airflow-provider-managed-agents").entry_points.select(group="airflow.plugins")
    found, routes = entry.load(), {}
    for mounted in found.fastapi_apps:
        api = mounted["app"].openapi()
        components = api["components"]["schemas"]
        for path, methods in api["paths"].items():
            for method, route in methods.items():
                query = [parameter for parameter in route.get("parameters", ()) if parameter["in"] == "query"]
                body = route.get("requestBody", {}).get("content", {})
                routes[f"{method.upper()} {mounted['url_prefix']}{path}"] = {
                    "query": {parameter["name"]: _schema(parameter["schema"], components) for parameter in query},
                    "required": sorted(parameter["name"] for parameter in query if parameter["required"]),
                    "body": {kind: _schema(content["schema"], components) for kind, content in body.items()},
                }
    return {"name": found.name, "views": at_least(found.external_views), "routes": routes}


def logger(monkeypatch):
    """The loggers that a ``Workflow`` writes to. In a task, the log is the operator's own."""
    records, handler, package = [], logging.Handler(), logging.getLogger(PACKAGE)
    handler.emit, level = records.append, package.level
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    try:
        Workflow('await ask("C-1")', toolsets=[FakeAgent("ask")]).run_sync()
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
    return at_least(record.name for record in records)


_EVENTFUL = """\
import asyncio
print("hello")
await asyncio.sleep(0.001)
for claim in "throttled", "rejected", "crashed":
    try:
        await ask(claim, key=claim)
    except (AgentRejected, AgentFailed):
        pass
await research("collected")
await chat("one", conversation="c")
await chat("two", conversation="c")
await ticket("unknown")
"""
#: Times, random ids, sentences and a dialogue's own notes. Only their types are pinned.
_ANY_VALUE = {
    *("at", "seconds", "journal_id", "error", "reason"),
    *("notice.text", "conversation_restarted.why", "remembered.name", "remembered.value"),
}


def _run_eventful_tasks(monkeypatch, on_event):
    scripted = Task(monkeypatch)
    toolsets = [*scripted.agents(), Remote(scripted, "research", runs=True, replayable=True)]
    scripted.define_script(_EVENTFUL, toolsets=toolsets, on_event=on_event)
    scripted.faults = {"throttled": iter([Fail.THROTTLED, "passed"]).__next__, "collected": Fail.OUTAGE}
    scripted.faults |= {"rejected": Fail.REJECTED, "crashed": Fail.CRASHED}
    scripted.fail(TransientAgentError)
    scripted.faults = {"two": Fail.OUTAGE}
    scripted.fail(TransientAgentError)
    scripted.faults = {"unknown": Fail.OUTAGE}
    scripted.fail(UnknownOutcome)

    written = Task(monkeypatch)
    written.define("1", on_event=on_event)
    written.pause()
    written.answer()

    with pytest.raises(AirflowFailException):
        Workflow("1 / 0", toolsets=[], on_event=on_event).run_sync()


def reports(monkeypatch):
    """Each kind of event with the values of its attributes, and each metric with its tags, from the same runs."""
    events, emitted = [], collect_metrics(monkeypatch)
    _run_eventful_tasks(monkeypatch, events.append)
    kinds, metrics = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for event in events:
        for name in dir(event):
            if not name.startswith("_") and not callable(value := getattr(event, name)):
                vague = value is not None and {name, f"{event.kind}.{name}"} & _ANY_VALUE
                kinds[event.kind][name].append(f"any {type(value).__name__}" if vague else value)
    for name, amount, tags in emitted:
        if name.startswith("managed_agents."):  # The others are common.ai's.
            metrics[name].append({"kind": "counter" if isinstance(amount, int) else "timer", **tags})
    return {
        "events": {kind: {name: at_least(seen) for name, seen in kinds[kind].items()} for kind in sorted(kinds)},
        "metrics": {name: at_least(metrics[name]) for name in sorted(metrics)},
    }


SECTIONS = {
    section.__name__: section for section in (names, attributes, vendors, decorators, commands, plugin, logger, reports)
}
