"""A cache answers other runs, and never with what they should not get."""

from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from pydantic import BaseModel

from airflow_managed_agents import Cache, Workflow, WorkflowTool
from airflow_managed_agents.exceptions import TransientAgentError, WorkflowError
from airflow_managed_agents.sharing.folders import MemoryFolder
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from tests.engine.cast import FAN_OUT, agent, fails
from tests.engine.table_cast import LABEL, tickets
from tests.support.dag_agents import agentcore
from tests.support.tries import TableTask, VirtualTask

DAY = timedelta(days=1)


class Label(BaseModel):
    label: str


class Nights:
    """Runs a new task each night, over one cache."""

    def __init__(self, ask=None):
        self.folder, self.ask, self.days = MemoryFolder(), ask or agent(), 0

    def task(self, script="await ask('a')", *, ttl=7 * DAY, version="", name=None, tool=None):
        entry = WorkflowTool(tool or self.ask, name=name, cache=Cache(self.folder, ttl=ttl, version=version))
        task = VirtualTask(script, [entry], max_concurrency=1)
        self.days += 1
        task.machine.epoch += self.days * DAY.total_seconds()
        return task


@pytest.mark.parametrize("durable", [True, False])
def test_a_second_night_pays_for_what_is_new_and_votes_stay_apart(durable):
    nights = Nights()
    first = nights.task(FAN_OUT).run({"prompts": list("aab")}, durable=durable)
    second = nights.task(FAN_OUT).run({"prompts": list("bcaaa")}, durable=durable)
    assert [second[2], second[3], second[0]] == first
    assert [answer[0] for answer in second] == list("bcaaa")
    assert len(set(second)) == len(nights.ask.calls) == 5


def test_it_works_under_a_plain_workflow_on_disk(tmp_path):
    ask = agent(cache=Cache(tmp_path, ttl=DAY))
    assert [Workflow("await ask('../a')", toolsets=[ask]).run_sync() for _ in range(2)] == ["../a#1"] * 2
    [file] = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert file.parent.parent.name == "answers"


def test_a_changed_row_is_answered_if_its_prompt_is_the_same(tmp_path):
    ask = agent(cache=Cache(MemoryFolder(), ttl=DAY))
    TableTask(LABEL, [ask], tmp_path, rows=tickets(50)).run()
    TableTask(LABEL, [ask], tmp_path, rows=[row | {"seen": 1} for row in tickets(52)]).run()
    assert sorted(ask.prompts[50:]) == ["t50", "t51"]


class Elsewhere(FakeAgent):
    agent_ref = {"platform": "fake", "name": "ask as admin"}  # noqa: RUF012


@pytest.mark.parametrize(
    "change",
    [
        {"version": "2"},
        {"ttl": DAY / 2},
        {"script": "await ask('a', data={'n': 1})"},
        {"script": "await other('a')", "name": "other"},
        {"tool": Elsewhere("ask", '{"label": "new"}', replayable=True)},
        {"tool": FakeAgent("ask", '{"label": "new"}', replayable=True, output_type=Label)},
    ],
)
def test_what_an_entry_is_known_by(change):
    nights = Nights(FakeAgent("ask", ['{"label": "old"}', "new"], replayable=True))
    nights.task().run()
    assert "old" in nights.task().run()
    assert "new" in str(nights.task(**change).run())


@pytest.mark.parametrize(
    ("ask", "options"),
    [
        (FakeAgent("ask", Fail.REJECTED, replayable=True), ""),
        (FakeAgent("ask", "no JSON", replayable=True, output_type=Label), ""),
        (FakeAgent("ask", Fail.UNREACHABLE, replayable=True, fallback=[FakeAgent("spare")]), ""),
        (FakeAgent("ask", replayable=True, conversations=True), ", conversation='c'"),
    ],
)
def test_what_is_not_kept(ask, options):
    nights = Nights(ask)
    nights.task(f"try: await ask('a'{options})\nexcept AgentRejected: pass").run()
    assert ask.calls
    assert not nights.folder.files


def test_a_hit_is_journaled_and_outlives_its_entry():
    nights = Nights(agent(faults={"b": Fail.OUTAGE}))
    nights.task().run()
    task = nights.task("[await ask('a', details=True), await ask('b')]")
    fails(task, TransientAgentError)
    nights.folder.files.clear()
    assert task.run()[0]["output"] == "a#1"
    assert nights.ask.prompts == ["a", "b", "b"]


def test_a_hit_takes_nothing_from_the_quota_and_look_ups_overlap():
    nights = Nights(agent(rate_limit="1/s"))
    prompts = {"prompts": list(map(str, range(100)))}
    nights.task(FAN_OUT).run(prompts)
    task = nights.task(FAN_OUT)
    task.machine.write_delay = lambda: 0.1
    task.run(prompts, durable=False)
    assert task.events[-1].at - task.events[0].at < 3
    assert len(nights.ask.calls) == 100


@pytest.mark.parametrize("durable", [True, False])
def test_a_clear_that_starts_over_asks_again_and_renews_the_entry(durable):
    nights = Nights()
    task = nights.task()
    assert task.run(durable=durable) == "a#1"
    task.clear()
    assert task.run(durable=durable) == nights.task().run() == "a#2"


def test_a_retry_that_is_not_durable_is_answered_by_the_cache():
    nights = Nights(agent(faults={"b": Fail.OUTAGE}))
    task = nights.task("[await ask('a'), await ask('b')]")
    with pytest.raises(TransientAgentError):
        task.run(durable=False)
    assert task.run(durable=False) == ["a#1", "b#2"]


def down(*args):
    raise ConnectionError("no route")


@pytest.mark.parametrize("harm", ["cut", "altered", "swapped", "down"])
def test_an_entry_that_is_damaged_or_out_of_reach_is_a_miss_with_one_warning(harm):
    nights = Nights()
    nights.task(FAN_OUT).run(prompts := {"prompts": list("ab")})
    files = nights.folder.files
    if harm == "down":
        nights.folder.read = nights.folder.write = down
    elif harm == "swapped":
        files.update(zip(list(files), reversed(list(files.values())), strict=True))
    else:
        files.update({name: data[:40] if harm == "cut" else data.replace(b"#", b"$") for name, data in files.items()})
    task = nights.task(FAN_OUT)
    assert task.run(prompts) == ["a#3", "b#4"]
    assert len([notice for notice in task.of("notice") if notice.warning]) == 1


def test_an_entry_is_encrypted_and_a_wrong_key_stops_the_task(monkeypatch):
    nights, (old, new) = Nights(), (Fernet.generate_key().decode() for _ in range(2))
    monkeypatch.setenv(name := "AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", old)
    nights.task().run()
    assert b"a#1" not in b"".join(nights.folder.files.values())
    for keys in (new, ""):
        monkeypatch.setenv(name, keys)
        fails(nights.task(), WorkflowError, match="encryption_keys")
    monkeypatch.setenv(name, f"{new},{old}")
    assert nights.task().run() == "a#1"


@pytest.mark.parametrize("encrypted", [True, False])
def test_a_secret_is_kept_only_encrypted(secret, monkeypatch, encrypted):
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", Fernet.generate_key().decode() * encrypted)
    secret("hush-hush")
    nights = Nights(FakeAgent("ask", "it is hush-hush", replayable=True))
    assert nights.task().run() == nights.task().run() == "it is hush-hush"
    assert len(nights.ask.calls) == 2 - encrypted
    assert len(nights.folder.files) == encrypted


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FakeAgent("ask", cache=Cache("/a", ttl=DAY)), "marked replayable=True"),
        (lambda: WorkflowTool(agent(cache=Cache("/a", ttl=DAY)), replayable=False), "marked replayable=True"),
        (lambda: agent(fallback=[agent(cache=Cache("/a", ttl=DAY))]), "would not be used"),
        (lambda: Cache("/a", ttl=30), "positive timedelta"),
        (lambda: Cache("", ttl=DAY), "needs a path"),
        (lambda: VirtualTask("1", [agent(cache=Cache("cache", ttl=DAY))]).run(), "relative"),
        (lambda: VirtualTask("1", [agent(cache=Cache("/{{ ds }}", ttl=DAY))]).run(), "template"),
        (lambda: Workflow("1", toolsets=[agent(cache=Cache("/a", ttl=DAY)).prefixed("x")]).run_sync(), "cannot hold"),
    ],
)
def test_a_wrong_setting_is_refused(make, message):
    with pytest.raises((ValueError, WorkflowError), match=message):
        make()


def test_a_key_is_part_of_the_question():
    nights = Nights()
    a, b = nights.task("[await ask('Status?', key=k) for k in 'AB']").run()
    assert nights.task("[await ask('Status?', key=k) for k in 'BCA']").run() == [b, "Status?#3", a]


def test_so_is_agentcores_user(monkeypatch, tmp_path):
    async def invoke(self, prompt):
        asked.append(user := self.invoke_agent_runtime_kwargs["runtimeUserId"])
        return user

    monkeypatch.setattr(AgentCoreToolset, "invoke", invoke)
    monkeypatch.setattr(AgentCoreToolset, "prepare", lambda self: None)
    asked, cache = [], Cache(tmp_path, ttl=DAY)
    for user in "ann", "bo", "ann":
        ask = agentcore(replayable=True, cache=cache, invoke_agent_runtime_kwargs={"runtimeUserId": user})
        assert Workflow("await ask('My orders?')", toolsets=[ask]).run_sync() == user
    assert asked == ["ann", "bo"]
