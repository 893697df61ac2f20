"""What Airflow loads. Every one of its processes does, so the web app is built only when the API server asks."""

import logging
import sys
from importlib import import_module
from typing import Any

from airflow.sdk.configuration import conf
from airflow.sdk.plugins_manager import AirflowPlugin

log = logging.getLogger(__name__)

_ROUTE = "managed-agents"
#: What Dag files import. None of it loads a vendor's SDK or Monty, which must not be used before a fork.
_FOR_DAG_FILES = (
    "decorators.agent_workflow",
    "decorators.llm_workflow",
    "operators.agent_workflow",
    "workflow.api",
    *(f"toolsets.{vendor}" for vendor in ("a2a", "agentcore", "cortex", "foundry", "vertex")),
)


class _Apps:
    def __get__(self, instance: object, owner: type) -> list[dict[str, Any]]:
        from airflow_managed_agents.plugin.app import app

        return [{"app": app, "url_prefix": f"/{_ROUTE}", "name": "Managed agents"}]


class ManagedAgentsPlugin(AirflowPlugin):
    name = "managed_agents"
    fastapi_apps = _Apps()
    external_views = [  # noqa: RUF012
        {
            "name": "Agent calls",
            "destination": "task_instance",
            "url_route": _ROUTE,
            # Relative, so that it follows the UI's <base> under any path prefix. The UI encodes the values.
            "href": _ROUTE + "/?dag={DAG_ID}&run={RUN_ID}&task={TASK_ID}&map_index={MAP_INDEX}",
        }
    ]

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """
        Pre-import in the Dag processor, which itself does that only for modules under ``airflow.``.

        It forks for every parse, and each would otherwise spend a second on importing pydantic-ai. A listener's
        ``on_starting`` will not do: while any listener is installed, Airflow refuses ``end_from_trigger`` tasks.
        """
        if sys.argv[1:2] == ["dag-processor"] and conf.getboolean("dag_processor", "parsing_pre_import_modules"):
            for module in _FOR_DAG_FILES:
                try:
                    import_module(f"airflow_managed_agents.{module}")
                except Exception as error:  # A Dag file that needs the module gets the error where its author looks.
                    log.warning("Could not pre-import %s: %r", module, error)
