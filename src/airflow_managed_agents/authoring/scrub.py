"""Takes the host's own details out of a failure, before a model's script can catch it and hand it on."""

import re

_HOST_DETAILS = [
    (re.compile(r"\s*Traceback \(most recent call last\).*", re.DOTALL), ""),
    (re.compile(r"(reading the answer raised) .*", re.DOTALL), r"\1 an error."),
    (re.compile(r"[,;]?\s*\b(?:session|request)[ _-]?id\b[\"':= ]*[\w=/+-]{4,}[\"'.]?", re.IGNORECASE), ""),
    (re.compile(r"\s*\(\)"), ""),
    (re.compile(r"\b\w{2,10}://\S+|\barn:\S+"), "<address>"),
    (re.compile(r"(?<![\w/])(?:~?/[\w.@-]+){2,}/?"), "<path>"),
    (re.compile(r"<[^<>]{1,200} at 0x[0-9a-f]+>"), "<object>"),
    (re.compile(r"\b\w{0,80}(?:Error|Exception)\(.*\)"), "<error>"),
]
_LONGEST = 2000


def scrubbed(text: str, request_id: str | None = None) -> str:
    """Return an agent's or a tool's words without ids, addresses, paths and reprs."""
    text = text[:_LONGEST]
    for pattern, replacement in _HOST_DETAILS:
        text = pattern.sub(replacement, text)
    return text.replace(request_id, "<id>") if request_id and len(request_id) > 3 else text


def reason_alone(text: str) -> str:
    """For an agent that crashed. Its words are a vendor's envelope or a stack trace, and are left to the log."""
    reason = text.partition(":")[0]
    return f"{reason}: the agent {'gave no answer in time' if reason == 'timeout' else 'failed on this request'}."
