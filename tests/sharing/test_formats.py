"""
The saved caches and ledgers, which every later release must read, and find under the same names. Never write one anew.

Run as a module, this saves each that is not there yet.
"""

import json
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path

import pytest
from cryptography.fernet import Fernet, MultiFernet

import tests.conftest  # noqa: F401  It sets up the guard and Airflow when this is run as a module.
from airflow_managed_agents import Cache, Ledger
from airflow_managed_agents.exceptions import TerminalAgentError, UnknownOutcome
from airflow_managed_agents.sharing import by_hand
from airflow_managed_agents.sharing.claims import Entry
from airflow_managed_agents.sharing.files import VERSION, Said
from airflow_managed_agents.sharing.folders import MemoryFolder
from airflow_managed_agents.sharing.ledger import LedgerStore, key_name
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.toolsets.parts import Parts
from tests.engine.cast import fails
from tests.journal.stories import FERNET_KEY, SECRET
from tests.support.tries import KEY, VirtualTask

FORMS = ["plain", "encrypted"]
ASKS = """[
    await ask("vote"), await ask("vote"), await ask("né", data={"b": 1, "a": [None]}, files=["s3://b/f.pdf"]),
    await typed("n"), (await ask("cite", details=True))["citations"][0]["title"],
]"""
ANSWERS = ["yes", "no", "né", 7, "Policy"]
#: For each key: its entries, and what a call gets. ``None`` is an unknown outcome.
KEYS = {
    "paid": ("claim answer", "receipt"),
    17: ("claim answer", "receipt"),
    "../spare é": ("claim answer", "from the spare"),
    "secret": ("claim answer", None),
    "open": ("claim", None),
    "unsent": ("claim free", "new"),
    "settled": ("claim answer", "by hand"),
    "resent": ("claim free claim answer", "receipt"),
    "given up": ("claim free", "new"),
    "allowed": ("claim answer free", "new"),
    "done": ("answer", "long ago"),
    "erased": ("claim answer", None),
}


class Identified(FakeAgent):
    async def invoke(self, prompt):
        self.current_call.request_id = "request-1"
        return await super().invoke(prompt)


class Saved:
    def __init__(self, form, monkeypatch):
        self.form, self.path = form, Path(__file__).parent / "fixtures" / f"version-1-{form}.json"
        self.folders = {"cache": MemoryFolder(), "ledger": MemoryFolder()}
        if form == "encrypted":
            monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", FERNET_KEY)
        self.cipher = MultiFernet([Fernet(FERNET_KEY)]) if form == "encrypted" else None
        self.store = LedgerStore(self.folders["ledger"], self.cipher)

    def asking(self, answers):
        own = {"replayable": True, "cache": Cache(self.folders["cache"], ttl=timedelta(days=36500), version="3")}
        parts = Parts(citations=[{"title": "Policy", "url": None, "text": "Refunds take a week."}])
        ask = Identified("ask", answers, parts=parts, **own)
        return VirtualTask(ASKS, [ask, FakeAgent("typed", answers and "7", output_type=int, **own)])

    def paying(self, key, answer, run_id="paying"):
        own = {"at_most_once": True, "ledger": Ledger(self.folders["ledger"]), "timeout": 1}
        spare = [FakeAgent("spare", "from the spare")] * (answer is Fail.UNREACHABLE)
        parts = Parts(files=[{"name": "receipt.pdf"}])
        task = VirtualTask(
            f"await pay('a', key={key!r})", [Identified("pay", answer, parts=parts, fallback=spare, **own)]
        )
        task.key = replace(KEY, run_id=run_id)
        task.machine.chance.seed(f"{run_id} {key}")  # Or all would have one journal id.
        return task

    def log(self, key):
        return self.store.read(key_name(str(key)))

    def write(self):
        assert self.asking(["yes", "no", "né", "cited"]).run() == ANSWERS
        person = {"by": "admin", "at": 1.0}
        for key in "paid", 17, "allowed", "erased":
            self.paying(key, "receipt").run()
        self.paying("../spare é", Fail.UNREACHABLE).run()
        self.paying("secret", SECRET).run()
        fails(self.paying("unsent", Fail.TERMINAL), TerminalAgentError)
        for key, action in {"open": None, "settled": "answer", "resent": "resend", "given up": "fail"}.items():
            fails(self.paying(key, Fail.OUTAGE), UnknownOutcome)
            if action:
                by_hand.settle(self.store, log := self.log(key), log.state.claim, action, "by hand", **person)
        self.paying("resent", "receipt", "resending").run()
        by_hand.allow(self.store, self.log("allowed"), lambda holder: True, **person)
        by_hand.mark_done(self.store, self.log("done"), "long ago", **person)
        self.store.erase(self.log("erased"))
        return self.texts()

    def texts(self):
        return {kind: {n: data.decode() for n, data in sorted(f.files.items())} for kind, f in self.folders.items()}

    def load(self):
        for kind, files in json.loads(self.path.read_text()).items():
            self.folders[kind].files.update({name: text.encode() for name, text in files.items()})
        return self


@pytest.fixture(params=FORMS)
def saved(request, monkeypatch, secret):
    secret(SECRET)
    return Saved(request.param, monkeypatch).load()


def test_the_cache_answers_every_call(saved):
    assert (task := saved.asking(None)).run() == ANSWERS
    assert [call for tool in task.toolsets for call in tool.calls] == []
    assert {event.paid_by["run"] for event in task.of("call_answered")} == {KEY.run_id}


def test_each_key_of_the_ledger_means_what_it_did(saved):
    for key, (entries, answer) in KEYS.items():
        assert " ".join(entry.kind for entry in saved.log(key).entries) == entries, key
        task, answer = saved.paying(key, "new", "later"), SECRET if key == "secret" and saved.cipher else answer
        if answer is None:
            fails(task, UnknownOutcome)
        else:
            assert task.run() == answer, key
        assert len(task.toolsets[0].calls) == (answer == "new"), key


def test_every_field_is_saved(saved):
    entries = [entry for key in KEYS for entry in saved.log(key).entries]
    found = {name for each in (*entries, *(e.said for e in entries if e.said)) for name, v in vars(each).items() if v}
    assert {field.name for kind in (Entry, Said) for field in fields(kind)} - found <= {saved.cipher and "masked"}
    assert (VERSION, SECRET in saved.path.read_text()) == (1, False)


def test_this_release_writes_the_same_names_and_fields_with_or_without_a_key(saved, monkeypatch):
    def shape(texts):
        return {(kind, name): list(json.loads(text)) for kind, files in texts.items() for name, text in files.items()}

    written = shape(Saved(saved.form, monkeypatch).write())
    assert written == shape(saved.texts())
    assert written.keys() == shape(Saved("plain", monkeypatch).load().texts()).keys()


if __name__ == "__main__":
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    _secrets_masker().add_mask(SECRET)
    for form in FORMS:
        with pytest.MonkeyPatch.context() as patch:
            if not (saving := Saved(form, patch)).path.exists():
                saving.path.write_text(json.dumps(saving.write(), indent=1) + "\n")
