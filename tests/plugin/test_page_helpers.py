"""The page and ``show`` place a decorated function's helpers where they are in the Dag file."""

from pathlib import Path

from playwright.sync_api import expect

from tests.cli.test_journal_commands import on
from tests.plugin.browsing import alone, rows

FAILING = "return len(answer) / SHARES"
LINE = (Path(__file__).parents[1] / "dags" / "value_cases.py").read_text().split("\n").index(f"    {FAILING}") + 1


def test_a_helpers_lines(airflow, tab):
    task = airflow.api.trigger("helper_fails").task("review")
    task.wait("failed")
    page = alone(tab(airflow.api), task)
    expect(page.locator(".failing")).to_have_text(FAILING)
    expect(page.locator(".failing")).to_have_attribute("data-line", str(LINE))
    expect(page.locator("#scripts summary")).to_contain_text(f"raised an exception at line {LINE}")
    rows(page).first.click()
    expect(page.locator("#details")).to_contain_text(f"{LINE - 1} of value_cases.py")

    assert f"value_cases.py, line {LINE}: {FAILING}" in on(task, "show").output
