"""AG-UI events from Agent Framework's adapter, behind AWS's AG-UI server."""

from agent_framework_ag_ui import AgentFrameworkAgent
from bedrock_agentcore.runtime.ag_ui import build_ag_ui_app

from recorders.agent_framework import agents
from recorders.hosting import PROMPT, post

RUN = {"threadId": "t", "runId": "r", "state": {}, "tools": [], "context": [], "forwardedProps": {}}


def app(agent):
    async def entrypoint(run):
        async for event in AgentFrameworkAgent(agent).run(run.model_dump(exclude_none=True)):
            yield event

    return build_ag_ui_app(entrypoint)


async def record():
    for name, agent in agents().items():
        if name not in ("cited", "length", "filtered"):  # The protocol has no place for these.
            yield name, await post(app(agent), RUN | {"messages": [{"id": "u", "role": "user", "content": PROMPT}]})
