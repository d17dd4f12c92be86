"""Registers a reward function, a Lambda or a judge's prompt as an evaluator."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import literal as unrendered

from airflow_agentrft.aws.arns import check_arn
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.lookups import dataset_location, resolve_model
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.registry.known_metrics import TRIED_METRICS_KEY
from airflow_agentrft.rendered import Problems, digest, flag, is_empty, literal, text, whole_number
from airflow_agentrft.runtime.compat.task_sdk import masked_secrets
from airflow_agentrft.runtime.openlineage import keeps_result
from airflow_agentrft.runtime.planned_data import unwritten_data
from airflow_agentrft.runtime.reward_model import models_trained_on

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.evaluators.handler import ReplyForm
    from airflow_agentrft.evaluators.package import Package
    from airflow_agentrft.evaluators.protocol import Invoke
    from airflow_agentrft.evaluators.samples import PlacedRow
    from airflow_agentrft.evaluators.trial import Trial

_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_SOURCES = ("reward_function", "lambda_arn", "judge_prompt")


class RegisterEvaluatorOperator(AwsOperator):
    """Registers a reward function, a Lambda or a judge's prompt with SageMaker. See :doc:`/guides/rewards`.

    Returns the evaluator's ARN, which ``custom_reward_function``, ``reward_prompt`` and ``evaluator`` take. The same
    content always gives the same ARN.

    Set one of ``reward_function``, ``lambda_arn`` and ``judge_prompt``. Relative paths start in the DAG file's folder.

    :param name: The evaluator's name in SageMaker: up to 63 letters, digits and hyphens.
    :param reward_function: A function ``(row, answer)`` that returns a number or a dict of numbers.
        ``row["ground_truth"]`` comes from ``reward_model.ground_truth``, ``reference_answer``, ``response``,
        ``chosen``, ``completion`` or a chat's last assistant text. It may also be a reward for verl, with
        ``solution_str``, ``model_output`` or ``predict_str``, their plurals, or ``completion, test_cases``. That
        returns a number, a tuple that starts with one, or a dict with ``score``. Or it may be a reward for TRL, with
        ``completions``. That gets lists of one item, and the truth as ``solution``, ``answer`` or ``ground_truth``.
    :param lambda_role: The role under which Lambda runs ``reward_function``.
    :param source_folder: A folder of your own code and data to pack with the function, of up to 250 MiB.
    :param requirements: Packages to install with the function: a list, or a requirements file.
    :param lambda_timeout: The seconds allowed for one call, which may score a batch of answers.
    :param lambda_memory: The Lambda function's memory, in MB.
    :param model: The base model that will train on the reward, since Nova and open-weight models need different
        replies. By default it is the model of the ``RLVROperator`` that uses this task, or else an open-weight one.
    :param repeatable: Whether the same answer always gets the same score. If so, the task fails unless Lambda and the
        worker give the same scores. Set it to False for a reward that is random or calls a model.
    :param lambda_arn: A reward Lambda that you deployed yourself. The task publishes its current code as a version, or
        takes the version that an alias points to.
    :param judge_prompt: A judge's prompt: text, a file or an S3 URI. Airflow does not render it, because SageMaker
        fills in its ``{{ }}``. It can still be another task's output.
    :param s3_output_path: The S3 prefix under which the prompt is stored.
    :param kms_key_id: The KMS key that encrypts the stored prompt.
    :param dataset: Rows to try the evaluator on first: an S3 object or prefix, a registered dataset's ARN, or a path.
    :param plan_only: Make the checks, but create nothing. Only other ``plan_only`` tasks accept the ARN it returns.
    """

    template_fields: Sequence[str] = (
        "name",
        "lambda_role",
        "source_folder",
        "requirements",
        "lambda_timeout",
        "lambda_memory",
        "lambda_arn",
        "judge_prompt",
        "s3_output_path",
        "kms_key_id",
        "dataset",
        "model",
        "repeatable",
        "plan_only",
        *AwsOperator.template_fields,
    )

    def __init__(
        self,
        *,
        name: Any,
        reward_function: Callable[..., Any] | None = None,
        lambda_role: Any = None,
        source_folder: Any = None,
        requirements: Any = None,
        lambda_timeout: Any = 60,
        lambda_memory: Any = 512,
        lambda_arn: Any = None,
        judge_prompt: Any = None,
        s3_output_path: Any = None,
        kms_key_id: Any = None,
        dataset: Any = None,
        model: Any = None,
        repeatable: bool | str = True,
        plan_only: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.reward_function = reward_function
        self.lambda_role = lambda_role
        self.source_folder = source_folder
        self.requirements = requirements
        self.lambda_timeout = lambda_timeout
        self.lambda_memory = lambda_memory
        self.lambda_arn = lambda_arn
        # It is a template field only so that it can be another task's output.
        self.judge_prompt = unrendered(judge_prompt) if isinstance(judge_prompt, str) else judge_prompt
        self.s3_output_path = s3_output_path
        self.kms_key_id = kms_key_id
        self.dataset = dataset
        self.model = model
        self.repeatable = repeatable
        self.plan_only = plan_only

    @keeps_result
    def execute(self, context: Context) -> str:
        problems, name = Problems(), text("name", self.name) or ""
        if not _NAME.fullmatch(name):
            problems.append(f"name must be up to 63 letters, digits and inner hyphens, not {name!r}.")
        chosen = [source for source in _SOURCES if not is_empty(getattr(self, source))]
        if len(chosen) != 1:
            problems.append(
                f"Set exactly one of {', '.join(_SOURCES)}. This task has {' and '.join(chosen) or 'none'}."
            )
        if "reward_function" not in chosen:
            unused = [one for one in ("source_folder", "requirements") if not is_empty(getattr(self, one))]
            problems += [f"{one} has no effect without reward_function. Remove it." for one in unused]
        problems.raise_any()
        if chosen == ["judge_prompt"]:
            return self._register_prompt(name, context)
        return (
            self._register_lambda(name, context) if chosen == ["lambda_arn"] else self._register_function(name, context)
        )

    def _register_function(self, name: str, context: Context) -> str:
        from airflow_agentrft.evaluators import functions, hub, trial

        aws, problems = self.hook.aws, Problems()
        with problems.collect():
            if (role := text("lambda_role", self.lambda_role) or "") == "":
                raise InvalidInputError("reward_function needs lambda_role, a role that trusts lambda.amazonaws.com.")
            check_arn("lambda_role", role, aws.region, "role")
        with problems.collect():
            timeout = whole_number("lambda_timeout", self.lambda_timeout, 1, 900)
        with problems.collect():
            memory = whole_number("lambda_memory", self.lambda_memory, 128, 10240)
        with problems.collect():
            package = self._pack(self._reply_form(context))
        with problems.collect():
            rows = self._sample_rows(context)
        with problems.collect():
            repeatable = flag("repeatable", self.repeatable, True)
        problems.raise_any()
        if repeatable and package.missing_variables:
            raise InvalidInputError(
                f"The reward reads the environment variable {', '.join(package.missing_variables)}, which is set here"
                " but not in Lambda. Read it into a constant at the top of the DAG file, and define the function there:"
                " the constant's value is then packed."
            )
        self.log.info("The reward's package holds: %s", ", ".join(package.listing))
        settings: dict[str, Any] = {"role": role, "timeout": timeout, "memory": memory}
        if self._plans:
            from airflow_agentrft.runtime.needs.plan import check_plan

            check_plan(context, skips=False)
            package.as_zip()  # Finds a requirement that cannot be installed, or a zip that is too large.
            return hub.planned(aws, name, functions.content_of(package, **settings))
        function = functions.deploy(aws, name, package, **settings)
        invoke = functions.invoker(aws, function)
        trial.check_loads(invoke)
        self._try(context, invoke, rows, compare=repeatable)
        return hub.register(aws, name, "RewardFunction", function.arn, function.digest)

    def _pack(self, form: ReplyForm) -> Package:
        from airflow_agentrft.evaluators.package import pack
        from airflow_agentrft.evaluators.requirements import Requirements
        from airflow_agentrft.evaluators.source import Source

        folder, wanted, dag = text("source_folder", self.source_folder), literal(self.requirements), self.get_dag()
        return pack(
            Source.of(self.reward_function),
            Path(os.path.normpath(self._dag_folder / folder)) if folder else None,
            None if is_empty(wanted) else Requirements.of(wanted, self._dag_folder),
            form=form,
            dag_file=Path(dag.fileloc).absolute() if dag else None,
            masked=masked_secrets(),
        )

    def _reply_form(self, context: Context) -> ReplyForm:
        models = models_trained_on(context) if "task" in context else []
        is_nova = {model: self._is_nova(model) for model in filter(None, models or [text("model", self.model) or ""])}
        if len(set(is_nova.values())) > 1:
            raise InvalidInputError(
                f"Both Nova and open-weight models train on this reward ({', '.join(is_nova)}), and they need different"
                " replies. Register it in two tasks, one for each kind."
            )
        return "list" if any(is_nova.values()) else "http"

    def _is_nova(self, model: str) -> bool:
        if not model.startswith("arn:") or "hub-content/" in model:
            return "nova" in model.lower()
        arguments = Arguments({"model": model}, self.hook.aws.region)
        found = resolve_model(self.hook.aws, arguments)
        arguments.problems.raise_any()
        return bool(found and found.nova)

    def _try(self, context: Context, invoke: Invoke, rows: list[PlacedRow], *, compare: bool) -> None:
        from airflow_agentrft.evaluators import trial

        comparison = trial.Comparison(invoke, self.reward_function) if compare and self.reward_function else None
        if comparison and not rows:
            comparison.on_made_up_rows()
        self._report(context, trial.try_reward(comparison or invoke, rows) if rows else None)
        for warning in comparison.warnings if comparison else ():
            self.log.warning("%s", warning)

    def _register_lambda(self, name: str, context: Context) -> str:
        from airflow_agentrft.evaluators import functions, hub, trial

        aws, arn = self.hook.aws, str(text("lambda_arn", self.lambda_arn))
        check_arn("lambda_arn", arn, aws.region, "lambda")
        rows = self._sample_rows(context)
        if self._plans:
            return hub.planned(aws, name, functions.existing(aws, arn).digest)
        function = functions.pinned(aws, arn)
        self._report(context, trial.try_foreign_reward(functions.invoker(aws, function), rows) if rows else None)
        return hub.register(aws, name, "RewardFunction", function.arn, function.digest)

    def _register_prompt(self, name: str, context: Context) -> str:
        from airflow_agentrft.evaluators import hub, prompts

        aws, output = self.hook.aws, text("s3_output_path", self.s3_output_path) or ""
        if not is_s3_uri(output):
            raise InvalidInputError("judge_prompt needs s3_output_path, an s3:// prefix that the job's role can read.")
        prompt = prompts.read_prompt(self.judge_prompt, self._dag_folder, aws)
        for warning in prompts.check_prompt(prompt, self._sample_rows(context)):
            self.log.warning("%s", warning)
        if self._plans:
            return hub.planned(aws, name, digest(prompt))
        folder = f"{output.rstrip('/')}/evaluators/{name}"
        uri = prompts.store_prompt(aws, prompt, folder, text("kms_key_id", self.kms_key_id))
        return hub.register(aws, name, "RewardPrompt", uri, digest(uri))

    @property
    def _plans(self) -> bool:
        return flag("plan_only", self.plan_only)

    @property
    def _dag_folder(self) -> Path:
        dag = self.get_dag()
        return Path(dag.folder if dag else ".").absolute()

    def _sample_rows(self, context: Context) -> list[PlacedRow]:
        from airflow_agentrft.evaluators.samples import sample_rows

        if (dataset := text("dataset", self.dataset)) is None:
            return []
        if self._plans and dataset in unwritten_data(context):
            return []
        if dataset.startswith("arn:"):
            check_arn("dataset", dataset, self.hook.aws.region, "dataset")
        if (location := dataset_location(self.hook.aws, dataset)) is None:
            raise InvalidInputError(f"The files of {dataset} cannot be looked up. Give dataset as an S3 URI.")
        if is_s3_uri(location):
            return sample_rows(location, self.hook.client("s3"))
        return sample_rows(str(self._dag_folder / location), None)

    def _report(self, context: Context, trial: Trial | None) -> None:
        if trial is None:
            self.log.warning("The reward was not tried on any row. Set dataset, so that a bug does not waste a job.")
            return
        if "ti" in context:
            context["ti"].xcom_push(TRIED_METRICS_KEY, sorted(trial.metrics))
        for row in trial.rows:
            self.log.info("%s", row)
        for warning in trial.warnings:
            self.log.warning("%s", warning)
