import csv
import gzip
import io
import re
from typing import TypedDict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.observe.privacy import outline_of
from airflow_managed_agents.tables.source import Source


class Ticket(TypedDict):
    id: str
    text: str


class Text(TypedDict):
    text: str


class Amount(TypedDict):
    amount: float


ROWS = [{"id": "007", "text": "Zoë"}, {"id": "8", "text": "b"}]
EITHER = pytest.mark.parametrize("row_type", [None, Ticket])


@EITHER
@pytest.mark.parametrize(
    "content",
    [
        "id;text\n007;Zoë\n8;b",
        "id\ttext\r007\tZoë\r8\tb\r",
        '\ufeff"id"|text\r\n007|Zoë\r\n8|b\r\n',
        "\n,\nid,text\n\n007,Zoë\n   \n,\n8,b\n\n",
        "id,text,\n007,Zoë,\n8,b,\n",
        "id,text\n007,Zoë,\n8,b,\n",
        "id,text,\n007,Zoë\n8,b\n",
        ",id,text\n,007,Zoë\n,8,b\n",
        "sep=;\nid;text\n007;Zoë\n8;b\n",
        'id, text\n007, "Zoë"\n8, b\n',
    ],
)
def test_the_way_a_file_was_saved_makes_no_difference(read, content, row_type):
    assert read(content, row_type=row_type) == ROWS


@pytest.mark.parametrize("title", ["Tickets", "Tickets;", "Tickets, March\n\nBy;Ann", '"Open" tickets'])
def test_a_title_is_passed_with_a_row_type_and_refused_without(read, title):
    content = f"{title}\nID ;Text\n007;Zoë\n8;b\n"
    assert read(content, row_type=Ticket) == ROWS
    with pytest.raises(WorkflowError, match=r"cannot be (a|the) header.*give a row_type"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "Tickets,,\nBy,Ann,\nMarch,,Page 1\n,,\nid,text,kind\n1,a,sms\n",
        "Tickets, March\nid,text\n1,a\n",
        "Tickets,,\ntext,,\na,,\n",
        "Tickets\ntext\na\n",
        "Tickets\nBy Ann\n\ntext\na\n",
        '"Tickets\ntext\n",\nid,text\n1,a\n',
    ],
)
def test_titles_are_told_from_rows(read, content):
    assert read(content, row_type=Text) == [{"text": "a"}]


@pytest.mark.parametrize(
    ("row_type", "content", "line"),
    [
        (Text, "id,body,kind\n1,PRIVATE,sms\n2,hi,text\n3,yo,voice\n", 3),
        (Text, "name,kind\nPRIVATE,text\nbob,sms\n", 2),
        (Text, "name,kind\n\nPRIVATE,text,\nbob,sms,\n", 3),
        (Text, "kind,note\ntext,\nsms,\n", 2),
        (Text, ",kind\n0,text\n1,sms\n", 2),
        (Text, "id;tags\n1;a,text,b\n2;c,d,e\n", 2),
        (Text, "kind\nPRIVATE\ntext\nvoice\n", 3),
        (Ticket, "ID,Txt\n1,PRIVATE\nid,text\n2,b\n", 3),
        (Ticket, "1,PRIVATE\nid,text\n2,b\n", 2),
    ],
)
def test_a_header_below_lines_of_the_same_table_is_refused(read, row_type, content, line):
    with pytest.raises(WorkflowError) as refused:
        read(content, row_type=row_type)
    safe = outline_of(refused.value)
    assert re.match(f"t.csv, line {line}: .* line 1 .*same table.*lacks .*text.*Rename.*remove", safe)
    assert "PRIVATE" not in safe


def test_a_line_inside_a_cell_is_no_header(read):
    with pytest.raises(WorkflowError, match="nearest is line 1"):
        read('id,body\n1,"Dear Ann\n\ntext\nme"\n', row_type=Text)


@EITHER
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text,id\n1,PRIVATE,2\n", "line 1: the header has the name .* twice"),
        ('id,text\n1,"a\nb"\n2,PRIVATE,c\n', "line 4: it has 3 cells, but the header has 2"),
        ("id,text\n1,a\nPRIVATE\n", "line 3: it has 1 cell, but the header has 2"),
        ("id,text,note\n1,a,\n2,PRIVATE, b,\n", "line 3: it has 4 cells"),
        ("id,text,\n1,PRIVATE, b\n", "line 2: column 3 has a value, but no name"),
        ('id,text\n1,a\n2,"PRIVATE\n3,c\n', "line 3: a quote is not closed"),
        ("id,text\n1,a\n\ufeffid,text\n", "line 3: the header is repeated"),
        ("\n", "is empty"),
        (b"id,text\n" + b"1,a\n" * 3000 + b"2,PRIVATE\xe9\n", "line 3002: this is not utf-8.*encoding="),
        ("id,text\n".encode("utf-16"), "line 1: this is not utf-8.*encoding="),
        ("id,text\n".encode("utf-16-le"), "line 1: this is not utf-8.*encoding="),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_read_whole_is_refused_with_its_line_and_no_data(read, content, message, row_type):
    with pytest.raises(WorkflowError, match=f"t.csv.*{message}") as refused:
        read(content, row_type=row_type)
    assert outline_of(refused.value).startswith("t.csv")
    assert "PRIVATE" not in outline_of(refused.value)


@pytest.mark.parametrize("content", ["1,a\n2,b\n", "ann,2030-03-04\nbob,2030-03-05\n"])
def test_a_row_is_no_header(read, content):
    with pytest.raises(WorkflowError, match=r"line 1: this cannot be a header.*is a number or a date"):
        read(content)


def test_a_year_may_name_a_column(read):
    assert read("region,2030\nnorth,5\n") == [{"region": "north", "2030": "5"}]


def test_a_header_that_lacks_a_field_is_named(read):
    with pytest.raises(WorkflowError, match="nearest is line 2, 'id,body', which lacks text"):
        read("Tickets\nid,body\n1,a\n", row_type=Ticket)


def test_the_rows_decide_between_two_separators_or_else_nobody_does(read):
    assert read("name, first;age\nAnn;3\n") == [{"name, first": "Ann", "age": "3"}]
    assert read("a\tb,c\n1\t2,5\n", "t.tsv") == [{"a": "1", "b,c": "2,5"}]
    with pytest.raises(WorkflowError, match=r"separator could be ',' or ';'.*sep=;"):
        read("a;b,c\n1;2,5\n")


def test_one_column(read):
    assert read('text\na; b\n"c, d"\ne\n"f;"\n"g;"\n') == [{"text": t} for t in ("a; b", "c, d", "e", "f;", "g;")]
    assert read("Amount\n12,50\n", row_type=Amount) == [{"amount": 12.5}]


def test_the_index_that_pandas_writes_needs_a_row_type(read):
    assert read(",id,text\n0,007,Zoë\n1,8,b\n", row_type=Ticket) == ROWS
    with pytest.raises(WorkflowError, match="column 1 has a value, but no name"):
        read(",id,text\n0,007,Zoë\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_and_gzip(read, encoding):
    assert read(gzip.compress("id,text\n007,Zoë\n8,b\n".encode(encoding)), "T.CSV.GZ", encoding=encoding) == ROWS


def test_a_cell_of_several_megabytes_and_the_line_of_the_next_row(save):
    first, second = Source(save("t.csv", f'id,text\n1,"{"x" * 3_000_000}\n"\n2,b\n'))
    assert (len(first.value["text"]), first.where, second.where) == (3_000_001, "t.csv, line 2", "t.csv, line 4")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(' a0,;|\t"\r\né\u2028', max_size=6), max_size=4), st.sampled_from(",;|\t"))
def test_what_pythons_writer_wrote_is_read_back(read, texts, separator):
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    writer = csv.DictWriter(file := io.StringIO(), ["id", "text"], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    assert read(file.getvalue()) == read(file.getvalue(), row_type=Ticket) == rows
