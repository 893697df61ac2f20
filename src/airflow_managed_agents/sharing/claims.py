"""
What is known of one key of a ledger, and what a task must add to that. Nothing here does I/O.

A key has a log. An entry is added by creating the file with the next number, which only one writer can do, so each is
added in full knowledge of all before it. A call leaves only under a claim that was added while the key was free.
"""

from dataclasses import dataclass, field
from typing import Literal

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.sharing.files import Said


@dataclass(frozen=True, kw_only=True)
class Entry:
    """
    ``free`` says that the claim's call did not arrive, or that a person allows another.

    :param claim: The token of the claim that it makes, answers or ends.
    :param said: ``None`` in an answer that has been erased.
    :param person: Who added it, unless a task did. ``why`` is their command.
    :param sent: The digest of the call's arguments.
    :param journal: In a claim: its journal's id, its try's start and its call's identity there.
    """

    kind: Literal["claim", "answer", "free"]
    claim: str
    at: float
    by: ev.Payer | None = None
    said: Said | None = None
    person: str | None = None
    why: str | None = None
    sent: str | None = None
    journal: tuple[str, float, str] | None = None


@dataclass
class Log:
    name: str
    entries: list[Entry] = field(default_factory=list)

    @property
    def state(self) -> Entry | None:
        """The open claim, or the answer. ``None`` is a key that is free."""
        state: Entry | None = None
        for entry in self.entries:
            if entry.person or state is None or (state.kind == "claim" and entry.kind != "claim"):
                state = None if entry.kind == "free" else entry
        return state

    def has(self, claim: str, kind: str | None = None) -> bool:
        return any(entry.claim == claim and kind in (None, entry.kind) for entry in self.entries)


def claim_of(record: CallRecord, journal_id: str) -> str:
    """A call from before its tool had a ledger has a token too."""
    return record.start.claim or digest(journal_id, record.start.call)


def is_unused(claim: Entry, history: History) -> bool:
    """
    Whether it is this journal's claim, and its call certainly has not arrived.

    A call's start is stored with its claim's token before it leaves, and no earlier try can store anything any more.
    """
    if claim.kind != "claim" or claim.journal is None or history.first_try is None:
        return False
    journal_id, began, call = claim.journal
    if journal_id != history.first_try.journal_id or began not in history.tries_began:
        return False
    record = history.records.get(call)
    return record is None or record.never_arrived or claim_of(record, journal_id) != claim.claim


def owed(log: Log, own: Entry | None) -> Entry | None:
    """Return ``own`` if the log lacks it. It is what a journal says: an answer, or a call that may have arrived."""
    state = log.state
    if own is None or (state and state.kind == "answer"):
        return None
    if own.kind == "answer":  # A person may have allowed the key again since the log had it.
        return None if log.has(own.claim, "answer") else own
    return own if state is None and not log.has(own.claim) else None
