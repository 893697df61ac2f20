"""The kinds of quota that vendors enforce. Times are handed in, so they serve virtual time and real servers alike."""

from collections import deque


class Quota:
    """Allows everything."""

    def admit(self, now):
        return True

    def release(self):
        """An admitted request has ended."""


class Bucket(Quota):
    """Refills steadily, and holds a second's worth unless it is told otherwise."""

    def __init__(self, per_second, holds=None):
        self.per_second, self._holds = per_second, holds or max(per_second, 1)
        self._tokens, self._at = self._holds, None

    def admit(self, now):
        waited = 0 if self._at is None else now - self._at
        self._tokens, self._at = min(self._holds, self._tokens + waited * self.per_second), now
        admitted = self._tokens >= 1 - 1e-9
        self._tokens -= admitted
        return admitted


class FixedWindow(Quota):
    """The first window opens with the first request."""

    def __init__(self, requests, seconds):
        self._requests, self._seconds, self._ends, self._used = requests, seconds, None, 0

    def admit(self, now):
        self._ends = now if self._ends is None else self._ends
        while now >= self._ends - 1e-9:
            self._ends, self._used = self._ends + self._seconds, 0
        self._used += 1
        return self._used <= self._requests


class SlidingWindow(Quota):
    def __init__(self, requests, seconds):
        self._seconds, self._admitted = seconds, deque(maxlen=requests)

    def admit(self, now):
        if len(self._admitted) == self._admitted.maxlen and now < self._admitted[0] + self._seconds - 1e-9:
            return False
        self._admitted.append(now)
        return True


class AtOnce(Quota):
    def __init__(self, most):
        self.most, self._running = most, 0

    def admit(self, now):
        admitted = self._running < self.most
        self._running += admitted
        return admitted

    def release(self):
        self._running -= 1


def shortest_time(quota, calls, seconds, concurrency):
    """What a client that knew the quota would take, found by sending each call at the first millisecond it can."""
    running, tick, ticks = deque(), 0, round(seconds * 1000)
    while calls:
        while running and running[0] <= tick:
            running.popleft()
            quota.release()
        if len(running) < concurrency and quota.admit(tick / 1000):
            running.append(tick + ticks)
            calls -= 1
        else:
            tick += 1
    return running[-1] / 1000
