"""One ledger, as one try uses it. ``sharing/claims.py`` has the rules."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.shared.errands import AT_ONCE, Errands
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.sharing.by_hand import payer_in_words
from airflow_managed_agents.sharing.claims import Entry, Log, claim_of, is_unused, owed
from airflow_managed_agents.sharing.files import Said
from airflow_managed_agents.sharing.found import Found
from airflow_managed_agents.sharing.ledger import LedgerStore, LedgerUnavailable, key_name, name_in_ledger
from airflow_managed_agents.text import composed, counted, one_line

T = TypeVar("T")

#: After a failure, calls meet the same for so many seconds, since each request may take long to fail.
_REST = 10.0
_MASK = "***"
_ERASED = "it did happen, but its answer has been erased from the ledger. Settle it with an answer"


class Claiming:
    def __init__(
        self,
        store: LedgerStore,
        bus: Bus,
        errands: Errands,
        payer: ev.Payer | None,
        token: Callable[[], str],
        *,
        shows_secrets: bool,
    ) -> None:
        self.store, self._bus, self._errands, self._payer, self._token = store, bus, errands, payer, token
        self._history = bus.history
        self._failure: tuple[float, LedgerUnavailable | None] = -math.inf, None
        #: By the key's name: what the journal has that the ledger could not be told, and the latest telling.
        self._untold: dict[str, tuple[str, Said | None]] = {}
        self._telling: dict[str, asyncio.Future[Any]] = {}
        #: The claims of the calls that have yet to land. One whose start is not recorded may still be used.
        self._live: set[str | None] = set()
        #: A model's script is given answers masked, so its journal does not say which of them lack a secret.
        self._shows_secrets = shows_secrets

    async def open(self, records: Sequence[CallRecord]) -> None:
        """``records`` are its tool's, from the earlier tries."""
        if await self._run(self.store.open):
            text = f"There was no ledger at {self.store.uri}, so a new one begins, in which every key is free."
            self._bus.tell(text, warning=True)
        for record in records:
            if record.told != self.store.place:
                self._untold[name_in_ledger(record)] = record.start.call, None
        if lost := sum(not record.start.entry and _MASK in (record.start.key or "") for record in records):
            self._bus.tell(
                f"The journal has {counted(lost, 'key')} from before its ledger with a secret masked, "
                "which other tasks would send again. Add those with `managed-agents ledger done`.",
                warning=True,
            )
        await self.finish()

    async def finish(self) -> None:
        """Raise unless the ledger now has all that the journal does."""
        untold, self._failure = list(self._untold.items()), (-math.inf, None)
        for first in range(0, len(untold), AT_ONCE):
            some = (self._tell(name, *what) for name, what in untold[first : first + AT_ONCE])
            for result in await asyncio.gather(*some, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def look(self, call: Call) -> Found | None:
        """Return nothing if the key is free. The call then has the log that its claim must follow."""
        name = key_name(call.key or "")
        await self._after_earlier(name)
        call.log = log = await self._tell(name, call.identity, None)
        if (state := log.state) is None:
            return None
        found = Found("ledger", state.by, state.said, claim=state.claim, sent=state.sent)
        if state.kind == "claim":
            why = composed(f"its key is claimed by {one_line(payer_in_words(state.by))}, which has no answer")
            return found._replace(why=why, is_open=state.by != self._payer)
        if state.said is None:
            return found._replace(said=Said(answer="", masked=True), why=_ERASED)
        return found

    async def claim(self, call: Call) -> bool:
        """Return whether the call may leave. If not, another has claimed its key since the look."""
        assert call.log
        self._live.add(token := self._token())
        log, call.log, call.claim = call.log, None, token
        entry = Entry(
            kind="claim", claim=token, at=self._bus.now(), by=self._payer, journal=self._place_of(call.identity)
        )
        # If the call is cancelled meanwhile, the claim is still made, and must then be freed.
        adding = self._telling[log.name] = asyncio.ensure_future(self._run(self.store.add, log, entry))
        if won := await asyncio.shield(adding):
            call.log = log
        return bool(won)

    def landed(self, call: Call) -> None:
        name = key_name(call.key or "")
        self._live.discard(call.claim)
        if call.claim or (call.ending and call.said) or call.remote:
            self._untold[name] = call.identity, call.said
            earlier, log = self._telling.get(name), call.log
            done = self._telling[name] = asyncio.get_running_loop().create_future()
            self._errands.start(self._conclude(name, log, earlier, done))
        else:
            self._forget(name)
        call.claim = call.log = None

    async def _conclude(
        self, name: str, log: Log | None, earlier: asyncio.Future[Any] | None, done: asyncio.Future[Any]
    ) -> None:
        try:
            if earlier:
                await asyncio.gather(earlier, return_exceptions=True)
            if what := self._untold.get(name):
                with suppress(Exception):  # `finish` tries again, and raises.
                    await self._tell(name, *what, log)
        finally:
            done.set_result(None)
            self._forget(name)

    def _forget(self, name: str) -> None:
        if name in self._telling and self._telling[name].done():
            del self._telling[name]

    async def _after_earlier(self, name: str) -> None:
        if earlier := self._telling.get(name):
            await asyncio.wait([earlier])

    async def _tell(self, name: str, identity: str, said: Said | None, log: Log | None = None) -> Log:
        """Add to the key's log what the journal knows and it lacks. ``log`` may be out of date."""
        log = log or await self._run(self.store.read, name)
        own = await self._own(identity, said)
        while entry := self._release_of(log.state) or owed(log, own):
            await self._run(self.store.add, log, entry)
        self._untold.pop(name, None)
        record = self._history.records.get(identity)
        if own and own.kind == "answer" and record and record.told != self.store.place:
            self._bus.emit(ev.LedgerTold(call=identity, ledger=self.store.place))
        return log

    def _release_of(self, state: Entry | None) -> Entry | None:
        if state and state.claim not in self._live and is_unused(state, self._history):
            return Entry(kind="free", claim=state.claim, at=self._bus.now())
        return None

    def _place_of(self, identity: str) -> tuple[str, float, str]:
        assert self._history.last_try
        return self._bus.first_try.journal_id, self._history.last_try.at, identity

    async def _own(self, identity: str, said: Said | None) -> Entry | None:
        """The entry that says what the journal does of a call."""
        record = self._history.records.get(identity)
        if record is None or record.never_arrived:
            return None
        start, ending = record.start, record.ending
        claim = claim_of(record, self._bus.first_try.journal_id)
        by = (ending and ending.paid_by) or self._payer
        if not isinstance(ending, ev.CallAnswered):
            return Entry(
                kind="claim",
                claim=claim,
                at=start.at,
                by=by,
                journal=None if start.source else self._place_of(identity),
            )
        if said is None:
            [ending] = await self._bus.whole([ending])
            may_lack = not self._shows_secrets and _MASK in repr([ending.answer, ending.parts])
            said = Said.of(ending, ending.answer, ending.parts, masked=ending.masked or ending.masked_parts or may_lack)
        is_known = isinstance(start.arguments, dict) and not start.source
        sent = start.sent or (digest(start.arguments) if is_known else None)
        return Entry(kind="answer", claim=claim, at=ending.at, by=by, said=said, sent=sent)

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        until, error = self._failure
        if error and self._bus.now() < until:
            raise error
        try:
            return await self._errands.run(function, *args)
        except LedgerUnavailable as error:
            self._failure = self._bus.now() + _REST, error
            raise
