"""Which agent runs, and under which role and warehouse, as a path and headers."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from airflow_managed_agents.exceptions import TerminalAgentError

_HEADERS = {"role": "X-Snowflake-Role", "warehouse": "X-Snowflake-Warehouse"}


class Target(NamedTuple):
    """The toolset's arguments, as their templates rendered."""

    database: str
    schema: str
    agent_name: str
    agent_version: str | None
    role: str | None
    warehouse: str | None

    def run_path(self) -> str:
        path = (
            f"/api/v2/databases/{segment('database', self.database)}/schemas/{segment('schema', self.schema)}"
            f"/agents/{segment('agent_name', self.agent_name)}"
        )
        if self.agent_version is not None:
            path += f"/versions/{segment('agent_version', self.agent_version)}"
        return f"{path}:run"

    def headers(self) -> dict[str, str]:
        given = {name: value for name in _HEADERS if (value := getattr(self, name)) is not None}
        return {_HEADERS[name]: _header_value(name, value) for name, value in given.items()}

    def unused(self, of_connection: Mapping[str, str]) -> list[str]:
        """A connection's role and warehouse were chosen for SQL, and may not suit the agent, so they only warn."""
        return [
            f"its {name} is not used, so the agent runs with the user's default {name}. To use it, give the toolset "
            f"{name}={value!r}."
            for name, value in of_connection.items()
            if getattr(self, name) is None
        ]


def segment(argument: str, value: object) -> str:
    # Quoting leaves dots alone, and a client resolves a segment of dots against the path before it.
    if value is None or not str(value).strip(". "):
        raise TerminalAgentError(f"{argument} is {value!r}, which is no Snowflake name. Check its template.")
    return quote(str(value), safe="")


def _header_value(argument: str, value: object) -> str:
    if not re.fullmatch("[ -~]+", text := str(value).strip()):
        raise TerminalAgentError(f"{argument} is {value!r}, but must be a name in ASCII. Check its template.")
    return text
