"""The Lambda handler around a reward function. It is copied into each zip, so it uses only the standard library.

Any edit to this file gives every registered reward a new version, since the file is part of its content.
"""

import inspect
import json
import math
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

Row = dict[str, Any]
#: Nova's training takes only a bare list of results. Open-weight training takes only an HTTP reply around it.
ReplyForm = Literal["list", "http"]

#: In a dict of scores, the first of these is the reward. The other entries are only reported.
REWARD_NAMES = ("reward", "score", "aggregate_reward_score")
_ASSISTANT = ("assistant", "nova_assistant")
#: What verl's scorers call the model's answer, and what else they take.
_VERL_ANSWERS = ("solution_str", "model_output", "predict_str")
_VERL_NAMES = (*_VERL_ANSWERS, "data_source", "ground_truth", "extra_info")
#: The columns in which TRL's and open-r1's rewards expect the truth.
_TRL_TRUTHS = ("solution", "answer", "ground_truth")
_TRL_ONLY = ("completion_ids", "completions_ids", "trainer_state")
_SIGNATURES = (
    "A reward function takes (row, answer), or verl's (solution_str, ground_truth), or TRL's (completions, **kwargs)"
)


def handle(function: Callable[..., object], event: Any, form: ReplyForm = "http") -> Any:
    """Score each sample. An exception is left to fail the call: a silent zero would be trained on."""
    score = adapted(function)
    samples = event.get("batch", [event]) if isinstance(event, dict) else event
    if not isinstance(samples, list) or not all(isinstance(sample, dict) for sample in samples):
        raise ValueError(f"The event must be a list of samples, not {event!r:.200}.")
    results = [
        {"id": sample.get("id", str(number)), **score(*row_and_answer(sample))} for number, sample in enumerate(samples)
    ]
    # Nova always sends `messages`, so any other sample comes from the evaluation of an open-weight model.
    if form == "list" and all("messages" in sample for sample in samples):
        return results
    return {"statusCode": 200, "headers": {"Content-Type": "application/json"}, "body": json.dumps(results)}


def unpickled(name: str) -> Any:
    """A function that was captured from a DAG file. Each persistent id in the pickle is the value itself."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, value: Any) -> Any:
            return value

    with Path(__file__).with_name(name).open("rb") as file:
        return Unpickler(file).load()


def adapted(function: Callable[..., Any]) -> Callable[[Row, str], Row]:
    """Calls the function as its parameters' names ask, and gives SageMaker's result. Raises TypeError if it cannot."""
    signature = inspect.signature(function)
    named = {
        name: one for name, one in signature.parameters.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    required = {name for name, one in named.items() if one.default is one.empty}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())

    def call(*arguments: Any, **offered: Any) -> Any:
        returned = function(*arguments, **{name: one for name, one in offered.items() if takes_any or name in named})
        if inspect.iscoroutine(returned):
            import asyncio

            return asyncio.run(returned)
        return returned

    def as_verl(row: Row, answer: str) -> Row:
        answer_name = next(name for name in (*_VERL_ANSWERS, "completion") if name in named)
        truth_name = "test_cases" if "test_cases" in required else "ground_truth"
        return _verl_result(call(**_verl_arguments(row, answer, answer_name, truth_name)))

    def as_verl_batch(row: Row, answer: str) -> Row:
        return _verl_result(_only(call(**{f"{name}s": [one] for name, one in _verl_arguments(row, answer).items()})))

    def as_trl(row: Row, answer: str) -> Row:
        # TRL passes text for a text prompt. Most published rewards read a message, whatever the prompt is.
        as_text = isinstance(row.get("prompt"), str) and not _reads_messages(getattr(function, "__code__", None))
        columns = {name: row["ground_truth"] for name in _TRL_TRUTHS if takes_any or name in named} | row
        columns = {name: value for name, value in columns.items() if name not in ("prompt", "completion")}
        columns["prompts"] = row["prompt"] if as_text else question(row)
        columns["completions"] = answer if as_text else [{"role": "assistant", "content": answer}]
        returned = _only(call(**{name: [value] for name, value in columns.items()}))
        return _result(0.0 if returned is None else returned)  # To TRL, None adds nothing to the reward.

    if list(named) == ["event", "context"]:
        raise TypeError(
            f"A function of (event, context) is a Lambda handler. {_SIGNATURES}. Rewrite it so, or deploy it yourself"
            " and set lambda_arn."
        )
    if lacking := sorted(required.intersection(_TRL_ONLY)):
        raise TypeError(f"SageMaker gives a reward the answer's text, and no {lacking[0]}. {_SIGNATURES}.")
    if "completions" in named:
        return as_trl
    if (named.keys() & _VERL_ANSWERS and required <= set(_VERL_NAMES)) or required == {"completion", "test_cases"}:
        return as_verl
    if "solution_strs" in named and required <= {f"{name}s" for name in _VERL_NAMES}:
        return as_verl_batch
    try:
        signature.bind({}, "")
    except TypeError:
        raise TypeError(f"{_SIGNATURES}. This one takes {signature}.") from None
    return lambda row, answer: _result(call(row, answer))


def row_and_answer(sample: Row) -> tuple[Row, str]:
    """Take the model's answer back out of a sample. Where it lies depends on the job and the dataset's format."""
    row = dict(sample)
    if "model_response" in row:
        answer = row.pop("model_response")
    elif isinstance(row.get("messages"), list):
        row["messages"], answer = _split_last_answer(row["messages"])
        # Training is reported to send a verl row as `messages` and `reference_answer`, perhaps without its own fields.
        row.setdefault("prompt", row["messages"])
        row.setdefault("reward_model", {"ground_truth": ground_truth(row)})
    elif "completion" in row:
        answer = row.pop("completion")
        if "chosen" not in row:
            row["completion"] = ground_truth(row)
    elif isinstance(row.get("prompt"), list):
        row["prompt"], answer = _split_last_answer(row["prompt"])
        answer = row.pop("response", answer)
    else:
        answer = None
    if answer is None and not sample.keys() & {"model_response", "completion"}:
        raise ValueError(
            f"This sample holds no answer of the model's: its fields are {', '.join(sample) or 'none'}. It needs"
            " model_response, completion, or messages or a prompt that ends with the assistant's turn."
        )
    row.setdefault("ground_truth", ground_truth(row))
    row.setdefault("messages", question(row))
    return row, text_of(answer)


def ground_truth(row: Row) -> Any:
    """The right answer of a row or a sample in any of SageMaker's formats. None if it has none."""
    stated = _stated_truth(row)
    return _split_at_truth(row.get("messages") or [])[1] if stated is None else stated


def question(row: Row) -> list[Row]:
    """The chat that the model is asked to continue."""
    asked = row.get("messages") or row.get("prompt") or row.get("query") or []
    if not isinstance(asked, list):
        chat = [{"role": "user", "content": asked}]
    elif row.get("messages") and _stated_truth(row) is None:
        chat = _split_at_truth(asked)[0]
    else:
        chat = _split_last_answer(asked)[0]
    return [{"role": "system", "content": text_of(row["system"])}, *chat] if row.get("system") else chat


def text_of(content: Any) -> str:
    """A message's content is text, or a list of blocks or of messages."""
    if isinstance(content, list):
        return "".join(
            text_of(part.get("text", part.get("content")) if isinstance(part, dict) else part) for part in content
        )
    return "" if content is None else str(content)


def _stated_truth(row: Row) -> Any:
    candidates = (
        _entry(row.get("reward_model"), "ground_truth"),
        row.get("reference_answer"),
        _entry(row.get("extra_info"), "reference_answer"),
        *(row.get(name) for name in ("response", "chosen", "completion")),
    )
    return next((truth for truth in map(_unwrapped, candidates) if truth not in (None, "")), None)


def _split_at_truth(chat: list[Row]) -> tuple[list[Row], str | None]:
    """A chat's truth is its last assistant text, even if the user's thanks or a tool call follows it."""
    for at in reversed(range(len(chat))):
        if _entry(chat[at], "role") in _ASSISTANT and (text := text_of(chat[at].get("content"))).strip():
            return chat[:at], text
    return _split_last_answer(chat)[0], None


def _split_last_answer(chat: list[Row]) -> tuple[list[Row], str | None]:
    if chat and _entry(chat[-1], "role") in _ASSISTANT:
        return chat[:-1], text_of(chat[-1].get("content"))
    return chat, None


def _entry(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _unwrapped(truth: Any) -> Any:
    if isinstance(truth, dict) and list(truth) in (["text"], ["answer"]):
        return next(iter(truth.values()))
    if isinstance(truth, list) and truth and _entry(truth[-1], "role") in _ASSISTANT:
        return text_of(truth[-1].get("content"))
    return truth


def _verl_arguments(row: Row, answer: str, answer_name: str = "solution_str", truth_name: str = "ground_truth") -> Row:
    # verl passes `reward_model.ground_truth` as it is, also where it is a dict such as {"answer": "4"}.
    truth = _entry(row.get("reward_model"), "ground_truth")
    return {
        answer_name: answer,
        truth_name: row["ground_truth"] if truth is None else truth,
        "data_source": row.get("data_source"),
        "extra_info": row.get("extra_info") or {},
    }


def _verl_result(returned: Any) -> Row:
    """verl takes a dict's "score" or a tuple's first item. The rest may be text, such as the extracted answer."""
    if isinstance(returned, Mapping) and _is_number(returned.get("score")):
        return _result({name: value for name, value in returned.items() if _is_number(value)}, ("score",))
    return _result(returned[0] if isinstance(returned, tuple | list) and returned else returned)


def _reads_messages(code: Any) -> bool:
    constants = getattr(code, "co_consts", ())
    return "content" in constants or any(map(_reads_messages, constants))


def _only(returned: Any) -> Any:
    if not hasattr(returned, "__len__") or isinstance(returned, str | Mapping) or len(returned) != 1:
        raise TypeError(f"This function must return a list with one reward for each answer, not {returned!r:.200}.")
    return returned[0]


def _is_number(value: Any) -> bool:
    # `__float__` also admits the numbers of NumPy and Decimal, and leaves out text.
    return hasattr(value, "__float__") and math.isfinite(value)


def _result(returned: Any, reward_names: tuple[str, ...] = REWARD_NAMES) -> Row:
    given = returned if isinstance(returned, Mapping) else {"reward": returned}
    if not given or not all(map(_is_number, given.values())):
        raise TypeError(f"A reward function must return a finite number, or a dict of them, not {returned!r:.200}.")
    scores = {str(name): float(value) for name, value in given.items()}
    rewards = [name for name in reward_names if name in scores][:1] or list(scores)
    return {
        "aggregate_reward_score": sum(scores[name] for name in rewards) / len(rewards),
        "metrics_list": [
            {"name": name, "value": value, "type": "Reward" if name in rewards else "Metric"}
            for name, value in scores.items()
        ],
    }
