"""Objects, encryption, merged copies and stored replays, through whole tries."""

import base64
import hashlib
import json
import shutil
import zlib

import pytest
from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents.engine import run
from airflow_managed_agents.exceptions import TransientAgentError, WorkflowError
from airflow_managed_agents.journal import format, settings
from airflow_managed_agents.journal.memory import MemoryObjects, MemoryStore
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import JournalUnavailable, ReplayError
from tests.engine.cast import agent, desk, fails
from tests.support.tries import KEY
from tests.support.tries import VirtualTask as Task

OLD, NEW = Fernet(Fernet.generate_key()), Fernet(Fernet.generate_key())
CHAIN = "[[await ask(f'private {n}') for n in range(count)], await last('x')][0]"


def text_for(prompt):
    return prompt + base64.b64encode(hashlib.shake_128(prompt.encode()).digest(1500)).decode()


def halfway(shelf, count=3, outages=1, **sizes):
    """A task whose first try has had all its answers, and has then met an outage."""
    tools = [FakeAgent("ask", text_for, delay=1, replayable=True), agent("last", {"x": [Fail.OUTAGE] * outages})]
    task = Task(CHAIN, tools, CountingStore())
    task.shelf, task.sizes, task.inputs = shelf, format.SIZES._replace(**sizes), {"count": count}
    fails(task, TransientAgentError, task.inputs)
    return task


def finishes_unpaid(task):
    prompts = [f"private {n}" for n in range(task.inputs["count"])]
    assert task.run(task.inputs) == list(map(text_for, prompts))
    assert task.toolsets[0].prompts == prompts


class CountingStore(MemoryStore):
    reads = 0

    def get(self, key):
        self.reads += 1
        return super().get(key)


@pytest.fixture
def configured(monkeypatch):
    def shelf(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"AIRFLOW__MANAGED_AGENTS__{name.upper()}", value)
        return settings.shelf_for(KEY)

    return shelf


def test_large_writes_go_to_files_and_reset_deletes_them(configured, tmp_path):
    task = halfway(configured(journal_path=tmp_path.as_uri()), 20)
    assert len(json.dumps(task.store.values)) < 10_000
    assert len(list(tmp_path.glob("expiring/*/*"))) == 20
    finishes_unpaid(task)
    task.shelf.objects.delete_all()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / "kept" / "place"]


def test_a_journal_that_must_never_expire_has_a_prefix_of_its_own(configured, tmp_path):
    task = Task("await ticket(text)", [desk()])
    task.shelf = configured(journal_path=tmp_path.as_uri())
    task.run({"text": text_for("a")})
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"journal_path": "journals"}, "journal_path cannot be used: it is relative"),
        ({"encryption_keys": "hunter2-is-no-key"}, "encryption_keys must be Fernet keys"),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(configured, values, said):
    with pytest.raises(WorkflowError, match=said) as raised:
        configured(**values)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("objects", [None, MemoryObjects])
def test_nothing_readable_is_stored_and_a_second_key_opens_it(objects):
    task = halfway(Shelf(objects and objects(), MultiFernet([OLD])))
    parts = [value for value in task.store.values.values() if "index" in value]
    assert all(part["encrypted"] for part in parts)
    for data in [part["data"] for part in parts if "data" in part] + list(
        getattr(task.shelf.objects, "values", {}).values()
    ):
        assert json.loads(zlib.decompress(OLD.decrypt(data)))
    task.shelf = Shelf(task.shelf.objects, MultiFernet([NEW, OLD]))
    finishes_unpaid(task)


def moved():
    objects = MemoryObjects()
    objects.place = "elsewhere"
    return objects


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda objects: Shelf(objects), "encryption_keys is not set"),
        (lambda objects: Shelf(objects, MultiFernet([NEW])), "a key that .* encryption_keys lacks"),
        (lambda objects: Shelf(None, MultiFernet([OLD])), "journal_path is not set"),
        (lambda objects: Shelf(moved(), MultiFernet([OLD])), "another .* journal_path"),
    ],
)
def test_a_missing_key_or_path_stops_the_try_and_loses_nothing(spoil, said):
    task = halfway(right := Shelf(MemoryObjects(), MultiFernet([OLD])))
    task.shelf = spoil(right.objects)
    assert "reset" not in str(fails(task, ReplayError, task.inputs, match=said))
    task.shelf = right
    task.clear()
    finishes_unpaid(task)


def test_a_path_that_is_not_mounted_is_no_damage(configured, tmp_path):
    task = halfway(configured(journal_path=(mount := tmp_path / "journals").as_uri()), 20)
    mount.rename(tmp_path / "elsewhere")
    for others_write_there in False, True:
        if others_write_there:
            halfway(configured(journal_path=mount.as_uri()), 20)
        task.shelf = configured(journal_path=mount.as_uri())
        fails(task, ReplayError, task.inputs, match="set or mount")
        task.clear()
    shutil.rmtree(mount)
    (tmp_path / "elsewhere").rename(mount)
    task.shelf = configured(journal_path=mount.as_uri())
    finishes_unpaid(task)


def test_a_folder_whose_objects_have_all_expired_is_still_mounted(configured, tmp_path):
    task = halfway(configured(journal_path=tmp_path.as_uri()), 20)
    shutil.rmtree(tmp_path / "expiring")
    task.shelf = configured(journal_path=tmp_path.as_uri())
    task.run(task.inputs)
    assert "missing or has expired" in task.of("notice")[0].text


def test_a_path_that_cannot_be_written_to_is_found_before_any_call(configured, tmp_path):
    (file := tmp_path / "file").touch()
    task = Task("await ticket('a')", [ticket := desk()])
    task.shelf = configured(journal_path=file.as_uri())
    fails(task, JournalUnavailable, match=r"folder .*file of \[managed_agents\] journal_path")
    assert ticket.calls == []


def test_turning_both_on_between_tries_loses_nothing():
    task = halfway(Shelf(), outages=2)
    task.shelf, task.inputs = Shelf(MemoryObjects(), MultiFernet([OLD])), {"count": 6}
    fails(task, TransientAgentError, task.inputs)
    finishes_unpaid(task)


@pytest.mark.parametrize("make", [agent, desk])
def test_an_encrypted_answer_that_holds_a_secret_replays(secret, make):
    secret("hunter2-of-ours")
    tool = make()
    task = Task(
        f"[await {tool.tool_name}('hunter2-of-ours'), await last('x')][0]", [tool, agent("last", {"x": Fail.OUTAGE})]
    )
    task.shelf, task.sizes = Shelf(None, MultiFernet([OLD])), format.SIZES._replace(resident=0)
    fails(task, TransientAgentError)
    assert "hunter2" not in repr(task.events)
    assert task.run() == "hunter2-of-ours#1"
    assert len(tool.calls) == 1


@pytest.mark.parametrize("harm", [lambda data: None, lambda data: data[:-1]])
def test_a_lost_or_torn_object_is_damage(harm):
    task = halfway(Shelf(objects := MemoryObjects()))
    objects.values = {name: harm(data) for name, data in objects.values.items()}
    task.run(task.inputs)
    assert "points at the object" in task.of("notice")[0].text
    assert len(task.toolsets[0].calls) == 6


def test_an_object_store_that_is_down_is_no_damage(monkeypatch):
    task = halfway(Shelf(objects := MemoryObjects()))
    with monkeypatch.context() as patch:
        patch.setattr(objects, "get", lambda *args, **options: open("/"))  # noqa: SIM115
        fails(task, JournalUnavailable, task.inputs)
    finishes_unpaid(task)


def test_a_pointer_cannot_lead_out_of_the_folder(configured, tmp_path):
    task = halfway(configured(journal_path=(tmp_path / "journals").as_uri()))
    key, pointer = next((key, format.unseal(value)) for key, value in task.store.values.items() if "object" in value)
    next(tmp_path.rglob(pointer["object"])).rename(tmp_path / "outside")
    task.store.values[key] = format.seal(pointer | {"object": "../../../outside"}, 2)
    assert [event.problem for event in task.stored().for_replay() if event.kind == "damaged"] == [f"{key} is damaged"]


@pytest.mark.parametrize("objects", [None, MemoryObjects])
@pytest.mark.parametrize("resident", [0, format.SIZES.resident])
def test_a_resume_merges_small_writes_so_that_the_next_needs_few_reads(objects, resident):
    task = halfway(Shelf(objects and objects()), 300, outages=2, resident=resident)
    fails(task, TransientAgentError, task.inputs)
    assert 300 < task.store.reads < 380
    task.store.reads = 0
    finishes_unpaid(task)
    assert task.store.reads < 60


def test_the_small_writes_stand_in_for_a_copy_that_is_lost():
    task = halfway(Shelf(), 100, outages=2)
    fails(task, TransientAgentError, task.inputs)
    del task.store.values["managed-agents/try-2/copy/1"]
    finishes_unpaid(task)


def test_a_replay_stores_a_few_events_and_reads_back_as_it_happened():
    task = halfway(Shelf(), 50)
    finishes_unpaid(task)
    stream = task.stored().tries[2]
    assert len(stream.content) < 15

    def facts(events, kind):
        return [
            format.row_of(event, True) | {"at": kind == "delivered" and event.at}
            for event in events
            if event.kind == kind
        ]

    for kind in ("call_replayed", "delivered"):
        assert facts(stream, kind) == facts(task.events, kind)
    assert len(task.of("call_replayed")) == 50


@pytest.mark.parametrize(("shelf", "told"), [(Shelf(), 1), (Shelf(MemoryObjects()), 0)])
def test_a_try_that_puts_much_into_the_database_names_the_setting(monkeypatch, shelf, told):
    monkeypatch.setattr(run, "_MUCH_FOR_A_DATABASE", 20_000)
    assert sum("journal_path" in notice.text for notice in halfway(shelf, 30).of("notice")) == told
