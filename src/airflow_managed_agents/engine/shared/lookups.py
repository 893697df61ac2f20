"""Finds each call of a tool that has a cache or a ledger there, or passes it on to be sent."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from cryptography.fernet import MultiFernet

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.engine.shared.caching import Caching, check_cache
from airflow_managed_agents.engine.shared.claiming import Claiming
from airflow_managed_agents.engine.shared.errands import AT_ONCE, Errands
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.memories import Cache, shared_ledger
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.sharing.cache import CacheStore
from airflow_managed_agents.sharing.folders import folder_at
from airflow_managed_agents.sharing.found import Found
from airflow_managed_agents.sharing.ledger import LedgerStore
from airflow_managed_agents.text import composed
from airflow_managed_agents.tools.base import Tool

#: In seconds: how long another task's claim is waited for if the tool has no timeout, and how often it is looked at.
_PATIENCE, _FIRST_PAUSE, _LONGEST_PAUSE = 300.0, 0.2, 5.0

Then = Callable[[Call, Found | Exception | None], None]


class Lookups:
    """Serves every script of one run."""

    def __init__(
        self,
        bus: Bus,
        machine: Machine,
        payer: ev.Payer | None,
        cipher: Callable[[], MultiFernet | None],
        *,
        shows_secrets: bool,
    ) -> None:
        self._bus, self._machine, self._payer, self._cipher = bus, machine, payer, cipher
        self._errands, self._shows_secrets = Errands(machine), shows_secrets
        self._memories: dict[Tool, Caching | Claiming] = {}
        self._queue: deque[Call] = deque()
        self._lookers: set[asyncio.Task[None]] = set()
        self._calls: dict[Call, Then] = {}
        #: For a call that waits: the claim that it has met, since when, and the timer of its next look.
        self._waiting: dict[Call, tuple[str | None, float, asyncio.TimerHandle]] = {}

    async def open(self, tools: Iterable[Tool]) -> None:
        """Raise unless every ledger can be used. It is given what the earlier tries did."""
        bus, errands, ledgers = self._bus, self._errands, dict[Tool, Claiming]()
        for tool in tools:
            if (memory := tool.memory) is None:
                continue
            what = f"{tool.name}'s {type(memory).__name__.lower()}"
            folder = await errands.run(folder_at, memory.path, what)
            if isinstance(memory, Cache):
                check_cache(memory, tool)
                self._memories[tool] = Caching(memory, CacheStore(folder, self._cipher()), bus, errands, self._payer)
                continue
            store = LedgerStore(folder, self._cipher())
            claiming = Claiming(store, bus, errands, self._payer, self._token, shows_secrets=self._shows_secrets)
            self._memories[tool] = ledgers[tool] = claiming
        if problem := shared_ledger((tool.name, claiming.store.place) for tool, claiming in ledgers.items()):
            raise WorkflowError(composed(problem))
        renames, recorded = bus.history.renames, list(bus.history.keyed()) if ledgers else []
        for tool, claiming in ledgers.items():
            own = [each for each in recorded if renames.current(each.start.tool) == tool.name]
            await claiming.open(own)

    def _token(self) -> str:
        return f"{self._machine.chance.getrandbits(96):024x}"

    @property
    def are_behind(self) -> bool:
        return bool(self._queue)

    @property
    def calls(self) -> Iterable[Call]:
        return self._calls

    def add(self, call: Call, then: Then) -> None:
        """``then`` is given what was found, or ``None`` if the call is to be sent."""
        self._calls[call] = then
        self._look_soon(call)

    def remove(self, unwanted: Callable[[Call], bool]) -> list[Call]:
        removed = [call for call in self._calls if unwanted(call)]
        for call in removed:
            del self._calls[call]
            if waiting := self._waiting.pop(call, None):
                waiting[2].cancel()
        return removed

    async def claim(self, call: Call) -> bool:
        memory = self._memories.get(call.tool.origin)
        return await memory.claim(call) if isinstance(memory, Claiming) and not (call.claim or call.remote) else True

    def landed(self, call: Call) -> None:
        if call.is_remembered:
            self._memories[call.tool.origin].landed(call)
        call.said = None

    async def finish(self) -> None:
        """Raise if a ledger lacks what this try has done."""
        await self._errands.finish()
        for memory in self._memories.values():
            if isinstance(memory, Claiming):
                await memory.finish()

    async def wind_down(self, patience: float | None) -> None:
        """The same for a try that has its outcome. What it cannot tell a ledger, the next try does."""
        with suppress(Exception):
            await asyncio.wait_for(self.finish(), patience)

    def close(self) -> None:
        self.remove(lambda call: True)
        for looker in self._lookers:
            looker.cancel()
        self._errands.close()

    def _look_soon(self, call: Call) -> None:
        self._queue.append(call)
        if len(self._lookers) < AT_ONCE:
            self._lookers.add(asyncio.create_task(self._look_on()))

    async def _look_on(self) -> None:
        while self._queue:
            if (call := self._queue.popleft()) not in self._calls:
                continue
            found: Found | Exception | None
            try:
                found = await self._memories[call.tool.origin].look(call)
            except Exception as error:
                found = error
            if call in self._calls and not (isinstance(found, Found) and found.is_open and self._waits(call, found)):
                self._waiting.pop(call, None)
                self._calls.pop(call)(call, found)
        self._lookers.discard(asyncio.current_task())

    def _waits(self, call: Call, found: Found) -> bool:
        loop, met = asyncio.get_running_loop(), self._waiting.get(call)
        if met is None and not self._waiting:
            self._bus.tell(f"Call {call.number} ({call.tool.name}) waits: {found.why} yet.")
        since = met[1] if met and met[0] == found.claim else loop.time()
        waited = loop.time() - since
        if (left := (call.tool.timeout or _PATIENCE) - waited) <= 0:
            return False
        pause = min(max(waited / 4, _FIRST_PAUSE), _LONGEST_PAUSE, max(left, 0.01))
        call.in_doubt = True
        self._waiting[call] = found.claim, since, loop.call_later(pause, self._look_soon, call)
        return True
