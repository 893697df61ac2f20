"""Which results a script is given next, and which order a later pass repeats."""

import pytest

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.order import DeliveryOrder, RecordedOrder


def deliveries(text):
    return [ev.Delivered(calls=list(word)) for word in text.split()]


def spelt(order):
    return " ".join("".join(delivery.calls) for delivery in order)


# Each letter is a call, and each word a delivery. A capital is a call whose result will not be replayed.
@pytest.mark.parametrize(
    ("recorded", "ready", "coming", "given"),
    [
        ("", "ba", "", "ba"),
        ("a b c", "cba", "", "a b c"),
        ("ab c", "cba", "", "ab c"),
        ("a b", "b", "a", ""),
        ("ab", "a", "b", ""),
        ("a b", "b", "", "b"),
        ("ab c", "ac", "", "a c"),
        ("a b", "bx", "", "x b"),
        ("a b", "b", "x", ""),
        ("a B C", "aC", "B", "a C"),
        ("A b", "b", "A", ""),
    ],
)
def test_what_is_delivered(recorded, ready, coming, given):
    order = DeliveryOrder(deliveries(recorded), str.islower)
    for call in ready:
        order.offer(call)
    taken = iter(lambda: order.take(set(coming)), None)
    assert " ".join("".join(calls) for calls, _ in taken) == given


@pytest.mark.parametrize(
    ("passes", "repeated"),
    [
        ([("1", "a b c")], "a b c"),
        ([("1", "a bc d"), ("1", "a")], "a bc d"),
        ([("1", "a bc"), ("1", "c x")], "c x a b"),
        ([("2", "a b"), ("1", "b a")], "b a"),
        ([("1", "a b"), ("2", "b x a")], "a b x"),
    ],
)
def test_the_order_that_edition_1_repeats(passes, repeated):
    order = RecordedOrder()
    for edition, given in [*passes, ("1", "")]:
        order.begin_pass()
        order.name_edition(edition)
        order.given += deliveries(given)
    assert spelt(order.to_repeat) == repeated
