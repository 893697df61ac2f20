"""``@task.agent_workflow``: what of a Dag file reaches the sandbox."""

import asyncio
import functools
import json as js
import math
from collections import Counter
from math import pi

import pytest
from airflow.sdk import DAG, task

from airflow_managed_agents import AgentFunction
from airflow_managed_agents import AgentRejected as Refused
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import ScriptError

LIMIT = 3
workflow = task.agent_workflow(toolsets=[FakeAgent("ask", lambda p: Refused("no") if p == "bad" else p.upper())])


def run(decorated, *args, context=None, **kwargs):
    with DAG("d"):
        operator = decorated(*args, **kwargs).operator
    return operator.execute(context or {})


def test_inputs_agents_modules_and_exceptions():
    @workflow
    async def review(
        claims: list[str],  # A comment in the signature.
        scale: int = LIMIT,
        *,
        ask: AgentFunction,
        suffix: str,
    ) -> dict:
        """A docstring."""

        async def one(claim: AgentFunction) -> str:
            try:
                return await ask(claim)
            except Refused as refusal:
                return str(refusal)

        claims = claims * scale
        text = """a
    b"""
        counts = Counter(await asyncio.gather(*map(one, claims)))
        return {"counts": js.dumps(dict(counts)), "n": math.floor(pi), "text": text + suffix}

    assert run(review, ["a", "bad"], suffix="!") == {
        "counts": '{"A": 3, "other: no": 3}',
        "n": 3,
        "text": "a\n    b!",
    }


def test_an_import_survives_a_local_of_the_same_name():
    @workflow
    async def area():
        def twice(pi):
            return 2 * pi

        return twice(math.floor(pi))

    assert run(area) == 6


def test_context_parameters_are_filled():
    @workflow
    async def stamp(ds=None, *, run_id): return [ds, run_id]  # fmt: skip

    assert run(stamp, context={"ds": "2026-01-01", "run_id": "r"}) == ["2026-01-01", "r"]


def test_an_error_names_this_file_and_line():
    @workflow
    async def divide(n):
        return 1 / n

    with pytest.raises(ScriptError) as error:
        run(divide, 0)
    line = divide.function.__wrapped__.__code__.co_firstlineno + 2
    assert str(error.value) == f"ZeroDivisionError: division by zero\n  at {__file__}, line {line}: return 1 / n"


def test_globals_that_cannot_be_taken_in_are_refused_at_parse():
    local = object()

    async def uses_closure():
        return local

    async def uses_module():
        return pytest.__name__

    async def forgets_agent():
        return await ask("a")  # noqa: F821

    for function, message in {
        uses_closure: "uses 'local'.*Pass it in",
        uses_module: "uses 'pytest'.*no module pytest",
        forgets_agent: "uses 'ask'.*Pass it in.*An agent is a keyword-only parameter",
    }.items():
        with pytest.raises(ScriptError, match=message):
            workflow(function)


def test_functions_that_cannot_be_scripts():
    async def anything(**kwargs): ...

    async def plain(): ...

    for function, message in (
        (lambda: 1, "needs an `async def`"),
        (anything, "cannot take"),
        (functools.wraps(plain)(anything.__class__(plain.__code__, {})), "another decorator"),
    ):
        with pytest.raises(TypeError, match=message):
            workflow(function)


def test_a_misspelt_agent_parameter():
    @workflow
    async def review(*, aks):
        return await aks("a")

    with pytest.raises(ScriptError, match=r"'aks' was given no value.*The tools are: ask"):
        run(review)
