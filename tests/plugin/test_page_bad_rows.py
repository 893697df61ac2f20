"""Giving up on calls from the run page, and what it shows of resends, probes and a try's pace, in Chromium."""

import json
import re

from playwright.sync_api import expect

from airflow_managed_agents.plugin import payload
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.engine.cast import fails
from tests.plugin.browsing import alone, button, rows
from tests.support.recorded import (
    BATCH,
    ThreadedTask,
    copy_to_airflow,
    outage,
    paced_until_killed,
    seen,
    stored_in,
    with_bad_rows,
)

MARKUP = '<img src="x" onerror="window.ran = 1">'


def test_the_rows_that_a_filter_shows_are_given_up_together_and_one_is_sent_after_all(airflow, tab):
    local, _ = with_bad_rows(prompts := ["a", "bad north 1", "b", f"bad north {MARKUP}", "bad south"])
    page = alone(tab(airflow.api), task := copy_to_airflow(airflow, local.store.values))
    button(page, "Select 3 calls").click()
    page.get_by_label("Search calls").fill("north")
    button(page, "Give up on 2 calls").click()
    expect(page.locator("dialog pre")).to_have_text(f"#2 ask: bad north 1 #4 ask: bad north {MARKUP}")
    expect(page.locator("dialog")).to_contain_text("gets AgentFailed for each, which it must catch")
    button(page.locator("dialog"), "Give up").click()
    expect(page.locator("h1:visible")).to_have_text("2 calls are given up")
    expect(rows(page)).to_contain_text(["Given up"] * 2)
    (entry,) = airflow.api.call(
        "GET", "/eventLogs", params={"run_id": task.run.run_id, "event": "managed_agents_settle"}
    )["event_logs"]
    assert len(json.loads(entry["extra"])["calls"]) == 2

    rows(page).first.click()
    expect(page.locator("#details")).to_contain_text("Given up by admin")
    button(page, "Send after all").click()
    button(page, "Allow one more send").click()
    expect(page.locator("h1:visible")).to_have_text("1 call is given up")
    local.store.values = {key: entry["value"] for key, entry in stored_in(task).items()}
    local.toolsets = [ask := FakeAgent("ask", replayable=True)]
    assert local.run({"prompts": prompts})[3] == "gave_up"
    assert sorted(ask.prompts) == ["bad north 1", "bad south"]


def test_unknown_outcomes_are_ticked_by_keyboard_and_mouse_and_given_up_with_a_warning(airflow, tab):
    local = ThreadedTask(BATCH, [FakeAgent("ask", by_prompt={"bad": outage()}, at_most_once=True)])
    fails(local, UnknownOutcome, {"prompts": ["bad 1", "a", "bad 2", "bad 3", "bad 4"]})
    page = alone(tab(airflow.api), copy_to_airflow(airflow, local.store.values))
    expect(button(page.locator("#unknown"), "Give up")).to_have_count(4)
    page.locator("#calls").focus()
    for key in "ArrowDown", "Space", "ArrowDown", "Space":
        page.keyboard.press(key)
    expect(page.locator("#ticked")).to_contain_text("1 selected")
    rows(page).nth(3).locator(".tick").click(modifiers=["Shift"])
    expect(page.locator("#calls [aria-checked=true]")).to_contain_text(["bad 1", "bad 2", "bad 3"])
    button(page, "Give up on 3 calls").press("Enter")
    expect(page.locator("dialog")).to_contain_text("The outcome of 3 of them is unknown")
    button(page.locator("dialog"), "Give up").press("Enter")
    expect(page.locator("h1:visible")).to_have_text("The outcome of 1 call is unknown")
    expect(page.locator("#calls [aria-checked=true]")).to_have_count(0)


def test_each_send_is_listed_and_a_probe_offers_nothing(airflow, tab):
    ask = FakeAgent("ask", by_prompt={"bad": outage()}, delay=1, replayable=True)
    (local := ThreadedTask(BATCH, [ask], call_retries=2, give_up_after=3)).run({"prompts": ["a", "bad"]})
    page = alone(tab(airflow.api), copy_to_airflow(airflow, local.store.values))
    expect(rows(page)).to_contain_text(["Sent", re.compile("Given up.*3 sends"), "Probe", "Probe", "Probe"])
    expect(page.locator("#agents thead")).to_contain_text("ResentGiven up")
    expect(page.locator("#verdict")).to_contain_text("caught 1 rejected or failed call")
    rows(page).nth(1).click()
    expect(page.locator("#details li")).to_contain_text(["503 from the gateway"] * 2)
    rows(page).last.click()
    expect(page.locator("#details")).to_contain_text("no call of the script")
    expect(page.locator("#details button")).to_have_text(["Close"])


def test_the_pace_of_a_running_try_is_shown(airflow, tab):
    """The blank task is never in the state ``running``, so the page is given the server's reply for one that is."""
    local, page = paced_until_killed(), tab(airflow.api)
    reply = {"version": "1", "now": 0, "may": {}, **payload.overview(seen(local, "running"), None, 0)}
    page.route(re.compile("/managed-agents/api/"), lambda route: route.fulfill(json=reply))
    page.goto(f"{airflow.url}/managed-agents/?dag=d&run=r&task=t")
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"Pace: .* of requests refused. About .* left"))
