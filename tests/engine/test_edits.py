"""A side effect is done once, whatever is renamed, respelled or made again between tries."""

from contextlib import nullcontext

import pytest
from airflow.sdk._shared.secrets_masker import reset_secrets_masker

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.workflow.errors import ReplayError
from tests.engine.cast import agent, desk, fails, settle
from tests.support.recorded import seen
from tests.support.tries import VirtualTask as Task

REFUNDS = "import asyncio\nawait asyncio.gather(*[{tool}(f'refund {{i}}', key={key}) for i in range(3)])"


def refunds(tool="ticket", key="f'C-{i}'"):
    return REFUNDS.format(tool=tool, key=key)


def edit(task, script, toolsets=None):
    task.script, task.toolsets = script, toolsets or task.toolsets
    task.clear()


@pytest.fixture
def paid():
    task = Task(refunds(), [bank := desk()])
    return task, bank, task.run()


def test_a_renamed_tool_replays_its_keys_also_after_a_second_rename_and_back(paid):
    task, bank, result = paid
    for name in ("refund", "pay", "ticket"):
        edit(task, refunds(name), [WorkflowTool(bank, name=name)])
        assert (task.run(), len(bank.prompts)) == (result, 3)


def test_a_key_that_is_first_used_after_a_rename_survives_the_undo(paid):
    task, bank, _ = paid
    more = "\nawait {}('refund 9', key='C-9')"
    edit(task, refunds("pay") + more.format("pay"), [WorkflowTool(bank, name="pay")])
    result = task.run()
    edit(task, refunds() + more.format("ticket"), [bank])
    assert (task.run(), len(bank.prompts)) == (result, 4)


def test_two_tools_that_exist_side_by_side_stay_apart(paid):
    task, bank, _ = paid
    edit(task, refunds() + "\nawait close('close 0', key='C-0')", [bank, WorkflowTool(bank, name="close")])
    assert task.run() == "close 0#4"


def test_a_tool_that_is_gone_holds_back_one_with_another_agent(paid):
    task, _, _ = paid
    edit(task, refunds("pay"), [other := agent("pay", at_most_once=True)])
    fails(task, ReplayError, match="no longer for 3 calls")
    assert other.prompts == []


@pytest.mark.parametrize("key", ["f'c{i}'", "None"])
def test_the_same_prompt_under_another_key_is_held_until_it_is_released(paid, key):
    task, bank, _ = paid
    edit(task, refunds(key=key))
    fails(task, ReplayError)
    holds = seen(task).holds
    assert [(before.arguments, before.key) for before, _ in holds] == [
        (now.arguments, f"C-{i}") for i, (_, now) in enumerate(holds)
    ]
    assert (len(holds), len(bank.prompts)) == (3, 3)
    for before, _ in holds:
        settle(task, before.call, "release")
    assert task.run() == ["refund 0#4", "refund 1#5", "refund 2#6"]


def test_a_key_that_is_added_holds_too():
    task = Task(refunds(key="None"), [bank := desk()])
    task.run()
    edit(task, refunds())
    fails(task, ReplayError)
    assert len(bank.prompts) == 3


def test_a_new_key_with_a_new_prompt_is_another_action(paid):
    task, _, _ = paid
    edit(task, "await ticket('refund 9', key='C-9')")
    assert task.run() == "refund 9#4"


def test_keys_that_shift_along_the_items_are_held(paid):
    task, bank, _ = paid
    edit(task, refunds(key="f'C-{i + 1}'"))
    fails(task, ReplayError, match=r"(?s)Now: .*'C-3'.*refund 2.*Before: .*'C-2'.*refund 2")
    assert len(bank.prompts) == 3


def test_the_log_warns_of_a_key_that_answers_other_arguments(paid):
    task, _, result = paid
    edit(task, refunds())
    task.run()
    assert not [notice for notice in task.of("notice") if notice.warning]
    edit(task, refunds().replace("refund ", "charge "))
    assert task.run() == result
    (warning,) = [notice.text for notice in task.of("notice") if notice.warning]
    assert "3 at-most-once calls" in warning
    assert "'C-0'" in warning


def test_a_tool_whose_name_went_to_another_agent_holds_back_calls_of_its_own(paid):
    task, bank, _ = paid
    edit(
        task,
        refunds("pay"),
        [WorkflowTool(bank, name="pay"), WorkflowTool(agent("other", at_most_once=True), name="ticket")],
    )
    fails(task, ReplayError, match="no longer for 3 calls")
    assert len(bank.prompts) == 3


@pytest.mark.parametrize("known", [("918273", "unused"), ("unused", "918273"), ("918273", "claim-9"), ("918273",) * 2])
def test_a_respelled_key_is_held_whichever_secrets_each_try_knows(known, secret):
    task = Task("", [bank := FakeAgent("ticket", "T", at_most_once=True)])
    for key, text in zip("aA", known, strict=True):
        reset_secrets_masker()
        secret(text)
        edit(task, f"await ticket('claim-9918273', key={key!r})")
        with pytest.raises(ReplayError) if key == "A" else nullcontext():
            task.run()
    assert len(bank.prompts) == 1


@pytest.mark.parametrize("tries", [1, 2, 4])
def test_a_task_instance_that_was_deleted_and_made_again_resumes(tries):
    task = Task("1", [bank := desk()])
    for _ in range(tries - 1):
        task.run()
    task.script = refunds()
    result = task.run()
    for _ in range(2):
        task.try_number = 0
        assert (task.run(), task.run(), len(bank.prompts)) == (result, result, 3)
