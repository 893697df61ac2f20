"""``@task.agent_workflow`` with the constants, helpers and classes of Dag files as people write them."""

import asyncio
import importlib
import json
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_managed_agents.cli.checker import check_file
from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.script.source import excerpted_lines

HEAD = """\
from airflow.sdk import DAG, task
from airflow_managed_agents import AgentFunction, AgentWorkflowOperator
from airflow_managed_agents.testing import FakeAgent
agent, events = FakeAgent("ask", str.upper), []
workflow = task.agent_workflow(toolsets=[agent], on_event=events.append)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write a Dag file, and modules beside it, and import it. Its text starts on line 6."""
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "no database")
    names = {"a_dag"}

    def load(text, *, zipped=False, **others):
        files = {"a_dag": HEAD + textwrap.dedent(text).lstrip("\n"), **others}
        names.update(files)
        if zipped:
            with zipfile.ZipFile(tmp_path / "dags.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                for name, source in files.items():
                    archive.writestr(f"{name}.py", "\ufeff" + source.replace("\n", "\r\n"))
        else:
            for name, source in files.items():
                (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "dags.zip" if zipped else tmp_path)
        return importlib.import_module("a_dag")

    yield load
    for name in names:
        sys.modules.pop(name, None)


def run(decorated, *args):
    with DAG("d"):
        operator = decorated(*args).operator
    return operator.execute({})


def failure(decorated, *args):
    with pytest.raises((ScriptError, AirflowFailException)) as error:
        run(decorated, *args)
    return str(error.value)


def checked(module):
    problems = check_file(Path(module.__file__), tools=(), inputs=(), connections=False)
    return [(Path(problem.file).name, problem.line, problem.message) for problem in problems]


def started(module):
    return next(event for event in module.events if event.kind == "script_started")


AS_IN_PYTHON = {
    "a constant and a helper": """
        MAX_CHARS = 3
        def clip(text): return text[:MAX_CHARS]
        def prompt_for(claim):
            return f'''Review
          {clip(claim)}'''
        @workflow
        async def main(*, ask): return await ask(prompt_for("abcdef"))
    """,
    "defined or changed further down": """
        LABELS = ["a"]
        @workflow
        async def main(): return [LABELS, later(), LAST, format(1)]
        def later(): return LAST + 1
        def format(value): return "mine"
        LABELS.append("b")
        LAST = 1
    """,
    "an async helper that is given the agent": """
        import asyncio
        from airflow_managed_agents import AgentRejected as No
        async def one(ask: AgentFunction, claim: str) -> str:
            try:
                return await ask(claim)
            except No:
                return "no"
        @workflow
        async def main(*, ask): return await asyncio.gather(*[one(ask, claim) for claim in "ab"])
    """,
    "kinds of data": """
        import datetime as dt, decimal, os, re
        KINDS = (("a", 1.5), {(1, 2): b"x", None: float("inf")}, dt.date(2026, 1, 2), decimal.Decimal("1.10"))
        SETS = [{"b"}, frozenset({2}), range(1, 9, 2), dt.timezone(dt.timedelta(hours=1))]
        FOLDER, FLAGS = os.getcwd(), re.I | re.M
        @workflow
        async def main(): return [repr(KINDS), repr(SETS), FOLDER, bool(re.match("a", "A", FLAGS))]
    """,
    "patterns": """
        import re
        VERDICT = re.compile(r"verdict: (\\w+)", re.IGNORECASE)
        RULES = {"digits": re.compile(r"\\d+"), "none": None}
        @workflow
        async def main(): return [VERDICT.search("VERDICT: yes").group(1), RULES["digits"].findall("1 22")]
    """,
    "classes and their instances": """
        from collections.abc import Sequence
        from dataclasses import dataclass, field
        LIMIT = 2
        class Named:
            LIMIT = LIMIT
            __own = len("abc")
            def __init__(self, name): self.name = name
        class Greeter(Named):
            def greet(self, times=LIMIT * 2): return self.name * times
        @dataclass(frozen=True)
        class Persona:
            name: str
            votes: int = LIMIT + 1
            tags: Sequence[str] = field(default_factory=lambda: [LIMIT])
            weight: float = field(default=LIMIT / 4)
        PANEL = [Persona("a"), Persona("b", votes=9)]
        LIMIT = 5
        @workflow
        async def main(): return [repr(PANEL), repr(Persona("c")), Greeter("x").greet(), Named.LIMIT]
    """,
    "defaults are those of the definition": """
        import os
        N = 1
        def then(é="é", n=N, *, pid=os.getpid(
        ), key=lambda v: v + N): return [é, n, pid, key(1)]
        N = 2
        @workflow
        async def main(): return [then(), N]
    """,
    "tables of functions, recursion and a cache": """
        import functools, json
        def route(kind): return ROUTES[kind](3)
        @functools.lru_cache(maxsize=None)
        def fact(n): return n * fact(n - 1) if n else 1
        ROUTES = {"self": route, "fact": fact, "text": str, "json": json.dumps}
        other_name = route
        @workflow
        async def main(): return [route("fact"), other_name("text"), route("json")]
    """,
    "inside a function": """
        def build(region):
            size = 2
            def prompt(claim, n=size):
                return f'''{region}
                {claim * n}'''
            @workflow
            async def main(*, ask): return [await ask(prompt("c")), late]
            late = 1
            return main
        main = build("north")
    """,
    "a global that is counted up": """
        CALLS = STEPS = 0
        def count():
            global CALLS
            CALLS += 1
            return CALLS
        @workflow
        async def main():
            global STEPS
            STEPS += 1
            return [count(), count()]
    """,
}


@pytest.mark.parametrize("text", AS_IN_PYTHON.values(), ids=AS_IN_PYTHON)
def test_the_result_is_pythons(load, text):
    async def ask(prompt):
        return prompt.upper()

    module = load(text)
    result, function = run(module.main), module.main.function.__wrapped__
    assert result == asyncio.run(function(**{"ask": ask} if function.__code__.co_kwonlyargcount else {}))


def test_annotations_that_the_sandbox_lacks_raise_no_warning(load):
    module = load("""
        from collections.abc import Sequence
        from typing import Optional
        import pendulum
        def first(rows: Sequence[str], at: Optional[pendulum.DateTime] = None) -> Optional[str]: return rows[0]
        @workflow
        async def main(): return first(["a"])
        with DAG("d"): main()
    """)
    assert checked(module) == []


def test_a_logger_an_enum_and_an_exception_class_come_along(load):
    module = load("""
        import enum, logging
        log = logging.getLogger("mine")
        class Kind(str, enum.Enum):
            OTHER = enum.auto()
            BUG = "bug"
        class Oops(ValueError): ...
        URGENT = [Kind.BUG]
        @workflow
        async def main():
            try:
                raise Oops(Kind("bug") in URGENT)
            except ValueError as error:
                log.warning("%r", error)
            return list(Kind)
    """)
    assert run(module.main) == ["1", "bug"]
    assert [event.text for event in module.events if event.kind == "printed"] == ["Oops(True)"]


PROMPTS = "SHARE = 0\n\n\ndef share_of(n):\n    '''\x0c\u2028'''\n    return n / SHARE\n"
SHARES = """
    from prompts import share_of
    def twice(n):
        return 2 * share_of(n)
    @workflow
    async def main():
        return twice(1)
    with DAG("d"): main()
"""


@pytest.mark.parametrize("zipped", [False, True])
def test_an_error_names_each_helpers_own_file_and_line(load, zipped):
    module = load(SHARES, zipped=zipped, prompts=PROMPTS)
    other = sys.modules["prompts"].__file__
    assert failure(module.main).splitlines() == [
        "ZeroDivisionError: division by zero",
        f"  at {other}, line 6: return n / SHARE",
        f"  at {module.__file__}, line 8: return 2 * share_of(n)",
        f"  at {module.__file__}, line 11: return twice(1)",
    ]
    ended = next(event for event in module.events if event.kind == "script_ended")
    assert excerpted_lines(started(module).source)[ended.line] == (other, 6)


def test_check_names_a_helpers_own_file_and_line(load):
    module = load(SHARES, prompts="import math\n\ndef share_of(n):\n    return math.no_such(n)\n")
    assert checked(module) == [
        ("prompts.py", 4, "The sandbox's math module has no no_such. Do that work in a tool, or in another task.")
    ]


def test_a_constant_that_the_sandbox_refuses_fails_at_its_line_before_any_call(load):
    module = load("""
        import re
        BYTES = re.compile(b"a")
        @workflow
        async def main(*, ask): return [await ask("a"), BYTES.pattern]
    """)
    assert f"at {module.__file__}, line 7: BYTES = " in failure(module.main)
    assert module.agent.prompts == []


def test_all_that_cannot_be_taken_in_is_told_at_once(load, tmp_path):
    text = """
        import collections, functools, threading
        import pydantic, requests
        from shutil import which
        class Label(pydantic.BaseModel): name: str
        LOCK, TALLY = threading.Lock(), collections.Counter()
        one, two = lambda: 1, lambda: 2
        def traced(function): return functools.wraps(function)(lambda: function())
        def bare(function): return function
        @traced
        def wrapped(): ...
        @bare
        def marked(): ...
        def fetch():
            return requests.get(nowhere), agent
        LOOP = []
        LOOP.append(LOOP)
        @workflow
        async def main():
            return [Label, LOCK, TALLY, one, two, wrapped, marked, which, LOOP, fetch()]
    """
    with pytest.raises(ScriptError) as error:
        load(text)
    lines = str(error.value).splitlines()
    told = {problem.split("'")[1]: (problem, place) for problem, place in zip(lines[::2], lines[1::2], strict=True)}
    expected = {
        "Label": "BaseModel, which the sandbox lacks. Use a dataclass",
        "LOCK": "no lock. Pass it in",
        "TALLY": "Convert it with dict(...)",
        "one": "Write it with def",
        "two": "Write it with def",
        "wrapped": "has a decorator",
        "marked": "the decorator @bare",
        "which": "comes from shutil",
        "LOOP": "contains itself",
        "requests": "no module requests",
        "nowhere": "not defined",
        "agent": "An agent is a keyword-only parameter",
    }
    assert {name: problem for name, (problem, _) in told.items() if expected[name] not in problem} == {}
    assert told.keys() == expected.keys()
    assert told["LOCK"][1].startswith(f"  at {tmp_path}/a_dag.py, line 24: return [Label, LOCK")
    assert told["nowhere"][1] == f"  at {tmp_path}/a_dag.py, line 19: return requests.get(nowhere), agent"
    ((_, line, message),) = checked(type("Module", (), {"__file__": str(tmp_path / "a_dag.py")}))
    assert (line, message.count("cannot be taken into")) == (24, len(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limit = 1\ndef f(): return limit\n@workflow\nasync def main(limit=2): return f()", "also a parameter"),
        ("def f(v): return type(v)\n@workflow\nasync def main(type=2): return f(1)", "also a parameter"),
        ("from prompts import share_of\nSHARE = 1\n@workflow\nasync def main(): share_of(SHARE)", "another 'SHARE'"),
        ("async def ask(p): return p\n@workflow\nasync def main(): return await ask('a')", "the name of a tool"),
        ("@workflow\nasync def main(): return LATER\nLATER = object()", "uses 'LATER'.*no object"),
        ("@workflow\nasync def main(): return NEVER\nif False: NEVER = 1", "uses 'NEVER'.*not defined"),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass A:\n n: int\n def __post_init__(self): self.n += 1\n"
            "ONE = A(0)\n@workflow\nasync def main(): return ONE.n",
            "more than the arguments",
        ),
        (
            "def make():\n n = 0\n def f():\n  nonlocal n\n  n += 1\n return f\nf = make()\n"
            "@workflow\nasync def main(): f()",
            "sets a variable of the function around it",
        ),
        ("@workflow\nasync def main(): return __name__", "Copy it into a constant"),
        ("class A:\n if True: n = 1\n@workflow\nasync def main(): A.n", "line 7 of its class"),
        ("class A: n = 1\nclass A: n = 2\n@workflow\nasync def main(): A.n", "two classes"),
    ],
)
def test_what_would_mean_something_else_in_the_sandbox_is_refused(load, text, message):
    with pytest.raises((ScriptError, AirflowFailException), match=message):
        run(load(text, prompts=PROMPTS).main)


def test_no_constants_value_is_in_the_events_or_the_error(load, secret, monkeypatch):
    monkeypatch.setenv("UNKNOWN", "nobody-told-airflow")
    monkeypatch.setenv("KNOWN", secret("hunter2-hunter2"))
    module = load(f"""
        import os, re
        KEY, KNOWN = os.environ["UNKNOWN"], os.environ["KNOWN"]
        PATTERN = re.compile(KEY)
        def sign(key=os.environ["UNKNOWN"]):
            raise ValueError(KNOWN + str(len("{"x" * 115}hunter2-hunter2")))
        @workflow
        async def main(*, ask):
            await ask(KNOWN)
            return [PATTERN.match(KEY), sign()]
    """)
    shown = failure(module.main) + repr(module.events)
    assert module.agent.prompts == ["hunter2-hunter2"]
    assert "ValueError: ***" in shown
    assert "hunter" not in shown
    assert "nobody" not in shown


def test_a_set_has_one_order_in_every_process(load):
    module = load("WORDS = set('qwertyuiop')\n@workflow\nasync def main(): return list(WORDS)")
    assert run(module.main) == sorted("qwertyuiop")


def test_a_function_that_needs_only_imports_keeps_its_text(load):
    """A journal's order of delivery is repeated only for the same text."""
    module = load("""
        import json as js
        from math import pi
        from airflow_managed_agents import AgentFailed
        @workflow
        async def main(n=1, *, ask: AgentFunction):
            assert AgentFailed
            return js.dumps(max(pi, n))
            # The end.

        for max in [1]: ...
    """)
    assert json.loads(run(module.main)) == pytest.approx(3.14159)
    assert started(module).source == (
        "async def _wf_main(n):\n\n    assert AgentFailed\n    return js.dumps(max(pi, n))\n    # The end.\n"
        "pass\nimport json as js\nfrom math import pi as pi\nawait _wf_main(n)"
    )
