"""A cache and a ledger across the Dag runs of a real scheduler. Calls are counted at the agents' servers."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tests.airflow.scene import log, run_again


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

    run_again(old)
    assert (ask.paid, refund.paid) == ({"a": 2, "b": 1}, {"a": 1, "b": 1})
    assert old.xcom() == [*ask.latest("a"), *refund.latest("a")]

    (other,) = night(["a"], version="2")
    Path("/tmp/h18_logs.txt").write_text("\n=====\n".join([log(first), log(old), log(old, 2), log(other)]))
    assert (asked.requests, refunded.requests, usage(other)) == (4, 2, [1, 0, 1])
