"""What the frameworks emitted, and what each recording must be read as. ``make recordings`` remakes the files."""

from pathlib import Path
from typing import NamedTuple

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from tests.support.agentcore import EVENTS, JSON

FOLDER = Path(__file__).parent.parent / "frameworks" / "recordings"
PATHS = {f"{path.parent.name}/{path.stem}": path for path in sorted(FOLDER.glob("*/*"))}
SUM = "The sum is 5"
SOURCE = {"title": "Sums", "url": "https://example.com/sums", "text": "2 + 3 = 5"}
BRANCHES = '{"cost": "Cost: 42", "risk": "Risk: low"}'


class Fails(NamedTuple):
    error: type[Exception]
    words: str
    #: If not, the run may be sound, and it is only that no answer can be picked.
    with_read_answer: bool = True


#: By the end of a recording's name. The first that fits counts.
_OUTCOMES = {
    "v2_state v2_interrupt": Fails(TerminalAgentError, "Python repr"),
    "adk/cited": f"{SUM}\n\nSources:\n- Sums https://example.com/sums",
    "adk/branches messages_branches": BRANCHES,
    "branches": "Risk: low",
    "answer tool cited message second_turn partial subagent_fails denied no_turn_limit chat": SUM,
    "typed structured": '{"total": 5}',
    "length max_turns out_of_steps out_of_turns": Fails(AgentRejected, "^too_long:"),
    "filtered": Fails(AgentRejected, "^content_filter:"),
    "interrupt": Fails(TerminalAgentError, "waits for its caller"),
    "crash": Fails(AgentFailed, "^crashed:.*no model"),
    "aborted": Fails(AgentFailed, "^crashed:.*aborted"),
    "throttle": Fails(TransientAgentError, "try again in 7s"),
    "outage": Fails(TransientAgentError, "is down"),
    "nothing_found": Fails(AgentFailed, "^other:.*found nothing"),
    "silent": Fails(AgentFailed, "^other:", with_read_answer=False),
}


def outcome_of(name):
    return next(outcome for ends, outcome in _OUTCOMES.items() if name.endswith(tuple(ends.split())))


def recorded(name):
    """Return the content type and the body."""
    return EVENTS if PATHS[name].suffix == ".sse" else JSON, PATHS[name].read_bytes()
