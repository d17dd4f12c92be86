"""The handler, against events written out by hand in the shapes of AWS's guide, and against the SDK's own check."""

import json
from decimal import Decimal
from pathlib import Path

import numpy
import pytest

from airflow_agentrft.evaluators import handler
from airflow_agentrft.evaluators.handler import handle, row_and_answer
from airflow_agentrft.evaluators.protocol import RewardError, evaluation_sample, scores_of, training_sample

ASK = {"role": "user", "content": "2 + 2?"}
SAID, TRUE = ({"role": "assistant", "content": text} for text in ("five", "4"))
TEXT = {"reference_answer": {"text": "4"}}
#: A dataset's row, and what an evaluation sends for it.
EVALUATED = {
    "chat": ({"messages": [ASK, TRUE]}, {"id": "7", "messages": [ASK, TRUE, SAID], **TEXT}),
    "verl": (
        {"prompt": [ASK], "reward_model": {"ground_truth": "4"}},
        {
            "data_source": "customized",
            "prompt": [ASK, SAID],
            "response": "five",
            "reward_model": {"ground_truth": "4"},
            "extra_info": TEXT,
        },
    ),
    "completion": (
        {"prompt": "2 + 2?", "completion": "4"},
        {"id": "7", "prompt": "2 + 2?", "completion": "five", **TEXT},
    ),
    "preference": (
        {"prompt": "2 + 2?", "chosen": "4", "rejected": "3"},
        {"id": "7", "prompt": "2 + 2?", "chosen": "4", "rejected": "3", "completion": "five", **TEXT},
    ),
    "query": (
        {"query": "2 + 2?", "response": "4", "metadata": {"a": 1}},
        {"id": "7", "query": "2 + 2?", "response": "4", "metadata": {"a": 1}, "model_response": "five", **TEXT},
    ),
}


@pytest.mark.parametrize(("row", "sample"), EVALUATED.values(), ids=EVALUATED)
def test_the_function_gets_the_datasets_row_back_in_every_format(row, sample):
    assert evaluation_sample(row, "five", "7") == sample
    given, answer = row_and_answer(sample)
    assert given.items() >= row.items()
    assert "five" not in json.dumps(given)
    for seen, said in [(given, answer), row_and_answer(training_sample(row, "five", "7"))]:
        assert (said, seen["ground_truth"], seen["messages"][0]) == ("five", "4", ASK)


@pytest.mark.parametrize("reference", ["4", {"text": "4"}, {"answer": "4"}])
@pytest.mark.parametrize("said", [SAID, {"role": "nova_assistant", "content": [{"type": "text", "text": "five"}]}])
def test_training_may_send_only_messages_and_a_reference(reference, said):
    row, answer = row_and_answer({"id": "7", "messages": [ASK, said], "reference_answer": reference})
    assert (answer, row["ground_truth"], row["reward_model"]["ground_truth"], row["prompt"]) == (
        "five",
        "4",
        "4",
        [ASK],
    )


@pytest.mark.parametrize("truth", [0, False, {"unit": "m", "value": 3}, [1, 2]])
def test_a_ground_truth_keeps_its_type(truth):
    row = {"prompt": [ASK], "reward_model": {"ground_truth": truth}}
    for make in (training_sample, evaluation_sample):
        assert row_and_answer(make(row, "five", "7"))[0]["ground_truth"] == truth


@pytest.mark.parametrize(
    ("returned", "reward"),
    [
        (True, 1),
        (numpy.float32(0.5), 0.5),
        (numpy.True_, 1),
        (Decimal("0.25"), 0.25),
        ({"length": 200, "score": 0.1, "reward": 0.5}, 0.5),
        ({"a": 1, "b": 0}, 0.5),
    ],
)
def test_what_a_function_may_return(returned, reward):
    samples = [EVALUATED["query"][1]]
    [score] = scores_of(handle(lambda row, answer: returned, samples), samples)
    assert score.reward == reward
    assert score.metrics == (returned if isinstance(returned, dict) else {"reward": reward})


@pytest.mark.parametrize("nova", [True, False], ids=["Nova", "open weights"])
def test_the_sagemaker_sdk_accepts_the_reply_for_each_family(tmp_path, nova):
    row = {"messages": [ASK, SAID], "reference_answer": "4"}
    pytest.importorskip("sagemaker")
    from sagemaker.train.common_utils.rlvr_reward_verifier import verify_reward_function

    form = "list" if nova else "http"
    entry = f"\ndef lambda_handler(event, context):\n    return handle(lambda row, answer: 0.5, event, {form!r})\n"

    (tmp_path / "reward.py").write_text(Path(handler.__file__).read_text() + entry)

    assert verify_reward_function(str(tmp_path / "reward.py"), [row, row], is_nova=nova)["successful_samples"] == 2


@pytest.mark.parametrize(
    "result",
    [
        {"id": "8", "aggregate_reward_score": 1},
        {"id": "7", "reward": 1},
        {"id": "7", "aggregate_reward_score": 1, "metrics_list": [{"name": "a", "value": 1, "type": "reward"}]},
        {"id": "7", "aggregate_reward_score": 1, "metrics_list": {"a": 1}},
        1,
    ],
)
def test_a_reply_of_the_wrong_shape_is_refused(result):
    with pytest.raises(RewardError, match="must return each sample's id"):
        scores_of([result], [{"id": "7"}])


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "close"}}]}


@pytest.mark.parametrize("ending", [[{"role": "user", "content": "Thanks!"}], [CALL], [CALL, {"role": "tool"}]])
def test_a_chats_truth_is_its_last_assistant_text(ending):
    row = {"messages": [ASK, SAID, ASK, TRUE, *ending]}
    assert (handler.ground_truth(row), handler.question(row)) == ("4", [ASK, SAID, ASK])
    assert row_and_answer({"messages": [*row["messages"], SAID]})[0]["ground_truth"] == "4"


def test_a_row_that_states_its_truth_keeps_its_whole_chat_as_the_question():
    assert handler.question({"messages": [ASK, SAID, ASK], "reference_answer": "4"}) == [ASK, SAID, ASK]


@pytest.mark.parametrize("event", [{}, [{"output": "4"}], [{"messages": [ASK]}], [{"prompt": [ASK]}], "4", ["4"]])
def test_an_event_of_unknown_shape_is_not_scored(event):
    with pytest.raises(ValueError, match=r"holds no answer|must be a list of samples"):
        handle(lambda row, answer: 0, event)


async def awaited(completions, **kwargs):
    return [completions[0][0]["content"] == kwargs["solution"][0]]


FOREIGN = {
    "verl's scorer": lambda solution_str, ground_truth, method="strict": solution_str == ground_truth,
    "verl's custom reward, with text in its dict": lambda data_source, solution_str, ground_truth, extra_info=None: {
        "score": solution_str == ground_truth and (data_source, extra_info["level"]) == ("sums", 2),
        "reward": 7,
        "pred": solution_str,
    },
    "verl's tuple": lambda model_output, ground_truth: (model_output == ground_truth, True, "4"),
    "verl's code scorer": lambda completion, test_cases: (completion == test_cases, {}),
    "verl's batch": lambda data_sources, solution_strs, ground_truths, extra_infos: [solution_strs == ground_truths],
    "open-r1's": lambda completions, solution, **kwargs: [completions[0][0]["content"] == solution[0]],
    "TRL's, with a column and None": lambda prompts, completions, data_source, ground_truth: [
        (prompts, data_source, completions[0][0]["content"]) == ([[ASK]], ["sums"], ground_truth[0]) or None
    ],
    "TRL's, async": awaited,
    "any other two names": lambda sample, model_output: sample["ground_truth"] == model_output,
}


@pytest.mark.parametrize("function", FOREIGN.values(), ids=FOREIGN)
def test_a_reward_from_another_library_is_called_as_its_parameters_ask(function):
    row = EVALUATED["verl"][0] | {"data_source": "sums", "extra_info": {"level": 2}}
    for make in (training_sample, evaluation_sample):
        samples = [make(row, answer, answer) for answer in ("4", "five")]
        assert [score.reward for score in scores_of(handle(function, samples), samples)] == [1, 0]


def test_trl_gets_text_for_a_text_prompt_unless_it_reads_messages():
    samples = [EVALUATED["completion"][1]]
    for function in (
        lambda completions, **kwargs: [len(one) for one in completions],
        lambda completions, **kwargs: [len(one[0]["content"]) for one in completions],
    ):
        assert scores_of(handle(function, samples), samples)[0].reward == len("five")


@pytest.mark.parametrize(
    "function", [lambda a, b, c: 0, lambda completion_ids, completions: [0], lambda solution_str, key, url: 0]
)
def test_any_other_signature_is_refused_with_the_ones_to_use(function):
    with pytest.raises(TypeError, match=r"takes \(row, answer\), or verl's"):
        handler.adapted(function)
