"""ADK's events, as its own server dumps them, behind AWS's server library."""

from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types

from recorders.hosting import PROMPT, SCRIPTS, SOURCE, Turn, add, returned, streamed

FINISH = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
USAGE = {"prompt_token_count": 12, "cached_content_token_count": 10, "candidates_token_count": 4}


class Model(BaseLlm):
    turns: list

    async def generate_content_async(self, llm_request, stream=False):
        if (turn := self.turns.pop(0)).error:
            raise turn.error
        parts = [types.Part(text="".join(turn.pieces))]
        if turn.tool:
            parts.append(types.Part.from_function_call(name=turn.tool[0], args=turn.tool[1]))
        source = {"retrieved_context": {"title": SOURCE["title"], "uri": SOURCE["url"], "text": SOURCE["text"]}}
        yield LlmResponse(
            content=types.Content(role="model", parts=parts),
            finish_reason=FINISH.get(turn.finish, "STOP"),
            usage_metadata=USAGE,
            grounding_metadata={"grounding_chunks": [source]} if turn.cites else None,
        )


def agent(turns, name="adder"):
    return LlmAgent(name=name, model=Model(model="scripted", turns=list(turns)), tools=[add])


async def events(root):
    runner = InMemoryRunner(root)
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="u")
    message = types.UserContent(PROMPT)
    async for event in runner.run_async(user_id="u", session_id=session.id, new_message=message):
        event.timestamp = 0
        yield event.model_dump(mode="json", by_alias=True, exclude_none=True)


async def record():
    for name, turns in SCRIPTS.items():
        yield name, await streamed(events(agent(turns)))
    both = [agent([Turn((text,))], name) for name, text in {"risk": "Risk: low", "cost": "Cost: 42"}.items()]
    yield "branches", await streamed(events(ParallelAgent(name="both", sub_agents=both)))
    for name in ("tool", "length"):
        yield f"list_{name}", await returned([event async for event in events(agent(SCRIPTS[name]))])
