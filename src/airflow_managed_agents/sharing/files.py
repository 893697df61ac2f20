"""One file of a ledger or a cache. Every later release must read what this module writes."""

import hashlib
import json
import zlib
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from cryptography.fernet import MultiFernet

from airflow_managed_agents.journal.damage import OutOfReach, Unreadable
from airflow_managed_agents.journal.shelf import decrypted
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay import events as ev

VERSION = 1


def name_of(*content: Any) -> str:
    """What a file is called. No key or prompt can be read from it, or can lead it out of its folder."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return f"{digest[:2]}/{digest}"


def pack(name: str, content: dict[str, Any], cipher: MultiFernet | None) -> bytes:
    content = {"name": name, **content}  # A file that was copied over another is noticed.
    if cipher:
        content = {"encrypted": cipher.encrypt(json.dumps(content).encode()).decode()}
    return json.dumps({"version": VERSION, "checksum": _checksum(content), **content}).encode()


def unpack(name: str, data: bytes, cipher: MultiFernet | None) -> dict[str, Any]:
    """Raises ``Unreadable``, or ``OutOfReach`` for a file that is whole."""
    try:
        content = dict(json.loads(data))
        if content.pop("version") > VERSION:
            raise OutOfReach("has a newer format; upgrade the provider")
        if content.pop("checksum") != _checksum(content):
            raise Unreadable("is damaged")
        if "encrypted" in content:
            content = json.loads(decrypted(content["encrypted"], cipher))
        if content.pop("name") != name:
            raise Unreadable("belongs under another name")
    except Unreadable:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Unreadable("is damaged") from None
    return content


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


@dataclass(frozen=True, kw_only=True)
class Said:
    """An agent's answer, unread, as the journal has it."""

    answer: Any
    parts: dict[str, Any] | None = None
    request_id: str | None = None
    #: The fallback that gave it.
    agent: str | None = None
    #: It lacks a secret, so no script may be given it.
    masked: bool = False

    @classmethod
    def read(cls, content: dict[str, Any]) -> Self:
        return cls(**{each.name: content[each.name] for each in fields(cls) if each.name in content})

    @classmethod
    def of(cls, ending: ev.CallEnded, answer: Any, parts: Any, *, masked: bool = False) -> Self:
        return cls(answer=answer, parts=parts, request_id=ending.request_id, agent=ending.agent, masked=masked)

    def to_store(self, *, encrypted: bool) -> "Said":
        """A secret is stored only encrypted."""
        said = [self.answer, self.parts]
        if encrypted or (hidden := masked(said)) is said:
            return self
        return replace(self, answer=hidden[0], parts=hidden[1], masked=True)
