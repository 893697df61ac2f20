"""The rewritten script calls :func:`with_members` on each class, and iterates over ``_wf_members`` in its place."""

from typing import Any

__all__ = ["Enum", "IntEnum", "StrEnum", "auto", "unique"]


class auto:
    pass


def unique(enumeration: Any) -> Any:
    return enumeration


class Enum:
    name: str
    value: Any
    _wf_members: Any = ()

    def __new__(cls, value: Any) -> Any:
        for member in cls._wf_members:
            if member is value or member.value == value:
                return member
        if (member := cls._missing_(cls, value)) is None:
            raise ValueError(f"{value!r} is not a valid {cls.__name__}")
        return member

    def __init__(self, value: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{type(self).__name__}.{self.name}: {self.value!r}>"

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __deepcopy__(self, memo: object) -> "Enum":
        return self

    def _wf_data(self) -> Any:
        return self.value

    def _missing_(self: Any, value: Any) -> Any:
        return None


class LikeItsValue:
    """What ``str`` or ``int`` among the bases makes of an enum, as far as a class of Monty's can be one."""

    value: Any

    def __eq__(self, other: object) -> Any:
        return self.value == (other.value if isinstance(other, LikeItsValue) else other)

    def __hash__(self) -> int:
        return hash(self.value)

    def _wf_rank(self) -> Any:
        return self.value


class StrEnum(LikeItsValue, Enum):
    def __str__(self) -> str:
        return str(self.value)


class IntEnum(LikeItsValue, Enum):
    def __str__(self) -> str:
        return str(self.value)

    def __index__(self) -> Any:
        return self.value

    def __int__(self) -> Any:
        return self.value


def with_values(data: Any) -> Any:
    """For ``json.dumps``, to which such a member is its value."""
    if isinstance(data, dict):
        return {with_values(key): with_values(item) for key, item in data.items()}
    if isinstance(data, (list, tuple)):
        return [with_values(item) for item in data]
    return data.value if isinstance(data, LikeItsValue) else data


def with_members(kind: Any, names: list[str]) -> Any:
    kind._wf_members, kind.__members__, last = [], {}, 0
    kind._missing_ = getattr(kind._missing_, "function", kind._missing_)  # A script writes it as a classmethod.
    for name in names:
        if isinstance(value := getattr(kind, name), auto):
            value = name.lower() if issubclass(kind, StrEnum) else last + 1
        last = value if isinstance(value, int) else last
        if not (same := [member for member in kind._wf_members if member.value == value]):
            same = [object.__new__(kind)]
            same[0].name, same[0].value = name, value
            kind._wf_members += same
        kind.__members__[name] = same[0]
        setattr(kind, name, same[0])
    return kind
