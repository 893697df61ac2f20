"""Keeps words from scripts, agents and vendors from passing as the log's own."""

import re
from datetime import UTC, datetime
from typing import Self

from airflow_managed_agents.masking import masked

# Airflow's UI folds the log wherever one of these stands in a line.
_FOLD_MARK = re.compile(r"::(?=(?:end)?group::)|##(?=\[(?:end)?group\])")
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LAST_MOMENT = datetime(9999, 12, 31, tzinfo=UTC).timestamp()

WITHHELD = "[withheld]"


class Quoting(str):
    """Masked text that may quote data. While the journal is encrypted, only its outline is logged."""

    #: Texts that quote no data, and ``Quoting`` ones. With none, the outline is what can be saved of the text.
    parts: tuple[str, ...]

    def __new__(cls, text: str, *outline: str) -> Self:
        self = super().__new__(cls, masked(text))
        self.parts = outline
        return self


def composed(*parts: str, between: str = "") -> Quoting:
    """Join texts. A part that is no ``Quoting`` must quote no data."""
    spaced = [piece for part in parts for piece in (between, part)][1:]
    return Quoting("".join(spaced), *spaced)


def quoted(data: str) -> Quoting:
    """A prompt, a key or a name, of which the outline says nothing."""
    return Quoting(data, WITHHELD)


def one_line(text: str, limit: int = 500) -> str:
    """Return ``text`` masked and cut to ``limit`` characters, with line breaks, controls and fold marks defused."""
    text = masked(text)  # Before the cut, since half a secret could no longer be found.
    if len(text) > limit:
        text = f"{text[:limit]}... ({len(text):,} characters)"
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return _FOLD_MARK.sub(lambda found: " ".join(found[0]), text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def moment(at: float) -> str:
    """A script can sleep past the year 9999, which has no date."""
    return f"{datetime.fromtimestamp(min(at, _LAST_MOMENT), UTC):%Y-%m-%d %H:%M:%S} UTC"


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text
