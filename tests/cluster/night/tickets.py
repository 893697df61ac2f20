"""The night's tickets. Each one's number is its place in its file, and says what becomes of it."""

import re
from dataclasses import dataclass

#: It is in every ticket's text and order, and in every answer.
PRIVATE = "Quillfeather"
FILES, ROWS = 2, 120


@dataclass(frozen=True)
class Ticket:
    file: int
    number: int

    @property
    def id(self):
        return f"T-{self.file}-{self.number}"

    @property
    def text(self):
        return f"Ms {PRIVATE} writes in {self.id} that her parcel came late."

    @property
    def action(self):
        return "refund" if self.number % 10 == 5 else "research" if self.number % 50 == 3 else "reply"

    @property
    def order(self):
        """Every other refund is asked for in both files."""
        return f"{PRIVATE}-{'both' if self.number % 20 == 15 else self.file}-{self.number}"

    @property
    def refund_prompt(self):
        return f"Refund order {self.order}."


TICKETS = [[Ticket(file, number) for number in range(ROWS)] for file in range(FILES)]
#: The classifier never answers this one.
CHOKING = TICKETS[1][8]


def ticket_in(text):
    return Ticket(*map(int, re.search(r"T-(\d+)-(\d+)", text).groups()))


def as_csv(tickets):
    return "\n".join(["id,order,text", *(f"{ticket.id},{ticket.order},{ticket.text}" for ticket in tickets)])
