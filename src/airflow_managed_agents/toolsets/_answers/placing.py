"""What the text on its two sides says of an object or a list that does not fill a fence."""

import re

from airflow_managed_agents.toolsets._answers import cues
from airflow_managed_agents.toolsets._answers.candidate import Place
from airflow_managed_agents.toolsets._answers.shape import Shape
from airflow_managed_agents.toolsets._answers.words import NEAR

MID_SENTENCE = "it is in the middle of a sentence"
STARTS_LINE = re.compile(r"(?:\A|\n|<[\w|]+>)[ \t*`>]*\Z")
_TRAILER = rf"(?:[ \t\r*`.!。]|{cues.CITATION}|</\w+>)*+"
_ENDS_LINE, _ENDS_PARAGRAPH = re.compile(rf"{_TRAILER}(?:\n|\Z)"), re.compile(rf"{_TRAILER}(?:\n\s*?\n|\s*+\Z)")
_FOOTNOTE = re.compile(r'\[\[?\d{1,3}(?:(?P<more>[,;] ?\d{1,3})|[,;] ?[a-z][^\[\]"\n]{0,30}){0,20}\]\]?')
_HANGS_ON, _ENDS_SENTENCE = re.compile(r"[A-Za-z0-9_\])]"), re.compile(r"[.!?。][ *`]*\Z")
_ONE_MARK = re.compile(r"\[\d{1,3}\]|【")
_MORE_JSON = re.compile(r"""\s*+(?:,\s*+)?[\]}]|\s*+,\s*+["'][^\n"']*+["']\s*+:""")
_JSON_KEY = re.compile(r"""["']\s*:\s*\Z""")
_QUOTED_WORD = re.compile(r"""\w (["'])[^\n"']*+\1:\s*\Z""")
_YAML_KEY = re.compile(r"(?:\A|\n)[ -]*+(\w++):[\s-]*+\Z")


def placed(value: str, before: str, after: str, shape: Shape, *, is_first: bool) -> tuple[Place, str] | None:
    """Say where a value stands and why it is doubted, if it is. ``None`` means that its brackets are punctuation."""
    # Most cues end where the value begins and hold no bracket, so the text before the last one need not be searched.
    lead = before[max(before.rfind("]"), before.rfind("}"), 0) :]
    if _MORE_JSON.match(after) or (_JSON_KEY.search(lead) and not _QUOTED_WORD.search(before)):
        return Place.ASIDE, ""  # It is a part of a value whose start is missing.
    if len(before) < NEAR and not before.strip() and re.match(r"[ \t\r]*(?:\n\r?\n|\Z)", after):
        return Place.BLOCK, ""
    if value[0] == "[" and (after[:1] == "(" or _HANGS_ON.match(before[-1:])):
        return None  # A link, a subscript, or a citation mark that hangs on a word or on another mark.
    starts_line, introduced = STARTS_LINE.search(lead), cues.INTRODUCES.search(lead)
    is_alone, is_empty = starts_line and _ENDS_LINE.match(after), not value[1:-1].strip()
    mark = _FOOTNOTE.fullmatch(value)
    if mark and (cues.NAMES_SOURCES.search(before) or (after[:1] == "[" and "," not in value)):
        return None
    if value == "[ ]" and not _ENDS_LINE.match(after):
        return None  # A check box.
    if (mark or is_empty) and not introduced and not is_alone:
        # In a sentence, "[1]" is a footnote and "{}" a figure of speech. So is "[2, 3]" among other footnotes,
        # unless it follows a value, which it may correct.
        is_list = value == "[]" or (mark and mark["more"] and not (is_first and _ONE_MARK.search(before + after)))
        is_rival = is_list or cues.CORRECTS.search(before.rpartition("\n")[2])
        return (Place.INLINE, MID_SENTENCE) if is_rival else None
    if cues.NAMES_EXAMPLE.search(lead):
        return Place.ASIDE, ""
    place = Place.STATED if starts_line or introduced or _ENDS_SENTENCE.search(lead) else Place.INLINE
    if cues.is_hedged(before, block=False):
        return place, "its sentence only supposes or quotes it"
    if (key := _YAML_KEY.search(lead)) and key[1] in shape.fields:
        return place, "it is given as one field of a larger value"
    if is_empty and value[0] == "{":
        return place, "it is an empty object among words"
    is_named = cues.NAMES_ANSWER.search(lead) or (is_alone and cues.INTRODUCES.search(lead.rstrip()))
    if mark and not mark["more"] and not is_named:
        return place, "it looks like a footnote"
    if (is_empty or not shape.fields) and not is_alone and not _ENDS_PARAGRAPH.match(after):
        return place, "its paragraph goes on after it"
    return place, ""
