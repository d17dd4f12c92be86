"""SageMaker's side of a reward Lambda: the samples that it sends, and the replies that it accepts."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.evaluators.handler import Row, ground_truth, question

#: Takes an event and returns the function's reply. Raises `RewardError` if the function fails.
Invoke = Callable[[list[Row]], Any]
MakeSample = Callable[[Row, str, str], Row]

WRONG_ANSWER = "I do not know."


class RewardError(AgentRFTError):
    """A reward function raised, timed out or gave a reply that SageMaker cannot read."""

    retryable = False


@dataclass(frozen=True)
class Score:
    reward: float
    metrics: dict[str, float]
    #: The metrics that the function marked as parts of the reward.
    parts: tuple[str, ...]


def right_answer(row: Row) -> str | None:
    truth = ground_truth(row)
    return truth if truth is None or isinstance(truth, str) else json.dumps(truth, ensure_ascii=False)


def training_sample(row: Row, answer: str, sample_id: str) -> Row:
    """What RLVR sends, and Nova's evaluation too. Guess: open-weight models pass on the other fields, as Nova does."""
    reference = row["reference_answer"] if "reference_answer" in row else ground_truth(row)
    return row | {"id": sample_id, "messages": [*question(row), _turn(answer)], "reference_answer": reference}


def evaluation_sample(row: Row, answer: str, sample_id: str) -> Row:
    """What the evaluation of an open-weight model sends. AWS's guide gives one shape for each dataset format."""
    reference = {"reference_answer": {"text": right_answer(row) or ""}}
    common = row | {"id": sample_id} | reference
    if "query" in row:
        return common | {"model_response": answer}
    if isinstance(row.get("messages"), list):
        return common | {"messages": [*row["messages"], _turn(answer)]}
    if isinstance(row.get("prompt"), list) and not row.keys() & {"completion", "chosen"}:
        verl = {"prompt": [*row["prompt"], _turn(answer)], "response": answer}
        extra = row["extra_info"] if isinstance(row.get("extra_info"), dict) else {}
        if extra.get("answer") not in (None, ""):
            reference = {"reference_answer": {"text": right_answer({"response": extra["answer"]}) or ""}}
        return {"data_source": "customized"} | row | verl | {"extra_info": extra | reference}
    return common | {"completion": answer}


def reply_of(payload: bytes, *, failed: bool) -> Any:
    """Decode what Lambda's Invoke returned. `failed` is its `FunctionError`."""
    reply = json.loads(payload or b"null")
    if not failed:
        return reply
    error = reply if isinstance(reply, dict) else {"errorMessage": reply}
    frames = "".join(f"{str(frame).rstrip()}\n" for frame in error.get("stackTrace") or ())
    traceback = f"Traceback (most recent call last):\n{frames}" if frames else ""
    raise RewardError(f"{traceback}{error.get('errorType', 'Error')}: {error.get('errorMessage')}")


def scores_of(reply: Any, samples: Sequence[Row]) -> list[Score]:
    """One score for each sample, from a bare list or from one wrapped as an HTTP reply."""
    try:
        results = reply["body"] if isinstance(reply, dict) and reply["statusCode"] == 200 else reply
        results = json.loads(results) if isinstance(results, str) else results
        if isinstance(results, list) and len(results) == len(samples):
            # A verl row under evaluation has no id unless the dataset gives it one.
            if not all("id" in sample for sample in samples):
                return list(map(_score, results))
            by_id = {str(result["id"]): result for result in results}
            return [_score(by_id[str(sample["id"])]) for sample in samples]
    except (KeyError, TypeError, ValueError):
        pass
    raise RewardError(
        "The reward function must return each sample's id with a finite aggregate_reward_score, and a name, a value"
        f" and the type Reward or Metric in each entry of any metrics_list. It returned {reply!r:.500}"
    )


def _turn(answer: str) -> Row:
    return {"role": "assistant", "content": answer}


def _score(result: Row) -> Score:
    reward, metrics = _finite(result["aggregate_reward_score"]), result.get("metrics_list") or []
    if any(metric["type"] not in ("Reward", "Metric") for metric in metrics):
        raise ValueError(metrics)
    values = {str(metric["name"]): _finite(metric["value"]) for metric in metrics}
    return Score(reward, values, tuple(str(metric["name"]) for metric in metrics if metric["type"] == "Reward"))


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)
