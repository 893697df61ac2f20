"""The English words that say what a value near them is. They are few, and prose can say the same in other ways."""

import re

CITATION = r"\[\^?\d{1,3}(?:, ?\d{1,3}){0,20}\]|【[^【】\n]{0,100}】"

# These are searched for in the text that leads up to a value.
INTRODUCES = re.compile(r"(?:[:\uff1a]|\b(?:is|are|should be))[ \t*`]*\Z")
NAMES_ANSWER = re.compile(r"\b(?:answer|result)(?: is)?[ \t:*`]*\Z", re.I)
NAMES_EXAMPLE = re.compile(r"\b(?:example(?: was| is)?|for instance|such as|e\.g\.)[\s,:*`]*\Z", re.I)
NAMES_SOURCES = re.compile(
    rf"\b(?:sources?|references?|refs?|citations?|footnotes?|see)\b[\w ]{{0,12}}(?:[\s:*,]|{CITATION})*+\Z", re.I
)
CORRECTS = re.compile(
    r"\b(?:(?:wait|actually|no)[,!:]|(?:oops|sorry|wrong|correction|meant|should be|make (?:it|that))\b)", re.I
)

# These are searched for in all of the prose.
REFUSES = re.compile(
    r"\bI(?: can(?:not|['\u2019]t)| could(?: not|n['\u2019]t)|(?: am| was|['\u2019]m) unable)\b"
    r"(?! (?:to )?(?:find|see|detect|identify) (?:an?|any|anything)\b)"  # To find nothing is an answer.
)
RETRACTS = re.compile(r"\b(?:Wait|Actually|Oops|Correction)[,!:]|\b(?:This|That) (?:is|was) (?:only |just )?an example")

_SHOWS = re.compile(r"(?:\A\W*|\b(?:an|for) )example\b(?!\.\w)|\bwould look\b", re.I)
_SUPPOSES = re.compile(
    r"\b(?:example(?!\.\w)|if|would|might|maybe)\b|(?:\blike|\binput|error|exception)\W*\Z|\A\W*thought:", re.I
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|\Z)|。")


def is_hedged(before: str, *, block: bool) -> bool:
    """Whether the sentence that leads up to a value only shows or supposes it. It takes more to doubt a block."""
    line = (words := before.rstrip()).rpartition("\n")[2]
    if "\n" in before[len(words) :] and not (line.rstrip("*").endswith(":") or line.startswith(("#", "**"))):
        return False
    return bool((_SHOWS if block else _SUPPOSES).search(_SENTENCE_END.split(line.rpartition("}")[2])[-1]))
