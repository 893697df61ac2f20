"""Each example Dag, in real Airflow, against the loopback servers."""

import asyncio
import json
import re
from collections import Counter
from contextlib import ExitStack

import pyarrow.parquet
import pytest

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.demo.claims import Analyst, TicketDesk
from airflow_managed_agents.replay import events as ev
from tests.support import a2a_agent, foundry, vertex
from tests.support.stand_ins import ARN, AgentCoreServer, CortexServer


@pytest.fixture
def connect(airflow):
    """Serve an app, and point a connection at it. Returns the port."""
    with ExitStack() as servers:

        def connect(conn_id, server, app=None):
            authority = airflow.authority if isinstance(server, CortexServer) else None
            port = servers.enter_context(serve(app or server.app, authority=authority))
            airflow.add_connection(conn_id, **server.connection(port))
            return port

        yield connect


@pytest.fixture
def runtimes(airflow, connect):
    """Put AgentCore agents behind ``aws_default``, each with its ARN in the variable of its name."""

    def runtimes(**agents):
        servers = {name: AgentCoreServer(respond) for name, respond in agents.items()}
        for name in servers:
            airflow.add_variable(name, ARN.replace("demo", name))

        async def app(scope, receive, send):
            if scope["type"] == "http":
                await servers[re.search(r"runtime/(\w+)-", scope["path"])[1]].app(scope, receive, send)

        connect("aws_default", AgentCoreServer, app)
        return servers

    return runtimes


def answers(text):
    async def respond(prompt):
        return text

    return respond


async def brackets(prompt):
    return f"<{prompt}>"


def test_fraud_tickets_retries_an_outage_and_pays_only_for_that_call(airflow, connect, runtimes):
    analyst, desk = Analyst(), TicketDesk()
    connect("snowflake_default", cortex := CortexServer(analyst))
    runtimes(ticket_agent=desk)
    cortex.fail_next(503)

    task = airflow.api.trigger("fraud_tickets").task("review")

    assert task.wait("success")["try_number"] == 2
    assert sorted(analyst.started) == ["C-101", "C-103", "C-105", "C-106"]
    assert sorted(desk.tickets.values()) == ["C-103", "C-106"]
    ticket_of = {claim: number for number, claim in desk.tickets.items()}
    assert task.xcom() == [
        {"claim": "C-101", "ticket": None},
        {"claim": "C-103", "ticket": ticket_of["C-103"]},
        {"claim": "C-105", "skipped": "needs_input: C-105 has no amount on file. What was paid?"},
        {"claim": "C-106", "ticket": ticket_of["C-106"]},
    ]


def test_feedback_digest_feeds_the_summaries_to_the_last_call(airflow, runtimes):
    writer = runtimes(writer_agent=brackets)["writer_agent"]

    run = airflow.api.trigger("feedback_digest")

    assert run.task("digest").wait("success")["try_number"] == 1
    summaries = "\n".join(f"<Summarize: {review}>" for review in run.task("fetch_reviews").xcom())
    assert run.task("digest").xcom() == f"<Name the main themes:\n{summaries}>"
    assert writer.requests == 4


def test_regional_reports_runs_the_script_file_for_each_region(airflow, connect):
    connect("snowflake_default", cortex := CortexServer(brackets))

    run = airflow.api.trigger("regional_reports")

    for index, (region, products) in enumerate([("north", ["home", "motor"]), ("south", ["travel"])]):
        run.task("report", index).wait("success")
        trends = {product: f"<How did {product} claims change in the {region}?>" for product in products}
        assert run.task("report", index).xcom() == {"region": region, "trends": trends}
    assert len(cortex.prompts) == 3


@pytest.mark.parametrize(("fraud_vote", "decision"), [("approve", "approve"), ("deny", "ask a person")])
def test_refund_vote_counts_an_improper_ballot_as_an_abstention(airflow, runtimes, fraud_vote, decision):
    panel = runtimes(
        policy_agent=answers('{"vote": "approve"}'),
        fraud_agent=answers(json.dumps({"vote": fraud_vote})),
        service_agent=answers("It depends."),
    )

    task = airflow.api.trigger("refund_vote", {"request": "Refund $5."}).task("decide")

    task.wait("success")
    assert task.xcom() == {"decision": decision, "votes": ["approve", fraud_vote, "abstain"]}
    assert [["Refund $5." in prompt for prompt in judge.prompts] for judge in panel.values()] == [[True]] * 3


def test_ticket_labels_writes_a_table_and_its_failed_rows(airflow, runtimes, tmp_path):
    async def classify(prompt):
        return "No idea." if "???" in prompt else json.dumps({"topic": "billing", "urgent": "twice" in prompt})

    classifier = runtimes(classifier_agent=classify)["classifier_agent"]
    airflow.add_variable("lake", tmp_path.as_uri())
    (day := tmp_path / "tickets" / "2030-03-04").mkdir(parents=True)
    (day / "a.csv").write_text("ID;Text\n1;Charged twice\n2;\nthree;Hello\n")
    (day / "b.csv").write_text("id,text\n4,???\n5,Send the invoice\n")

    task = airflow.api.trigger("ticket_labels").task("label")

    assert task.wait("success")["try_number"] == 1
    assert [task.xcom()[count] for count in ("rows", "succeeded", "skipped", "failed")] == [5, 2, 1, 2]
    assert pyarrow.parquet.read_table(tmp_path / "labels" / "2030-03-04.parquet").to_pylist() == [
        {"id": 1, "topic": "billing", "urgent": True},
        {"id": 5, "topic": "billing", "urgent": False},
    ]
    failed = (tmp_path / "failed" / "2030-03-04.jsonl").read_text().splitlines()
    assert [line.get("id") or line["ID"] for line in map(json.loads, failed)] == ["three", "4"]
    assert classifier.requests == 3


def test_nightly_refunds_pays_for_new_tickets_and_refunds_each_order_once(airflow, runtimes, tmp_path):
    async def judge(prompt):
        return json.dumps("broken" in prompt)

    servers = runtimes(judge_agent=judge, refund_agent=brackets)
    airflow.add_variable("lake", tmp_path.as_uri())
    for tickets in ["1,It is broken", "2,Thanks"], ["2,Thanks", "3,Mine is broken", "1,It is still broken"]:
        (tmp_path / "open_tickets.csv").write_text("\n".join(["order,text", *tickets]))
        (task := airflow.api.trigger("nightly_refunds").task("settle")).wait("success")

    assert (task.xcom()["succeeded"], servers["judge_agent"].requests) == (2, 4)
    assert servers["refund_agent"].prompts == ["Refund order 1.", "Refund order 3."]


def test_deep_research_keeps_its_worker_when_the_answers_are_quick(airflow, connect):
    connect("snowflake_default", cortex := CortexServer(brackets))

    task = airflow.api.trigger("deep_research").task("compare")

    assert task.wait("success")["try_number"] == 1
    reports = [f"<How is the market in {market} changing?>" for market in ("Brazil", "Japan", "Poland")]
    assert task.xcom() == "<Which market should we enter first?\n" + "\n".join(reports) + ">"
    assert cortex.run_requests == 4


class Vetting:
    """
    The agents of ``supplier_vetting``. Until ``holding`` is cleared they bring the run to this point: Acme is
    done, all research on Globex is in flight, and so is the verdict on Initech.
    """

    def __init__(self):
        self.holding, self.held = True, 0
        #: How often each agent started each step for each supplier.
        self.started = Counter()

    def agent(self, name):
        async def respond(prompt):
            step, supplier = prompt.split()[0], re.search("Acme|Globex|Initech", prompt)[0]
            self.started[name, step, supplier] += 1
            # Acme goes first, so that it is the one to meet the outage.
            while supplier != "Acme" and not self.started["standby", "Research", "Acme"]:
                await asyncio.sleep(0.02)
            self.held += (slow := (step, supplier) in [("Research", "Globex"), ("Give", "Initech")])
            while slow and self.holding:
                await asyncio.sleep(0.02)
            return f"{name} on {supplier}"

        return respond


def test_supplier_vetting_survives_a_kill_across_five_vendors(airflow, connect, runtimes):
    vetting = Vetting()
    lead = runtimes(lead_agent=vetting.agent("lead"), standby_news_agent=vetting.agent("standby"))["lead_agent"]
    connect("snowflake_default", CortexServer(vetting.agent("cortex")))
    connect("sanctions_agent", a2a_agent.A2AServer(vetting.agent("a2a")))
    airflow.foundry.respond = vetting.agent("foundry")
    airflow.add_variable("contracts_agent", foundry.AGENT_NAME)
    engine = vertex.VertexServer(vetting.agent("vertex"))
    arguments = engine.arguments(connect("google_cloud_default", engine))
    airflow.add_variable("gcp_project", arguments["project_id"])
    airflow.add_variable("news_agent", arguments["agent_engine_id"])
    airflow.add_variable("vertex_endpoint", arguments["api_endpoint"])
    engine.script(vertex.error_reply(503, "UNAVAILABLE"))

    task = airflow.api.trigger("supplier_vetting").task("vet")
    pid = task.wait("running")["pid"]

    def is_at_rest():
        stored = Counter(map(type, task.journal(1))) if vetting.held == 5 else {}
        return (stored.get(ev.CallAnswered), stored.get(ev.RemoteRunStarted)) == (12, 9)

    def is_on_its_first_try():
        now = task.get()
        assert (now["state"], now["try_number"]) == ("running", 1), "\n".join(task.log(1))

    wait_until(is_at_rest, "five calls in flight, and the rest stored", timeout=90, check=is_on_its_first_try)
    airflow.kill(pid)
    vetting.holding = False

    assert task.wait("success")["try_number"] == 2
    news = {"Acme": "standby", "Globex": "vertex", "Initech": "vertex"}
    researchers = {supplier: ["cortex", "foundry", "a2a", news[supplier]] for supplier in news}
    assert task.xcom() == [
        {
            "supplier": supplier,
            "findings": [f"{name} on {supplier}" for name in names],
            "verdict": f"lead on {supplier}",
        }
        for supplier, names in researchers.items()
    ]
    once = [(name, "Research", supplier) for supplier, names in researchers.items() for name in names]
    once += [("lead", step, supplier) for supplier in news for step in ("What", "Give")]
    # Vertex and AgentCore name no run to collect, and a conversation that lost a turn starts over.
    again = [("vertex", "Research", "Globex"), ("lead", "What", "Initech"), ("lead", "Give", "Initech")]
    assert vetting.started == Counter(once + again)

    def sessions(supplier):
        return [session for prompt, session in zip(lead.prompts, lead.sessions, strict=True) if supplier in prompt]

    assert len(set(sessions("Globex"))) == 1
    first, lost, restarted, last = sessions("Initech")
    assert first == lost != restarted == last
