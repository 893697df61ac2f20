"""A deferred task on the run page, in Chromium."""

import re

from playwright.sync_api import expect

from airflow_managed_agents.plugin import payload
from airflow_managed_agents.testing import FakeAgent
from tests.plugin.browsing import alone, button, rows
from tests.support.recorded import BATCH, ThreadedTask, copy_to_airflow, seen


def test_it_says_what_the_task_waits_for_and_what_is_left_once_it_is_marked(airflow, tab):
    ask = FakeAgent("ask", delay=lambda prompt: int(prompt), remote=True, replayable=True, timeout=7200)
    local = ThreadedTask(BATCH, [ask], deferrable=True)
    local.run({"prompts": ["1", "3000", "3600"]})

    # The blank task is never in the state ``deferred``, so the page is given the server's reply for one that is.
    page, overview = tab(airflow.api), payload.overview(seen(local, "deferred"), None, 0)
    reply = {"version": "1", "now": overview["shown"]["ended_at"] + 600, "may": {"reset": True}, **overview}
    page.route(re.compile("/managed-agents/api/"), lambda route: route.fulfill(json=reply))
    page.goto(f"{airflow.url}/managed-agents/?dag=d&run=r&task=t")
    expect(page.locator("#verdict")).to_contain_text(re.compile("is deferred.*2 remote runs.*when a timeout is up"))
    expect(rows(page)).to_contain_text(["Sent", *[re.compile("Waiting.*For its remote run")] * 2])
    expect(button(page, "Reset journal")).to_be_disabled()

    page = alone(tab(airflow.api), copy_to_airflow(airflow, local.store.values))
    left = "2 remote runs may still be going. To stop them: managed-agents cancel --dag=run_page_blank"
    expect(page.locator("#verdict")).to_contain_text(re.compile(f"was stopped.*never woke.*{left}"))
    rows(page).last.click()
    expect(page.locator("#details")).to_contain_text(re.compile("Was in flight.*Remote run"))
