from collections.abc import Iterator

__all__ = ["StringIO"]


class StringIO:
    """Enough for ``csv``: it is written at its end, and read from its start."""

    def __init__(self, initial_value: str = "", newline: str = "\n") -> None:
        self._pieces, self._read = [initial_value], 0

    def __enter__(self) -> "StringIO":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    def write(self, s: str) -> int:
        self._pieces.append(s)
        return len(s)

    def getvalue(self) -> str:
        if len(self._pieces) > 1:
            self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def seek(self, pos: int) -> None:
        self._read = pos

    def read(self, size: int = -1) -> str:
        text = self.getvalue()[self._read : None if size < 0 else self._read + size]
        self._read += len(text)
        return text

    def readline(self) -> str:
        end = self.getvalue().find("\n", self._read)
        return self.read(-1 if end < 0 else end + 1 - self._read)

    def readlines(self) -> list[str]:
        return list(self)
