"""Finds text in a try's calls, a stretch at a time, since the texts may have to be read from the store."""

from collections.abc import Iterator
from typing import Any

from airflow_managed_agents.inspection.texts import whole
from airflow_managed_agents.inspection.tries import CallRow, Try
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.plugin.previews import as_text

_STRETCH = 5000


def search(one: Try, text: str, bodies: Bodies, start: int = 0, since: int = 0) -> dict[str, Any]:
    """
    The positions of the calls that hold ``text`` anywhere, in any letter case, and where the ``next`` stretch starts.

    :param since: Look only at the calls that changed after this revision, and also list those that ``lack`` the text.
    """
    wanted = text.casefold()
    changed = [index for index in range(start, len(one.calls)) if one.calls[index].revision > since]
    stretch = changed[:_STRETCH]
    rows = zip(stretch, whole((one.calls[index] for index in stretch), bodies), strict=True)
    found = {index for index, row in rows if any(part and wanted in part.casefold() for part in _texts(row))}
    return {
        "found": sorted(found),
        "lack": [index for index in stretch if index not in found] if since else [],
        "next": changed[_STRETCH] if len(changed) > _STRETCH else None,
    }


def _texts(row: CallRow) -> Iterator[str | None]:
    yield from (f"#{row.number}", row.call, row.key, row.request_id, row.error)
    yield from (as_text(part, None) for part in (*(row.arguments or {}).values(), row.answer, row.parts))
    yield from (part for send in row.earlier_sends for part in (send.request_id, send.error))
