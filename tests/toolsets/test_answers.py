"""Reading what wordy agents say as an ``output_type``: the one value that fits, or a rejection that says why."""

import enum
import json
import math
import time
import uuid
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from airflow_managed_agents import AgentRejected
from airflow_managed_agents.toolsets.answers import OutputType, misfit


class Verdict(BaseModel):
    risky: bool
    why: str


class Review(BaseModel):
    flags: list[str] = []
    score: int = 0


class OpenReview(Review):
    model_config = ConfigDict(extra="allow")


class Titled(BaseModel):
    title: str
    type: str = "bug"


class Aliased(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    flag_list: list[str] = Field([], alias="flagList")


class Renamed(BaseModel):
    flags: list[str] = Field([], validation_alias=AliasChoices("flags", "labels"))


class Node(BaseModel):
    name: str
    children: list["Node"] = []


class Checked(BaseModel):
    rule: str

    @model_validator(mode="before")
    @classmethod
    def lower(cls, data):
        return {key.lower(): value for key, value in data.items()}


@dataclass
class Stamped:
    note: str = ""
    id: uuid.UUID = field(default_factory=uuid.uuid4)


class Level(enum.Enum):
    LOW = "low"
    HIGH = "very high"


VALUE = {"risky": True, "why": "late"}
GOOD, DRAFT = json.dumps(VALUE), json.dumps({**VALUE, "risky": False})
YES_NO = Literal["yes", "no"]
TABLE = f"\n\nTable: Paid (query q1)\n| A |\n| --- |\n| {DRAFT} [9, 9] </think> |"
SOURCES = f"\n\nSources:\n- Rules: {DRAFT} <think> [9, 9]"
DIFFER, UNSURE, NO_JSON = "several JSON values that differ", "may be a draft", "holds no JSON"
CUT_OFF, NO_FIELD, ONLY_REASONING = "cut off before its end", "none of the fields", "only reasoning"


def fenced(text, label="json"):
    return f"```{label}\n{text}\n```"


def schema_of(output_type):
    return json.dumps(OutputType(output_type).schema)


WRAPPED_GOOD = [
    f"<think>\n{fenced(DRAFT)}\n</think>\n{GOOD}",
    f"<thinking>Check the date.</thinking>\n{GOOD}",
    f"<Reasoning effort='high'>{DRAFT}</Reasoning>{GOOD}",
    f"<think>a</think><thought>{DRAFT}</thought>{GOOD}",
    f"<think>a <think>b</think> {DRAFT}</think>{GOOD}",
    f"<think>{DRAFT}</thinking>{GOOD}",
    f"Sure. <think>{DRAFT}</think> {GOOD} <think>{DRAFT}</think>",
    f"Maybe {DRAFT}\n</think>\n\n{GOOD}",
    f"Maybe {DRAFT}.</think>{GOOD}",
    f'It starts {{"risky": [</think>{GOOD}',
    f'<think>{{"why": "</think>"}} {DRAFT}</think>{GOOD}',
    f"[THINK]{DRAFT}[/THINK]{GOOD}",
    f"◁think▷{DRAFT}◁/think▷{GOOD}",
    f"<|channel|>analysis<|message|>{DRAFT}<|end|><|start|>assistant<|channel|>final<|message|>{GOOD}",
    f"{fenced(DRAFT, 'thinking')}\n{GOOD}",
    f"{GOOD}\n<think>That should do",
    f"The ticket has <thinking> in it.\n{fenced(GOOD)}\nI left out the `</think>` and the </think> tag.",
    f"Here is the result:{GOOD}",
    f"I think {GOOD} sums it up.",
    f"\ufeff**{GOOD}**",
    f"<answer>{GOOD}</answer>",
    f"~~~json\n{GOOD}\n~~~",
    f"````json\n{GOOD}\n````",
    f"````markdown\n{fenced(GOOD)}\n````",
    f"1. Result\n    ```json\n    {GOOD}\n    ```",
    f"It is ```json {GOOD}``` then.",
    f"It is `{GOOD}`.",
    f"```json\n{GOOD}",
    f"I will use ```json fences, as asked.\n{fenced(GOOD)}",
    f'```json title="verdict"\n{GOOD}\n```',
    fenced(GOOD, "javascript"),
    fenced(f"// The verdict\n{GOOD}", "jsonc"),
    f"{fenced(f'x = {DRAFT}', 'python')}\n{GOOD}",
    f"As [1] and [see below] say of {{name}}, in [0, 1) :-(\n{GOOD}[2]【4:0†source】",
    GOOD + TABLE + SOURCES,
    f"Intro\n\nTable: claims\n\n{fenced(GOOD)}",
    f"The schema is {schema_of(Verdict)}. So:\n{GOOD}",
    f'You sent {{"claim": 7}}. {GOOD}',
    f'{GOOD}\n\nAgain: {{"why": "late", "risky": true}}',
    f'{fenced(GOOD)}\nI set {{"risky": true}} in the format {{"risky": <bool>, "why": "..."}}.',
    f"Your example was {DRAFT}. Mine:\n{fenced(GOOD)}",
    f"{fenced(GOOD[:-1] + ',}')}\nFixed:\n{fenced(GOOD)}",
    f'{{"verdict": {GOOD}}}',
    f'Here: {{"result": {GOOD}}}',
    f'{{"properties": {GOOD}}}',
    '{"risky": true, "risky": true, "why": "late"}',
    f"<thinking_process>{DRAFT}</thinking_process>{GOOD}",
    f"<|begin_of_thought|>{DRAFT}<|end_of_thought|>{GOOD}",
    f"<|START_THINKING|>{DRAFT}<|END_THINKING|>{GOOD}",
    f"<analysis>It is <b>late</b>.</analysis>\n<verdict>{GOOD}</verdict>",
    f"<pre><code>{GOOD}</code></pre>",
    f"<assessment>\n{fenced(GOOD)}\n</assessment>",
    f'Result for "C-17": {GOOD}',
    f"Here's the verdict for claim 'C-17':\n{GOOD}",
    "> " + fenced(json.dumps(VALUE, indent=1)).replace("\n", "\n> "),
    fenced(f"// The verdict\n{GOOD}", "javascript"),
    f'He is [5, 6" tall]\n{fenced(GOOD)}',
    f"Much is odd, for example the date.\n{fenced(GOOD)}",
    f"- Much is odd, for example the date\n\n{fenced(GOOD)}",
    f"In the format of your example, I would say:\n{fenced(GOOD)}",
    f"The verdict for example.com: {GOOD}",
    f"I could not check the date.\n{fenced(GOOD)}\nIt should be reviewed.",
    f"I could not find any fraud. {GOOD}",
    f"I can't see a problem: {GOOD}",
    f"{GOOD}\nWait, let me check. Yes:\n{GOOD}",
]
READ = [
    *((Verdict, answer, VALUE) for answer in WRAPPED_GOOD),
    *(
        (Verdict, form.format(json.dumps({"risky": True, "why": why})), {"risky": True, "why": why})
        for why in ("<think>a</think>", "</think>", "<think>", "```\n}\n```", 'a" [1] 【1†a】', "\n\nSources:\n- a")
        for form in ("{}", "Here:\n{}\nDone.")
    ),
    (Review, '{"Review": {"flags": ["fraud"]}}', {"flags": ["fraud"], "score": 0}),
    (OpenReview, '{"open_review": {"flags": ["fraud"]}}', {"flags": ["fraud"], "score": 0}),
    (Review, "{}", {"flags": [], "score": 0}),
    (Review, 'An empty {} would not do for {"claim": 7}: {"score": 2}', {"flags": [], "score": 2}),
    (Titled, f'{schema_of(Titled)}\n{{"title": "Late"}}', {"title": "Late", "type": "bug"}),
    (Verdict | Review, 'So: {"score": 2}', {"flags": [], "score": 2}),
    (Verdict | None, "<think>No claim.</think>null", None),
    (Verdict | str, fenced(GOOD), VALUE),
    (Verdict | str, f"I cannot tell if {GOOD} is right.", f"I cannot tell if {GOOD} is right."),
    (list[Verdict], f'{{"verdicts": [{GOOD}]}}', [VALUE]),
    (list[Verdict], f"None were found [1]: [{GOOD}]", [VALUE]),
    (list[int], "[1]", [1]),
    (list[int], "Here:\n[1]\nDone.", [1]),
    (list[int], "As [1] and [2, 3] say[4], the ids are [5, 6].", [5, 6]),
    (list[int], "[4, 5] [1]【4:0†source】", [4, 5]),
    (list[int], f"{fenced('[4]')}\nIt is late. [1][2] [3, p. 4]\n- [ ] Check\n[1] Handbook\nSource: [1]", [4]),
    (list[int], "[4]" + TABLE + SOURCES, [4]),
    (list[int], "The result is [].", []),
    (list[int], "The answer is [7]", [7]),
    (list[int], "Ids: [4, 5] [1]\n\nAsk if you need more.", [4, 5]),
    (list[int], "[4, 5]\n\nReferences:\n[1]\n[2]", [4, 5]),
    (list[int], "[4, 5]\n\nSources: [1, 2]", [4, 5]),
    (list[Verdict], "I checked all sources:\n[]", []),
    *((int, answer, 42) for answer in ("42.", "The answer is 42!", "The answer is **42.**", "The answer is 42. [1]")),
    *((int, answer, 42) for answer in ("So the answer is 42.", "I counted. My final answer: 42", "42.0")),
    (float, "1.000", 1.0),
    (YES_NO, "yes.", "yes"),
    (YES_NO, "I checked.\n<answer>\nyes\n</answer>", "yes"),
    (list[str], 'I read row["id"].\n["a"]', ["a"]),
    (dict[str, Any], '{"result": {"a": 1}}', {"result": {"a": 1}}),
    (dict[str, Any], f'{schema_of(dict[str, Any])}\n{{"a": 1}}', {"a": 1}),
    (dict[str, int], 'Sure! {"total": 7}', {"total": 7}),
    (int, "<think>41?</think>\n42", 42),
    (int, "42 [1]【4:0†source】", 42),
    (int, "**42**", 42),
    (int, "It is ```42``` now", 42),
    (int, "~~~\n42\n~~~", 42),
    (int, "Of 50 rows, 8 are void. So, the answer is 42.", 42),
    (int, "Here is the result:\n42", 42),
    (int, f"{fenced(42)}\nRows read: 50", 42),
    (int, "42\n\nTable: orders\nColumn: id", 42),
    (int, '{"result": 42}', 42),
    (Decimal, '{"result": "0.10"}', "0.10"),
    (date, "2026-01-02" + SOURCES, "2026-01-02"),
    (YES_NO, "<think>no</think>\n\nyes", "yes"),
    (YES_NO, fenced("yes", ""), "yes"),
    (YES_NO, "It is no small sum.\n**Answer:** yes", "yes"),
    (Level, "very high" + TABLE, "very high"),
    (str, "<think>Hm.</think>\nIt is late.", "It is late."),
    (str, '<think>Hm.</think>\n"It is late."', "It is late."),
    (str, "It ends with\n</think>\nand more.", "It ends with\n</think>\nand more."),
    (str, " Write <think>a</think> first. ", " Write <think>a</think> first. "),
    (str, fenced('"a"') + SOURCES, fenced('"a"') + SOURCES),
    (str, "", ""),
    (str | None, fenced('"a </think> b"'), "a </think> b"),
    (str | None, 'He said:\n"Go"\nnull\nThe answer is 42', 'He said:\n"Go"\nnull\nThe answer is 42'),
    (str | None, "Intro\n\nTable: a\n\nEnd" + TABLE, "Intro\n\nTable: a\n\nEnd"),
    (Any, 'Send {"a": 1} to it.', 'Send {"a": 1} to it.'),
]
REJECTED = [
    (Verdict, f"{DRAFT}\n\nWait, that is wrong:\n{GOOD}", DIFFER),
    (Verdict, f"{fenced(DRAFT)}\nNo, it is {GOOD} after all.", DIFFER),
    (Verdict, f"{DRAFT}{GOOD}", DIFFER),
    (Verdict, f"For example, {DRAFT}. Mine is {GOOD}", DIFFER),
    (Verdict, f"{DRAFT}\n<think>No: {GOOD}", DIFFER),
    (Verdict, f"{fenced(GOOD)}\nThe ticket says </think> {DRAFT}", DIFFER),
    (Verdict, f"{DRAFT}\n\nSources:\n- a\n\nCorrection: {GOOD}", DIFFER),
    (Verdict, f'{DRAFT}\n\nWait: {{"risky": true, "why": "la', CUT_OFF),
    (Verdict, f'{fenced(DRAFT)}\nWait: {{"ris', CUT_OFF),
    (Verdict, f'{DRAFT}\n\nWait: {{"risky": true}}', "why: "),
    (Verdict, f"{GOOD[:-1]},}}\nHad it been on time: {DRAFT}", "comma"),
    (Verdict, '{"risky": true, "why": "late",}', "a comma before a closing bracket"),
    (Verdict, "{'risky': True, 'why': 'late'}", "quotation marks"),
    (Verdict, '{"risky": true, // sure\n"why": "late"}', "a comment, at line 1, column 17"),
    (Verdict, f"{{{GOOD}}}", "not valid JSON"),
    (Verdict, "I cannot help with that.", NO_JSON),
    (Verdict, "", NO_JSON),
    (Verdict, TABLE.lstrip(), NO_JSON),
    (Verdict, f"{DRAFT}</think>I cannot help.", NO_JSON),
    (Verdict, f"<think>{fenced(DRAFT)}", ONLY_REASONING),
    (Verdict, f"<think>{DRAFT}</think>", ONLY_REASONING),
    (Verdict, f"Sure! <think>Maybe {DRAFT}", UNSURE),
    (Verdict, f"I cannot tell. An answer would be, for example, {DRAFT}.", UNSURE),
    (Verdict, f'"old": {DRAFT}', UNSURE),
    (Verdict, f'{{"old": {DRAFT}, "new": {{"risky": tr', CUT_OFF),
    (Verdict, f"[\n\n{DRAFT},\n\n", CUT_OFF),
    (Verdict, f'{{"note": "Like this:\n{fenced(DRAFT)}\n"}}', "not valid JSON"),
    (Verdict, f"[{GOOD}]", "does not fit"),
    (Verdict, f'{{"example": {DRAFT}}}', "risky"),
    (Verdict, f'{{"result": {DRAFT}, "result": {GOOD}}}', "risky"),
    (Verdict, '{"risky": false, "why": "late", "risky": true}', 'the key "risky" twice'),
    (Verdict, schema_of(Verdict), "repeats the JSON schema"),
    (Titled, '{"title": "Titled", "type": "object", "properties": {"title": {}}}', "repeats the JSON schema"),
    (Review, '{"error": {"score": 500}}', NO_FIELD),
    (Review, '{"Review": {"flags": 7}}', "flags: "),
    (Review, '{"flags": []}, "score": 3}', UNSURE),
    (OpenReview, '{"error": "quota"}', NO_FIELD),
    (Stamped, '{"error": "quota"}', NO_FIELD),
    (list[Review], '[{"score": 1}, {"error": "quota"}]', NO_FIELD),
    (Verdict | str, f"Here is the result: {GOOD}", DIFFER),
    (Verdict | str, GOOD[:-3], CUT_OFF),
    (list[int], "None were found [1].", NO_JSON),
    (list[int], "None were found. [1, 2]【4:0†source】", NO_JSON),
    (list[int], "[1][2]", NO_JSON),
    (list[list[int]], "None. [[1]](https://example.com)", NO_JSON),
    (list[int], "[1, 2]\n\nWait, make it [1, 2, 3].", DIFFER),
    (list[int], "[[1, 2], [3", CUT_OFF),
    (list[int], '{"excluded": [1, 2]}', "does not fit"),
    (dict[str, Any], 'The tool gave {"error": "quota"} and I stopped.', UNSURE),
    (dict[str, int], '{"a": 1, "a": 2}', 'the key "a" twice'),
    (int, "I cannot: error 404", "integer"),
    (int, "I cannot tell whether the answer is 42.", "integer"),
    (int, "The first step gives\n12\nso it is 42.", UNSURE),
    (int, "```json\n12", UNSURE),
    (int, f"{fenced(41)}\nWait, that is wrong: 42", DIFFER),
    (int, "Answer: 41\nAnswer: 42", DIFFER),
    (int, "9" * 5000, "integer"),
    (YES_NO, "yes and no", "yes"),
    (Annotated[str, Field(min_length=5)], fenced('"ab"'), "5"),
    (str, "<think>It is", ONLY_REASONING),
    *(
        (Verdict, answer, UNSURE)
        for answer in (
            f"<reflection>{DRAFT}</reflection>More data is needed.",
            f"<analysis>\n{fenced(DRAFT)}\n</analysis>More data is needed.",
            f"<plan>Start from {DRAFT} and",
            f"<tool_call>{DRAFT}</tool_call>",
            f"Let me check <think> it is {DRAFT} and so </think> More data is needed.",
            f"It is {DRAFT} or not [/THINK] More data is needed.",
            f"Thought: it is {DRAFT}, but I must check.\nAction: lookup",
            f"For example, a valid answer is {DRAFT}.",
            f"Example output: {DRAFT}",
            f"Here is an example of the format:\n\n{fenced(DRAFT)}",
            f"### Example\n{fenced(DRAFT)}",
            f"An answer would look like this:\n{fenced(DRAFT)}",
            f"Send the claim. Then I will answer like {DRAFT}.",
            f"If it was on time:\n{DRAFT}",
            f"Format: {DRAFT}\nI cannot access the claim.",
            f"I'm unable to open it. You will get:\n{DRAFT}",
            f"{DRAFT}\n\nActually, risky should be true.",
            f"{fenced(DRAFT)}\nThis is only an example.",
            f'"id": 7, "old": {DRAFT}',
        )
    ),
    (Verdict, f"<|begin_of_thought|>{DRAFT}<|end_of_thought|>More data is needed.", NO_JSON),
    (Verdict, f"{fenced(DRAFT)}\nThat was an example, and mine is {GOOD}", DIFFER),
    (Node, 'name: root\nchildren:\n  - {"name": "a"}', UNSURE),
    (Node, '{"name": "search", "arguments": {"q": "Bob"}}', "a tool call"),
    (Review, '{"score": 200, "result": {"score": 2}}', "also inside"),
    (Review, "I will call the tool with: {}", UNSURE),
    (list[Verdict], "The query returned: []\nSo I tried again and found two.", UNSURE),
    (list[int], "Ids: [1, 2], [3, 4]", DIFFER),
    (list[int], "The list is [3, 1, 2], which sorted becomes [1, 2, 3].", DIFFER),
    (list[int], "Sorting gives [10, 20]. The list was: [20, 10]", DIFFER),
    (list[int], f"{fenced([1, 2])}\nI missed one, so use [1, 2, 3] instead.", DIFFER),
    (list[int], f"{fenced([1, 2])}\nBoth are void, which leaves [] only.", DIFFER),
    (list[int], "Given: [3, 1, 2]\nSorted: 1, 2, 3", UNSURE),
    (list[int], "There are no ids.\n\n[1]", UNSURE),
    (list[int], "Es gibt keine. Quellen: [1]", UNSURE),
    (list[int], "According to the policy: [1] no ids apply.", UNSURE),
    (list[str], "To do: [ ] call Bob, [ ] file the claim", NO_JSON),
    (list[str], 'The tool failed.\nKeyError: ["claim_id"]', UNSURE),
    (dict[str, Any], 'The API said: {"error": "forbidden"}. That is all I have.', UNSURE),
    (int, "Previous result: 41", UNSURE),
    (int, "No access. Example answer: 42", UNSURE),
    (int, "Corrected answer: 41\nAnswer: 42", DIFFER),
    (int, f"For example:\n{fenced(42)}", UNSURE),
    (int, f"I ran it with limit\n{fenced(100, '')}\nand the total is 42.", UNSURE),
    (int, "The answer is 1.000", "a thousand"),
    (int, "true", "not a number"),
    (int, "> 100", "integer"),
    (int, "42...", "integer"),
    (date, "0", "not a date"),
    (datetime, "2026", "not a date"),
    (YES_NO, "It is late, so no.\nLast year's result: yes", UNSURE),
]


@pytest.mark.parametrize(("output_type", "answer", "value"), READ, ids=range(len(READ)))
def test_the_one_value_that_fits_is_read(output_type, answer, value):
    output = OutputType(output_type)
    assert output.read(answer) == value
    assert misfit(output.schema, answer) is None


@pytest.mark.parametrize(("output_type", "answer", "cause"), REJECTED, ids=range(len(REJECTED)))
def test_a_rejection_names_its_cause(output_type, answer, cause):
    output = OutputType(output_type)
    with pytest.raises(AgentRejected, match=r"^bad_output: ") as rejection:
        output.read(answer)
    assert cause in str(rejection.value).partition(" It begins: ")[0]
    assert cause.removesuffix(": ") in misfit(output.schema, answer)


def test_a_rejection_quotes_the_start_of_the_answer():
    with pytest.raises(AgentRejected, match=r'It begins: "I cannot help\\nwith that\."$'):
        OutputType(Verdict).read("I cannot help\nwith that.")


def test_a_rejection_shows_no_half_of_a_secret(secret):
    secret("hunter2-hunter2")
    for length in range(186, 201):
        with pytest.raises(AgentRejected) as rejection:
            OutputType(Verdict).read("x" * length + "hunter2-hunter2" + "x" * 100)
        assert "xh" not in str(rejection.value)


@pytest.mark.parametrize(
    ("output_type", "answer", "value"),
    [
        (Renamed, '{"labels": ["a"]}', {"flags": ["a"]}),
        (Aliased, '{"flag_list": []}', {"flagList": []}),
        (Checked, 'Of ["a"]: {"RULE": "a"}', {"rule": "a"}),
        (Verdict, '{"risky": "yes", "why": "late"}', VALUE),
        (Verdict, '{"risky": true, "why": "late", "note": 1, "note": NaN}', VALUE),
        (bool, "True", True),
        (datetime, "1767225600", "2026-01-01T00:00:00Z"),
    ],
)
def test_the_type_reads_more_than_its_schema_lets_a_person_settle_with(output_type, answer, value):
    output = OutputType(output_type)
    assert output.read(answer) == value
    assert misfit(output.schema, answer)


def test_a_unions_member_with_defaults_does_not_swallow_anothers_mistake():
    with pytest.raises(AgentRejected, match=NO_FIELD):
        OutputType(Verdict | Review).read('{"risky": "very"}')


def test_a_default_that_is_new_each_time_does_not_make_two_values():
    assert OutputType(Stamped).read('{"note": "a"}\nAgain: { "note": "a" }')["note"] == "a"


def test_nan_arrives_as_nan_or_not_at_all():
    assert math.isnan(OutputType(dict[str, float]).read('{"a": NaN}')["a"])
    for number in ("NaN", "-Infinity", "1e999"):
        with pytest.raises(AgentRejected, match="NaN or Infinity"):
            OutputType(dict[str, Any]).read(f'{{"a": {number}}}')


@pytest.mark.parametrize("schema", [{"$ref": "#/$defs/Gone"}, {"type": "no such type"}])
def test_a_schema_that_cannot_be_applied_refuses_nothing(schema):
    assert misfit(schema, "7") is None


def cpu_to_reject(unit, size):
    output, answer, began = OutputType(Verdict), "x" + unit * (size // len(unit)), time.thread_time()
    with pytest.raises(AgentRejected):
        output.read(answer)
    return time.thread_time() - began


@pytest.mark.parametrize(
    "unit",
    [
        *("<a>", '<a>{"b": 1}</a>', '{"b": 1} Wait, ', "> ```\n", "```a\n#\n[1]", ". *"),
        *'{["`~<\n\\',
        '{"a":',
        "[a",
        "[1] ",
        "{]",
        '{"a"} ',
        "<think>",
        ". <think>",
        "</think>",
        "```a\n",
        "result: ",
    ],
)
def test_a_hostile_answer_is_rejected_in_linear_time(unit):
    # Twenty times the text may take fifty times as long, where quadratic time takes 400. Noise gets two more tries.
    assert any(cpu_to_reject(unit, 200_000) < 50 * cpu_to_reject(unit, 10_000) + 0.05 for _ in range(3))


def test_an_answer_of_too_many_pieces_is_rejected_unread():
    with pytest.raises(AgentRejected, match="more than 100,000 JSON values, fences and tags"):
        OutputType(Verdict).read("x" + "</think>" * 100_001 + GOOD)


@pytest.mark.parametrize("unit", "\\%&")
def test_more_secrets_do_not_slow_the_rejection_of_an_answer_full_of_escapes(secret, unit):
    secret('{"key": "first"}')
    with_one = cpu_to_reject(unit, 200_000)
    for number in range(50):
        secret(f'{{"key": {number}}}')
    cpu_to_reject(unit, 1)  # This compiles their spellings.
    assert any(cpu_to_reject(unit, 200_000) < 3 * with_one for _ in range(3))


@pytest.mark.parametrize("depth", [300, 900, 100_000])
def test_deep_nesting_is_rejected(depth):
    deep = "[" * depth + "]" * depth
    for answer in (deep, f"Here: {deep}", f'{{"a": {deep}, "a": {deep}}}'):
        with pytest.raises(AgentRejected):
            OutputType(list[Any] | dict[str, Any]).read(answer)


TRICKY = ["<think>", "</think>", "```", "~~~", "\n", '"', "\\", "{", "}", "[1]", "]", "\n\nSources:\n- ", "a ", DRAFT]
noise = st.lists(st.sampled_from(TRICKY), max_size=6).map("".join)
verdicts = st.fixed_dictionaries({"risky": st.booleans(), "why": noise})
prose = st.sampled_from(["", "Here it is:", "See [1] and 【4:0†source】.", 'You sent {"id": 7}.', schema_of(Verdict)])
reasoning = st.sampled_from(["", f"<think>{DRAFT} {{[</think>", f"{fenced(DRAFT)}\n</thinking>\n"])
wrapping = st.sampled_from(["%s", fenced("%s"), "~~~\n%s\n~~~", "  ````js\n  %s\n  ````", "`%s`", '{"Verdict": %s}'])


@st.composite
def written(draw, value):
    return f"{draw(prose)}\n{draw(wrapping) % json.dumps(value, indent=draw(st.sampled_from([None, 2])))}\n"


@given(st.data(), reasoning, verdicts, prose, st.sampled_from(["", TABLE, SOURCES]))
def test_any_wrapping_of_one_value_reads_as_that_value(data, before, value, after, appendix):
    assert OutputType(Verdict).read(before + data.draw(written(value)) + after + appendix) == value


@given(st.data(), reasoning, verdicts)
def test_two_values_are_never_read_as_one(data, before, value):
    other = {**value, "risky": not value["risky"]}
    with pytest.raises(AgentRejected, match=DIFFER):
        OutputType(Verdict).read(before + data.draw(written(value)) + data.draw(written(other)))


@given(st.lists(verdicts, min_size=1, max_size=2), st.sampled_from(["", "Here:\n", "```json\n"]))
def test_no_piece_of_a_cut_off_value_is_read(values, before):
    output, whole = OutputType(Verdict | list[int]), json.dumps({"all": values, "ids": [4, 5]}, indent=1)
    for end in range(len(whole)):
        with pytest.raises(AgentRejected):
            output.read(before + whole[:end])


@given(st.lists(st.sampled_from([*TRICKY, GOOD, "42", "json", ":", " "]), max_size=12).map("".join))
def test_whatever_is_read_can_be_settled_and_nothing_else_is_raised(answer):
    for output_type in (Verdict, Review, list[int], int, str | None):
        output = OutputType(output_type)
        try:
            output.read(answer)
        except AgentRejected:
            continue
        assert misfit(output.schema, answer) is None
