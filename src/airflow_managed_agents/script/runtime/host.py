"""What the host provides. None of this is loaded: ``script/requests.py`` answers each call."""

from collections.abc import Awaitable
from typing import Any

#: The same on every try that resumes a journal.
seed: str
#: The bounds on a fan-out's batches.
fewest_batches: int
batch_size: int
#: For each method of a built-in type, the names of the types that have it. True says that it takes the class.
methods: dict[str, dict[str, bool]]

#: ``("wake", ticket, 0)``, ``("cancel", ticket, 0)`` or ``("limit", ticket, a timeout's ticket)``.
Note = tuple[str, int, int]


def ask(tool: str, line: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
    """Make a call at once, whether or not it is awaited."""
    raise NotImplementedError


def ask_batch(tool: str, line: int, keywords: tuple[str, ...], rows: list[Any]) -> Awaitable[list[Any]]:
    """Make a call for each row, which holds the positional arguments and then a value for each keyword."""
    raise NotImplementedError


def wait(ticket: int, notes: list[Note], what: str, *details: Any) -> Awaitable[Any]:
    """Wait for a ``"call"``, ``"sleep"``, ``"timeout"`` or ``"wake"``. A cancelled wait raises KeyboardInterrupt."""
    raise NotImplementedError


def tell(notes: list[Note]) -> None:
    """Hand over notes without waiting."""


def log(level: int, text: str) -> None:
    """Write to the task's log."""


def refuse(message: str, line: int) -> Any:
    """End the script, which cannot catch that."""
