"""
What the log and a task's errors may say while the journal is encrypted.

Nobody can tell which words of an agent, a vendor or a script repeat a prompt. So all of a text is withheld, except
what is known to be harmless: the outline of a ``Quoting``, or else a reason, a status and this package's own sentences.
"""

import builtins
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import CodeType

from airflow.sdk.exceptions import AirflowException

from airflow_managed_agents.exceptions import BudgetExceeded, JournalUnavailable, ScriptError, with_reason
from airflow_managed_agents.masking import masked
from airflow_managed_agents.text import WITHHELD, Quoting

_PACKAGE = __name__.partition(".")[0]
_BETWEEN_SENTENCES = re.compile(r"(?<=[.?])\s+|\n")
_STATUS = re.compile(r"\bHTTP [45]\d\d\b")
#: Characters. A fix stands at the end of a message.
_LONGEST_TEXT, _LONGEST_SENTENCE = 8000, 300
_FEWEST_WORDS = 3


def outline(text: str) -> str:
    """Return what can be said of a text that may quote data."""
    if isinstance(text, Quoting) and text.parts:
        return masked("".join(outline(part) if isinstance(part, Quoting) else part for part in text.parts))
    known = [_literals(name) for name in list(sys.modules) if name.startswith(f"{_PACKAGE}.")]
    if not text or any(text in literals for literals in known):
        return text
    word, colon, _ = text.partition(": ")
    kind = getattr(builtins, word, None)
    named = colon and (with_reason(text) is text or (isinstance(kind, type) and issubclass(kind, BaseException)))
    status = _STATUS.search(text)
    kept = [*([f"{word}:"] if named else ()), *([status[0]] if status else ()), WITHHELD]
    for piece in _BETWEEN_SENTENCES.split(text[-_LONGEST_TEXT:]):
        # Quoted words need not end with a full stop, so the sentence that follows them can start anywhere.
        piece = piece[-_LONGEST_SENTENCE:]
        endings = (piece[start.start() :] for start in re.finditer(r"\b[A-Z]", piece))
        if own := next((end for end in endings if any(end in literals for literals in known)), None):
            kept.append(own)
    return " ".join(dict.fromkeys(kept))


def withheld(error: BaseException, seen: frozenset[int] = frozenset()) -> BaseException:
    """
    Return the error with only an outline in its message, notes and causes. Its other attributes stay.

    That is the same object, unless its class makes its own message. Then it is of a subclass with the same name.
    """
    message, notes = outline_of(error), [_harmless(outline(note)) for note in getattr(error, "__notes__", ())]
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    seen |= {id(error)}
    kind = type(error)
    if (kind.__str__, kind.__repr__) != (BaseException.__str__, BaseException.__repr__):
        error = _stand_in(error)
    error.args = (_harmless(message),)
    error.__notes__ = list(notes)
    error.__cause__ = withheld(cause, seen) if cause is not None and id(cause) not in seen else None
    error.__context__ = None
    return error


@contextmanager
def withholding(private: bool) -> Iterator[None]:
    """If ``private``, an error leaves the block :func:`withheld`."""
    try:
        yield
    except Exception as error:
        if not private:
            raise
        safe = withheld(error)
        raise safe from safe.__cause__


def _harmless(text: str) -> Quoting:
    return Quoting(text, text)


def outline_of(error: BaseException) -> str:
    """Return what can be said of an error's message."""
    if error.args and isinstance(error.args[0], Quoting):
        return outline(error.args[0])
    if isinstance(error, BudgetExceeded | JournalUnavailable):
        return str(error)
    text = outline(str(error))
    if isinstance(error, ScriptError) and error.line:
        text += f"\n  at line {error.line} of the script"
    if isinstance(error, AirflowException):  # Its status_code is what Airflow's own API would answer.
        return text
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status} {text}" if isinstance(status, int) and not _STATUS.search(text) else text


def _stand_in(error: BaseException) -> BaseException:
    """Retry policies and callbacks go by an error's class, so it inherits from the nearest one that allows that."""
    kind = type(error)
    members = {"__str__": BaseException.__str__, "__repr__": BaseException.__repr__, "__module__": kind.__module__}
    for base in (base for base in kind.__mro__ if issubclass(base, BaseException)):
        with suppress(TypeError):
            subclass = type(kind.__name__, (base,), members)
            stand_in: BaseException = base.__new__(subclass)
            vars(stand_in).update(vars(error))
            return stand_in.with_traceback(error.__traceback__)
    raise AssertionError("BaseException allows it.")


@cache
def _literals(module: str) -> frozenset[str]:
    """The strings in one of this package's modules, and their sentences. No data can be among them."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    try:
        texts = list(_strings(loader.get_code(module))) if loader else []
    except (AttributeError, ImportError, OSError, SyntaxError):  # Then more is withheld.
        texts = []
    sentences = (piece.strip() for text in texts for piece in _BETWEEN_SENTENCES.split(text))
    found = [*texts, *(sentence for sentence in sentences if sentence.endswith((".", "?")))]
    return frozenset(text for text in found if len(text.split()) >= _FEWEST_WORDS)


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for inner in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(inner)
