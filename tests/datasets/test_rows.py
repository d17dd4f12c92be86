import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.errors import InvalidInputError
from tests.datasets.chats import numbered, say


def rated(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


SYSTEM, ASK, ANSWER = say("system", "Be brief."), say("user", "Capital of Peru?"), say("assistant", "Lima")
NOVA_ASK, NOVA_ANSWER = say("user", [{"text": "Capital of Peru?"}]), say("assistant", [{"text": "Lima"}])
NOVA_SFT = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "s"}],
    "messages": [NOVA_ASK, NOVA_ANSWER],
}
CANDIDATES = {"role": "assistant", "candidates": [rated("Lima", "preferred"), rated("Cusco", "non-preferred")]}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "atlas", "arguments": "{}"}}]}
PLACE = {"s3Location": {"uri": "s3://b/a.png", "bucketOwner": "123456789012"}}

ORDINARY = [
    ("SFT", False, {"prompt": "Capital of Peru?", "completion": "Lima"}),
    ("SFT", False, {"system": "Be brief.", "prompt": "Capital of Peru?", "completion": "Lima", "id": 7}),
    ("SFT", False, {"messages": [SYSTEM, ASK, ANSWER]}),
    ("SFT", False, {"messages": [ASK, CALL, say("tool", "Lima"), ANSWER], "tools": [{"type": "function"}]}),
    ("SFT", True, NOVA_SFT),
    ("DPO", False, {"system": "s", "prompt": "Capital of Peru?", "chosen": "Lima", "rejected": "Cusco"}),
    ("DPO", False, {"chosen": [SYSTEM, ASK, ANSWER], "rejected": [SYSTEM, ASK, say("assistant", "Cusco")]}),
    ("DPO", True, {"messages": [NOVA_ASK, CANDIDATES]}),
    (
        "RLVR",
        False,
        {"prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": "Lima"}, "extra_info": {"i": 1}},
    ),
    ("RLVR", True, {"messages": [ASK], "reference_answer": {"answer": "Lima"}}),
    ("RLAIF", False, {"prompt": [SYSTEM, ASK], "reward_model": {"style": "llmj-cot", "ground_truth": ""}}),
    ("RLAIF", True, {"messages": [ASK], "reference_answer": "Lima"}),
    ("evaluation", False, {"query": "Capital of Peru?", "response": "Lima", "system": "s"}),
    ("evaluation", True, {"query": "Capital of Peru?"}),
    ("AgentRFT", False, {"id": 1, "prompt": "Rebook my flight"}),
]
UNUSUAL = [
    ("SFT", False, {"prompt": [ASK], "completion": [ANSWER]}),
    ("SFT", False, {"messages": [say("user", [{"type": "image", "image": "s3://b/a.png"}]), ANSWER]}),
    ("SFT", True, NOVA_SFT | {"messages": [say("user", [{"image": {"format": "png", "source": PLACE}}]), NOVA_ANSWER]}),
    ("SFT", False, {"prompt": "Is it spam?", "completion": "False", "label": False}),
    ("SFT", False, {"messages": [ASK, CALL]}),
    ("RLVR", False, {"prompt": [ASK], "reward_model": {"ground_truth": 0}, "image": "python:3.11"}),
    ("DPO", False, {"input": "Capital of Peru?", "chosen": "Lima", "rejected": "Cusco"}),
    ("DPO", False, {"prompt": [ASK], "chosen": [ANSWER], "rejected": [say("assistant", "Cusco")]}),
    ("RLVR", False, {"prompt": "Capital of Peru?", "reward_model": {"ground_truth": {"city": "Lima"}}}),
]


@pytest.mark.parametrize(("technique", "nova", "row"), ORDINARY + UNUSUAL)
@pytest.mark.parametrize("model_known", [True, False])
def test_a_good_row_passes_without_a_remark(check, technique, nova, row, model_known):
    report = check([row], technique.lower(), nova=nova if model_known else None)
    assert (report.errors, report.warnings, report.rows, report.usable_uri) == ([], [], 1, report.source)


@pytest.mark.parametrize(
    ("technique", "nova", "row", "message"),
    [
        (
            "SFT",
            None,
            {"prompt": "a", "answer": "b"},
            "'completion' is missing, and SFT needs it. Found 'prompt', 'ans",
        ),
        ("SFT", None, {"prompt": "a", "completion": 5}, "'completion' is a number"),
        ("SFT", None, {"prompt": None, "completion": "b"}, "'prompt' is null"),
        ("SFT", None, {"messages": [ASK]}, "'messages' has no assistant message"),
        ("SFT", None, {"messages": []}, "'messages' is empty"),
        ("SFT", None, {"messages": [ASK, {"role": "assistant"}]}, "'messages[1].content' is missing"),
        ("SFT", None, {"messages": [{"from": "human", "value": "a"}]}, "the row is in the ShareGPT layout"),
        ("SFT", None, {"Prompt": "a", "PROMPT": "b", "completion": "c"}, "'prompt' could be any of"),
        ("SFT", None, "text", "the row is text"),
        ("SFT", True, {"prompt": "a", "completion": "b"}, "'prompt' is the open-weight form"),
        ("SFT", True, {"messages": [ASK, ANSWER]}, "'messages[0].content' is text. Nova models need a list"),
        ("SFT", False, NOVA_SFT, "'schemaVersion' marks Nova's Converse form"),
        ("DPO", None, {"prompt": "a", "completion": "b"}, "'chosen' is missing"),
        ("DPO", None, {"chosen": "a", "rejected": "b"}, "'prompt' is missing"),
        ("DPO", None, {"prompt": "a", "chosen": "b", "rejected": [ANSWER]}, "'rejected' is a list"),
        ("DPO", True, {"messages": [NOVA_ASK, NOVA_ANSWER]}, "'messages[1].candidates' is missing"),
        (
            "DPO",
            None,
            {"messages": [NOVA_ASK, {"role": "assistant", "candidates": [rated("a", "preferred")] * 2}]},
            "'messages[1].candidates' needs one candidate",
        ),
        ("DPO", None, {"question": "a", "chosen": "It is b", "rejected": "It is c"}, "the row is in a question and"),
        ("DPO", None, {"instruction": "a", "input": "", "chosen": "b", "rejected": "c"}, "the row is in the Alpaca"),
        ("RLVR", None, {"question": "a"}, "'prompt' is missing"),
        ("RLAIF", None, {"prompt": [ASK], "reward_model": "llmj"}, "'reward_model' is text"),
        ("evaluation", None, {"response": "a"}, "'query' is missing"),
        ("AgentRFT", None, {"data": [{"prompt": "a"}]}, "'prompt' is missing, and the first column, 'data', is a list"),
    ],
)
def test_a_bad_row_is_refused_with_file_line_and_field(check, technique, nova, row, message):
    report = check(f"\n{json.dumps(row)}\n", technique, nova=nova, convert=False)
    (error,) = report.errors
    assert error.startswith(f"{report.source}, line 2: {message}")


@pytest.mark.parametrize(
    ("technique", "nova", "row", "message"),
    [
        ("DPO", None, {"prompt": "a", "chosen": "b", "rejected": ""}, "'rejected' is empty"),
        (
            "DPO",
            False,
            {"chosen": "Ice melts at 0 C.", "rejected": "Ice melts at 9 C."},
            "opening that the answers share",
        ),
        ("SFT", None, {"prompt": "What does <image> do in SVG?", "completion": "b"}, "holds no picture"),
        ("SFT", None, {"messages": [ASK, SYSTEM, ANSWER]}, "a system message goes first"),
        ("SFT", None, {"messages": [ASK, ANSWER, ASK]}, "does not end with an assistant message"),
        ("SFT", None, {"prompt": "a", "completion": "b", "score": float("nan")}, "NaN"),
        ("SFT", True, NOVA_SFT | {"id": 1}, "'id' is not part of the Converse form"),
        ("DPO", None, {"prompt": "a", "chosen": "b", "rejected": "b"}, "teaches nothing"),
        ("DPO", None, {"chosen": [SYSTEM, ASK, ANSWER], "rejected": [ASK, ANSWER]}, "another system message"),
        ("RLVR", None, {"prompt": [ASK]}, "'reward_model.ground_truth' is missing"),
        ("RLVR", False, {"messages": [ASK], "reference_answer": "a"}, "is Nova's form"),
        ("AgentRFT", None, {"task": "a", "id": "7"}, "silently takes the first column, 'task'"),
        ("AgentRFT", None, {"prompt": [ASK]}, "the agent is handed text"),
    ],
)
def test_a_doubtful_row_only_warns(check, technique, nova, row, message):
    report = check([row], technique, nova=nova, convert=False)
    (warning,) = report.warnings
    assert (report.errors, message in warning) == ([], True)


GOOD = {"SFT": ORDINARY[0][2], "DPO": ORDINARY[5][2], "RLVR": ORDINARY[8][2], "AgentRFT": {"prompt": "Rebook it"}}


@pytest.mark.parametrize(
    ("technique", "row", "message"),
    [
        ("SFT", {"prompt": "a", "completion": ""}, "'completion' is empty"),
        ("SFT", {"prompt": " \n", "completion": "b"}, "'prompt' is empty"),
        ("SFT", {"messages": [ASK, say("assistant", " ")]}, "'messages[1].content' is empty"),
        ("SFT", {"messages": [say("user", [{"type": "text", "content": "a"}]), ANSWER]}, "holds no text"),
        ("SFT", {"messages": [SYSTEM, ANSWER]}, "would see no question"),
        ("SFT", {"messages": [ANSWER, ASK]}, "has no answer to a question"),
        ("SFT", {"prompt": [ASK], "completion": [ASK]}, "'completion' has no assistant message"),
        ("SFT", {"messages": [say("user", "<image>What is it?"), ANSWER]}, "holds no picture"),
        ("SFT", {"messages": [ASK, ANSWER], "images": ["photos/a.jpg"]}, "'images' is a path on another machine"),
        ("SFT", {"messages": [ASK, ANSWER], "image": "C:\\a.PNG"}, "'image' is a path on another machine"),
        ("SFT", {"messages": [say("user", [{"type": "image"}]), ANSWER]}, "holds no picture"),
        ("SFT", {"messages": [say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), ANSWER]}, "a path"),
        ("SFT", {"prompt": "a", "completion": "b", "label": False}, "'label' is false"),
        ("SFT", {"prompt": "a", "completion": "b", "label": "FALSE"}, "'label' is false"),
        ("SFT", {"messages": [ASK, ANSWER], "feedback": "thumbs_down"}, "'feedback' is thumbs_down"),
        ("SFT", {"messages": [ASK, ANSWER | {"weight": 0}]}, "'messages[1].weight' is 0"),
        ("DPO", {"prompt": "a", "chosen": "", "rejected": "c"}, "'chosen' is empty"),
        ("DPO", {"chosen": [ANSWER], "rejected": [say("assistant", "Cusco")]}, "would see no question"),
        ("DPO", GOOD["DPO"] | {"score_chosen": 2, "score_rejected": "7.5"}, "would learn the worse answer"),
        ("RLVR", GOOD["RLVR"] | {"prompt": [SYSTEM]}, "would see no question"),
        ("AgentRFT", {"prompt": ""}, "'prompt' is empty"),
    ],
)
def test_unfit_rows_are_counted_and_are_an_error_only_if_there_are_no_others(check, technique, row, message):
    report = check([GOOD[technique], row, row], technique)
    assert (report.errors, report.unfit_rows) == ([], 2)
    assert (message in report.warnings[0], report.warnings[0].endswith("(2 rows).")) == (True, True)
    error = check([row, row], technique).errors[0]
    assert (message in error, "No row is fit" in error) == (True, True)


@pytest.mark.parametrize(
    "row",
    [
        {"id": "task-1", "task": "a"},
        {"taskId": "t1", "task": "a"},
        {"Ticket ID": "t1", "task": "a"},
        {"Unnamed: 0": "0", "task": "a"},
        {"name": "t1", "metadata": {"prompt": "a"}},
        {"n": 17, "task": "a"},
    ],
)
def test_an_agent_is_not_handed_ids(check, row):
    assert "takes the first column" in check([row], "AgentRFT").errors[0]


CALLED = [ASK, CALL, say("tool", "Lima"), ANSWER]


@pytest.mark.parametrize(
    ("row", "has_truth"),
    [
        ({"query": "a", "response": "b"}, True),
        ({"messages": CALLED}, True),
        ({"messages": CALLED[:2]}, False),
        ({"prompt": [ASK], "completion": [ANSWER]}, True),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, True),
        ({"prompt": [ASK], "reward_model": {"ground_truth": 0}}, True),
        ({"prompt": "a", "extra_info": {"answer": "b"}}, True),
        ({"messages": [ASK], "reference_answer": "b"}, True),
        (NOVA_SFT, True),
        ({"messages": [NOVA_ASK, CANDIDATES]}, True),
        ({"query": "a", "reference_answer": "b"}, False),
        ({"query": "a", "response": " "}, False),
        ({"messages": [SYSTEM, ASK]}, False),
        ({"prompt": "a", "completion": ""}, False),
        ({"prompt": [ASK], "answer": "b"}, False),
    ],
)
def test_evaluation_takes_every_training_form_and_only_a_scorer_needs_ground_truth(check, row, has_truth):
    judged, scored = check([row], "evaluation"), check([row], "evaluation", scorer="prime_math")
    is_converse = NOVA_ASK in row.get("messages", [])
    assert (judged.errors, judged.usable_uri != judged.source) == ([], is_converse)
    assert ["holds no ground truth" in error for error in scored.errors] == ([] if has_truth else [True])


def test_code_is_scored_on_its_test_cases(check):
    rows = [{"query": "a", "response": "", "metadata": {"inputs": ["1"], "outputs": ["2"]}}]
    assert [bool(check(rows, "evaluation", scorer=name).errors) for name in ("prime_code", "prime_math")] == [
        False,
        True,
    ]


def test_one_fault_in_many_rows_is_one_warning(check):
    report = check([{"task": f"t{n}"} for n in range(500)], "AgentRFT")
    (warning,) = report.warnings
    assert ("line 1:" in warning, warning.endswith("(500 rows).")) == (True, True)


@pytest.mark.parametrize("rows", [[{"prompt": "a"}, {"task": "b"}], [{"task": "b"}, {"prompt": "a"}]])
def test_agent_rows_must_agree_on_the_prompt_column(check, rows):
    (error,) = check(rows, "AgentRFT").errors
    assert "line 2: 'prompt'" in error


def test_duplicates_ignore_ids_key_order_and_escapes(check):
    lines = [
        '{"prompt": "é", "completion": "b"}',
        '{"completion":"b","prompt":"\\u00e9","id":2}',
        '{"prompt": "é", "completion": "c"}',
    ]
    report = check("\n".join(lines * 100))
    assert (report.rows, report.duplicates, report.errors) == (300, 298, [])


def test_fewer_rows_than_a_batch_are_refused(check):
    rows = [{"prompt": f"q{n}", "completion": "a"} for n in range(5)]
    assert check(rows, batch_size=5).errors == []
    assert "has 5 rows, fewer than one batch of 6" in check(rows, batch_size=6).errors[0]


def test_an_agent_needs_more_rows_than_a_batch(check):
    rows = [{"prompt": f"q{n}"} for n in range(5)]
    assert check(rows, "AgentRFT", batch_size=4).errors == []
    assert "needs more than one batch of 5" in check(rows, "AgentRFT", batch_size=5).errors[0]


def test_a_split_that_holds_less_than_a_batch_warns(check):
    (warning,) = check(numbered(range(48)), batch_size=16, split_ratio=0.9).warnings
    assert "about 43 rows to train on and 5 to validate on" in warning
    assert check(numbered(range(160)), batch_size=16, split_ratio=0.9).warnings == []
    held_out = check(numbered(range(50, 55)), name="held.jsonl").source
    (warning,) = check(numbered(range(48)), batch_size=16, split_ratio=0.9, validation=held_out).warnings
    assert "held.jsonl has 5 rows, fewer than one batch of 16" in warning


def test_overlap_counts_shared_prompts_whatever_their_answers(check):
    longer = {"messages": [say("user", "question  2"), ANSWER, say("user", "Sure?"), ANSWER]}
    held_out = check([*numbered([1, 1, 7], "b"), *numbered([1], "c"), longer], name="held.jsonl").source
    assert check(numbered(range(5)), validation=held_out).overlap == 3


def test_rows_that_differ_in_ground_truth_picture_or_preference_are_not_duplicates(check):
    assert check([{"prompt": [ASK], "reward_model": {"ground_truth": n}} for n in (1, 2, 2)], "RLVR").duplicates == 1
    assert check([{"messages": [ASK, ANSWER], "images": [f"s3://b/{n}.png"]} for n in (1, 2, 2)]).duplicates == 1
    assert check([{"prompt": "q", "chosen": a, "rejected": b} for a, b in ("xy", "yx", "yx")], "DPO").duplicates == 1


def test_tokens_are_estimated_and_long_rows_warn(check):
    pairs = [{"prompt": "q" * 200, "chosen": "a" * size, "rejected": "b" * 150} for size in (150, 250)]
    report = check(pairs, "DPO", sequence_tokens=100)
    assert report.estimated_tokens == pytest.approx(1100 / 4, abs=2)
    assert "has 1 row likely to be longer than the recipe's 100 tokens" in report.warnings[0]


def test_one_wrong_header_is_one_error(check):
    (error,) = check("ask,reply\n" + "a,b\n" * 150, name="a.csv").errors
    assert ("line 2: 'prompt' is missing" in error, "`columns`" in error, "(150 rows)" in error) == (True, True, True)


def test_only_the_first_kinds_of_error_are_listed(check):
    report = check([{f"column_{n}": "a"} for n in range(25)])
    assert (len(report.errors), report.errors[-1], report.bad_rows) == (11, "And 15 more errors.", 25)


def test_a_hopeless_file_is_not_read_to_its_end(check):
    report = check([{"prompt": "a"}] * 5000, batch_size=4000)
    assert (report.complete, report.rows, report.errors[-1]) == (False, 1000, "Reading stopped after 1,000 errors.")


def test_an_unknown_technique_lists_the_known_ones(check):
    with pytest.raises(InvalidInputError, match=r"'PPO'\. Use one of SFT, DPO"):
        check([], "PPO")


NAMES = st.sampled_from(
    [
        "prompt",
        "Prompt",
        "completion",
        "messages",
        "system",
        "System",
        "chosen",
        "rejected",
        "input",
        "schemaVersion",
        "role",
        "content",
        "text",
        "candidates",
        "reward_model",
        "ground_truth",
        "reference_answer",
        "query",
        "response",
        "tool_calls",
        "tools",
        "toolUse",
        "toolConfig",
        "images",
        "question",
        "conversations",
        "id",
    ]
)
VALUES = st.sampled_from(
    [None, "", "x", "system", "user", "preferred", 0, True, [], {}, ASK, [SYSTEM], [ASK, ANSWER], [{"text": "x"}]]
)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


@st.composite
def damaged(draw):
    technique, nova, row = draw(st.sampled_from(ORDINARY))
    row = json.loads(json.dumps(row))
    for _ in range(draw(st.integers(1, 2))):
        holder = draw(st.sampled_from(list(containers(row))))
        keys = list(holder) if isinstance(holder, dict) else list(range(len(holder)))
        action = draw(st.sampled_from(["add", "change", "drop"])) if keys else "add"
        value = copy.deepcopy(draw(VALUES))
        if action == "drop":
            del holder[draw(st.sampled_from(keys))]
        elif action == "change":
            holder[draw(st.sampled_from(keys))] = value
        elif isinstance(holder, dict):
            holder[draw(NAMES)] = value
        else:
            holder.append(value)
    return technique, draw(st.sampled_from([nova, None, not nova])), row


def test_any_row_gets_one_verdict_wherever_it_stands(tmp_path):
    """The first row of a file is always tidied and respelt. A later one is first tried as it stands."""
    path, seen = tmp_path / "damaged.jsonl", set()

    @settings(max_examples=400)
    @given(damaged())
    def judge(case):
        technique, nova, row = case
        path.write_text(f"{json.dumps(row)}\n" * 2)
        report = check_dataset(str(path), technique, nova=nova, destination=str(tmp_path / "clean"))
        assert (report.rows, report.bad_rows, report.duplicates) in [(2, 2, 0), (2, 0, 1)]
        for warning in (warning for warning in report.warnings if ", line " in warning):
            seen.add("warned")
            assert warning.endswith("(2 rows).")
        seen.add("refused" if report.errors else "accepted")
        if not report.errors:
            assert check_dataset(report.usable_uri, technique, nova=nova).errors == []

    judge()
    assert seen == {"accepted", "refused", "warned"}
