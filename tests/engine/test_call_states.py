"""The table of a call's states, and the diagram of it in the docs."""

import re
from pathlib import Path

import pytest

from airflow_managed_agents.engine.call import MOVES, UNDER_WAY, Call, State

LAST = set(State) - MOVES.keys()


def reachable(state, avoiding=()):
    found, todo = set(), [state]
    while todo:
        new = MOVES.get(todo.pop(), set()) - found - set(avoiding)
        found |= new
        todo += new
    return found


def test_every_state_is_reached_and_leads_to_an_end():
    assert reachable(State.ASKED) == set(State)
    assert all(reachable(state) & LAST for state in MOVES)
    assert not LAST & UNDER_WAY


def test_no_call_is_answered_without_being_sent_or_looked_up():
    assert State.ANSWERED not in reachable(State.ASKED, avoiding=[State.SENT, State.LOOKING])


def test_a_move_that_is_not_in_the_table_is_refused():
    call = Call(None, "c", "c", 7, None, {}, None, None, None, "", None, 0)
    with pytest.raises(RuntimeError, match="Call 7 cannot go from ASKED to SENT"):
        call.move(State.SENT)
    assert call.state is State.ASKED


def test_the_diagram_is_the_table():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    drawn = set(re.findall(r"^ +([A-Z_]+) --> ([A-Z_]+)", page, re.MULTILINE))
    assert drawn == {(state.name, target.name) for state, targets in MOVES.items() for target in targets}
