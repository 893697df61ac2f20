"""
Finds the candidates in an answer that is more than JSON, and says where each one stands.

- What is inside a value is data, be it a tag, a fence or another value, and also if the outer value is broken.
- The scan only moves forward, and the parser is handed slices. Its errors count lines from the start of what it was
  given, so parsing in place would take quadratic time.
"""

import re

from airflow_managed_agents.toolsets._answers import cues
from airflow_managed_agents.toolsets._answers.candidate import Candidate, Misfit, Place, parse
from airflow_managed_agents.toolsets._answers.placing import MID_SENTENCE, STARTS_LINE, placed
from airflow_managed_agents.toolsets._answers.shape import Shape
from airflow_managed_agents.toolsets._answers.words import NEAR, NUMBER, scalar, scalars_in

#: Values, fences and tags in one answer. Each costs microseconds, and 32 MB can hold ten million.
_MAX_PIECES = 100_000

_THINK = r"(?:[a-z]{1,20}:)?(?:think|thinking|thoughts?|reasoning|scratchpad)(?:[_-]process)?"
_OPENING = (
    rf"<(?i:{_THINK})(?:\s[^<>\n]{{0,200}})?(?<!/)>|\[THINK\]|◁think▷|<\|channel\|>analysis"
    rf"|<\|(?i:(?:begin_of|start)_{_THINK})\|>"
)
_CLOSING = rf"</(?i:{_THINK})\s?>|\[/THINK\]|◁/think▷|<\|channel\|>final|<\|(?i:end_(?:of_)?{_THINK})\|>"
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
_COMMENTS = re.compile(r"(?:(?:#|//)[^\n]*+\n\s*+)*+")
_QUOTED_FENCE = re.compile(r"^> ?(?:```|~~~)[^\n]*+(?:\n>[^\n]*+)++", re.M)
_TAG = re.compile(r"<(?P<closes>/)?(?!(?:pre|code)\b)(?P<name>[A-Za-z][\w:-]{0,40}+)(?: [^<>\n]{0,200}+)?>")
_WORDS = re.compile(r"\s*+\w")
_IN_TAG, _SHOWN = "it is within a tag that may hold reasoning", "it is introduced as an example"


def find(text: str, shape: Shape) -> list[Candidate]:
    """Return the objects, lists and fenced values in the answer's order, and then the scalars in its prose."""
    if not shape.free_text:
        text = _QUOTED_FENCE.sub(lambda quote: re.sub(r"(?m)^> ?", "", quote[0]), text)
    return _Scan(text, shape).run()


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

    def __init__(self, text: str, shape: Shape) -> None:
        self._text, self._shape = text, shape
        self._found: list[Candidate] = []
        # The positions in ``_found`` that are not doubted yet, so that each is visited once. Blocks come second.
        self._trusted: tuple[list[int], list[int]] = ([], [])
        self._tags: dict[str, int] = {}  # The open tags, and how much was found before each.
        self._prose: list[str] = []
        self._start = 0  # Where the last reasoning ended. What is before it says nothing about a value after it.
        self._unclosed = False  # Reasoning has begun and never ends.
        self._fence, self._label, self._body = "", "", -1  # The open fence's marks, its label and its content's start.
        self._shown = False  # The open fence is introduced as an example.

    def run(self) -> list[Candidate]:
        handlers = {"opening": self._tag, "closing": self._tag, "fence": self._marks, "value": self._value}
        position = 0
        for _ in range(_MAX_PIECES):
            piece = _PIECE.search(self._text, position)
            self._say(self._text[position : piece.start() if piece else None])
            if piece is None:
                return self._finish("".join(self._prose))
            position = piece.end() if piece["appendix"] else handlers[str(piece.lastgroup)](piece)
        raise Misfit(f"the answer has more than {_MAX_PIECES:,} JSON values, fences and tags")

    def _finish(self, prose: str) -> list[Candidate]:
        if (first := _TAG.match(prose)) and first["name"] in self._tags:
            self._doubt(_IN_TAG)
        if cues.REFUSES.search(prose):
            self._doubt("the answer also says what the agent cannot do")
        return [*self._found, *scalars_in(prose)]

    def _say(self, words: str) -> None:
        if self._unclosed or not _NOT_CODE.fullmatch(self._label):
            return
        self._prose.append(words)
        if cues.RETRACTS.search(words):
            self._doubt("the words after it take it back", blocks=True)
        for tag in _TAG.finditer(words):
            if self._shape.is_wrapper(tag["name"]):
                continue
            if tag["closes"]:
                goes_on = tag["name"] in self._tags and bool(_WORDS.match(words, tag.end()))
                self._doubt(_IN_TAG, since=self._tags.pop(tag["name"], 0), blocks=goes_on)
            else:
                self._tags.setdefault(tag["name"], len(self._found))

    def _doubt(self, why: str, *, since: int = 0, blocks: bool = False) -> None:
        """Doubt values that were found before the words that give cause."""
        for trusted in self._trusted[: 1 + blocks]:
            while trusted and trusted[-1] >= since:
                index = trusted.pop()
                self._found[index] = self._found[index]._replace(doubt=why)

    def _add(self, candidate: Candidate, doubt: str) -> None:
        if not re.fullmatch(_THINK, self._label):
            doubt = _IN_TAG if self._unclosed else _SHOWN if self._fence and self._shown else doubt
            if not doubt:
                self._trusted[candidate.place is Place.BLOCK].append(len(self._found))
            self._found.append(candidate._replace(doubt=doubt) if doubt else candidate)
            self._say("\n\ufffc\n")  # The words on its two sides must not read as one line.

    def _around(self, start: int, end: int) -> tuple[str, str]:
        return self._text[max(self._start, start - NEAR) : start], self._text[end : end + NEAR]

    def _tag(self, tag: re.Match[str]) -> int:
        before, after = self._around(*tag.span())
        if re.search(r"""(?:\w |[`"'])\Z""", before) and re.match(r"""[ .,`"']""", after):
            self._prose.append("" if self._unclosed else tag[0])  # A sentence may speak of the tag.
            if tag["closing"]:
                self._doubt(_IN_TAG)
        elif tag["closing"]:  # Some chat templates put the opening tag into the prompt.
            self._found, self._prose, self._start = [], [], tag.end()
            self._trusted, self._tags = ([], []), {}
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
        before = self._around(*marks.span())[0]
        starts_line = heading["title"] is not None and STARTS_LINE.search(before)
        if not (is_bare or starts_line or line or self._text.startswith(("{", "["), heading.end())):
            self._say(marks[0])  # A sentence speaks of fences.
            return marks.end()
        self._say("\n" if line else "\n\ufffc\n")
        self._fence, self._label, self._body = marks[0], label, heading.end()
        self._shown = cues.is_hedged(before, block=True)
        if line:
            value = scalar(line[1].strip(), Place.BLOCK if is_bare and label in ("", "json") else Place.STATED)
            if _NOT_CODE.fullmatch(label) or not value.worded:
                goes_on = self._around(*line.span())[1].lstrip("`~ \r\n")[:1].islower()
                is_quote = goes_on and not label and not cues.INTRODUCES.search(before.rstrip())
                value = value._replace(worded=value.worded or value.place is not Place.BLOCK)
                self._add(value, MID_SENTENCE if is_quote else "")
        return line.end(1) if line else heading.end()

    def _value(self, bracket: re.Match[str]) -> int:
        start = bracket.start()
        end, cut_off = _extent(self._text, start)
        value = self._text[start:end]
        before, after = self._around(start, end)
        fills_fence = bool(self._fence) and self._fence[:3].startswith(after.lstrip()[:3])
        is_body = start == self._body
        is_near = fills_fence and start - self._body < NEAR
        follows_comments = is_near and _COMMENTS.fullmatch(self._text, self._body, start)
        if not (is_body or _NOT_CODE.fullmatch(self._label) or follows_comments):
            return end  # A literal in code is no answer.
        where: tuple[Place, str] | None
        if cut_off:
            where = Place.STATED, ""
        elif is_body and fills_fence:
            where = Place.BLOCK if self._label in ("", "json") else Place.STATED, ""
        else:
            where = placed(value, before, after, self._shape, is_first=not self._found)
        if where:
            self._add(parse(value.rstrip(), where[0], cut_off=cut_off), where[1])
        else:
            self._say(value)
        return end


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
