"""Prompts of 2 KB and answers of 6 KB, which compress as prose does and cost almost nothing to produce."""

import itertools
import random

_PROMPT, _ANSWER = 2000, 6000
#: How much of an answer's end a job that writes no file keeps.
KEPT = 16

_WORDS = ["".join(random.Random(n).choices("etaoinshrdlucmfw", k=2 + n % 8)) for n in range(3000)]
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def _passages(count: int, length: int) -> list[str]:
    """Made-up words, as frequent as a language's."""
    pick = random.Random(length).choices
    return [" ".join(pick(_WORDS, cum_weights=_WEIGHTS, k=length // 4))[:length] for _ in range(count)]


# A passage comes again only after more text than zlib's window holds, so a batch gains nothing from that.
QUESTIONS = _passages(19, _PROMPT)
_ANSWERS = _passages(97, _ANSWER)


def prompt(number: int) -> str:
    return f"{number}:{QUESTIONS[number % len(QUESTIONS)]}"


def number_of(prompt: str) -> int:
    return int(prompt[: prompt.index(":")])


def answer(prompt: str) -> str:
    """What every agent says. A short prompt gets a short answer."""
    if len(prompt) < _PROMPT:
        return f"re: {prompt}"
    number = number_of(prompt)
    return f"{_ANSWERS[number % len(_ANSWERS)]} #{number}"
