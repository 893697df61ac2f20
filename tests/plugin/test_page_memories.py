"""What came from a cache or a ledger on the run page, in Chromium."""

from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from airflow_managed_agents.exceptions import UnknownOutcome
from tests.cli.test_ledger_commands import Refunds
from tests.engine.cast import fails
from tests.plugin.browsing import alone, rows
from tests.support.recorded import copy_to_airflow


def test_it_says_where_each_answer_was_found_and_who_paid(airflow, tab, tmp_path):
    refunds = Refunds(tmp_path)
    tasks = [refunds.task("a", "lost") for _ in range(2)]
    with ThreadPoolExecutor(1) as pool:  # Playwright has an event loop on this thread.
        list(pool.map(lambda task: fails(task, UnknownOutcome), tasks))
    page = alone(tab(airflow.api), copy_to_airflow(airflow, tasks[1].store.values))
    expect(page.locator("#totals")).to_contain_text("Calls made01 more from a cache, 1 more from a ledger")
    expect(page.locator("#try-notes")).to_contain_text("The cache had 1 answer that run run-1 of claims paid for.")
    expect(page.locator("#agents thead")).to_contain_text("From cacheFrom ledger")
    expect(rows(page)).to_contain_text(["From cache", "From ledger", "Unknown"])
    for place, fact in enumerate(["The cachePaid for by", "The ledgerPaid for by", "The ledgerClaimed by"]):
        rows(page).nth(place).click()
        expect(page.locator("#details")).to_contain_text(f"{fact}Task review of claims, run run-1")
