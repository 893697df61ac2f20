"""The private names of other packages that the vendors use. Any release of those packages may remove one."""

import ast
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import pytest

from airflow_managed_agents import toolsets

ROOT = Path(toolsets.__file__).parent
SNOWFLAKE, AZURE = "airflow.providers.snowflake", "airflow.providers.microsoft.azure"

#: Each name, and the one module that may use it.
HOMES = {
    f"{SNOWFLAKE}.utils._rest_auth:SnowflakeRestTokenProvider.get_token": "cortex/_account.py",
    f"{SNOWFLAKE}.utils._rest_auth:get_cortex_base_url": "cortex/_account.py",
    f"{SNOWFLAKE}.hooks.snowflake:SnowflakeHook._get_static_conn_params": "cortex/_account.py",
    f"{AZURE}.hooks.ai_agents:AzureAIAgentsHook._get_credential": "foundry/_client.py",
    f"{AZURE}.hooks.ai_agents:AzureAIAgentsHook._get_endpoint": "foundry/_client.py",
}


def private_parts(dotted):
    return re.findall(r"\b_[^\W_]\w*", dotted)


def names_used(nodes):
    for node in nodes:
        match node:
            case ast.Attribute(attr=name):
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
    del files["common_ai.py"]  # The home of common.ai's private names, which are no vendor's concern.
    modules = {name: list(ast.walk(ast.parse(file.read_text()))) for name, file in files.items()}
    ours = {name for nodes in modules.values() for name in names_defined(nodes)}
    users = defaultdict(set)
    for module, nodes in modules.items():
        for name in set(private_parts(" ".join(names_used(nodes)))) - ours:
            users[name].add(module)
    assert users == {part: {home} for name, home in HOMES.items() for part in private_parts(name)}
