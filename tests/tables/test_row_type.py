import json
import random
import ssl
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from itertools import count
from time import time as seconds
from typing import Annotated, Any, Literal, NotRequired, TypedDict
from uuid import UUID, uuid4

import httpx
import pydantic_monty as monty
import pytest
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    RootModel,
    create_model,
    field_validator,
    model_validator,
)

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.observe.privacy import outline, outline_of
from airflow_managed_agents.tables.errors import TableUnavailable
from airflow_managed_agents.tables.outputs import Outputs
from airflow_managed_agents.tables.row_type import RowType
from airflow_managed_agents.tables.source import Source

DAY = date(2030, 3, 4)
DayFirst = Annotated[date, BeforeValidator(lambda text: datetime.strptime(text, "%d/%m/%Y").date())]


class Colour(Enum):
    RED = "red"


class Part(TypedDict, total=False):
    due: date


class Ticket(TypedDict):
    id: int
    due_date: date
    price: Decimal | None
    parts: NotRequired[list[Part]]


@cache
def holding(kind):
    return RowType(TypedDict("One", {"x": kind}))


def cell(kind, value):
    return holding(kind).row({"x": value}, "")


def one(kind, **given):
    return RowType(kind).row(given, "")


@pytest.mark.parametrize(
    ("kind", "texts", "value"),
    [
        (str, [" 007 "], " 007 "),
        (int, ["007", " 7 ", "7.0", "7,00", "+7", "\uff17"], 7),
        (int, ["1,234,567", "1.234.567", "1 234 567", "1'234'567", "12,34,567"], 1234567),
        (float, ["12,50", "12.5", "1.25E+01", 12.5], 12.5),
        (float, ["-1,234.5", "\u22121.234,5", "(1\xa0234,5)", "1234,500-"], -1234.5),
        (float, ["0,125", ".125"], 0.125),
        (Annotated[Decimal, Field(gt=0)], ["1.250", "1,25", 1.25], Decimal("1.25")),
        (date, ["2030-03-04", "2030/3/4", "4 Mar 2030", "04-MAR-2030", "Monday, March 4th, 2030"], DAY),
        (date, ["20300304", 20300304, "2030-03-04 00:00:00"], DAY),
        (date, ["25/03/2030", "3/25/2030", "25.03.2030"], date(2030, 3, 25)),
        (date, ["03/03/2030"], date(2030, 3, 3)),
        (datetime, ["20300304", "4 March 2030 12:00 AM"], datetime(2030, 3, 4)),
        (
            datetime,
            ["2030-03-04T14:30:00.000000000Z", "4 Mar 2030, 2:30 pm UTC"],
            datetime(2030, 3, 4, 14, 30, 0, 0, UTC),
        ),
        (datetime, ["2030-03-04 00:00:00+02"], datetime(2030, 3, 4, tzinfo=timezone(timedelta(hours=2)))),
        (time, ["9:05:00.25"], time(9, 5, 0, 250_000)),
        (time, ["9:05", "9:05 a.m."], time(9, 5)),
        (timedelta, ["01:30:00", "PT90M"], timedelta(minutes=90)),
        (bool, ["TRUE", " yes", "1"], True),
        (Colour, ["red", " red "], "red"),
        (Literal[1, 2], ["2"], 2),
        (int | Literal["n/a"], ["n/a"], "n/a"),
        (int | str, ["007"], "007"),
        (UUID, ["0" * 32], str(UUID(int=0))),
        (set[date], ['["4 Mar 2030"]', ["20300304"]], [DAY]),
        (DayFirst | None, ["04/03/2030"], DAY),
    ],
)
def test_a_spelling_with_one_reading_is_read(kind, texts, value):
    for text in texts:
        row = cell(kind, text)
        assert (row.misfit, row.value, type(row.value["x"])) == (None, {"x": value}, type(value)), text


@pytest.mark.parametrize(
    ("kind", "texts", "why"),
    [
        (float, ["1,250", "-12,500"], "two readings"),
        (int, ["1,250", "1.000"], "two readings"),
        (float, ["1,2,3", "1,234,5", "12%", "$5", "nan", "1_000", "12,-", "."], "not a number"),
        (int, ["12,5"], "not a whole number"),
        (int, ["1.23457E+11", 1e17], "lost digits"),
        (Decimal, [0.1234567890123456789], "lost digits"),
        (float, ["1e999"], "too large"),
        (date, ["03/04/2030", "3.4.2030", "25/03/30", "4 Mar 30"], "two readings"),
        (datetime, ["47546", "1898812800", 1898812800, "04032030"], "is a number"),
        (date, ["4 Mar", "31/02/2030", "soon"], "not a date"),
        (datetime, ["2030-03-04 14:30 EST", "2030-03-04 13:30 pm"], "not a date"),
        (datetime, ["2030-03-04T00:00:00.000000001"], "nanoseconds"),
        (date, ["2030-03-04T14:30:00"], "zero time"),
        (time, ["0.5", 3600], "not a time"),
        (timedelta, ["90", 90, "01:30", "P1M"], "no one length"),
        (list[Part], [[{"due": "03/04/2030"}]], "two readings"),
        (dict[str, datetime], [{"a": 5}], "is a number"),
    ],
)
def test_any_other_fails_its_row_and_says_why(kind, texts, why):
    for text in texts:
        row = cell(kind, text)
        assert (row.given, row.value) == ({"x": text}, None)
        assert row.misfit.startswith(f"x: {text!r} ")
        assert why in outline(row.misfit), text


@given(st.dates(date(1900, 1, 1), date(2199, 1, 1)), st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%Y%m%d", "%d %b %Y"]))
def test_a_date_is_never_misread(day, form):
    row = cell(date, day.strftime(form))
    assert row.value == (None if "/" in form and day.month != day.day <= 12 else {"x": day})


@given(st.integers(-(10**9), 10**9), st.integers(0, 4), st.sampled_from([",.", ".,", " ,"]), st.sampled_from(["", ","]))
def test_a_number_in_a_file_with_semicolons_is_never_misread(digits, places, marks, grouping):
    number = Decimal(digits).scaleb(-places)
    text = f"{number:{grouping}f}".translate(str.maketrans(",.", marks))
    row = holding(Decimal).row({"x": text}, "", semicolons=True)
    assert row.value == {"x": number} or ("two readings" in row.misfit and text[-4] in ".,")


def test_an_empty_cell_is_text_or_none_or_the_default_or_a_misfit():
    @dataclass
    class Gaps:
        text: str | None
        count: int | None = 5
        level: int = 3

    assert one(Gaps, text="", count=" ", level="").value == {"text": "", "count": None, "level": 3}
    assert cell(int, "").misfit.startswith("x is empty")


def test_names_match_whatever_their_case_and_spaces_but_an_exact_one_wins():
    given = {"_id": "9", "ID": "1", " Due Date": "2030-03-04", "PRICE": "2", "price": "3"}
    assert one(Ticket, **given).value == {"id": 1, "due_date": DAY, "price": 3}
    assert "id could be any of ['ID', 'Id']" in one(Ticket, **given, Id="2").misfit


def test_a_strict_model_with_aliases_validators_and_a_nested_model():
    class Inner(BaseModel):
        due: date

    class Order(BaseModel):
        model_config = ConfigDict(strict=True)
        number: int = Field(alias="Order #")
        due: date
        inner: Inner

        @model_validator(mode="after")
        def _check(self):
            return self

    value = {"number": 7, "due": DAY, "inner": {"due": "2030-03-04"}}
    assert one(Order, **{"order #": "7", "due": "4 Mar 2030", "inner": {"Due": "20300304"}}).value == value
    assert one(Order, **value | {"due": "2030-03-04"}).value == value


def test_a_misfit_names_every_field_and_its_outline_no_data():
    class Picky(BaseModel, extra="forbid"):
        id: int
        colour: Colour
        text: str
        due: date

        @field_validator("text")
        @classmethod
        def _refuse(cls, text):
            raise ValueError(f"bad {text}")

    misfit = one(Picky, id="PRIVATE", colour="PRIVATE", text="PRIVATE", PRIVATE="").misfit
    assert "bad PRIVATE" in misfit
    assert "PRIVATE" not in (safe := outline(misfit))
    assert all(part in safe for part in ("id: ", "colour: ", "should be 'red'", "text: ", "due is missing"))
    assert "id is missing" not in safe


def test_a_validator_that_crashes_fails_only_its_row():
    assert cell(DayFirst, 5).misfit.startswith("TypeError: ")


def raising(error):
    def check(value):
        raise error

    return TypedDict("One", {"x": Annotated[int, BeforeValidator(check)]})


@pytest.mark.parametrize(
    "kind", [ConnectionError, TimeoutError, OSError, ssl.SSLCertVerificationError, httpx.ReadError]
)
def test_a_validators_outage_is_not_the_rows_fault(kind):
    with pytest.raises(TableUnavailable, match=f"row 1: .*row_type.*{kind.__name__}") as failed:
        list(Source([{"x": 1}], row_type=raising(kind("PRIVATE"))))
    assert "PRIVATE" not in outline_of(failed.value)


def test_a_validator_may_fail_the_task_for_good():
    with pytest.raises(AirflowFailException):
        one(raising(AirflowFailException()), x=1)


def with_default(factory):
    """Types that have it at each kind of place."""
    model = create_model("Model", ref=(Any, Field(default_factory=factory)))
    record = make_dataclass("Record", [("ref", Any, field(default_factory=factory))])
    return [
        model,
        record,
        make_dataclass("Late", [("id", int, 1), ("ref", Any, field(default_factory=factory, init=False))]),
        TypedDict("Keys", {"ref": Annotated[Any, Field(default_factory=factory)]}),
        create_model("Outer", default=(list[model] | None, None), again=(model | None, None)),
        make_dataclass("Around", [("metadata", dict[str, record] | None, None)]),
    ]


@pytest.mark.parametrize(
    "factory",
    [
        uuid4,
        datetime.now,
        partial(datetime.now, UTC),
        date.today,
        lambda: [int(seconds()) // 3600],
        lambda: random.random() < 2,
        partial(next, count()),
    ],
)
def test_a_default_that_a_retry_would_not_repeat_is_refused(factory):
    for kind in with_default(factory):
        with pytest.raises(TypeError, match=r"default_factory of ref .*retry.*in the script"):
            RowType(kind)


@pytest.mark.parametrize("factory", [list, dict, set, lambda: ["a"], lambda: date(2030, 3, 4), lambda: time(9)])
def test_a_constant_default_is_kept(factory):
    for kind in with_default(factory):
        assert one(kind).misfit is None


def test_a_factory_that_raises_fails_only_the_rows_that_need_it():
    kind = make_dataclass("Record", [("ref", str, field(default_factory=lambda: {}["ref"]))])
    assert (one(kind, ref="a").value, one(kind).misfit) == ({"ref": "a"}, "KeyError: 'ref'.")


def test_a_default_made_from_other_fields_is_checked_with_each_row():
    def made(factory):
        return create_model("Model", id=(int, ...), ref=(str, Field(default_factory=factory)))

    assert one(made(lambda row: f"r{row['id']}"), id=1).value == {"id": 1, "ref": "r1"}
    with pytest.raises(WorkflowError, match=r"row 2: .*ref .*retry.*in the script"):
        list(Source([{"id": 1, "ref": "a"}, {"id": 2}], row_type=made(lambda row: f"{row['id']}{uuid4()}")))


def test_failed_rows_read_again_as_they_did_at_first(save, tmp_path):
    table = "ID;Due Date;price;né\n007;4 Mar 2030;12,50;é\n8;20300304;;\n9;2030-03-04;1.250;\n".encode("cp1252")
    options = {"row_type": Ticket, "encoding": "cp1252"}
    first = list(Source(save("t.csv", table), **options))
    assert [row.value and row.value["price"] for row in first] == [Decimal("12.5"), None, None]
    assert "two readings" in first[2].misfit
    outputs = Outputs(None, tmp_path / "failed.jsonl")
    outputs.publish([], (row.given | {"_error": row.misfit or "crashed"} for row in first))
    assert [row._replace(where="") for row in Source(outputs.failure_uri, **options)] == [
        row._replace(where="") for row in first
    ]


class Empty(BaseModel):
    pass


@dataclass
class Unknown:
    file: json.JSONDecoder


@pytest.mark.parametrize("kind", [dict, int, list[Ticket], "Ticket", RootModel[int], Empty(), Empty, Unknown])
def test_what_cannot_be_a_rows_type_is_refused(kind):
    with pytest.raises(TypeError, match="row_type"):
        RowType(kind)


def test_the_stub_types_the_script():
    def check(script):
        with pool.checkout(type_check=True, type_check_stubs=RowType(Ticket).stub) as session:
            session.feed_run(f"def use():\n    return {script}")

    with monty.Monty(min_processes=0, max_processes=1) as pool:
        check("row['id'] + row['due_date'].year + len(row.get('parts', [])), (row['price'] or 0) * 2")
        for script in ("row['ID']", "row['due_date'].upper()", "row['price'].is_nan()"):
            with pytest.raises(monty.MontyTypingError):
                check(script)
