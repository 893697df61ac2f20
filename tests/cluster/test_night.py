"""
The example Dag ``nightly_tickets`` on Celery workers, triggered twice at once while the cluster fails part by part.

A quiet night over the same tickets follows. Each test audits one promise against the agents' own records.
"""

import base64
import json
import re
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
from cryptography.fernet import Fernet

from tests.cluster.night.agents import Agents
from tests.cluster.night.audit import Audit
from tests.cluster.night.faults import Faults
from tests.cluster.night.runs import Runs
from tests.cluster.night.tickets import CHOKING, PRIVATE, TICKETS, as_csv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

EVERY_TICKET = [ticket for tickets in TICKETS for ticket in tickets]


@pytest.fixture(scope="module")
def agents(cluster):
    cluster.add_variable("lake", cluster.bucket.uri)
    for file, tickets in enumerate(TICKETS):
        cluster.bucket.put(f"tickets/{file}.csv", as_csv(tickets))
    with Agents(cluster) as agents:
        yield agents


@pytest.fixture(scope="module")
def night(cluster, agents):
    audit, faults = Audit(agents), Faults(cluster, agents)
    faults.strike(runs := Runs(cluster, agents, "night", "twin"))
    runs.finish()
    return audit.close(runs, faults.thawed)


@pytest.fixture(scope="module")
def next_night(cluster, agents, night):
    audit, runs = Audit(agents), Runs(cluster, agents, "next")
    runs.finish()
    return audit.close(runs)


def assert_each_row_once(audit):
    for task in audit.tasks:
        assert [row["id"] for row in task.results] == [ticket.id for ticket in task.tickets if ticket != CHOKING]
        assert [row["id"] for row in task.failures] == [ticket.id for ticket in task.tickets if ticket == CHOKING]
        assert all("gave_up" in str(row["_error"]) for row in task.failures)
        assert (task.counts["succeeded"], task.counts["failed"]) == (len(task.results), len(task.failures))


def outcomes(task, action):
    """The tickets of that kind, each with what its row in the results says."""
    by_id = {row["id"]: row["outcome"] for row in task.results}
    return [(ticket, by_id[ticket.id]) for ticket in task.tickets if ticket.action == action]


def test_the_night_was_a_bad_one(night):
    tries = [one for task in night.tasks for one in task.tries]
    assert sum(one["outcome"] == "interrupted" for one in tries) >= 2
    assert any(one["deferrals"]["count"] for one in tries)
    assert set(night.settled) == {"answer", "resend"}
    assert set(night.refused["classify"]) == {429, 500, 503}
    assert night.usage("research")["reattached"] > 0
    assert night.usage("refund")["from_ledger"] > 0


def test_every_row_is_in_the_results_or_the_failures_once(night, agents):
    assert_each_row_once(night)
    texts = {ticket.id: ticket.text for ticket in EVERY_TICKET}
    for row in (row for task in night.tasks for row in task.results):
        said = map(json.loads, agents.classifier.answers_to(texts[row["id"]]))
        assert {"action": row["action"], "draft": row["draft"]} in said


def test_no_refund_is_paid_twice(night):
    owed = {ticket.refund_prompt for ticket in EVERY_TICKET if ticket.action == "refund"}
    assert Counter(work.prompt for work in night.work["refund"]) == dict.fromkeys(owed, 1)
    receipts = {work.prompt: work.answer for work in night.work["refund"]}
    for task in night.tasks:
        for ticket, receipt in outcomes(task, "refund"):
            assert receipt == receipts[ticket.refund_prompt]


def test_no_stored_call_is_paid_again_through_kills_freezes_and_outages(night):
    for task in night.tasks:
        paid = Counter(call["call"] for call in task.paid_for("classify"))
        assert set(paid.values()) == {1}
    assert [work.prompt for work in night.unstored("classify") if not night.is_excused(work)] == []


def test_each_research_run_of_a_task_is_started_once_unless_a_kill_excuses_it(night, agents):
    reports = [(ticket.text, report) for task in night.tasks for ticket, report in outcomes(task, "research")]
    lost = night.unstored("research")
    assert sorted(reports) == sorted((work.prompt, work.answer) for work in night.work["research"] if work not in lost)
    for work in lost:
        # A run goes on for the whole night, so what counts is whether its start could be stored.
        assert night.is_excused(replace(work, ended=work.arrived)), work
    assert agents.cortex.cancelled == []


@pytest.mark.parametrize("tool", ["classify", "refund", "research"])
def test_the_usage_is_the_servers_count_less_what_was_never_stored(night, tool):
    usage, paid, refused = night.usage(tool), len(night.work[tool]), night.refused[tool]
    errors = refused[500] + refused[503]
    assert usage["answered"] == paid - len(night.unstored(tool))
    assert usage["answered"] <= usage["sent"] <= paid + errors
    assert usage["throttled"] <= refused[429]
    for task in night.tasks:
        shown = [one["account"].get(tool, {}) for one in task.tries]
        for count in "sent", "answered", "failed", "throttled", "replayed", "from_cache", "from_ledger", "reattached":
            assert task.usage["tools"][tool][count] == sum(account.get(count, 0) for account in shown), count


def test_the_usage_says_when_it_is_not_complete(night):
    killed = [task for task in night.tasks if any(one["outcome"] == "interrupted" for one in task.tries)]
    assert {task.usage["complete"] for task in killed} == {False}


def readings(data):
    """Some bytes, and all that base64 and zlib make of them."""
    yield data
    with suppress(zlib.error):
        yield zlib.decompressobj().decompress(data)
    for run in re.findall(rb"[\w+/-]{40,}", data):
        yield (decoded := base64.urlsafe_b64decode(run[: len(run) // 4 * 4]))
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(decoded)


def is_readable(data):
    return any(PRIVATE.encode() in reading for reading in readings(data))


def test_nothing_of_a_ticket_is_readable_in_the_database_the_bucket_or_the_logs(cluster, night):
    journals = cluster.bucket.objects("journals/")
    # The search does find what the key opens.
    tokens = [token for data in journals.values() for token in re.findall(rb"gAAAAA[\w=-]+", data)]
    assert any(is_readable(Fernet(cluster.key).decrypt(token)) for token in tokens)

    places = {
        "the database": {"dump": cluster.postgres.dump()},
        "the journals": journals,
        "the cache": cluster.bucket.objects("cache/"),
        "the ledger": cluster.bucket.objects("ledgers/"),
        "the logs": {str(path): path.read_bytes() for path in (cluster.home / "logs").rglob("*.log")},
    }
    for place, files in places.items():
        assert files, place
        assert [name for name, data in files.items() if is_readable(data) or PRIVATE in name] == [], place


def test_the_next_night_pays_for_no_refund_and_its_usage_is_exact(next_night, night):
    assert_each_row_once(next_night)
    assert [(len(task.tries), task.usage["complete"]) for task in next_night.tasks] == [(1, True)] * len(TICKETS)
    for task, earlier in zip(next_night.tasks, night.tasks, strict=False):
        assert outcomes(task, "refund") == outcomes(earlier, "refund")
    assert next_night.work["refund"] == []

    for tool, work in next_night.work.items():
        usage, refused = next_night.usage(tool), next_night.refused[tool]
        errors = refused[500] + refused[503]
        counted = [usage[count] for count in ("sent", "answered", "failed", "throttled")]
        assert counted == [len(work) + errors, len(work), errors, refused[429]], tool

    # An answer that came while the bucket was cut off, or just before a kill, may have missed the cache.
    asked_again = sum(len(task.paid_for("classify")) for task in next_night.tasks)
    assert next_night.usage("classify")["from_cache"] == len(EVERY_TICKET) - 1 - asked_again > len(EVERY_TICKET) * 0.75
