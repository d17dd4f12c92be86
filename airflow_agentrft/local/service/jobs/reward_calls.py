"""What a job sends to a reward Lambda, and which replies it accepts.

The provider has its own reading of this protocol in `evaluators/`. The two share no code, so that a mistake in one
shows up against the other.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from airflow_agentrft.local.service.http.wire import Json

#: Takes an event and returns the function's reply. Raises `RewardFailed` if the function fails.
Invoke = Callable[[list[Json]], Any]

_MODEL_ROLES = ("assistant", "nova_assistant")


class RewardFailed(Exception):
    """The function raised, timed out, or gave a reply that a job cannot read."""


def prompt_of(row: Json) -> list[Json]:
    """The messages that the model answers."""
    asked: Any = next((row[name] for name in ("messages", "prompt", "query") if row.get(name)), [])
    turns: list[Json] = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
    system = [{"role": "system", "content": plain_text(row["system"])}] if row.get("system") else []
    if _given_reference(row) is None and (spoken := _up_to_last_answer(row.get("messages"))):
        turns = spoken
    return system + (turns[:-1] if _ends_with_answer(turns) else turns)


def reference_of(row: Json) -> Any:
    """The row's right answer, or None. In a chat, it is the last thing that the assistant said in words."""
    if (given := _given_reference(row)) is not None:
        return given
    return plain_text(_up_to_last_answer(row.get("messages"))[-1:]) or None


def _up_to_last_answer(chat: Any) -> list[Json]:
    turns = list(chat) if isinstance(chat, list) else []
    while turns and not (_ends_with_answer(turns) and plain_text(turns[-1:]).strip()):
        turns.pop()
    return turns


def _given_reference(row: Json) -> Any:
    found: list[Any] = [row.get(name) for name in ("reference_answer", "response", "chosen", "completion")]
    if isinstance(row.get("extra_info"), dict):
        found.insert(1, row["extra_info"].get("reference_answer"))
    if isinstance(row.get("reward_model"), dict):
        found.insert(0, row["reward_model"].get("ground_truth"))
    for value in found:
        if _ends_with_answer(value):
            value = plain_text(value[-1:])
        elif isinstance(value, dict) and len(value) == 1:
            value = value.get("text", value.get("answer", value))
        if value is not None and value != "":
            return value
    return None


def reference_text(row: Json) -> str:
    reference = reference_of(row)
    if reference is None:
        return ""
    return reference if isinstance(reference, str) else json.dumps(reference, ensure_ascii=False)


def plain_text(content: Any) -> str:
    """The plain text of a string, a list of content blocks, or a list of messages."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    parts = [part.get("text", part.get("content")) if isinstance(part, dict) else part for part in content]
    return "".join(map(plain_text, parts))


def training_event(row: Json, answer: str, number: int) -> Json:
    """For RLVR and for Nova's evaluation. Guess: open-weight models pass on the row's other fields, as Nova does."""
    return {
        **row,
        "id": str(number),
        "messages": [*prompt_of(row), {"role": "assistant", "content": answer}],
        "reference_answer": row.get("reference_answer", reference_of(row)),
    }


def evaluation_event(row: Json, answer: str, number: int) -> Json:
    """For the evaluation of an open-weight model. Where the answer goes depends on the dataset's format."""
    reference, turn = {"text": reference_text(row)}, {"role": "assistant", "content": answer}
    event = {**row, "id": str(number), "reference_answer": reference}
    if "query" in row:
        event["model_response"] = answer
    elif isinstance(row.get("messages"), list):
        event["messages"] = [*row["messages"], turn]
    elif isinstance(row.get("prompt"), list) and "completion" not in row and "chosen" not in row:
        # verl's format gains no id, and holds the reference in `extra_info`.
        extra = row["extra_info"] if isinstance(row.get("extra_info"), dict) else {}
        event = {"data_source": "customized", **row, "prompt": [*row["prompt"], turn], "response": answer}
        if extra.get("answer") not in (None, ""):  # AWS's guide puts it before `reward_model.ground_truth`.
            reference = {"text": reference_text({"response": extra["answer"]})}
        event["extra_info"] = {**extra, "reference_answer": reference}
    else:
        event["completion"] = answer
    return event


def read_payload(payload: bytes, *, failed: bool) -> Any:
    reply = json.loads(payload) if payload else None
    if not failed:
        return reply
    if not isinstance(reply, dict):
        raise RewardFailed(f"Error: {reply}")
    frames = [str(frame).rstrip() for frame in reply.get("stackTrace") or ()]
    heading = ["Traceback (most recent call last):"] if frames else []
    cause = f"{reply.get('errorType', 'Error')}: {reply.get('errorMessage')}"
    raise RewardFailed("\n".join([*heading, *frames, cause]))


def read_results(reply: Any, events: Sequence[Json]) -> list[tuple[float, dict[str, float]]]:
    """Each event's reward and named metrics, from a bare list or from the body of an HTTP-style reply."""
    try:
        results = reply
        if isinstance(reply, dict) and reply["statusCode"] == 200:
            results = reply["body"]
        if isinstance(results, str):
            results = json.loads(results)
        if not isinstance(results, list) or len(results) != len(events):
            raise ValueError("one result for each sample")
        if all("id" in event for event in events):
            ids = [str(result["id"]) for result in results]
            results = [results[ids.index(str(event["id"]))] for event in events]
        return [(_number(result["aggregate_reward_score"]), _metrics(result)) for result in results]
    except (KeyError, TypeError, ValueError) as error:
        raise RewardFailed(
            "The reward function must return each sample's id with a finite aggregate_reward_score, and a name, a value"
            f" and the type Reward or Metric in each entry of any metrics_list. It returned {reply!r:.500}"
        ) from error


def _metrics(result: Json) -> dict[str, float]:
    metrics = {}
    for entry in result.get("metrics_list") or ():
        if entry["type"] not in ("Reward", "Metric"):
            raise ValueError(entry)
        metrics[str(entry["name"])] = _number(entry["value"])
    return metrics


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)


def _ends_with_answer(turns: Any) -> bool:
    last = turns[-1] if isinstance(turns, list) and turns else None
    return isinstance(last, dict) and last.get("role") in _MODEL_ROLES
