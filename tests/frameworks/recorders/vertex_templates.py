"""What ``query`` returns in Google's templates for LangGraph, LangChain, AG2 and LlamaIndex."""

import contextlib
import io
import json
from types import SimpleNamespace

from agentplatform.frameworks.ag2 import AG2Agent
from agentplatform.frameworks.langchain import LangchainAgent
from agentplatform.frameworks.langgraph import LanggraphAgent
from agentplatform.frameworks.llama_index import LlamaIndexQueryPipelineAgent
from autogen import ConversableAgent
from llama_index.core import Document, SummaryIndex
from llama_index.core.llms import ChatMessage, CompletionResponse, MockLLM
from llama_index.core.node_parser import SentenceSplitter

from recorders import langgraph
from recorders.hosting import LOOK, PROMPT, SCRIPTS, SOURCE, add


def reply(template, **arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return "json", json.dumps({"output": template.query(input=PROMPT, **arguments)})


def on_script(template, turns, **options):
    return template("scripted", tools=[add], model_builder=lambda **_: langgraph.Model(turns=list(turns)), **options)


class WithoutModel(ConversableAgent):
    def update_tool_signature(self, *arguments, **options):
        """There is no model to tell of the tool."""


def ag2(*replies):
    def build(**options):
        agent, script = WithoutModel("adder", llm_config=False, human_input_mode="NEVER"), iter(replies)
        agent.register_reply([ConversableAgent, None], lambda *_, **__: (True, next(script, None)))
        return agent

    return AG2Agent("scripted", "adder", runnable_builder=build, tools=[add])


class Llama(MockLLM):
    def complete(self, prompt, formatted=False, **options):
        return CompletionResponse(text="The sum is 5")


def llama_index(run):
    # LlamaIndex has dropped the QueryPipeline that the template builds by default.
    return LlamaIndexQueryPipelineAgent(
        "scripted",
        model_builder=lambda **_: Llama(),
        runnable_builder=lambda model, **_: SimpleNamespace(run=lambda input: run(model, input)),
    )


def search(*documents):
    index = SummaryIndex.from_documents(documents, transformations=[SentenceSplitter()])
    return llama_index(lambda model, prompt: index.as_query_engine(llm=model).query(prompt))


async def record():
    for name in ("tool", "length"):
        yield f"langgraph_{name}", reply(on_script(LanggraphAgent, SCRIPTS[name]))
    for name, build in {"interrupt": langgraph.asks_first, "structured": langgraph.typed}.items():
        template = on_script(LanggraphAgent, [], runnable_builder=lambda build=build, **_: build())
        yield f"langgraph_{name}", reply(template, config=langgraph.THREAD)
    yield "langchain_tool", reply(on_script(LangchainAgent, SCRIPTS["tool"]))
    yield (
        "langchain_out_of_steps",
        reply(on_script(LangchainAgent, [LOOK], agent_executor_kwargs={"max_iterations": 1})),
    )

    call = {"id": "t1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
    look = {"content": "Let me add.", "tool_calls": [call]}
    yield "ag2_tool", reply(ag2(look, "The sum is 5"), max_turns=2)
    yield "ag2_no_turn_limit", reply(ag2(look, "The sum is 5", "TERMINATE"))
    yield "ag2_out_of_turns", reply(ag2(look), max_turns=1)
    yield "ag2_silent", reply(ag2(), max_turns=1)

    about = {"title": SOURCE["title"], "url": SOURCE["url"]}
    yield "llama_index_cited", reply(search(Document(text=SOURCE["text"], metadata=about)))
    yield "llama_index_nothing_found", reply(search())
    yield "llama_index_chat", reply(llama_index(lambda model, prompt: model.chat([ChatMessage(prompt)])))
