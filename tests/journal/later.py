"""Whole parts, with good checksums, that hold what this release does not know."""

import base64
import json
import zlib

from airflow_managed_agents.journal import format

PARTS_OF_A_LATER_RELEASE = [
    format.seal({"index": 0, "count": 1, "data": base64.b64encode(zlib.compress(json.dumps([row]).encode())).decode()})
    for row in ({"kind": "from_the_future"}, {"kind": "slept", "at": 1, "sleep": "s", "from_the_future": 1})
]
