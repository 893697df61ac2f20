"""The scenarios by name. Those without Airflow come first, so that its idle processes do not disturb them."""

from benchmarks.scenarios.cache import cache
from benchmarks.scenarios.deferral import defer, waking
from benchmarks.scenarios.engine import cpu, scale
from benchmarks.scenarios.journal import journal
from benchmarks.scenarios.parsing import parse
from benchmarks.scenarios.quota import quota
from benchmarks.scenarios.table import table
from benchmarks.scenarios.tasks import fanout, faults, peers, writes

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (cpu, scale, journal, table, cache, quota, waking, parse, defer, fanout, writes, peers, faults)
}
