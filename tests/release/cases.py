"""
The tasks whose journals are frozen, with their agents and models.

A call's identity rests on the scripts, prompts, names, instructions and output types here. An edit to one of them is
an edit to the user's Dag between two tries, so add a case rather than change one.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from pydantic import BaseModel
from pydantic_ai import Agent, FunctionToolset, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.testing import FakeAgent
from tests.support.instance import Instance
from tests.support.models import status, write

#: Each frozen release, and its commit.
RELEASES = {"0.1.0": "ab2d3f3"}
FIXTURES = Path(__file__).parents[1] / "journal" / "fixtures"


def fixture_path(release, case):
    return FIXTURES / f"{release}-{case}.json"


def pinned_path(release, name):
    return Path(__file__).parent / "pinned" / f"{release}-{name}.json"


class Request(NamedTuple):
    """What reached an agent. ``after`` is a managed agent's handle, or the earlier messages of a local one."""

    agent: str
    prompt: str
    after: str | None = None
    call_id: str | None = None


class Remote(FakeAgent):
    """Its handle spells out the conversation so far. With ``runs``, it names each run and can re-attach to it."""

    def __init__(self, task, name, *, runs=False, **options):
        super().__init__(name, self._reply, tokens=(3, 5), **options)
        self.task, self.runs = task, runs

    def _reply(self, prompt):
        call = self.current_call
        self.task.requests.append(Request(self.tool_name, prompt, call.handle, call.call_id))
        call.request_id = f"request-{len(self.task.requests)}"
        if self.runs:
            call.started(f"run of {prompt}")
        if fault := self.task.faults.get(prompt):
            return fault() if callable(fault) else fault
        if call.in_conversation:
            call.handle = f"{call.handle or 'session'}/{prompt}"
        return f"{self.tool_name}({prompt})"

    async def reattach(self, run_id):
        self.task.requests.append(Request(self.tool_name, f"re-attach to {run_id}", None, self.current_call.call_id))
        return f"{self.tool_name} collected {run_id}"


class Grade(BaseModel):
    score: int


class Task(Instance):
    """The task instance of one case, before its first try."""

    def __init__(self, monkeypatch, case=None):
        super().__init__(monkeypatch)
        self.state = None
        #: All that reached an agent, in order.
        self.requests = []
        #: What managed agents do in place of answering, by prompt: a ``Fail``, or a function.
        self.faults = {}
        if case:
            CASES[case](self)

    @classmethod
    def load(cls, monkeypatch, release, case):
        """The task instance as that release left it."""
        return cls(monkeypatch, case).restore(json.loads(fixture_path(release, case).read_text()))

    def restore(self, saved):
        self.saved, self.values, self.state = saved, dict(saved["store"]), saved["state"]
        self.ti.try_number, self.ti.max_tries = saved["tries"], saved["max_tries"]
        self.request = saved["request"] and SimpleNamespace(**saved["request"])
        self.paused = saved["paused"] and SimpleNamespace(**saved["paused"])
        return self

    def resume(self):
        """Go on as Airflow would: with the person's approval, after a clear, or with a retry."""
        if self.state == "awaiting_input":
            return self.answer()
        if self.state == "failed":
            self.clear()
        return self.run()

    @property
    def sent(self):
        return [(agent, prompt, after) if after else (agent, prompt) for agent, prompt, after, _ in self.requests]

    def define(self, *turns, **options):
        scripted = super().define(*turns, system_prompt="Be exact.", **options)
        respond = scripted.model.function

        async def planner(messages, info):
            if not info.function_tools:
                self.requests.append(Request("helper", messages[-1].parts[-1].content))
            return await respond(messages, info)

        # The model's name is part of a helper's identity.
        scripted.model = FunctionModel(planner, model_name="planner")
        return scripted

    def local(self, name, output_type=str):
        def respond(messages, info):
            parts = [part for message in messages for part in message.parts]
            *earlier, prompt = [part.content for part in parts if isinstance(part, UserPromptPart | TextPart)]
            self.requests.append(Request(name, prompt, "/".join(earlier) or None))
            if info.output_tools:
                return ModelResponse([ToolCallPart(info.output_tools[0].name, {"score": len(prompt)})])
            return ModelResponse([TextPart(f"{name}({prompt})")])

        model = FunctionModel(respond, model_name="local")
        agent = Agent(model, name=name, instructions="Be fair.", output_type=output_type)
        return WorkflowTool(agent, replayable=True)

    def agents(self):
        return [
            Remote(self, "ask", replayable=True),
            Remote(self, "chat", replayable=True, conversations=True),
            Remote(self, "ticket", at_most_once=True),
        ]


CASES = {}
CRITIC = [{"name": "critic", "instructions": "Be harsh"}]


def case(*names):
    def register(define):
        CASES.update(dict.fromkeys(names, define))
        return define

    return register


@case("dialogue")
def dialogue(task):
    task.define(
        'await ask_nobody("C-1")',
        'int(await ticket(await ask("C-1")))',
        '[await ticket(await ask("C-1")), await chat("one", conversation="c"), await grade("C-1")]',
        write('await ask("slowly")', background=True),
        status(4, wait=False),
        status(4),
        write(
            "import asyncio, random\n"
            "await asyncio.sleep(0.01)\n"
            "await ask(str(random.random()))\n"
            'before = [await critic("C-2"), await grade("C-22"), await chat("two", conversation="c")]\n'
            '[before, await ask("C-2"), await chat("three", conversation="c")]',
            helpers=CRITIC,
        ),
        '[await chat("four", conversation="c"), await ask("C-1")]',
        toolsets=[*task.agents(), task.local("grade", Grade)],
        inline_agents=True,
        background=True,
    )


@case("correction")
def correction(task):
    task.define(
        'await chat("one", conversation="c")',
        'await chat("two", conversation="c")\nint(await ticket(await ask("C-1")))',
        '[await ticket(await ask("C-1")), await ticket("C-2")]',
        'await chat("other", conversation="c")',
        toolsets=task.agents(),
    )


@case("approval-waiting", "approval-granted")
def approval(task):
    task.define(
        "def",
        write('[await ticket("C-1"), await critic("C-1"), await ask("C-2")]', helpers=CRITIC),
        'await ask("not approved")',
        toolsets=task.agents(),
        inline_agents=True,
        require_approval=True,
    )


@case("approval-not-durable")
def approval_not_durable(task):
    toolsets = [Remote(task, "ask")]
    task.define("def", 'await ask("C-1")', toolsets=toolsets, require_approval=True, durable=False)


@case("conversation-managed")
def conversation_managed(task):
    script = """
        said = [await chat("one", conversation="c"), await chat("two", conversation="c"), await desk("hello")]
        said + [await ask("C-1"), await chat("three", conversation="c"), await desk("goodbye")]
    """
    desk = Remote(task, "desk", replayable=True, conversations=True, shared=True)
    task.define_script(script, toolsets=[*task.agents(), desk])


@case("conversation-local")
def conversation_local(task):
    script = """
        said = [await tutor("one", conversation="c"), await tutor("two", conversation="c")]
        said + [await ask("C-1"), await tutor("three", conversation="c")]
    """
    task.define_script(script, toolsets=[*task.agents(), task.local("tutor")])


class Down(Remote):
    def _reply(self, prompt):
        self.task.requests.append(Request(self.tool_name, prompt, None, self.current_call.call_id))
        return ConnectionError("down")


@case("in-flight")
def in_flight(task):
    script = """
        import asyncio
        await asyncio.gather(research("C-1"), book("C-2", key="C-2"), primary("C-3"), ask("C-4"), ask("C-5"))
    """
    standbys = [Down(task, "first_standby"), Remote(task, "second_standby", runs=True)]
    toolsets = [
        *task.agents(),
        Remote(task, "research", runs=True, replayable=True),
        Remote(task, "book", runs=True, at_most_once=True),
        Down(task, "primary", replayable=True, fallback=standbys),
    ]
    task.define_script(script, toolsets=toolsets)


@case("unknown-outcome", "settled-answer", "settled-resend")
def unknown_outcome(task):
    script = "[await ticket(await ask(claim), key=claim) for claim in claims]"
    task.define_script(script, inputs={"claims": ["C-1", "C-2", "C-3"]}, toolsets=task.agents())


@case("settled-answer-json")
def function_tool(task):
    def pay(ctx: RunContext, amount: int) -> dict:
        task.requests.append(Request("pay", str(amount), None, ctx.tool_call_id))
        if amount in task.faults:
            raise ConnectionError("down")
        return {"paid": amount}

    toolsets = [WorkflowTool(FunctionToolset([pay]), at_most_once=True)]
    task.define_script("[await pay(10), await pay(20), await pay(30)]", toolsets=toolsets)


@case("held", "settled-release")
def reworded(task):
    script = '[await ticket(wording), await ask("C-1")]'
    task.define_script(script, inputs={"wording": "new wording"}, toolsets=task.agents())


@case("run-record")
def run_record(task):
    script = """
        answers = []
        for claim in "C-1", "C-2", "C-3":
            try:
                answers.append(await ask(claim, key=claim))
            except AgentRejected:
                answers.append(None)
        answers
    """
    task.define_script(script, toolsets=[Remote(task, "ask", replayable=True)], durable=False)
