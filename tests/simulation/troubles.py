"""Quotas, bad rows and the options that answer them. They have their own chance, and half of the seeds have none."""

import itertools
import random
import zlib
from collections import defaultdict
from dataclasses import dataclass

from tests.support.quotas import AtOnce, Bucket, Quota


@dataclass
class Send:
    """A request or a poll. Its times are positions among all that the agents have seen."""

    tool: str
    began: int
    #: The try that made the request, or ``None`` for a poll.
    sent_by: int | None
    ended: int | None = None
    answered: bool = False


class Troubles:
    def __init__(self, seed):
        self._rng = rng = random.Random(f"troubles {seed}")
        self.any = rng.random() < 0.5
        choice = rng.choice if self.any else lambda options: options[0]
        self.options = {"call_retries": choice([0, 0, 1, 3]), "give_up_after": choice([None, 2, 2, 3])}
        self.rate_limit = choice([None, None, None, "3/s"])
        quota = choice([Quota, Quota, lambda: Bucket(2), lambda: AtOnce(2)])
        self.quotas = defaultdict(quota)
        self._bad_rows = choice([0, 0, 0.15])
        self._clock = itertools.count()
        #: By call id, less the throttles.
        self.sends = defaultdict(list)

    def chance(self, share):
        return self.any and self._rng.random() < share

    def is_bad(self, tool, prompt):
        """A row that always fails. Its block's name decides, since the rest of a prompt changes with every answer."""
        row = " ".join(prompt.split()[:2])
        return tool == "ask" and zlib.crc32(row.encode()) % 100 < self._bad_rows * 100

    @property
    def has_bad_rows(self):
        return self._bad_rows > 0

    def begin(self, tool, call_id, sent_by):
        self.sends[call_id].append(send := Send(tool, next(self._clock), sent_by))
        return send

    def answer(self, call_id, try_number):
        """A request has its answer, at once or at a waking. One that an earlier try made shows nothing."""
        requests = [send for send in self.sends[call_id] if send.sent_by == try_number]
        if requests and requests[-1].ended is None:
            self.end(requests[-1], answered=True)

    def end(self, send, *, answered):
        send.ended, send.answered = next(self._clock), answered

    def most_failures(self, call_id):
        """The most that can count: each is followed by the answer to a later request, and comes after the last such."""
        every, count, since = [send for sends in self.sends.values() for send in sends], 0, -1
        for failed in self.sends[call_id]:
            if failed.ended is None or failed.answered or failed.began < since:
                continue
            later = [s.ended for s in every if s.answered and s.tool == failed.tool and s.began > failed.ended]
            if later:
                count, since = count + 1, min(later)
        return count
