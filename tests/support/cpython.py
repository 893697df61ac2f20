"""Runs one script on CPython and in the sandbox, both in virtual time, with the same agents and inputs."""

import ast
import asyncio
import copy
import inspect
import json
import re
import warnings
from pathlib import Path

from pydantic import BaseModel

from airflow_managed_agents import AgentFailed, AgentRejected
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.testing import FakeAgent
from tests.support.tries import VirtualTask
from tests.support.virtual import VirtualLoop, VirtualMachine

CORPUS = Path(__file__).parent.parent / "script" / "corpus"
TICKETS = [
    {"id": 1, "text": "Refund order 1042, please", "amount": 19.99, "tags": ["billing", "vip"], "day": "2026-03-01"},
    {"id": 2, "text": "Error 500 on login", "amount": 0, "tags": ["auth"], "day": "2026-03-02"},
    {"id": 3, "text": "Où est ma commande ?", "amount": 250.5, "tags": [], "day": "2026-03-02"},
    {"id": 4, "text": "REJECT this one", "amount": None, "tags": ["spam"], "day": "2026-03-05"},
    {"id": 5, "text": "refund twice\nthanks", "amount": 7, "tags": ["billing"], "day": "2026-03-09"},
]


class Label(BaseModel):
    category: str
    score: int
    reason: str


class Rejected(Exception):
    reason = property(lambda self: str(self).partition(":")[0])


def scripts_in(name):
    """By name, the scripts of a file of the corpus."""
    _, *parts = re.split(r"(?m)^#### (.*)\n", (CORPUS / name).read_text("utf-8"))
    return dict(zip(parts[::2], parts[1::2], strict=True))


async def answer(prompt, rejected=AgentRejected, failed=AgentFailed):
    await asyncio.sleep(1e6 if "HANG" in prompt else 0.1 if "SLOW" in prompt else 0.001)
    if "REJECT" in prompt:
        raise rejected("content_filter: no")
    if "CRASH" in prompt:
        raise failed("crashed: boom")
    return prompt.partition("say:")[2] if "say:" in prompt else f"re: {prompt}"


async def label(prompt):
    await asyncio.sleep(0.001)
    category = "refund" if "refund" in prompt.lower() else "bug" if "error" in prompt.lower() else "other"
    return {"category": category, "score": len(prompt) % 10, "reason": "because"}


def on_cpython(source):
    """Return the script's value as JSON data, and the prompts of ``ask``."""
    errors = {name: type(name, (Exception,), dict(vars(Rejected))) for name in ("AgentRejected", "AgentFailed")}
    prompts = []

    async def ask(prompt):
        prompts.append(prompt)
        return await answer(prompt, *errors.values())

    names = {"__name__": "__main__", "ask": ask, "classify": label, "tickets": copy.deepcopy(TICKETS), **errors}

    async def run():
        tree = ast.parse(source)
        tree.body[-1] = ast.copy_location(ast.Assign([ast.Name("_", ast.Store())], tree.body[-1].value), tree.body[-1])
        code = compile(ast.fix_missing_locations(tree), "script", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, names)):
            await running
        return json.loads(json.dumps(names["_"]))

    with warnings.catch_warnings(), asyncio.Runner(loop_factory=VirtualLoop) as runner:
        warnings.simplefilter("ignore")
        runner.get_loop().set_exception_handler(lambda *_: None)  # Such as for an exception that nothing read.
        return runner.run(run()), prompts


class _Instant(VirtualMachine):
    def __init__(self, kind):
        super().__init__()
        self._kind, self.write_delay, self.sandbox_delay = kind, lambda: 0, lambda: 0

    def sandbox(self, limits, max_sleep=None):
        return super().sandbox(limits, max_sleep, self._kind)


def task_for(source, sandbox=Sandbox, **options):
    """Its first toolset is ``ask``."""
    agents = [
        FakeAgent("ask", answer, replayable=True),
        FakeAgent("classify", label, output_type=Label, send_schema=False, replayable=True),
    ]
    task = VirtualTask(source, agents, **{"max_failures": None, "max_concurrency": 1000} | options)
    task.machine = _Instant(sandbox)
    return task
