"""
Writes a release's journals, what its ``show --json`` prints for them, and its public surface.

    python -m tests.release.record

Run it only against the release that a fixture is named for, and never write a fixture anew: a fixture stands for the
journals that users of that release have stored. If a test in this folder fails, mend the provider.

To freeze another release, add its version and commit to ``RELEASES`` in cases.py, and run this with that commit's
``src``. It refuses any other source, and leaves alone each file that exists.
"""

import tests.conftest  # noqa: F401  # Keeps this on loopback and out of the user's own Airflow.

# isort: split
import asyncio
import json
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from pydantic_ai.exceptions import ModelHTTPError

import airflow_managed_agents
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import Fail
from airflow_managed_agents.workflow.errors import ReplayError, UnknownOutcome
from tests.release import surface
from tests.release.cases import CASES, RELEASES, Task, fixture_path, pinned_path
from tests.release.commands import command, settle, show

#: The start of 2020. Every journal begins then, so it is in the past wherever and whenever the tests run.
LONG_AGO = 1_577_836_800


def outage(task, prompt="C-1"):
    task.faults[prompt] = Fail.OUTAGE
    task.fail(TransientAgentError)
    task.state = "up_for_retry"


def dialogue(task):
    task.faults["slowly"] = lambda: task.model.answer_at(6)
    outage(task, "C-2")


def correction(task):
    task.model.turns[2] = ModelHTTPError(503, "planner")
    task.fail()
    task.state = "up_for_retry"


def waiting(task):
    task.pause()
    task.state = "awaiting_input"


def granted(task):
    task.pause()
    task.faults["C-2"] = Fail.OUTAGE
    with pytest.raises(TransientAgentError):
        task.answer()
    task.state, task.paused = "up_for_retry", None


def killed(task):
    """As after a SIGKILL, the store keeps only what it had while the calls were in flight."""
    moments = []

    async def hang():
        await asyncio.sleep(3)
        moments.append(dict(task.values))
        return Fail.OUTAGE

    task.faults = dict.fromkeys(["C-1", "C-2", "C-3", "C-4"], hang)
    task.fail(Exception)
    task.state, task.values = "up_for_retry", moments[0]


def unknown(task, *settlement, at="ask(C-2)"):
    task.faults[at] = Fail.OUTAGE
    task.fail(UnknownOutcome)
    task.state = "failed"
    if settlement:
        settle(task, *settlement)


def held(task):
    task.options["inputs"] = {"wording": "old wording"}
    outage(task)
    task.fail(ReplayError, inputs={"wording": "new wording"})
    task.state = "failed"


def released(task):
    held(task)
    command(task, "settle", f"--call={show(task)['tries'][0]['calls'][0]['call']}", "--release")


def run_record(task):
    task.faults = {"C-1": iter([Fail.THROTTLED, "a private answer"]).__next__, "C-2": Fail.REJECTED}
    outage(task, "C-3")


#: How each case is interrupted.
STORIES = {
    "dialogue": dialogue,
    "correction": correction,
    "approval-waiting": waiting,
    "approval-granted": granted,
    "approval-not-durable": waiting,
    "conversation-managed": outage,
    "conversation-local": outage,
    "in-flight": killed,
    "unknown-outcome": unknown,
    "settled-answer": lambda task: unknown(task, "--answer", "T-2 é"),
    "settled-answer-json": lambda task: unknown(task, "--answer-json", '{"paid": [19.5, null]}', at=20),
    "settled-resend": lambda task: unknown(task, "--resend"),
    "held": held,
    "settled-release": released,
    "run-record": run_record,
}
#: These wait for a person, or get new ids on every try.
NO_NEXT_IDS = ("unknown-outcome", "held", "run-record", "approval-not-durable")


def journal(monkeypatch, case):
    task, now = Task(monkeypatch, case), time.time
    with monkeypatch.context() as clock:
        shift = now() - LONG_AGO
        clock.setattr(time, "time", lambda: now() - shift)
        STORIES[case](task)
    saved = {
        "recorded_at": LONG_AGO,
        "state": task.state,
        "tries": task.ti.try_number,
        "max_tries": task.ti.max_tries,
        # What Airflow itself keeps of an approval.
        "request": task.request and {"body": task.request.body},
        "paused": task.paused and {"method_name": task.paused.method_name, "kwargs": task.paused.kwargs},
        "requests": task.requests,
        "store": task.values,
    }
    if case not in NO_NEXT_IDS:
        again = Task(monkeypatch, case).restore(saved)
        again.resume()
        saved["next_requests"] = again.requests
    return saved


def as_json(value, indent="", room=120):
    """Indented, but with whatever fits on one line left there."""
    flat, inner = json.dumps(value), indent + " "
    if len(flat) <= room or not isinstance(value, dict | list | tuple):
        return flat
    if not isinstance(value, dict):
        return "[\n" + ",\n".join(inner + as_json(item, inner, 118 - len(inner)) for item in value) + f"\n{indent}]"
    heads = {f"{inner}{json.dumps(key)}: ": item for key, item in value.items()}
    return "{\n" + ",\n".join(h + as_json(item, inner, 119 - len(h)) for h, item in heads.items()) + f"\n{indent}}}"


def write_once(path, make, *arguments):
    if not path.exists():
        with pytest.MonkeyPatch.context() as monkeypatch:
            text = as_json(make(monkeypatch, *arguments))
        path.parent.mkdir(exist_ok=True)
        path.write_text(text + "\n")
        print(f"Wrote {path.name}.")


def shown(monkeypatch, release, case):
    return show(Task.load(monkeypatch, release, case))


def public_surface(monkeypatch):
    return {name: describe(monkeypatch) for name, describe in surface.SECTIONS.items()}


def main():
    release = version("airflow-provider-managed-agents")
    if release not in RELEASES:
        sys.exit(f"Add {release} and its commit to RELEASES.")
    source = Path(__file__).resolve().parents[2] / "src"
    differs = subprocess.run(["git", "diff", "--quiet", RELEASES[release], "--", "."], cwd=source).returncode
    if differs or Path(airflow_managed_agents.__file__).resolve().parents[1] != source:
        sys.exit(f"The installed source is not that of {release}, which is commit {RELEASES[release]}.")
    for case in CASES:
        write_once(fixture_path(release, case), journal, case)
        write_once(pinned_path(release, f"show-{case}"), shown, release, case)
    write_once(pinned_path(release, "surface"), public_surface)


if __name__ == "__main__":
    main()
