"""The scenarios by name. Those without Airflow come first, so that its idle processes do not disturb them."""

from benchmarks.scenarios.cache import cache
from benchmarks.scenarios.deferral import defer, waking
from benchmarks.scenarios.engine import cpu, scale
from benchmarks.scenarios.journal import journal
from benchmarks.scenarios.kills import kills
from benchmarks.scenarios.night import night
from benchmarks.scenarios.parsing import parse
from benchmarks.scenarios.quota import quota
from benchmarks.scenarios.table import table
from benchmarks.scenarios.tasks import fanout, faults, peers, writes

_WITHOUT_AIRFLOW = (cpu, scale, journal, table, cache, quota, waking, parse)
_WITH_AIRFLOW = (defer, night, kills, fanout, writes, peers, faults)

SCENARIOS = {scenario.__name__: scenario for scenario in (*_WITHOUT_AIRFLOW, *_WITH_AIRFLOW)}
#: These run only when they are named, and each has a section of its own in the docs.
LONG = ("journal", "table", "cache", "quota", "defer")
