"""What Airflow gives a task, in memory. It needs only the provider's public names, as tests/release does."""

import json
import uuid
from types import SimpleNamespace

import pytest
from airflow.providers.common.ai.hooks.pydantic_ai import PydanticAIHook
from airflow.sdk.exceptions import TaskAwaitingInput
from airflow.sdk.execution_time import task_runner
from pydantic_ai.exceptions import ModelHTTPError

from airflow_managed_agents import AgentWorkflowOperator, LLMWorkflowOperator
from tests.support.models import ScriptedModel


class Instance:
    """One task instance: its store, its tries, its model, and its one human-in-the-loop request."""

    def __init__(self, monkeypatch):
        #: The state store, and those of its keys that never expire.
        self.values, self.kept = {}, set()
        self.request = self.paused = None
        self.ti = SimpleNamespace(
            id=uuid.uuid4(), dag_id="d", run_id="r", task_id="t", map_index=-1, try_number=0, max_tries=9
        )
        monkeypatch.setenv("AIRFLOW_CONN_LLM", json.dumps({"conn_type": "pydanticai", "extra": {"model": "test"}}))
        monkeypatch.setattr(PydanticAIHook, "get_conn", lambda hook: self.model.model)
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", self, raising=False)

    def define(self, *turns, **options):
        self.model = ScriptedModel(*turns)
        self.options = {"prompt": "Go.", "llm_conn_id": "llm", "toolsets": [], "durable": True, **options}
        return self.model

    def define_script(self, script, **options):
        self.options = {"script": script, "toolsets": [], "durable": True, **options}

    def get(self, key):
        return self.values.get(key)

    def set(self, key, value, retention=None):
        self.values[key] = json.loads(json.dumps(value, allow_nan=False))  # Airflow's store holds only strict JSON.
        if retention is not None:
            self.kept.add(key)

    def send(self, message):
        if message.type == "CreateHITLDetailPayload":
            self.request = self.request or message
        return self.request

    @property
    def context(self):
        return {"ti": self.ti, "task_state_store": self}

    def operator(self):
        kind = AgentWorkflowOperator if "script" in self.options else LLMWorkflowOperator
        return kind(task_id="t", **self.options)

    def run(self, **changes):
        self.options |= changes
        self.ti.try_number += 1
        return self.operator().execute(self.context)

    def fail(self, kind=ModelHTTPError, match=None, **changes):
        with pytest.raises(kind, match=match) as raised:
            self.run(**changes)
        return raised.value

    def pause(self, **changes):
        self.paused = self.fail(TaskAwaitingInput, require_approval=True, **changes)

    def answer(self, option="Approve", **event):
        event = event or {"chosen_options": [option], "responded_by_user": {"name": "admin"}}
        arguments = {**self.paused.kwargs, "event": event}
        return self.operator().resume_execution(self.paused.method_name, arguments, self.context)

    def clear(self):
        self.ti.max_tries = self.ti.try_number + 9
