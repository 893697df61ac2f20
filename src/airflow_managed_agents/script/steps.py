"""What a running script hands to the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


class RawCall(NamedTuple):
    """A call as the script made it, before any check. Its result is given by ``slot``."""

    slot: int
    tool: str
    line: int | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_batch: bool = False


class Sleep(NamedTuple):
    slot: int
    seconds: float
    #: It is the limit on a wait, not a sleep that the script wrote.
    is_timeout: bool = False


class Moment(NamedTuple):
    """What the script's clocks show."""

    wall: float
    monotonic: float


class Output(NamedTuple):
    text: str
    #: The level that it was logged at, or ``None`` if it was printed.
    level: int | None = None


class Raised(Exception):
    """An exception left the script. ``lines`` is its traceback, outermost first. With no ``kind``, it was refused."""

    def __init__(self, kind: str, message: str, lines: Sequence[int] = ()) -> None:
        super().__init__(": ".join(filter(None, (kind, message))))
        self.kind, self.message, self.lines = kind, message, lines


class Killed(Raised):
    """The sandbox's process was ended from outside, so the script may have done nothing wrong."""


@dataclass
class Ending:
    """What a script that ran to its end has left."""

    result: Any = None
    #: Why the result cannot be had.
    problem: str | None = None
    #: The lines of the calls that it never awaited. 0 is an unknown one.
    unawaited: Sequence[int] = ()
    #: The line and the exception's type of each task whose exception nothing has read.
    crashed: Sequence[tuple[int, str]] = ()


@dataclass
class Step:
    """What the script did between two deliveries."""

    calls: list[RawCall] = field(default_factory=list)
    sleeps: list[Sleep] = field(default_factory=list)
    #: The slots that it cancelled. A sleep has ended with that, but a call waits for a result.
    cancelled: list[int] = field(default_factory=list)
    #: The slot of a call or a sleep, and that of a timeout which now limits it.
    limits: list[tuple[int, int]] = field(default_factory=list)
    #: The script stands in ``time.sleep`` for this long, and can be given nothing else meanwhile.
    blocked_for: float | None = None
    output: list[Output] = field(default_factory=list)
    read_wall_clock: bool = False
    raised: Raised | None = None
    done: Ending | None = None


class Stepper(Protocol):
    """What runs one script for the engine. ``Sandbox`` describes the methods."""

    async def start(self, program: Any, inputs: dict[str, Any], seed: str, now: Moment, room: int) -> Step: ...
    async def deliver(self, results: Mapping[int, Any], now: Moment, room: int) -> Step: ...
