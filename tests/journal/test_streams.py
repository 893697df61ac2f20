"""A journal is read whole, or as damaged. Only a torn last write is passed over."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.store import Journal
from airflow_managed_agents.replay import events as ev
from tests.support.tries import KEY

BIG = random.Random(1).randbytes(100_000).hex()
MARK = ev.CallStarted(call="c.0", number=1, tool="ticket", at_most_once=True)


def begin(store, number, *, durable=True, keep=False):
    journal = Journal(store, KEY, number, durable=durable)
    if durable:
        journal.load()
    options = {"resumed": number > 1, "try_number": number, "max_tries": 9, "keep": keep}
    journal.append([ev.RunStarted(journal_id="j", durable=durable, **options)])
    return journal


def note(text):
    return ev.Notice(text=text)


def read(store, up_to=9):
    """The texts of the notices, and what is damaged."""
    events = list(streams.read(store.get, up_to).for_replay())
    return [e.text for e in events if e.kind == "notice"], [e.problem for e in events if e.kind == "damaged"]


def settle(store, index, after_try):
    (part,) = format.encode([ev.Settled(call="c.0", after_try=after_try, action="resend")], durable=True)
    store.set(streams.part_key(streams.SETTLEMENTS, index), part, keep=True)


def two_tries():
    store = MemoryStore()
    first = begin(store, 1)
    for text in ("a", BIG, "b"):
        first.append([note(text)])
    settle(store, 0, after_try=1)
    second = begin(store, 2)
    for event in (note("c"), MARK):
        second.append([event])
    return store


PARTS = [key for key in two_tries().values if not key.endswith(("head", "latest"))]


class Flaky(MemoryStore):
    """Each of ``outcomes`` says whether one write lands, and whether it then reports an error."""

    outcomes = ()

    def set(self, key, value, *, keep):
        lands, fails = self.outcomes.pop(0) if self.outcomes else (True, False)
        if lands:
            super().set(key, value, keep=keep)
        if fails:
            raise TimeoutError


def test_tries_are_read_in_order_each_followed_by_its_settlements():
    store = two_tries()
    assert read(store) == (["a", BIG, "b", "c"], [])
    kinds = [event.kind for event in streams.read(store.get, 2).for_replay()]
    assert kinds[4:6] == ["settled", "run_started"]
    assert streams.last_try([*store.values, "managed-agents/try-x/0", "other/try-7/0"]) == 2


def test_a_try_that_wrote_nothing_leaves_no_gap():
    store = two_tries()
    begin(store, 7).append([note("d")])
    assert read(store) == (["a", BIG, "b", "c", "d"], [])


@pytest.mark.parametrize("key", PARTS)
@pytest.mark.parametrize(
    ("value", "problem"),
    [(None, "is missing or has expired"), ("garbage", "is damaged"), ({"version": 3}, "has format 3")],
    ids=["missing", "damaged", "newer"],
)
def test_harm_to_a_part_is_reported_by_its_key(key, value, problem):
    store = two_tries()
    store.values[key] = value
    assert read(store)[1][0].startswith(f"{key} {problem}")


@pytest.mark.parametrize("key", ["managed-agents/try-2/head", "managed-agents/latest"])
def test_a_damaged_pointer_is_reported(key):
    store = two_tries()
    store.values[key]["stream"] = 1
    assert read(store)[1] == [f"{key} is damaged"]


def test_expiry_is_noticed_for_as_long_as_any_key_is_left():
    store = two_tries()
    oldest_first = [key for key in store.values if key != "managed-agents/try-2/head"]
    for key in oldest_first:
        del store.values[key]
        assert read(store)[1], key
    store.values.clear()
    assert list(streams.read(store.get, 2).for_replay()) == []


@pytest.mark.parametrize("next_try", [1, 2])
def test_a_torn_write_never_happened(next_try):
    store = Flaky()
    journal = begin(store, 1)
    store.outcomes = [(True, False), (False, True)]
    with pytest.raises(TimeoutError):
        journal.append([note("torn"), note(BIG)])
    assert "managed-agents/try-1/1" in store.values
    assert read(store) == ([], [])
    begin(store, next_try).append([note(BIG)])
    assert read(store) == ([BIG], [])


@given(st.lists(st.sampled_from([(True, False), (True, True), (False, True)]), max_size=12))
def test_whatever_writes_fail_the_journal_is_a_prefix_and_then_catches_up(outcomes):
    store, texts = Flaky(), ["a", BIG, "b", "c"]
    journal = begin(store, 1)
    store.outcomes = outcomes
    for count, text in enumerate(texts, 1):
        try:
            journal.append([note(text), MARK])
        except TimeoutError:
            stored, damage = read(store, 1)
            assert (stored, damage) == (texts[: len(stored)], [])
        else:
            assert read(store, 1) == (texts[:count], [])


def test_nothing_is_stored_after_events_that_cannot_be():
    journal = begin(store := MemoryStore(), 1)
    for events in ([note("a"), ev.Remembered(name="n", value=object())], [note("b")]):
        with pytest.raises(TypeError):
            journal.append(events)
    assert read(store) == ([], [])


def test_a_try_writes_only_its_own_keys_and_that_it_is_the_latest():
    store = two_tries()
    before = dict(store.values)
    begin(store, 3, keep=True).append([note(BIG), MARK])
    changed = {key for key, value in store.values.items() if value is not before.get(key)}
    assert {key.rpartition("/")[0] for key in changed - {streams.LATEST}} == {"managed-agents/try-3"}
    assert changed <= store.kept


def test_the_record_of_a_try_that_was_not_durable_is_not_replayed_and_may_expire():
    store = MemoryStore()
    begin(store, 1, durable=False).append([note("a"), ev.RunEnded(outcome="failed")])
    begin(store, 2).append([note("b")])
    assert read(store) == (["b"], [])
    del store.values["managed-agents/try-1/0"]
    assert read(store) == (["b"], [])


def test_very_many_events_go_in_several_writes_and_come_back_in_order():
    store, texts = MemoryStore(), [str(number) for number in range(2 * format.SIZES.write + 1)]
    begin(store, 1).append(list(map(note, texts)))
    assert read(store) == (texts, [])
    assert sum(value.get("index") == 0 for value in store.values.values()) == 1 + 3


def test_a_whole_write_that_cannot_be_decoded_is_damage():
    store = two_tries()
    store.values[streams.part_key("try-2", 1)] = format.seal({"index": 0, "count": 1, "data": "AAAA"})
    texts, (problem,) = read(store)
    assert texts == ["a", BIG, "b"]
    assert problem.startswith("managed-agents/try-2/1 holds what this release cannot read")


def test_a_first_try_looks_for_no_settlement():
    store, asked = MemoryStore(), []
    streams.read(lambda key: asked.append(key) or store.get(key), 1)
    assert [key for key in asked if "try-1" not in key] == [streams.LATEST]
    begin(store, 1)
    settle(store, 0, after_try=1)
    assert streams.read(store.get, 1).settlements.parts == 1
