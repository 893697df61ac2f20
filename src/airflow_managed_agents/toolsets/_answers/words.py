"""Numbers and words as candidates. Prose is full of them, so one counts only if it is alone or is announced."""

import json
import re
from collections.abc import Iterator

from airflow_managed_agents.toolsets._answers.candidate import Candidate, Misfit, Place, parse
from airflow_managed_agents.toolsets._answers.cues import CITATION, CORRECTS

#: How many characters on each side of a value are looked at.
NEAR = 120
NUMBER = r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?"

_MAX_MENTIONS = 100_000
_LAST_CITATIONS = re.compile(rf"(?<=\S)(?:\s?(?:{CITATION}))++\.?\Z")
_MENTION = re.compile(
    r"(?:(?P<label>\b(?:answer|result)\**+:)|<answer>"
    r"|(?:^|[.!] )(?:\w{1,10}, |so )?the (?:final )?(?:answer|result) is\b:?)"
    r"[\s*]*+(?P<announced>[^\n]{1,200}+)(?:\s*+</answer>)?$"
    rf'|^[ \t]*+(?P<alone>{NUMBER}|[\w-]++|"[^\n]*")[ \t\r]*+$',
    re.I | re.M,
)
#: All that a sentence may say before its label. Any other word, as in "Previous result:", may name another value.
_BEFORE_LABEL = re.compile(r"(?:\A|\n|[.!] )[ \t*#>-]*+(?:here(?: is|'s) )?(?:the |my )?\**(?:final )?\Z", re.I)


def scalar(words: str, place: Place) -> Candidate:
    """Take words as JSON, or else as a string. A bare word fits a ``Literal``, an ``Enum`` or a date."""
    if not words.startswith(("{", "[")) and not (value := parse(words, place)).fault:
        return value
    return Candidate(json.dumps(words), place, words, worded=True)


def all_words(text: str, *, free_text: bool) -> Candidate:
    """Take all that precedes the vendor's appendix as one scalar. Free text loses only a table that has rows."""
    appendix = re.search(r"\n\n(?:Sources:\n|Table: " + (r"[^\n]*+\n\|)" if free_text else ")"), text)
    return scalar(text[: appendix.start() if appendix else None].strip(), Place.STATED)


def scalars_in(prose: str) -> Iterator[Candidate]:
    """Only the sole line, or what is announced at the very end, can be the answer. Other scalars can contradict it."""
    prose = prose.strip()
    if "\n" not in prose:
        yield _trimmed(prose, Place.STATED)
    for count, mention in enumerate(_MENTION.finditer(prose)):
        if count == _MAX_MENTIONS:
            raise Misfit(f"the answer has more than {_MAX_MENTIONS:,} lines that may be its value")
        is_last = mention["announced"] and mention.end() == len(prose)
        is_plain = is_last and (not mention["label"] or _BEFORE_LABEL.search(prose[: mention.start()][-NEAR:]))
        yield _trimmed(mention["announced"] or mention["alone"], Place.STATED if is_plain else Place.ASIDE)
    if CORRECTS.search(ending := prose[-NEAR:]):
        yield _trimmed(ending.split()[-1].rstrip(".!"), Place.STATED)._replace(doubt="it is only the last word")


def _trimmed(words: str, place: Place) -> Candidate:
    words = words.strip().removeprefix("<answer>").removesuffix("</answer>").strip()
    if marks := _LAST_CITATIONS.search(words, max(0, len(words) - NEAR)):
        words = words[: marks.start()]
    words = words.strip("*` ")
    return scalar(words[:-1].rstrip("*` ") if words.endswith((".", "!")) else words, place)._replace(worded=True)
