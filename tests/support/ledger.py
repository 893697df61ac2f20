"""An agent for the loopback servers that keeps its own account of what it was asked and what it answered."""

import asyncio
import itertools
from collections import Counter, defaultdict


class Ledger:
    """
    Never gives the same answer twice, so a result shows which request it came from.

    The answer is made, like a side effect, when the request arrives. It is sent once ``hold(prompt)`` is false.
    """

    def __init__(self, *, hold=lambda prompt: False, seconds=lambda prompt: 0):
        self.hold, self.seconds = hold, seconds
        #: Every answer that was made for each prompt, oldest first.
        self.answers = defaultdict(list)
        #: The prompts whose answers are being held.
        self.held = []
        self._serials = itertools.count(1)

    @property
    def paid(self):
        return Counter({prompt: len(answers) for prompt, answers in list(self.answers.items()) if answers})

    @property
    def paid_again(self):
        return {prompt for prompt, times in self.paid.items() if times > 1}

    def latest(self, prompts):
        return [self.answers[prompt][-1] for prompt in prompts]

    def release(self):
        self.hold = lambda prompt: False

    async def __call__(self, prompt):
        self.answers[prompt].append(answer := f"<{prompt} #{next(self._serials)}>")
        await asyncio.sleep(self.seconds(prompt))
        if self.hold(prompt):
            self.held.append(prompt)
            while self.hold(prompt):
                await asyncio.sleep(0.05)
            self.held.remove(prompt)
        return answer
