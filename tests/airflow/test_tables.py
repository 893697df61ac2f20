"""A table under a real scheduler, with a slow and wordy agent whose calls are counted at its server."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_managed_agents._rig.agentcore_server import GatewayError
from tests.airflow.scene import log
from tests.support.table_dags import lines

USAGE = "managed_agents_usage"


def wordy(scene, **behaviour):
    """Its answer of 6 KB depends on the prompt alone, so that two runs can be compared."""
    server, ledger = scene.agentcore(seconds=lambda prompt: random.Random(prompt).uniform(0.1, 0.4), **behaviour)

    async def respond(prompt):
        await ledger(prompt)
        return f"{prompt}: {random.Random(prompt).randbytes(3000).hex()}"

    server.respond = respond
    return server, ledger


def folder_with(scene, **files):
    folder = Path(scene.enter_context(TemporaryDirectory()))
    for name, rows in files.items():
        (folder / f"{name}.csv").write_text("\n".join(["id,text", *rows]))
    return folder


def tickets(start, stop):
    return [f"{n},ticket {n}" for n in range(start, stop)]


def test_a_kill_repays_only_the_calls_in_flight_and_leaves_the_files_of_an_unbroken_run(scene):
    rows = {"a": [*tickets(0, 50), "x,ticket 0"], "b": [*tickets(50, 120), "120,no number"]}
    broken, whole = folder_with(scene, **rows), folder_with(scene, **rows)
    first, _ = wordy(scene)
    unbroken = scene.start("table", folder=str(whole))
    server, agent = wordy(scene, hold=lambda prompt: agent.paid.total() > 60 and prompt not in list(agent.paid)[:60])
    task = scene.start("table", folder=str(broken))

    scene.until(task, lambda: len(agent.held) == 16, "every place was taken")
    scene.until_stored(task, 60)
    in_flight = set(agent.held)
    assert list((broken / "out").iterdir()) == []
    scene.kill(task)
    agent.release()

    assert task.wait("success")["try_number"] == 2
    assert (agent.paid_again, server.requests) == (in_flight, 121 + 16)
    assert [task.xcom()[count] for count in ("rows", "succeeded", "failed")] == [122, 120, 2]
    assert unbroken.wait("success")["try_number"] == 1
    for name in ("labels.jsonl", "failed.jsonl"):
        assert (broken / "out" / name).read_bytes() == (whole / "out" / name).read_bytes()
    usage = task.xcom(USAGE)  # It cannot know whether the calls in flight arrived, and says so.
    assert (usage["total"]["sent"], usage["total"]["replayed"], usage["complete"]) == (server.requests - 16, 60, False)
    assert (unbroken.xcom(USAGE)["total"]["sent"], unbroken.xcom(USAGE)["complete"]) == (first.requests, True)


def test_files_are_spread_over_instances_that_must_not_share_a_file(scene):
    server, agent = wordy(scene)
    folder = folder_with(scene, a=tickets(0, 20), b=tickets(20, 30))
    run = scene.start("table_mapped", folder=str(folder)).run
    for index, ids in enumerate([range(20), range(20, 30)]):
        run.task("work", index).wait("success")
        assert [row["id"] for row in lines(folder / "out" / f"{index}.jsonl")] == list(ids)
        assert run.task("work", index).xcom(USAGE)["total"]["sent"] == len(ids)
        run.task("group.shared", index).wait("failed")
        assert "have the same result_path" in log(run.task("group.shared", index))
    assert (server.requests, agent.paid_again, (folder / "one.jsonl").exists()) == (30, set(), False)


def test_with_encryption_keys_airflow_keeps_no_cell(scene):
    server, _ = wordy(scene)
    refusal = GatewayError(424, "RuntimeClientError", "Received error (500) from runtime: hushhush")
    server.refuse = lambda prompt: refusal if "crash" in prompt else None
    folder = folder_with(scene, a=["1,hushhush 1", "hushhush,misfit 2", "3,raises hushhush", "4,crash hushhush 4"])
    work = scene.start("table_private", folder=str(folder))
    strict = work.run.task("strict")
    kept = [work.wait("success"), strict.wait("failed"), work.records(1), strict.records(1), work.xcom()]
    assert "hushhush" not in json.dumps(kept)
    assert list(kept[0]["rendered_fields"]) == ["withheld"]
    assert "set failure_path" in json.dumps(strict.records(1))
    assert ["hushhush" in row["_error"] for row in lines(folder / "out" / "failed.jsonl")] == [True] * 3
