"""
The answer in the events of Google's Agent Development Kit.

A run has no closing event, and its host may end the stream cleanly after a crash. So what an agent says is an
answer only while nothing after it shows that the run went on. Branches that run side by side each have one.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from airflow_managed_agents.exceptions import AgentFailed, TransientAgentError
from airflow_managed_agents.toolsets._replies.frameworks.adk_errors import error_in_event
from airflow_managed_agents.toolsets._replies.frameworks.adk_events import Event, fields_of, side_by_side
from airflow_managed_agents.toolsets._replies.frameworks.branches import as_one_object
from airflow_managed_agents.toolsets._replies.shapes import add_once, as_object
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets.call import AgentCall

_ASKS_A_PERSON = ("adk_request_credential", "adk_request_confirmation", "adk_request_input")


def is_adk_event(event: object) -> bool:
    """Whether this has the fields that ADK gives every event."""
    if not (isinstance(event, dict) and isinstance(event.get("author"), str)):
        return False
    return isinstance(fields_of(event).get("invocation_id"), str) and isinstance(event.get("actions"), dict)


class _Answer(NamedTuple):
    value: Any
    event: Event

    @property
    def with_sources(self) -> Any:
        if self.value != self.event.text or self.event.fields.get("output") is not None:
            return self.value
        names = (" ".join(filter(None, (source["title"], source["url"]))) for source in self.event.citations())
        lines = [f"- {name}" for name in dict.fromkeys(names) if name]
        return "\n".join([f"{self.value}\n\nSources:", *lines]) if lines else self.value


class AdkReader:
    """Takes the events of one run, and gives the call their usage, citations and files."""

    def __init__(self, call: AgentCall) -> None:
        self._call = call
        self._errors: list[tuple[Event, Exception]] = []
        #: The last answer on each branch, until a later step answers.
        self._answers: dict[str, _Answer] = {}
        #: For each branch that has not been left behind, whether it is in the middle of its work.
        self._working: dict[str, bool] = {}
        self._awaited: list[str] = []
        self._call_ids: set[str] = set()
        #: In a resumable app, the outermost agent that has announced its steps and not yet its end.
        self._open_agent: str | None = None

    @property
    def error(self) -> Exception | None:
        """What the run has reported. If the stream then breaks, this is the cause."""
        return self._errors[0][1] if self._errors else None

    def add(self, event: Any) -> None:
        read = Event(event)
        if error := error_in_event(read.fields):
            self._errors.append((read, error))
        elif read.output_for:
            self._forgive(read.node)
        if isinstance(invocation := read.fields.get("invocation_id"), str):
            self._call.request_id = invocation or self._call.request_id
        add_once(self._call.parts.citations, *read.citations())
        if read.fields.get("partial"):
            self._move(read, working=True)
            return
        self._call.input_tokens += read.tokens("prompt", "tool_use_prompt")
        self._call.output_tokens += read.tokens("candidates", "thoughts")
        add_once(self._call.parts.files, *read.files(), *read.artifacts())
        self._follow_content(read)
        self._follow_actions(read)

    def check_end(self, *, concluded: bool = False) -> None:
        """Raise unless the run has finished, as far as its events can show, or is known to have ``concluded``."""
        if self.error:
            raise self.error
        finished = concluded or (self._working and not any(self._working.values()) and self._open_agent is None)
        if self._awaited and (not finished or any(name in _ASKS_A_PERSON for name in self._awaited)):
            raise unusable(
                f"The agent waits for its caller to answer {', '.join(self._awaited)}, which a task cannot do. "
                "Deploy it without tools that need a confirmation, a sign-in or a later result."
            )
        if not finished:
            late = self._open_agent or ", ".join(name for name, working in self._working.items() if working and name)
            raise TransientAgentError(
                f"The agent's stream ended with no final answer{late and f', before {late} had finished'}. "
                "The agent's own log may say why."
            )
        self._warn(f"The long-running tool {name} may not have finished." for name in self._awaited)

    def answer(self) -> Any:
        """Return the last answer. Several branches give an object with a field for each, as ADK's own join does."""
        self.check_end()
        answers = self._final_answers()
        if len(answers) == 1:
            [only] = answers.values()
            text, bare = only.with_sources, only.value
            self._call.parts.last_message = None if text == bare else bare
            return text
        self._call.parts.last_message = as_one_object({name: answer.value for name, answer in answers.items()})
        return {name: answer.with_sources for name, answer in answers.items()}

    def _follow_content(self, event: Event) -> None:
        output = event.fields.get("output")
        if event.calls or event.runs_code:
            self._awaited += event.long_running_tools
            self._call_ids.update(str(call.get("id")) for call in event.calls)
            self._move(event, working=True)
        elif event.output_for and event.branch.rpartition("@")[2] in self._call_ids:
            self._move(event, working=True)  # A sub-agent that was called as a tool answers only its caller.
        elif event.results and not event.actions.get("skip_summarization"):
            self._move(event, working=True)
        elif event.results and event.actions.get("escalate"):  # The tool only ended a loop of agents.
            self._move(event, working=False)
        elif event.results:
            result = event.results[-1].get("response") if output is None else output
            self._answered(event, as_object(result)["result"] if as_object(result).keys() == {"result"} else result)
        elif output is not None:
            self._answered(event, output)
        elif event.text.strip():
            self._answered(event, event.text)
        elif event.files() and (last := self._answers.get(event.branch)) and last.event.author == event.author:
            pass  # A file that goes with what the agent has just said.
        elif event.fields.get("finish_reason"):
            self._answered(event, None)
        elif event.parts:
            self._move(event, working=True)

    def _follow_actions(self, event: Event) -> None:
        state = event.actions.get("agent_state")
        if event.actions.get("end_of_agent"):
            self._open_agent = None if self._open_agent == event.author else self._open_agent
        elif state == {} or as_object(state).keys() & {"current_sub_agent", "nodes"}:
            self._open_agent = self._open_agent or event.author
        fork, _, way = event.branch.rpartition(".")
        if event.actions.get("escalate") and way == event.author:  # A ParallelAgent then cancels its other branches.
            self._working |= {branch: False for branch in self._working if branch.startswith(f"{fork}.")}

    def _move(self, event: Event, *, working: bool) -> None:
        beside = {branch: state for branch, state in self._working.items() if side_by_side(branch, event.branch)}
        self._working = {**beside, event.branch: working}

    def _answered(self, event: Event, value: Any) -> None:
        self._move(event, working=False)
        beside = {branch: answer for branch, answer in self._answers.items() if side_by_side(branch, event.branch)}
        self._answers = {**beside, event.branch: _Answer(value, event)}

    def _forgive(self, node: str) -> None:
        """A workflow reports each failed attempt of a node, and this one has now given its output."""
        retried = [failed for failed in self._errors if failed[0].node == node and failed[0].is_about_a_step]
        self._errors = [failed for failed in self._errors if failed not in retried]
        self._warn(f"The step {node} succeeded on a retry, after: {error}" for _, error in retried)

    def _final_answers(self) -> dict[str, _Answer]:
        """By name, in an order that does not depend on which branch was the faster."""
        answers = dict(sorted(self._answers.items()))
        if outputs := {branch: answer for branch, answer in answers.items() if answer.event.is_the_runs_output}:
            answers = outputs
        elif steps := [answer.event.node for answer in answers.values() if answer.event.output_for]:
            # Its last node may rightly return nothing, which looks the same as a stream that ended early.
            self._warn([f"The workflow gave no output of its own, so the answer is that of {', '.join(steps)}."])
        if not answers:
            raise AgentFailed("other: the agent finished with no final answer.")
        for branch, (value, _) in answers.items():
            if value is None or (isinstance(value, str) and not value.strip()):
                raise AgentFailed(f"other: {branch or 'the agent'} finished with no final answer.")
        names = [branch.rpartition(".")[2].partition("@")[0] for branch in answers]
        return dict(zip(names, answers.values(), strict=True)) if len(set(names)) == len(names) else answers

    def _warn(self, warnings: Iterable[str]) -> None:
        add_once(self._call.warnings, *warnings)
