"""Runs many seeds, or tells the story of one."""

import argparse
import logging
import sys
import time
import traceback
from collections import Counter

import tests.conftest  # noqa: F401  The socket guard, and an Airflow home of its own.

# isort: split

from tests.simulation.ledger import LedgerScenario
from tests.simulation.scenario import simulate
from tests.simulation.table import TableScenario


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="run only this seed, and print what happens")
    for scenario in (TableScenario, LedgerScenario):
        parser.add_argument(scenario.flag, action="store_const", const=scenario, dest="kind", help=scenario.__doc__)
    options = parser.parse_args()
    logging.disable()  # common.ai logs each failure that a model's tool meets.
    if options.seed is not None:
        print(*simulate(options.seed, options.kind).story, sep="\n")
        return 0
    began, tally, failed = time.monotonic(), Counter(), []
    for seed in range(options.start, options.start + options.seeds):
        try:
            tally += simulate(seed, options.kind).tally
        except Exception as error:
            failed.append(seed)
            print(*traceback.format_exception_only(error), sep="", flush=True)
        if (done := seed - options.start + 1) % 1000 == 0:
            print(f"{done:,} seeds so far; {len(failed)} failed", flush=True)
    for what, count in sorted((what, count) for what, count in tally.items() if what):
        print(f"{count:>10,}  {what}")
    print(f"{options.seeds:,} seeds in {time.monotonic() - began:.0f} s; {len(failed)} failed", *failed)
    return 1 if failed else 0


sys.exit(main())
