"""Describes what a task without a job has done, from its XComs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from airflow_agentrft.datasets.check.report import Report
from airflow_agentrft.datasets.findings import count
from airflow_agentrft.datasets.prepare.report import PreparationReport
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators.hub import PLANNED
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.registry.packages import group_of, short_model
from airflow_agentrft.registry.verdict import LOOKUP_KEY

RESULT = "return_value"
#: Any task may use these keys, so they are read only from the operators below.
KEYS = (RESULT, "report", "trials", "transcripts", LOOKUP_KEY)


@dataclass(frozen=True)
class Work:
    #: One sentence, which the run's tab shows too.
    headline: str
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: ARNs, URIs and prompts, to copy.
    outputs: dict[str, str] = field(default_factory=dict)
    scores: dict[str, str] = field(default_factory=dict)


def _result(xcoms: Json, kind: Any) -> Any:
    return msgspec.convert(xcoms[RESULT], kind)


def _prepared(xcoms: Json) -> Work:
    report = PreparationReport.from_json(xcoms["report"])
    headline, *lines = report.summary() or ["Read no rows."]
    outputs = {name: split.uri for name, split in report.splits.items()}
    outputs |= {"Bad rows": report.bad_rows_uri, "Manifest": report.manifest_uri}
    return Work(headline, lines, report.warnings, {name: uri for name, uri in outputs.items() if uri})


def _validated(xcoms: Json) -> Work:
    if "report" not in xcoms:
        return Work(
            "Made no report. With plan_only, the data is not prepared, so it is not checked.",
            outputs={"Data": _result(xcoms, str)},
        )
    report = Report.from_json(xcoms["report"])
    outputs = {} if report.errors else {"To train on": report.usable_uri}
    return Work(f"Checked {report.summary()}.", warnings=report.warnings, outputs=outputs)


def _looked_up(xcoms: Json) -> Work:
    model = _result(xcoms, str)
    if msgspec.convert(xcoms.get(LOOKUP_KEY, {"package": group_of(model)}), Json)["package"]:
        return Work(f"Found {short_model(model)} in use.", outputs={"Model": model})
    return Work(f"Found no package in use, and fell back on {short_model(model)}.", outputs={"Model": model})


def _chosen(xcoms: Json) -> Work:
    model, trials = _result(xcoms, str), msgspec.convert(xcoms["trials"], list[Json])
    winner = next(trial["task"] for trial in trials if trial["model_package_arn"] == model)
    ranked = [trial for trial in trials if trial["model_package_arn"] and trial["score"] is not None]
    scores = {str(trial["task"]): "not ranked" for trial in trials}
    scores |= {str(trial["task"]): format_number(trial["score"]) for trial in ranked}
    headline = f"Chose {winner} of {count(len(trials), 'trial')}. Its model is {short_model(model)}."
    return Work(headline, outputs={"Model": model}, scores=scores)


def _registered(xcoms: Json) -> Work:
    arn = _result(xcoms, str)
    *_, name, version = arn.split("/")
    if version.startswith(PLANNED):
        return Work(f"Checked the evaluator {name}. It was not registered, since plan_only is set.")
    return Work(f"Registered the evaluator {name} as version {version}.", outputs={"Evaluator": arn})


def _searched(xcoms: Json) -> Work:
    found = _result(xcoms, Json)
    before, after = (format_number(found[key]) for key in ("starting_score", "score"))
    headline = f"The prompts went from {before} to {after} in {count(found['iterations'], 'iteration')}."
    lines = [f"It stopped: {found['stop_reason']}"] if found["stop_reason"] else []
    return Work(headline, lines, outputs=msgspec.convert(found["prompts"], dict[str, str]))


def _played(xcoms: Json) -> Work:
    scores = {name: format_number(value) for name, value in _result(xcoms, dict[str, float]).items()}
    outputs = {"Transcripts": str(xcoms["transcripts"])} if "transcripts" in xcoms else {}
    return Work("Played the sandbox's tasks, and scored them.", outputs=outputs, scores=scores)


def _wrote_tasks(xcoms: Json) -> Work:
    return Work("Listed the sandbox's tasks as a prompt dataset.", outputs={"Dataset": _result(xcoms, str)})


def _found_orphans(xcoms: Json) -> Work:
    arns = _result(xcoms, list[str])
    which = " The log says which were stopped." if arns else ""
    return Work(f"Found {count(len(arns), 'running job')} without a task.{which}", lines=arns)


def _summarised(xcoms: Json) -> Work:
    return Work(f"The run's outcome: {_result(xcoms, dict[str, object])['outcome']}. The log has the whole message.")


DEPLOYERS = ("DeleteBedrockOperator", "DeleteEndpointOperator", "DeployBedrockOperator", "DeployEndpointOperator")
#: By operator. Those without a reader store no result, or have a card of their own.
OPERATORS: dict[str | None, Callable[[Json], Work] | None] = {
    **dict.fromkeys(DEPLOYERS),
    "BestModelOperator": _chosen,
    "GEPAOperator": _searched,
    "LatestModelOperator": _looked_up,
    "PrepareDatasetOperator": _prepared,
    "PromoteModelOperator": None,
    "QualityGateOperator": None,
    "RegisterEvaluatorOperator": _registered,
    "ReviewModelOperator": None,
    "RollbackModelOperator": None,
    "RunSummaryOperator": _summarised,
    "SandboxDatasetOperator": _wrote_tasks,
    "SandboxRolloutOperator": _played,
    "SandboxSensor": None,
    "StopJobOperator": None,
    "StopOrphanedJobsOperator": _found_orphans,
    "ValidateDatasetOperator": _validated,
}
_WITHOUT_RESULT: dict[str | None, str] = {
    "SandboxSensor": "The sandbox passed its health check.",
    "StopJobOperator": "Asked SageMaker to stop the job, if one was running. The log has the job's status.",
}


def read_work(operator: str | None, state: str | None, xcoms: Json) -> Work | None:
    """None if the task has stored no result, as with `do_xcom_push=False`."""
    if state == "success" and operator in _WITHOUT_RESULT:
        return Work(_WITHOUT_RESULT[operator])
    if (read := OPERATORS.get(operator)) is None or not xcoms.keys() & {RESULT, "report"}:
        return None
    try:
        return read(xcoms)
    except (KeyError, TypeError, ValueError, OverflowError, StopIteration, msgspec.ValidationError) as error:
        raise InvalidInputError(f"It is not what {operator} stores ({error!r}).") from None
