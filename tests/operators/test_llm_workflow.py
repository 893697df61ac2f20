"""LLMWorkflowOperator, try after try, with a scripted model, the real sandbox and a state store in memory."""

from types import SimpleNamespace
from typing import Literal

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret
from pydantic import BaseModel
from pydantic_ai import ModelRetry
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ToolCallPart

from airflow_managed_agents import LLMWorkflowOperator, Workflow
from airflow_managed_agents.inspection.tries import fold
from airflow_managed_agents.journal import streams
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.support.instance import Instance
from tests.support.models import say, status, write

OUTAGE = ModelHTTPError(503, "scripted")


class Report(BaseModel):
    total: int


def record(ti, number):
    events = streams.read_stream(ti.get, streams.try_stream(number)).events
    return fold(number, events, durable=ti.options["durable"], running=False)


@pytest.fixture
def ti(monkeypatch):
    return Instance(monkeypatch)


class TestOperator:
    @pytest.mark.parametrize(("serialize", "output"), [(False, Report(total=3)), (True, {"total": 3})])
    def test_it_returns_the_models_output(self, ti, serialize, output):
        model = ti.define("1 + 2", ToolCallPart("final_result", {"total": 3}), system_prompt="Be exact.")
        assert ti.run(output_type=Report, serialize_output=serialize) == output
        assert model.messages[0].instructions == "Be exact."

    @pytest.mark.parametrize(
        ("turns", "options", "said"),
        [
            (["def"] * 9, {"max_retries": 1}, "no working script within max_retries=1.*SyntaxError"),
            (["1"] * 9, {"usage_limits": {"request_limit": "2"}}, "request_limit of 2"),
            ([], {"usage_limits": {"request_limit": "many"}}, "request_limit"),
            ([ModelHTTPError(401, "scripted")], {}, "401"),
            ([], {"prompt": " "}, "not blank"),
        ],
    )
    def test_what_no_retry_can_mend_skips_them(self, ti, turns, options, said):
        ti.define(*turns)
        ti.fail(AirflowFailException, said, **options)

    def test_a_missing_connection_skips_retries(self):
        with pytest.raises(AirflowFailException, match="'absent' gives no model"):
            LLMWorkflowOperator(task_id="t", prompt="Go.", llm_conn_id="absent", toolsets=[]).execute({})

    @pytest.mark.parametrize("durable", [True, False])
    def test_each_script_is_in_the_record_and_can_be_pasted_from_the_log(self, ti, durable, monkeypatch):
        scripts = ["def", 'int(await ask("x"))', 'text = """a\n\n  b"""\nif text:\n    text += await ask("x")\ntext']
        lines = []
        log = SimpleNamespace(info=lambda form, *args: lines.append(form % args), warning=lambda *args: None)
        monkeypatch.setattr(LLMWorkflowOperator, "log", log)
        model = ti.define(*scripts, toolsets=[FakeAgent("ask", replayable=True)], durable=durable)

        ti.run()

        assert [script.source for script in record(ti, 1).scripts] == scripts
        logged = lines[lines.index("The model wrote script 3:") + 1]
        assert Workflow(logged, toolsets=[FakeAgent("ask")]).run_sync() == model.told[-1]["result"]

    def test_the_decorated_function_gives_the_prompt_which_is_not_rendered(self, ti):
        with DAG("d"):

            @task.llm_workflow(llm_conn_id="llm", toolsets=[])
            def plan(question, ds=None):
                return f"{question} on {ds}"

            operator = plan("{{ 6 * 7 }}").operator
        model = ti.define()

        assert operator.execute({"ds": "2030-01-01"}) == "done"
        assert model.messages[0].parts[0].content == "{{ 6 * 7 }} on 2030-01-01"


class TestDurable:
    def test_a_retry_pays_for_no_turn_no_ended_script_and_no_replayable_call(self, ti):
        fresh = FakeAgent("fresh", ["first", "second"])
        ask = FakeAgent("ask", ["a", ConnectionError("down"), "b"], replayable=True)
        scripts = ['await fresh("x")', 'int(await ask("1"))', '[await ask("1"), await ask("2")]']
        model = ti.define(*scripts, toolsets=[fresh, ask], max_calls=3)

        ti.fail(ConnectionError)
        assert ti.run() == "done"

        assert (model.asked, fresh.prompts, ask.prompts) == ([1, 2, 3, 4], ["x"], ["1", "2", "2"])
        assert (model.told[0]["result"], model.told[2]) == ("first", {"result": ["a", "b"], "calls_left": 0})
        assert [script.source for script in record(ti, 2).scripts] == scripts

    def test_without_durable_it_pays_again_and_stores_no_turn(self, ti):
        model = ti.define('await ask("x")', OUTAGE, toolsets=[ask := FakeAgent("ask", replayable=True)], durable=False)
        ti.fail()
        ti.fail()
        assert (model.asked, ask.prompts) == ([1, 2, 1, 2], ["x", "x"])
        assert not [e for e in streams.read_stream(ti.get, "try-1").events if e.kind == "remembered"]

    def test_a_clear_after_success_starts_afresh(self, ti):
        model = ti.define("1")
        ti.run()
        ti.clear()
        ti.run()
        assert model.asked == [1, 2, 1, 2]

    def test_a_changed_prompt_asks_the_model_afresh(self, ti):
        model = ti.define('await ask("x")', OUTAGE, toolsets=[ask := FakeAgent("ask", replayable=True)])
        ti.fail()
        ti.fail(prompt="Go elsewhere.")
        assert (model.asked, ask.prompts) == ([1, 2, 1, 2], ["x"])

    def test_only_a_change_to_an_agent_that_has_answered_asks_it_afresh(self, ti):
        def moved(name):
            agent = type("Moved", (FakeAgent,), {"agent_ref": {"platform": "fake", "name": "elsewhere"}})
            return agent(name, "moved")

        model = ti.define('await used("x")', OUTAGE, toolsets=[FakeAgent("used"), FakeAgent("idle")])
        ti.fail()
        ti.fail(toolsets=[FakeAgent("used"), moved("idle")])
        assert model.asked == [1, 2, 2]
        ti.fail(toolsets=[moved("used")])
        assert (model.asked[3:], model.told[0]["result"]) == ([1, 2], "moved")

    def test_a_clear_gives_a_model_that_ran_out_of_corrections_more(self, ti):
        model = ti.define("def", "def", "def", "1", max_retries=1)
        ti.fail(AirflowFailException)
        ti.clear()
        assert (ti.run(), model.asked) == ("done", [1, 2, 3, 4, 5])

    def test_a_clear_asks_again_for_an_output_that_did_not_validate(self, ti):
        model = ti.define(*[ToolCallPart("final_result", {"total": "many"})] * 2, output_type=Report)
        ti.fail(AirflowFailException)
        ti.clear()
        model.turns[1] = ToolCallPart("final_result", {"total": 3})
        assert (ti.run(), model.asked) == (Report(total=3), [1, 2, 2])

    def test_a_retry_takes_the_same_way_past_a_script_in_the_background(self, ti):
        ask = FakeAgent("ask", lambda prompt: model.answer_at(4))
        turns = [write('await ask("x")', background=True), status(1, wait=False), say("early"), status(1), OUTAGE]
        model = ti.define(*turns, toolsets=[ask], background=True)
        ti.fail()
        model.turns[-1] = say("late")
        assert (ti.run(), model.asked, ask.prompts) == ("late", [1, 2, 3, 4, 5, 5], ["x"])

    def test_a_conversation_goes_on_after_a_retry(self, ti):
        class Chat(FakeAgent):
            holds_conversations = True

            async def invoke(self, prompt):
                self.prompts.append(prompt)
                self.current_call.handle = (self.current_call.handle or "") + prompt
                return self.current_call.handle

        model = ti.define('await chat("a")', OUTAGE, toolsets=[chat := Chat("chat", shared=True)])
        ti.fail()
        model.turns[1] = 'await chat("b")'
        ti.run()
        assert (model.told[-1]["result"], chat.prompts) == ("ab", ["a", "b"])

    def test_no_known_secret_is_stored(self, ti):
        ti.define('"hunter2-of-the-model"')
        mask_secret("hunter2-of-the-model")
        ti.run()
        assert "hunter2" not in repr(streams.read_stream(ti.get, "try-1").events)


class TestAtMostOnce:
    BROKEN = 'int(await act("open"))'

    @pytest.fixture
    def act(self):
        return FakeAgent("act", at_most_once=True)

    def test_a_correction_does_not_repeat_an_action_on_any_try(self, ti, act):
        model = ti.define(self.BROKEN, OUTAGE, toolsets=[act])
        ti.fail()
        model.turns[1] = '[await act("open"), await act("close")]'
        ti.run()
        assert "These actions have happened" in model.told[0]
        assert (model.told[1]["result"], act.prompts) == (["act(open)", "act(close)"], ["open", "close"])

    @pytest.mark.parametrize(
        ("correction", "said"),
        [('await act("open it")', "leaves out one that has happened"), ('await act("open", key="1")', "already done")],
    )
    def test_a_correction_that_would_repeat_it_in_another_form_goes_back(self, ti, act, correction, said):
        model = ti.define(self.BROKEN, correction, 'await act("open")', toolsets=[act])
        ti.run()
        assert (said in model.told[1], "act(open)" in model.told[1]) == (True, True)
        assert (model.told[2]["result"], act.prompts) == ("act(open)", ["open"])

    @pytest.mark.parametrize("again", ['act("open")', 'act("open", key="2")', 'act("open it")'])
    def test_a_correction_that_drops_or_respells_a_key_does_not_act_twice(self, ti, act, again):
        first = 'await act("open", key="1")'
        model = ti.define(f"int({first})", f"await {again}", first, toolsets=[act])
        ti.run()
        assert (model.told[2]["result"], act.prompts) == ("act(open)", ["open"])

    def test_another_script_in_between_does_not_make_it_forgotten(self, ti, act):
        ask = FakeAgent("ask", replayable=True)
        ti.define(self.BROKEN, 'await ask("why?")', 'await act("open")', toolsets=[act, ask])
        ti.run()
        assert act.prompts == ["open"]

    def test_a_question_that_a_script_in_between_asked_is_a_new_call_after_it(self, ti, act):
        state = FakeAgent("state", ["open", "stuck", "closed"], replayable=True)
        model = ti.define(self.BROKEN, *['await state("T")'] * 3, toolsets=[act, state])
        ti.run()
        assert [told["result"] for told in model.told[1:]] == ["open", "stuck", "closed"]

    def test_a_reworded_action_of_another_failed_script_goes_back(self, ti, act):
        failing = [write('int(await act("A"))'), write('int(await act("B"))')]
        merged = ['[await act("A"), await act("B!")]', '[await act("A"), await act("C", key="C")]']
        model = ti.define(failing, *merged, toolsets=[act])
        ti.run()
        assert ("act(B)" in model.told[2], act.prompts) == (True, ["A", "B", "C"])

    def test_so_does_one_beside_a_correction_in_the_background(self, ti, act):
        beside = [write("1", background=True), write('await act("open it")')]
        ti.define(self.BROKEN, beside, status(2), toolsets=[act], background=True)
        ti.run()
        assert act.prompts == ["open"]

    @pytest.mark.parametrize("edit", ["renamed", "answers otherwise"])
    def test_an_interrupted_script_that_no_longer_gets_to_its_action_stops_the_task(self, ti, act, edit):
        def tools(name="flaky", **options):
            return [act, FakeAgent("ask", '"x"', replayable=True, **options), FakeAgent(name, "ok", replayable=True)]

        script = 'import json\njson.loads(str(await ask("q")))\nawait act("open")\nawait flaky("x")'
        flaky = FakeAgent("flaky", Fail.UNREACHABLE, replayable=True)
        ti.define(script, "1 + 1", 'await act("open")', toolsets=[*tools()[:2], flaky])
        ti.fail(Exception)
        edited = tools("notify") if edit == "renamed" else tools(output_type=Literal["x"])
        ti.fail(AirflowFailException, "(?s)no longer gets as far as 1 at-most-once call.*--release", toolsets=edited)
        assert act.prompts == ["open"]
        ti.model.turns[1:] = []
        assert (ti.run(toolsets=tools()), act.prompts) == ("done", ["open"])

    def test_an_unknown_outcome_is_for_a_person_and_not_for_the_model(self, ti):
        model = ti.define('await act("open")', toolsets=[FakeAgent("act", [ModelRetry("no")], at_most_once=True)])
        ti.fail(UnknownOutcome, "managed-agents settle")
        assert model.asked == [1]

    def test_a_changed_prompt_stops_the_task(self, ti, act):
        model = ti.define('await act("open")', OUTAGE, toolsets=[act])
        ti.fail()
        ti.fail(AirflowFailException, "(?s)prompt has changed.*managed-agents reset", prompt="Other.")
        assert (model.asked, act.prompts) == ([1, 2], ["open"])


@pytest.mark.parametrize("durable", [True, False])
class TestApproval:
    @pytest.fixture
    def ask(self, ti, durable):
        ask = FakeAgent("ask", replayable=True)
        ti.define("def", 'await ask("x")', toolsets=[ask], durable=durable)
        return ask

    def test_the_first_good_script_waits_and_then_is_the_only_one_to_run(self, ti, ask):
        ti.model.turns[1:] = [[write('await ask("x")'), write('await ask("y")')], 'await ask("x")', 'await ask("z")']
        ti.pause()
        assert ('```python\nawait ask("x")\n```' in ti.request.body, ask.prompts) == (True, [])
        assert record(ti, 1).outcome == "paused"

        assert ti.answer() == "done"

        assert (ti.model.asked, ask.prompts) == ([1, 2, 3, 4, 5], ["x"])
        assert ["Only one script" in str(told) for told in ti.model.told] == [False, False, True, True, True]

    @pytest.mark.parametrize("event", [{"chosen_options": ["Reject"]}, {"chosen_options": []}, {"error": "timeout"}])
    def test_anything_but_an_approval_fails_with_no_retry(self, ti, ask, event):
        ti.pause()
        with pytest.raises(AirflowFailException, match=r"refused|not approved"):
            ti.answer(**event)
        assert ask.prompts == []

    def test_a_retry_does_not_ask_again_but_a_clear_does_and_for_the_same_script(self, ti, ask):
        ti.model.turns.append(OUTAGE)
        ti.pause()
        with pytest.raises(ModelHTTPError):
            ti.answer()
        ti.model.turns = ['await ask("other")']
        assert ti.run() == "done"

        ti.clear()
        for key in [key for key in ti.values if key.startswith(streams.PREFIX)]:
            del ti.values[key]  # As `reset` does.
        ti.pause()
        ti.answer()

        assert (set(ask.prompts), ti.model.asked.count(1)) == ({"x"}, 1)
        assert set(ti.values) - {key for key in ti.values if key.startswith(streams.PREFIX)} == ti.kept

    def test_a_request_whose_script_was_lost_approves_no_other(self, ti, ask):
        ti.pause()
        ti.values.clear()
        ti.model.turns = ['await ask("other")']
        with pytest.raises(AirflowFailException, match="no longer stored"):
            ti.answer()
        ti.fail(AirflowFailException, "still shows an earlier request")
        assert ask.prompts == []

    def test_after_a_clear_another_prompt_is_refused(self, ti, ask):
        ti.pause()
        ti.clear()
        ti.fail(AirflowFailException, "prompt has changed", prompt="Other.")

    def test_an_approved_script_that_fails_fails_the_task(self, ti, ask):
        ti.model.turns = ['int(await ask("x"))']
        ti.pause()
        with pytest.raises(AirflowFailException, match=r"(?s)ValueError.*no other may run"):
            ti.answer()

    def test_the_person_sees_all_that_will_run(self, ti, ask):
        helpers = [{"name": "critic", "instructions": "Be harsh"}]
        ti.model.turns = ["1  # \u202e", write('# ````\nawait critic("x")', helpers=helpers)]
        ti.pause(inline_agents=True)
        assert "cannot see the character" in ti.model.told[0]
        assert '`````python\n# ````\nawait critic("x")\n`````' in ti.request.body
        assert "Be harsh" in ti.request.body
