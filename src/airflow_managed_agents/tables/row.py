"""One row of a table, as it is read."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    """
    :param given: JSON data, as the table has it. The row is known by this, and written out as this if it fails.
    :param value: What the script gets, or ``None`` if the row does not fit ``row_type``.
    :param where: Its place, such as ``tickets.csv, line 12``. It quotes no data.
    :param misfit: Why it does not fit.
    """

    given: dict[str, Any]
    value: dict[str, Any] | None
    where: str
    misfit: str | None = None
