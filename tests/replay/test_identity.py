"""What makes two calls the same call."""

import pytest

from airflow_managed_agents.replay.identity import Identities

CALL = {"tool": "ask", "agent": "analyst", "arguments": {"a": 1, "b": 2}, "conversation": None}


@pytest.mark.parametrize(
    ("scope", "change", "same"),
    [
        ("", {}, True),
        ("", {"arguments": {"b": 2, "a": 1}}, True),
        ("", {"arguments": {"a": 1, "b": "2"}}, False),
        ("", {"tool": "other"}, False),
        ("", {"agent": "other"}, False),
        ("", {"conversation": "chat"}, False),
        ("script-1", {}, False),
    ],
)
def test_an_identity_is_the_content_and_never_the_position(scope, change, same):
    later = Identities(scope)
    later.call("ask", "analyst", {"another": "call"}, None)
    assert (later.call(**CALL | change) == Identities("").call(**CALL)) == same


def test_equal_calls_are_told_apart_by_their_occurrence():
    identities = Identities("")
    first, second = identities.call(**CALL)[0], identities.call(**CALL)[0]
    assert second == first.removesuffix("0") + "1"


def test_a_turn_depends_on_the_turns_before_it():
    def second_turn(opening):
        identities = Identities("")
        first, _ = identities.call("ask", "analyst", opening, "chat")
        second, parent = identities.call("ask", "analyst", "And then?", "chat")
        assert parent == first
        return second

    assert second_turn("Hello") != second_turn("Hi")


def test_a_key_is_one_identity_in_every_scope_and_each_use_has_its_own_name():
    identities = Identities("")
    (first, shared), (second, again) = identities.keyed("pay", "7"), identities.keyed("pay", "7")
    assert first == shared == again == Identities("script-2").keyed("pay", "7")[1] != second
