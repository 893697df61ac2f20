"""The run page in Chromium, against a real API server."""

import asyncio
import re
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.journal import format
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.testing.fake_agent import FakeAgent
from tests.plugin.browsing import alone, button, framed, rows
from tests.support.recorded import copy_to_airflow, outage, stopped_on_a_ticket, stored_in
from tests.support.stand_ins import AgentCoreServer
from tests.support.tries import Task

MARKUP = '<script>window.ran = 1</script><img src="x" onerror="window.ran = 1">'


@pytest.fixture
def agents(airflow):
    """The analyst holds claim 3 until ``go`` is set. The ticket agent opens its ticket, then crashes."""
    go = threading.Event()

    async def analyse(prompt):
        while "3" in prompt and not go.is_set():
            await asyncio.sleep(0.05)
        return f"Unusual: {prompt}"

    async def open_ticket(prompt):
        raise RuntimeError("crashed after opening T-1")

    servers = {"ask_analyst": AgentCoreServer(analyse), "open_ticket": AgentCoreServer(open_ticket)}
    with ExitStack() as stack:
        for name, server in servers.items():
            airflow.add_connection(f"run_page_{name}", **server.connection(stack.enter_context(serve(server.app))))
        stack.callback(go.set)
        yield go, *servers.values()


@pytest.fixture(scope="module")
def stopped(airflow):
    """Stopped on an unknown outcome, with markup in a prompt, an answer and the script, and an odd run id."""
    task, _ = stopped_on_a_ticket(f"found = await ask({MARKUP!r})\nawait open_ticket(found)", finding=MARKUP)
    return copy_to_airflow(airflow, task.store.values, run_id="odd+run:2~0.1")


def test_an_unknown_outcome_is_found_settled_and_cleared_and_the_ticket_is_opened_once(airflow, agents, tab):
    go, analyst, tickets = agents
    task = airflow.api.trigger("run_page").task("review")
    page = tab()
    page.goto(airflow.url)
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(airflow.passwords["admin"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Dags").first).to_be_visible()
    page.goto(task.page)
    page.get_by_role("link", name="Agent calls").click()
    run = page.frame_locator('iframe[title="Agent calls"]')

    expect(rows(run)).to_contain_text(["Sent", "Sent", "In flight"], timeout=90_000)
    expect(button(run, "Reset journal")).to_be_disabled()
    with page.expect_response(lambda response: "since=" in response.url and response.status == 204):
        pass  # While nothing changes, a poll gets no data.
    go.set()
    expect(run.locator("h1:visible")).to_have_text("The outcome of 1 call is unknown")
    expect(rows(run)).to_contain_text(["Sent", "Sent", "Sent", "Unknown"])
    expect(run.locator("#unknown")).to_contain_text("Unusual: Is claim 2 unusual?")
    expect(run.locator(".failing")).to_contain_text("open_ticket(findings[1]")

    task.wait("failed")
    button(run, "It happened").click()
    run.get_by_label("The answer that the script gets").fill("THE ANSWER")
    button(run, "Record answer").click()
    expect(run.locator("dialog")).to_contain_text("is a placeholder")
    run.get_by_label("The answer that the script gets").fill("T-1")
    button(run, "Record answer").click()
    expect(run.locator("h1:visible")).to_have_text("Every call is settled")
    expect(run.locator("#verdict")).to_contain_text("replays 4 calls and sends none again")

    button(page, "to clear").click()
    button(page, "Confirm").click()
    expect(run.locator("h1:visible")).to_have_text("Try 2 succeeded", timeout=90_000)
    expect(rows(run)).to_contain_text(["Replayed"] * 4)
    expect(run.locator("#totals")).to_contain_text("Replay saved4 calls")
    task.wait("success")
    assert (task.xcom(), len(tickets.prompts), len(analyst.prompts)) == ({"ticket": "T-1"}, 1, 3)

    button(run, "Try 1").click()
    rows(run).filter(has_text="Settled").click()
    expect(run.locator("#details")).to_contain_text("Answered by admin")
    expect(run.locator("#details")).to_contain_text(re.compile(r"Request id[0-9a-f-]{36}"))


def test_markup_stays_text_and_nothing_comes_from_elsewhere(airflow, stopped, tab):
    page, requested = tab(airflow.api), []
    page.on("request", lambda request: requested.append(request.url))
    rows(alone(page, stopped)).first.click()
    expect(page.locator("#details pre")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("#unknown pre")).to_have_text(MARKUP)
    expect(page.locator("#scripts")).to_contain_text(MARKUP)
    assert page.evaluate("[window.ran, document.querySelectorAll('body script, img').length]") == [None, 0]
    assert [url for url in requested if not url.startswith(f"{airflow.url}/managed-agents/")] == []


def test_a_viewer_is_told_why_the_buttons_are_off(airflow, stopped, tab):
    page = alone(tab(airflow.client("viewer")), stopped)
    for name in "It happened", "It did not happen", "Reset journal":
        expect(button(page, name)).to_be_disabled()
    expect(page.locator("#unknown")).to_contain_text("Your user may not settle")


def test_another_sites_page_can_neither_reset_nor_frame(airflow, stopped, tab):
    page = alone(tab(airflow.api), stopped)
    expect(page.locator("#unknown")).to_be_visible()
    address, path = page.url, "/managed-agents/api/dags/run_page_blank/runs/odd+run:2~0.1/tasks/review"
    body = {"version": airflow.api.send("GET", path).json()["version"]}
    before = stored_in(stopped)
    other = page.context.new_page()
    # Another port of one host: the browser sends Airflow's cookie along.
    with serve(HTMLResponse(f'<iframe src="{address}"></iframe>')) as port:
        other.goto(f"http://127.0.0.1:{port}/")
        with other.expect_response(lambda response: response.request.method == "POST") as reply:
            other.evaluate(
                """async ([url, body]) => {
                    const post = {method: "POST", credentials: "include", body: new Blob([JSON.stringify(body)])};
                    await fetch(url, {...post, mode: "no-cors"}).catch(() => {});
                    const headers = {"Content-Type": "application/json", "X-Requested-With": "managed-agents"};
                    await fetch(url, {...post, headers}).catch(() => {});
                }""",
                [f"{airflow.url}{path}/reset", body],
            )
        assert other.frames[1].locator("#record").count() == 0
    assert (reply.value.status, stored_in(stopped)) == (403, before)


def test_resend_and_reset_by_keyboard_alone(airflow, tab):
    task = copy_to_airflow(airflow, stopped_on_a_ticket()[0].store.values)
    page = alone(tab(airflow.api), task)

    def go_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reached {target}")

    def press(name):
        go_to(button(page, name))
        page.keyboard.press("Enter")

    go_to(page.locator("#calls"))
    page.keyboard.press("ArrowDown")
    expect(page.locator("#details h2")).to_have_text("Call 1, of ask")
    page.keyboard.press("Escape")
    expect(page.locator("#details")).to_be_hidden()
    press("It did not happen")
    press("Allow one more send")
    expect(page.locator("#verdict")).to_contain_text("replays 1 call and sends 1 again")

    press("Reset journal…")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    assert stored_in(task)
    press("Reset journal…")
    press(re.compile("^Reset journal$"))
    expect(page.locator("#empty")).to_contain_text("The journal is reset")
    assert stored_in(task) == {}


def test_one_failure_is_found_among_10_000_calls_with_few_rows_drawn(airflow, tab):
    agent = FakeAgent("ask", lambda prompt: outage() if prompt == "claim 7000" else "ok", replayable=True)
    script = 'import asyncio\nawait asyncio.gather(*[ask(f"claim {n}") for n in range(1, 10_001)])'
    task = Task(script, [agent], max_calls=10_000, max_concurrency=500)
    with pytest.raises(TransientAgentError):
        task.run()
    page = alone(tab(airflow.api), copy_to_airflow(airflow, task.store.values))
    expect(page.locator("#verdict")).to_contain_text("replays 9,999 calls and sends 1 again")
    button(page, "Show the call that failed").click()
    expect(page.locator("#details h2")).to_have_text("Call 7000, of ask")
    expect(rows(page).filter(has_text="503")).to_be_in_viewport()
    assert rows(page).count() < 60
    page.keyboard.press("End")
    expect(rows(page).last).to_contain_text("claim 10000")

    button(page, "Failed 1").click()
    expect(rows(page)).to_contain_text(["503"])
    button(page, "All 10,000").click()
    page.keyboard.press("/")
    page.keyboard.type("CLAIM 123")
    expect(page.locator("#count")).to_have_text("11 of 10,000 calls")


def test_each_script_of_a_run_is_shown_and_calls_filter_by_agent(airflow, tab):
    def attempt(number, tool, source, **ending):
        call = {"call": f"{number}.0", "number": number, "tool": tool}
        return [
            ev.ScriptStarted(scope="1", source=source, filename=f"script {number}"),
            ev.CallStarted(**call, scope="1", line=1),
            ev.CallAnswered(**call, input_tokens=1000, output_tokens=200),
            ev.ScriptEnded(scope="1", **ending),
        ]

    events = [
        ev.RunStarted(journal_id="j", durable=False, resumed=False, try_number=1, max_tries=0),
        *attempt(1, "ask", "await ask('x')\nmistake", outcome="raised", line=2),
        *attempt(2, "look", "await look('y')", outcome="returned"),
        ev.RunEnded(outcome="succeeded"),
    ]
    task = copy_to_airflow(airflow, {"managed-agents/try-1/0": format.encode(events, durable=False)[0]})
    page = alone(tab(airflow.api), task)
    expect(page.locator("#totals")).to_contain_text("2,400")
    page.get_by_text("Script 1 of 2").click()
    expect(page.locator(".failing:visible")).to_have_text("mistake")
    page.get_by_label("Filter by agent").select_option("look")
    rows(page).click()
    expect(page.locator(".called")).to_have_text("await look('y')")
    expect(page.locator("#details")).to_contain_text("stored only when the task has durable=True")


@pytest.mark.parametrize(
    ("value", "said"), [({"__airflow_state_ref__": "s3://b/1"}, "state_store_backend"), (7, "try-1/0 is damaged")]
)
def test_a_record_that_cannot_be_read_says_why(airflow, tab, value, said):
    page = alone(tab(airflow.api), copy_to_airflow(airflow, {"managed-agents/try-1/0": value}))
    expect(page.get_by_text(said)).to_be_visible()


def test_a_mapped_task_under_a_path_prefix_follows_airflows_theme(airflow, prefixed, tab):
    run = airflow.api.trigger("run_page_mapped")
    assert run.wait() == "success"
    admin = prefixed["admin"]
    page = tab(admin, color_scheme="light")
    frame = framed(page, run.task("each", 1).page.replace(airflow.url, admin.url))
    expect(rows(frame)).to_contain_text(["south"])
    expect(frame.locator("html")).to_have_css("color-scheme", "light")
    # As when another tab changes the theme. The system's preference stays light.
    page.evaluate("dispatchEvent(new StorageEvent('storage', {key: 'theme', newValue: 'dark'}))")
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    expect(alone(tab(airflow.api), run.task("each")).locator("#empty")).to_contain_text("This task is mapped")
