"""Keeps words from scripts, agents and vendors from passing as the log's own."""

import re

# Airflow's UI folds the log wherever one of these stands in a line.
_FOLD_MARK = re.compile(r"::(?=(?:end)?group::)|##(?=\[(?:end)?group\])")
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str, limit: int = 500) -> str:
    """Return ``text`` cut to ``limit`` characters, with line breaks, control codes and fold marks defused."""
    if len(text) > limit:
        # Half a secret could no longer be masked. Airflow is imported late, for the commands' sake.
        from airflow.providers.common.compat.sdk import redact

        text = f"{str(redact(text))[:limit]}... ({len(text):,} characters)"
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return _FOLD_MARK.sub(lambda found: " ".join(found[0]), text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
