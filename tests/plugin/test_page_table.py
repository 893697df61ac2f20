"""A table's rows on the run page, in Chromium."""

import json
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import Fail
from tests.engine.cast import fails
from tests.engine.table_cast import ask, tickets
from tests.plugin.browsing import alone, button, rows
from tests.support.recorded import copy_to_airflow
from tests.support.tries import TableTask

SCRIPT = """\
import asyncio
label = await ask(row["text"])
assert row["id"] != 4, "<b>odd</b>"
{"why": await asyncio.wait_for(ask(f"Why {label}?"), 30)}
"""


def test_a_failed_row_leads_to_its_line_and_its_calls(airflow, tab, tmp_path):
    (table := tmp_path / "tickets.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tickets(12)))
    agent = ask(by_prompt={"t9": [Fail.OUTAGE, "ok"]}, tokens=(2, 3), delay=lambda p: 99 if "(t7)" in p else 1)
    local = TableTask(SCRIPT, [agent], tmp_path, rows=table)
    with ThreadPoolExecutor(1) as pool:  # Playwright has an event loop on this thread.
        pool.submit(fails, local, TransientAgentError).result()
        pool.submit(local.run).result()
    page = alone(tab(airflow.api), copy_to_airflow(airflow, local.store.values))
    expect(page.locator("#verdict")).to_contain_text("12 rows: 10 succeeded, 0 skipped, 2 failed.")
    expect(page.locator("#totals")).to_contain_text("Replay saved20 calls")
    expect(page.locator("#unlisted")).to_contain_text("Replayed whole: 9 rows with 18 calls")

    button(page, "Try 1").click()
    expect(page.locator("#table h2")).to_contain_text("1 not finished")
    odd, slow = (page.locator("#table tbody tr").nth(place) for place in range(2))
    expect(odd).to_contain_text("tickets.jsonl")
    expect(odd).to_contain_text("AssertionError: <b>odd</b>")
    button(odd, "Line 3").click()
    expect(page.locator(".source .called")).to_contain_text("assert")
    button(slow, "2 calls").click()
    expect(rows(page)).to_contain_text(["SentaskRow 8", "CancelledaskRow 8"])
    expect(page.locator("#details")).to_contain_text("A timeout in the script was up")
    page.get_by_label("Filter by row").fill("10")
    expect(rows(page)).to_have_count(1)
    expect(rows(page)).to_contain_text("Failed")
