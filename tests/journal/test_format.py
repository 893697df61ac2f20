"""Events come back from their stored form as they went in, or not at all."""

import dataclasses
import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.damage import OutOfReach, Unreadable
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.shelf import PLAIN
from airflow_managed_agents.replay import events as ev
from tests.journal.later import PARTS_OF_A_LATER_RELEASE

NEVER_STORED = (ev.CallQueued, ev.Printed, ev.Damaged, ev.Unmasked)
KINDS = [cls for cls in vars(ev).values() if isinstance(getattr(cls, "kind", None), str) and cls not in NEVER_STORED]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def events_of(cls):
    """Any value in any field, since the format must not care. 0, 0.0 and False equal many defaults."""
    values = st.sampled_from([0, 0.0, False, 1, True, "", None]) | JSON
    return st.builds(cls, **{field.name: values for field in dataclasses.fields(cls)})


def decode(parts):
    return format.events_of(format.unpack(parts, PLAIN), {})


def stored(events, durable=True):
    store = MemoryStore()
    for index, part in enumerate(format.encode(events, durable=durable)):
        store.set(str(index), part, keep=False)
    return list(store.values.values())


def round_trip(events, durable=True):
    return decode([format.unseal(part) for part in stored(events, durable)])


def answered(answer):
    return ev.CallAnswered(call="c.0", number=1, tool="ask", answer=answer)


@given(st.lists(st.one_of(*map(events_of, KINDS)), min_size=1, max_size=3))
def test_any_events_come_back_with_their_types(events):
    assert repr(round_trip(events)) == repr(events)


@pytest.mark.parametrize("answer", [math.nan, -math.inf, -0.0, 2**70, "a\ud800b", "\x00", {"b": 1, "a": [math.nan]}])
def test_what_the_state_store_would_change_comes_back_unchanged(answer):
    assert repr(round_trip([answered(answer)])[0].answer) == repr(answer)


def test_a_3_mb_answer_comes_back_from_parts_under_the_stores_warning_size():
    event = answered(random.Random(1).randbytes(3_000_000).decode("latin-1"))
    parts = stored([event])
    assert len(parts) > 50
    assert max(len(json.dumps(part).encode()) for part in parts) < 65_535
    assert decode([format.unseal(part) for part in parts]) == [event]


def test_a_run_record_has_no_prompt_answer_key_or_handle():
    which = {"call": "c.0", "number": 1, "tool": "ask"}
    events = [
        ev.CallStarted(**which, arguments={"prompt": "private"}, key="private"),
        ev.RemoteRunStarted(call="c.0", run_id="private"),
        ev.CallAnswered(**which, answer="private", handle="private", input_tokens=7),
        ev.Remembered(name="turn", value="private"),
    ]
    kept = round_trip(events, durable=False)
    assert "private" not in repr(kept)
    assert [event.kind for event in kept] == ["call_started", "call_answered"]
    assert kept[1].input_tokens == 7


@given(st.data())
def test_a_changed_character_is_noticed(data):
    (part,) = stored([dataclasses.replace(answered("T-1"), at=1.0)])
    place = data.draw(st.integers(0, len(part["data"]) - 1))
    other = data.draw(st.characters(codec="ascii", exclude_characters=part["data"][place]))
    with pytest.raises(Unreadable, match="is damaged"):
        format.unseal({**part, "data": part["data"][:place] + other + part["data"][place + 1 :]})


@pytest.mark.parametrize("change", [{"index": 1}, {"count": 2}, {"checksum": None}, {"version": 0}, {"version": "1"}])
def test_a_changed_envelope_is_noticed(change):
    with pytest.raises(Unreadable, match="is damaged"):
        format.unseal({**stored([answered("T-1")])[0], **change})


@given(JSON)
def test_a_value_that_is_no_part_is_refused(value):
    with pytest.raises(Unreadable):
        format.unseal(value)


def test_a_newer_version_asks_for_an_upgrade():
    with pytest.raises(Unreadable, match=r"has format 3.*upgrade the provider"):
        format.unseal({"version": 3, "anything": "else"})


@pytest.mark.parametrize("part", PARTS_OF_A_LATER_RELEASE, ids=["kind", "field"])
def test_an_event_or_field_of_a_later_release_reads_as_newer(part):
    with pytest.raises(OutOfReach, match=r"'from_the_future', which a newer release wrote"):
        decode([format.unseal(part)])


@pytest.mark.parametrize(
    ("event", "version"),
    [
        (answered("T-1"), 1),
        (dataclasses.replace(answered("***"), masked=True), 2),
        (ev.Delivered(calls=["c.0"]), 1),
        (ev.Delivered(calls=["c.0"], gap=300.0), 2),
        (ev.SleepBegan(sleep="s", until=1.0), 2),
    ],
)
def test_a_write_is_format_2_just_when_0_1_could_not_read_it(event, version):
    assert [part["version"] for part in stored([ev.Slept(sleep="s"), event])] == [version]
