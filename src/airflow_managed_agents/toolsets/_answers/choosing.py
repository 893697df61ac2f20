"""Exactly one distinct value that fits is the answer. When another reading is possible, the answer is rejected."""

import re
from collections.abc import Callable
from typing import Any

from airflow_managed_agents.text import one_line
from airflow_managed_agents.toolsets._answers.candidate import Ambiguous, Candidate, Misfit, Place, parse, parts, same
from airflow_managed_agents.toolsets._answers.finding import after_reasoning, find
from airflow_managed_agents.toolsets._answers.shape import Shape
from airflow_managed_agents.toolsets._answers.words import all_words

_UNSURE = "a value in the answer fits output_type, but may be a draft or an example"
_OPENS_STRING = re.compile(r'''[{\[,:]\s*+"''')


class Reading:
    """Reads one answer. ``fit`` returns what the type makes of a candidate, or raises ``Misfit``."""

    def __init__(self, shape: Shape, fit: Callable[[Candidate], Any]) -> None:
        self._shape, self._fit = shape, fit
        self._outcomes: dict[str, Any] = {}

    def of(self, answer: str) -> Any:
        """Return the answer's value, or raise ``Misfit``."""
        if self._shape.schema == {"type": "string"}:
            quoted = parse(said := after_reasoning(answer), Place.BLOCK).data
            return quoted if isinstance(quoted, str) else said
        text = answer.strip().removeprefix("\ufeff").strip()
        if not (whole := parse(text, Place.BLOCK)).fault:
            return self._choose([whole])
        text = after_reasoning(text)
        free_text = self._shape.free_text
        found = [candidate for candidate in find(text, self._shape) if not (free_text and candidate.worded)]
        if any(candidate.place is Place.BLOCK for candidate in found):
            return self._choose(found)
        words = all_words(text, free_text=free_text)
        if free_text and self._fits(words):
            # The words are one reading. Only a value that is put forward is another; the rest are a part of them.
            found = [candidate for candidate in found if candidate.place is Place.STATED]
        return self._choose([*found, words])

    def _choose(self, found: list[Candidate]) -> Any:
        # Named fields show that a value in mid-sentence is the answer. Without them it may be a quoted error.
        least = Place.INLINE if self._shape.fields else Place.STATED
        fitting = ((i, c) for i, c in enumerate(found) if c.place >= least and self._fits(c))
        winners = [(not c.doubt, c.place is Place.BLOCK, i) for i, c in fitting]
        if not winners:
            raise self._why_none(found)
        _, is_block, position = max(winners)
        winner, value = found[position], self._outcome(found[position])
        for index, rival in enumerate(found):
            if rival.place is Place.ASIDE and is_block:
                continue
            if isinstance(outcome := self._outcome(rival), Misfit):
                if isinstance(outcome, Ambiguous) or self._contradicts(rival, winner, later=index > position):
                    raise Misfit(f"{outcome}. Another value in it fits, but may not be the one that was meant")
            # A default such as a new id differs between two readings of the same data.
            elif outcome is not value and not same(outcome, value) and not same(rival.data, winner.data):
                raise Misfit("the answer holds several JSON values that differ")
        if winner.doubt:
            raise Misfit(f"{_UNSURE}: {winner.doubt}. Give it alone")
        return value

    def _contradicts(self, rival: Candidate, winner: Candidate, *, later: bool) -> bool:
        """Whether a value that cannot be read may be the real answer, so that the one that fits is only a draft."""
        has_string = rival.cut_off and _OPENS_STRING.search(rival.text)
        if has_string and not later and re.sub(r"\\.", "", rival.text).count('"') % 2:
            return True  # It ends within a string, so the winner may be a part of that string.
        if not self._shape.is_attempt(rival):
            return False
        if rival.fault:
            return later or winner.place is not Place.BLOCK
        if isinstance(rival.data, dict) and isinstance(winner.data, dict):
            return later and not all(same(value, winner.data.get(key)) for key, value in rival.data.items())
        return later and type(rival.data) is type(winner.data)

    def _why_none(self, found: list[Candidate]) -> Any:
        """The cause is that of the candidate that came nearest to being the answer."""
        shape = self._shape
        if any(map(self._fits, found)):
            return Misfit(f"{_UNSURE}. Give it alone")
        if ambiguous := next((x for x in map(self._outcome, found) if isinstance(x, Ambiguous)), None):
            return ambiguous
        values = [c for c in found if not c.worded and (c.place is Place.BLOCK or c.text[0] in shape.brackets + "{")]
        values = values or [c for c in found if c.cut_off]
        if not values and not shape.scalars:
            return Misfit("the answer holds no JSON that could be the value, outside any reasoning and sources")
        return self._outcome(max(reversed(values), key=lambda c: (shape.is_attempt(c), c.place), default=found[-1]))

    def _fits(self, candidate: Candidate) -> bool:
        return not isinstance(self._outcome(candidate), Misfit)

    def _outcome(self, candidate: Candidate) -> Any:
        """What the type makes of a candidate, or the ``Misfit`` that says why it makes nothing."""
        if candidate.text not in self._outcomes:
            self._outcomes[candidate.text] = self._try(candidate)
        return self._outcomes[candidate.text]

    def _try(self, candidate: Candidate) -> Any:
        if candidate.fault:
            return Misfit(f"the answer is not valid JSON: {candidate.fault}")
        if self._shape.is_echo(candidate.data):
            return Misfit("the answer repeats the JSON schema, in place of a value that fits it")
        if mistaken := self._shape.mistaken(candidate):
            return mistaken
        try:
            plain = self._fit(candidate)
        except Misfit as cause:
            inner = None if isinstance(cause, Ambiguous) else self._shape.unwrapped(candidate)
            return self._outcome(inner) if inner and not self._shape.unwrapped(inner) else cause.with_traceback(None)
        except Exception as error:
            if candidate.place is Place.BLOCK or self._shape.is_attempt(candidate):
                raise
            # The user's validator was not written for the scraps of prose that are tried here.
            return Misfit(f"the answer does not fit output_type: its validator raised {type(error).__name__}")
        if candidate.repeated:
            read = {key for part in parts(plain) if isinstance(part, dict) for key in part}
            if twice := candidate.repeated & (read | self._shape.fields):
                return Ambiguous(f'the answer gives the key "{one_line(min(twice), 100)}" twice, with two values')
        return plain
