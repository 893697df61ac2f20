"""Opens the run page, and finds things on it."""

from urllib.parse import urlencode


def alone(page, task, url=None):
    """Open the page without Airflow's UI around it, which is much quicker."""
    query = urlencode({"dag": task.run.dag_id, "run": task.run.run_id, "task": task.task_id})
    page.goto(f"{url or task.run.api.url}/managed-agents/?{query}")
    return page


def framed(page, address):
    page.goto(f"{address}/plugin/managed-agents")
    return page.frame_locator('iframe[title="Agent calls"]')


def button(where, name):
    return where.get_by_role("button", name=name)


def rows(where):
    return where.locator("#calls").get_by_role("option")
