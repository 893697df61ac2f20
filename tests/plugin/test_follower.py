"""The API server's reader gives what a whole reading gives, decodes each write once, and keeps few texts."""

import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.inspection import settle, view
from airflow_managed_agents.inspection.export import export
from airflow_managed_agents.inspection.report import report
from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.format import SIZES
from airflow_managed_agents.journal.memory import MemoryObjects, MemoryStore
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.plugin import follower, payload, shelves, views
from airflow_managed_agents.plugin.search import search
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.testing.fake_agent import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.replay.story import answered, began, started
from tests.support.recorded import BATCH, SlowAgent, outage
from tests.support.tries import KEY, VirtualTask

SCRIPT = """\
import asyncio
async def one(n):
    await asyncio.sleep(n)
    return await ticket(await ask(f"{'Please be thorough. ' * 5}Row {n}"), key=str(n))
await asyncio.gather(*[one(n) for n in range(6)])
"""
FAILED = view.TaskState("failed", 2, 9)


class Filmed(MemoryStore):
    """It keeps what it held after each write."""

    def __init__(self):
        super().__init__()
        self.frames = []

    def set(self, key, value, *, keep):
        super().set(key, value, keep=keep)
        self.frames.append(dict(self.values))


def cipher():
    return MultiFernet([Fernet(Fernet.generate_key())])


def two_tries(shelf, **sizes):
    ask = FakeAgent("ask", ["a", Fail.OUTAGE, "b", Fail.OUTAGE, Fail.OUTAGE, *"cdefgh"], delay=0.3, replayable=True)
    ticket = FakeAgent("ticket", ["T-1", "T-2", outage(), *["T"] * 9], delay=0.3, at_most_once=True)
    task = VirtualTask(SCRIPT, [ask, ticket], Filmed(), call_retries=1, give_up_after=9)
    task.shelf, task.sizes = shelf, SIZES._replace(object=0, part=200, **sizes)
    for _ in range(2):
        with suppress(TransientAgentError, UnknownOutcome):
            task.run()
    return task


def follow(reader, values, shelf, state=FAILED, asked=None):
    def get(key):
        if asked is not None and key in values:
            asked.append(key)
        return values.get(key)

    return reader.read({key: json.dumps(value) for key, value in values.items()}, lambda keys: get, shelf, state)


def told(found, values, shelf):
    bodies = Bodies(values.get, shelf)
    overview = payload.overview(found, None, 0, bodies)
    for call in (overview["shown"] or {}).get("calls", ()):
        call.pop("prompt", None)  # A stashed prompt is told only from those just before it.
    hits = [search(one, "ROW 2", bodies) for one in found.tries]
    return "".join(export(found, KEY, bodies)), list(report(found, KEY, bodies, every=True)), overview, hits


@pytest.fixture(autouse=True)
def nothing_is_resident(monkeypatch):
    monkeypatch.setattr(follower, "_RESIDENT", 0)


@pytest.mark.parametrize("objects", [None, MemoryObjects()], ids=["in parts", "in objects"])
def test_following_a_task_shows_what_reading_it_whole_does_and_reads_no_write_twice(objects, monkeypatch):
    shelf, reader, decoded, made = Shelf(objects, cipher()), follower.Follower(), [], []
    frames = two_tries(shelf).store.frames
    decode = reader._decode
    monkeypatch.setattr(reader, "_decode", lambda keys, *rest: decoded.append(keys[0]) or decode(keys, *rest))
    for values in frames:
        state = view.TaskState("running", 2 if "managed-agents/latest" in values else 1, 9)
        found = follow(reader, values, shelf, state)
        made += [reader._reading] * (reader._reading not in made)
        assert told(found, values, shelf) == told(view.read(values, state, shelf), values, shelf)
    assert len(set(decoded)) == len(decoded) > 10
    assert len(made) < len(frames) / 3

    asked = []
    found = follow(reader, values, shelf, asked=asked)
    assert {key.rpartition("/")[2] for key in asked} == {"head", "latest"}
    assert found.unknown
    assert all(isinstance(row.arguments, ev.Stashed) for one in found.tries for row in one.calls)
    assert "Row 2" in json.dumps(payload.overview(found, 2, 0, Bodies(values.get, shelf))["shown"]["calls"])


def test_a_part_that_has_gone_or_changed_is_noticed():
    reader, values = follower.Follower(), two_tries(shelf := Shelf()).store.values
    assert not follow(reader, values, shelf).damage
    assert follow(reader, {**values, "managed-agents/try-1/1": {"version": 1}}, shelf).damage
    assert not follow(reader, values, shelf).damage
    assert not follow(reader, {}, shelf).tries


def test_a_walk_finds_merged_copies_and_what_they_copy():
    values, asked = two_tries(Shelf(MemoryObjects()), parts_to_merge=2).store.values, set()
    follower.walk(lambda key: asked.add(key) or values.get(key), 2)
    assert "managed-agents/try-2/copy/0" in values
    assert asked >= set(values)


@pytest.mark.parametrize(
    ("keys", "path", "said"),
    [
        (None, "right", "encryption_keys is not set"),
        ("other", "right", "encryption_keys lacks"),
        ("right", None, "journal_path is not set"),
        ("right", "other", "under another [managed_agents] journal_path"),
        ("right", "unmounted", "set or mount"),
    ],
)
def test_a_wrong_setting_is_no_damage(keys, path, said, tmp_path, monkeypatch):
    secrets = {name: Fernet.generate_key().decode() for name in ("right", "other")}

    def shelf(keys, path):
        monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", secrets.get(keys, ""))
        monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH", (tmp_path / path).as_uri() if path else "")
        return shelves.shelf_for(KEY)

    values, reader = two_tries(shelf("right", "right")).store.values, follower.Follower()
    if unmounted := path == "unmounted":
        (tmp_path / (path := "right")).rename(tmp_path / "away")
    found = follow(reader, values, shelf(keys, path))
    shown = payload.overview(found, None, 0)
    with pytest.raises(settle.Refused) as refusal:
        settle.settlement(found, "a.0", "resend", by=None, at=0)
    assert said in shown["unreadable"] == str(refusal.value)
    assert (found.damage, shown["tries"], shown["reset"]) == ([], [], None)
    assert "at-most-once calls in it will happen again" in settle.what_reset_forgets(found)

    if unmounted:
        (tmp_path / "away").rename(tmp_path / "right")
    assert reader.read_again_what_failed()
    assert follow(reader, values, shelf("right", "right")).unknown


def test_a_store_that_fails_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH", (tmp_path / "file").as_uri())
    with pytest.raises(shelves.Unavailable, match=r"cannot write to .* journal_path .*\(NotADirectoryError"):
        shelves.shelf_for(KEY).objects.put("0" * 20, b"", kept=True)
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", "no key")
    with pytest.raises(shelves.Unavailable, match=r"API server.*must be Fernet keys"):
        shelves.shelf_for(KEY)


def test_the_views_that_were_used_longest_ago_make_room(monkeypatch):
    values, kept, read = two_tries(Shelf()).store.values, views.Views(), []

    def look_at(name):
        def listing():
            read.append(name)
            return dict.fromkeys(values, 0), lambda keys: values.get

        with kept.open(SimpleNamespace(key=name, version=lambda state: "1", listing=listing, get=None), FAILED):
            return kept._kept[name].size

    monkeypatch.setattr(views, "_MOST_BYTES", 2 * look_at("a"))
    for name in "bacab":
        look_at(name)
    assert "".join(read) == "abcb"


@pytest.mark.parametrize("missed", [False, True], ids=["seen deferred", "seen only running"])
def test_a_try_is_followed_through_its_deferrals(missed):
    ask = SlowAgent("ask", replayable=True)
    task = VirtualTask(BATCH, [ask], Filmed(), deferrable=True)
    reader, shelf, statuses = follower.Follower(), Shelf(), set()

    def look(state):
        for values in task.store.frames:
            found = follow(reader, values, shelf, at := view.TaskState(state, 1, 9))
            assert told(found, values, shelf) == told(view.read(values, at, shelf), values, shelf)
            statuses.update(row.status for one in found.tries for row in one.calls)
        del task.store.frames[:-1]
        return found

    task.run({"prompts": ["a", "b"]})
    task.store.set("managed-agents/try-1/outset/0", format.seal({"index": 0, "count": 1, "data": "x"}), keep=False)
    for prompt in "ab":
        look("running")
        assert look("running" if missed else "deferred").tries[0].outcome == "deferred"
        ask.complete(prompt)
        task.wake()
    (one,) = look("running").tries
    assert (one.outcome, one.deferrals.count, one.account.by_tool["ask"].sent) == ("succeeded", 2, 2)
    assert ([row.status for row in one.calls], statuses) == (["sent"] * 2, {"in_flight", "waiting", "sent"})

    asked = set()
    follower.walk(lambda key: asked.add(key) or task.store.get(key), 1)
    assert asked >= set(task.store.values) > {"managed-agents/try-1/copy/0"}


def test_a_repeat_of_the_running_trys_own_events_is_followed():
    repeat = ev.Repeated(at=3, calls=[[1, 1, 0, 1]], deliveries=[])
    writes = [began(), started(), answered(), ev.Deferred(runs=[])], [ev.Woke(why="timer")], [repeat]
    reader, values, state = follower.Follower(), {}, view.TaskState("running", 1, 9)
    for index, events in enumerate(writes):
        (values[f"managed-agents/try-1/{index}"],) = format.encode(events, durable=True)
        found = follow(reader, values, Shelf(), state)
    assert [row.status for row in found.tries[0].calls] == ["sent", "replayed"]
    assert told(found, values, Shelf()) == told(view.read(values, state), values, Shelf())
