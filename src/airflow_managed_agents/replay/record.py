"""What the journal knows of one call."""

from dataclasses import dataclass, replace
from typing import Any

from airflow_managed_agents.replay import events as ev


@dataclass(slots=True)
class CallRecord:
    """Its latest send, and what has been made of that since."""

    start: ev.CallStarted
    ending: ev.CallAnswered | ev.CallFailed | None = None
    remote: ev.RemoteRunStarted | None = None
    #: The agent that its tool then had.
    agent: str | None = None
    #: When the request left, which re-attaching does not change.
    sent_at: float = 0.0
    #: How often it met an outage.
    outages: int = 0
    #: How often its remote run was kept after a terminal failure.
    runs_kept: int = 0
    #: The script has seen the ending, and nothing since says that a failure should be tried again.
    stands: bool = False
    #: The script had seen the ending when it asked for an at-most-once call.
    pinned: bool = False
    released: bool = False
    #: A person has given up on it, so its failure is replayed for good.
    written_off: bool = False
    #: A try stopped because the outcome was unknown.
    flagged: bool = False
    #: The digest of the ledger that is known to have its answer.
    told: str | None = None
    #: The latest try started it.
    this_try: bool = True
    #: The latest try was answered from it.
    replayed: bool = False
    #: The segment of its try in which it last started or ended. A try's first is 0, and each waking begins another.
    segment: int = 0
    #: Its remote run was asked to stop, or may have been.
    may_be_cancelled: bool = False

    @property
    def never_arrived(self) -> bool:
        return isinstance(self.ending, ev.CallFailed) and self.ending.reached == "no"

    @property
    def catchable(self) -> bool:
        return isinstance(self.ending, ev.CallFailed) and self.ending.outcome in ("rejected", "failed")

    @property
    def finished(self) -> bool:
        """Whether there is something to give the script."""
        return isinstance(self.ending, ev.CallAnswered) or self.catchable

    @property
    def run_is_over(self) -> bool:
        """Whether re-attaching to its remote run could only fail the same way."""
        ending = self.ending
        return isinstance(ending, ev.CallFailed) and ending.outcome in ("lost", "terminal") and not ending.run_kept

    @property
    def masked(self) -> bool:
        """Whether the script was given a secret that the stored answer lacks."""
        return isinstance(self.ending, ev.CallAnswered) and self.ending.masked

    @property
    def happened(self) -> bool:
        """Whether no person can say that it did not: its answer lacks only a secret, or is one that a ledger had."""
        return self.masked or (self.start.source == "ledger" and isinstance(self.ending, ev.CallAnswered))

    @property
    def last_heard_of(self) -> float:
        """When the vendor's session was last certainly in use. A run may be collected long after it ended."""
        return self.sent_at if self.start.reattached or self.ending is None else self.ending.at

    @property
    def unsettled(self) -> bool:
        """Whether this is an at-most-once call that may have acted and has no usable answer."""
        usable = isinstance(self.ending, ev.CallAnswered) and self.ending.misfit is None and not self.masked
        return self.flagged or (self.start.at_most_once and not usable and not self.never_arrived)

    def as_seen_with_details(self) -> "CallRecord":
        """A secret in the parts alone spoils the record only for a call that asks for them."""
        if isinstance(self.ending, ev.CallAnswered) and self.ending.masked_parts:
            return replace(self, ending=replace(self.ending, masked=True))
        return self

    def age(self) -> None:
        """Another try has begun."""
        self.this_try = self.replayed = False

    def replay(self, event: ev.CallReplayed) -> None:
        self.replayed = True
        if event.outcome == "answered":  # So the answer fits ``output_type`` as it now is.
            self.flagged = False
            if isinstance(self.ending, ev.CallAnswered) and self.ending.misfit is not None:
                self.ending = replace(self.ending, misfit=None)

    def unmask(self, event: ev.Unmasked) -> None:
        """The try that got an answer can use it again, secrets and all."""
        if isinstance(self.ending, ev.CallAnswered):
            self.ending = replace(self.ending, answer=event.answer, parts=event.parts, masked=False, masked_parts=False)

    def give_up(self, error: str) -> None:
        if isinstance(self.ending, ev.CallFailed):
            self.ending, self.remote = self.ending.given_up(error), None

    def settle(self, event: ev.Settled) -> None:
        if event.action == "release":
            self.released = True
            return
        if event.action == "cancel":
            self.may_be_cancelled = True
            if self.start.at_most_once and self.remote and not self.finished:
                self.remote, self.flagged = None, True
            return
        answer = self.ending if isinstance(self.ending, ev.CallAnswered) else None
        # A stopped worker can still store the agent's real answer after a person has settled the call. That one wins.
        if answer and (answer.at > event.at or not self.unsettled):
            return
        if self.happened and event.action != "answer":
            return
        if not (self.unsettled or self.written_off or event.action == "fail"):
            return
        which: dict[str, Any] = {"call": event.call, "number": self.start.number, "tool": self.start.tool}
        earlier = self.ending if isinstance(self.ending, ev.CallFailed) else None
        if event.action == "answer":
            self.ending = ev.CallAnswered(**which, at=event.at, answer=event.answer)
        elif self.unsettled:  # The person says that it did not happen.
            self.ending = ev.CallFailed(**which, at=event.at, outcome="unsent", reached="no")
        elif earlier:
            self.ending = replace(earlier, outcome="unsent" if self.never_arrived else "transient")
        else:
            self.ending = ev.CallFailed(**which, at=self.sent_at, outcome="transient", reached="maybe")
        self.remote, self.flagged, self.written_off = None, False, event.action == "fail"
        if self.written_off:
            self.give_up(f"gave_up: a person settled the call as failed. {earlier.error if earlier else ''}".strip())
