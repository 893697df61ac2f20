"""What a toolset may know about the call that it is serving, and may report back."""

import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_managed_agents.toolsets.answers import OutputType
from airflow_managed_agents.toolsets.failures import Failure
from airflow_managed_agents.toolsets.parts import Parts
from airflow_managed_agents.toolsets.sessions import Session

__all__ = ["AgentCall", "RunStatus"]

#: A run has ``ended`` if it failed, was cancelled, waits for input or is gone.
RunStatus = Literal["running", "completed", "ended"]


@dataclass(slots=True, kw_only=True)
class AgentCall:
    """
    One call to an agent. A toolset gets it from ``self.current_call``, and need not use it at all.

    The caller sets:

    :param prompt: What is sent, with the ``output_type``'s schema if there is one.
    :param data: The script's ``data=``, for a toolset that ``takes_data``. For any other it is in the prompt.
    :param files: The URIs of the script's ``files=``, for a toolset that ``takes_files``.
    :param call_id: 32 hex digits, for use as an idempotency key: the same on every try that resumes a
        journal, and different in any other journal.
    :param key: The script's ``key=``, if it gave one.
    :param durable: Whether a later try could collect a run announced with :meth:`started`.
    :param deferrable: Whether its task can give up its worker meanwhile, and collect such a run when it wakes.
    :param seconds_left: What is left of ``timeout`` as this send or collection begins.
    :param in_conversation: Whether this call is a turn of a conversation.
    :param at_most_once: Whether the call may act and cannot be sent twice. It should go out on a new connection: when
        a kept one turns out to be dead, nothing tells whether the request had arrived.
    :param ends_session: Whether the call's ``session`` will be stopped once it has served.
    :param abandoned: Becomes true when nobody waits for the answer any more. A blocking loop should end.

    The toolset may set, whether the call then succeeds or fails:

    :param handle: On entry, what the conversation's last turn left here; ``None`` on a first turn. The
        toolset leaves what the next turn needs, such as a session id.
    :param request_id: The vendor's id for the request, for the log.
    :param warnings: What the vendor said about a degraded answer. Each is logged.
    :param parts: The answer's citations, tables and files, and its last message.
    :param detachable: Set it to false if the announced run would not survive the end of its connection.
    :param session: The id of a session that the vendor bills until ``end_session`` stops it. Set it as soon as it is
        known, so that the session of a call that times out can be stopped too.
    """

    prompt: str = ""
    data: dict[str, Any] | None = None
    files: tuple[str, ...] = ()
    call_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    key: str | None = None
    durable: bool = False
    deferrable: bool = False
    seconds_left: float | None = None
    in_conversation: bool = False
    at_most_once: bool = False
    ends_session: bool = False
    abandoned: bool = False

    handle: str | None = None
    request_id: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    warnings: list[str] = field(default_factory=list)
    parts: Parts = field(default_factory=Parts)
    detachable: bool = True
    session: str | None = None

    #: The seconds of ``timeout`` that the run to collect has used in this try.
    waited: float = 0.0
    #: The run to collect may have been cancelled.
    may_be_cancelled: bool = False
    #: The run that was last announced has been asked to stop, and the vendor took the request.
    cancelled: bool = False
    #: What will read the answer. For a fallback too, it is the ``output_type`` of the toolset that was called.
    output: OutputType | None = None
    #: The remote run's id, once known.
    run_id: str | None = None
    #: Who has the call: 0 for the toolset itself, 1 for its first fallback, and so on.
    served_by: int = 0
    #: How the toolset itself failed, if all of its fallbacks then failed too.
    own_failure: Failure | None = None
    #: The sessions that the call has used and that no run still needs, its fallbacks' included.
    used: tuple[Session, ...] = ()
    on_started: Callable[[], object] | None = None

    @property
    def _resumes(self) -> bool:
        """Whether this try has waited for the run before. Its crash is then the call's, and no reason to send again."""
        return self.waited > 0 and not self.may_be_cancelled

    def started(self, run_id: str) -> None:
        """Announce, from any thread, the id by which ``reattach`` and ``cancel`` can find the remote run."""
        if run_id != self.run_id:
            self.run_id, self.cancelled = run_id, False
            if self.on_started:
                self.on_started()


current_call: ContextVar[AgentCall | None] = ContextVar("managed_agents_call", default=None)
