"""What is found wrong with a script before it runs."""

import ast
from typing import NamedTuple

#: A node's type and span, which are the same in every parse of one script.
Place = tuple[str, int, int, int | None, int | None]


class Finding(NamedTuple):
    """``certain`` findings stop the run before any call; the others are warnings."""

    line: int
    message: str
    certain: bool = True
    #: What CPython would run and the sandbox cannot. If the script gets there, it ends with the message.
    lack: Place | None = None
    #: It would certainly go wrong if it ran.
    is_fault: bool = True


def doubt(line: int, message: str) -> Finding:
    return Finding(line, message, certain=False, is_fault=False)


def place_of(node: ast.expr | ast.stmt) -> Place:
    return type(node).__name__, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def never_awaited(name: str) -> str:
    return f"{name} is never awaited, so it would not run. Put `await` before it."
