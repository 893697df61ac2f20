"""
Asks a person about a model's script, through Airflow's human-in-the-loop request.

Airflow keeps one request for a task instance, and shows its first text again after any retry or clear. So the script
is stored once, outside the journal (which ``managed-agents reset`` deletes), and never expires.
"""

import json
import re
import sys
from datetime import timedelta
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.exceptions import TaskAwaitingInput
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CreateHITLDetailPayload

from airflow_managed_agents.authoring.gate import PROPOSAL, Proposal
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.damage import OutOfReach, Unreadable
from airflow_managed_agents.journal.settings import shelf_for
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.journal.task_state import TaskStateStore
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.text import one_line

_PROPOSAL = "managed-agents-approval/script"
_VERDICT = "managed-agents-approval/verdict"
_APPROVE, _REJECT = "Approve", "Reject"
_NEW_RUN = "Airflow can show only one request for a task instance, so start a new Dag run."


class Approval:
    """One task instance's proposed script, and the verdict on it."""

    def __init__(self, context: Context) -> None:
        ti, accessor = context.get("ti"), context.get("task_state_store")
        if ti is None or accessor is None:
            raise WorkflowError("require_approval=True needs Airflow's task state store. Run the task through Airflow.")
        self._ti, self._store = ti, TaskStateStore(accessor)
        self._shelf = shelf_for(TaskInstanceKey(ti.dag_id, ti.run_id, ti.task_id))
        self.proposal: Proposal | None = None
        if (stored := self._store.get(_PROPOSAL)) is not None:
            try:
                content = format.unseal(stored)
                text = content["proposal"] if "proposal" in content else self._shelf.get([content])
                self.proposal = PROPOSAL.decode(json.loads(text))
            except OutOfReach as error:
                raise WorkflowError(f"The script that was put up for approval {error}. Then clear the task.") from None
            except Unreadable as error:
                raise WorkflowError(f"The script that was put up for approval {error}. {_NEW_RUN}") from None

    @property
    def granted(self) -> bool:
        """An approval holds for the task's retries. A clear, which changes ``max_tries``, asks again."""
        return self.proposal is not None and self._store.get(_VERDICT) == self._verdict(self.proposal)

    def propose(self, proposal: Proposal) -> None:
        # As text, since the store does not give every JSON value back as it was.
        text = json.dumps(PROPOSAL.encode(proposal))
        if self._shelf.encrypts:
            # In one part, and never as an object, which a reset would delete.
            (part,) = self._shelf.put(text.encode(), keep=True, part_size=sys.maxsize, object_size=sys.maxsize)
            sealed = format.seal(part, version=2)
        else:
            sealed = format.seal({"proposal": text})
        self._store.set(_PROPOSAL, sealed, keep=True)
        self.proposal = proposal

    def ask(self, method_name: str, timeout: timedelta | None) -> NoReturn:
        """Open the request, and free the worker until it is answered."""
        assert self.proposal is not None
        body = _body(self.proposal, private=self._shelf.encrypts)
        # The SDK's upsert_hitl_detail sends the same, but drops the reply, which says what the person will see.
        shown = task_runner.SUPERVISOR_COMMS.send(
            CreateHITLDetailPayload(
                ti_id=self._ti.id,
                options=[_APPROVE, _REJECT],
                subject=f"Run the script that a model wrote for `{self._ti.task_id}`?",
                body=body,
                multiple=False,
                params={},
                assigned_users=[],
            )
        )
        if _mark(self.proposal) not in (getattr(shown, "body", None) or "").rpartition("\n")[2]:
            raise WorkflowError(
                "Airflow still shows an earlier request, whose script is no longer stored. Approving it would run "
                f"another. {_NEW_RUN}"
            )
        raise TaskAwaitingInput(method_name=method_name, kwargs={"script": _mark(self.proposal)}, timeout=timeout)

    def take_answer(self, script: str, event: dict[str, Any]) -> str:
        """Store an approval and return who gave it. Anything else fails the task with no retry."""
        if "error" in event:
            raise WorkflowError(f"The script was not approved, so no agent was called: {event['error']}")
        who = one_line(str((event.get("responded_by_user") or {}).get("name", "an unknown user")))
        if list(event.get("chosen_options") or ()) != [_APPROVE]:
            raise WorkflowError(f"{who} refused the script, so it does not run.")
        if self.proposal is None or _mark(self.proposal) != script:
            raise WorkflowError(f"The script that {who} approved is no longer stored. {_NEW_RUN}")
        self._store.set(_VERDICT, self._verdict(self.proposal), keep=True)
        return who

    def refuse_another_prompt(self, prompt: str) -> None:
        if self.proposal is not None and self.proposal.prompt != prompt:
            raise WorkflowError(f"The prompt has changed since a script was put up for approval. {_NEW_RUN}")

    def _verdict(self, proposal: Proposal) -> dict[str, Any]:
        return {"approved": _mark(proposal), "max_tries": self._ti.max_tries}


def _mark(proposal: Proposal) -> str:
    return digest(proposal.code, proposal.helpers)


def _body(proposal: Proposal, *, private: bool) -> str:
    """Airflow stores this as plain text. The script must be in it, since that is what the person approves."""
    parts = ["Exactly this script will run, and no other.", _fenced(proposal.code, "python")]
    for helper in proposal.helpers:
        parts += [f"It defines the agent `{helper['name']}`, with these instructions:", _fenced(helper["instructions"])]
    parts += ["It may call:", _fenced("\n".join(proposal.tools))]
    parts += [] if private else ["The model was asked:", _fenced(proposal.prompt)]
    return "\n\n".join([*parts, f"Script `{_mark(proposal)}`"])


def _fenced(text: str, language: str = "text") -> str:
    """A Markdown block that nothing in ``text`` can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
