"""Writes an evaluation's rows in the files that AWS leaves: Parquet details, a judge's verdicts, and traces."""

import io
import json
import statistics
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.reward_calls import plain_text


@dataclass(frozen=True)
class Scored:
    """One answer, or one rollout of an agent."""

    prompt: Sequence[Json]
    answer: str
    gold: str = ""
    #: None where the judge gave no verdict, or the agent no reward. A rollout's only score is `reward`.
    scores: Mapping[str, float | None] = field(default_factory=dict)
    #: What the user's Lambda function returned.
    own_scores: Mapping[str, float] = field(default_factory=dict)
    subtask: str = ""


def means(rows: Sequence[Scored]) -> dict[str, float]:
    """Each metric's mean over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in {**row.scores, **row.own_scores}.items():
            if value is not None:
                values[name].append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}


def with_own_scores(
    rows: Sequence[Scored], own: Sequence[Mapping[str, float]]
) -> tuple[dict[str, float], list[Scored]]:
    """The totals of a user's scorer, and the rows with its scores. A row that got none counts as a failure."""
    scored = [replace(row, own_scores=each) for row, each in zip(rows, own, strict=True)]
    totals = means([replace(row, scores={}) for row in scored])
    return totals | {"byoc_failure_count": sum(not each for each in own)}, scored


def answers_file(rows: Sequence[Scored]) -> bytes:
    """Nova's form. Guess: an open-weight model's has the same fields."""
    return _jsonl([{"prompt": str(_turns(row)), "inference": row.answer, "gold": row.gold} for row in rows])


def details_files(rows: Sequence[Scored], settings: Mapping[str, str], *, tuned: bool) -> Iterator[tuple[str, bytes]]:
    """As recorded: a file for each subtask, with lists and dicts as Python prints them. Guess: Nova's are alike."""
    import pyarrow
    from pyarrow import parquet

    time = datetime.now(UTC).isoformat().replace(":", "-")
    folder = f"details/{'hf_merged' if tuned else 'base_model'}/{time}"
    for subtask in dict.fromkeys(row.subtask for row in rows):
        buffer, cells = io.BytesIO(), [_details(row) for row in rows if row.subtask == subtask]
        parquet.write_table(pyarrow.Table.from_pylist(cells), buffer)
        task = f"custom|{settings.get('task')}_{settings.get('strategy')}{subtask and ':'}{subtask}|0"
        yield f"{folder}/details_{task}_{time}.parquet", buffer.getvalue()


def verdicts_file(rows: Sequence[Scored], settings: Mapping[str, str], label: str) -> tuple[str, bytes]:
    """The URI and the content. Guess: the folders between the one that begins with `name` and the file."""

    def verdict(name: str, result: float | None) -> Json:
        said = "No verdict" if result is None else f"{name} is {result:g}"
        details = {"modelIdentifier": settings.get("judge_model_id"), "explanation": f"{said} ({label})."}
        prefix = "Builtin." if f'"{name}"' in settings.get("llmaj_metrics", "") else ""
        return {"metricName": prefix + name, "result": result, "evaluatorDetails": [details]}

    lines = [
        {
            "automatedEvaluationResult": {"scores": [verdict(*each) for each in row.scores.items()]},
            "inputRecord": {
                "prompt": "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in _turns(row)),
                "referenceResponse": row.gold,
            },
            "modelResponses": [{"response": row.answer, "modelIdentifier": "model"}],
        }
        for row in rows
    ]
    folder = f"{settings['output_path'].rstrip('/')}/{settings.get('name', 'judge')}-{uuid.uuid4().hex[:8]}"
    # Nothing promises the dataset's order, so a reader must not rely on it.
    return f"{folder}/models/model/datasets/{uuid.uuid4()}_output.jsonl", _jsonl(lines[::-1])


def trace_file(row: Scored) -> bytes:
    """A rollout's `traces.json`. Guess: the name `content`."""
    reward = row.scores.get("reward")
    root = {"reward": "" if reward is None else str(reward)}
    root["mlflow.spanInputs"] = json.dumps({"prompt": plain_text(list(row.prompt))})
    spans = {"trajectory": root, "turn-1": {"mlflow.spanOutputs": json.dumps({"thinking": "", "content": row.answer})}}
    listed = [
        {"span_id": str(uuid.uuid4()), "name": name, "start_time": number, "attributes": attributes}
        for number, (name, attributes) in enumerate(spans.items())
    ]
    return json.dumps({"spans": listed}).encode()


def _details(row: Scored) -> Json:
    own = {"custom_lambda_metric": str(dict(row.own_scores))} if row.own_scores else {}
    return {
        "example": plain_text(list(row.prompt[-1:])),
        "full_prompt": str(_turns(row)),
        "predictions": str([row.answer]),
        "metrics": str({**row.scores, **own}),
        "specifics": str({"target": row.gold}),
        "gold": [],
    }


def _turns(row: Scored) -> list[Json]:
    return [{"role": turn.get("role", "user"), "content": plain_text(turn.get("content"))} for turn in row.prompt]


def _jsonl(lines: Sequence[Json]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
