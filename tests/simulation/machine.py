"""The machine of one seed. It meets with a few calls what otherwise only a very large fan-out does."""

import math
from contextvars import ContextVar

from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.journal.format import SIZES, Sizes
from tests.support.virtual import UncheckedSandbox, VirtualMachine

#: The try on whose behalf the running code acts.
current_try = ContextVar("current_try")


class WatchedSandbox(UncheckedSandbox):
    fewest_batches = 2

    async def deliver(self, results, *args):
        current_try.get().saw(results.values())
        return await super().deliver(results, *args)


class SimulatedMachine(VirtualMachine):
    def __init__(self, seed):
        super().__init__(seed)
        choice = self.chance.choice
        write_delays = choice([(0, 0.005), (0.005, 0.05, 0.4)])
        self.write_delay = lambda: choice(write_delays)
        self.sandbox_delay = lambda: choice((0, 0, 0.001, 0.03))
        self.most_unstored = choice([3, Machine.most_unstored, Machine.most_unstored])
        #: With small parts most writes have several, and can be torn.
        self.sizes = Sizes(choice([200, SIZES.part, SIZES.part]), choice([2, SIZES.write, SIZES.write]))
        if choice([False, True]):
            self.sizes = self.sizes._replace(
                object=choice([0, 250]), resident=choice([0, 3000]), parts_to_merge=3, merged=2000
            )
        #: The tries from which objects are used, and from which all is encrypted.
        self.objects_from, self.encrypted_from = (choice([1, 1, 3, math.inf, math.inf, math.inf]) for _ in range(2))

    def sandbox(self, limits, max_sleep=None):
        return super().sandbox(limits, max_sleep, WatchedSandbox)
