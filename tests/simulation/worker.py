"""One try's process, its view of the state store, and the fault that it is going to meet."""

import asyncio

from airflow_managed_agents.inspection.account import Account

FAULTS = ("killed", "killed", "killed", "stopped", "superseded", "failed writes", None)


class WorkersObjects:
    """Nothing fences these, so a superseded worker's objects arrive. One that fails may be there in part."""

    def __init__(self, worker, objects):
        self._worker, self._objects, self.get, self.place = worker, objects, objects.get, objects.place
        self.prove = objects.prove

    def put(self, name, data, *, kept):
        self._worker.step("before an object")
        whole = not self._worker.dead and not self._worker.fails_a_write()
        self._objects.put(name, data if whole else data[: len(data) // 2], kept=kept)
        self._worker.step("after an object")
        if not whole:
            raise ConnectionResetError("the upload was cut off")


class Worker:
    """
    :param fault: What happens at step ``at``. A step is the moment before or after a write or a send, or a tick.
    :param mishap_rate: The share of its requests that go wrong at the agent.
    """

    def __init__(self, number, store, rng, fault=None, at=0, mishap_rate=0.0):
        self.number, self.fault, self.mishap_rate = number, fault, mishap_rate
        self._store, self._rng, self._steps_left = store, rng, at
        self._writes_to_fail = 0
        self.dead = self.superseded = self.stopped = False
        self.struck = None
        #: The answers and failures that its script was given.
        self.seen = set()
        #: Done once Airflow takes the try to be over.
        self.over = asyncio.get_running_loop().create_future()
        self.task = None
        self.account, self.events = Account(), []
        #: Its journal's id, and the latest start of each of its calls.
        self.journal_id, self.starts = None, {}

    def start(self, coroutine):
        self.task = asyncio.create_task(coroutine)
        self.task.add_done_callback(self._end)
        self._tick()

    def step(self, moment):
        self._steps_left -= 1
        if self._steps_left != -1 or self.fault is None or self.task.done():
            return
        self.struck = f"{self.fault} {moment}"
        if self.fault == "failed writes":
            self._writes_to_fail = self._rng.choice([1, 1, 2, 1000])
            return
        if self.fault == "stopped":
            self.stopped = True
        else:
            self.dead, self.superseded = self.fault == "killed", self.fault == "superseded"
            self._end()
        if not self.superseded:
            # A dead worker's code unwinds too, but nothing that it does arrives anywhere.
            asyncio.get_running_loop().call_soon(self.task.cancel)

    def saw(self, results):
        if not (self.dead or self.superseded):
            self.seen.update(map(str, results))

    def get(self, key):
        return None if self.superseded else self._store.get(key)

    def set(self, key, value, *, keep):
        self.step("before a write")
        if self.dead or self.superseded:
            raise PermissionError("409: this try is no longer running")
        if not (failing := self.fails_a_write()) or self._rng.random() < 0.5:
            self._store.set(key, value, keep=keep)
        self.step("after a write")
        if failing:
            raise TimeoutError("the store did not reply")

    def fails_a_write(self):
        self._writes_to_fail -= (failing := self._writes_to_fail > 0)
        return failing

    def _tick(self):
        if not self.over.done():
            self.step("at a tick")
            asyncio.get_running_loop().call_later(self._rng.uniform(0, 1.5), self._tick)

    def _end(self, task=None):
        if task and not task.cancelled():
            task.exception()
        if not self.over.done():
            self.over.set_result(None)
