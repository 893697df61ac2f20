"""Why a stored value cannot be read. Each text completes "Part N of try M ..."."""

from airflow_managed_agents.replay import events as ev


class Unreadable(ValueError):
    """A stored value that cannot be trusted."""


class OutOfReach(Unreadable):
    """The value is whole, and a later release, or a process with the right settings, could read it."""


def damaged(key: str, error: Exception) -> ev.Damaged:
    return ev.Damaged(problem=f"{key} {error}", out_of_reach=isinstance(error, OutOfReach))
