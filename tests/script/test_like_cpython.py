"""
The rule: a script gives CPython's result, or is refused before its first call.

The corpus was written by a model that was told nothing of the sandbox.
"""

import random

import pytest

from airflow_managed_agents.workflow.errors import ScriptError
from tests.script.generated import GENERATORS
from tests.support.cpython import CORPUS, TICKETS, on_cpython, scripts_in, task_for
from tests.support.virtual import UncheckedSandbox

FAN_OUTS, IDIOMS = scripts_in("fan_outs.txt"), scripts_in("idioms.txt")
#: Each is in the list of differences in docs/scripts.md.
DIFFERENT = {
    "function calling loop": "a KeyError's key",
    "wrong number of fields": "the wording of an error",
    "ordered priorities": "an enum is no int",
}
#: What the sandbox lacks stands in a handler, so there is a warning first and an error when it is reached.
WARNED = {"add a note and reraise"}
REFUSED = set((CORPUS / "refused.txt").read_text().splitlines()[1:])


def agrees(source):
    expected, prompts = on_cpython(source)
    task = task_for(source)
    try:
        return task.run({"tickets": TICKETS}) == expected and sorted(task.toolsets[0].prompts) == sorted(prompts)
    except ScriptError:
        return False


@pytest.mark.parametrize("name", FAN_OUTS)
def test_a_cookbooks_fan_out_runs(name):
    if name in DIFFERENT:
        assert task_for(FAN_OUTS[name]).run({"tickets": TICKETS}).keys() == on_cpython(FAN_OUTS[name])[0].keys()
    assert agrees(FAN_OUTS[name]) == (name not in DIFFERENT)


@pytest.mark.parametrize("name", sorted(IDIOMS.keys() - REFUSED - WARNED))
def test_an_idiom_gives_cpythons_result(name):
    assert agrees(IDIOMS[name]) == (name not in DIFFERENT)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_others_are_refused_before_any_call(name):
    task = task_for(f"await ask('first')\n{IDIOMS[name]}")
    with pytest.raises(ScriptError, match=r"(?s)^The sandbox.* has no .*at script, line \d+.*No call was made"):
        task.run({"tickets": TICKETS})
    assert task.toolsets[0].prompts == []


@pytest.mark.parametrize("name", WARNED)
def test_or_are_warned_of(name):
    task = task_for(IDIOMS[name])
    with pytest.raises(ScriptError, match="The sandbox has no") as raised:
        task.run({"tickets": TICKETS})
    assert str(raised.value).split("\n")[0] in task.of("notice")[-1].text


@pytest.mark.slow
@pytest.mark.parametrize("generate", GENERATORS)
def test_generated_scripts_give_cpythons_result(generate):
    for seed in range(30):
        source = generate(random.Random(seed))
        assert task_for(source, UncheckedSandbox).run() == on_cpython(source)[0], f"seed {seed}:\n{source}"
