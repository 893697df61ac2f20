"""What the loopback servers of the tests share."""

from collections import defaultdict, deque


async def echo(prompt):
    return f"echo: {prompt}"


def replies(*answers):
    """A ``respond`` that gives, or raises, each of these in turn."""
    remaining = list(answers)

    async def respond(prompt):
        if isinstance(answer := remaining.pop(0), Exception):
            raise answer
        return answer

    return respond


class ScriptedServer:
    """
    An agent behind a gateway whose replies a test can script.

    A subclass has ``respond``, and a ``_gateway`` that adds to ``requests`` and looks in ``_scripted`` first.
    """

    def reset(self):
        #: The prompt of each run that started.
        self.prompts = []
        self.requests = []
        self.in_flight = self.max_in_flight = 0
        self._scripted = defaultdict(deque)

    def script(self, *replies, kind="run"):
        """Answer the next requests of one kind with these ASGI apps, such as ``error_reply``."""
        self._scripted[kind].extend(replies)

    def count(self, kind="run"):
        return sum(seen.kind == kind for seen in self.requests)

    async def work(self, prompt):
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            return await self.respond(prompt)
        finally:
            self.in_flight = max(self.in_flight - 1, 0)  # A run may outlast a reset.

    @property
    def app(self):
        async def app(scope, receive, send):
            if scope["type"] == "http":
                await self._gateway(scope, receive, send)

        return app
