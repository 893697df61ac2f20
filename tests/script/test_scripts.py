"""What a script can do, and what it is told when it is wrong."""

import ast
import asyncio
import codecs
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from airflow_managed_agents import Workflow
from airflow_managed_agents.script.analysis import NATIVE_MODULES
from airflow_managed_agents.script.execution import Execution
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.threads import SerialThread
from airflow_managed_agents.workflow.errors import ScriptError, WorkflowError

ORDINARY = {
    "fan-out": "import asyncio\nawait asyncio.gather(*[ask(c) for c in claims])",
    "fan-out that fails while it is built": """
        import asyncio
        try:
            r = await asyncio.gather(*[ask(str(1 / n)) for n in (1, 0)])
        except ZeroDivisionError:
            r = 'caught'
        r""",
    "nested fan-out": "import asyncio\nawait asyncio.gather(*[ask(await ask(c)) for c in claims])",
    "a gather of its own": """
        async def gather(*calls):
            first = await calls[0]
            return [first, await calls[1]]
        await gather(*[ask(c) for c in claims])""",
    "listed sibling raises at once": """
        import asyncio
        async def f(n):
            return 1 / n
        branches = [f(n) for n in (0, 1)]
        try:
            r = await asyncio.gather(*branches)
        except ZeroDivisionError:
            r = 'caught'
        r""",
    "generator": "import asyncio\nawait asyncio.gather(*(ask(c) for c in claims))",
    "chain": "await ask(await ask(await ask('x')))",
    "keyword prompt": "await ask(prompt='x')",
    "await later": "a = ask('a')\nb = ask('b')\n[await b, await a]",
    "alias": "agents = {'a': ask}\nagent = ask\n[await agents['a']('x'), await agent('y')]",
    "map": "import asyncio\nawait asyncio.gather(*map(ask, claims))",
    "partial": "from functools import partial\nawait partial(ask, 'x')()",
    "lambda": "f = lambda c: ask(c)\nawait f('x')",
    "plain helper": "def f(c):\n    return ask(c)\nawait f('x')",
    "imported gather": "from asyncio import gather\ng = gather(ask('a'), ask('b'))\n[await g, await g]",
    "tasks": """
        import asyncio
        tasks = [asyncio.create_task(ask(c)) for c in claims]
        done, pending = await asyncio.wait(tasks)
        sorted(t.result() for t in done)""",
    "vote": """
        from collections import Counter
        import asyncio
        votes = await asyncio.gather(*[ask('q') for _ in range(3)])
        Counter(votes).most_common(1)[0]""",
    "loop": "text = ''\nwhile len(text) < 20:\n    text = await ask(text)\ntext",
    "future import": "from __future__ import annotations\nx: Missing = await ask('a')\nx",
    "mixed dict": "row = {'n': 1, 'text': 'a'}\nrow['more'] = [await ask(row['text'])]\nrow",
    "regex": "import re\nawait ask(re.search(r'\\d+', 'a12').group(0))",
    "get": "await ask({'a': 'b'}.get('a'))",
    "f-string": "f\"{await ask('é')!r:>12} {len(claims)=} {type(claims).__name__}\"",
    "self-documenting": "f = lambda: 1\nf'{f()=}'",
    "multi-line f-string": "f = lambda x: x\nf'''a\n  {f(1)} é {f(2)}\n{await ask('x')}'''",
    "non-ascii before a call": "é = 'ü'; [é, await ask('漢'), await ask(é)]",
    "class": """
        class Desk:
            def __init__(self, agent):
                self.agent = agent
            async def ask(self, text):
                return await self.agent(text)
        import asyncio
        await asyncio.gather(Desk(ask).ask('a'), Desk(ask).ask('b'))""",
    "dataclass": """
        from dataclasses import dataclass
        @dataclass(frozen=True)
        class Row:
            text: str
        Row(await ask('a')).text""",
    "match": "match {'a': 1, 'b': 2}:\n    case {'a': n, **rest}:\n        found = [n, rest]\nfound",
    "walrus": "[r for c in claims if (r := await ask(c))]",
    "recursion": "async def f(n):\n    return 0 if n == 0 else 1 + await f(n - 1)\nawait f(400)",
    "shadowed built-ins": "type = 'a'\nlist = [await ask(type)]\nlist",
    "shadowed tool": "def f(ask):\n    return ask(1, 2)\nf(max)",
    "optional import": "try:\n    import numpy_x\nexcept ImportError:\n    numpy_x = None\nnumpy_x",
    "unused except clause": "try:\n    r = await ask('a')\nexcept ConnectionError:\n    r = None\nr",
    "bare tuple": "await ask('a'), 2",
    "trailing comment": "await ask('a')  # the answer\n# done",
    "sleeps": "import asyncio, time\ntime.sleep(0.01)\nawait asyncio.sleep(0.01, 'late')",
    "global": "n = 0\nasync def f():\n    global n\n    n += len(await ask('a'))\nawait f()\nn",
    "json": "import json\njson.loads(json.dumps({'a': [await ask('a'), 2**70, 1.5, None]}))",
    "sibling raises at once": """
        import asyncio
        async def f(n):
            return 1 / n
        try:
            r = await asyncio.gather(f(0), f(1))
        except ZeroDivisionError:
            r = 'caught'
        r""",
    "text about coroutines": "await ask('<coroutine object f at 0x1>')",
}


async def in_cpython(source, names):
    tree = ast.parse(textwrap.dedent(source))
    tree.body[-1] = ast.copy_location(ast.Assign([ast.Name("result", ast.Store())], tree.body[-1].value), tree.body[-1])
    outcome = eval(compile(ast.fix_missing_locations(tree), "s", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.isawaitable(outcome):
        await outcome
    return list(names["result"]) if isinstance(names["result"], tuple) else names["result"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # CPython says so of the failed fan-out.
@pytest.mark.parametrize("source", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_python_gives_what_cpython_gives(source):
    ours, theirs = FakeAgent("ask"), FakeAgent("ask")
    expected = asyncio.run(in_cpython(source, {"ask": theirs.invoke, "claims": ["a", "b"]}))
    assert Workflow(source, toolsets=[ours]).run_sync({"claims": ["a", "b"]}) == expected
    assert sorted(ours.prompts) == sorted(theirs.prompts)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if True:\n    return await ask('a')\n2", "ask(a)"),
        ("import asyncio\nasync def main():\n    return await ask('a')\nasyncio.run(main())", "ask(a)"),
        ("x = await ask('a')", None),
        ("{1: (2, 3)}", {"1": [2, 3]}),
        ("'{{ ds }}'", "{{ ds }}"),
    ],
)
def test_the_result(source, expected):
    assert Workflow(source, toolsets=[FakeAgent("ask")]).run_sync() == expected


WRONG = {
    "misspelt tool": ("await aks('b')", "name 'aks' is not defined. Did you mean 'ask'"),
    "missing import": ("json.dumps(1)", "Add `import json`"),
    "no prompt": ("await ask()", "missing a required argument: 'prompt'"),
    "two prompts": ("await ask('a', 'b')", "too many positional"),
    "unknown keyword": ("await ask('a', temperature=1)", "unexpected keyword argument 'temperature'"),
    "number as prompt": ("await ask(1)", "must be a string, not int"),
    "dict as prompt": ("await ask({'q': first})", "must be a string, not dict"),
    "no conversations": ("await ask(first, conversation='c')", "cannot hold a conversation"),
    "bare call": ("ask('notify')\n1", "never awaited"),
    "call as result": ("ask('b')", "never awaited"),
    "call in a string": ("note = ask('summarise')\nf'Report: {note}'", "never awaited"),
    "call never used": ("note = ask('summarise')\n1", "never awaited"),
    "call as prompt": ("await ask(ask('b'))", "Await it first"),
    "own coroutine": ("main()\nasync def main(): ...", "never awaited"),
    "bare sleep": ("import asyncio; asyncio.sleep(1)\n1", "never awaited"),
    "import": ("import pandas", "no module 'pandas'. It has abc, asyncio"),
    "import from": ("from urllib.parse import quote", "no module 'urllib.parse'"),
    "our own import": ("from airflow_managed_agents import AgentRejected", "always defined"),
    "module member": ("import asyncio; asyncio.Barrier(2)", "asyncio module has no Barrier"),
    "keyword": ("import json; json.loads('1', strict=False)", "no strict= in json.loads"),
    "parser": ("class A: a, b = 1, 2", "does not yet support"),
    "built-in": ("input()", "no built-in input"),
    "yield": ("def g(): x = yield 1\ng()", "no yield"),
}


@pytest.mark.parametrize(("source", "message"), WRONG.values(), ids=WRONG)
def test_a_script_that_is_certainly_wrong_costs_nothing(source, message):
    agent = FakeAgent("ask")
    with pytest.raises(ScriptError) as error:
        Workflow(f"first = await ask('a')\n{source}", toolsets=[agent]).run_sync()
    assert message in str(error.value)
    assert "line 2" in str(error.value)
    assert agent.prompts == []


@pytest.mark.parametrize(
    "source",
    [
        "notes = [ask(c) for c in 'ab']\nnotes",
        "notes = [ask(c) for c in 'ab']\nlen(notes)",
        "notes = [ask('a')]\nawait ask(f'Report: {notes[0]}')",
        "gather = lambda *calls: 1; gather(*[ask(c) for c in 'ab'])",
        "agents = [ask]; notes = [agents[0]('a')]\n1",
        "import asyncio; asyncio.create_task(ask('a'))\n1",
    ],
)
def test_a_call_that_turns_out_unawaited_names_its_line_and_is_not_sent(source):
    agent = FakeAgent("ask")
    with pytest.raises(ScriptError, match=r"never awaited.*\n  at script, line 1"):
        Workflow(source, toolsets=[agent]).run_sync()
    assert agent.prompts == []


def test_only_asyncios_gather_sends_its_branches():
    agent = FakeAgent("ask")
    source = "async def gather(*calls):\n    return await calls[0]\nawait gather(*[ask(c) for c in 'ab'])"
    with pytest.raises(ScriptError, match="never awaited"):
        Workflow(source, toolsets=[agent]).run_sync()
    assert agent.prompts == ["a"]


def test_wrong_arguments_found_while_running_cannot_be_caught():
    source = "try:\n    await ask(claim)\nexcept Exception:\n    pass"
    with pytest.raises(ScriptError, match=r"must be a string, not int.*\n  at script, line 2"):
        Workflow(source, toolsets=[FakeAgent("ask")]).run_sync({"claim": 17})


def test_a_runtime_error_has_its_type_and_each_line():
    with pytest.raises(ScriptError) as error:
        Workflow("def f(row):\n    return row['total']\nf({})", toolsets=[]).run_sync()
    assert str(error.value).split("\n") == [
        "KeyError: total",
        "  at script, line 2: return row['total']",
        "  at script, line 3: f({})",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [("1 +\n", "SyntaxError.*\n  at script, line 1"), ("# nothing", "empty"), ("x = 1\0", "null bytes"),
     ("1" + " " * 2**20, "limit of 1 MB"), ("(" * 500, "SyntaxError"), ("{{ ds }} {% x %}", "never rendered")],
    ids=range(6),
)  # fmt: skip
def test_bad_text_is_refused_by_the_constructor(source, message):
    with pytest.raises(ScriptError, match=message):
        Workflow(source, toolsets=[])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{'a': [{1}]}", r"result\['a'\]\[0\] is of type set"),
        ("[float('nan')]", "is nan"),
        ("{(1, 2): 3}", "has the key"),
        ("{1: 1, '1': 2}", "two keys"),
        ("range(3)", "cannot be JSON"),
        ("return [{'a': 1}.keys()]", "cannot be JSON"),
        ("a = []\na.append(a)\na", "cannot be JSON"),
        ("import datetime\ndatetime.timedelta(1)", "of type timedelta"),
        ("import datetime\n{datetime.date(2026, 1, 1): 1, '2026-01-01': 2}", "has the key"),
        ("class Row: ...\nRow()", "of type Row"),
    ],
)
def test_a_result_that_is_not_json_is_an_error_and_never_a_repr(source, message):
    with pytest.raises(ScriptError, match=message):
        Workflow(source, toolsets=[]).run_sync()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ask": 1}, "both an input and a tool"),
        ({"my-claims": 1}, "not a Python identifier"),
        ({"AgentFailed": 1}, "reserved"),
        ({"rows": [{"sum": 1j}]}, r"rows\[0\]\['sum'\] is of type complex"),
        (["a"], "must be a dict"),
    ],
)
def test_bad_inputs(inputs, message):
    agent = FakeAgent("ask")
    with pytest.raises(WorkflowError, match=message):
        Workflow("await ask('a')", toolsets=[agent]).run_sync(inputs)
    assert agent.prompts == []


CLEAN = "if True:\n    text = '''é\nb'''\nawait ask(text)\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("    ", "\t").encode(),
        CLEAN.encode("utf-16"),
        b"# coding: latin-1\n" + CLEAN.encode("latin-1"),
        CLEAN.rstrip().encode() + b"\n\x1a",
    ],
    ids=["bom", "crlf", "cr", "tabs", "utf-16", "declared", "ctrl-z"],
)
def test_script_files_as_people_save_them(tmp_path, data):
    (path := tmp_path / "review.py").write_bytes(data)
    assert Workflow(script_file=path, toolsets=[FakeAgent("ask")]).run_sync() == "ask(é\nb)"


def test_script_file_errors_name_the_file(tmp_path):
    path = tmp_path / "review.py"
    with pytest.raises(ScriptError, match=r"review\.py: No such file"):
        Workflow(script_file=path, toolsets=[])
    path.write_bytes("1\n\n'é'".encode("cp1252"))
    with pytest.raises(ScriptError, match="Save it as UTF-8"):
        Workflow(script_file=path, toolsets=[])
    path.write_text("\n\n1 / 0")
    with pytest.raises(ScriptError, match=r"ZeroDivisionError.*\n  at .*review\.py, line 3"):
        Workflow(script_file=path, toolsets=[]).run_sync()


@pytest.mark.parametrize(
    "source",
    [
        "while True: pass",
        "while True:\n    try:\n        while True: pass\n    except BaseException: pass",
        "import time\nwhile True: time.time()",
        "import asyncio\nwhile True: await asyncio.sleep(0)",
    ],
)
def test_an_endless_loop_is_stopped(source):
    with pytest.raises(ScriptError, match=r"more than 0\.3 s.*max_duration_secs"):
        Workflow(source, toolsets=[], resource_limits={"max_duration_secs": 0.3}).run_sync()


def test_waiting_does_not_count_as_running():
    workflow = Workflow(
        "await ask('a')", toolsets=[FakeAgent("ask", delay=1)], resource_limits={"max_duration_secs": 0.5}
    )
    assert workflow.run_sync() == "ask(a)"


@pytest.mark.slow
def test_time_in_which_the_worker_gets_no_processor_is_not_counted(monkeypatch):
    def freeze(self, *args, **options):
        session = checkout(self, *args, **options)
        if "os_policy" in options:
            threading.Timer(0.05, os.kill, (self._pid, signal.SIGSTOP)).start()
            threading.Timer(4, os.kill, (self._pid, signal.SIGCONT)).start()
        return session

    checkout = Sandbox._checkout
    monkeypatch.setattr(Sandbox, "_checkout", freeze)
    source = "sum([n % 2 for n in range(2_000_000)])"
    assert Workflow(source, toolsets=[], resource_limits={"max_duration_secs": 3}).run_sync() == 1_000_000


def test_a_busy_worker_does_not_use_up_a_fan_outs_running_time(monkeypatch):
    answer = Execution._answer
    monkeypatch.setattr(Execution, "_answer", lambda *args: time.sleep(0.05) or answer(*args))
    source = "import asyncio\nlen(await asyncio.gather(*[ask('a') for _ in range(15)]))"
    assert Workflow(source, toolsets=[FakeAgent("ask")], resource_limits={"max_duration_secs": 0.5}).run_sync() == 15


def test_memory_is_limited_unless_that_is_lifted():
    source = "len('x' * 300_000_000)"
    with pytest.raises(ScriptError, match=r"MemoryError.*max_memory"):
        Workflow(source, toolsets=[], resource_limits={"max_duration_secs": 100}).run_sync()
    assert Workflow(source, toolsets=[], resource_limits="unlimited").run_sync() == 300_000_000


@pytest.mark.parametrize("source", ["eval(\"open('/etc/hostname')\")", "import os\ngetattr(os, 'getenv')('HOME')"])
def test_the_host_is_out_of_reach(source):
    with pytest.raises(ScriptError, match=r"PermissionError|not supported"):
        Workflow(source, toolsets=[]).run_sync()


def test_the_listed_modules_are_the_sandboxs():
    async def importable():
        async with Sandbox({}, SerialThread()) as sandbox:
            imports = {f"import {name}": name for name in sys.stdlib_module_names}
            failing = await sandbox.failing(list(imports))
            return {name for code, name in imports.items() if code not in failing}

    assert asyncio.run(importable()) == NATIVE_MODULES


@pytest.mark.slow
def test_leaving_the_interpreter_right_after_a_run_is_clean():
    program = """
import asyncio, os, sys
from airflow_managed_agents.threads import SerialThread
from airflow_managed_agents.script.sandbox import Sandbox

async def main():
    async with Sandbox({}, SerialThread()) as sandbox:
        await sandbox.failing(["1"])

for _ in range(12):
    if (child := os.fork()) == 0:
        asyncio.run(main())
        sys.exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0"] * 12
