"""The call that a ``build_payload`` gets."""

import copy
from dataclasses import asdict, replace

import pytest

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._replies.callables import payload_of
from airflow_managed_agents.toolsets.call import AgentCall


@pytest.mark.parametrize(
    "build",
    [
        lambda call: replace(call, prompt="b").data,
        lambda call: replace(call, data=call.data).data,
        lambda call: asdict(call)["data"],
        lambda call: copy.copy(call).data,
        lambda call: isinstance(call, AgentCall) and call.data,
    ],
)
def test_it_is_an_agent_call(build):
    assert payload_of(AgentCall(data={"n": 1}), build, "prompt") == {"n": 1}


def test_making_a_copy_does_not_count_as_sending_the_data():
    with pytest.raises(TerminalAgentError, match=r"does not read call\.data"):
        payload_of(AgentCall(data={"n": 1}), lambda call: replace(call, prompt="b").prompt, "prompt")


def test_what_it_sets_is_kept_and_the_data_is_its_own():
    def build(call):
        call.request_id = "mine"
        return call.data["rows"].pop()

    assert payload_of(call := AgentCall(data={"rows": [1]}), build, "prompt") == 1
    assert (call.request_id, call.data) == ("mine", {"rows": [1]})
