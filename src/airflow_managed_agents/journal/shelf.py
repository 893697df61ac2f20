"""
Where a write's bytes go, and in what form: cut into parts or behind a pointer to an object, and plain or encrypted.
"""

import base64
import re
import secrets
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from airflow_managed_agents.journal.damage import OutOfReach, Unreadable

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

_NAME = re.compile(r"[0-9a-f]{20}")
_NO_KEYS = "is encrypted, and [managed_agents] encryption_keys is not set; set it"


class Objects(Protocol):
    """Blocking access to one task instance's objects. Those that are to be ``kept`` are apart from the others."""

    @property
    def place(self) -> str:
        """A short digest of where they are."""

    def prove(self, *, kept: bool) -> None: ...
    def get(self, name: str, *, kept: bool) -> bytes | None: ...
    def put(self, name: str, data: bytes, *, kept: bool) -> None: ...
    def delete_all(self) -> None: ...


class Shelf:
    def __init__(self, objects: Objects | None = None, cipher: "MultiFernet | None" = None) -> None:
        self.objects, self._cipher = objects, cipher

    @property
    def encrypts(self) -> bool:
        return self._cipher is not None

    def put(self, data: bytes, *, keep: bool, part_size: int, object_size: int) -> list[dict[str, Any]]:
        """Return the parts that stand for ``data``. If that takes an object, it has been stored by then."""
        form: dict[str, Any] = {"encrypted": True} if self._cipher else {}
        data = self._cipher.encrypt(data) if self._cipher else data
        if self.objects and len(data) >= object_size:
            # No name is used twice, so a worker that Airflow has given up on cannot spoil another's object.
            self.objects.put(name := secrets.token_hex(10), data, kept=keep)
            form |= {
                "object": name,
                "in": self.objects.place,
                "crc": zlib.crc32(data),
                **({"kept": True} if keep else {}),
            }
            return [{"index": 0, "count": 1, **form}]
        text = data.decode() if self._cipher else base64.b64encode(data).decode()  # Fernet's token is text already.
        pieces = [text[start : start + part_size] for start in range(0, len(text), part_size)]
        return [{"index": i, "count": len(pieces), "data": piece, **form} for i, piece in enumerate(pieces)]

    def get(self, parts: Sequence[dict[str, Any]]) -> bytes:
        """Return the data of a write's parts, or raise ``Unreadable``. Any other error is the object store's."""
        encrypted = parts[0].get("encrypted")
        if encrypted and self._cipher is None:
            raise OutOfReach(_NO_KEYS)
        if "object" in parts[0]:
            data = self._object(parts[0])
        else:
            try:
                text = "".join(part["data"] for part in parts)
                data = text.encode() if encrypted else base64.b64decode(text)
            except (ValueError, KeyError, TypeError) as error:
                raise Unreadable(f"holds what this release cannot read ({error!r})") from error
        return decrypted(data, self._cipher) if encrypted else data

    def _object(self, pointer: dict[str, Any]) -> bytes:
        # Whoever may edit the task's state can write a pointer, so it must not lead anywhere else.
        if not (isinstance(name := pointer["object"], str) and _NAME.fullmatch(name)):
            raise Unreadable("is damaged")
        if self.objects is None:
            raise OutOfReach("is in object storage, and [managed_agents] journal_path is not set; set it")
        if (data := self.objects.get(name, kept=bool(pointer.get("kept")))) is None:
            if pointer.get("in") != self.objects.place:
                raise OutOfReach(
                    "was stored under another [managed_agents] journal_path; set or mount that, or copy its objects"
                )
            raise Unreadable(f"points at the object {name}, which is missing or has expired")
        if zlib.crc32(data) != pointer.get("crc"):
            raise Unreadable(f"points at the object {name}, which is damaged")
        return data


def decrypted(token: bytes | str, cipher: "MultiFernet | None") -> bytes:
    """The token's checksum must have passed, so that a failure is no damage."""
    from cryptography.fernet import InvalidToken

    if cipher is None:
        raise OutOfReach(_NO_KEYS)
    try:
        return cipher.decrypt(token)
    except InvalidToken:
        raise OutOfReach("is encrypted with a key that [managed_agents] encryption_keys lacks; add it") from None


#: All in the state store, and not encrypted.
PLAIN = Shelf()
