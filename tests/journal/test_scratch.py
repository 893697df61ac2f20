"""What is kept on disk reads back as if it had been kept in memory."""

import random

import pytest

from airflow_managed_agents.journal.scratch import DiskMap, Spool
from airflow_managed_agents.replay.maps import InMemory


@pytest.mark.parametrize("seed", range(20))
def test_a_disk_map_is_a_dict(seed):
    rng, both = random.Random(seed), (DiskMap(resident=4), InMemory())
    for step in range(300):
        key, action = rng.randrange(15), rng.choice(["set", "set", "change", "change", "pop", "all", "read"])
        for each in both:
            if action == "set":
                each[key] = [step]
            elif action == "change":
                each.get(key, []).append(step)
            elif action == "pop":
                each.pop(key, None)
            elif action == "all":
                each.change_all(lambda value, step=step: value.append(-step))
        disk, memory = both
        assert bool(disk) == bool(memory)
        if action == "read":
            assert list(disk.values()) == [memory[key] for key in sorted(memory)]


def test_a_spool_can_grow_while_it_is_read():
    (spool := Spool()).extend("ab")
    spool.extend("c")
    for letter in spool:
        spool.extend(letter.upper())
    assert ("".join(spool), len(spool)) == ("abcABC", 6)
