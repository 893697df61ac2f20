"""The trigger in virtual time, over vendors that follow a timetable. Times are seconds after the deferral."""

import asyncio
import json
import logging
import math
import subprocess
import sys
from importlib import import_module

import pytest

from airflow_managed_agents.provider_info import get_provider_info
from airflow_managed_agents.triggers.runs import AgentRunsTrigger
from tests.support.virtual import EPOCH, VirtualMachine

NEVER = math.inf


class Vendor:
    """``fault`` is awaited before each request with the time, and may raise or hang."""

    def __init__(self, *endings, kept_for=None, fault=None, cancel=True):
        self.endings, self.kept_for, self.fault, self.may_cancel = endings, kept_for, fault, cancel
        self.polls, self.cancelled = [], []
        self.in_flight = self.most_in_flight = 0

    async def poll(self, run_id):
        self.polls.append(now := self.clock())
        await self._request()
        return "completed" if now >= self.endings[int(run_id)] else "running"

    async def cancel(self, run_id):
        await self._request()
        self.cancelled.append(run_id)

    async def _request(self):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if self.fault:
                await self.fault(self.clock())
        finally:
            self.in_flight -= 1


class WithoutRecipe(Vendor):
    pass


class NotInstalled(Vendor):
    pass


class World:
    """What is outside a trigger. The calls of the first vendor are a0, a1 and so on, and those of the second b0."""

    def __init__(self, *vendors, age=60, until=None, poll_interval=30, starts=0, state="failed"):
        self.vendors, self.state, self.machine = vendors, state, VirtualMachine()
        self.machine.epoch += starts
        runs = []
        for position, vendor in enumerate(vendors):
            vendor.clock = self.clock
            recipe = None if isinstance(vendor, WithoutRecipe) else position
            runs += [
                {"call": f"{'abc'[position]}{n}", "run_id": str(n), "recipe": recipe, "cancel": vendor.may_cancel}
                for n in range(len(vendor.endings))
            ]
        path, arguments = AgentRunsTrigger(
            runs=runs,
            recipes=[{"class": "a.Vendor", "arguments": n, "kept_for": v.kept_for} for n, v in enumerate(vendors)],
            deferred_at=EPOCH,
            waiting_since=EPOCH - age,
            until=until and EPOCH + until,
            poll_interval=poll_interval,
        ).serialize()
        module, _, name = path.rpartition(".")
        self.trigger = getattr(import_module(module), name)(**json.loads(json.dumps(arguments)))
        self.trigger._outside = self

    def now(self):
        return self.machine.now()

    def clock(self):
        return round(self.now() - EPOCH, 3)

    async def toolset(self, recipe):
        if isinstance(vendor := self.vendors[recipe["arguments"]], NotInstalled):
            raise ModuleNotFoundError("No module named 'a'")
        return vendor

    async def described(self, error):
        return repr(error)

    async def state_of(self, task_instance):
        return await self.state() if callable(self.state) else self.state

    async def events(self):
        return [event.payload async for event in self.trigger.run()]

    def fires(self):
        """When, why, and the calls that it says are running."""
        with self.machine.running() as loop:
            (news,) = loop.run_until_complete(asyncio.wait_for(self.events(), 100_000))
            return self.clock(), news["why"], news["running"]

    def kill(self, at):
        """Do as Airflow does when a person marks the task, and return how long ``on_kill`` took."""

        async def as_airflow():
            with pytest.raises(asyncio.CancelledError, match="by a person"):
                await self.events()
            await self.trigger.on_kill()

        with self.machine.running() as loop:
            loop.call_later(at, (task := loop.create_task(as_airflow())).cancel, "by a person")
            loop.run_until_complete(task)
            return self.clock() - at


def down(start=0, end=NEVER, error=ConnectionError):
    async def fault(now):
        if start <= now < end:
            raise error("down")

    return fault


async def hangs(now=None):
    await asyncio.sleep(10_000)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "airflow_managed_agents.triggers")
    return lambda: [record.getMessage() for record in caplog.records]


def test_it_fires_at_the_poll_that_finds_the_last_ending(said):
    assert World(vendor := Vendor(100, 140), age=6000).fires() == (150, "ended", [])
    assert vendor.polls == [0, 0, 30, 30, 60, 60, 90, 90, 120, 120, 150]
    assert said() == ["Polling 2 runs every 30 s.", "Waking the task: 2 of 2 runs ended."]


@pytest.mark.parametrize("starts", [0, 12, 29])
@pytest.mark.parametrize(
    ("vendors", "until", "why"),
    [([Vendor(0)], None, "ended"), ([], 1, "deadline"), ([WithoutRecipe(0)], None, "timer"), ([], None, "timer")],
)
def test_nothing_fires_within_30_s_of_the_deferral_whenever_the_triggerer_starts(vendors, until, why, starts):
    assert World(*vendors, age=1, until=until, poll_interval=1, starts=starts).fires() == (30, why, [])


@pytest.mark.parametrize(("vendors", "running"), [([], []), ([Vendor(NEVER)], ["a0"])])
def test_it_fires_at_the_deadline(vendors, running):
    assert World(*vendors, until=4000).fires() == (4000, "deadline", running)


def test_a_poll_that_hangs_does_not_put_off_the_deadline_or_another_vendor():
    slow, other = Vendor(*[NEVER] * 100, fault=hangs), Vendor(NEVER)
    assert World(slow, other, age=6000, until=95).fires() == (95, "deadline", ["b0"])
    assert (slow.most_in_flight, len(slow.polls), other.polls) == (8, 40, [0, 30, 60, 90])


@pytest.mark.parametrize(
    ("age", "poll_interval", "kept_for", "at"),
    [
        pytest.param(10, 30, None, 93, id="one more poll"),
        pytest.param(800, 30, None, 153, id="a tenth of the wait"),
        pytest.param(90_000, 30, None, 243, id="three minutes"),
        pytest.param(90_000, 30, 300, 153, id="within half of kept_for"),
        pytest.param(90_000, 600, None, 600, id="the next poll is too far off"),
        pytest.param(90_000, 600, 300, 75, id="kept_for shortens the interval"),
    ],
)
def test_an_ending_waits_for_others(age, poll_interval, kept_for, at):
    world = World(Vendor(50, NEVER, kept_for=kept_for), age=age, poll_interval=poll_interval)
    assert world.fires() == (at, "ended", ["a1"])


def test_later_endings_join_the_first_and_do_not_put_it_off():
    assert World(Vendor(50, 80, 145, 155), age=800).fires() == (153, "ended", ["a3"])


def test_an_ending_does_not_wait_for_a_run_that_cannot_be_polled():
    assert World(Vendor(50), WithoutRecipe(NEVER), age=6000).fires() == (60, "ended", [])


def test_after_a_restart_an_ending_of_unknown_age_does_not_wait_to_be_forgotten():
    assert World(Vendor(50, NEVER, kept_for=300), age=6000, starts=280).fires() == (280, "ended", ["a1"])


@pytest.mark.parametrize("starts", [0, 40])
@pytest.mark.parametrize(("age", "at"), [(100, 50), (1000, 500), (90_000, 900)])
@pytest.mark.parametrize("kind", [WithoutRecipe, NotInstalled])
def test_the_timer_backs_off_and_a_restart_does_not_move_it(kind, age, at, starts):
    assert World(kind(NEVER), Vendor(NEVER), age=age, starts=starts).fires() == (at, "timer", ["b0"])


@pytest.mark.parametrize("vendor", [NotInstalled(0, kept_for=300), Vendor(0, kept_for=300, fault=down())])
def test_the_timer_is_within_kept_for(vendor):
    assert World(vendor, age=90_000).fires() == (150, "timer", [])


def test_two_failed_polls_wake_nothing(said):
    assert World(Vendor(500, 500, fault=down(30, 90)), age=1).fires() == (510, "ended", [])
    assert sum("A poll of Vendor failed (ConnectionError('down'))" in line for line in said()) == 1


@pytest.mark.parametrize("error", [ConnectionError, NotImplementedError, asyncio.CancelledError, SystemExit])
def test_polls_that_keep_failing_leave_the_run_to_the_timer(error):
    assert World(Vendor(NEVER, fault=down(100, error=error)), age=1000).fires() == (90 + 545, "timer", [])


def test_a_poll_that_returns_no_status_has_failed():
    (vendor := Vendor(NEVER)).poll = lambda run_id: asyncio.sleep(0, "working")
    assert World(vendor, age=1000).fires() == (500, "timer", [])


def test_a_fault_of_its_own_leaves_all_to_the_timer(said):
    (world := World(Vendor(NEVER, fault=down()), age=1000)).described = None
    assert world.fires() == (500, "timer", [])
    assert "The trigger failed (TypeError" in said()[-1]


@pytest.mark.parametrize("at", [45, 60])
def test_marking_the_task_cancels_what_may_be_cancelled_and_is_going(said, at):
    vendors = Vendor(NEVER, 10, NEVER), Vendor(NEVER, cancel=False), WithoutRecipe(NEVER)
    World(*vendors, age=6000).kill(at)
    assert [vendor.cancelled for vendor in vendors] == [["0", "2"], [], []]
    assert said()[-2] == "The task was marked or cleared: cancelled 2 of its 4 runs."
    assert said()[-1].startswith("2 runs may still be going")


def test_cancelling_is_done_all_at_once_and_within_airflow_s_time(said):
    slow = Vendor(*[NEVER] * 50, fault=lambda now: asyncio.sleep(10))
    assert World(Vendor(NEVER, fault=hangs), slow, NotInstalled(NEVER), age=6000, state=hangs).kill(5) < 30
    assert len(slow.cancelled) == 50
    assert "The task was marked or cleared: cancelled 50 of its 52 runs." in said()


@pytest.mark.parametrize(("state", "cancelled"), [("deferred", []), (None, ["0"]), ("running", ["0"])])
def test_a_clear_cancels_and_losing_the_task_to_another_triggerer_does_not(state, cancelled):
    World(vendor := Vendor(NEVER), state=state).kill(45)
    assert vendor.cancelled == cancelled


def test_a_restart_of_the_triggerer_cancels_nothing():
    world = World(vendor := Vendor(NEVER))
    with world.machine.running() as loop:
        with pytest.raises(TimeoutError):
            loop.run_until_complete(asyncio.wait_for(world.events(), 45))
        loop.run_until_complete(world.trigger.cleanup())
        loop.run_until_complete(asyncio.sleep(100))
    assert (vendor.cancelled, vendor.polls) == ([], [0, 30])


@pytest.mark.slow
def test_the_declared_module_loads_no_toolset_on_the_triggerer_s_loop():
    ((module,),) = (entry["python-modules"] for entry in get_provider_info()["triggers"])
    program = f"import sys, {module}; print([m for m in sys.modules if 'pydantic_ai' in m or 'agents.toolsets' in m])"
    assert module == AgentRunsTrigger.__module__
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("[]\n")
