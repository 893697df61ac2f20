"""
Each stand-in, rewrite and refusal is for something that Monty alone gets wrong. When one of these fails, delete it.
"""

import ast
import json
import re
from pathlib import Path

import pydantic_monty as monty
import pytest

from airflow_managed_agents.script import lacks, link, methods, rewrite
from airflow_managed_agents.script.source import Script
from tests.support.cpython import on_cpython, task_for
from tests.support.virtual import shared_pool

CLASS = "class A:\n    {}\n"
DATACLASS = "from dataclasses import *\n@dataclass({})\nclass A:\n    x: int = field({})\n"
#: For what Monty has and gets wrong, or has in part: a script that shows it.
WRONG_IN_MONTY = {
    "builtins.enumerate": "next(enumerate('a'))",
    "builtins.zip": "next(zip('a'))",
    "builtins.reversed": "next(reversed('a'))",
    "builtins.getattr": "getattr('A', 'lower')()",
    "builtins.hasattr": "hasattr({}, 'get')",
    "builtins.isinstance builtins.issubclass": (
        "class E(KeyError): ...\n[isinstance(E(), KeyError), issubclass(E, KeyError)]"
    ),
    "builtins.object": "object() == 1",
    "builtins.property": CLASS.format("@property\n    def x(self): return 1") + "A().x",
    "re.match re.search re.fullmatch re.compile re.Pattern": "import re\nbool(re.match('^(yes|no)$', 'yes\\n'))",
    "datetime.timedelta": "from datetime import timedelta as t\n[str(t(hours=1.5)), str(t(-0.25, 0.1, weeks=1.1))]",
    "re.sub": r"import re; [re.sub(r'(\d)', r'\1st', '1'), re.sub(', ', r'\n', 'a, b')]",
    "re.findall re.finditer re.split": "import re\n[re.findall('x*', 'axb'), re.split('x*', 'axb')]",
    "re.Match": "import re\nre.match('(a)?', '').groups('-')",
    "asyncio.gather": "import asyncio\nawait asyncio.gather(return_exceptions=True)",
    "asyncio.Task asyncio.create_task asyncio.sleep asyncio.wait": (
        "import asyncio\nasync def f(): ...\nasyncio.create_task(f()).cancel()"
    ),
    "async with": CLASS.format("async def __aenter__(s): ...\n    async def __aexit__(*a): ...")
    + "async with A(): ...\n1",
    "async for": "async def g(): yield 1\n[x async for x in g()]",
    "del": "x = [1, 2]\ndel x[0]\nx",
    "yield": "def g(): yield 1\nlist(g())",
    "generator expression": "any(row['id'] == 1 for row in [{'id': 1}, None])",
    "except*": "try: 1 / 0\nexcept* ZeroDivisionError: ...\n1",
    "exception arguments": "ValueError(1, 2).args",
    "method as a value": "tally = {'a': 1, 'b': 2}\n[max(tally, key=tally.get), sorted('Ba', key=str.lower)]",
    "super": "class B:\n    def f(self): return 1\nclass A(B):\n    def f(self): return super().f()\nA().f()",
    "two targets in a class": CLASS.format("x = y = 1") + "A.y",
    "ordering": CLASS.format("def __lt__(self, other): return True") + "A() < A()",
    "dataclass order": DATACLASS.format("order=True", "") + "A(1) < A(2)",
    "dataclass slots": DATACLASS.format("slots=True", "") + "A(1).x",
    "dataclass field": DATACLASS.format("", "repr=False, compare=False") + "[repr(A(1)), A(1) == A(2)]",
    "dataclass inheritance": DATACLASS.format("", "") + "@dataclass\nclass B(A):\n    y: int = 2\nrepr(B(1))",
    "dataclass under a plain class": DATACLASS.format("", "")
    + "class M(A): ...\n@dataclass\nclass B(M):\n    y: int\nB(5, 6).y",
    "extend": "found = ['a']\nfound.extend(x for x in 'bba' if x not in found)\nfound",
    "private names": CLASS.format("__n = 1") + "class B(A):\n    __n = 2\n[B._A__n, B._B__n]",
    "two bases": "class A(Exception): ...\nclass B(A, KeyError): ...\ntry: raise B\nexcept KeyError: found = 1\nfound",
    "case of an exception": "class A(KeyError): ...\nmatch A():\n"
    + "    case OSError() | KeyError() as e if e: found = 1\nfound",
    "enum in json": "import enum, json\nclass A(enum.StrEnum):\n    X: str = 'x'\n"
    + "json.dumps({A.X: list(A)}, default=repr)",
    "TypedDict": "from typing import TypedDict\nclass A(TypedDict):\n    x: int\nA(x=1)",
    "NamedTuple": "from typing import NamedTuple\nclass A(NamedTuple):\n    x: int = 1\nA().x",
    "typing.TypeVar": "from typing import TypeVar\nbool(TypeVar('T'))",
}
ISO_TIMES = ["2026-01-01T10:00:00.1234567Z", "2026-01-01T10:00:00+02", "20260101T100000", "20260101", "2026-01-01"]
#: A use of each attribute in ``runtime/members.py``.
MEMBERS = {
    "__class__": "(1).__class__.__name__",
    "__name__": "(lambda: 1).__name__",
    "__doc__": "def f(): 'a'\nf.__doc__",
    "__contains__": "[1].__contains__(1)",
    "__getitem__": "[1].__getitem__(0)",
    "add_note": "ValueError('a').add_note('b')",
    "format_map": "'{a} {{b}}'.format_map({'a': 1})",
    "maketrans": "str.maketrans('a', 'b', 'c')[97]",
    "translate": "'abc'.translate({97: 'xy', 98: None, 99: 100})",
    "isocalendar": "[list(date(y, m, d).isocalendar()) for y in (2020, 2021) for m, d in ((1, 1), (1, 4), (12, 31))]",
    "fromisocalendar": "str(date.fromisocalendar(2020, 53, 7))",
    "strptime": "try: found = str(datetime.strptime('03/05/26', '%m/%d/%Y'))\nexcept ValueError: found = None\nfound",
    "fromisoformat": f"[str(datetime.fromisoformat(text)) for text in {ISO_TIMES!r}]",
    "today": "[type(kind.today()).__name__ for kind in (date, datetime)]",
    "utcnow": "datetime.utcnow().tzinfo",
    "utcfromtimestamp": "str(datetime.utcfromtimestamp(86400.5))",
    **{name: f"re.match('((?P<a>a)b)(c)?', 'ab').{name}" for name in ("lastgroup", "lastindex")},
    **{name: f"sorted({{1, 2, 3}}.{name}([1, 2], [2, 4]))" for name in ("difference", "intersection", "union")},
    **{
        name: f"s = {{1, 2}}\ns.{name}([2, 3])\nsorted(s)"
        for name in ("difference_update", "intersection_update", "symmetric_difference_update")
    },
    **{
        name: f"try: json.loads('[1,\\n x]')\nexcept ValueError as e: found = e.{name}\nfound"
        for name in ("colno", "lineno", "msg", "pos")
    },
}
IMPORTS = "import json, re\nfrom datetime import date, datetime\n"
SAMPLES = ["''", "b''", "(1)", "(1.5)", "[]", "()", "{}", "{1}", "frozenset()", "Counter()", "defaultdict()", "deque()"]
SAMPLES += ["Decimal(1)", "Random(1)", "date(1, 1, 1)", "datetime(1, 1, 1)", "time()", "timedelta()"]
TYPES = "from collections import Counter, defaultdict, deque\nfrom datetime import date, datetime, time, timedelta\n"
TYPES += "from decimal import Decimal\nfrom random import Random\n"


def on_monty_alone(source):
    with shared_pool().checkout(limits={"max_feed_duration_secs": 5}) as session:
        try:
            return json.loads(json.dumps(session.feed_run(source), default=repr))
        except monty.MontyError as error:
            return error


@pytest.mark.parametrize(
    "source", [*WRONG_IN_MONTY.values(), *(IMPORTS + use for use in MEMBERS.values())], ids=[*WRONG_IN_MONTY, *MEMBERS]
)
def test_monty_alone_gets_it_wrong_and_a_script_gets_it_right(source):
    expected, _ = on_cpython(source)
    assert on_monty_alone(source) != expected
    assert task_for(source).run() == expected


def test_each_added_attribute_is_shown_to_be_needed():
    assert link.exports("members").keys() == MEMBERS.keys()


@pytest.mark.parametrize("module", sorted(link.LIBRARY))
def test_monty_lacks_every_other_stand_in_and_each_loads(module):
    names, shown = link.exports(module), " ".join(WRONG_IN_MONTY).split()
    use = "{1}\nNone" if module == "builtins" else "from {0} import {1}"
    assert [n for n in names if f"{module}.{n}" not in shown and on_monty_alone(use.format(module, n)) is None] == []
    assert task_for("\n".join([*(use.format(module, name) for name in names), "1"])).run() == 1


@pytest.mark.parametrize("name", lacks.DUNDERS)
def test_monty_calls_no_special_method_that_is_refused(name):
    uses = "bool(a) len(a) a!=a f'{a}' a.x a[0] a+=1 a-=1 a*=1 a|=1 a.y=1 B().a B().a=1 await(a)".split()  # noqa: SIM905
    source = f"calls = []\nclass A:\n    def {name}(*args): calls.append(1)\nclass B:\n    a = A()\na = A()\n"
    source += "".join(f"try: {use}\nexcept Exception: pass\n" for use in uses)
    assert on_monty_alone(f"{source}calls") == []


def test_each_attribute_of_a_built_in_type_is_there_or_stood_in_for_or_refused():
    names = {}
    exec(TYPES, names)
    assert {type(eval(sample, names)) for sample in SAMPLES} == set(methods.BUILT_IN)
    lacking = set()
    for sample in SAMPLES:
        value = eval(sample, names)
        uses = {
            name: f"{type(value).__name__ if takes_class else sample}.{name}{'()' * callable(getattr(value, name))}"
            for name in dir(value)
            if not name.startswith("_")
            for takes_class in [methods.METHODS.get(name, {}).get(type(value).__name__)]
        }
        tries = "".join(
            f"try: {use}\nexcept AttributeError: found.append({name!r})\nexcept Exception: pass\n"
            for name, use in uses.items()
        )
        lacking.update(on_monty_alone(f"{TYPES}found = []\n{tries}found"))
    # Other types have these, so they cannot be refused by their names.
    on_some_types = {"conjugate", "expandtabs", "fold", "gauss_next", "imag", "max", "min", "real", "resolution"}
    assert lacking - lacks.ATTRIBUTES.keys() - MEMBERS.keys() == on_some_types


@pytest.mark.parametrize(
    ("source", "loaded", "left_out"),
    [
        ("import asyncio\nawait asyncio.gather(*[ask(p) for p in 'ab'])", "calls", "tasks errors re attributes"),
        ("import asyncio\nasyncio.Lock()", "locks tasks", "joining timeouts re"),
        ("import re\nre.escape('a')", "", "re patterns"),
    ],
)
def test_a_script_loads_only_what_it_uses(source, loaded, left_out):
    files = set(re.findall(r"_wf_([a-z]+)_", rewrite.rewrite(Script(source), ["ask"], [], []).prelude))
    assert files >= set(loaded.split())
    assert files.isdisjoint(left_out.split())


def test_every_linked_name_that_the_host_spells_exists():
    texts = [path.read_text() for path in Path(link.__file__).parent.parent.glob("[es][nc]*/**/*.py")]
    spelled = {name for text in texts for name in re.findall(r"_wf_[a-z]+_\w+\b(?![{])", text)}
    stems = {path.stem for path in (Path(link.__file__).parent / "runtime").rglob("*.py")} - {"host"}
    wanted = sorted(name for name in spelled if name.split("_")[2] in stems)
    defined = {
        node.id if isinstance(node, ast.Name) else getattr(node, "asname", None) or getattr(node, "name", None)
        for node in ast.walk(ast.parse(link.link(wanted)[0]))
    }
    assert len(wanted) > 30
    assert set(wanted) - defined == set()
