"""Waiting for a remote run. A vendor says how to ask about it once; this module decides when, and for how long."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto


class RunState(Enum):
    """What one poll has learnt of a run."""

    ENDED = auto()
    RUNNING = auto()
    #: It is running and has said something new, so the pauses start again from the shortest.
    ADVANCING = auto()
    #: The poll failed, or showed no sign of the run.
    UNKNOWN = auto()


@dataclass(frozen=True)
class Poll:
    """The outcome of asking once. ``outage`` is an error that may pass, and ``retry_after`` the wait it asks for."""

    state: RunState
    outage: Exception | None = None
    retry_after: float | None = None


@dataclass(frozen=True, kw_only=True)
class Pace:
    """
    How one vendor's runs are polled. Times are in seconds.

    :param patience: How long the run's state may stay unknown.
    :param growth: Each pause is this many times the one before.
    :param share_of_wait: A pause is at least this share of the time that has been waited so far.
    :param jitter: Up to this share of a pause is left out at random, so that a fan-out's polls spread.
    :param pause_first: Whether the shortest pause also comes before the first poll.
    """

    shortest_pause: float
    longest_pause: float
    patience: float
    growth: float = 1.0
    share_of_wait: float = 0.0
    jitter: float = 0.0
    pause_first: bool = False


def deadline_in(seconds: float | None) -> float:
    """The ``deadline`` of a call that begins now and has these ``seconds_left``."""
    return math.inf if seconds is None else time.monotonic() + seconds


async def poll_until_ended(ask: Callable[[], Awaitable[Poll]], pace: Pace, *, deadline: float = math.inf) -> Poll:
    """
    Poll until the run has ended or patience has run out, and return the last poll. What ``ask`` raises is passed on.

    :param deadline: When the call times out, by ``time.monotonic``. A script can catch a timeout, so an outage
        that would last until then is given up beforehand.
    """
    began = heard_at = time.monotonic()
    pause = pace.shortest_pause
    if pace.pause_first:
        await asyncio.sleep(pause)
    while (poll := await ask()).state is not RunState.ENDED:
        now, retry_after = time.monotonic(), poll.retry_after or 0.0
        if poll.state is not RunState.UNKNOWN:
            heard_at = now
        if poll.state is RunState.ADVANCING:
            pause = pace.shortest_pause
        pause = min(max(pause, (now - began) * pace.share_of_wait), pace.longest_pause)
        wait = max(pause * random.uniform(1 - pace.jitter, 1), retry_after)
        if now + retry_after > heard_at + pace.patience:
            break
        if poll.outage and now + wait + pace.shortest_pause > deadline:
            break
        await asyncio.sleep(wait)
        pause *= pace.growth
    return poll
