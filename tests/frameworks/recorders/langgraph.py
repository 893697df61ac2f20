"""LangChain's agent and plain LangGraph graphs, behind AWS's server library."""

import json
import operator
from functools import reduce

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from pydantic import BaseModel

from recorders.hosting import ANSWER, LOOK, PROMPT, SCRIPTS, SOURCE, Turn, add, returned, streamed

INPUT = {"messages": [{"role": "user", "content": PROMPT}]}
THREAD = {"configurable": {"thread_id": "1"}}
USAGE = {"input_tokens": 12, "output_tokens": 4, "total_tokens": 16, "input_token_details": {"cache_read": 10}}


class Sum(BaseModel):
    total: int


class Model(BaseChatModel):
    turns: list
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _stream(self, messages, stop=None, run_manager=None, **options):
        return (ChatGenerationChunk(message=chunk) for chunk in self._chunks())

    def _generate(self, messages, stop=None, run_manager=None, **options):
        message = message_chunk_to_message(reduce(operator.add, self._chunks()))
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _chunks(self):
        turn = self.turns.pop(0)
        for piece in turn.pieces:
            yield AIMessageChunk([{"type": "text", "text": piece, "index": 0}] if turn.cites else piece)
        if turn.cites:
            note = {"type": "citation", "title": SOURCE["title"], "url": SOURCE["url"], "cited_text": SOURCE["text"]}
            yield AIMessageChunk([{"type": "text", "text": "", "index": 0, "annotations": [note]}])
        if turn.error:
            raise turn.error
        if turn.tool:
            call = {"name": turn.tool[0], "args": json.dumps(turn.tool[1]), "id": f"t{len(self.turns)}", "index": 1}
            yield AIMessageChunk("", tool_call_chunks=[call])
        yield AIMessageChunk("", usage_metadata=USAGE, response_metadata={"finish_reason": turn.finish})


def agent(turns, tools=(add,), **options):
    return create_agent(Model(turns=list(turns)), tools, **options)


def asks_first():
    return agent([LOOK], middleware=[HumanInTheLoopMiddleware({"add": True})], checkpointer=InMemorySaver())


def typed():
    return agent([Turn(tool=("Sum", {"total": 5}), finish="tool_calls")], response_format=Sum)


def branches():
    graph = StateGraph(MessagesState)
    for name, text in {"risk": "Risk: low", "cost": "Cost: 42"}.items():
        model = Model(turns=[Turn((text,))])
        graph.add_node(name, lambda state, model=model: {"messages": [model.invoke(state["messages"])]})
        graph.add_edge(START, name)
    return graph.compile(checkpointer=InMemorySaver()).with_config(max_concurrency=1)


async def blocks_by_node(graph):
    """The events of the LangChain template in AWS's ``agentcore`` command."""
    async for message, origin in graph.astream(INPUT, THREAD, stream_mode="messages"):
        if isinstance(message, AIMessageChunk) and message.content_blocks:
            yield {"node": origin["langgraph_node"], "content": message.content_blocks}


async def record():
    for name, turns in SCRIPTS.items():
        if name not in ("length", "filtered"):  # The template's events leave the finish reason out.
            yield f"template_{name}", await streamed(blocks_by_node(agent(turns)))
        if name not in ("crash", "throttle"):  # These are a 500, with no body that AWS passes on.
            yield f"state_{name}", await returned(await agent(turns).ainvoke(INPUT))
    yield "template_interrupt", await streamed(blocks_by_node(asks_first()))
    yield "template_branches", await streamed(blocks_by_node(branches()))
    yield "state_interrupt", await returned(await asks_first().ainvoke(INPUT, THREAD))
    yield "state_structured", await returned(await typed().ainvoke(INPUT))
    yield "state_branches", await returned(await branches().ainvoke(INPUT, THREAD))
    yield "message", await returned((await agent([ANSWER]).ainvoke(INPUT))["messages"][-1])

    remembering = agent([Turn(("Hello.",)), LOOK, ANSWER], checkpointer=InMemorySaver())
    await remembering.ainvoke(INPUT, THREAD)
    yield "state_second_turn", await returned(await remembering.ainvoke(INPUT, THREAD))
    hurried = create_react_agent(Model(turns=[LOOK, LOOK]), [add])
    yield "state_out_of_steps", await returned(await hurried.ainvoke(INPUT, {"recursion_limit": 2}))

    for mode in ("messages", "updates", "values"):
        for name in ("tool", "length", "throttle"):
            yield f"{mode}_{name}", await streamed(agent(SCRIPTS[name]).astream(INPUT, stream_mode=mode))
        yield f"{mode}_interrupt", await streamed(asks_first().astream(INPUT, THREAD, stream_mode=mode))
        yield f"{mode}_branches", await streamed(branches().astream(INPUT, THREAD, stream_mode=mode))
    yield "updates_structured", await streamed(typed().astream(INPUT, stream_mode="updates"))
    both = ["messages", "updates"]
    yield "two_modes_tool", await streamed(agent(SCRIPTS["tool"]).astream(INPUT, stream_mode=both))
    yield "v2_tool", await streamed(agent(SCRIPTS["tool"]).astream(INPUT, stream_mode=both, version="v2"))
    yield "v2_state", await returned(await agent(SCRIPTS["tool"]).ainvoke(INPUT, version="v2"))
    yield "v2_interrupt", await returned(await asks_first().ainvoke(INPUT, THREAD, version="v2"))
