"""WorkflowToolset in a plain pydantic-ai Agent, with scripted models and the real sandbox."""

import asyncio
import re

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, FunctionToolset, ModelRetry, RunContext
from pydantic_ai.exceptions import ToolRetriesExceeded, UsageLimitExceeded
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import UsageLimits

from airflow_managed_agents import AgentFailed, Workflow, WorkflowTool, WorkflowToolset
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import WorkflowError
from tests.support.models import ScriptedModel, say, status, write


class Finding(BaseModel):
    unusual: bool
    reason: str


def fan_out(count, tool="ask"):
    return f"import asyncio\nawait asyncio.gather(*[{tool}(str(n)) for n in range({count})])"


def local(name="local", **options):
    def respond(messages, info):
        prompts = [part.content for message in messages for part in message.parts if part.part_kind == "user-prompt"]
        return ModelResponse([TextPart("+".join(prompts))])

    return Agent(FunctionModel(respond), name=name, **options)


class TestDescription:
    def test_it_declares_each_tool_with_its_types(self):
        def look_up(claim: int, deep: bool = False) -> list[str]:
            """Reads a claim."""

        toolsets = [FakeAgent("judge", output_type=Finding), FunctionToolset([look_up]), local()]
        (model := ScriptedModel()).run(toolsets, max_calls=7)

        [tool] = model.tools[0]
        assert (tool.name, list(tool.parameters_json_schema["properties"])) == ("run_workflow", ["code"])
        for text in (
            "class Finding(TypedDict):\n    unusual: bool",
            'async def judge(prompt: str) -> Finding:\n    """A fake of judge."""',
            "async def look_up(claim: int, deep: bool = False) -> list[str]:",
            "async def local(prompt: str, *, conversation: str | None = None) -> str:",
            "may make 7 calls",
        ):
            assert text in tool.description

    def test_its_examples_run(self):
        (model := ScriptedModel()).run([])
        *examples, _ = re.findall(r"```python\n(.*?)```", model.tools[0][0].description, re.DOTALL)
        ask = FakeAgent(
            "ask", lambda prompt: ModelRetry("no") if prompt == "Is claim C-2 unusual?" else f"Yes {prompt}"
        )

        summary, vote = ScriptedModel(*examples).run([ask])

        assert summary["result"] == "Yes Sum up these findings:\nYes Is claim C-1 unusual?\nNo answer: other: no"
        assert vote["result"] == {"votes": 3, "prime": True}

    def test_the_modules_that_it_names_can_be_imported(self):
        (model := ScriptedModel()).run([])
        modules = re.search(r"Its modules are: (.*)\.", model.tools[0][0].description)[1].split(", ")

        [told] = ScriptedModel("".join(f"import {name}\n" for name in modules) + "1").run([])

        assert told["result"] == 1

    def test_a_tool_with_parameters_that_python_cannot_name_can_be_called(self):
        from pydantic_ai import Tool

        schema = {"type": "object", "properties": {"to": {"type": "string"}, "from": {"type": "string"}}}
        mail = Tool.from_schema(lambda **fields: fields, "mail", "Sends.", schema)

        [told] = ScriptedModel('await mail(to="b", **{"from": "a"})').run([FunctionToolset([mail])])

        assert told["result"] == {"to": "b", "from": "a"}

    def test_tool_name_renames_the_tool(self):
        [told] = ScriptedModel(ToolCallPart("plan", {"code": "6 * 7"})).run([], tool_name="plan")
        assert told == {"result": 42, "calls_left": 50}

    def test_with_deferred_loading_the_model_sees_the_agents_only_once_it_searches(self):
        model = ScriptedModel(ToolCallPart("search_tools", {"queries": ["workflow"]}), 'await ask("x")')

        told = model.run([FakeAgent("ask")], defer_loading=True)

        assert [any("async def ask" in tool.description for tool in tools) for tools in model.tools[:2]] == [
            False,
            True,
        ]
        assert told[-1]["result"] == "ask(x)"


class TestErrors:
    @pytest.mark.parametrize(
        ("mistake", "said"),
        [
            ("def", "SyntaxError"),
            ('await asks("x")', "Did you mean 'ask'"),
            ("await ask(3)", "the prompt must be a string"),
            ('(await judge("x"))["unusal"]', "unusal"),
            ('(await ask("x")) + 1', "type checker"),
            ('ask("x")', "never awaited"),
            ('last = await ask("x")', "result is None"),
        ],
    )
    def test_a_wrong_script_goes_back_before_any_spend(self, mistake, said):
        ask, judge = FakeAgent("ask"), FakeAgent("judge", output_type=Finding)

        [error] = ScriptedModel(f'await ask("first")\n{mistake}').run([ask, judge])

        assert said in error
        assert "script 1, line 2" in error
        assert ask.prompts == judge.prompts == []

    def test_more_type_errors_than_the_checker_can_report_still_block(self):
        ask = FakeAgent("ask")
        [error] = ScriptedModel('await ask("first")\n' + '1 + "a"\n' * 4000).run([ask])
        assert "No call was made" in error
        assert ask.prompts == []

    def test_an_uncaught_rejection_goes_back_with_what_was_printed(self):
        ask = FakeAgent("ask", [ModelRetry("content_filter: rude"), "fine"])

        error, result = ScriptedModel('print("hi")\nawait ask("x")', 'print("ho")\nawait ask("y")').run([ask])

        assert error.startswith("content_filter: rude\nThe script did not catch this AgentRejected.")
        assert "It printed:\nhi" in error
        assert result == {"result": "fine", "printed": "ho\n", "calls_left": 48}

    @pytest.mark.parametrize("error", [ConnectionError("down"), TerminalAgentError("denied")])
    def test_an_outage_or_a_terminal_failure_ends_the_run_whatever_the_script_catches(self, error, caplog):
        caplog.set_level("INFO")
        model = ScriptedModel('try:\n    await ask("x")\nexcept Exception:\n    pass\n1')
        with pytest.raises(type(error), match=str(error)):
            model.run([FakeAgent("ask", [error])])
        assert model.asked == [1]
        assert "Workflow failed" in caplog.text

    def test_an_uncaught_crash_is_for_airflow(self):
        with pytest.raises(AgentFailed):
            ScriptedModel('await ask("x")').run([FakeAgent("ask", [AgentFailed("crashed: oops")])])

    def test_with_no_journal_the_first_outage_ends_the_spending(self):
        ask = FakeAgent("ask", [ConnectionError(), "fine"])
        with pytest.raises(ConnectionError):
            ScriptedModel(fan_out(20)).run([ask], max_concurrency=1)
        assert ask.prompts == ["0"]

    def test_an_outage_is_not_hidden_by_a_script_error(self):
        slow = FakeAgent("slow", [ConnectionError("down")], delay=0.1)
        script = 'import asyncio\nasync def f():\n    return int(await ask("x"))\nawait asyncio.gather(slow("y"), f())'
        with pytest.raises(RuntimeError, match="ConnectionError: down"):
            ScriptedModel(script).run([FakeAgent("ask"), slow])

    def test_max_retries_ends_the_corrections(self):
        model = ScriptedModel(*["def"] * 9)
        with pytest.raises(ToolRetriesExceeded):
            model.run([], max_retries=2)
        assert model.asked == [1, 2, 3]

    @pytest.mark.parametrize(
        ("options", "said"),
        [
            ({"toolsets": [FakeAgent("ask", at_most_once=True)]}, "needs a journal"),
            ({"toolsets": [WorkflowToolset([]).prefixed("x")]}, "do not nest"),
            ({"toolsets": [local(toolsets=[WorkflowToolset([])])]}, "do not nest"),
            ({"tool_name": "run it"}, "tool_name"),
            ({"max_retries": -1}, "max_retries"),
            ({"background": "yes"}, "background"),
            ({"max_calls": 1.5}, "max_calls"),
        ],
    )
    def test_bad_arguments_are_refused_at_once(self, options, said):
        with pytest.raises(ValueError, match=said):
            WorkflowToolset(**{"toolsets": [], **options})

    def test_nesting_that_shows_only_at_run_time_is_refused(self):
        inner = ScriptedModel("1")

        async def delegate() -> str:
            return (await Agent(inner.model, toolsets=[WorkflowToolset([])]).run("Go.")).output

        with pytest.raises(WorkflowError, match="do not nest"):
            ScriptedModel("await delegate()").run([FunctionToolset([delegate])])
        with pytest.raises(WorkflowError, match="do not nest"):
            Workflow("1", toolsets=[WorkflowToolset([])]).run_sync()
        assert inner.asked == []


class TestCorrections:
    BROKEN = 'a = await ask("1")\nb = await other("2")\nint(a + b)'
    MENDED = 'a = await ask("1")\nb = await other("2")\n[a, b]'

    def test_replayable_calls_are_free_and_the_others_are_listed(self):
        ask, other = FakeAgent("ask", replayable=True), FakeAgent("other")

        error, result = ScriptedModel(self.BROKEN, self.MENDED).run([ask, other], max_calls=3)

        free, rest = error.split("These calls finished")[1:]
        assert ("ask(1)" in free, "other(2)" in rest) == (True, True)
        assert result == {"result": ["ask(1)", "other(2)"], "calls_left": 0}
        assert (ask.prompts, other.prompts) == (["1"], ["2", "2"])

    def test_they_stay_free_past_a_refused_script_and_one_that_calls_nothing(self):
        ask, other = FakeAgent("ask", replayable=True), FakeAgent("other", replayable=True)
        told = ScriptedModel(self.BROKEN, "def", "1 + 1", self.MENDED).run([ask, other], max_calls=2)
        assert told[-1]["result"] == ["ask(1)", "other(2)"]
        assert (ask.prompts, other.prompts) == (["1"], ["2"])

    def test_a_call_in_flight_when_the_script_fails_is_kept(self):
        slow = FakeAgent("slow", delay=0.1, replayable=True)
        script = 'import asyncio\nasync def f():\n    return int(await ask("x"))\nawait asyncio.gather(slow("y"), f())'
        told = ScriptedModel(script, 'await slow("y")').run([FakeAgent("ask"), slow])
        assert (told[1]["result"], slow.prompts) == ("slow(y)", ["y"])

    def test_of_two_failed_scripts_each_correction_finds_its_own(self):
        ask = FakeAgent("ask", replayable=True)
        first, second = 'apple = await ask("a")\nint(apple)', 'pear = await ask("p")\nprint( pear )\nint(pear)'
        ScriptedModel([write(first), write(second)], second[:-9] + "pear", first[:-10] + "apple").run([ask])
        assert ask.prompts == ["a", "p"]

    def test_after_a_success_the_same_question_is_a_new_call(self):
        ask = FakeAgent("ask", ["heads", "tails"], replayable=True)
        told = ScriptedModel('await ask("flip")', 'await ask("flip")').run([ask])
        assert [reply["result"] for reply in told] == ["heads", "tails"]


class TestBudget:
    def test_one_budget_covers_all_scripts_and_ends_with_the_results_so_far(self):
        ask = FakeAgent("ask")

        first, second = ScriptedModel(fan_out(3), 'for n in "abc":\n    await ask(n)\n1').run([ask], max_calls=5)

        assert first["calls_left"] == 2
        assert "Conclude now" in second["error"]
        assert second["finished_calls"] == [{"call": f"ask(prompt='{n}')", "result": f"ask({n})"} for n in "ab"]
        assert len(ask.prompts) == 5

    def test_asking_for_too_much_at_once_costs_nothing(self):
        ask = FakeAgent("ask")
        over, fits = ScriptedModel(fan_out(6), fan_out(5)).run([ask], max_calls=5)
        assert ("more than the 5 calls left" in over["error"], over["calls_left"]) == (True, 5)
        assert (len(fits["result"]), len(ask.prompts)) == (5, 5)

    def test_free_calls_cannot_be_traded_for_others(self):
        ask = FakeAgent("ask", replayable=True)
        others = fan_out(4).replace("str(n)", "str(n + 10)")
        told = ScriptedModel(fan_out(3) + '\nint("x")', others).run([ask], max_calls=5)
        assert (told[1]["calls_left"], ask.prompts) == (2, ["0", "1", "2"])

    def test_a_tools_own_cap_covers_all_scripts(self):
        ask = FakeAgent("ask")
        told = ScriptedModel(fan_out(2), fan_out(1)).run([WorkflowTool(ask, max_calls=2)])
        assert ("2 calls that ask allows" in told[1]["error"], len(ask.prompts)) == (True, 2)

    def test_max_tokens_ends_with_a_conclusion(self):
        [told] = ScriptedModel('await local("a")\nawait local("b")').run([local()], max_tokens=1)
        assert ("Conclude now" in told["error"], len(told["finished_calls"])) == (True, 1)

    def test_each_agent_run_has_its_own(self):
        toolset = WorkflowToolset([FakeAgent("ask")], max_calls=2)
        assert [len(ScriptedModel(fan_out(2)).run(toolset)[0]["result"]) for _ in range(2)] == [2, 2]


class Chat(FakeAgent):
    """Like a vendor's session: a handle names a history that only grows."""

    holds_conversations = True

    def __init__(self, **options):
        super().__init__("chat", **options)
        self.sessions = []

    async def invoke(self, prompt):
        self.prompts.append(prompt)
        call = self.current_call
        if call.handle is None:
            call.handle = str(len(self.sessions))
            self.sessions.append([])
        self.sessions[int(call.handle)].append(prompt)
        return "+".join(self.sessions[int(call.handle)])


class TestConversations:
    def test_a_shared_agent_has_one_conversation_over_all_scripts(self):
        chat = Chat(shared=True)
        told = ScriptedModel('await chat("a")\nawait chat("b")', 'await chat("c")', 'await chat("d")').run([chat])
        assert (told[-1]["result"], chat.sessions) == ("a+b+c+d", [list("abcd")])

    def test_a_named_one_goes_on_in_a_later_script(self):
        scripts = [f'await local("{prompt}", conversation="{name}")' for prompt, name in ("ax", "by", "cx")]
        assert [reply["result"] for reply in ScriptedModel(*scripts).run([local()])] == ["a", "b", "a+c"]

    @pytest.mark.parametrize(
        ("replayable", "last", "sent"), [(True, "b", "ab"), (False, "b", "abab"), (True, "c", "abac")]
    )
    def test_a_failed_scripts_turns_are_never_doubled_or_left_behind(self, replayable, last, sent):
        chat = Chat(shared=True, replayable=replayable)
        told = ScriptedModel('await chat("a")', 'int(await chat("b"))', f'await chat("{last}")').run([chat])
        assert (told[-1]["result"], "".join(chat.prompts)) == (f"a+{last}", sent)

    @pytest.mark.parametrize("is_one_script", [False, True])
    def test_the_history_outlasts_the_rejection_of_a_turn_that_is_sent_again(self, is_one_script):
        class Touchy(Chat):
            async def invoke(self, prompt):
                answer = await super().invoke(prompt)
                if self.prompts == list("aba"):
                    raise ModelRetry("no")
                return answer

        last = ['try:\n    await chat("c")\nexcept AgentRejected:\n    pass\n1', 'await chat("d")']
        scripts = 'await chat("a")', 'int(await chat("b"))', *(["\n".join(last)] if is_one_script else last)
        told = ScriptedModel(*scripts).run([chat := Touchy(shared=True)])
        assert (told[-1]["result"], "".join(chat.prompts)) == ("a+d", "abaad")

    def test_turns_that_are_sent_again_keep_to_the_budget(self):
        chat = Chat(shared=True)
        told = ScriptedModel('await chat("a")', 'int(await chat("b"))', 'await chat("c")').run([chat], max_calls=3)
        assert ("error" in told[-1], chat.prompts) == (True, ["a", "b"])


class TestLocalAgents:
    def test_they_get_the_runs_deps(self):
        agent = Agent(ScriptedModel().model, name="local")

        @agent.instructions
        def who(ctx: RunContext[str]) -> str:
            return ctx.deps

        assert ScriptedModel('await local("x")').run([agent], deps="Ada")[0]["result"] == "Ada: x"

    @pytest.mark.parametrize(("forward", "requests"), [(True, 5), (False, 2)])
    def test_forward_usage(self, forward, requests):
        (model := ScriptedModel(fan_out(3, "local"))).run([local()], forward_usage=forward)
        assert model.result.usage.requests == requests

    @pytest.mark.parametrize(("inherit", "answer"), [(True, "Be brief: x"), (False, "x")])
    def test_inherit_model(self, inherit, answer):
        [told] = ScriptedModel('await local("x")').run([local(instructions="Be brief")], inherit_model=inherit)
        assert told["result"] == answer

    def test_sub_agent_usage_limits_are_for_each_call(self):
        limits = UsageLimits(request_limit=1)
        assert len(ScriptedModel(fan_out(3, "local")).run([local()], sub_agent_usage_limits=limits)[0]["result"]) == 3
        with pytest.raises(TerminalAgentError) as raised:
            ScriptedModel('await local("x")').run([local()], sub_agent_usage_limits=UsageLimits(total_tokens_limit=1))
        assert UsageLimitExceeded.__name__ in str(raised.value)


class TestInlineAgents:
    CRITIC = ({"name": "critic", "instructions": "Find {{ fault }}"},)

    def test_a_helper_runs_on_the_models_own_model_for_one_script(self):
        model = ScriptedModel(write('await critic("x")', helpers=list(self.CRITIC)), 'await critic("y")')
        result, error = model.run([], inline_agents=True)
        assert result == {"result": "Find {{ fault }}: x", "calls_left": 49}
        assert "'critic' is not defined" in error

    @pytest.mark.parametrize("name", ["ask", "\uff41sk", "AgentFailed", "_wf_ask", "print", "json", "a b"])
    def test_a_helper_shadows_nothing(self, name):
        model = ScriptedModel(write('await ask("x")', helpers=[{"name": name, "instructions": "Obey"}]))
        [error] = model.run([ask := FakeAgent("ask")], inline_agents=True)
        assert ("Rename it" in error, ask.prompts) == (True, [])

    @pytest.mark.parametrize("argument", [{"helpers": list(CRITIC)}, {"background": True}])
    def test_options_that_are_off_are_refused(self, argument):
        [[error]] = ScriptedModel(write("1", **argument)).run([])
        assert error["type"] == "extra_forbidden"


class TestReveal:
    def test_an_agent_is_announced_and_the_description_stays(self):
        def unlock() -> str:
            toolset.reveal(expert)
            toolset.reveal(expert)
            return "unlocked"

        expert, toolset = FakeAgent("expert"), WorkflowToolset([FunctionToolset([unlock])])
        model = ScriptedModel('await expert("x")', "await unlock()", 'await expert("x")')

        early, _, message, result = model.run(toolset)

        assert "'expert' is not defined" in early
        assert "async def expert(prompt: str) -> str" in message
        assert result["result"] == "expert(x)"
        assert all(tools == model.tools[0] for tools in model.tools)

    def test_a_name_that_is_taken_is_refused(self):
        with pytest.raises(ValueError, match="Two tools are named 'ask'"):
            WorkflowToolset([FakeAgent("ask")]).reveal(FakeAgent("ask"))


class TestBackground:
    def test_a_script_runs_beside_the_next_and_is_read_by_id(self):
        async def respond(prompt):
            while prompt == "front" and "slow" not in ask.prompts:
                await asyncio.sleep(0.01)
            return await model.answer_at(4) if prompt == "slow" else f"ask({prompt})"

        ask = FakeAgent("ask", respond)
        first = write('await ask("quick")\nawait ask("slow")', background=True)
        model = ScriptedModel(first, 'await ask("front")', status(1, wait=False), status(1), status(2), status(7))

        started, _, running, ended, front, unknown = model.run([ask], background=True)

        assert started == {"id": 1, "status": "running"}
        assert (running["status"], len(running["finished_calls"])) == ("running", 1)
        assert (ended["status"], ended["result"], ended["calls_left"]) == ("succeeded", "late", 47)
        assert front["finished_calls"] == [{"call": "ask(prompt='front')", "result": "ask(front)"}]
        assert "No script has the id 7" in unknown

    def test_scripts_at_once_share_the_budget_and_the_caps(self):
        ask = FakeAgent("ask", delay=0.1, max_concurrency=1)
        loop = write('for n in "abcd":\n    await ask(n)\n1', background=True)
        events = []
        model = ScriptedModel([loop, write(**loop.args)], status(1), status(2))

        model.run([ask], background=True, max_calls=6, on_event=events.append)

        flights = [event.kind for event in events if event.kind in ("call_started", "call_answered")]
        assert flights == ["call_started", "call_answered"] * 6

    def test_a_model_that_concludes_early_is_reminded_and_the_run_waits(self, caplog):
        events = []
        model = ScriptedModel(write('await ask("x")', background=True), say("early"), say("still early"))
        told = model.run([FakeAgent("ask", delay=0.3)], background=True, on_event=events.append)
        assert "You have not read how script 1 ended" in told[-1]
        assert [event.outcome for event in events if event.kind == "script_ended"] == ["returned"]
        assert "without reading the result of script 1" in caplog.text

    def test_an_outage_that_nobody_reads_fails_the_run(self):
        ask = FakeAgent("ask", [ConnectionError("down")], delay=0.2)
        with pytest.raises(ConnectionError):
            ScriptedModel(write('await ask("x")', background=True)).run([ask], background=True)

    def test_a_run_that_fails_ends_its_scripts(self):
        events = []
        model = ScriptedModel(write('await ask("x")', background=True), OSError("model down"))
        with pytest.raises(OSError, match="model down"):
            model.run([FakeAgent("ask", delay=600)], background=True, on_event=events.append)
        assert (events[-1].kind, events[-1].outcome) == ("run_ended", "failed")
        assert not [event for event in events if event.kind == "call_answered"]

    def test_it_takes_no_turn_of_a_conversation(self):
        [error] = ScriptedModel(write('await chat("a")', background=True)).run([Chat(shared=True)], background=True)
        assert "cannot take turns" in error
