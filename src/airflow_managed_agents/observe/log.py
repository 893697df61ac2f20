"""Writes a run's events to the log, as a report. Prompts and answers are left out."""

import logging
from collections import Counter
from typing import Any, Protocol

from airflow_managed_agents.inspection.account import Account, Counts, cost_in_words, row_name, run_in_words, total
from airflow_managed_agents.inspection.deferral import DUE
from airflow_managed_agents.inspection.progress import in_words
from airflow_managed_agents.observe.privacy import outline
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import WITHHELD, Quoting, counted, moment, one_line

_UNFOLDED_CALLS = 20
_MOST_ERROR_LINES = 8
#: Of a table's calls and rows: so many lines that are warnings, and so many that are not.
_MOST_LINES = 1000


class Logger(Protocol):
    """A standard or a structlog logger."""

    def info(self, message: str, /, *args: Any) -> Any: ...
    def warning(self, message: str, /, *args: Any) -> Any: ...
    def exception(self, message: str, /, *args: Any) -> Any: ...


class RunLog:
    """
    An observer that logs a line for each finished call, and a table at the end.

    :param private: Of a text that may quote data, log only the outline.
    :param prints: Whether to log what a script prints.
    """

    def __init__(self, logger: Logger, *, private: bool = False, prints: bool = True) -> None:
        self._log, self._private, self._prints = logger, private, prints
        self._began = 0.0
        self._deferral: ev.Deferred | None = None
        self._absences: list[float] = []
        self._agents: dict[str, str] = {}
        self._account = Account()
        self._in_flight = self._account.in_flight
        self._lines = self._caught = self._failures = 0
        self._repaid = Counts()
        self._sent_again: Counter[str] = Counter()
        #: The number of each open row, by its scope.
        self._rows: dict[str, int] = {}
        self._in_table: Counter[bool] = Counter()
        self._folded = False
        self._unfinished_line = ""

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.Progress():
                self._say(f"Progress: {in_words(event)}")
            case ev.CallAnswered(source=str(source), paid_by=by):
                if not self._account.rows:
                    payer = run_in_words(by and by["dag"], by and by["run"])
                    self._call_line(f"{self._call_name(event)} from the {source}, paid for by {payer}")
            case ev.CallAnswered() | ev.CallFailed():
                self._call_ended(event)
            case ev.CallReplayed():
                self._call_replayed(event)
            case ev.Delivered():
                self._failures += event.failures
            case ev.Printed() if not self._prints:
                pass
            case ev.Printed(level=None):
                self._print(event.text)
            case ev.Printed(level=int(level)):
                word = logging.getLevelName(level).lower()
                for line in event.text.splitlines():
                    self._say(f"{word}: {one_line(line, len(line))}", warning=level >= logging.WARNING)
            case ev.CallsCancelled():
                self._cancelled(event)
            case ev.Notice():
                text = self._shown(event.text) if isinstance(event.text, Quoting) else event.text
                self._say(one_line(text, 2000), warning=event.warning)
            case ev.ConversationRestarted():
                name = WITHHELD if self._private else repr(event.conversation)
                text = f"The conversation {name} with {event.tool} starts over: {event.why}."
                self._say(one_line(text), warning=True)
            case ev.OutcomeUnknown():
                reason = one_line(self._shown(event.reason))
                self._say(f"#{event.number} {event.tool}: outcome unknown: {reason}", warning=True)
            case ev.GaveUp():
                self._say(f"#{event.number} {event.tool}: {one_line(self._shown(event.error))}", warning=True)
            case ev.ModelTurn():
                tokens = counted(event.input_tokens + event.output_tokens, "token")
                self._say(f"Model turn {event.number} {'replayed' if event.replayed else 'sent'}, {tokens}.")
            case ev.TableRead():
                files = f", from {counted(event.files, 'file')}" * bool(event.files)
                self._say(f"The table has {counted(event.rows, 'row')}{files}.", warning=not event.rows)
            case ev.RowStarted():
                self._rows[event.scope] = event.row
            case ev.RowEnded():
                self._row_ended(event)
            case ev.ScriptEnded():
                self._script_ended(event)
            case ev.RunStarted():
                self._run_started(event)
            case ev.RunEnded():
                self._run_ended(event)
            case ev.Deferred():
                self._deferred(event)
            case ev.Woke():
                self._woke(event)
        self._account.apply(event)

    def recall(self, event: ev.Event) -> None:
        logger, self._log = self._log, _SILENT
        try:
            self(event)
        finally:
            self._log = logger

    def _deferred(self, event: ev.Deferred) -> None:
        self._deferral = event
        tools = Counter(start.tool for call in event.runs if (start := self._in_flight.get(call)))
        runs = ", ".join(f"{counted(count, 'run')} of {tool}" for tool, count in tools.items())
        waits = [f"for {runs}"] if runs else []
        if event.until is not None and event.due:
            waits += [f"until {moment(event.until)}, when {DUE[event.due]}"]
        self._say(f"The task defers after {event.at - self._began:,.1f} s, and waits {', at most '.join(waits)}.")

    def _woke(self, event: ev.Woke) -> None:
        deferral = self._deferral or ev.Deferred(at=event.at, runs=[])
        self._absences.append(seconds := max(event.at - deferral.at, 0.0))
        why = _WHY_WOKEN[event.why]
        if event.why == "deadline" and deferral.due and event.at >= (deferral.until or 0):
            why = f"as {DUE[deferral.due]}"
        self._say(f"The task wakes after {seconds:,.0f} s, {why}.", warning=event.why == "unwatched")

    def _shown(self, text: str) -> str:
        return outline(text) if self._private else text

    def _run_started(self, event: ev.RunStarted) -> None:
        self._began = event.at
        self._say(f"Workflow starts: try {event.try_number}, {'durable' if event.durable else 'not durable'}.")
        for name, info in event.tools.items():
            # An ARN or a resource name ends with the part that tells agents apart.
            self._agents[name] = one_line(info["agent"].rpartition("/")[2], 80)
            mode = "" if info["mode"] == "default" else f", {info['mode']}"
            mode += "".join(f", {kind} {one_line(str(info.get(kind)))}" for kind in ("cache", "ledger") if kind in info)
            self._say(f"  {name}: {one_line(info['agent'])} on {one_line(info['platform'])}{mode}")

    def _call_ended(self, event: ev.CallAnswered | ev.CallFailed) -> None:
        start = self._in_flight.get(event.call)
        outcome, error = event.outcome, event.error if isinstance(event, ev.CallFailed) else event.misfit or ""
        if start is None or outcome == "unsent":
            return
        error = self._shown(error)
        tokens = event.input_tokens + event.output_tokens
        how = "re-attached" if start.reattached else "sent"
        if start.probe or start.resend:
            how += " as a probe" if start.probe else " again (call_retries)"
        elif outcome not in ("throttled", "lost"):
            if start.why not in (None, "new", "not sent before") and not start.reattached:
                how = f"sent again ({start.why})"
                self._sent_again[str(start.why)] += 1
            if start.why == "not replayable":
                self._repaid.input_tokens += event.input_tokens
                self._repaid.output_tokens += event.output_tokens
                self._repaid.seconds += event.seconds
        parts = [f"{self._call_name(event, start.scope, event.agent)} {how}, {_VERBS[outcome]} {event.seconds:.2f} s"]
        parts += ["to be sent again"] if outcome == "throttled" else []
        parts += [counted(tokens, "token")] if tokens else []
        parts += (
            [f"request {one_line(event.request_id, 100)}"] if event.request_id and event.request_id not in error else []
        )
        line = ", ".join(parts) + (f": {one_line(error)}" if error else "")
        self._call_line(line, warning=outcome in ("failed", "transient", "terminal", "rejected", "lost"))

    def _call_replayed(self, event: ev.CallReplayed) -> None:
        outcome = "" if event.outcome == "answered" else f" as {event.outcome}"
        if not event.scope:  # A table has too many, and they would use up its lines.
            self._call_line(f"{self._call_name(event)} replayed{outcome}, saving {event.seconds:.2f} s")

    def _call_name(self, event: ev.CallEvent, scope: str = "", fallback: str | None = None) -> str:
        agent = f"fallback {one_line(fallback)}" if fallback else self._agents.get(event.tool, "")
        row = f" of row {self._rows[scope]:,}" if scope in self._rows else ""
        return f"#{event.number} {event.tool} [{agent}]{row}"

    def _print(self, text: str) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            self._say(f"print: {one_line(line, len(line))}")

    def _cancelled(self, event: ev.CallsCancelled) -> None:
        self._failures += event.timed_out
        if event.timed_out:
            self._call_line(f"A timeout in the script ended {counted(event.timed_out, 'call')}.", warning=True)
        if others := event.count - event.timed_out:
            self._call_line(f"The script cancelled {counted(others, 'call')}.")

    def _row_ended(self, event: ev.RowEnded) -> None:
        self._rows.pop(event.scope, None)
        if self._unfinished_line:
            self._print("\n")
        if event.error:
            why = " | ".join(one_line(line.strip()) for line in self._shown(event.error).split("\n")[:4])
            self._call_line(f"Failed {row_name(event.row, event.where)}: {why}", warning=True)

    def _script_ended(self, event: ev.ScriptEnded) -> None:
        if self._unfinished_line:
            self._print("\n")
        if event.outcome == "returned":
            self._caught += self._failures
        if event.never_made:
            self._say(f"The script stopped with {counted(event.never_made, 'call')} never made.")
        self._failures = 0

    def _run_ended(self, event: ev.RunEnded) -> None:
        verdict = {"stopped": "was stopped", "paused": "paused for a person"}.get(event.outcome, event.outcome)
        advice = "" if event.outcome != "failed" else f" A retry {'can' if event.retryable else 'cannot'} help."
        advice += f" An agent asks to wait {event.retry_after:,.0f} s first." if event.retry_after else ""
        self._say(f"Workflow {verdict} after {event.at - self._began:.1f} s.{advice}")
        if self._absences:
            self._say(
                f"It held no worker for {sum(self._absences):,.0f} s, in {counted(len(self._absences), 'deferral')}."
            )
        if self._account.rows and event.outcome == "failed" and not self._private:
            for line in (event.error or "").split("\n")[:_MOST_ERROR_LINES]:  # Its notes name the row and the way out.
                self._say(f"  {one_line(line)}", warning=True)
        for line in self._account.table():
            self._say(line)
        counts = total([self._account])
        if counts.replayed:
            saved = cost_in_words(counts.saved_seconds, counts.saved_tokens)
            self._say(f"Replay saved {counted(counts.replayed, 'call')}: {saved}.")
        for line in self._account.payers_in_words():
            self._say(line)
        if counts.reattached:
            self._say(f"Re-attached to {counted(counts.reattached, 'call')} that had been sent before.")
        if self._sent_again:
            self._say(f"Sent again: {', '.join(f'{n:,} {why}' for why, n in self._sent_again.items())}.")
        if repaid := self._sent_again["not replayable"]:
            cost = cost_in_words(self._repaid.seconds, self._repaid.tokens)
            self._say(
                f"This try paid again for {counted(repaid, 'finished call')}: {cost}. To replay "
                "them, mark an agent that only reads replayable=True, and one that changes things at_most_once=True.",
                warning=True,
            )
        if self._account.rows:
            self._say(
                self._account.rows.in_words(), warning=bool(self._account.rows.failed or self._account.rows.caught)
            )
        elif self._caught:
            self._say(f"The script caught {counted(self._caught, 'rejected or failed call')}.", warning=True)

    def _call_line(self, line: str, *, warning: bool = False) -> None:
        self._lines += 1
        self._in_table[warning] += self._account.rows is not None
        if (over := self._in_table[warning] - _MOST_LINES) > 0:
            if over == 1:
                what = "failures" if warning else "calls"
                self._say(f"Further {what} are not logged one by one. The Agent calls tab has them.", warning=warning)
            return
        if warning or self._lines <= _UNFOLDED_CALLS:
            self._say(line, warning=warning)
            return
        if not self._folded:
            self._folded = True
            self._log.info("::group::More calls")
        self._log.info("%s", line)

    def _say(self, line: str, *, warning: bool = False) -> None:
        if self._folded:
            self._folded = False
            self._log.info("::endgroup::")
        (self._log.warning if warning else self._log.info)("%s", line)


_SILENT = logging.Logger("silent", logging.CRITICAL)
_WHY_WOKEN = {
    "ended": "since a run has ended",
    "deadline": "for a routine look",
    "timer": "to look at runs that the trigger cannot see",
    "unwatched": "since no trigger has fired. Check that a triggerer runs, with this provider installed",
}
_VERBS = {
    "answered": "answered in",
    "rejected": "rejected after",
    "failed": "failed after",
    "throttled": "throttled after",
    "transient": "met a transient failure after",
    "terminal": "met a terminal failure after",
    "abandoned": "abandoned after",
    "lost": "but its run was lost, after",
}
