"""A key is sent at most once for a ledger, whoever asks."""

import asyncio
import itertools
from dataclasses import replace
from unittest import mock

import pytest
from airflow.sdk import ObjectStoragePath
from cryptography.fernet import Fernet

from airflow_managed_agents import Ledger, WorkflowTool
from airflow_managed_agents.exceptions import ScriptError, TransientAgentError, UnknownOutcome, WorkflowError
from airflow_managed_agents.inspection.ledgers import settle_in_ledgers
from airflow_managed_agents.inspection.settle import Refused, choices
from airflow_managed_agents.sharing import by_hand
from airflow_managed_agents.sharing.folders import BucketFolder, MemoryFolder
from airflow_managed_agents.sharing.ledger import LedgerStore, LedgerUnavailable, key_name
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.toolsets.parts import Parts
from tests.engine.cast import NEVER, desk, fails, settle
from tests.engine.table_cast import tickets
from tests.support.recorded import seen
from tests.support.tries import KEY, Killed, TableTask, VirtualTask
from tests.support.virtual import VirtualMachine

PAY = "await ticket('pay', key='k')"


class Runs:
    """Task instances of different Dag runs, with one agent and one ledger."""

    def __init__(self, ticket=None):
        self.folder, self.ticket, self._numbers = MemoryFolder(), ticket or desk(timeout=60), itertools.count(1)
        self.store, self.machine, self.tasks = LedgerStore(self.folder, None), VirtualMachine(), {}

    def entry(self, name=None):
        return WorkflowTool(self.ticket, name=name, ledger=Ledger(self.folder))

    def task(self, script=PAY, name=None):
        task = VirtualTask(script, [self.entry(name)])
        task.key, task.machine = replace(KEY, run_id=f"run-{next(self._numbers)}"), self.machine
        return self.tasks.setdefault(task.key.run_id, task)

    def together(self, *tasks):
        async def all_of_them():
            return await asyncio.gather(*(task._run({}, None, "auto", True) for task in tasks), return_exceptions=True)

        for task in tasks:
            task.try_number += 1
        return tasks[0]._complete(all_of_them())

    def log(self):
        return self.store.read(key_name("k"))

    def settle(self, task, action, answer=None, at_rest=True):
        def holder(by):
            return by_hand.Holder(at_rest, seen(self.tasks[by.run_id]).owed_to_ledgers)

        call = task.of("call_started")[-1].call
        with mock.patch.object(by_hand, "store_at", return_value=self.store):
            settle_in_ledgers(seen(task), [call], action, answer, holder, by="me", at=self.machine.now())
        settle(task, call, action, answer)


def warnings(task):
    return " ".join(notice.text for notice in task.of("notice") if notice.warning)


def test_another_run_gets_the_first_answer_under_any_name_and_prompt():
    runs = Runs()
    assert (first := runs.task()).run() == "pay#1"
    assert (second := runs.task("await refund('other words', key='k')", name="refund")).run() == "pay#1"
    assert runs.ticket.prompts == ["pay"]
    assert second.of("call_answered")[0].paid_by["run"] == "run-1"
    assert "a new one begins" in warnings(first)
    assert warnings(second).startswith("The answer to other arguments")


def test_tasks_that_ask_at_the_same_instant_send_each_key_once():
    runs = Runs(desk(delay=3))
    script = "import asyncio\nawait asyncio.gather(*[ticket(str(n), key=n) for n in range(20)])"
    first, *others = runs.together(*(runs.task(script) for _ in range(4)))
    assert others == [first] * 3
    assert len(runs.ticket.calls) == len(set(first)) == 20


def test_a_retry_that_has_its_answers_does_not_read_them_again():
    runs = Runs()
    (task := runs.task()).run()
    read, names = runs.folder.read, []
    runs.folder.read = lambda name: names.append(name) or read(name)
    assert task.run() == "pay#1"
    assert names == ["ledger.json"]


def test_each_call_needs_a_key():
    runs = Runs()
    for script in ("await ticket('a', key='a')\nawait ticket('b')", "await ticket('a', key=None)"):
        with pytest.raises(ScriptError, match="with a ledger, each call needs key="):
            runs.task(script).run()


@pytest.mark.parametrize("fault", [Fail.UNREACHABLE, Fail.TERMINAL])
def test_a_claim_whose_call_did_not_arrive_can_be_taken_again(fault):
    runs = Runs(desk({"pay": fault}))
    fails(first := runs.task(), Exception, match="No connection|403")
    assert runs.task().run() == first.run() == "pay#1"
    assert len(runs.ticket.calls) == 2


def test_a_throttled_call_keeps_its_claim():
    runs = Runs(desk({"pay": [Fail.THROTTLED] * 3}))
    runs.task().run()
    assert [entry.kind for entry in runs.log().entries] == ["claim", "answer"]


def test_a_claim_of_a_worker_that_died_before_its_mark_is_freed_by_its_retry():
    runs = Runs()
    task = runs.task()
    task.machine.write_delay = lambda: 5 if len(runs.folder.files) > 1 else 0.001
    with pytest.raises(Killed):
        task.run(kill_when=lambda: len(runs.folder.files) > 1)
    task.machine.write_delay = lambda: 0.001
    assert (runs.log().state.kind, runs.ticket.calls) == ("claim", [])
    assert task.run() == "pay#1"


@pytest.fixture
def stuck():
    """A task was killed with its call in flight, and another has waited for that in vain."""
    runs = Runs(desk({"pay": NEVER}, timeout=60))
    with pytest.raises(Killed):
        (holder := runs.task()).run(kill_when=lambda: runs.ticket.calls)
    runs.error = fails(other := runs.task(), UnknownOutcome)
    return runs, holder, other


def test_an_open_claim_is_waited_for_and_then_its_holder_is_named(stuck):
    runs, holder, other = stuck
    assert "claimed by task review of Dag claims, run run-1" in str(runs.error)
    assert 60 <= other.events[-1].at - other.events[0].at < 62
    fails(holder, UnknownOutcome, match="in flight when its try ended")
    assert len(runs.ticket.calls) == 1


@pytest.mark.parametrize("where", [1, 2])
def test_an_answer_given_in_any_task_settles_it_for_all(stuck, where):
    runs, *tasks = stuck
    runs.settle(stuck[where], "answer", "by hand")
    assert [task.run() for task in (*reversed(tasks), runs.task())] == ["by hand"] * 3
    assert len(runs.ticket.calls) == 1


def test_settling_is_refused_until_the_holder_is_at_rest(stuck):
    runs, _, other = stuck
    with pytest.raises(Refused, match="may still act"):
        runs.settle(other, "resend", at_rest=False)


def test_a_resend_allows_one_send_in_all(stuck):
    runs, holder, other = stuck
    runs.settle(other, "resend")
    runs.settle(holder, "resend")
    assert runs.together(holder, other, runs.task()) == ["pay#1"] * 3
    assert len(runs.ticket.calls) == 2


def test_a_word_on_a_claim_that_another_has_followed_is_refused(stuck):
    runs, holder, other = stuck
    runs.settle(other, "resend")
    other.run()
    with pytest.raises(Refused, match="settled elsewhere, and now has an answer"):
        runs.settle(holder, "resend")


@pytest.mark.parametrize("word", [("resend",), ("fail",), ("answer", "another")])
def test_a_word_cannot_overrule_an_answer_that_its_task_has_not_met(stuck, word):
    runs, holder, other = stuck
    runs.settle(holder, "answer", "by hand")
    with pytest.raises(Refused, match=r"now has an answer\. Clear the task"):
        runs.settle(other, *word)
    assert (other.run(), len(runs.ticket.calls)) == ("by hand", 1)


def test_giving_up_is_undone_though_another_task_has_sent_the_key(stuck):
    runs, holder, other = stuck
    runs.settle(other, "fail")
    holder.run()
    runs.settle(other, "resend")
    assert (other.run(), len(runs.ticket.calls)) == ("pay#1", 2)


def test_an_answer_that_does_not_fit_is_put_right_for_all():
    runs = Runs(FakeAgent("ticket", "no number", output_type=int, at_most_once=True))
    for task in (tasks := [runs.task(), runs.task()]):
        fails(task, UnknownOutcome)
    runs.machine.epoch += 1
    runs.settle(tasks[1], "answer", "7")
    with pytest.raises(Refused, match="Clear the task"):
        runs.settle(tasks[0], "resend")
    assert ([task.run() for task in (*tasks, runs.task())], len(runs.ticket.calls)) == ([7, 7, 7], 1)


def test_an_answer_after_giving_up_reaches_the_ledger(stuck):
    runs, holder, _ = stuck
    runs.settle(holder, "fail")
    runs.settle(holder, "answer", "after all")
    assert (runs.task().run(), len(runs.ticket.calls)) == ("after all", 1)


def test_a_key_that_is_done_is_not_freed_because_its_answer_does_not_fit():
    runs = Runs(FakeAgent("ticket", "7", output_type=int, at_most_once=True))
    by_hand.mark_done(runs.store, runs.log(), "last year", by="me", at=1)
    assert "--fail" not in str(fails(task := runs.task(), UnknownOutcome, match="the ledger's answer"))
    assert choices(seen(task), task.of("call_started")[0].call) == ["answer"]


def test_a_key_is_not_freed_while_its_holder_can_collect_the_answer():
    class Remote(FakeAgent):
        async def invoke(self, prompt):
            self.current_call.started("r1")
            await asyncio.Event().wait()

        async def reattach(self, run_id):
            return f"paid by {run_id}"

    runs = Runs(Remote("ticket", at_most_once=True, timeout=60))
    fails(holder := runs.task(), Killed, kill_when=lambda: holder.of("remote_run_started"))
    fails(other := runs.task(), UnknownOutcome)
    with pytest.raises(Refused, match="Clear that task"):
        runs.settle(other, "resend")
    assert [holder.run(), other.run()] == ["paid by r1"] * 2


IMPATIENT = {
    "cancels": "t = asyncio.create_task(PAY)\nawait ask('a')\nt.cancel()\nawait asyncio.wait([t])\nNone",
    "ends": "ts = [asyncio.create_task(c) for c in (PAY, ask('a'))]\nawait ts[1]\nNone",
}


@pytest.mark.parametrize("how", IMPATIENT)
def test_no_script_gets_past_a_key_that_may_have_been_acted_on(how):
    runs = Runs(desk({"pay": Fail.OUTAGE}, timeout=60))
    runs.machine.write_delay = lambda: 0.05
    tasks = [runs.task("import asyncio\n" + IMPATIENT[how].replace("PAY", PAY[6:])) for _ in range(2)]
    for task in tasks:
        task.toolsets.append(FakeAgent("ask", delay=1, replayable=True))
    for task in *tasks, *tasks:
        fails(task, UnknownOutcome)
        task.clear()
    by_hand.settle(runs.store, log := runs.log(), log.state.claim, "answer", "paid", by="me", at=runs.machine.now())
    assert ([task.run() for task in tasks], len(runs.ticket.calls)) == ([None, None], 1)


def test_what_an_older_journal_has_only_masked_is_not_passed_off_as_whole(secret):
    hidden = secret("hush-of-the-ledger")
    runs = Runs(FakeAgent("ticket", parts=Parts(citations=[{"title": "t", "url": hidden}]), at_most_once=True))
    task = runs.task(f"{PAY}\nawait ticket('pay', key='{hidden}-1')")
    task.toolsets = [runs.ticket]
    task.run()
    task.toolsets = [runs.entry()]
    task.run()
    assert "1 key from before its ledger" in warnings(task)
    fails(runs.task(), UnknownOutcome, match="held a secret")


def test_a_ledger_of_a_later_release_is_refused():
    (runs := Runs()).folder.files["ledger.json"] = b'{"version": 2}'
    fails(runs.task(), WorkflowError, match="newer format")
    assert runs.ticket.calls == []


def test_giving_up_frees_the_key(stuck):
    runs, _, other = stuck
    runs.settle(other, "fail")
    fails(other, Exception, match="gave_up")
    assert runs.task().run() == "pay#1"


def test_a_journal_from_before_the_ledger_puts_its_calls_into_it():
    runs = Runs(desk({"lost": Fail.OUTAGE}, timeout=1))
    task = runs.task(f"{PAY}\nawait ticket('lost', key='l')")
    task.toolsets = [runs.ticket]
    fails(task, UnknownOutcome)
    task.toolsets, task.script = [runs.entry()], "1"
    task.run()
    assert runs.task().run() == "pay#1"
    fails(runs.task("await ticket('lost', key='l')"), UnknownOutcome, match="run-1")
    assert runs.ticket.prompts == ["pay", "lost"]


def down(*args):
    raise ConnectionError("no route")


@pytest.mark.parametrize("works_for", [0, 2])
def test_a_ledger_that_cannot_be_reached_is_transient_and_nothing_is_sent(works_for):
    runs, count = Runs(), itertools.count()
    create = runs.folder.create
    runs.folder.create = lambda *args: (create if next(count) < works_for else down)(*args)
    fails(task := runs.task(f"try: {PAY}\nexcept Exception: pass"), LedgerUnavailable, match="no route")
    assert task.of("run_ended")[0].retryable
    assert not runs.ticket.calls


def test_a_task_is_not_green_until_its_ledger_has_the_answer():
    runs = Runs()
    create = runs.folder.create
    runs.folder.create = lambda *args: (down if runs.ticket.calls else create)(*args)
    fails(task := runs.task(), TransientAgentError)
    runs.folder.create = create
    assert task.run() == runs.task().run() == "pay#1"


def test_a_store_that_lets_a_file_be_created_twice_is_refused():
    runs = Runs()
    runs.folder.create = lambda name, data: runs.folder.write(name, data) or True
    fails(runs.task(), WorkflowError, match="created twice")
    assert not runs.ticket.calls


def test_a_damaged_file_is_never_taken_for_a_free_key():
    runs = Runs()
    runs.task().run()
    runs.folder.files.update(dict.fromkeys(runs.folder.files, b""))
    fails(runs.task(), WorkflowError, match="is damaged")
    assert len(runs.ticket.calls) == 1


def test_two_tools_on_one_path_are_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "refunds")
    for other in ("refunds", "link/"):
        tools = [
            desk(ledger=Ledger(tmp_path / "refunds")),
            FakeAgent("pay", at_most_once=True, ledger=Ledger(f"{tmp_path}/{other}")),
        ]
        with pytest.raises((ValueError, WorkflowError), match="one kind of action"):
            VirtualTask("1", tools).run()


def test_a_key_can_be_allowed_again_marked_as_done_and_have_its_answer_erased():
    runs = Runs()
    assert by_hand.mark_done(runs.store, runs.log(), "last year", by="me", at=1)
    assert (first := runs.task()).run() == "last year"
    by_hand.allow(runs.store, runs.log(), None, by="me", at=2)
    assert first.run() == "last year"
    assert runs.task().run() == "pay#1"
    assert not by_hand.mark_done(runs.store, runs.log(), "no", by="me", at=3)
    assert runs.store.erase(runs.log()) == 2
    assert b"pay#1" not in b"".join(runs.folder.files.values())
    fails(task := runs.task(), UnknownOutcome, match="erased")
    runs.settle(task, "answer", "paid")
    assert runs.task().run() == "paid"
    assert len(runs.ticket.calls) == 1


def test_it_is_encrypted_and_a_wrong_key_sends_nothing(monkeypatch):
    runs = Runs()
    monkeypatch.setenv(name := "AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", Fernet.generate_key().decode())
    runs.task().run()
    assert b"pay#1" not in b"".join(runs.folder.files.values())
    monkeypatch.setenv(name, Fernet.generate_key().decode())
    fails(runs.task(), WorkflowError, match="encryption_keys lacks")
    assert len(runs.ticket.calls) == 1


def test_an_answer_with_a_secret_is_neither_stored_nor_given_masked(secret):
    secret("hush-hush")
    runs = Runs(FakeAgent("ticket", "use hush-hush", at_most_once=True))
    assert runs.task().run() == "use hush-hush"
    assert b"hush" not in b"".join(runs.folder.files.values())
    fails(runs.task(), UnknownOutcome, match="held a secret")


def test_a_row_that_fails_after_a_side_effect_in_a_ledger_goes_to_the_failure_file(tmp_path):
    runs, script = Runs(), "paid = await ticket(row['text'], key=row['id'])\nassert row['id'] != bad\n{'paid': paid}"
    task = TableTask(script, [runs.entry()], tmp_path, rows=tickets(3))
    assert task.run({"bad": 1})["failed"] == task.run({"bad": 1})["failed"] == 1
    assert (
        TableTask(script, [runs.entry()], tmp_path, rows=task.written("failure_path")).run({"bad": 9})["succeeded"] == 1
    )
    assert len(runs.ticket.calls) == 3


@pytest.mark.parametrize("schemes", [("s3", "s3a"), ("gs", "gcs"), ("abfs", "abfss")])
def test_two_schemes_of_one_store_are_one_place(schemes):
    one, same, other = (BucketFolder(ObjectStoragePath(f"{each}://ops/refunds")) for each in (*schemes, "memory"))
    assert one.identity == same.identity != other.identity
