"""What the run page says, in Chromium, of runs that were killed, edited, held or cut short."""

import json

import pytest
from playwright.sync_api import expect

from airflow_managed_agents.exceptions import AgentRejected
from airflow_managed_agents.journal import format
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.toolsets.parts import Parts
from airflow_managed_agents.workflow.errors import ReplayError, ScriptError
from tests.engine.cast import FAN_OUT, NEVER, Chat, agent, desk, fails
from tests.plugin.browsing import alone, button, rows
from tests.support.folder_backend import path_of
from tests.support.recorded import ThreadedTask, copy_to_airflow, stopped_on_a_ticket
from tests.support.tries import Killed, Task

OPENING = "You review insurance claims for our northern region. Say whether this one is unusual, and give your reason. "
TOLERANT = """\
import asyncio
async def one(prompt):
    try:
        return await ask_the_northern_claims_analyst(prompt)
    except AgentRejected:
        return None
await asyncio.gather(*[one(prompt) for prompt in prompts])
"""


@pytest.fixture
def opened(airflow, tab):
    return lambda task: alone(tab(airflow.api), copy_to_airflow(airflow, task.store.values))


def test_a_reattached_call_is_counted_once_and_shown_as_such(opened):
    task = ThreadedTask(FAN_OUT, [chat := Chat({"b": NEVER, "c": NEVER}, runs={})])
    with pytest.raises(Killed):
        task.run(inputs := {"prompts": list("abc")}, kill_when=lambda: len(chat.prompts) == 3)
    task.run(inputs)
    page = opened(task)
    expect(page.locator("#totals")).to_contain_text("Calls made3in 2 tries, 2 re-attached")
    expect(rows(page)).to_contain_text(["Replayed", "Re-attached", "Re-attached"])


def test_a_replayed_answer_shows_its_citations_and_is_found_by_them(opened):
    source = {"title": "<b>Policy</b>", "url": "https://docs.example/policy", "text": None}
    task = Task("await ask('a')", [agent(parts=Parts(citations=[source]))])
    task.run()
    task.run()
    page = opened(task)
    page.get_by_role("searchbox").fill("docs.example")
    rows(page).filter(has_text="Replayed").click()
    expect(page.locator("#details h3")).to_have_text(["Prompt", "Answer", "Citations"])
    expect(page.locator("#details pre").last).to_contain_text("<b>Policy</b>")


def test_a_reworded_call_has_a_card_with_both_prompts_and_the_only_release(opened):
    task = Task(FAN_OUT.replace("ask", "ticket"), [desk()])
    task.run({"prompts": ["A", "B", "C"]})
    fails(task, ReplayError, {"prompts": ["A", "B, please", "C"]})
    page = opened(task)
    expect(page.locator("#unknown pre")).to_have_text(["B", "B, please"])
    expect(rows(page)).to_contain_text(["Replayed", "Held", "Replayed"])
    rows(page).first.click()
    expect(page.locator("#details h2")).to_have_text("Call 1, of ticket")
    expect(button(page, "Release")).to_have_count(1)
    button(page, "Release").click()
    button(page.locator("dialog"), "Release").click()
    expect(page.locator("#verdict")).to_contain_text("It also sends 1 new at-most-once call")
    expect(page.locator("#unknown")).to_be_empty()


def test_a_scripts_own_error_leads_to_its_line_and_not_to_a_caught_rejection(opened):
    source = "try:\n    await ask('rude')\nexcept AgentRejected:\n    pass\ndict()['x']"
    fails(task := Task(source, [agent(faults={"rude": AgentRejected("no")})]), ScriptError)
    page = opened(task)
    button(page, "Show the failing line").click()
    expect(page.locator(".failing")).to_have_text("dict()['x']")
    expect(page.locator(".source")).to_be_focused()
    expect(button(page, "Show the call that failed")).to_have_count(0)


def test_a_run_past_max_failures_with_long_prompts_that_begin_alike(opened):
    prompts = [f"{OPENING}Claim {number} is for {'water ' * 40}damage in room {number}." for number in range(30)]
    refusals = dict.fromkeys(prompts[2:], AgentRejected("content_filter: no"))
    analyst = agent("ask_the_northern_claims_analyst", refusals, delay=0.2)
    fails(task := Task(TOLERANT, [analyst], max_failures=2, max_concurrency=1), AgentRejected, {"prompts": prompts})
    page = opened(task)
    expect(page.locator("#verdict")).to_contain_text(f"max_failures=2 allows. {30 - len(analyst.prompts)} calls were")
    expect(rows(page).first.get_by_title("ask_the_northern_claims_analyst")).to_be_visible()
    button(page, "Rejected").click()
    expect(rows(page)).to_contain_text(["Claim 2 ", "Claim 3 ", "Claim 4 "])
    expect(rows(page).first).to_contain_text("content_filter")
    page.get_by_label("Search calls").fill("IN ROOM 3.")
    expect(rows(page)).to_have_count(1)

    rows(page).click()
    page.locator("#details pre").last.select_text()
    with page.expect_response(lambda response: "/calls/" in response.url):
        page.evaluate("document.dispatchEvent(new Event('journal-changed'))")
    page.wait_for_timeout(200)
    assert page.evaluate("String(getSelection())") == prompts[3]
    button(page, "Close").focus()
    page.keyboard.press("Escape")
    expect(page.locator("#details")).to_be_hidden()


def test_a_settlement_is_shown_the_schema_and_must_fit_it(opened):
    page = opened(stopped_on_a_ticket(output_type=dict[str, int])[0])
    button(page, "It happened").click()
    expect(page.locator("dialog")).to_contain_text('"type": "integer"')
    page.get_by_label("The answer that the script gets").fill("T-1")
    button(page, "Record answer").click()
    expect(page.locator("dialog [role=alert]")).to_contain_text("That is not what open_ticket must answer")


def test_a_models_turns_have_a_row_and_a_wait_for_approval_is_explained(airflow, tab):
    events = [
        ev.RunStarted(journal_id="j", durable=False, resumed=False, try_number=1, max_tries=0),
        ev.ModelTurn(number=1, input_tokens=1000, output_tokens=234),
        ev.RunEnded(outcome="paused"),
    ]
    task = copy_to_airflow(airflow, {"managed-agents/try-1/0": format.encode(events, durable=False)[0]})
    page = alone(tab(airflow.api), task)
    expect(page.locator("#totals")).to_contain_text("Calls made0Tokens1,234")
    expect(page.locator("#agents tbody tr")).to_contain_text(["Model's turns"])
    expect(page.locator("#verdict")).to_contain_text("approved")


def test_a_journal_in_a_custom_backend_is_settled_and_reset(airflow, custom_backend, tab):
    task, tickets = stopped_on_a_ticket()
    for key, value in task.store.values.items():
        path_of(key).write_text(json.dumps(value))
    page = alone(tab(custom_backend), copy_to_airflow(airflow, {}), custom_backend.url)
    button(page, "It happened").click()
    page.get_by_label("The answer that the script gets").fill("T-1")
    button(page, "Record answer").click()
    expect(page.locator("h1:visible")).to_have_text("Every call is settled")
    task.store.values[key] = json.loads(path_of(key := "managed-agents/settle/0").read_text())
    assert (task.run(), len(tickets.prompts)) == ("T-1", 1)
    button(page, "Reset journal").click()
    button(page.locator("dialog"), "Reset journal").click()
    expect(page.locator("h1:visible")).to_have_text("The journal is reset")
    assert list(path_of("any").parent.iterdir()) == []
