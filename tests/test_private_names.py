"""The private names of other packages that this one uses. Any release of those packages may remove one."""

import ast
import pkgutil
import re
from collections import defaultdict, namedtuple
from pathlib import Path

import pytest
from airflow.sdk.execution_time import supervisor
from pydantic_ai import Agent

import airflow_managed_agents
from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.masking import masked
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.tools.agent import AgentOptions, AgentTool
from airflow_managed_agents.toolsets import common_ai

ROOT = Path(airflow_managed_agents.__file__).parent
SNOWFLAKE, AZURE = "airflow.providers.snowflake", "airflow.providers.microsoft.azure"
COMMON_AI = "airflow.providers.common.ai.toolsets.managed_agent:BaseManagedAgentToolset"

#: Each name that can be imported, and the one module that may use it.
HOMES = {
    f"{SNOWFLAKE}.utils._rest_auth:SnowflakeRestTokenProvider.get_token": "toolsets/cortex/_account.py",
    f"{SNOWFLAKE}.utils._rest_auth:get_cortex_base_url": "toolsets/cortex/_account.py",
    f"{SNOWFLAKE}.hooks.snowflake:SnowflakeHook._get_static_conn_params": "toolsets/cortex/_account.py",
    f"{AZURE}.hooks.ai_agents:AzureAIAgentsHook._get_credential": "toolsets/foundry/_client.py",
    f"{AZURE}.hooks.ai_agents:AzureAIAgentsHook._get_endpoint": "toolsets/foundry/_client.py",
    f"{COMMON_AI}._resolve_agent_ref": "toolsets/common_ai.py",
    "airflow.sdk:BaseOperator._do_render_template_fields": "operators/base.py",
    "airflow.sdk.definitions._internal.contextmanager:DagContext.autoregistered_dags": "cli/dag_file.py",
}
#: The same for attributes of instances. The tests below show that each still means what it did.
#: common.ai's ``_timeout`` is not listed, since classes of our own have one too.
ATTRIBUTES = {
    "_secrets_masker": "masking.py",
    **dict.fromkeys(["_expand_input", "_key"], "operators/instances.py"),
    "_token_uri": "toolsets/a2a/_sign_in/google.py",
    **dict.fromkeys(["_tool_name", "_description", "_vendor_options"], "toolsets/common_ai.py"),
    **dict.fromkeys(["_instructions", "_system_prompts"], "tools/agent.py"),
    **dict.fromkeys(["_endpoint", "_pool_classes_by_scheme", "_socket_options"], "toolsets/agentcore/_pools.py"),
}


def private_parts(dotted):
    return re.findall(r"\b_[^\W_]\w*", dotted)


def names_used(nodes):
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr"), [_, ast.Constant(name), *_]):
                yield name
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=str(module), names=aliases) if not module.startswith("airflow_managed_agents"):
                yield from (f"{module}.{alias.name}" for alias in aliases)


def names_defined(nodes):
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


@pytest.mark.parametrize("name", HOMES)
def test_the_name_still_exists(name):
    pkgutil.resolve_name(name)


def test_each_private_name_is_listed_and_has_one_home():
    files = {file.relative_to(ROOT).as_posix(): file for file in ROOT.rglob("*.py")}
    modules = {name: list(ast.walk(ast.parse(file.read_text()))) for name, file in files.items()}
    homes = {part: {home} for name, home in (HOMES | ATTRIBUTES).items() for part in private_parts(name)}
    ours = {name for nodes in modules.values() for name in names_defined(nodes)} - homes.keys()
    ours |= set(namedtuple("Any", "").__dict__)  # These are public, in spite of their looks.
    users = defaultdict(set)
    for module, nodes in modules.items():
        for name in set(private_parts(" ".join(names_used(nodes)))) - ours:
            users[name].add(module)
    assert users == homes


def test_a_toolsets_name_description_and_timeout_are_where_they_were():
    agent = FakeAgent("ask", description="Answers.")
    common_ai.set_timeout(agent, 7)
    assert (common_ai.tool_name_of(agent), agent.description, agent.timeout) == ("ask", "Answers.", 7)


@pytest.mark.parametrize("option", ["instructions", "system_prompt"])
def test_an_agents_instructions_are_part_of_its_calls_identity(option):
    agents = [Agent(name="ask", **{option: text}) for text in ("Be brief.", "Be brief.", "Be kind.")]
    first, same, other = (AgentTool(WorkflowTool(agent), agent, AgentOptions()).agent for agent in agents)
    assert first == same != other


def test_the_masker_still_shows_what_it_knows(secret):
    assert masked(f"key {secret('hunter2-of-the-masker')}") == "key ***"


def test_airflow_still_reads_the_variable_that_lets_check_find_connections():
    assert "_AIRFLOW_PROCESS_CONTEXT" in Path(supervisor.__file__).read_text()
