"""
Task instances whose journals are saved in format 2, and the tries that wrote them.

Run as a module, this saves each story that has no fixture yet. A call's identity rests on the scripts and tools here,
so add a story rather than change one.
"""

import base64
import json
import tempfile
import time
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType

import pytest

import tests.conftest  # noqa: F401  It sets up the guard and Airflow when this is run as a module.
from airflow_managed_agents import Cache, Ledger
from airflow_managed_agents.exceptions import AgentRejected, Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.journal import settings, streams
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.sharing.folders import MemoryFolder
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.toolsets.parts import Parts
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.engine.cast import NEVER, Chat, agent, desk, fails, settle
from tests.engine.test_sessions import Billed
from tests.journal.test_shelf import text_for
from tests.support.deferring import DeferringInstance
from tests.support.instance import Instance
from tests.support.long_runs import Researcher, deferring, finish, wake
from tests.support.tries import KEY, TableTask, VirtualTask

FIXTURES = Path(__file__).parent / "fixtures"
#: It guards nothing but these fixtures.
FERNET_KEY = base64.urlsafe_b64encode(b"a key for the journals of tests.").decode()
SECRET = "hush-hush-hush"


class Story:
    """``define`` makes the task, and ``happen`` runs its tries and returns the last one's result."""

    key, settings = KEY, ()

    def __init__(self, monkeypatch, folder):
        self.monkeypatch, self.folder = monkeypatch, folder
        values = {"journal_path": folder.as_uri(), "encryption_keys": FERNET_KEY}
        for name in self.settings:
            monkeypatch.setenv(f"AIRFLOW__MANAGED_AGENTS__{name.upper()}", values[name])
        self.shelf = settings.shelf_for(self.key)
        self.task, self.tools = self.define()

    @classmethod
    def path(cls):
        return FIXTURES / f"version-2-{cls.__name__.lower()}.json"

    def scripted(self, script, tools, **options):
        task = VirtualTask(script, tools, **options)
        task.shelf, self.store, self.counts = self.shelf, task.store.values, task
        return task, tools

    def resume(self):
        """As a retry does when the task has failed after its script's end."""
        return self.task.run()

    def stored(self):
        return streams.read(self.store.get, self.counts.try_number, self.shelf)

    def save(self):
        saved = {"result": self.happen(), "tries": self.counts.try_number, "max_tries": self.counts.max_tries}
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        objects = {str(path.relative_to(self.folder)): base64.b64encode(path.read_bytes()).decode() for path in files}
        self.path().write_text(json.dumps(saved | {"store": self.store, "objects": objects}, indent=1) + "\n")

    def load(self):
        """Put the task instance as it was saved, and return its result."""
        saved = json.loads(self.path().read_text())
        self.store.update(saved["store"])
        self.counts.try_number, self.counts.max_tries = saved["tries"], saved["max_tries"]
        for name, data in saved["objects"].items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(data))
        return saved["result"]


class Merged(Story):
    """A chain of small writes and one object. Its second try merged them, and stored its replay as ranges."""

    settings = ("journal_path",)

    def define(self):
        ask = FakeAgent("ask", by_prompt={"long": text_for}, delay=1, replayable=True)
        script = "[await ask('long'), [await ask(str(n)) for n in range(70)], await last('x')]"
        return self.scripted(script, [ask, agent("last", {"x": Fail.OUTAGE})])

    def happen(self):
        fails(self.task, TransientAgentError)
        return self.task.run()


class Encrypted(Story):
    """At-most-once calls with a secret in a prompt, an answer and a citation, in parts and in a kept object."""

    settings = ("journal_path", "encryption_keys")

    def define(self):
        parts = Parts(citations=[{"title": "Policy", "url": None, "text": SECRET}])
        tools = [desk(), FakeAgent("cite", text_for, parts=parts, replayable=True)]
        return self.scripted(f"[await ticket({SECRET!r}), await cite('a')]", tools)

    def happen(self):
        return self.task.run()


class Settled(Story):
    """A person gave up on a call whose outcome was unknown."""

    def define(self):
        script = "try:\n    said = await ticket('a')\nexcept AgentFailed as error:\n    said = str(error)\nsaid"
        return self.scripted(script, [desk({"a": Fail.OUTAGE})])

    def happen(self):
        fails(self.task, UnknownOutcome)
        settle(self.task, self.task.of("call_started")[0].call, "fail")
        return self.resume()


class Metered(Billed):
    """A call that fails has used tokens too."""

    async def invoke(self, prompt):
        self.current_call.input_tokens, self.current_call.output_tokens = 3, 5
        return await super().invoke(prompt)


class Troubled(Story):
    """Each way for a call to end, over tries that fail in turn. The script is part of a Dag file."""

    script = """
import asyncio
async def caught(call):
    try:
        return await call
    except (AgentFailed, AgentRejected, TimeoutError) as error:
        return str(error).partition(":")[0]
await asyncio.sleep(120)
found = await asyncio.gather(*[paced(str(n)) for n in range(8)])
found += [await busy("a"), await ask("a"), await caught(asyncio.wait_for(slow("a"), 5)), await caught(typed("a"))]
found += [await caught(main(p)) for p in "ab"]
found += [await billed("a", conversation="c"), await caught(billed("b", conversation="c"))]
found + [await rows("good"), await caught(rows("bad"))]
"""

    def define(self):
        read = Script.from_text
        self.monkeypatch.setattr(Script, "from_text", lambda text: replace(read(text), first_line=12))
        busy = TransientAgentError("429", reached=Reached.NO, throttled=True, retry_after=600)
        spare = FakeAgent("spare", ["from the spare", Fail.CRASHED], replayable=True)
        tools = [
            FakeAgent("paced", quota="3/min", delay=20, replayable=True),
            FakeAgent("busy", [busy, "free"], replayable=True),
            Chat({"a": Fail.TERMINAL}, runs={}),
            agent("slow", {"a": NEVER}),
            FakeAgent("typed", "no number", output_type=int, replayable=True),
            FakeAgent("main", Fail.UNREACHABLE, fallback=[spare], replayable=True),
            Metered({"b": Fail.CRASHED}, "billed"),
            FakeAgent("rows", by_prompt={"bad": Fail.OUTAGE}, delay=2, replayable=True),
        ]
        task, _ = self.scripted(self.script, tools, call_retries=1, give_up_after=2, throttle_wait=300)
        return task, [*tools, spare]

    def happen(self):
        fails(self.task, TransientAgentError, match="429")
        fails(self.task, TerminalAgentError)
        self.task.clear()
        self.task.options["max_failures"] = 1
        fails(self.task, AgentRejected, match="max_failures", on_clear="resume")
        self.task.options["max_failures"] = 10
        self.task.clear()
        return self.task.run(on_clear="resume")


class Dialogue(Story):
    """A model's scripts: a timeout, a call that was held for its new key, and conversations that started over."""

    key = TaskInstanceKey("d", "r", "t")

    def define(self):
        task = Instance(self.monkeypatch)
        self.store, self.counts = task.values, task.ti
        chat = FakeAgent("chat", conversations=True, tokens=(3, 5), delay=0.01, replayable=True)
        chat.conversation_lifetime = 0.5
        tools = [chat, desk(), agent("slow", {"a": NEVER}), agent("ask", {"x": Fail.OUTAGE})]
        task.define(
            "import asyncio\ntry:\n    await asyncio.wait_for(slow('a'), 0.5)\nexcept TimeoutError:\n    pass",
            "int(await ticket('refund', key='C-1'))",
            "await ticket('refund', key='C-2')",
            "[await ticket('refund', key='C-1'), await chat('one', conversation='c')]",
            "import asyncio\nawait asyncio.sleep(1)\nawait chat('two', conversation='c')",
            "[await chat('a', conversation='d'), await ask('x'), await chat('b', conversation='d')]",
            toolsets=tools,
            on_clear="resume",
        )
        return task, tools

    def happen(self):
        self.task.fail(TransientAgentError)
        time.sleep(1)  # The agent forgets its conversation.
        return self.task.run()

    def resume(self):
        result = self.task.run()
        assert self.task.model.asked == []
        return result


class Table(Story):
    """Rows of a file that succeed, are skipped, fail and catch a failure. The second try stored most as counts."""

    script = """
found = await ask(row["text"])
if row["text"] == "caught":
    try:
        await billed("a", conversation="c")
        await ask("rude")
    except AgentRejected:
        pass
assert row["text"] != "bad"
None if row["text"] == "skip" else {"found": found}
"""

    def define(self):
        texts = ["bad", "skip", "caught", "late", "a", "b", "c", "d"]
        (rows := self.folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        faults = {"late": [Fail.OUTAGE, "in time"], "rude": Fail.REJECTED}
        tools = [FakeAgent("ask", by_prompt=faults, tokens=(3, 5), delay=20, replayable=True), Billed({}, "billed")]
        task = TableTask(self.script, tools, self.folder, rows=rows, max_concurrency=2)
        self.store, self.counts = task.store.values, task
        return task, tools

    def happen(self):
        fails(self.task, TransientAgentError)
        return self.resume()

    def resume(self):
        self.task.run()
        results = self.task.written()
        for name in "result_path", "failure_path":
            self.task.options[name].unlink()
        return results


class Shared(Story):
    """A task that was started over, and met a cache's answer, a ledger's answer and a claim that a person settled."""

    def define(self):
        cached = FakeAgent("ask", replayable=True, cache=Cache(MemoryFolder(), ttl=timedelta(days=1)))
        ticket = desk({"open": Fail.OUTAGE}, timeout=5, ledger=Ledger(MemoryFolder()))
        script = "[await ask('a'), [await ticket(key, key=key) for key in ('new', 'done', 'open')]]"
        return self.scripted(script, [cached, ticket])

    def happen(self):
        other = VirtualTask(
            "[await ask('a'), await ticket('done', key='done'), await ticket('open', key='open')]", self.tools
        )
        other.key, other.machine = replace(KEY, run_id="other"), self.task.machine
        script, self.task.script = self.task.script, "await ask('b')"
        for _ in range(2):
            self.task.run()
            self.task.clear()
        fails(other, UnknownOutcome)
        self.task.script = script
        fails(self.task, UnknownOutcome, on_clear="resume")
        settle(self.task, self.task.of("call_started")[-1].call, "answer", "by hand")
        return self.resume()


class Woken(Story):
    """A table that deferred for runs, a sleep, a timeout and a quota. A person cancelled one of its runs."""

    script = """
if row["text"] == "late":
    try:
        await asyncio.wait_for(research("late:9000"), 700)
    except TimeoutError:
        await asyncio.sleep(300)
{"found": await research(row["text"])}
"""

    def define(self):
        rows, research = (
            [{"text": text} for text in ("a", "b:5000", "late")],
            Researcher(replayable=True, rate_limit="9/h"),
        )
        task = deferring(self.script, research, kind=TableTask, folder=self.folder, rows=rows)
        self.store, self.counts, research.calls = task.store.values, task, research.runs
        return task, [research]

    def happen(self):
        deferred = wake(self.task, wake(self.task, self.task.run()))
        settle(self.task, deferred.runs[0], "cancel")
        self.task.clear()
        finish(self.task)
        return self.resume()

    resume = Table.resume


class Asleep(Story):
    """A task that is still deferred, with what its try began with."""

    inputs = MappingProxyType({"day": date(2030, 3, 4), "prices": {7: Decimal("1.50")}, "token": f"Bearer {SECRET}"})

    def define(self):
        task = DeferringInstance(self.monkeypatch)
        script = "import asyncio\nawait ask('a')\nawait asyncio.sleep(1)\nrepr([day, prices, len(token)])"
        task.define_script(script, toolsets=(tools := [FakeAgent("ask")]), inputs=dict(self.inputs))
        self.store, self.counts = task.values, task.ti
        return task, tools

    def happen(self):
        self.task.defer()
        deferred = dict(self.store)
        result = self.resume()
        self.store.clear()
        self.store.update(deferred)
        return result

    def resume(self):
        return self.task.wake("managed_agents_woken", inputs={"token": self.inputs["token"]}, deferrable=False)


STORIES = [Merged, Encrypted, Settled, Troubled, Dialogue, Table, Shared, Woken, Asleep]

if __name__ == "__main__":
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    _secrets_masker().add_mask(SECRET)
    for story in STORIES:
        if not story.path().exists():
            with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
                story(patch, Path(folder)).save()
