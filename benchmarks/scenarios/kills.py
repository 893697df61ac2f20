"""One job that is killed again and again."""

import random

from benchmarks.field import field
from benchmarks.kills import MOST_KILLS, Moment
from benchmarks.results import Table, Target, ratio
from benchmarks.rig import Rig
from benchmarks.work import Work

_SECONDS, _AT_ONCE = 0.25, 4


def kills(rig: Rig) -> list[Table]:
    """Calls paid again over 20 SIGKILLs at random moments, with no cache."""
    dice, count = random.Random(0), min(rig.calls(MOST_KILLS), MOST_KILLS)
    moments = [Moment(dice.randint(2 * _AT_ONCE, 4 * _AT_ONCE), dice.uniform(0, _SECONDS)) for _ in range(count)]
    # Enough for a contender that repeats nothing to be still at work at the last kill.
    work = Work(sum(moment.calls + 2 * _AT_ONCE for moment in moments) + 2 * _AT_ONCE, _SECONDS, _AT_ONCE, uneven=True)
    contenders = ("durable", "dbos", "temporal")
    rows = field(contenders, lambda name: rig.at_home(name, work, rig.folder(), moments), rig.few_repeats)
    share = ratio(*(rows[name].median("paid_again") for name in ("durable", "dbos")))
    target = Target(f"Calls paid again over {count} kills, against DBOS's", share, 1)
    title = f"{work.calls} calls, {_AT_ONCE} at once, with {count} kills"
    return [Table(title, ["paid_again"], list(rows.values()), [target])]
