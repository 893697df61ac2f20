"""A cache and a ledger across the Dag runs of a real scheduler. Calls are counted at the agents' servers."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.airflow.scene import log, printed_command, run_again


def test_later_runs_pay_only_for_what_is_new_and_say_who_paid(scene):
    (asked, ask), (refunded, refund) = scene.agentcore(), scene.agentcore("refund")
    root = Path(scene.enter_context(TemporaryDirectory()))

    def night(orders, version="1"):
        run = scene.start("memories", root=root.as_uri(), orders=orders, version=version).run
        assert run.wait() == "success"
        return [run.task("work", index) for index in range(len(orders))]

    def usage(*tasks):
        totals = [task.xcom("managed_agents_usage")["total"] for task in tasks]
        return [sum(total[name] for total in totals) for name in ("sent", "from_cache", "from_ledger")]

    (first,) = night(["a"])
    new, old = night(["b", "a"])
    assert old.xcom() == first.xcom() == [*ask.latest("a"), *refund.latest("a")]
    assert (asked.requests, refunded.requests, usage(first), usage(new, old)) == (2, 2, [2, 0, 0], [2, 1, 1])
    paid = {"dag": "memories", "run": first.run.run_id, "calls": 1}
    assert old.xcom("managed_agents_usage")["paid_by"] == [{"source": each, **paid} for each in ("cache", "ledger")]
    assert f"from the ledger, paid for by run {first.run.run_id} of memories" in log(old)
    assert sorted(path.name for path in root.iterdir()) == ["cache", "refunds"]

    scene.shell(printed_command(old, run_again(old), "To start afresh"))
    assert ask.paid == {"a": 1, "b": 1}
    run_again(old)
    assert (ask.paid, refund.paid) == ({"a": 2, "b": 1}, {"a": 1, "b": 1})
    assert old.xcom() == [*ask.latest("a"), *refund.latest("a")]

    (other,) = night(["a"], version="2")
    assert (asked.requests, refunded.requests, usage(other)) == (4, 2, [1, 0, 1])


def test_a_claim_that_one_dag_has_met_is_settled_there_once_its_holder_is_at_rest(scene):
    server, refund = scene.agentcore("refund", hold=lambda prompt: True)
    root = Path(scene.enter_context(TemporaryDirectory())).as_uri()
    holder = scene.start("claimed", root=root)
    scene.until(holder, lambda: refund.held, "the refund arrived")
    (other := scene.start("met", root=root)).wait("failed")
    assert f"claimed by task work of Dag claimed, run {holder.run.run_id}" in log(other)
    settle = printed_command(other, 1, "If it happened").replace("THE ANSWER", "R-1")
    for command in settle, f"managed-agents ledger allow {root}/refunds a":
        with pytest.raises(AssertionError, match="may still act"):
            scene.shell(command)

    scene.kill(holder)
    holder.wait("failed")
    scene.shell(settle)
    for task in holder, other:
        run_again(task)
    assert (holder.xcom(), other.xcom(), server.requests) == ("R-1", "R-1", 1)
