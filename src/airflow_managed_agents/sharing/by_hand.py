"""What a person may add to a ledger. Each function blocks, and raises ``Refusal`` rather than do harm."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal.settings import cipher
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.sharing.claims import Entry, Log
from airflow_managed_agents.sharing.files import Said
from airflow_managed_agents.sharing.folders import folder_at
from airflow_managed_agents.sharing.ledger import LedgerStore, LedgerUnavailable


class Holder(NamedTuple):
    """The task instance that has claimed a key. One that no longer exists is at rest."""

    at_rest: bool
    #: The calls whose answer it has, or can get by re-attaching.
    can_answer: Container[str] = ()


Holders = Callable[[TaskInstanceKey], Holder]


class Refusal(Exception):
    """Nothing was added. The text says why, and what to do."""


#: What the functions here and a ``LedgerStore`` raise. Each has a text for a person.
FAILURES = Refusal, LedgerUnavailable, WorkflowError


def store_at(path: str) -> LedgerStore:
    return LedgerStore(folder_at(path, "the ledger"), cipher())


def existing(path: str) -> LedgerStore:
    if not (store := store_at(path)).exists():
        raise Refusal(f"There is no ledger at {store.uri}. Check the path, and that it is mounted or can be reached.")
    return store


def payer_in_words(by: ev.Payer | None) -> str:
    if by is None:
        return "a workflow outside Airflow"
    index = f"[{by['map_index']}]" if by["map_index"] >= 0 else ""
    return f"task {by['task']}{index} of Dag {by['dag']}, run {by['run']}"


def check_settlement(
    log: Log, record: CallRecord, claim: str, action: ev.Settlement, answer: Any, holders: Holders
) -> bool:
    """
    Return whether the ledger has to be told of a person's word on a call that met, or holds, ``claim``.

    It need not be if it has never known that claim, has let go of it, or has that very word already.
    """
    let_go = action != "answer" and (record.never_arrived or record.written_off)
    if action in ("release", "cancel") or let_go or not log.has(claim):
        return False
    last = log.entries[-1]
    if last.claim == claim and last.why == action and (last.said and last.said.answer) == answer:
        return False
    if (state := log.state) is None:
        return action == "answer"
    # A person overrules only an answer that they have been shown, since it did not fit or is missing.
    if state.claim != claim or (state.kind == "answer" and not _has_met(record, state)):
        now = "has an answer" if state.kind == "answer" else f"is claimed by {payer_in_words(state.by)}"
        raise Refusal(f"The key has been settled elsewhere, and now {now}. Clear the task: it reads the ledger.")
    _check_holder(state, holders, frees=action != "answer")
    return True


def settle(
    store: LedgerStore, log: Log, claim: str, action: ev.Settlement, answer: Any, *, by: str | None, at: float
) -> None:
    """Add a word that :func:`check_settlement` has passed for this very ``log``."""
    _add(store, log, claim, action, Said(answer=answer) if action == "answer" else None, by, at)


def allow(store: LedgerStore, log: Log, holders: Holders, *, by: str | None, at: float) -> None:
    """Let the key be sent once more."""
    if (state := log.state) is None:
        raise Refusal("The key is free already: the next call that has it is sent.")
    _check_holder(state, holders, frees=True)
    _add(store, log, state.claim, "allow", None, by, at)


def mark_done(store: LedgerStore, log: Log, answer: Any, *, by: str | None, at: float) -> bool:
    """Give an answer to a key that is free, or whose answer is erased. Return whether it was such a key."""
    if (state := log.state) and (state.kind == "claim" or state.said):
        return False
    _add(store, log, state.claim if state else digest(log.name, at), "done", Said(answer=answer), by, at)
    return True


def _has_met(record: CallRecord, state: Entry) -> bool:
    """Whether this answer, or the lack of it, is what stopped the call."""
    ending = record.ending
    if not isinstance(ending, ev.CallAnswered):
        return False
    return not (state.person and state.said) or state.said.masked or state.at <= ending.at


def _check_holder(state: Entry, holders: Holders, *, frees: bool) -> None:
    if state.kind != "claim" or state.by is None:
        return
    holder, claimed = holders(TaskInstanceKey.of(state.by)), f"The key is claimed by {payer_in_words(state.by)}"
    if not holder.at_rest:
        raise Refusal(f"{claimed}, which may still act. Wait for that to end.")
    if frees and state.journal and state.journal[2] in holder.can_answer:
        raise Refusal(f"{claimed}, whose call did reach the agent. Clear that task: it gives the ledger the answer.")


def _add(store: LedgerStore, log: Log, claim: str, why: str, said: Said | None, by: str | None, at: float) -> None:
    holder = next((entry.by for entry in log.entries if entry.claim == claim), None)
    entry = Entry(
        kind="answer" if said else "free", claim=claim, at=at, by=holder, said=said, person=by or "?", why=why
    )
    if not store.add(log, entry):
        raise Refusal("The key has changed in the ledger just now. Look at it again.")
