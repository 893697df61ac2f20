"""The agents' side. It outlives every worker, never answers the same twice, and knows what really happened."""

import asyncio
from dataclasses import dataclass

from airflow_managed_agents import AgentFailed, AgentRejected, BaseManagedAgentToolset
from airflow_managed_agents.exceptions import Reached, RunLost, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from tests.simulation.machine import current_try

SESSION_LIFETIME = 900
#: Airflow knows it, and some answers end with it.
SECRET = "hush-hush"
#: What collecting a cancelled run gives.
REMAINS = "half an answer"
_MISHAPS = ("refused", "throttled", "denied", "rejected", "crashed", "cut off", "unreadable")


class Throttled(Exception):
    pass


@dataclass
class Job:
    """A request that reached an agent. ``text`` is its answer, or the failure that a script may catch."""

    tool: str
    prompt: str
    key: str | None
    call_id: str
    try_number: int
    text: str
    mishap: str | None
    #: The answers that its conversation held before it.
    history: list[str] | None = None
    session: str | None = None
    #: Whether the agent did, or will do, what it was asked.
    acts: bool = False
    task: asyncio.Task | None = None
    cancelled: bool = False
    leaves_remains: bool = False


class Vendor:
    def __init__(self, rng, now, on_job, troubles):
        self.lifetime = rng.choice([SESSION_LIFETIME] * 5 + [4])
        self.leak_rate = rng.choice([0] * 5 + [0.2])
        self._rng, self._now, self._on_job, self.troubles = rng, now, on_job, troubles
        self.jobs, self.stretch = {}, lambda: 1
        self._sessions = {}

    async def request(self, agent, prompt, call, worker):
        if not (quota := self.troubles.quotas[agent.tool_name]).admit(self._now()):
            raise Throttled
        try:
            return await self._serve(agent, prompt, call, worker)
        finally:
            quota.release()

    async def _serve(self, agent, prompt, call, worker):
        mishap = self._rng.choice(_MISHAPS) if self._rng.random() < worker.mishap_rate else None
        if bad := self.troubles.is_bad(agent.tool_name, prompt):
            mishap = "cut off"
        if mishap == "refused":
            raise TransientAgentError("no connection", reached=Reached.NO)
        if mishap == "throttled":
            raise Throttled
        if mishap == "denied":
            raise TerminalAgentError("403")
        text = {"rejected": "content_filter: ", "crashed": "crashed: "}.get(mishap, "") + f"#{len(self.jobs)}"
        run_id = text
        text += SECRET * (mishap is None and self._rng.random() < self.leak_rate)
        job = Job(agent.tool_name, prompt, call.key, call.call_id, worker.number, text, mishap)
        job.acts = mishap in (None, "unreadable") or (self._rng.random() < 0.5 and not bad)
        seconds = self._rng.choice([0, 0.01, 0.2, 0.2, 1, 3]) * self._rng.choice([1, self._rng.random()])
        seconds *= self.stretch() if agent.reattaches else 1
        if call.in_conversation:
            job.session = call.session = call.handle = call.handle or run_id
            self._take_turn(job, seconds)
        self._on_job(job)
        self.jobs[text] = job
        job.task = asyncio.create_task(asyncio.sleep(seconds))
        worker.step("after a send")
        if agent.reattaches:
            await asyncio.sleep(min(seconds, 3) * self._rng.random())
            call.started(run_id)
        if mishap == "cut off":
            await asyncio.sleep(seconds / 2)
            raise TransientAgentError("the stream broke", throttled=not bad and self.troubles.chance(0.4))
        return await self._outcome(job)

    def job_of(self, run_id):
        return self.jobs.get(run_id) or self.jobs[run_id + SECRET]

    def cancel(self, run_id, *, leaves_remains):
        """An action goes on all the same."""
        job = self.job_of(run_id)
        job.leaves_remains = leaves_remains
        job.cancelled |= not job.task.done() and job.tool != "ticket"
        return job.cancelled

    async def collect(self, run_id, call, worker):
        job = self.job_of(run_id)
        if self._rng.random() < worker.mishap_rate:
            raise ConnectionError("503")
        is_healthy_waking = call.waited and not worker.mishap_rate
        if not job.acts or (self._rng.random() < 0.15 and not is_healthy_waking):
            raise RunLost("gone")
        call.session = call.handle = job.session
        return await self._outcome(job)

    def end_session(self, session):
        self._sessions.pop(session, None)

    def has_an_old_session(self):
        return any(self._now() - used > 0.8 * self.lifetime for _, used in self._sessions.values())

    def _take_turn(self, job, seconds):
        history, used = self._sessions.get(job.session, ([], 0))
        job.history = history if self._now() - used <= self.lifetime else []
        kept = job.acts and job.mishap not in ("rejected", "crashed")
        self._sessions[job.session] = job.history + [job.text] * kept, self._now() + seconds

    @staticmethod
    async def _outcome(job):
        await asyncio.shield(job.task)
        if job.cancelled and not job.leaves_remains:
            raise RunLost("cancelled")
        if job.cancelled:
            return REMAINS
        if job.mishap == "unreadable":
            raise TerminalAgentError("the reply cannot be read", reached=Reached.YES)
        if job.mishap in ("rejected", "crashed"):
            raise (AgentRejected if job.mishap == "rejected" else AgentFailed)(job.text)
        return job.text


class Agent(BaseManagedAgentToolset):
    holds_conversations = True

    def __init__(self, name, vendor, *, reattaches, **options):
        super().__init__(tool_name=name, description=name, **options)
        self._vendor, self.reattaches, self.conversation_lifetime = vendor, reattaches, vendor.lifetime

    @property
    def agent_ref(self):
        return {"platform": "simulated", "name": self.tool_name}

    async def invoke(self, prompt):
        worker = current_try.get()
        worker.step("before a send")
        if worker.dead:
            raise ConnectionError("the worker is dead")
        return await self._booked(self._vendor.request(self, prompt, self.current_call, worker))

    async def reattach(self, run_id):
        return await self._booked(self._vendor.collect(run_id, self.current_call, current_try.get()), sent=False)

    async def end_session(self, session):
        if not current_try.get().dead:
            self._vendor.end_session(session)

    async def _booked(self, work, *, sent=True):
        troubles, call_id, number = self._vendor.troubles, self.current_call.call_id, current_try.get().number
        send = troubles.begin(self.tool_name, call_id, number if sent else None)
        try:
            answer = await work
        except Exception as error:
            if (failure := self.classify(error)).is_outage and not (failure.throttled or isinstance(error, RunLost)):
                troubles.end(send, answered=False)
            raise
        troubles.answer(call_id, number)
        return answer

    def classify(self, error):
        if isinstance(error, Throttled):
            return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True)
        return super().classify(error)
