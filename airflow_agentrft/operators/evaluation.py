"""The two evaluation operators. They store arguments; `jobs/requests/evaluation.py` turns them into requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.evaluation import (
    agent_evaluation_step_args,
    check_ahead,
    model_evaluation_step_args,
)
from airflow_agentrft.jobs.requests.lookups import resolve_model
from airflow_agentrft.jobs.requests.reuse import evaluation_label, find_reusable, label_of
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.results.output import evaluation_is_readable
from airflow_agentrft.jobs.submission.submit import Plan
from airflow_agentrft.operators.model_job import Dict, ModelJobOperator, Text
from airflow_agentrft.rendered import is_empty, text
from airflow_agentrft.runtime.evaluation_record import record_result, record_start
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet
from airflow_agentrft.runtime.scores import push_scores
from airflow_agentrft.runtime.template_fields import unless_misplaced

if TYPE_CHECKING:
    from airflow.sdk import Context

_CHECKED_AHEAD = (
    "benchmark",
    "subtasks",
    "evaluator_model",
    "builtin_metrics",
    "custom_metrics",
    "check_dataset",
    "s3_output_path",
)


class EvaluationOperator(ModelJobOperator):
    """Base of the two evaluation operators.

    :param model: A base model's id or hub ARN, or a package's ARN such as ``sft.output``.
    :param dataset: The test rows: an S3 URI, or a registered dataset's ARN.
    :param hyperparameters: Sampling settings, such as ``temperature``. An unknown name is refused. With a judge they
        apply to the judge, and the model answers with its defaults. An agent's are not nested, as in
        ``{"eval_group_size": 4}``.
    :param accept_eula: Accept the licence of a gated base model.
    :param max_runtime: Seconds or a timedelta, after which SageMaker stops the job. The default is one day.
    :param hub_name: The hub in which to look up a base model. The default is SageMaker's public hub.
    :param check_dataset: Read and check the dataset before paying for a job.
    :param reuse: If a completed job had the same model, data and settings, return its scores and start no job. That
        job must have run with ``reuse`` or ``check_dataset``.
    """

    request_fields: ClassVar[Sequence[str]] = (
        "dataset",
        "hyperparameters",
        "accept_eula",
        "max_runtime",
        "hub_name",
        "check_dataset",
        "reuse",
    )
    incidental_fields: ClassVar[Sequence[str]] = ("check_dataset", "reuse")
    template_fields: Sequence[str] = (*request_fields, *ModelJobOperator.template_fields)
    template_fields_renderers = {"hyperparameters": "json", "request_overrides": "json"}  # noqa: RUF012
    task_kind = TaskKind.JOB | TaskKind.EVALUATION
    ui_color = "#dff3e4"

    def __init__(
        self,
        *,
        dataset: Text | None = None,
        hyperparameters: Dict | None = None,
        accept_eula: bool | Text = False,
        max_runtime: float | timedelta | Text | None = None,
        hub_name: Text | None = None,
        check_dataset: bool | Text = True,
        reuse: bool | Text = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset = dataset
        self.hyperparameters = hyperparameters
        self.accept_eula = accept_eula
        self.max_runtime = max_runtime
        self.hub_name = hub_name
        self.check_dataset = check_dataset
        self.reuse = reuse

    def _planned(self, build: Callable[[AwsClients, Arguments], StepArgs]) -> Plan:
        aws, arguments = self.hook.aws, self._rendered()
        reuse = arguments.flag("reuse")
        step_args = build(aws, arguments)
        # A job is labelled also without `reuse`, so that a later task with it finds the job.
        may_read_data = (reuse or arguments.flag("check_dataset", default=True)) and not arguments.flag("plan_only")
        label = evaluation_label(aws, step_args) if may_read_data else ""
        reused = find_reusable(aws, step_args, label, evaluation_is_readable) if reuse and label else None
        return Plan(step_args, label, reused, arguments.workload)

    def _record_inputs(self, context: Context, job: Job) -> None:
        record_start(context, self.hook.aws, job, self._lifecycle.record.earlier)

    def result(self, context: Context, job: Job) -> Any:
        scores = super().result(context, job)
        push_scores(context, scores or {})
        record = self._lifecycle.record
        record_result(
            context,
            self.hook.aws,
            job,
            record.earlier,
            output_path=text("s3_output_path", self.s3_output_path),
            kms_key_id=text("kms_key_id", self.kms_key_id),
            reused=record.reused,
        )
        return scores

    @classmethod
    def preflight(cls, later: LaterTask) -> list[str]:
        if failed := [task for name in ("evaluator", "agent_env", "dataset") for task in later.failed_sources(name)]:
            return [f"It needs the result of {', '.join(failed)}, which has failed. Fix that, and clear both tasks."]
        given = {name: later.value(name) for name in _CHECKED_AHEAD if name in cls.template_fields}
        # Of these two, it is enough to know whether they are set. The scorer may still be being registered.
        for name in {"evaluator", "agent_env"}.intersection(cls.template_fields):
            try:
                given[name] = later.value(name)
            except NotKnownYet:
                given[name] = "arn:"
        with suppress(NotKnownYet):
            given["dataset"] = later.dataset()
        nova = _will_be_nova(later)

        def check() -> list[str]:
            arguments = Arguments(given | {"plan_only": True}, later.aws.region)
            check_ahead(later.aws, arguments, nova=nova)
            return list(arguments.problems)

        # Both sides of a gate take the same test, so its rows are read once.
        return later.once(("evaluation", id(later.aws), repr(sorted(given.items())), nova), check)


def _will_be_nova(later: LaterTask) -> bool | None:
    try:
        model = resolve_model(later.aws, Arguments({"model": later.model_to_come()}, later.aws.region))
    except NotKnownYet:
        return None
    return model.nova if model else None


class AgentEvaluationOperator(EvaluationOperator):
    """Score a model by running your agent on a set of tasks. It needs an MLflow app.

    Returns `{metric: number}` with the `eval/...` metrics of the job's MLflow run, such as `eval/reward/mean`. Each
    metric is also an XCom. The XCom `rows_uri` names a JSONL file with each rollout's prompt, turns and reward.

    :param agent_env: Your agent: an AgentCore runtime's ARN or id, or a Lambda function's ARN.
    :param bedrock_agentcore_qualifier: Which endpoint of the AgentCore runtime to call.
    """

    request_fields: ClassVar[Sequence[str]] = ("agent_env", "bedrock_agentcore_qualifier")
    template_fields: Sequence[str] = (*EvaluationOperator.template_fields, *request_fields)

    def __init__(
        self, *, agent_env: Text, dataset: Text, bedrock_agentcore_qualifier: Text = "DEFAULT", **kwargs: Any
    ) -> None:
        super().__init__(dataset=dataset, **kwargs)
        self.agent_env = unless_misplaced(agent_env)
        self.bedrock_agentcore_qualifier = bedrock_agentcore_qualifier

    def build(self, context: Context, earlier: list[Job]) -> Plan:
        return self._planned(agent_evaluation_step_args)


class ModelEvaluationOperator(EvaluationOperator):
    """Score a model's answers. Set exactly one of `benchmark`, `evaluator` and `evaluator_model`.

    Returns `{metric: number}`, and fails if the job left no scores. Each metric is also an XCom, such as
    ``task.output["accuracy"]``. The XCom `rows_uri` names a JSONL file with each row's prompt, answer and scores. With
    ``wait_for_completion=False``, the `JobSensor` writes that file if a gate follows it.

    :param benchmark: ``mmlu``, ``mmlu_pro``, ``bbh``, ``gpqa``, ``math``, ``strong_reject``, ``ifeval``, or for Nova
        ``mmmu``. A benchmark needs no dataset.
    :param subtasks: The parts of the benchmark to run. The default is all of them.
    :param evaluator: The reward function that scores the answers: ``prime_math``, ``prime_code`` or the ARN that
        `RegisterEvaluatorOperator` returns.
    :param evaluator_model: The Bedrock model that judges the answers. A judge takes at most 1,000 rows, and cannot
        score Nova models. The task runs one job to answer and one to judge, and a retry repeats only the failed one.
    :param builtin_metrics: What the judge scores, such as ``["Correctness", "Helpfulness"]``.
    :param custom_metrics: The S3 URI of a JSON file that defines your own metrics for the judge.
    """

    request_fields: ClassVar[Sequence[str]] = (
        "benchmark",
        "subtasks",
        "evaluator",
        "evaluator_model",
        "builtin_metrics",
        "custom_metrics",
    )
    template_fields: Sequence[str] = (*EvaluationOperator.template_fields, *request_fields)

    def __init__(
        self,
        *,
        benchmark: Text | None = None,
        subtasks: list[str] | Text | None = None,
        evaluator: Text | None = None,
        evaluator_model: Text | None = None,
        builtin_metrics: list[str] | Text | None = None,
        custom_metrics: Text | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.benchmark = benchmark
        self.subtasks = subtasks
        self.evaluator = unless_misplaced(evaluator)
        self.evaluator_model = evaluator_model
        self.builtin_metrics = builtin_metrics
        self.custom_metrics = custom_metrics

    def stages(self) -> int:
        return 1 if is_empty(self.evaluator_model) else 2

    def build(self, context: Context, earlier: list[Job]) -> Plan:
        return self._planned(partial(model_evaluation_step_args, answers=earlier[0] if earlier else None))

    def data_changed_since(self, earlier: list[Job]) -> bool:
        """Compares the labels, which are digests of the request and the data. If one is missing, assume no change."""
        then = label_of(earlier[0])
        return bool(then) and self.build(self._run_context, []).label not in ("", then)
