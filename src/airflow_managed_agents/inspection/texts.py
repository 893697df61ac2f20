"""Gives rows the prompts and answers that were left in the store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from airflow_managed_agents.inspection.tries import CallRow
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.replay import events as ev

#: So many rows' texts are in memory at once.
_BATCH = 1000


@dataclass(slots=True, eq=False)
class Previewed(ev.Stashed):
    """A stashed prompt, with the line that stands for it in a list."""

    preview: str


def whole(rows: Iterable[CallRow], bodies: Bodies) -> Iterator[CallRow]:
    """Copies of the rows, with their texts. Raises ``Unreadable`` if one has gone from the store."""
    remaining = iter(rows)
    while batch := list(islice(remaining, _BATCH)):
        places = [text for row in batch for text in (row.arguments, row.answer) if isinstance(text, ev.Stashed)]
        # Write by write, since one write can be larger than all that ``bodies`` keeps.
        found = {place: bodies.row(place) for place in sorted(places, key=lambda place: id(place.write))}
        for row in batch:
            if isinstance(row.arguments, ev.Stashed):
                row = replace(row, arguments=found[row.arguments].get("arguments"))
            if isinstance(row.answer, ev.Stashed):
                row = replace(row, answer=found[row.answer].get("answer"), parts=found[row.answer].get("parts"))
            yield row
