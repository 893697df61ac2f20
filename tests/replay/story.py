"""Short ways to write a journal's events. Unless another is named, they are about the call ``c``."""

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History

NAMED = ev.RemoteRunStarted(call="c", run_id="run-1")
SEEN = ev.Delivered(calls=["c"])


def began(**fields):
    return ev.RunStarted(
        **{"journal_id": "j", "durable": True, "resumed": False, "try_number": 1, "max_tries": 3, **fields}
    )


def started(call="c", **fields):
    return ev.CallStarted(**{"call": call, "number": 1, "tool": "ask", **fields})


def answered(call="c", **fields):
    return ev.CallAnswered(**{"call": call, "number": 1, "tool": "ask", "answer": "yes", **fields})


def failed(outcome, reached, call="c", **fields):
    return ev.CallFailed(call=call, number=1, tool="ask", outcome=outcome, reached=reached, **fields)


def settled(action, call="c"):
    return ev.Settled(call=call, after_try=1, action=action, answer="done")


def record_after(*events, **start):
    return History([began(), started(**start), *events]).records["c"]


ANSWERED = answered()
