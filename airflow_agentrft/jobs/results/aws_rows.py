"""Reads what SageMaker leaves for each row of an evaluation. None of its formats has a row id."""

from __future__ import annotations

import ast
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.storage import DataFile
from airflow_agentrft.errors import MissingScoresError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.requests.benchmarks import BENCHMARKS
from airflow_agentrft.jobs.results.rows import ScoredRow
from airflow_agentrft.jobs.results.scores import finite

_DETAILS = re.compile(r"(?P<model>(.*/)?details/.+)/[^/]+/details_(?P<task>[^/]+)_[^/_]+\.parquet")
_COLUMNS = ("example", "full_prompt", "predictions", "metrics", "specifics", "gold")
_ANSWERS_FILE = "inference_output.jsonl"
_ACCURACIES = frozenset(f"{name}_accuracy" for name in BENCHMARKS)
_TURN_SPAN = re.compile(r"turn-\d+")


def rows_in_files(files: Sequence[DataFile], s3: Any) -> list[ScoredRow]:
    """The rows among one job's output files. A file of bare answers is read only if no other has scores."""
    if details := _newest_details(files):
        chosen, read = details, _details
    elif verdicts := [file for file in files if is_verdicts_file(file)]:
        chosen, read = verdicts, _verdicts
    else:
        chosen, read = [file for file in files if file.uri.endswith(_ANSWERS_FILE)], _answers
    rows: list[ScoredRow] = []
    with storage.open_each(chosen, s3) as opened:
        for file, stream in opened:
            try:
                rows += read(file.uri, stream)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise MissingScoresError(f"{file.uri} holds rows in an unknown format: {error!r}.") from error
    return rows


def is_verdicts_file(file: DataFile) -> bool:
    return file.uri.endswith("_output.jsonl") and not file.uri.endswith(_ANSWERS_FILE)


def row_of_trace(trace: Json, success_threshold: float | None) -> ScoredRow | None:
    """One rollout of an agent. Its answer is what each turn said and each tool returned, in order."""
    spans = sorted(trace.get("spans", ()), key=lambda span: span.get("start_time") or 0)
    if (root := next((span for span in spans if span.get("name") == "trajectory"), None)) is None:
        return None
    reward = finite(_unprinted(root.get("attributes", {}).get("reward")))
    scores = {"eval/reward/mean": reward, "eval/reward/mean_within_groups": reward}
    if success_threshold is not None:
        scores["eval/reward/pass_at_1"] = None if reward is None else float(reward >= success_threshold)
    return ScoredRow(
        messages=[{"role": "user", "content": _text(_attribute(root, "Inputs").get("prompt"))}],
        answer="\n".join(filter(None, (_step(span) for span in spans if span is not root))),
        scores=scores,
    )


def _plain_turns(chat: Any) -> list[dict[str, str]]:
    """A prompt, which is text or a list of messages, as roles and text."""
    if isinstance(chat, list) and chat and all(isinstance(turn, dict) and "role" in turn for turn in chat):
        return [{"role": str(turn["role"]), "content": _text(turn.get("content"))} for turn in chat]
    return [{"role": "user", "content": _text(chat)}]


def _text(content: Any) -> str:
    """A message's content is text, or a list of blocks."""
    if isinstance(content, list):
        return "".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return "" if content is None else str(content)


def _newest_details(files: Sequence[DataFile]) -> list[DataFile]:
    """One file for each subtask. A job that SageMaker restarted has several, whose paths sort by time."""
    found = [(match, file) for file in files if (match := _DETAILS.fullmatch(file.uri))]
    if len(models := sorted({match["model"] for match, _ in found})) > 1:
        raise MissingScoresError(f"{models[0]} and {models[1]} are different evaluations. Name one job's folder.")
    return list({match["task"]: file for match, file in sorted(found, key=lambda each: each[1].uri)}.values())


def _details(uri: str, stream: IO[bytes]) -> Iterator[ScoredRow]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(io.BytesIO(stream.read()))
    # A task is named like `custom|math_zs_cot:geometry|0`, and a scorer's `custom|gen_qa_gen_qa|0`.
    subtask = re.search(r":([^|/]+)\|\d+_[^/]+$", uri)
    columns = [name for name in _COLUMNS if name in table.schema_arrow.names]
    for batch in table.iter_batches(columns=columns, use_threads=False):
        for cells in batch.to_pylist():
            specifics, example = _unprinted(cells.get("specifics")), cells.get("example")
            target = specifics.get("target") if isinstance(specifics, dict) else None
            yield ScoredRow(
                # A benchmark's full prompt holds worked examples, so only the question says which row it is.
                id=example if example and "gen_qa" not in uri.rpartition("/")[2] else "",
                messages=_prompt(cells.get("full_prompt") or example),
                answer=_text(_first(cells["predictions"])),
                ground_truth=_first(cells.get("gold")) or target,
                scores=_scores(_unprinted(cells["metrics"])),
                fields={"subtask": subtask[1]} if subtask else {},
            )


def _scores(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    own = _unprinted(metrics.get("custom_lambda_metric"))
    named = {**metrics, **own} if isinstance(own, dict) else dict(metrics)
    # Guess: the scorer's metrics are a plain dict. In case they are its whole reply, that is read too.
    named |= {entry["name"]: entry["value"] for entry in named.pop("metrics_list", None) or ()}
    scores = {str(name): finite(float(value)) for name, value in named.items() if isinstance(value, int | float)}
    for name in _ACCURACIES.intersection(scores):
        scores.setdefault("accuracy", scores[name])
    return scores


def _verdicts(uri: str, stream: IO[bytes]) -> Iterator[ScoredRow]:
    for line in _lines(stream):
        asked, results = line["inputRecord"], (line.get("automatedEvaluationResult") or {}).get("scores") or ()
        verdicts = {each["metricName"].removeprefix("Builtin."): each for each in results}
        reasons = {
            name: "\n".join(detail.get("explanation") or "" for detail in each.get("evaluatorDetails") or ())
            for name, each in verdicts.items()
        }
        yield ScoredRow(
            messages=_prompt(asked["prompt"]),
            answer=_text((line.get("modelResponses") or [{}])[0].get("response")),
            ground_truth=asked.get("referenceResponse") or None,
            scores={name: finite(each.get("result")) for name, each in verdicts.items()},
            reasons={name: reason for name, reason in reasons.items() if reason},
            fields={"category": asked["category"]} if asked.get("category") else {},
        )


def _answers(uri: str, stream: IO[bytes]) -> Iterator[ScoredRow]:
    for line in _lines(stream):
        yield ScoredRow(
            messages=_prompt(line["prompt"]),
            answer=_text(line["inference"]),
            ground_truth=line.get("gold") or None,
            scores={},
            fields={"metadata": line["metadata"]} if line.get("metadata") else {},
        )


def _lines(stream: IO[bytes]) -> Iterator[Json]:
    return (json.loads(line) for line in stream.read().splitlines() if line.strip())


def _attribute(span: Json, name: str) -> Json:
    value = _unprinted(span.get("attributes", {}).get(f"mlflow.span{name}"))
    return value if isinstance(value, dict) else {}


def _step(span: Json) -> str:
    name, outputs = str(span.get("name")), _attribute(span, "Outputs")
    if _TURN_SPAN.fullmatch(name):
        # Guess: only `thinking` was seen among a turn's outputs, so all that are text are kept.
        return "\n".join(text for text in outputs.values() if isinstance(text, str) and text)
    return f"{name}({_attribute(span, 'Inputs').get('arguments', '')}) -> {outputs.get('result', '')}"


def _prompt(value: Any) -> list[dict[str, str]]:
    printed_turns = isinstance(value, str) and value.startswith(("[{'role'", '[{"role"', "[{'content'"))
    return _plain_turns(_unprinted(value) if printed_turns else value)


def _first(cell: Any) -> Any:
    """Of a list, which may be printed. Text that is no list stays as it is."""
    values = _unprinted(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    return next(iter(values), None) if isinstance(values, list) else cell


def _unprinted(value: Any) -> Any:
    """AWS stores lists and dicts as Python prints them. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        tree = ast.parse(value, mode="eval")
        try:
            return ast.literal_eval(tree)
        except ValueError:
            return ast.literal_eval(_PrintedNumbers().visit(tree))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return value


class _PrintedNumbers(ast.NodeTransformer):
    """Turns `nan` and `np.float64(0.5)`, which Python prints but `literal_eval` refuses, into literals. Also JSON's."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        words = {"nan": float("nan"), "inf": float("inf"), "null": None, "true": True, "false": False}
        return ast.Constant(words[node.id.lower()]) if node.id.lower() in words else node

    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if len(node.args) == 1 else node
