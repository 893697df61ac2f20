"""
Finds the candidates in an answer that is more than JSON, and says where each one stands. It knows no type.

- What is inside a value is data, be it a tag, a fence or another value, and also if the outer value is broken.
- The scan only moves forward, and the parser is handed slices. Its errors count lines from the start of what it was
  given, so parsing in place would take quadratic time.
"""

import re
from dataclasses import replace

from airflow_managed_agents.toolsets._answers.candidate import Candidate, Misfit, Place, parse
from airflow_managed_agents.toolsets._answers.words import CITATION, CORRECTS, NEAR, NUMBER, scalar, scalars_in

#: Values, fences and tags in one answer. Each costs microseconds, and 32 MB can hold ten million.
_MAX_PIECES = 100_000

_THINK = r"(?:[a-z]{1,20}:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
_OPENING = rf"<(?i:{_THINK})(?:\s[^<>\n]{{0,200}})?(?<!/)>|\[THINK\]|◁think▷|<\|channel\|>analysis"
_CLOSING = rf"</(?i:{_THINK})\s?>|\[/THINK\]|◁/think▷|<\|channel\|>final"
_OPENS, _CLOSES, _MORE = re.compile(rf"\s*+({_OPENING})"), re.compile(_CLOSING), re.compile(r"\S")
#: A bracket that begins JSON, however badly. Prose has others, as in "[see below]", "{name}" and "[0, 1)".
_BRACKET = (
    r"""\{(?=\s*+(?:["'“{}#]|\\"|/[/*]|\.\.\.|\w++\s*+:|\Z))"""
    rf"""|\[(?!{NUMBER}, ?{NUMBER}\))(?=\s*+(?:["'“\[\]{{]|\\"|/[/*]|\#\s|\.\.\.|\w++,\s*+[\[{{]|\Z"""
    rf"|(?:{NUMBER}|(?i:true|false|null|none|nan|-?infinity))\s*+(?:[,\]]|\Z)))"
)
#: What the vendor toolsets add to an answer: a heading, then a line for each row or source.
_APPENDIX = (
    r"(?:\A|\n\n)Table: [^\n]*+(?:\n(?:\||\(only )[^\n]*+)++|\n\nSources:(?:\n(?:[-*] |\[?\d{1,3}[].)])[^\n]*+)++"
)
_PIECE = re.compile(
    rf"(?=[\nT<◁`~{{\[])(?:(?P<appendix>{_APPENDIX})|(?P<opening>{_OPENING})|(?P<closing>{_CLOSING})"
    rf"|(?P<fence>`{{3,}}+|~{{3,}}+)|(?P<value>{_BRACKET}))"
)
_IN_VALUE = re.compile(
    rf'"(?:[^"\\\n]++|\\.?)*+"?|(?P<end>```|~~~|{_CLOSING}|\n\n(?:Table: |Sources:\n))'
    r"|(?P<open>[{\[])|(?P<close>[]}])"
)
#: What follows the marks that open a fence: a label, perhaps a title, and the space before the content.
_HEADING = re.compile(r"[ \t]*+(?P<label>[\w+#.-]*+)(?P<title>[^\n`{\[]{0,200}+)\n\s*+|[ \t]*+(?i:json)?+\s*+")
_ONE_LINE = re.compile(r'("(?:[^"\\\n]++|\\.)*+"|[^\n`~{\[]++)\s*+(?:```|~~~)')
_NOT_CODE = re.compile(r"|json\w?|te?xt|plaintext|markdown|md|output")

_FOOTNOTE = re.compile(r'\[\[?\d{1,3}(?:[,;] ?(?:\d{1,3}|[a-z][^\[\]"\n]{0,30})){0,20}\]\]?|\[\s*\]|\{\s*\}')
_STARTS_LINE = re.compile(r"(?:\A|\n|<[\w|]+>)[ \t*`>]*\Z")
_ENDS_LINE = re.compile(rf"(?:[ \t\r*`.]|{CITATION}|</\w+>)*+(?:\n|\Z)")
_INTRODUCES = re.compile(r"(?:[:\uff1a]|\b(?:is|are|should be))[ \t*`]*\Z")
_NAMES_SOURCES = re.compile(r"\b(?:sources?|references?|refs?|citations?|footnotes?|see)\b[\w ]{0,12}[\s:*]*\Z", re.I)
_NAMES_EXAMPLE = re.compile(r"\b(?:example(?: was| is)?|for instance|such as|e\.g\.)[\s,:*`]*\Z", re.I)
_MORE_JSON = re.compile(r"""\s*+(?:,\s*+)?[\]}]|\s*+,\s*+["'][^\n"']*+["']\s*+:""")


def find(text: str) -> list[Candidate]:
    """Return the objects, lists and fenced values in the answer's order, and then the scalars in its prose."""
    return _Scan(text).run()


def after_reasoning(text: str) -> str:
    """Drop the reasoning that an answer begins with. Within free text, a tag anywhere else may be a part of it."""
    position = 0
    while opening := _OPENS.match(text, position):
        position = _end_of_reasoning(text, opening[1], opening.end())
        if not position or not _MORE.search(text, position):
            raise Misfit("the answer is only reasoning, and ends before it gives a value")
    return text[position:].lstrip() if position else text


def _end_of_reasoning(text: str, opening: str, start: int) -> int:
    """Where the tag that closes it ends, or 0."""
    return next((end.end() for end in _CLOSES.finditer(text, start) if _name_of(end[0]) == _name_of(opening)), 0)


class _Scan:
    """One pass over an answer. Each method that handles a piece returns the position to go on from."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._found: list[Candidate] = []
        self._prose: list[str] = []
        self._start = 0  # Where the last reasoning ended. What is before it says nothing about a value after it.
        self._unclosed = False  # Reasoning has begun and never ends.
        self._fence, self._label, self._body = "", "", -1  # The open fence's marks, its label and its content's start.

    def run(self) -> list[Candidate]:
        handlers = {"opening": self._tag, "closing": self._tag, "fence": self._marks, "value": self._value}
        position = 0
        for _ in range(_MAX_PIECES):
            piece = _PIECE.search(self._text, position)
            self._say(self._text[position : piece.start() if piece else None])
            if piece is None:
                return [*self._found, *scalars_in("".join(self._prose))]
            position = piece.end() if piece["appendix"] else handlers[str(piece.lastgroup)](piece)
        raise Misfit(f"the answer has more than {_MAX_PIECES:,} JSON values, fences and tags")

    def _say(self, words: str) -> None:
        if not self._unclosed and _NOT_CODE.fullmatch(self._label):
            self._prose.append(words)

    def _add(self, candidate: Candidate) -> None:
        if not re.fullmatch(_THINK, self._label):
            self._found.append(replace(candidate, place=Place.DOUBTFUL) if self._unclosed else candidate)
            self._say("\n\ufffc\n")  # The words on its two sides must not read as one line.

    def _around(self, start: int, end: int) -> tuple[str, str]:
        return self._text[max(self._start, start - NEAR) : start], self._text[end : end + NEAR]

    def _tag(self, tag: re.Match[str]) -> int:
        before, after = self._around(*tag.span())
        if re.search(r"""(?:\w |[`"'])\Z""", before) and re.match(r"""[ .,`"']""", after):
            self._say(tag[0])  # A sentence speaks of the tag.
        elif tag["closing"]:  # Some chat templates put the opening tag into the prompt.
            self._found, self._prose, self._start = [], [], tag.end()
            self._unclosed, self._fence, self._label = False, "", ""
        elif not self._unclosed:
            if end := _end_of_reasoning(self._text, tag[0], tag.end()):
                self._say("\n")
                self._start = end
                return end
            self._say("\n\ufffc")
            self._unclosed = True
        return tag.end()

    def _marks(self, marks: re.Match[str]) -> int:
        heading = _HEADING.match(self._text, marks.end())
        assert heading  # Its second form matches anywhere.
        label = (heading["label"] or "").lower()
        if self._fence and marks[0].startswith(self._fence) and label != "json":
            self._fence = self._label = ""
            return marks.end()
        line = _ONE_LINE.match(self._text, heading.end())
        is_bare = heading["title"] is not None and not heading["title"].strip()
        starts_line = heading["title"] is not None and _STARTS_LINE.search(self._around(*marks.span())[0])
        if not (is_bare or starts_line or line or self._text.startswith(("{", "["), heading.end())):
            self._say(marks[0])  # A sentence speaks of fences.
            return marks.end()
        self._say("\n" if line else "\n\ufffc\n")
        self._fence, self._label, self._body = marks[0], label, heading.end()
        if line:
            value = scalar(line[1].strip(), Place.BLOCK if is_bare and label in ("", "json") else Place.STATED)
            if _NOT_CODE.fullmatch(label) or not value.worded:
                self._add(replace(value, worded=value.worded or value.place is not Place.BLOCK))
        return line.end(1) if line else heading.end()

    def _value(self, bracket: re.Match[str]) -> int:
        start = bracket.start()
        end, cut_off = _extent(self._text, start)
        value = self._text[start:end]
        if start != self._body and not _NOT_CODE.fullmatch(self._label):
            return end  # A literal in code is no answer.
        if place := Place.STATED if cut_off else self._place(value, start, end):
            self._add(parse(value.rstrip(), place, cut_off=cut_off))
        else:
            self._say(value)
        return end

    def _place(self, value: str, start: int, end: int) -> Place | None:
        """Say where a value stands, or ``None`` if its brackets are only punctuation."""
        before, after = self._around(start, end)
        if start == self._body and self._fence[:3].startswith(after.lstrip()[:3]):
            return Place.BLOCK if self._label in ("", "json") else Place.STATED
        if _MORE_JSON.match(after) or re.search(r"""["']\s*:\s*\Z""", before):
            return Place.ASIDE  # It is a part of a value whose start is missing.
        if start - self._start < NEAR and not before.strip() and re.match(r"[ \t\r]*(?:\n\r?\n|\Z)", after):
            return Place.BLOCK
        if value[0] == "[" and (after[:1] == "(" or re.search(r"[A-Za-z0-9_\])]\Z", before)):
            return None  # A link, a subscript, or a citation mark that hangs on a word or on another mark.
        starts_line, introduced = _STARTS_LINE.search(before), _INTRODUCES.search(before)
        if _FOOTNOTE.fullmatch(value):
            # "[1]" is a footnote, "[ ]" a check box and "{}" a figure of speech, unless they are put forward.
            if _NAMES_SOURCES.search(before) or (after[:1] == "[" and "," not in value):
                return None
            if not introduced and not (starts_line and _ENDS_LINE.match(after)):
                return Place.DOUBTFUL if CORRECTS.search(before.rpartition("\n")[2]) else None
        if _NAMES_EXAMPLE.search(before):
            return Place.ASIDE
        return Place.STATED if starts_line or introduced or re.search(r"[.!?。][ *`]*\Z", before) else Place.INLINE


def _extent(text: str, start: int) -> tuple[int, bool]:
    """Return where the value that begins at ``start`` ends, and whether it is cut off there."""
    depth = 0
    for token in _IN_VALUE.finditer(text, start):
        if (kind := token.lastgroup) == "end":
            return token.start(), True
        if kind and not (depth := depth + (1 if kind == "open" else -1)):
            return token.end(), False
    return len(text), True


def _name_of(tag: str) -> list[str]:
    """The word that an opening tag and its closing tag share, so that ``</thinking>`` can close ``<think>``."""
    return re.findall("think|thought|reasoning|scratchpad|channel", tag.lower())[:1]
