"""A prompt agent's run that one of its tools has ended."""

import pytest

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import AgentFailed, Reached, TerminalAgentError
from airflow_managed_agents.toolsets.failures import Bucket
from tests.support.foundry import error_reply
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, answering, failure_of

USER = "tool_user_error"


def kind_of(error, failure):
    if failure.is_outage:
        return "throttle" if failure.throttled else "outage"
    assert type(error) is (TerminalAgentError if failure.bucket is Bucket.TERMINAL else AgentFailed)
    return "terminal" if failure.bucket is Bucket.TERMINAL else "failed"


@pytest.mark.parametrize("in_a_200", [False, True])
@pytest.mark.parametrize(
    ("code", "words", "kind"),
    [
        (USER, "A user error occurred while executing a tool call.", "failed"),
        (USER, "The tool returned 404 for claim C-503.", "failed"),
        (USER, "There is no order 429, nor one at error 500-B.", "failed"),
        (USER, "The tool's server answered with status code 429.", "throttle"),
        (USER, "Response status code does not indicate success: 503.", "outage"),
        (USER, "The request to the MCP server timed out.", "outage"),
        ("tool_server_error", "It went wrong.", "outage"),
        (USER, "Response status code does not indicate success: 403.", "terminal"),
        (USER, "Failed to fetch access token.", "terminal"),
    ],
)
def test_it_has_reached_the_agent_and_only_one_prompts_failure_can_be_caught(server, in_a_200, code, words, kind):
    if in_a_200:
        server.respond = answering(lambda stream: [stream.emit_failed(code=code, message=words)])
    else:
        server.script(error_reply(400, code, words))
    error, failure = failure_of(agent(background=in_a_200))
    assert (kind_of(error, failure), failure.reached, server.count()) == (kind, Reached.YES, 1)
    assert words in str(error)


def test_a_script_catches_it_and_goes_on(server):
    server.script(error_reply(400, USER, "No such ticker."))
    script = "try:\n    await ask('a')\nexcept AgentFailed as error:\n    said = str(error)\n[said, await ask('b')]"
    said, answer = Workflow(script, toolsets=[agent()]).run_sync()
    assert said.startswith("crashed: one of the agent's tools failed: No such ticker.")
    assert (answer, server.count()) == ("echo: b", 2)
