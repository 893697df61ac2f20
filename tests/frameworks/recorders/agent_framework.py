"""Microsoft Agent Framework's responses and updates, as their ``to_dict()``."""

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    tool,
)

from recorders.hosting import LOOK, PROMPT, SCRIPTS, SOURCE, add, returned, streamed

USAGE = {"input_token_count": 12, "output_token_count": 4, "cache_read_input_token_count": 10}


class Client(FunctionInvocationLayer, BaseChatClient):
    def __init__(self, turns):
        super().__init__()
        self.turns = list(turns)

    def _inner_get_response(self, *, messages, stream, options, **more):
        async def whole():
            return ChatResponse.from_updates([update async for update in self._updates()])

        return self._build_response_stream(self._updates()) if stream else whole()

    async def _updates(self):
        turn, number = self.turns.pop(0), len(self.turns)

        def update(content, **more):
            return ChatResponseUpdate(contents=[content], role="assistant", message_id=f"m{number}", **more)

        for piece in turn.pieces:
            yield update(Content.from_text(piece))
        if turn.cites:
            note = {"type": "citation", "title": SOURCE["title"], "url": SOURCE["url"], "snippet": SOURCE["text"]}
            yield update(Content.from_text("", annotations=[note]))
        if turn.error:
            raise turn.error
        if turn.tool:
            yield update(Content.from_function_call(f"t{number}", turn.tool[0], arguments=turn.tool[1]))
        yield update(Content.from_usage(USAGE), finish_reason=turn.finish)


def agent(turns, approval_mode="never_require"):
    return Agent(Client(turns), id="adder", name="adder", tools=[tool(add, approval_mode=approval_mode)])


def agents():
    return {name: agent(turns) for name, turns in SCRIPTS.items()} | {"interrupt": agent([LOOK], "always_require")}


async def record():
    for name, each in agents().items():
        updates = (update.to_dict() async for update in each.run(PROMPT, stream=True))
        yield f"updates_{name}", await streamed(updates)
    for name, each in agents().items():
        if name not in ("crash", "throttle"):
            yield f"response_{name}", await returned((await each.run(PROMPT)).to_dict())
