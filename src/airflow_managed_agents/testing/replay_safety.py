"""Crashes a workflow at every step, resumes it, and says what was paid twice."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai.models import Model

from airflow_managed_agents.exceptions import ReplayError
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.store import Journal, Store, TaskInstanceKey
from airflow_managed_agents.options import WorkflowTool, as_entries
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.identity import call_id
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.testing._memories import in_memory
from airflow_managed_agents.testing._swap import swapped, with_each_fake
from airflow_managed_agents.testing._table import TableXCom
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.testing.tasks import TaskTries
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.threads import BlockingRunner
from airflow_managed_agents.workflow.api import Workflow

_MARK = (
    "Mark it replayable=True if it only reads, or at_most_once=True if it changes things. A tool that is not a "
    "managed agent is marked with WorkflowTool(tool, ...)."
)
#: In seconds. With ``defer_after=0`` a task defers within a tenth of that.
_LONG_RUN = 0.5
_STEADY = "Keep what differs between tries, such as the try number or the host's time, out of inputs and prompts"


def assert_replay_safe(
    workflow: Any,
    fakes: Sequence[FakeAgent] = (),
    *,
    inputs: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
    expanded: Mapping[str, Any] | None = None,
    rows: Any = None,
    model: Model | None = None,
) -> Any:
    """
    Raise ``AssertionError`` if a crash at any step makes the retry pay for a finished call again, or not finish.

    The workflow runs once unbroken, which must succeed; that run's result is returned, and the fakes record only
    its calls. Then a retry starts from the journal as it was after each write. An at-most-once call that was in
    flight is settled with its answer. Tools that are not agents run for real, in every retry that needs them.
    A table's retry from the whole journal must also write the files of the unbroken run. Caches and ledgers are
    in memory: in a retry a cache is empty, and a ledger has what the journal does. A deferrable task also runs once
    more, deferring wherever it can.

    :param workflow: A task, as for :func:`run_task`, which also describes the other arguments. Or a ``Workflow``,
        or a script's text whose tools are ``fakes``. These two run as if durable, and ``fakes`` may be
        ``at_most_once``.
    """
    __tracebackhide__ = True
    tries: TaskTries | _WorkflowTries
    if isinstance(workflow, Workflow | str):
        if rows is not None or model is not None:
            raise TypeError("rows and model are for a task. A Workflow or a script takes neither.")
        tries = _WorkflowTries(workflow, fakes, inputs)
    else:
        tries = TaskTries(workflow, fakes, inputs, context, expanded, rows, model)
    if not tries.durable:
        raise AssertionError("The task keeps no journal, so a retry pays for every call again. Set durable=True.")
    store = _Snapshots()
    result = tries.run(tries.entries, store, 1, 1)
    unbroken = History(streams.read(store.get, 1).for_replay())
    findings: dict[str, str] = {}
    for values in store.snapshots:
        # Only the whole journal settles every answer and every reading of the clock.
        expected = result if values is store.snapshots[-1] and isinstance(result, TableXCom) else None
        for problem, example in _retry(tries, MemoryStore(values), unbroken, expected):
            findings.setdefault(problem, example)
    if isinstance(tries, TaskTries) and tries.defer_after is not None:
        findings |= _deferring(tries)
    if findings:
        lines = (f"- {problem}\n  {example}" for problem, example in findings.items())
        raise AssertionError("\n".join(["The workflow is not safe to replay.", *lines]))
    return result


class _Snapshots(MemoryStore):
    """A crash leaves nothing behind but the store, so its states are all the crashes that there can be."""

    def __init__(self) -> None:
        super().__init__()
        self.snapshots: list[dict[str, Any]] = []

    def set(self, key: str, value: Any, *, keep: bool) -> None:
        super().set(key, value, keep=keep)
        if key != streams.head_key(streams.try_stream(1)):
            self.snapshots.append(dict(self.values))


class _WorkflowTries:
    durable = True

    def __init__(self, workflow: Workflow | str, fakes: Sequence[FakeAgent], inputs: Mapping[str, Any] | None) -> None:
        self._inputs = inputs or {}
        if isinstance(workflow, str):
            self._workflow, entries = Workflow(workflow, toolsets=[]), as_entries(fakes, durable=True)
        else:
            self._workflow, entries = workflow, swapped(workflow._entries, fakes)
            # A Workflow has no journal, so it cannot itself be given an at-most-once agent.
            marks: dict[str | None, dict[str, Any]] = {
                fake.tool_name: {"replayable": False, "at_most_once": True, "ledger": fake._shared_memory}
                for fake in fakes
                if fake.at_most_once
            }
            entries = [replace(entry, **marks.get(entry.known_name, {})) for entry in entries]
        self.entries = in_memory(as_entries(entries, durable=True))

    def run(self, entries: Sequence[WorkflowTool], store: Store, try_number: int, max_tries: int) -> Any:
        from airflow_managed_agents.engine.run import Host, run_script  # Importing a fake needs no engine.

        journal = Journal(store, TaskInstanceKey("test", "test", "test"), try_number, durable=True)
        host = Host(journal=journal, durable=True, try_number=try_number, max_tries=max_tries, context=self._inputs)
        script, options = self._workflow._script, self._workflow._options
        return BlockingRunner[Any]().run(run_script(script, copy.deepcopy(self._inputs), entries, options, host))


def _retry(
    tries: TaskTries | _WorkflowTries, store: MemoryStore, unbroken: History, expected: TableXCom | None
) -> Iterator[tuple[str, str]]:
    """Resume from one crash. Yield each problem, with an example of it."""
    _settle(store, unbroken)
    before = History(streams.read(store.get, 1).for_replay())
    if before.first_try is None or not before.records:
        return
    journal_id = before.first_try.journal_id
    finished = {call_id(journal_id, call) for call, record in before.records.items() if record.finished}
    crash = f"After a crash with {counted(len(finished), 'call')} finished"
    error = result = None
    # The unbroken run's caches and ledgers hold what came after the crash.
    entries = in_memory(with_each_fake(tries.entries, lambda fake: fake._rewound(finished)))
    try:
        result = tries.run(entries, store, 2, 1)
    except Exception as failure:
        error = failure
    events = streams.read(store.get, 2).tries[2].events
    started_over = any(isinstance(event, ev.ConversationRestarted) for event in events)
    if isinstance(error, ReplayError):
        cause = "A conversation that starts over gives new answers" if started_over else _STEADY
        problem = f"The prompt of an at-most-once call changes, so the retry stops. {cause}. Give that call a key=."
        yield problem, f"{crash}:{''.join(line[1:] for line in str(error).splitlines()[1:3])}"
    elif error:
        yield f"The retry fails with {type(error).__name__}.", f"{crash}: {one_line(str(error))}"

    starts = [event for event in events if isinstance(event, ev.CallStarted)]
    unmarked = [start for start in starts if start.why == "not replayable"]
    for start in unmarked:
        yield f"{start.tool} is paid again for calls that had finished. {_MARK}", f"{crash}: {_shown(start)}"
    if any(isinstance(event, ev.ModelTurn) and event.number == 1 and not event.replayed for event in events):
        yield f"The model is paid again, because its prompt changes. {_STEADY}.", f"{crash}: it began again."
    if expected and result and not (unmarked or started_over) and (change := expected.change_to(result)):
        yield f"The retry writes other files than an unbroken run. {_STEADY}.", f"{crash}: {change}"
    used = {event.call for event in events if isinstance(event, ev.CallReplayed)}
    used |= tries.replayed if isinstance(tries, TaskTries) else set()
    wasted = [r.start for call, r in before.records.items() if call not in used and _is_answered(r)]
    for start in starts:
        if (old := next((old for old in wasted if (old.tool, old.line) == (start.tool, start.line)), None)) is None:
            continue
        example = f"{crash}: {_shown(old)} became {_shown(start)}"
        if start.at_most_once:
            yield f"{start.tool} acts twice, because its key changes. Make the key of inputs that never do.", example
        elif not (unmarked or started_over):  # Fresh answers explain any prompt that changed.
            problem = f"{start.tool} is paid again, because its prompt changes. {_STEADY}, or give the call a key=."
            yield problem, example


def _deferring(tries: TaskTries) -> Iterator[tuple[str, str]]:
    """Run one try in which every remote run is long enough to defer for."""
    store, tries.defer_after, error = MemoryStore(), 0, None
    try:
        tries.run(in_memory(with_each_fake(tries.entries, _with_long_runs)), store, 1, 1)
    except Exception as failure:
        error = failure
    wakings, started_over = 0, None
    for event in streams.read(store.get, 1).tries[1]:
        wakings += isinstance(event, ev.Woke)
        started_over = event if wakings and isinstance(event, ev.ConversationRestarted) else started_over
    after = f"After {counted(wakings, 'waking')}"
    if error:
        yield f"The task fails with {type(error).__name__} when it defers.", f"{after}: {one_line(str(error))}"
    if started_over:
        problem = f"{started_over.tool} is paid again when the task defers, since a conversation starts over."
        yield problem, f"{after}: {started_over.why}"


def _with_long_runs(fake: FakeAgent) -> FakeAgent:
    fake = fake._rewound(())
    if fake._has_runs:
        own = fake._delay
        fake._delay = lambda prompt: max(own(prompt) if callable(own) else own, _LONG_RUN)
    return fake


def _settle(store: MemoryStore, unbroken: History) -> None:
    """Tell the journal what became of the at-most-once calls in flight, as a person would."""
    settlements, settled = [], partial(ev.Settled, at=time.time(), after_try=1)
    for call, record in History(streams.read(store.get, 1).for_replay()).records.items():
        if record.unsettled:
            ending = unbroken.records[call].ending
            if isinstance(ending, ev.CallAnswered):
                settlements.append(settled(call=call, action="answer", answer=ending.answer))
            else:
                settlements.append(settled(call=call, action="resend"))
    for index, part in enumerate(format.encode(settlements, durable=True)):
        store.set(streams.part_key(streams.SETTLEMENTS, index), part, keep=True)


def _is_answered(record: CallRecord) -> bool:
    return isinstance(record.ending, ev.CallAnswered) and record.ending.misfit is None


def _shown(start: ev.CallStarted) -> str:
    return f"{start.tool}({one_line(', '.join(map(repr, (start.arguments or {}).values())), 200)})"
