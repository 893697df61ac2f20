"""Numbers and words as candidates. Prose is full of them, so one counts only if it is alone or is announced."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from airflow_managed_agents.toolsets._answers.candidate import Candidate, Misfit, Place, parse

#: How many characters on each side of a value are looked at.
NEAR = 120
NUMBER = r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?"
CITATION = r"\[\^?\d{1,3}(?:, ?\d{1,3}){0,20}\]|【[^【】\n]{0,100}】"
CORRECTS = re.compile(
    r"\b(?:(?:wait|actually|no)[,!:]|(?:oops|sorry|wrong|correction|meant|should be|make (?:it|that))\b)", re.I
)

_MAX_MENTIONS = 100_000
_LAST_CITATIONS = re.compile(rf"(?<=\S)(?:\s?(?:{CITATION}))++\Z")
_MENTION = re.compile(
    r"(?:\b(?:answer|result)\**+:|<answer>|(?:^|[.!] )(?:\w{1,10}, )?the (?:final )?(?:answer|result) is\b:?)"
    rf'[\s*]*+(?P<announced>[^\n]{{1,200}}+)$|^[ \t]*+(?P<alone>{NUMBER}|[\w-]++|"[^\n]*")[ \t\r]*+$',
    re.I | re.M,
)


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
        place = Place.STATED if mention["announced"] and mention.end() == len(prose) else Place.ASIDE
        yield _trimmed((mention["announced"] or mention["alone"]).removesuffix("."), place)
    if CORRECTS.search(ending := prose[-NEAR:]):
        yield _trimmed(ending.split()[-1].rstrip(".!"), Place.DOUBTFUL)


def _trimmed(words: str, place: Place) -> Candidate:
    words = words.strip().removeprefix("<answer>").removesuffix("</answer>").strip()
    if marks := _LAST_CITATIONS.search(words, max(0, len(words) - NEAR)):
        words = words[: marks.start()]
    return replace(scalar(words.strip("*` "), place), worded=True)
