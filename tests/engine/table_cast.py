"""A table of tickets, and an agent that labels them."""

from typing import TypedDict

from airflow_managed_agents.testing import FakeAgent

LABEL = "{'id': row['id'], 'label': await ask(row['text'])}"


class Ticket(TypedDict):
    id: int
    text: str


def tickets(count):
    return [{"id": n, "text": f"t{n}"} for n in range(count)]


def labels(count):
    return [{"id": n, "label": f"ask(t{n})"} for n in range(count)]


def ask(answers=None, **options):
    return FakeAgent("ask", answers, replayable=True, **options)
