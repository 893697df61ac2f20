"""How many calls may be in flight, under a quota that counts those."""

# A cut keeps this share of the calls that were accepted, plus one, so that a small number stays whole.
_KEPT, _KEPT_EXTRA = 0.82, 1.0
#: The slots gained in the time that a call takes, and the most that one call may add.
_GROWTH, _MOST_GROWTH_A_CALL = 0.4, 0.05
#: What a doubtful limit starts with beyond the last refusal.
_FIRST_STEP = 0.5


class Slots:
    """Made at the end of a stall, which began with ``held`` calls in flight. Unless it is ``sure``, it tries more."""

    def __init__(self, held: int, *, sure: bool) -> None:
        self._refused_at = held + 1
        self._slots = max(held * _KEPT + _KEPT_EXTRA, 1.0) if sure else held + 1 + _FIRST_STEP

    def full(self, in_flight: int) -> bool:
        return in_flight + 1 > self._slots

    def on_trial(self, in_flight: int) -> bool:
        """Whether one more call would test the last refusal. Far beyond it, the quota has plainly changed."""
        return self._refused_at <= in_flight + 1 <= 2 * self._refused_at

    def ended(self, in_flight: int) -> None:
        """One of ``in_flight`` calls ends. What is gained beyond the last refusal doubles with each round of calls."""
        if self.full(in_flight):
            beyond = max(self._slots - self._refused_at, 0.0)
            self._slots += min(_GROWTH / in_flight, _MOST_GROWTH_A_CALL) + beyond / in_flight
