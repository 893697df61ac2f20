"""Durable replay, rule by rule, counted at the agent. Time is virtual."""

import math
import random
import shlex
import traceback

import pytest
from pydantic_ai import FunctionToolset

from airflow_managed_agents import AgentFailed, AgentRejected, WorkflowTool
from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.threads import Stopped
from airflow_managed_agents.workflow.errors import (
    BudgetExceeded,
    JournalUnavailable,
    ReplayError,
    ScriptError,
    UnknownOutcome,
)
from tests.engine.cast import CAUGHT, FAN_OUT, NEVER, Chat, agent, desk, fails, reasons, settle, slow_to_mark
from tests.journal.later import PARTS_OF_A_LATER_RELEASE
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task


class TestWhatIsPaidAgain:
    def test_one_outage_in_200_calls_repays_that_call(self):
        ask, inputs = agent(faults={"7": ConnectionError("503")}), {"prompts": list(map(str, range(200)))}
        task = Task(FAN_OUT, [ask])
        fails(task, ConnectionError, inputs)
        assert len(task.run(inputs)) == 200
        assert ask.prompts[200:] == ["7"]
        assert reasons(task) == ["failed before"]

    @pytest.mark.parametrize(
        "body",
        [
            "async def chain(n):\n    return await ask(await ask(str(n)))\n"
            "result = await asyncio.gather(*[chain(n) for n in range(30)])",
            "todo, result = list(range(30)), []\n"
            "async def worker():\n"
            "    while todo:\n"
            "        result.append(await ask(f'{todo.pop()} after {len(result)}'))\n"
            "await asyncio.gather(*[worker() for _ in range(5)])",
        ],
        ids=["chains", "worker pool"],
    )
    def test_concurrent_branches_repay_nothing(self, body):
        jitter = random.Random(1)
        ask = agent(faults={"last": ConnectionError()}, delay=lambda prompt: jitter.random() / 100)
        task = Task(f"import asyncio\n{body}\nawait ask('last')\nresult", [ask])
        fails(task, ConnectionError)
        paid = len(ask.prompts)
        assert len(task.run()) == 30
        assert ask.prompts[paid:] == ["last"]

    def test_a_kill_repays_only_the_calls_in_flight(self):
        ask, inputs = agent(faults={"b": NEVER}), {"prompts": list("abc")}
        task = Task(FAN_OUT, [ask])
        fails(task, Killed, inputs, kill_when=lambda: len(ask.prompts) == 3)
        assert task.run(inputs) == ["a#1", "b#3", "c#2"]
        assert reasons(task) == ["in flight"]

    def test_an_unmarked_agent_is_asked_again(self):
        ask, inputs = agent(faults={"b": ConnectionError()}, replayable=False), {"prompts": list("ab")}
        task = Task(FAN_OUT, [ask])
        fails(task, ConnectionError, inputs)
        assert task.run(inputs) == ["a#2", "b#3"]
        assert reasons(task) == ["not replayable", "failed before"]

    def test_replayed_calls_count_against_max_calls(self):
        ask = agent()
        task = Task("while True: await ask('a')", [ask], max_calls=3)
        fails(task, BudgetExceeded)
        fails(task, BudgetExceeded)
        assert len(ask.prompts) == 3


class TestIdentity:
    def test_only_what_an_edit_changed_is_paid(self):
        task = Task(FAN_OUT, [agent()])
        assert task.run({"prompts": ["a", "b", "a"]}) == ["a#1", "b#2", "a#3"]
        assert task.run({"prompts": ["a", "x", "a", "a"]}) == ["a#1", "x#4", "a#3", "a#5"]
        assert reasons(task) == ["changed prompt", "new"]

    def test_another_agent_behind_the_tool_is_asked(self):
        task = Task("await ask('a')", [agent()])
        task.run()
        task.toolsets = [WorkflowTool(other := agent("other"), name="ask")]
        task.run()
        assert (other.prompts, reasons(task)) == (["a"], ["other agent"])

    def test_a_key_names_the_call_whatever_its_prompt(self):
        source = "import asyncio\n[*await asyncio.gather(ask(p, key=1), ask('b', key=1)), await ask('c', key='1')]"
        task = Task(source, [ask := agent()])
        assert task.run({"p": "a"}) == task.run({"p": "z"}) == ["a#1"] * 3
        assert ask.prompts == ["a"]

    def test_a_corrected_output_type_costs_nothing(self):
        task = Task("await ask('a')", [FakeAgent("ask", "[1]", replayable=True, output_type=int)])
        fails(task, AgentRejected, match="bad_output")
        task.clear()
        task.toolsets = [corrected := FakeAgent("ask", replayable=True, output_type=list[int])]
        assert (task.run(), corrected.prompts) == ([1], [])

    def test_the_call_id_lasts_as_long_as_the_journal(self):
        def answer(prompt):
            ids.append(ask.current_call.call_id)
            return ConnectionError() if len(ids) == 1 else "ok"

        ids, ask = [], FakeAgent("ask", answer, replayable=True)
        task = Task("await ask('a')", [ask])
        fails(task, ConnectionError)
        task.run()
        task.clear()
        task.run()
        assert ids[0] == ids[1] != ids[2]

    def test_odd_answers_come_back_unchanged(self):
        big = random.Random(1).randbytes(1_500_000).hex()

        async def odd() -> list:
            calls.append(1)
            return [math.nan, 2**70, big]

        calls = []
        source = "nan, huge, big = await odd()\n[nan != nan, huge, big, await ask('a')]"
        tools = [WorkflowTool(FunctionToolset([odd]), replayable=True), FakeAgent("ask", "a\ud800", replayable=True)]
        task = Task(source, tools)
        assert task.run() == task.run() == [True, 2**70, big, "a\ufffd"]
        assert calls == [1]


class TestTime:
    def test_the_seed_and_the_clock_repeat_and_sleeps_are_not_slept_again(self):
        source = """
            import asyncio, datetime, random, time
            began = time.time()
            await asyncio.sleep(0.05)
            time.sleep(0.05)
            await ask(f"{random.random()} {datetime.datetime.now()} {datetime.date.today()}")
            [began, time.time() - began]
        """
        task = Task(source, [ask := agent()])
        first = task.run()
        assert first[1] >= 0.1
        assert len(task.of("slept")) == 2
        assert task.run() == first
        assert (len(ask.prompts), task.of("slept")) == (1, [])

    @pytest.mark.parametrize("durable", [True, False])
    def test_the_timeout_of_a_wait_that_ended_early_is_not_delivered(self, durable):
        source = "import asyncio\nawait asyncio.wait([asyncio.create_task(ask('a'))], timeout=1)\nawait ask('slow')"
        task = Task(source, [agent(delay=lambda prompt: 1.2 * (prompt == "slow"))])
        assert task.run(durable=durable) == "slow#2"

    @pytest.mark.parametrize("last", ["asyncio.sleep(0.05)", "ask('a', key=1)"], ids=["a sleep", "a shared key"])
    def test_the_last_delivery_keeps_its_time_whatever_it_holds(self, last):
        source = f"import asyncio, time\nawait ask('a', key=1)\nawait {last}\nawait ticket(str(time.time()))"
        task = Task(source, [agent(), FakeAgent("ticket", ConnectionError(), at_most_once=True)])
        fails(task, UnknownOutcome)
        settle(task, task.of("outcome_unknown")[0].call, "answer", "T-1")
        assert task.run() == "T-1"

    def test_a_finished_sleep_moves_the_clock_even_where_an_edit_put_it(self):
        task = Task(
            "import asyncio\nawait asyncio.gather(ask('a'), asyncio.sleep(0.6))\nawait ask('b')", [agent(delay=0.2)]
        )
        task.run()
        task.script = """
            import asyncio, time
            await ask('a')
            began = time.time()
            await asyncio.sleep(0.6)
            time.time() - began
        """
        assert task.run() > 0.599

    def test_a_timeout_in_the_script_cannot_hide_an_outage(self):
        source = "import asyncio\nawait asyncio.wait([asyncio.create_task(ask('a'))], timeout=0.2)\n'gave up'"
        fails(Task(source, [agent(faults={"a": ConnectionError()})]), ConnectionError)


class TestFailures:
    @pytest.mark.parametrize("error", [ConnectionError(), TerminalAgentError("403")])
    def test_calls_in_flight_finish_and_are_stored(self, error):
        ask = agent(faults={"a": error}, delay=lambda prompt: 0.1 * (prompt != "a"))
        task, inputs = Task(FAN_OUT, [ask]), {"prompts": list("abc")}
        assert fails(task, type(error), inputs) is error
        task.run(inputs)
        assert ask.prompts == list("abca")

    def test_an_error_with_a_note_of_its_own_still_names_the_line(self):
        (error := ConnectionError()).add_note("Session id 7")
        fails(Task("\nawait ask('a')", [agent(faults={"a": error})]), ConnectionError, match="In call 1(?s:.*)line 2")

    def test_after_a_terminal_failure_nothing_new_starts(self):
        ask = agent(faults={"a": TerminalAgentError("403")})
        fails(Task(FAN_OUT, [ask], max_concurrency=1), TerminalAgentError, {"prompts": list("abc")})
        assert ask.prompts == ["a"]

    def test_an_agent_that_is_down_is_left_alone_and_its_failures_go_last(self):
        ask = agent(faults={p: [ConnectionError()] * 2 for p in "abcde"})
        task, inputs = Task(FAN_OUT, [ask], max_concurrency=1), {"prompts": list("abcdefg")}
        fails(task, ConnectionError, inputs)
        fails(task, ConnectionError, inputs)
        assert "".join(ask.prompts) == "abcde" + "fgabcde"

    def test_a_caught_failure_is_replayed_until_a_clear(self):
        ask = agent(faults={"a": AgentRejected("no"), "b": [ConnectionError(), ConnectionError()]})
        task = Task(CAUGHT + "await ask('b')\nfirst", [ask])
        fails(task, ConnectionError)
        fails(task, ConnectionError)
        assert ask.prompts == list("abb")
        task.clear()
        assert task.run() == "a#1"

    @pytest.mark.parametrize(("source", "options"), [("await ask('a')", {}), (CAUGHT + "first", {"max_failures": 0})])
    def test_a_failure_that_ended_the_try_is_sent_again(self, source, options):
        task = Task(source, [agent(faults={"a": AgentFailed("crashed: x")})], **options)
        fails(task, AgentFailed)
        assert task.run() == "a#1"

    def test_a_failure_seen_before_a_side_effect_stands_for_good(self):
        ask, ticket = agent(faults={"a": AgentFailed("crashed: x")}), desk()
        task = Task(CAUGHT + "await ticket(first)\n1 / n", [ask, ticket])
        fails(task, ScriptError, {"n": 0})
        task.clear()
        assert task.run({"n": 1}) == 1
        assert (ask.prompts, ticket.prompts) == (["a"], ["crashed: x"])


class TestAtMostOnce:
    SOURCE = """
        import asyncio
        async def open_one(p):
            try:
                return await ticket(p)
            except Exception:
                return "hidden"
        await asyncio.gather(open_one("a"), open_one("b"))
    """

    @pytest.mark.parametrize(
        "error",
        [ConnectionError(), AgentRejected("no"), AgentFailed("x"), TerminalAgentError("x", reached=Reached.YES)],
    )
    def test_a_failure_that_may_have_acted_stops_the_run_until_it_is_settled(self, error):
        task = Task(self.SOURCE, [ticket := desk({"a": error})])
        fails(task, UnknownOutcome)
        task.clear()
        fails(task, UnknownOutcome)
        settle(task, task.of("outcome_unknown")[0].call, "answer", "T-1")
        assert task.run() == ["T-1", "b#1"]
        assert ticket.prompts == ["a", "b"]

    def test_a_kill_in_flight_prints_commands_and_resend_allows_one_more(self):
        task = Task(self.SOURCE, [ticket := desk({"a": [NEVER, ConnectionError()]})])
        fails(task, Killed, kill_when=lambda: len(ticket.prompts) == 2)
        text = str(fails(task, UnknownOutcome))
        call = task.of("outcome_unknown")[0].call
        assert shlex.split(text.rpartition("If it did not:")[2]) == [
            "managed-agents", "settle", "--dag=claims", "--run=manual__1", "--task=review", f"--call={call}", "--resend"
        ]  # fmt: skip
        settle(task, call, "resend")
        fails(task, UnknownOutcome)
        fails(task, UnknownOutcome)
        assert ticket.prompts == ["a", "b", "a"]

    def test_a_call_that_never_arrived_is_sent_again(self):
        task = Task(self.SOURCE, [desk({"a": TransientAgentError("refused", reached=Reached.NO)})])
        fails(task, TransientAgentError)
        assert task.run() == ["a#2", "b#1"]

    def test_a_changed_prompt_is_held_until_a_person_releases_it(self):
        task = Task("await ticket(p)", [ticket := desk()])
        task.run({"p": "old words"})
        call = task.of("call_started")[0].call
        task.clear()
        fails(task, ReplayError, {"p": "new words"}, match=r"(?s)new words.*old words.*--release")
        assert ticket.prompts == ["old words"]
        settle(task, call, "release")
        assert task.run({"p": "new words"}) == "new words#2"
        assert task.run({"p": "old words"}) == "old words#1"

    def test_a_call_from_before_its_agent_was_marked_holds_and_is_quoted_too(self):
        task = Task("await ticket(p)", [agent("ticket")])
        task.run({"p": "old words"})
        task.toolsets = [ticket := desk()]
        fails(task, ReplayError, {"p": "new words"}, match=r"(?s)new words.*old words")
        assert ticket.prompts == []

    @pytest.mark.parametrize(
        "watch",
        ["while not t.done(): await asyncio.sleep(0.01)", "await asyncio.wait([t], timeout=0.01)", "await ask('a')"],
        ids=["polled", "timed out", "left behind"],
    )
    def test_a_held_call_fails_the_task_however_the_script_waits_for_it(self, watch):
        task = Task("await ticket('old')", [agent(), ticket := desk()])
        task.run()
        task.script = f"import asyncio\nt = asyncio.create_task(ticket('new'))\n{watch}"
        fails(task, ReplayError, match="--release")
        assert ticket.prompts == ["old"]

    def test_undoing_an_edit_lifts_the_hold(self):
        source = """
            import asyncio
            order = []
            async def one(p):
                order.append(await ask(p))
            await asyncio.gather(one(p), one("slow"))
            await ticket(str(order))
        """
        task = Task(source, [agent(delay=lambda prompt: 0.2 * (prompt == "slow")), ticket := desk()])
        first = task.run({"p": "a"})
        fails(task, ReplayError, {"p": "edited"})
        assert task.run({"p": "a"}) == first
        assert len(ticket.prompts) == 1

    @pytest.mark.parametrize("action", ["resend", "answer"])
    def test_an_answer_that_is_stored_late_outranks_a_settlement(self, action):
        task = Task("await ticket('a')", [ticket := desk()])
        task.run()
        settle(task, task.of("call_started")[0].call, action, "T-1")
        assert task.run() == "a#1"
        assert ticket.prompts == ["a"]

    def test_a_corrected_output_type_leaves_nothing_to_settle(self):
        task = Task("await ticket('a')", [FakeAgent("ticket", "T-1", at_most_once=True, output_type=int)])
        fails(task, UnknownOutcome)
        task.toolsets = [desk(output_type=str)]
        assert task.run() == "T-1"
        assert [record.unsettled for record in History(task.stored().for_replay()).records.values()] == [False]

    def test_the_error_is_printed_once(self):
        error = fails(Task("await ticket('a')", [desk({"a": ConnectionError()})]), UnknownOutcome)
        assert "".join(traceback.format_exception(error)).count("--resend") == 1

    def test_a_new_call_goes_once_the_recorded_ones_are_matched(self):
        task = Task(FAN_OUT.replace("ask", "ticket"), [desk()])
        task.run({"prompts": ["b"]})
        assert task.run({"prompts": ["a", "b"]}) == ["a#2", "b#1"]

    def test_it_is_refused_beside_an_unmarked_tool(self):
        with pytest.raises(ValueError, match="a retry would ask 'ask' again"):
            Task("1", [desk(), FakeAgent("ask")]).run()

    def test_its_journal_never_expires(self):
        guarded, plain = Task("await ticket('a')", [desk()]), Task("await ask('a')", [agent()])
        guarded.run(), plain.run()
        assert (guarded.store.kept, plain.store.kept) == (set(guarded.store.values), set())


@pytest.mark.parametrize(
    ("succeeded", "on_clear", "guarded", "resumes"),
    [
        (False, "auto", False, True),
        (True, "auto", False, False),
        (False, "restart", False, False),
        (True, "resume", False, True),
        (True, "restart", True, True),
    ],
)
def test_what_a_clear_does(succeeded, on_clear, guarded, resumes):
    ask = agent(at_most_once=True) if guarded else agent()
    task = Task("answer = await ask('a')\n1 / n\nanswer", [ask])
    task.run({"n": 1}) if succeeded else fails(task, ScriptError, {"n": 0})
    task.clear()
    assert task.run({"n": 1}, on_clear=on_clear) == ("a#1" if resumes else "a#2")
    assert ("starts afresh" not in task.of("notice")[0].text) == resumes


class TestStore:
    @pytest.mark.parametrize("harm", [None, "garbage"])
    def test_harm_to_any_part_is_noticed(self, harm):
        for index in range(4):
            guarded = Task("await ticket('a')", [ticket := desk()])
            guarded.run()
            guarded.store.values[f"managed-agents/try-1/{index}"] = harm
            fails(guarded, ReplayError, match="managed-agents reset")
            assert ticket.prompts == ["a"]
        plain = Task("await ask('a')", [agent()])
        plain.run()
        plain.store.values["managed-agents/try-1/1"] = harm
        assert plain.run() == plain.run() == "a#2"

    @pytest.mark.parametrize("tool", [agent, desk])
    @pytest.mark.parametrize("newer", [{"version": 3}, *PARTS_OF_A_LATER_RELEASE], ids=["format", "kind", "field"])
    def test_what_a_later_release_wrote_is_no_damage_and_nothing_is_sent(self, tool, newer):
        task = Task("await ask('a')", [WorkflowTool(ask := tool(), name="ask")])
        task.run()
        task.store.values["managed-agents/try-1/1"] = newer
        text = str(fails(task, ReplayError, match="cannot read the journal.*upgrade the provider. Nothing is sent"))
        assert ("damaged" in text, "reset" in text, ask.prompts) == (False, False, ["a"])

    @pytest.mark.parametrize("writes", range(6))
    def test_a_store_that_fails_is_transient_and_no_ticket_is_doubled(self, writes):
        task = Task("await ticket('a')", [ticket := desk()])
        working = task.store.set

        def failing(*args, **options):
            if task.store.writes >= writes:
                raise OSError("database is down")
            working(*args, **options)

        task.store.set = failing
        fails(task, JournalUnavailable)
        assert len(ticket.prompts) == (writes >= 4)
        task.store.set = working
        if writes in (3, 4):  # The start mark is stored, and nothing after it.
            fails(task, UnknownOutcome)
        else:
            assert task.run() == "a#1"

    def test_a_try_that_airflow_gave_up_on_sends_nothing(self):
        task = Task("await ask('a')", [ask := agent()])
        task.run()

        def refuse(*args, **options):
            raise PermissionError("409")

        task.store.get, task.store.set = lambda key: None, refuse
        fails(task, JournalUnavailable)
        assert ask.prompts == ["a"]

    def test_a_worker_that_wakes_from_a_freeze_writes_before_it_sends(self):
        def refuse(*args, **options):
            raise PermissionError("409")

        def freeze(prompt):
            task.machine.epoch += 60
            task.store.set = refuse
            return "late"

        task = Task(FAN_OUT, [ask := FakeAgent("ask", freeze, replayable=True)], max_concurrency=1)
        fails(task, JournalUnavailable, {"prompts": list("abc")})
        assert ask.prompts == ["a"]

    def test_a_run_that_is_not_durable_stores_no_text_and_survives_its_store(self):
        task = Task("await ask(p)", [FakeAgent("ask")])
        task.run({"p": "private"}, durable=False)
        events = task.stored().tries[1].events
        assert [event.kind for event in events if "call" in event.kind] == ["call_started", "call_answered"]
        assert "private" not in repr(events)
        task.store.set = None
        assert task.run({"p": "a"}, durable=False) == "ask(a)"


class TestConversationsAndRemoteRuns:
    TURNS = "import asyncio\nawait asyncio.gather(*[ask(p, conversation='c') for p in prompts])"
    ABC = {"prompts": list("abc")}  # noqa: RUF012

    def test_a_conversation_goes_on_from_its_handle(self):
        task = Task(self.TURNS, [chat := Chat()])
        task.run({"prompts": list("ab")})
        assert task.run(self.ABC) == ["a", "ab", "abc"]
        assert chat.prompts == list("abc")

    @pytest.mark.parametrize(
        ("runs", "lose", "sent"), [(None, False, "ababc"), ({}, False, "abc"), ({}, True, "ababc")]
    )
    def test_a_turn_in_flight_is_collected_or_the_conversation_starts_over(self, runs, lose, sent):
        task = Task(self.TURNS, [chat := Chat({"b": NEVER}, runs)], max_calls=3)
        fails(task, Killed, self.ABC, kill_when=lambda: len(chat.prompts) == 2)
        if lose:
            runs.clear()
        assert task.run(self.ABC) == ["a", "ab", "abc"]
        assert "".join(chat.prompts) == sent
        assert len(task.of("conversation_restarted")) == (sent != "abc")

    def test_an_edited_turn_never_lands_on_top_of_the_old_one(self):
        task = Task(self.TURNS, [Chat()])
        task.run(self.ABC)
        assert task.run({"prompts": list("axc")}) == ["a", "ax", "axc"]

    def test_a_session_that_may_have_expired_starts_over_only_if_it_goes_on(self):
        task = Task(self.TURNS, [chat := Chat()])
        chat.conversation_lifetime = 900
        task.run({"prompts": list("ab")})
        task.machine.epoch += 1000
        task.run({"prompts": list("ab")})
        assert task.run(self.ABC) == ["a", "ab", "abc"]
        assert "".join(chat.prompts) == "ababc"

    @pytest.mark.parametrize("lost", [False, True])
    def test_an_at_most_once_run_is_collected_and_never_started_twice(self, lost):
        task = Task("await ask('a')", [chat := Chat({"a": TransientAgentError("cut")}, {}, at_most_once=True)])
        fails(task, TransientAgentError)
        if lost:
            chat.runs.clear()
            fails(task, UnknownOutcome)
        else:
            assert task.run() == "a"
        assert chat.prompts == ["a"]

    @pytest.mark.parametrize("guarded", [False, True])
    def test_a_run_that_failed_for_good_is_not_collected_again(self, guarded):
        unreadable = TerminalAgentError("the reply cannot be read", reached=Reached.YES)
        chat = Chat({"a": unreadable}, {}, **{"at_most_once" if guarded else "replayable": True})
        task = Task("await ask('a')", [chat])
        fails(task, UnknownOutcome if guarded else TerminalAgentError)
        if guarded:
            fails(task, UnknownOutcome)
            settle(task, task.of("outcome_unknown")[0].call, "resend")
        task.run()
        assert chat.prompts == ["a", "a"]

    def test_collecting_a_turn_does_not_renew_its_session(self):
        task = Task(self.TURNS, [chat := Chat({"b": TransientAgentError("cut")}, {})])
        chat.conversation_lifetime = 900
        fails(task, TransientAgentError, self.ABC)
        task.machine.epoch += 1000
        task.run(self.ABC)
        assert "".join(chat.prompts) == "ababc"

    def test_a_turn_that_the_script_leaves_unsent_does_not_fail_it(self):
        task = Task("await other('b')", [chat := Chat(), agent("other")])
        task.run()
        task.script = "import asyncio\nasyncio.create_task(ask('a', conversation='c'))\nawait other('b')"
        slow_to_mark(task)
        assert (task.run(), chat.prompts) == ("b#1", [])

    def test_a_stop_keeps_back_a_call_that_is_only_marked(self):
        task = Task("await ticket('a')", [ticket := desk()])
        task.stop_when = lambda: task.of("call_started")
        slow_to_mark(task)
        fails(task, Stopped)
        assert ticket.prompts == []
        task.stop_when = None
        assert task.run() == "a#1"

    @pytest.mark.parametrize(("durable", "cancelled"), [(True, []), (False, ["1"])])
    def test_a_stop_cancels_the_remote_run_only_without_a_journal(self, durable, cancelled):
        task = Task("await ask('a')", [chat := Chat({"a": NEVER}, {})])
        task.stop_when = lambda: chat.prompts
        fails(task, Stopped, durable=durable)
        assert chat.cancelled == cancelled

    def test_a_stop_waits_to_store_an_at_most_once_call(self):
        task = Task("await ticket('a')\nawait ticket('b')", [ticket := desk(delay=0.3)])
        task.stop_when = lambda: ticket.prompts
        fails(task, Stopped)
        assert ticket.prompts == ["a"]
        task.stop_when = None
        assert task.run() == "b#2"
