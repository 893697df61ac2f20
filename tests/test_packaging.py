"""The provider as Airflow finds it, installed outside the checkout."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import import_module, resources
from pathlib import Path

import jsonschema
import pytest

import airflow_managed_agents
from airflow_managed_agents.provider_info import get_provider_info

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "airflow_managed_agents"


def test_provider_yaml_agrees_with_airflow_and_the_code():
    info = get_provider_info()
    jsonschema.validate(info, json.loads(resources.files("airflow").joinpath("provider_info.schema.json").read_text()))
    assert info["package-name"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["name"]
    listed = {module for entry in info["operators"] for module in entry["python-modules"]}
    operators = [name for name in airflow_managed_agents.__all__ if name.endswith("Operator")]
    assert listed == {getattr(airflow_managed_agents, name).__module__ for name in operators}
    for decorator in info["task-decorators"]:
        module, _, name = decorator["class-name"].rpartition(".")
        assert callable(getattr(import_module(module), name))


def test_the_socket_guard_is_on():
    # Only the audit event is raised here. No connection is tried.
    with pytest.raises(BaseException, match="loopback only"):
        sys.audit("socket.connect", None, ("example.invalid", 443))


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_works_once_installed(origin, tmp_path):
    source, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if origin == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # By way of the sdist.
        (source,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"}}
    program = (
        "import airflow_managed_agents as package; from airflow.sdk import task; task.agent_workflow;"
        "print(package.__file__, package.Workflow('6 * 7', toolsets=[]).run_sync())"
    )
    assert python("-c", program, **options).endswith(f"{site}/airflow_managed_agents/__init__.py 42\n")
    if origin == "wheel":
        assert "airflow-provider-managed-agents" in python(
            "-m", "airflow", "providers", "list", "-o", "json", **options
        )
        shipped = [path for path in SOURCE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        assert [path for path in shipped if not (site / path.relative_to(SOURCE.parent)).exists()] == []
