"""What every framework's reader offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._replies.shapes import add_once, as_object, first_text, holds_field
from airflow_managed_agents.toolsets._replies.usage import tokens_in
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.parts import Citation, File

#: Frameworks write these about any run, so an ``output_type`` with such a field does not mean theirs.
_MARKS = frozenset({"type", "usage", "stop_reason", "session_id", "checkpoint"})


class Reader(ABC):
    """
    Takes the events of one run. A result that is returned whole is a run of one event.

    :meth:`check_end` raises for a run that failed, and holds for the user's ``read_answer`` too. :meth:`answer`
    raises only where the run may be sound and its answer cannot be told.

    :param fields: The ``output_type``'s.
    """

    #: Whether the reader alone judges an event's ``error`` field, because a run can recover from one.
    judges_errors: ClassVar[bool] = False
    #: Whether a list of its events is one run. If not, it may be the results of a batch.
    lists_a_run: ClassVar[bool] = False
    #: Whether text beside its events may be the model's, passed on, and so does not show that the run has ended.
    needs_its_end: ClassVar[bool] = False

    def __init__(self, call: AgentCall, fields: Collection[str] = ()) -> None:
        self._call, self._fields = call, fields
        self._tokens = (0, 0)
        self._concluded = False

    @staticmethod
    @abstractmethod
    def opens(event: Any) -> bool:
        """Whether this can only be the framework's. An author's own data must not pass."""

    @classmethod
    def takes(cls, event: Any) -> bool:
        """Whether this is the framework's, now that an earlier event was."""
        return cls.opens(event)

    @classmethod
    def is_run(cls, events: list[Any]) -> bool:
        """Whether a list that was returned is the events of one run."""
        return cls.lists_a_run and all(cls.takes(event) and not cls.own_fields(event) for event in events)

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        """What the author has put into one of the framework's events, and no answer would show."""
        return set()

    def follows(self, event: Any) -> bool:
        """As :meth:`takes`, for a reader that needs to know what the earlier events were."""
        return self.takes(event)

    def speaks(self, event: Any) -> bool:
        """Whether this event, which is about to be added, may change the answer. A closing mark does not."""
        return True

    @abstractmethod
    def add(self, event: Any) -> None: ...

    @property
    def error(self) -> Exception | None:
        """What the run has reported. If the stream then fails, this is the cause."""
        return None

    @property
    def cut_short(self) -> bool:
        """Whether more events were due."""
        return False

    @abstractmethod
    def check_end(self) -> None: ...

    @abstractmethod
    def answer(self) -> Any: ...

    @property
    def last_words(self) -> str:
        """The model's closing text, where the answer is data."""
        return ""

    def answer_in(self, whole: Any) -> Any:
        """Return the answer in what was returned, or all of that if it holds more than the framework's answer."""
        if isinstance(whole, list):
            self.warn_of_fields(name for event in whole for name in self.own_fields(event))
        elif self.own_fields(whole):
            return whole
        answer = self.answer()
        named = (as_object(whole).keys() & self._fields) - _MARKS
        if not named >= {"role", "content"}:  # One of them alone is not a message.
            named -= {"role", "content"}
        if named and not any(holds_field(answer, name) for name in named):
            self._call.parts.last_message = None
            return whole
        return answer

    def finish(self, *, concluded: bool = False) -> None:
        """
        ``concluded`` says that the agent's own code had the last word. The run has then ended, though the events that
        were passed on may stop in the middle. What they report, such as an error or a limit, still counts.
        """
        self._concluded = concluded
        if self.cut_short and not concluded:
            raise TransientAgentError("The agent's stream ended before its model had finished.")
        self.check_end()

    def warn_of_fields(self, names: Iterable[str]) -> None:
        if listed := ", ".join(sorted(set(names))):
            self._warn(f"Left out the field(s) {listed:.500}.")

    def _count(self, usages: Iterable[Any]) -> None:
        """Give the call the run's usage so far, in place of what this reader gave it before."""
        counts = [tokens_in(usage) for usage in usages]
        read, written = sum(count[0] for count in counts), sum(count[1] for count in counts)
        self._call.input_tokens += read - self._tokens[0]
        self._call.output_tokens += written - self._tokens[1]
        self._tokens = (read, written)

    def _cite(self, source: Any) -> None:
        citation = Citation(
            title=first_text(source, "title"),
            url=first_text(source, "url"),
            text=first_text(source, "text", "cited_text", "snippet"),
        )
        if any(citation.values()):
            add_once(self._call.parts.citations, citation)

    def _attach(self, name: str | None, media_type: str | None, url: str | None, base64: str | None = None) -> None:
        if url and url.startswith("data:") and ";base64," in url:
            stated, _, base64 = url.removeprefix("data:").partition(";base64,")
            media_type, url = media_type or stated, None
        add_once(self._call.parts.files, File(name=name, media_type=media_type, url=url, base64=base64))

    def _warn(self, warning: str) -> None:
        add_once(self._call.warnings, warning)
