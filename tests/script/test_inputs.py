"""What a script is given, seen from inside the real sandbox."""

import enum
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pendulum
import polars as pl
import pydantic
import pydantic_monty
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.script.inputs import check_inputs
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.values import to_plain

ID = UUID(int=7)
PARIS = ZoneInfo("Europe/Paris")


def run(script, value, **options):
    """The script's result, and the run's warnings."""
    events = []
    result = Workflow(script, toolsets=[], on_event=events.append, **options).run_sync({"x": value})
    return result, [event.text for event in events if event.kind == "notice" and event.warning]


class Colour(enum.Enum):
    RED = "red"


class Claim(pydantic.BaseModel):
    id: UUID
    paid: Decimal
    at: datetime
    tags: set[str]
    colour: Colour
    link: pydantic.HttpUrl


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Box:
    held: object


@pytest.mark.parametrize(
    ("value", "same"),
    [
        (date(2026, 1, 2), None),
        (datetime(2026, 1, 2, 3, 4, 5, 6), None),
        (datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=-3))), None),
        (time(1, 2, 3, 4, UTC), None),
        (timedelta(-1, 2, 3), None),
        (Decimal("1.10"), None),
        ({date(2026, 1, 2): [Decimal("NaN")]}, None),
        (pendulum.datetime(2026, 1, 2, 3), datetime(2026, 1, 2, 3, tzinfo=UTC)),
        (pendulum.naive(2026, 1, 2), datetime(2026, 1, 2)),
        (pendulum.date(2026, 1, 2), date(2026, 1, 2)),
        (pendulum.time(1, 2), time(1, 2)),
        (pendulum.duration(weeks=-1, hours=-1, microseconds=5), timedelta(weeks=-1, hours=-1, microseconds=5)),
        (pendulum.datetime(2026, 3, 1) - pendulum.datetime(2026, 1, 1), timedelta(59)),
        (pd.Timestamp("2026-01-02T03:00Z"), datetime(2026, 1, 2, 3, tzinfo=UTC)),
        (pd.Timedelta(minutes=-90), timedelta(minutes=-90)),
        (
            datetime(2026, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo")),
            datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=9), "JST")),
        ),
    ],
    ids=repr,
)
def test_dates_and_decimals_arrive_as_themselves(value, same):
    assert run("repr(x)", value) == (repr(value if same is None else same), [])


@pytest.mark.parametrize("fold", [0, 1])
@pytest.mark.parametrize("zone", [PARIS, pendulum.timezone("Europe/Paris")], ids=["zoneinfo", "pendulum"])
def test_a_zone_keeps_its_moment_and_warns_once_that_its_rules_are_lost(zone, fold):
    moment = datetime(2026, 10, 25, 2, 30, tzinfo=zone, fold=fold)
    result, (warning,) = run("[x[0].isoformat(), x[0].timestamp(), x[0].tzname()]", [moment, moment])
    assert result == [moment.isoformat(), moment.timestamp(), moment.tzname()]
    assert warning.startswith(f"The input x[0] keeps its offset, UTC+0{2 - fold}:00, but not the rules of Europe/Paris")


PANDAS = pd.DataFrame(
    {
        "id": [2**60 + 1, 2],
        "score": [float("inf"), float("nan")],
        "text": ["a", None],
        "count": pd.array([1, None], dtype="Int64"),
        "at": [pd.Timestamp("2026-07-01T00:00:00.000000001", tz="Europe/Paris"), pd.NaT],
        "took": [pd.Timedelta(-1500, "ns"), pd.NaT],
        "tags": [np.array([1, 2]), []],
        "kind": pd.Categorical(["k", None]),
    }
)
PANDAS_ROWS = [
    {
        "id": 2**60 + 1,
        "score": float("inf"),
        "text": "a",
        "count": 1,
        "at": "2026-07-01T00:00:00.000000001+02:00",
        "took": "-PT0.0000015S",
        "tags": [1, 2],
        "kind": "k",
    },
    {"id": 2, "score": None, "text": None, "count": None, "at": None, "took": None, "tags": [], "kind": None},
]
POLARS = pl.DataFrame({"n": [float("nan"), None], "on": [date(2026, 1, 2), None], "in": [{"a": [1]}, None]})
CLAIM = Claim(id=ID, paid="1.10", at="2026-01-02T03:00Z", tags=set("dcba"), colour="red", link="https://a.example/b")


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({ID: ID}, {str(ID): str(ID)}),
        (
            CLAIM,
            {
                "id": str(ID),
                "paid": "1.10",
                "at": "2026-01-02T03:00:00+00:00",
                "tags": ["a", "b", "c", "d"],
                "colour": "red",
                "link": "https://a.example/b",
            },
        ),
        (pydantic.RootModel[list[int]]([1]), [1]),
        (Box(Box((date(2026, 1, 2), timedelta(days=1)))), {"held": {"held": ["2026-01-02", "PT86400S"]}}),
        (Box(timedelta(0)), {"held": "PT0S"}),
        ([np.int64(1), np.uint64(2**64 - 1), np.float32(0.5), np.bool_(True)], [1, 2**64 - 1, 0.5, True]),
        ({np.int64(1): np.array([[1], [2]])}, {1: [[1], [2]]}),
        (np.array(["2026-01-02T00:00:00.000000001", "NaT"], "M8[ns]"), ["2026-01-02T00:00:00.000000001", None]),
        (np.timedelta64(90, "m"), "PT5400S"),
        ([pd.NaT, pd.NA], [None, None]),
        (PANDAS, PANDAS_ROWS),
        (pd.DataFrame({"a": ["x"], "b": [1], "c": [0.5]}).set_index(["a", "b"]), [{"a": "x", "b": 1, "c": 0.5}]),
        (pd.DataFrame({"n": range(5000)}), [{"n": n} for n in range(5000)]),
        (pd.DataFrame(), []),
        (POLARS, [{"n": float("nan"), "on": "2026-01-02", "in": {"a": [1]}}, dict.fromkeys(["n", "on", "in"])]),
        (pl.DataFrame({"n": range(5000)}), [{"n": n} for n in range(5000)]),
        (pl.DataFrame({"at": pl.Series([1000], dtype=pl.Datetime("ns"))}), [{"at": "1970-01-01T00:00:00.000001"}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_records_arrive_as_json(value, data):
    assert run("import json\njson.dumps(x)", value) == (json.dumps(data), [])


def test_the_numbers_of_a_filtered_frame_are_left_out_with_a_warning():
    frame = pd.DataFrame({"n": [5, 6]})
    rows, (warning,) = run("x", frame[frame.n > 5])
    assert rows == [{"n": 6}]
    assert "index of numbers with no name, which is left out" in warning


NANOSECOND = pl.Series([1], dtype=pl.Datetime("ns"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pendulum.duration(months=1), "counts months or years"),
        (Box(pendulum.duration(years=1)), r"x\['held'\] counts months or years"),
        (np.timedelta64(1, "M"), "in the unit 'M'"),
        (pd.Timestamp(1), "has nanoseconds"),
        (pd.Timedelta(1), "has nanoseconds"),
        (time(1, tzinfo=PARIS), "Europe/Paris, which gives it no offset"),
        (Decimal("1" * 4301), "4,300 digits"),
        (Login(password="hunter2"), r"x\['password'\] is of type SecretStr.*get_secret_value"),
        ({ID: 1, str(ID): 2}, "two keys"),
        ({(1, 2): 1}, "has the key"),
        ({1, 2}, "is of type set.*sorted"),
        (Box, "is of type type"),
        (np.complex64(1), "is of type complex64"),
        (np.ma.array([1], mask=[True]), "is of type MaskedArray"),
        (pd.Series([1]), "is of type Series.*to_list"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "the name 'a' twice"),
        (pd.DataFrame({"a": [1]}, index=pd.Index([2], name="a")), "the name 'a' twice"),
        (pd.DataFrame({"a": [1]}, index=["C-17"]), r"index with no name.*reset_index\(\)"),
        (pd.DataFrame({("a", "b"): [1]}), "several levels"),
        (pl.DataFrame({"at": NANOSECOND}), "nanoseconds in the column 'at'"),
        (pl.DataFrame({"at": NANOSECOND}).select(pl.struct("at").implode()), "nanoseconds in the column 'at'"),
        (POLARS.lazy(), r"\.collect\(\)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_be_altered_is_refused(value, message):
    agent = FakeAgent("ask")
    with pytest.raises(WorkflowError, match=f"^The input (?=x).*{message}"):
        Workflow("await ask('a')", toolsets=[agent]).run_sync({"x": value})
    assert agent.prompts == []


def test_a_record_that_holds_itself():
    box = Box(None)
    box.held = box
    with pytest.raises(WorkflowError, match="contains itself"):
        run("x", box)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    )
)
def test_json_data_arrives_as_plain_data(value):
    assert repr(check_inputs({"x": value}, ())["x"]) == repr(to_plain(value, "x"))


@pytest.mark.slow
def test_no_library_is_imported_to_look_at_a_value():
    code = """
import sys, uuid
from airflow_managed_agents.script.inputs import check_inputs
check_inputs({"x": uuid.uuid4()}, ())
assert not {"pandas", "polars", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


class Endless(Sequence):
    reads = 0

    def __len__(self):
        return 10**12

    def __getitem__(self, position):
        self.reads += 1
        return "a" * 2**20


def test_inputs_that_memory_cannot_hold_are_refused_before_they_are_read_through():
    with pytest.raises(WorkflowError, match=r"script's 16 MB of memory, which ran out at x\..*\['max_memory'\]"):
        run("1", rows := Endless(), resource_limits={"max_memory": 2**24})
    assert rows.reads <= 20


@pytest.mark.parametrize("make", [list, lambda cells: [{"a": cell} for cell in cells[:30_000]], pd.DataFrame, np.array])
def test_a_length_that_is_too_great_is_refused_before_any_cell_is_read(make):
    with pytest.raises(WorkflowError, match="1 MB of memory"):
        run("1", make([object()] * 100_000), resource_limits={"max_memory": 2**20})


def test_unlimited_memory_refuses_nothing():
    assert run("len(x)", [0] * 100_000, resource_limits="unlimited") == (100_000, [])


@pytest.mark.parametrize("limit", [2**20, 2**23])
@pytest.mark.parametrize("row", [None, "a" * 10_000, [1] * 100, {"id": 1, "text": "abc"}], ids=lambda row: type(row))
@pytest.mark.slow
def test_nothing_is_refused_that_the_sandbox_could_hold(row, limit):
    limits = {"max_memory": limit}

    def fits(count):
        try:
            return check_inputs({"x": [row] * count}, (), limits)
        except WorkflowError:
            return None

    count = 64
    while fits(count * 2):
        count *= 2
    step = count // 16
    while fits(count):
        count += step
    with (
        pydantic_monty.Monty() as pool,
        pool.checkout(limits=limits) as session,
        pytest.raises(pydantic_monty.MontyRuntimeError, match="MemoryError"),
    ):
        session.feed_run("1", inputs=check_inputs({"x": [row] * count}, ()))
