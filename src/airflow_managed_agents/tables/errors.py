"""How reading and writing a table fails. Files, lines, causes and fixes stay visible while data is withheld."""

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.text import Quoting, composed, one_line, quoted


class TableUnavailable(RuntimeError):
    """A store is out of reach, or a file changed under the task. Airflow retries the task."""


class Misfit(Exception):
    """A value that its field cannot take. The arguments are the parts of a text that says why."""


def refusal(*parts: str) -> WorkflowError:
    return WorkflowError(composed(*parts))


def shown(value: object) -> Quoting:
    """A cell, or a name that comes from the data."""
    return quoted(one_line(repr(value), 80))


def said(error: BaseException) -> Quoting:
    """A library's words, which may repeat data."""
    return composed(f"{type(error).__name__}: ", quoted(one_line(str(error))))
