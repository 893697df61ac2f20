"""What is refused before the first call, what is only warned of, and where errors point."""

import logging
from datetime import date
from decimal import Decimal

import pytest

from airflow_managed_agents import AgentFailed, Workflow
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.workflow.errors import ScriptError
from tests.engine.cast import fails
from tests.support.cpython import task_for


def warnings(task):
    return [notice.text for notice in task.of("notice") if notice.warning]


def test_all_findings_come_at_once_each_with_its_line_and_a_way_out():
    source = "import pandas\nclass Verdict:\n    def __bool__(self): return False\n"
    source += "aks('a')\nopen('f')\n(await classify('a')).score"
    message = str(fails(task_for(source), ScriptError))
    for line, advice in {
        1: "in a tool",
        2: "Test an attribute",
        4: "Did you mean",
        5: "inputs",
        6: '["score"]',
    }.items():
        assert advice in message.split(f"\n  at script, line {line}:")[0].rpartition("\n")[2]


PLACES = [
    "if go:\n    {}",
    "go and {}",
    "try:\n    assert not go\nexcept AssertionError:\n    {}",
    "def rarely():\n    {}\nif go:\n    rarely()",
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("lack", ["bytearray()", "json.JSONDecoder()", "json.loads('1', strict=False)"])
def test_a_lack_that_may_never_run_is_a_warning_and_an_error_that_nothing_catches(place, lack):
    body = place.format(lack).replace("\n", "\n    ")
    source = f"import json\ntry:\n    {body}\nexcept Exception:\n    pass\nawait ask('a')"
    task = task_for(source)
    assert task.run({"go": False}) == "re: a"
    [warning] = warnings(task)
    error = fails(task_for(source), ScriptError, {"go": True}, match="^The sandbox")
    assert str(error).split("\n")[0] in warning
    assert lack in str(error).split("\n")[1]


@pytest.mark.parametrize(
    "source",
    [
        "for row in 'ab':\n    bytearray()",
        "def helper():\n    bytearray()\ndef main():\n    helper()\nmain()",
        "class A:\n    def f(self):\n        bytearray()\nA().f()",
        "if __name__ == '__main__':\n    bytearray()",
    ],
)
def test_a_loop_and_a_function_that_is_used_are_taken_to_run(source):
    fails(task_for(source), ScriptError, match="No call was made")


@pytest.mark.parametrize(
    "source",
    [
        "label = await classify('a')\nlabel.category",
        "label = await classify('a')\nlabel.reason",
        "import asyncio\n[label.reason for label in await asyncio.gather(*[classify(p) for p in 'ab'])]",
        "async def one(p):\n    return await classify(p)\nsorted([await one('a')], key=lambda r: r.score)",
        "(await ask('a', details=True)).citations",
    ],
)
def test_an_attribute_on_a_typed_answer_is_refused(source):
    fails(task_for(source), ScriptError, match=r'(?s)write \["(category|reason|score|citations)"\].*No call was made')


def test_a_field_that_is_also_an_attribute_is_warned_of_where_the_type_is_not_known():
    task = task_for("def why(label):\n    return label.reason\nwhy(await classify('a'))")
    fails(task, ScriptError, match=r'write \["reason"\]')
    assert 'write ["reason"]' in warnings(task)[0]


def test_the_scripts_own_objects_may_have_such_attributes():
    source = """
        from dataclasses import dataclass
        @dataclass
        class Row:
            category: str
        try:
            await ask("REJECT")
        except AgentRejected as error:
            why = error.reason
        [Row((await classify("error"))["category"]).category, why]"""
    assert (task := task_for(source)).run() == ["bug", "content_filter"]
    assert warnings(task) == []


@pytest.mark.parametrize(
    "clause", ["AgentRejected", "OSError", "IsADirectoryError", "Exception", "(KeyError, AgentRejected)"]
)
def test_our_exceptions_show_their_own_names_and_are_caught_as_before(clause):
    source = f"""
        try:
            await ask("REJECT")
        except {clause} as e:
            found = [e.__class__.__name__, type(e).__name__, repr(e), f"{{[e]}}", str(e), isinstance(e, {clause})]
        found"""
    shown = "AgentRejected('content_filter: no')"
    assert task_for(source).run() == ["AgentRejected", "AgentRejected", shown, f"[{shown}]", "content_filter: no", True]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("x = [\n    'é',\n    1 / 0,\n]", [3]),
        ("x = f'''a\n{[k for k in {}]} {\"b\"}'''\ndel x\n[][0]", [4]),
        ("def g():\n    yield 1\n    yield 1 / 0\nlist(g())", [3, 4]),
        ("import asyncio\nasync def f():\n    1 / 0\nawait asyncio.wait_for(\n    asyncio.gather(f()), 5)", [3]),
        ("class Mine(Exception): ...\ndef f():\n    raise Mine(1)\nf()", [3, 4]),
    ],
)
def test_an_error_points_at_the_authors_lines(source, lines):
    message = str(fails(task_for(source), ScriptError))
    assert [int(part.partition(":")[0]) for part in message.split("at script, line ")[1:]][: len(lines)] == lines
    assert "\0" not in message


def test_an_uncaught_group_fails_the_task_as_its_agents_failure():
    source = "import asyncio\nasync with asyncio.TaskGroup() as group:\n    group.create_task(ask('CRASH'))"
    assert fails(task_for(source), AgentFailed, match="crashed: boom").reason == "crashed"


def test_a_long_chain_of_operators_or_branches_runs():
    source = "x = " + " + ".join(["1"] * 180) + "\nif x == 0: y = 0\n" + "elif x == 1: y = 1\n" * 180 + "else: y = x\ny"
    assert task_for(source).run() == 180


def test_a_result_may_hold_dataclasses_dates_decimals_ids_and_enums():
    source = """
        import dataclasses, datetime, decimal, enum, uuid
        class Kind(enum.Enum):
            BUG = "bug"
        @dataclasses.dataclass
        class Row:
            day: datetime.date
            parts: tuple
        id = uuid.UUID(int=1)
        {day: [Row(day, (price * 2, Kind.BUG, id))], "at": datetime.datetime(2026, 3, 1, 8, tzinfo=datetime.UTC)}"""
    parts = ["2.20", "bug", "00000000-0000-0000-0000-000000000001"]
    assert task_for(source).run({"day": date(2026, 3, 1), "price": Decimal("1.10")}) == {
        "2026-03-01": [{"day": "2026-03-01", "parts": parts}],
        "at": "2026-03-01T08:00:00+00:00",
    }


def test_data_may_hold_dates_and_decimals():
    task = task_for("await ask('a', data=row)")
    task.run({"row": {"day": date(2026, 3, 1), "price": Decimal("1.10")}})
    assert task.toolsets[0].calls[0].data == {"day": "2026-03-01", "price": "1.10"}


def test_uuids_replay_and_differ_between_journals_whatever_the_script_seeds():
    source = "import random, uuid\nrandom.seed(1)\n[str(uuid.uuid4()), uuid.uuid4().version, await ask('a')]"
    first = (task := task_for(source)).run()
    assert task.run() == first != Workflow(source, toolsets=[FakeAgent("ask", "re: a")]).run_sync()
    assert first[1] == 4


def test_logging_goes_to_the_tasks_log(caplog, secret):
    secret("hunter2-of-ours")
    source = """
        import logging
        log = logging.getLogger(__name__)
        log.debug("hidden")
        log.info("%d rows for %s", 2, "hunter2-of-ours")
        logging.error("two\\n::group::lines")"""
    with caplog.at_level(logging.DEBUG, "airflow_managed_agents.workflow"):
        Workflow(source, toolsets=[]).run_sync()
    lines = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert [line for line in lines if line[1].startswith(("debug:", "info:", "error:"))] == [
        ("INFO", "info: 2 rows for ***"),
        ("WARNING", "error: two"),
        ("WARNING", "error: : :group::lines"),
    ]
