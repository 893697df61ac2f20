"""The frameworks that are read, in the order in which they are tried."""

from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.adk import AdkReader, is_adk_event
from airflow_managed_agents.toolsets._replies.frameworks.ag2 import Ag2Reader
from airflow_managed_agents.toolsets._replies.frameworks.ag_ui import AgUiReader
from airflow_managed_agents.toolsets._replies.frameworks.agent_framework import AgentFrameworkReader
from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.frameworks.claude import ClaudeReader
from airflow_managed_agents.toolsets._replies.frameworks.langgraph import LangGraphReader
from airflow_managed_agents.toolsets._replies.frameworks.llama_index import LlamaIndexReader
from airflow_managed_agents.toolsets._replies.frameworks.strands import StrandsReader


class _Adk(Reader):
    """ADK's reader among other events. Vertex, whose stream holds nothing else, uses it directly."""

    judges_errors = lists_a_run = True
    opens = staticmethod(is_adk_event)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._run = AdkReader(self._call)

    def speaks(self, event: Any) -> bool:
        return bool(event.get("content")) or event.get("output") is not None

    def add(self, event: Any) -> None:
        request_id = self._call.request_id
        self._run.add(event)
        self._call.request_id = request_id or self._call.request_id  # The host's own is the one that its logs know.

    @property
    def error(self) -> Exception | None:
        return self._run.error

    def check_end(self) -> None:
        self._run.check_end(concluded=self._concluded)

    def answer(self) -> Any:
        return self._run.answer()


#: Strands is last, since other frameworks' events can hold a message that looks like one of its own.
READERS: tuple[type[Reader], ...] = (
    _Adk,
    AgUiReader,
    ClaudeReader,
    AgentFrameworkReader,
    LangGraphReader,
    Ag2Reader,
    LlamaIndexReader,
    StrandsReader,
)


def reader_for(event: Any) -> type[Reader] | None:
    return next((reader for reader in READERS if reader.opens(event)), None)
