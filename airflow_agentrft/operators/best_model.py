"""Picks the winner of a sweep."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError, MissingScoresError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.cost.accounting import CAVEAT, COST_KEY, TaskCost
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.history import evenly_spaced
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.provider_operator import ProviderOperator
from airflow_agentrft.runtime.xcom_values import MAX_CHARTED_TRIALS, Choice, JobStatus, RankedTrial
from airflow_agentrft.stopping import Point
from airflow_agentrft.stopping.direction import direction_note, usual_mode

if TYPE_CHECKING:
    from airflow.sdk import Context


@dataclass
class _Trial:
    task: str
    state: str | None
    #: Set only if the trial's task succeeded with a model.
    model_package_arn: str | None = None
    score: float | None = None
    #: Over all tries of its trainer, and of the evaluators that scored it.
    usd: float | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None
    #: These two are for the panel, and not in the XCom `trials`.
    job_arn: str | None = None
    points: list[Point] = field(default_factory=list)

    @property
    def can_win(self) -> bool:
        return bool(self.model_package_arn) and self.score is not None and math.isfinite(self.score)


@dataclass(frozen=True)
class _Instance:
    """What one instance of a job task has left in XCom."""

    name: str
    state: str | None
    status: JobStatus | None
    usd: float | None
    result: Any
    package: str | None

    @property
    def job(self) -> Job | None:
        return self.status.job if self.status else None


class BestModelOperator(ProviderOperator):
    """Pick the best model of a sweep.

    Returns the winner's package ARN. The XCom ``trials`` has each trial's score, cost and hyperparameters.

    :param trials: One task or several, mapped or not, or their outputs. Trainers are ranked by the last value of
        ``metric`` in MLflow. For evaluations, the models that they scored are ranked. After a loop, each round is a
        trial.
    :param metric: The metric to rank by.
    :param mode: ``"max"`` if higher is better, or ``"min"`` if lower is. By default, the metric's name decides.
    :param trigger_rule: The default lets the task run although some trials were skipped. With ``"all_done"``, it also
        runs if some failed.
    """

    task_kind = TaskKind.SELECTION
    template_fields: Sequence[str] = ("metric", "mode")
    ui_color = "#fff2cc"

    def __init__(
        self,
        *,
        trials: Any,
        metric: str | XComArg,
        mode: str | XComArg | None = None,
        trigger_rule: str = "none_failed_min_one_success",
        **kwargs: Any,
    ) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)
        self.metric = metric
        self.mode = mode
        given = trials if isinstance(trials, list | tuple) else [trials]
        self.trials = [getattr(each, "output", each) for each in given]
        XComArg.apply_upstream_relationship(self, self.trials)

    def execute(self, context: Context) -> str:
        metric, sign = self._direction()
        tasks = upstream.sources(self, "trials")
        evaluators = [task for task in tasks if is_kind(task, TaskKind.EVALUATION)]
        if not tasks or not all(is_kind(task, TaskKind.JOB) for task in tasks) or 0 < len(evaluators) < len(tasks):
            raise InvalidInputError("trials must be either trainers or evaluators, such as `sft` or `sft.output`.")
        trials = _scored(context, evaluators, metric) if evaluators else _trained(context, tasks, metric)
        context["ti"].xcom_push("trials", [_as_json(trial) for trial in trials])
        self.log.info("The trials:\n%s\n%s", _table(trials, metric), CAVEAT)

        survivors = [trial for trial in trials if trial.model_package_arn]
        if unscored := [trial.task for trial in survivors if trial.score is None]:
            raise MissingScoresError(
                f"There is no {metric!r} for {', '.join(unscored)}, so the best trial is not known. Check the metric's "
                "name against the log of the task that should report it."
            )
        ranked = sorted(trials, key=lambda trial: -sign * (trial.score or 0) if trial.can_win else math.inf)
        if not ranked or not (winner := ranked[0]).can_win:
            raise InvalidInputError(f"No trial left a model package with a finite {metric!r}. The log lists them all.")
        ranking = [_as_ranked(trial, place < MAX_CHARTED_TRIALS) for place, trial in enumerate(ranked)]
        choice = Choice(metric, "max" if sign > 0 else "min", bool(evaluators), ranking)
        context["ti"].xcom_push(choice.key, choice.to_json())
        self.log.info("The best is %s: %s", winner.task, winner.model_package_arn)
        return str(winner.model_package_arn)

    def _direction(self) -> tuple[str, int]:
        metric, mode = rendered.text("metric", self.metric), rendered.text("mode", self.mode)
        if metric is None:
            raise InvalidInputError("metric is empty. Name the metric to rank the trials by.")
        if (taken := mode or usual_mode(metric)) not in {"min", "max"}:
            raise InvalidInputError(f"Say whether {metric!r} should rise or fall: pass mode='max' or mode='min'.")
        self.log.info("%s", direction_note(metric, mode))
        return metric, 1 if taken == "max" else -1


def _instances(context: Context, tasks: list[upstream.Task]) -> Iterator[_Instance]:
    for each in upstream.RunReader(context).instances(*tasks, all_iterations=True) if tasks else ():
        is_evaluator, succeeded = is_kind(each.task, TaskKind.EVALUATION), each.state == "success"
        if is_evaluator and each.state == "skipped":  # Airflow would log an error for each XCom that it lacks.
            continue
        status, cost = each.pull(JobStatus.key), each.pull(COST_KEY)
        # On Airflow 3.3 a task that was cleared and then did not run keeps the XComs of its last try.
        result = each.pull() if succeeded and is_evaluator else None
        package = each.pull("output_model_package_arn") if succeeded and not is_evaluator else None
        usd = TaskCost.from_json(cost).total.usd if cost else None if status else 0.0
        yield _Instance(each.label, each.state, JobStatus.from_json(status) if status else None, usd, result, package)


def _trial(instance: _Instance) -> _Trial:
    settings = instance.job.hyperparameters if instance.job else {}
    stop_reason = instance.status.stop_reason if instance.status else None
    job_arn = instance.job.arn if instance.job else None
    return _Trial(instance.name, instance.state, instance.package, None, instance.usd, settings, stop_reason, job_arn)


def _trained(context: Context, trainers: list[upstream.Task], metric: str) -> list[_Trial]:
    trials = []
    for instance in _instances(context, trainers):
        trials.append(trial := _trial(instance))
        if (status := instance.status) is None:
            continue
        if instance.package and status.job:
            points = CustomizationHook.from_settings(asdict(status.aws)).get_metrics(status.job, [metric]).get(metric)
            if points:
                trial.score, trial.points = points[-1].value, evenly_spaced(points)
        elif curve := status.curves.get(metric):
            trial.score = curve[-1][1]
    return trials


def _scored(context: Context, evaluators: list[upstream.Task], metric: str) -> list[_Trial]:
    trainers = {each.task_id: each for task in evaluators for each in upstream.trace(task, "model", TaskKind.JOB)}
    trials = [_trial(instance) for instance in _instances(context, list(trainers.values()))]
    by_package = {trial.model_package_arn: trial for trial in trials if trial.model_package_arn}
    for trial in by_package.values():
        trial.model_package_arn = None  # Set again below, if an evaluator scored it.
    for instance in _instances(context, evaluators):
        if (job := instance.job) is None or (package := job.source_model_package_arn) is None:
            continue
        if package not in by_package:  # No trainer of this run made it.
            trials.append(
                by_package.setdefault(package, _Trial(instance.name, instance.state, usd=0.0, job_arn=job.arn))
            )
        trial = by_package[package]
        trial.usd = None if trial.usd is None or instance.usd is None else trial.usd + instance.usd
        if instance.state == "success":
            score = (instance.result or {}).get(metric)
            if score is not None and trial.score is not None:
                raise InvalidInputError(f"Two evaluators give {metric!r} for {trial.task}. Pass only one as trials.")
            trial.model_package_arn, trial.score = package, trial.score if score is None else score
    return trials


def _as_json(trial: _Trial) -> dict[str, Any]:
    row = {name: value for name, value in vars(trial).items() if name not in {"job_arn", "points"}}
    return row | ({} if math.isfinite(trial.score or 0) else {"score": None})


def _as_ranked(trial: _Trial, with_curve: bool) -> RankedTrial:
    if not trial.can_win:
        return RankedTrial(trial.task, trial.job_arn, None, None, [])
    points = trial.points if with_curve else []
    curve = [(float(point.step), point.value if math.isfinite(point.value) else None) for point in points]
    return RankedTrial(trial.task, trial.job_arn, trial.model_package_arn, trial.score, curve)


def _table(trials: list[_Trial], metric: str) -> str:
    """With a column for each hyperparameter in which the trials differ."""
    settings = [trial.hyperparameters for trial in trials if trial.hyperparameters]
    names = sorted({name for each in settings for name in each if len({str(one.get(name)) for one in settings}) > 1})
    rows = [["trial", *names, metric, "cost", "outcome"]]
    for trial in trials:
        values = [str(trial.hyperparameters.get(name, "-")) for name in names]
        score = "-" if trial.score is None else format_number(trial.score)
        outcome = f"stopped: {trial.stop_reason}" if trial.stop_reason else trial.state or "not run"
        rows.append([trial.task, *values, score, dollars(trial.usd), outcome])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
