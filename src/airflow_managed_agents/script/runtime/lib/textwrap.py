import re
from collections.abc import Callable
from typing import Any

__all__ = ["dedent", "fill", "indent", "shorten", "wrap"]

_SPACE = " \t\n\r\f\v"
#: A line may break after a hyphen between two words, and on either side of a dash.
_BREAK = re.compile(
    r"(?:(?<=[^\d\W]{2}-)|(?<=[^\d\W]-[^\d\W]-))(?=[^\d\W]-?[^\d\W])|(?<=[\w!\"'&.,?])(?=--+\w)"
    r"|(?<=[\w!\"'&.,?]--)(?=\w)|(?<=[\w!\"'&.,?]---)(?=\w)"
)


def dedent(text: str) -> str:
    lines = [line if line.strip(" \t") else "" for line in text.split("\n")]
    margins = [line[: len(line) - len(line.lstrip(" \t"))] for line in lines if line]
    margin = min(margins, default="")
    while not max(margins, default="").startswith(margin):
        margin = margin[:-1]
    return "\n".join([line[len(margin) :] for line in lines])


def indent(text: str, prefix: str, predicate: Callable[[str], object] | None = None) -> str:
    wanted = predicate or (lambda line: line.strip())
    return "".join([prefix + line if wanted(line) else line for line in text.splitlines(True)])


def wrap(
    text: str,
    width: int = 70,
    *,
    initial_indent: str = "",
    subsequent_indent: str = "",
    break_long_words: bool = True,
    break_on_hyphens: bool = True,
    max_lines: int | None = None,
    placeholder: str = " [...]",
) -> list[str]:
    if width <= 0:
        raise ValueError(f"invalid width {width!r} (must be > 0)")
    if max_lines is not None and len(placeholder.lstrip()) + len(initial_indent) > width:
        raise ValueError("placeholder too large for max width")
    runs = re.findall(" +|[^ ]+", re.sub(f"[{_SPACE}]", " ", text.expandtabs()))
    words = [word for run in runs for word in (_BREAK.split(run) if break_on_hyphens and "-" in run else [run])]
    words.reverse()
    lines: list[str] = []
    while words:
        margin = subsequent_indent if lines else initial_indent
        if lines and not words[-1].strip():
            words.pop()
        room = width - len(margin)
        if not (line := _take_line(words, room, break_long_words, break_on_hyphens)):
            continue
        is_the_end = len(words) <= 1 and not "".join(words).strip() and len("".join(line)) <= room
        if max_lines is not None and len(lines) + 1 >= max_lines and not is_the_end:
            return _cut_short(lines, margin, line, width, placeholder)
        lines.append(margin + "".join(line))
    return lines


def _take_line(words: list[str], room: int, break_long_words: bool, break_on_hyphens: bool) -> list[str]:
    line, used = [], 0
    while words and used + len(words[-1]) <= room:
        used += len(words[-1])
        line.append(words.pop())
    if words and len(words[-1]) > room:
        if break_long_words:
            head = words[-1][: room - used if room > 0 else 1]
            if break_on_hyphens and head.rpartition("-")[0].strip("-"):
                head = head[: head.rindex("-") + 1]
            line.append(head)
            words[-1] = words[-1][len(head) :]
        elif not line:
            line.append(words.pop())
    return line[:-1] if line and not line[-1].strip() else line


def _cut_short(lines: list[str], margin: str, line: list[str], width: int, placeholder: str) -> list[str]:
    while line:
        if line[-1].strip() and len(last := margin + "".join(line) + placeholder) <= width:
            return [*lines, last]
        line.pop()
    if lines and len(last := lines[-1].rstrip() + placeholder) <= width:
        return [*lines[:-1], last]
    return [*lines, margin + placeholder.lstrip()]


def fill(text: str, width: int = 70, **options: Any) -> str:
    return "\n".join(wrap(text, width, **options))


def shorten(text: str, width: int, **options: Any) -> str:
    return fill(" ".join(text.split()), width, max_lines=1, **options)
