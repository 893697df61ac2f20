"""
The invariants, judged from the agents' books and the script's own log.

1. No stored call is paid again.
2. No at-most-once call is sent twice.
3. A green run's result is one that an unbroken run could give.
4. A healthy retry finishes. ``scenario`` checks this one.
5. The account of a try is the agents' own count.
6. No secret is stored.
7. No call is given up for an outage or a throttle. ``scenario`` checks this one too.
8. A waking is the same try. ``deferral`` checks this one.
"""

import operator
from collections import Counter, defaultdict

from airflow_managed_agents.inspection.account import total

PAID_AGAIN = "a stored call was paid again"
SENT_TWICE = "an at-most-once call was sent twice"
WRONG_RESULT = "no unbroken run gives this result"
UNFINISHED = "a healthy retry did not finish"
MISCOUNTED = "the account is not the agents' count"
TOO_SOON = "a call was given up too soon"
ASTRAY = "a waking was not the same try"
LEAKED = "a secret was stored"
#: A sleep that an earlier try began counts in full, though a part of it passed between tries.
_SLEPT_IN_GAPS = 200
#: All that a model's script learns of a crash.
_SCRUBBED = "crashed: the agent failed on this request."


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def intent(prompt):
    """What a ticket is for, whatever its words."""
    return prompt.partition("|")[0]


def check_job(job, jobs, kept, resends):
    """
    Judge a request as it arrives.

    :param kept: The answers, owed a replay, that were stored or that a script has seen.
    :param resends: By call id, how many more sends a person has allowed.
    """
    earlier = [other for other in jobs if other.call_id == job.call_id]
    if job.tool == "ticket":
        if len(earlier) > resends[job.call_id]:
            raise Violation(SENT_TWICE, job.prompt)
        done = sum(other.acts and intent(other.prompt) == intent(job.prompt) for other in jobs)
        if done >= (2 if intent(job.prompt).endswith("twin") and job.key is None else 1):
            raise Violation(SENT_TWICE, f"{job.prompt}, in other words")
    elif any(other.text in kept for other in earlier):
        raise Violation(PAID_AGAIN, job.prompt)


def check_account(requests, live, stored, *, ended):
    """
    Judge one try's account against the requests that reached the agents.

    :param live: The account of what the try emitted before it died, and ``stored`` that of what it stored.
    :param ended: Whether it stored its end.
    """
    shown = total([stored]).sent
    excused = 0 if ended else len(live.in_flight) + total([live]).sent - shown
    if not shown <= requests <= shown + excused:
        raise Violation(MISCOUNTED, f"{shown} for {requests} requests, of which {excused} are in flight or not stored")


def check_result(result, jobs, owed, blocks, busy, given_up, *, by_a_model):
    """
    Judge a green run. Its script is deterministic, so the result is possible if each call's answer is.

    :param jobs: Every request that reached an agent, by its answer.
    :param owed: The answers that the run must have used. This also catches paying again under another prompt.
    :param blocks: The names of the blocks that the script has.
    :param busy: The seconds that all tries have taken.
    :param given_up: The prompts and keys of the calls that the engine or a person has given up.
    :param by_a_model: Its earlier scripts are not rerun, so a new session gets their turns with other answers.
    """
    uses, conversations = defaultdict(set), defaultdict(list)
    for position, entry in enumerate(result["calls"]):
        name = entry.get("conversation")
        if (answer := entry["answer"]) is None and not entry["needed"]:
            continue
        if answer == _SCRUBBED or str(answer).startswith("gave_up:"):
            if entry["prompt"] not in given_up and entry.get("key") not in given_up and answer != _SCRUBBED:
                raise Violation(WRONG_RESULT, f"nobody gave up {entry}")
            continue
        if (job := jobs.get(answer)) is None:
            raise Violation(WRONG_RESULT, f"no agent answered {entry}")
        if by_a_model and job.mishap and job.prompt in (jobs[turn].prompt for turn in conversations.get(name, ())):
            continue  # A turn fails if an earlier one does, when that is sent again to a new session.
        if job.key != entry.get("key") or (job.key is None and job.prompt != entry["prompt"]):
            raise Violation(WRONG_RESULT, f"{entry} has the answer to {job.prompt!r}")
        if job.tool == "ticket" and not job.acts:
            raise Violation(WRONG_RESULT, f"{entry} never happened")
        uses[answer].add(job.key or position)
        if name:
            # A turn that is given up may have arrived, like one that times out.
            history = [turn for turn in job.history if not (jobs[turn].mishap and jobs[turn].prompt in given_up)]
            prompts = ([jobs[turn].prompt for turn in turns] for turns in (history, conversations[name]))
            if by_a_model and name == "long" and operator.eq(*prompts):
                conversations[name] = history
            if history != conversations[name]:
                raise Violation(WRONG_RESULT, f"{entry} followed {job.history}, not {conversations[name]}")
            conversations[name] += [answer] * answer.startswith("#")
    if shared := [answer for answer, users in uses.items() if len(users) > 1]:
        raise Violation(WRONG_RESULT, f"two calls share the answer {shared[0]}")
    keys = Counter(key for users in uses.values() for key in users if isinstance(key, str))
    if split := [key for key, answers in keys.items() if answers > 1]:
        raise Violation(WRONG_RESULT, f"the key {split[0]} has two answers")
    for seconds, wall, monotonic in result["naps"]:
        if min(wall, monotonic) < seconds - 1e-5 or monotonic > busy + _SLEPT_IN_GAPS:
            raise Violation(WRONG_RESULT, f"{seconds} s took {wall} s, or {monotonic} s without the gaps")
    for job in jobs.values():
        if job.tool == "ticket" and job.acts and job.prompt.partition("/")[0] in blocks and job.text not in uses:
            raise Violation(WRONG_RESULT, f"the ticket {job.prompt!r} was opened, and the result lacks it")
    unheard = {entry["prompt"] for entry in result["calls"] if entry["answer"] is None}
    if wasted := sorted(answer for answer in owed if answer not in uses and jobs[answer].prompt not in unheard):
        raise Violation(PAID_AGAIN, f"the answer to {jobs[wasted[0]].prompt!r} was thrown away")
