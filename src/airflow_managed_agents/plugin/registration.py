"""What Airflow loads. Every one of its processes does, so the web app is built only when the API server asks."""

from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

_ROUTE = "managed-agents"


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
