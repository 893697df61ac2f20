"""``managed-agents ledger``, and what the other commands make of a ledger and a cache."""

import json
import re
import time
from dataclasses import replace
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet

from airflow_managed_agents import Cache, Ledger
from airflow_managed_agents.exceptions import UnknownOutcome
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.cli.test_journal_commands import either_way, invoke, on, refusal, unknown_call  # noqa: F401
from tests.engine.cast import desk, fails
from tests.support.recorded import copy_to_airflow
from tests.support.tries import KEY, VirtualTask


class Refunds:
    def __init__(self, folder):
        self.folder, self.path = folder, (folder / "ledger").as_uri()
        self.ticket = desk({"lost": Fail.OUTAGE}, timeout=0.2, ledger=Ledger(self.path))
        self.ask = FakeAgent("ask", replayable=True, cache=Cache((folder / "cache").as_uri(), ttl=timedelta(days=1)))
        self.runs = 0

    def task(self, *keys):
        script = f"await ask('a')\n[await ticket(str(key), key=key) for key in {keys!r}]"
        task = VirtualTask(script, [self.ask, self.ticket])
        task.machine.epoch = time.time()  # The commands read the real clock.
        task.machine.chance.seed(self.runs)  # Or all would have one journal id.
        self.runs += 1
        task.key = replace(KEY, run_id=f"run-{self.runs}")
        return task

    def __call__(self, verb, *arguments, **options):
        return invoke("ledger", verb, self.path, *arguments, **options)

    def done(self, name, data, *options):
        (file := self.folder / name).write_bytes(data)
        return self("done", str(file), "--answer", "earlier", *options)


@pytest.fixture
def refunds(tmp_path):
    return Refunds(tmp_path)


def test_a_key_is_shown_and_allowed_again(refunds):
    refunds.task("a").run()
    assert "is free" in refunds("show", "b").stdout
    assert "free already" in refusal(refunds("allow", "b"))
    assert "has happened. Let it be sent again?" in refusal(refunds("allow", "a", input="n\n"))
    assert 'is done. Its answer is "a#1"' in refunds("show", "a").stdout
    assert "is free" in refunds("allow", "a", "--yes").stdout
    assert [refunds.task("a").run() for _ in range(2)] == [["a#2"]] * 2
    story = re.findall(r"UTC: (\w+ \w+).*?(run-\d)?$", refunds("show", "a").stdout, re.MULTILINE)
    first, second = ([("claimed by", run), ("answered for", run)] for run in ("run-1", "run-2"))
    assert story == [*first, ("allowed again", ""), *second]


def test_an_open_claim_is_allowed_only_on_airflows_word(airflow, refunds):
    fails(refunds.task("lost"), UnknownOutcome)
    assert "claimed by task review of Dag claims, run run-1, and has no answer" in refunds("show", "lost").stdout
    assert "API token" in refusal(refunds("allow", "lost", "-y", url=airflow.url))
    assert "is free" in refunds("allow", "lost", "-y", url=airflow.url, token=airflow.api.token).stdout
    assert refunds.task("lost").run() == ["lost#1"]


@pytest.mark.parametrize("instead", [[], ["--answer", "withheld"]])
def test_an_answer_is_erased_and_its_key_stays_done(refunds, instead):
    refunds.task("a").run()
    assert "never had an answer" in refusal(refunds("erase", "A"))
    assert "Erased 1 answer" in refunds("erase", "a", *instead).stdout
    assert not [file for file in (refunds.folder / "ledger").rglob("*.json") if b"a#1" in file.read_bytes()]
    if instead:
        assert refunds.task("a").run() == ["withheld"]
    else:
        fails(refunds.task("a"), UnknownOutcome, match="erased")
    assert refunds.ticket.prompts == ["a"]


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("keys.txt", b"007\n12\n007\n\xc3\xa9", []),
        ("keys", b"\xef\xbb\xbf007 \r\n\r\n12\r\xc3\xa9\r\n", []),
        ("keys.txt", "007\n12\né".encode("utf-16"), ["--encoding=utf-16"]),
        ("keys.csv", "Refunds of May\n\nsum;Order ID\n1,5;007\n2;12\n;;\n3;é\n".encode(), ["--column=order id"]),
        ("keys.jsonl", b'{"id": "007"}\n{"id": 12, "more": 1}\n{"id": "\\u00e9"}', ["--column=id"]),
    ],
)
def test_keys_that_are_marked_as_done_are_not_sent(refunds, name, data, options):
    printed = refunds.done(name, data, *options).output
    assert "a new one begins" in printed
    assert "Read 3 keys: '007', '12', 'é'" in printed
    assert refunds.task("007", 12, "é", "7").run() == ["earlier"] * 3 + ["7#1"]
    assert "Marked as done: 1. In the ledger already, and left as they were: 2" in refunds.done("b", b"7\n12\nb").stdout
    assert refunds.task("7").run() == ["7#1"]


@pytest.mark.parametrize(
    ("name", "data", "options", "cause"),
    [
        ("keys.txt", b"a\nb,12.50\n", [], "line 2: ','"),
        ("keys.txt", b'a\n"b"\n', [], "line 2: '\"'"),
        ("keys.txt", b"a\n\xe9", [], "line 2: this is not utf-8"),
        ("keys.txt", b"1001.0", [], "line 1: '1001.0' may be"),
        *[("keys.csv", b"id;sum\n%s;1" % key, ["--column=id"], "may be") for key in (b"1,001", b"1.2E+11", b'" A-1"')],
        ("keys.txt", b"\n\n", [], "no keys"),
        ("keys.txt", b"a", ["--column=id"], "needs a table"),
        ("keys.txt", b"a", ["--encoding=nope"], "is unknown"),
        ("keys.txt", b"a", ["--encoding=hex"], "is unknown"),
        ("keys.csv", b"id\na", [], "--column"),
        ("keys.csv", b"order,sum\na,1", ["--column=id"], "id"),
        ("keys.csv", b"id,sum\na,1\n,2", ["--column=id"], "line 3: id must be"),
        ("keys.jsonl", b'{"id": "a"}\n{"id": 1.0}', ["--column=id"], "line 2: id must be"),
    ],
)
def test_a_file_that_could_be_misread_marks_nothing(refunds, name, data, options, cause):
    assert cause in refusal(refunds.done(name, data, *options))
    assert "There is no ledger" in refusal(refunds("show", "a"))


def test_the_commands_need_the_workers_key(refunds, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", Fernet.generate_key().decode())
    refunds.done("keys.txt", b"a")
    assert '"earlier"' in refunds("show", "a").stdout
    monkeypatch.delenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS")
    for verb in "show", "allow", "erase":
        assert "encryption_keys is not set" in refusal(refunds(verb, "a"))


@pytest.mark.usefixtures("either_way")
def test_show_says_who_paid_settle_reaches_the_ledger_and_reset_leaves_it(airflow, refunds):
    fails(refunds.task("a", "lost"), UnknownOutcome)
    fails(local := refunds.task("a", "lost"), UnknownOutcome)
    task = copy_to_airflow(airflow, local.store.values)
    shown = on(task, "show").stdout
    assert re.findall(r"(from \w+) .* paid for by run run-1 of claims", shown) == ["from cache", "from ledger"]
    assert "The ledger had 1 answer that run run-1 of claims paid for." in shown
    data = json.loads(on(task, "show", "--json").stdout)
    assert [call["status"] for call in data["tries"][0]["calls"]] == ["from_cache", "from_ledger", "unknown"]
    assert (data["totals"]["sent"], data["tries"][0]["calls"][1]["paid_by"]["run"]) == (0, "run-1")

    (mark := refunds.folder / "ledger" / "ledger.json").rename(aside := refunds.folder / "aside")
    settle = "settle", unknown_call(task), "--answer", "by hand"
    assert re.search("Nothing is settled.*There is no ledger", refusal(on(task, *settle)))
    aside.rename(mark)
    assert "Clear the task" in on(task, *settle).stdout
    assert "settled with an answer by admin" in refunds("show", "lost").stdout

    printed = on(task, "reset", "--yes").stdout
    assert f"It leaves the ledger alone ({refunds.path})" in printed
    assert "will happen again" not in printed
    assert (refunds.task("a", "lost").run(), refunds.ticket.prompts) == (["a#1", "by hand"], ["a", "lost"])
