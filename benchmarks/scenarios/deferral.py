"""What waiting costs a task that gives up its worker."""

import asyncio
import json
import logging
import time
import uuid
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.meter import Sample
from benchmarks.results import Row, Table, Target, Unfinished, collect, ratio
from benchmarks.rig import Rig
from benchmarks.text import answer

_RUNS = 10
_WAKINGS = (1, 10, 50)


def defer(rig: Rig) -> list[Table]:
    """How long ten runs of 10 minutes hold a worker. It takes 13 minutes."""
    seconds = rig.calls(600)
    rows = collect({"This provider, defer_after=10": lambda: _held(rig.folder(), seconds)}, rig.few_repeats)
    what = f"{_RUNS} runs of {seconds} s, give or take a tenth"
    target = Target(f"{what}: % of that time with a worker", rows[0].median("held_share"), 15)
    return [Table(what, ["held_share", "held", "wakings", "task"], rows, [target])]


def _held(folder: Path, seconds: float) -> Sample:
    """Nothing is imported ahead, so each segment pays for its imports, as it does in a deployment."""
    import trustme

    from airflow_managed_agents._rig.local_airflow import LocalAirflow
    from airflow_managed_agents._rig.loopback import serve
    from airflow_managed_agents.replay.events import Woke
    from tests.support.stand_ins import CortexServer

    async def respond(prompt: str) -> str:
        await asyncio.sleep(seconds * (0.9 + 0.2 * int(prompt) / (_RUNS - 1)))
        return answer(prompt)

    server, authority = CortexServer(respond), trustme.CA()
    authority.cert_pem.write_to_path(bundle := str(folder / "authority.pem"))
    dags, env = Path(__file__).parents[1] / "deferring_dags", {"REQUESTS_CA_BUNDLE": bundle}
    with (
        serve(server.app, authority=authority) as port,
        LocalAirflow(dags, env=env, connections={"cortex": server.connection(port)}, triggerer=True) as airflow,
    ):
        airflow.api.trigger("warm_up").wait()  # The API server's first reply to a task is slow.
        task = airflow.api.trigger("research").task("review")
        spent: dict[str | None, float] = Counter()
        looked = time.monotonic()
        while (state := task.get()["state"]) != "success":
            airflow.check()
            if state == "failed" or sum(spent.values()) > seconds + 900:
                raise Unfinished(f"the task is {state}: {task.log(1)[-5:]}")
            time.sleep(0.5)
            before, looked = looked, time.monotonic()
            spent[state] += looked - before
        if task.xcom() != [answer(str(number)) for number in range(_RUNS)] or server.run_requests != _RUNS:
            raise Unfinished(f"{server.run_requests} runs were started, and the result is {task.xcom()}")
        wakings = sum(isinstance(event, Woke) for event in task.journal(1))
    # The executor's slot is taken from the moment that the task is queued.
    held = spent["queued"] + spent["running"]
    return {"held_share": 100 * held / seconds, "held": held, "wakings": wakings, "task": sum(spent.values())}


def waking(rig: Rig) -> list[Table]:
    """The store's reads and writes at the 1st, 10th and 50th waking of one try."""
    counts = _wakings(max(_WAKINGS))
    _, tenth, last = rows = [Row(f"This provider, waking {number}", [counts[number - 1]]) for number in _WAKINGS]
    # The first has no earlier waking's copy to read.
    targets = [
        Target(f"Store {figure} at waking 50, against waking 10", ratio(last.median(figure), tenth.median(figure)), 1)
        for figure in ("reads", "writes")
    ]
    return [Table("Wakings that each collect one run and start the next", ["reads", "writes"], rows, targets)]


class _CountingStore:
    """What Airflow gives a task as ``task_state_store``."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def get(self, key: str) -> Any:
        self.counts["reads"] += 1
        return json.loads(self._values.get(key, "null"))

    def set(self, key: str, value: Any, retention: object = None) -> None:
        self.counts["writes"] += 1
        self._values[key] = json.dumps(value)


def _wakings(count: int) -> list[Sample]:
    """The operator is driven as Airflow would, but woken at once."""
    from airflow.sdk.exceptions import TaskDeferred

    from airflow_managed_agents import AgentWorkflowOperator, BaseManagedAgentToolset

    started: list[str] = []

    class Researcher(BaseManagedAgentToolset):
        """A run ends as soon as its task has deferred."""

        agent_ref = property(lambda self: {"platform": "bench", "name": "researcher"})

        async def invoke(self, prompt: str) -> None:
            started.append(prompt)
            self.current_call.started(prompt)
            await asyncio.Event().wait()

        async def reattach(self, run_id: str) -> str:
            return answer(run_id)

    class Quiet(AgentWorkflowOperator):
        log = logging.Logger("quiet", logging.ERROR)

    def operator() -> AgentWorkflowOperator:
        return Quiet(
            task_id="review",
            script=f"[await ask(str(number)) for number in range({count + 1})]",
            toolsets=[Researcher(tool_name="ask", description="Answers.", replayable=True)],
            durable=True,
            deferrable=True,
            defer_after=0.2,
        )

    ti = SimpleNamespace(id=uuid.uuid4(), dag_id="d", run_id="r", task_id="t", map_index=-1, try_number=1, max_tries=0)
    context: Any = {"ti": ti, "task_state_store": (store := _CountingStore())}
    segments: list[Sample] = []
    deferral = None
    while True:
        store.counts.clear()
        try:
            if deferral is None:
                result = operator().execute(context)
            else:
                event = {"event": {"why": "ended", "running": []}}
                result = operator().resume_execution(deferral.method_name, event, context)
            break
        except TaskDeferred as again:
            deferral = again
            segments.append(dict(store.counts))
    if result != list(map(answer, started)) or len(started) != count + 1:
        raise Unfinished(f"{len(started)} runs were started, and the result is {str(result)[:200]}")
    return segments[1:]
