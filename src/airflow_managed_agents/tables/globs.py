"""
Finds what a glob matches, as Python's ``glob`` does: it follows links, and no wildcard matches a leading dot.

fsspec's own takes a folder that it fails to list for an empty one. Here the store's error is raised.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from glob import has_magic
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

Match = tuple[str, dict[str, Any]]

#: These list a whole tree at once, which saves a request for each folder.
_FLAT = {"s3", "gs"}


def matches(files: Any, pattern: str) -> dict[str, dict[str, Any]]:
    """What the store says of each match, by key."""
    parts = pattern.split("/")
    if parts[-1] != "**":
        return dict(_walk(files, "", parts))
    return {key: info for key, info in _walk(files, "", [*parts, "*"]) if info["type"] != "directory"}


def _walk(files: Any, folder: str, parts: list[str]) -> Iterator[Match]:
    """:param folder: It ends with a slash, or is empty."""
    part, *rest = parts
    with suppress(FileNotFoundError, NotADirectoryError):
        if not has_magic(part):
            key = folder + part
            yield from _walk(files, f"{key}/", rest) if rest else [(key, files.info(key))]
        elif part != "**":
            for key, info in _entries(files, folder, part):
                if not rest:
                    yield key, info
                elif info["type"] == "directory":
                    yield from _walk(files, f"{key}/", rest)
        elif _FLAT.intersection(files.protocol):
            for key, info in files.find(folder, detail=True).items():
                if _fits(key[len(folder) :].split("/"), parts):
                    yield key, info
        else:
            for below in _tree(files, folder):
                yield from _walk(files, below, rest)


def _tree(files: Any, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder) if isinstance(files, LocalFileSystem) else folder
    if real not in above:  # A link may lead back up.
        yield folder
        for key, info in _entries(files, folder, "*"):
            if info["type"] == "directory":
                yield from _tree(files, f"{key}/", (*above, real))


def _entries(files: Any, folder: str, part: str) -> Iterator[Match]:
    listed = []
    with suppress(FileNotFoundError):
        listed = files.ls(folder, detail=True)
    for info in listed:
        key = info["name"].rstrip("/")
        # An object store may list the folder's own marker.
        if len(key) > len(folder) and _is_named(key.rpartition("/")[2], part):
            if info.get("islink"):
                with suppress(FileNotFoundError):
                    info = files.info(key)  # A listing describes the link, and this what it leads to.
            yield key, info


def _fits(names: list[str], parts: list[str]) -> bool:
    if not (names and parts):
        return names == parts
    if parts[0] == "**":
        return _fits(names, parts[1:]) or (not names[0].startswith(".") and _fits(names[1:], parts))
    return _is_named(names[0], parts[0]) and _fits(names[1:], parts[1:])


def _is_named(name: str, part: str) -> bool:
    return (part.startswith(".") or not name.startswith(".")) and bool(_expression(part).match(name))


@lru_cache(maxsize=64)
def _expression(part: str) -> re.Pattern[str]:
    return re.compile(glob_translate(part))
