"""One cache, as one try uses it. Whatever goes wrong with it is a miss, unless a setting would mend that."""

import math
from functools import partial

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.shared.errands import Errands
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal.damage import OutOfReach, Unreadable
from airflow_managed_agents.memories import Cache
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.sharing.cache import CacheStore, entry_name
from airflow_managed_agents.sharing.found import Found
from airflow_managed_agents.text import composed, is_template, one_line
from airflow_managed_agents.tools.base import Tool

#: A store that has failed is left alone for so many seconds, since each request to it may take long to fail.
REST = 60.0


def check_cache(cache: Cache, tool: Tool) -> None:
    """Refuse what would give one question's answer to another."""
    if is_template(cache.version):
        problem = "has a version with a template, which only this provider's operators render. Give plain text."
    elif tool.origin.sees_deps:
        problem = "cannot tell one run's deps from another's. Leave it out, or give the run no deps."
    else:
        return
    raise WorkflowError(composed(f"The cache of {tool.name} {problem}"))


class Caching:
    def __init__(self, cache: Cache, store: CacheStore, bus: Bus, errands: Errands, payer: ev.Payer | None) -> None:
        self._cache, self._store, self._bus, self._errands, self._payer = cache, store, bus, errands, payer
        #: For reading and for writing, since a task may be allowed only the first.
        self._rests_until = {"read": -math.inf, "written": -math.inf}
        self._warned = False

    async def look(self, call: Call) -> Found | None:
        now = self._bus.now()
        if now < self._rests_until["read"]:
            return None
        since, first = now - self._cache.ttl.total_seconds(), self._bus.first_try
        # What has been asked again since a clear is as good as new.
        since = max(since, first.at) if first.asks_again else since
        try:
            hit = await self._errands.run(partial(self._store.get, self._name(call), since=since))
        except OutOfReach as error:
            problem = (
                f"An entry of the cache {self._store.uri} {error}. To pay for new answers instead, change its version."
            )
            raise WorkflowError(composed(problem)) from None
        except Exception as error:
            self._failed("read", error)
            return None
        if hit is None:
            return None
        answered = ev.CallAnswered(call="", number=0, tool="", answer=hit.said.answer, parts=hit.said.parts)
        return None if isinstance(call.tool.result_of(answered), Exception) else Found("cache", hit.by, hit.said)

    def landed(self, call: Call) -> None:
        ending, said = call.ending, call.said
        fits = isinstance(ending, ev.CallAnswered) and not (ending.misfit or ending.agent or ending.source)
        if fits and said and self._bus.now() >= self._rests_until["written"]:
            put = partial(self._store.put, self._name(call), said, by=self._payer, at=self._bus.now())
            self._errands.start(self._keep(put))

    async def _keep(self, put: partial[None]) -> None:
        try:
            await self._errands.run(put)
        except Exception as error:
            self._failed("written", error)

    def _name(self, call: Call) -> str:
        tool = call.tool
        more = {name: value for name, value in (("key", call.key), ("user", tool.origin.user)) if value}
        return entry_name(
            tool.name, tool.agent, self._cache.version, call.arguments, tool.output_schema, call.occurrence, **more
        )

    def _failed(self, verb: str, error: Exception) -> None:
        if not isinstance(error, Unreadable):
            self._rests_until[verb] = self._bus.now() + REST
        if not self._warned:
            self._warned = True
            cause = f"it {error}" if isinstance(error, Unreadable) else one_line(f"{type(error).__name__}: {error}")
            price = "Such calls are sent" if verb == "read" else "Later runs will pay for such answers again"
            text = f"An entry of the cache {self._store.uri} could not be {verb} ({cause}). {price}."
            self._bus.tell(f"{text} This is said once.", warning=True)
