"""The attributes of the types that a script's values can have, as CPython has them."""

import asyncio
import collections
import datetime
import decimal
import hashlib
import logging
import pathlib
import random
import re
import time
import uuid
from inspect import isbuiltin, isroutine

#: Monty finds a method of these only where it is called.
BUILT_IN: tuple[type, ...] = (
    *(str, bytes, int, float, list, tuple, dict, set, frozenset),
    *(collections.Counter, collections.defaultdict, collections.deque, decimal.Decimal, random.Random),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
)
_OTHERS = (
    *(asyncio.Task, asyncio.Queue, ExceptionGroup, hashlib.sha1(), logging.Logger, pathlib.Path, range),
    *(re.Match, re.Pattern, time.struct_time, uuid.UUID),
)
#: ``runtime/host.py`` describes it.
METHODS: dict[str, dict[str, bool]] = {}
for _kind in BUILT_IN:
    for _name in dir(_kind):
        if not _name.startswith("_") and isroutine(_method := getattr(_kind, _name)):
            METHODS.setdefault(_name, {})[_kind.__name__] = isbuiltin(_method)

ATTRIBUTES = frozenset(name for kind in (*BUILT_IN, *_OTHERS) for name in dir(kind)) | {"reason", "msg", "pos"}
