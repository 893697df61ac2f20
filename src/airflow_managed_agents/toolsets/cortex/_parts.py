"""A Cortex response's citations, tables and files, as a script gets them with ``details=True``."""

import base64
import mimetypes
import posixpath

from airflow_managed_agents.toolsets._replies.shapes import Json, at
from airflow_managed_agents.toolsets.cortex._content import ResultTable, annotations, last_message, tables
from airflow_managed_agents.toolsets.parts import Citation, File, Parts, Table

#: Each of these items holds a JSON specification: Vega-Lite for a chart, deck.gl for a map.
_FIGURES = {"chart": "chart.vl.json", "map": "map.json"}


def read_parts(content: list[Json], answer: str) -> Parts:
    cited = {tuple(found.values()): found for found in map(_citation, annotations(content)) if any(found.values())}
    last = last_message(content)
    return Parts(
        citations=list(cited.values()),
        tables=list(map(_table, tables(content))),
        files=list(filter(None, map(_file, content))),
        last_message=None if last == answer else last,
    )


def _citation(note: Json) -> Citation:
    stage, path = _string(note, "stage_path"), _string(note, "relative_path")
    staged = f"{stage.rstrip('/')}/{path.lstrip('/')}" if stage and path else None
    title = _string(note, "doc_title") or _string(note, "doc_id")
    return Citation(title=title, url=_string(note, "source_url") or staged, text=_string(note, "text"))


def _table(table: ResultTable) -> Table:
    title = str(table.title) if table.title else None
    return Table(title=title, columns=list(map(str, table.columns)), rows=table.rows)


def _file(item: Json) -> File | None:
    kind = _string(item, "type")
    if kind == "asset" and (path := _string(item, "asset", "path")):
        name = posixpath.basename(path)
        return File(name=name, media_type=mimetypes.guess_type(name)[0], url=path, base64=None)
    if kind == "image" and (data := _string(item, "image", "data")):
        url, encoded = (data, None) if at(item, "image", "type") == "url" else (None, data)
        return File(name=None, media_type=_string(item, "image", "media_type"), url=url, base64=encoded)
    if kind in _FIGURES and (specification := _string(item, kind, f"{kind}_spec")):
        encoded = base64.b64encode(specification.encode(errors="surrogatepass")).decode()
        return File(name=_FIGURES[kind], media_type="application/json", url=None, base64=encoded)
    return None


def _string(fields: Json, *path: str) -> str | None:
    return value if isinstance(value := at(fields, *path), str) and value else None
