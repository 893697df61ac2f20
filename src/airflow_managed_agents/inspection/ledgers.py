"""Carries a person's settlement into the ledgers that its calls have met."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from airflow_managed_agents.inspection.settle import Action, Refused
from airflow_managed_agents.inspection.view import View
from airflow_managed_agents.sharing import by_hand
from airflow_managed_agents.sharing.claims import claim_of
from airflow_managed_agents.sharing.ledger import name_in_ledger

_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}")


def settle_in_ledgers(
    view: View,
    calls: Iterable[str],
    action: Action,
    answer: Any,
    holders: by_hand.Holders,
    *,
    by: str | None,
    at: float,
) -> None:
    """
    Check every call and then add each, or raise ``Refused``. It blocks, and doing it twice does no harm.

    Call it once ``settlement`` has accepted the calls, and before its keys are stored. A ledger is changed only for a
    claim whose random token the journal has too, so the right to edit one journal gives none over other keys.
    """
    history, store_at, due, added = view.history, cache(by_hand.existing), [], 0
    holder_of = cache(holders)
    try:
        for call in dict.fromkeys(calls) if action != "release" else ():
            record = history.records[call]
            if not (history.first_try and (uri := view.ledger_of(record.start.tool))):
                continue
            if not _NAME.fullmatch(name := name_in_ledger(record)):  # It becomes a part of a path.
                raise Refused(f"The journal is damaged: call {call} names no key of a ledger.")
            log, claim = store_at(uri).read(name), claim_of(record, history.first_try.journal_id)
            if by_hand.check_settlement(log, record, claim, action, answer, holder_of):
                due.append((call, uri, log, claim))
        for call, uri, log, claim in due:  # noqa: B007  The error names the call.
            by_hand.settle(store_at(uri), log, claim, action, answer, by=by, at=at)
            added += 1
    except by_hand.FAILURES as error:
        done = "Only the ledger has some of the calls, so settle them again" if added else "Nothing is settled"
        raise Refused(f"{done}. Call {call}: {error}") from None
