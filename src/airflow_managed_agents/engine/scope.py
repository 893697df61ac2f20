"""What one script is given. A hand-written script has the run's own scope, and a model's or a row's has another."""

from collections.abc import Callable
from dataclasses import dataclass

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.deferral.lull import Lull
from airflow_managed_agents.engine.deferral.recap import Recap
from airflow_managed_agents.engine.deferral.waking import Waking
from airflow_managed_agents.engine.dispatch import Dispatcher
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.replay.holds import Unmatched
from airflow_managed_agents.tools.catalog import Catalog


@dataclass(frozen=True, kw_only=True)
class Policy:
    """
    :param durable: A later try can replay the script's calls.
    :param corrected: If the script fails, a correction can replay them within this try.
    :param rereads: An answer may be needed again after the script has had it, even one with no key.
    :param max_sleep: The most seconds that its sleeps may add up to.
    """

    durable: bool
    corrected: bool = False
    rereads: bool = True
    max_sleep: float | None = None


@dataclass(frozen=True)
class InTable:
    """
    What a table gives the script of a row.

    :param unmatched: All rows share it, since keys span them.
    :param is_new: No earlier pass over this row is recorded.
    """

    number: int
    unmatched: Unmatched
    warn: Callable[[str], object]
    is_new: bool


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Calls are matched with the journal within ``name``. All scopes of a run share the last five fields."""

    name: str = ""
    catalog: Catalog
    budget: Budget
    policy: Policy
    on_print: Callable[[str], object] | None = None
    row: InTable | None = None
    recap: Recap
    bus: Bus
    dispatcher: Dispatcher
    machine: Machine
    lull: Lull
    waking: Waking
