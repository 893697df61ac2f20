"""Whole tasks in a real Airflow, against the loopback agents."""

from dataclasses import replace
from functools import partial

from benchmarks.contenders import LABELS
from benchmarks.field import field
from benchmarks.kills import Moment
from benchmarks.meter import Sample
from benchmarks.results import Table, Target, collect, compare, ratio
from benchmarks.rig import Rig
from benchmarks.work import Work


def fanout(rig: Rig) -> list[Table]:
    """500 calls of 2 s, 100 at once, against the ideal."""
    work = Work(rig.calls(500), 2, rig.calls(100))
    trials = {
        "This provider, durable, AgentCore": partial(rig.airflow.run, "durable", work),
        "This provider, AgentCore": partial(rig.airflow.run, "plain", work),
        "This provider, Cortex": partial(rig.airflow.run, "plain", replace(work, agent="cortex")),
    }
    durable, agentcore, cortex = rows = collect(trials, rig.repeats)
    rows += collect({"Bare asyncio, AgentCore": partial(rig.airflow.run, "asyncio", work)}, rig.few_repeats)
    compare(rows, "wall", rows[-1].median("wall"), "over_asyncio")
    what = f"{work.calls} calls of 2 s"
    targets = [Target(f"{what}, durable, against the ideal", ratio(durable.median("wall"), work.ideal), 1.05)]
    for vendor, row in (("AgentCore", agentcore), ("Cortex", cortex)):
        targets += [
            Target(f"{what} to {vendor}, against the ideal", ratio(row.median("wall"), work.ideal), 1.10),
            Target(f"In flight at the {vendor} server", row.median("in_flight"), work.concurrency, at_least=True),
        ]
    targets.append(
        Target(f"{what}, durable against not", ratio(durable.median("task"), agentcore.median("task")), 1.05)
    )
    title = f"{what}, {work.concurrency} at once (ideal: {work.ideal:g} s)"
    return [Table(title, ["wall", "over_asyncio", "task", "in_flight", "cpu_a_call", "memory"], rows, targets)]


def writes(rig: Rig) -> list[Table]:
    """Writes to the task state store for 10,000 instant calls."""
    work = Work(rig.calls(10_000), concurrency=16, agent="local")
    rows = list(field(("durable", "plain", "asyncio"), partial(rig.airflow.run, work=work), rig.repeats).values())
    target = Target(f"Writes for {work.calls:,} instant calls, durable", rows[0].median("writes"), rig.calls(500))
    title = f"{work.calls:,} instant calls with Airflow's store and log"
    return [Table(title, ["writes", "wall", "over_asyncio", "cpu_a_call", "memory"], rows, [target])]


def peers(rig: Rig) -> list[Table]:
    """200 calls of 0.5 s for every contender, each at its best concurrency."""
    work = Work(rig.calls(200), 0.5, rig.calls(200))
    slow, trial = ("agent_operator", "agent_operator_durable", "mapping"), partial(rig.airflow.run, work=work)
    rows = field([name for name in LABELS if name not in slow], trial, rig.repeats)
    rows |= field(slow, trial, rig.few_repeats)
    compare(rows.values(), "wall", rows["asyncio"].median("wall"), "over_asyncio")
    pairs = {"agent_operator": "plain", "agent_operator_threads": "plain", "agent_operator_durable": "durable"}
    targets = []
    for peer, ours in pairs.items():
        speed = ratio(rows[peer].median("task"), rows[ours].median("task"))
        targets.append(Target(f"{work.calls} calls, times faster than {LABELS[peer]}", speed, 5, at_least=True))
    title = f"{work.calls} calls of 0.5 s, as many at once as each can"
    return [
        Table(title, ["task", "wall", "over_asyncio", "in_flight", "cpu_a_call", "memory"], [*rows.values()], targets)
    ]


def faults(rig: Rig) -> list[Table]:
    """Calls paid again after one 503, and after a SIGKILL."""
    work = Work(24, 0.25, 4)

    def trial(contender: str) -> Sample:
        faults = {"after_503": {"fail_after": work.calls // 2}, "after_kill": {"kills": [Moment(work.calls // 2)]}}
        return {figure: rig.airflow.run(contender, work, **fault)["paid_again"] for figure, fault in faults.items()}

    # Without durable=True, AgentOperator has the fate of the CodeMode inside it.
    skipped = ("agent_operator", "agent_operator_threads")
    rows = field([name for name in LABELS if name not in skipped], trial, rig.few_repeats)
    title = f"{work.calls} calls, {work.concurrency} at once, with a fault half-way"
    return [Table(title, ["after_kill", "after_503"], list(rows.values()))]
