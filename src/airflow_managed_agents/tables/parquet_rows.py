"""Reads Parquet."""

import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

from airflow_managed_agents.tables.errors import refusal, said, shown
from airflow_managed_agents.tables.objects import as_json
from airflow_managed_agents.text import one_line, quoted
from airflow_managed_agents.values import NotPlain

_BATCH = 512
_PLAIN = ("string", "large_string", "bool", "null", "int", "uint")


def read_parquet(file: io.BufferedReader, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        # Without a buffer's size, a whole row group is read at once.
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        schema = table.schema_arrow
        if twice := [column for column, count in Counter(schema.names).items() if count > 1]:
            raise refusal(f"{name} has the column ", shown(twice[0]), " twice. Rename or drop one.")
        to_spell = [field.name for field in schema if not str(field.type).startswith(_PLAIN)]
        # pyarrow drops a time's nanoseconds from a row, but refuses to lose them in a cast.
        micro = pa.schema(f.with_type(pa.time64("us")) if f.type == pa.time64("ns") else f for f in schema)
        for batch in table.iter_batches(_BATCH, use_threads=False):
            for row in (batch if micro == schema else batch.cast(micro)).to_pylist(maps_as_pydicts="strict"):
                for column in to_spell:
                    row[column] = as_json(row[column], f"row[{column!r}]")
                number += 1
                yield row, f"{name}, row {number}"
    except NotPlain as error:
        raise refusal(f"{name}, row {number + 1}: it is not JSON data: ", quoted(one_line(str(error))), ".") from None
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise refusal(f"{name} cannot be read as Parquet from row {number + 1} on (", said(error), ").") from None
