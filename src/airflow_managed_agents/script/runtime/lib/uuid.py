import hashlib
import random
from typing import Any

from .. import host

__all__ = ["NAMESPACE_DNS", "NAMESPACE_OID", "NAMESPACE_URL", "UUID", "uuid3", "uuid4", "uuid5"]

#: Not the script's own generator: after ``random.seed(1)``, every Dag run would make the same ids.
_chance = random.Random(f"uuid {host.seed}")


class UUID:
    def __init__(self, hex: str | None = None, *, int: Any = None, version: Any = None) -> None:
        number = int if hex is None else _read(hex)
        if version is not None:
            number = number & ~(0xF << 76 | 0x3 << 62) | version << 76 | 0x2 << 62
        self.int, self.hex = number, f"{number:032x}"
        self.bytes = bytes.fromhex(self.hex)
        self.version = number >> 76 & 0xF if number >> 62 & 0x3 == 0x2 else None

    def __str__(self) -> str:
        return "-".join([self.hex[:8], self.hex[8:12], self.hex[12:16], self.hex[16:20], self.hex[20:]])

    def __repr__(self) -> str:
        return f"UUID('{self}')"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UUID) and self.hex == other.hex

    def __hash__(self) -> Any:
        return hash(self.hex)

    def _wf_data(self) -> str:
        return str(self)


def _read(text: str) -> int:
    digits = text.removeprefix("urn:").removeprefix("uuid:").strip("{}").replace("-", "")
    if len(digits) != 32:
        raise ValueError("badly formed hexadecimal UUID string")
    return int(digits, 16)


NAMESPACE_DNS = UUID("6ba7b810-9dad-11d1-80b4-00c04fd430c8")
NAMESPACE_URL = UUID("6ba7b811-9dad-11d1-80b4-00c04fd430c8")
NAMESPACE_OID = UUID("6ba7b812-9dad-11d1-80b4-00c04fd430c8")


def uuid3(namespace: UUID, name: str) -> UUID:
    return UUID(hashlib.md5(namespace.bytes + name.encode()).hexdigest(), version=3)


def uuid4() -> UUID:
    return UUID(int=_chance.getrandbits(128), version=4)


def uuid5(namespace: UUID, name: str) -> UUID:
    return UUID(hashlib.sha1(namespace.bytes + name.encode()).hexdigest()[:32], version=5)
