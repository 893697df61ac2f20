"""Keeps words from scripts, agents and vendors from passing as the log's own."""

import re

from airflow_managed_agents.masking import masked

# Airflow's UI folds the log wherever one of these stands in a line.
_FOLD_MARK = re.compile(r"::(?=(?:end)?group::)|##(?=\[(?:end)?group\])")
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str, limit: int = 500) -> str:
    """Return ``text`` masked and cut to ``limit`` characters, with line breaks, controls and fold marks defused."""
    text = masked(text)  # Before the cut, since half a secret could no longer be found.
    if len(text) > limit:
        text = f"{text[:limit]}... ({len(text):,} characters)"
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return _FOLD_MARK.sub(lambda found: " ".join(found[0]), text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
