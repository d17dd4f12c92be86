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
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.rendered import Problems, digest, is_empty, literal, text, whole_number
from airflow_agentrft.runtime.openlineage import keeps_result

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.evaluators.samples import PlacedRow
    from airflow_agentrft.evaluators.trial import Trial

_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_SOURCES = ("reward_function", "lambda_arn", "judge_prompt")


class RegisterEvaluatorOperator(AwsOperator):
    """Returns the ARN that ``custom_reward_function``, ``reward_prompt`` and ``evaluator`` take.

    Set one of ``reward_function``, ``lambda_arn`` and ``judge_prompt``. The same content gives the same ARN and creates
    nothing. Relative paths start from the DAG file's folder.

    :param name: The evaluator's name in SageMaker: up to 63 letters, digits and hyphens.
    :param reward_function: A function ``(row, answer)`` that returns a number, or a dict of them.
    :param lambda_role: The role under which Lambda runs ``reward_function``.
    :param source_folder: A folder of your own code and data to pack with it.
    :param requirements: Packages to install with it: a list, or a requirements file.
    :param lambda_timeout: The seconds allowed for one call, which may score a batch of answers.
    :param lambda_memory: Its memory in MB.
    :param lambda_arn: A reward Lambda that you deployed yourself.
    :param judge_prompt: Text, a file or an S3 URI. Airflow does not render it: its ``{{ }}`` belongs to the judge.
    :param s3_output_path: The prompt is stored under this prefix.
    :param kms_key_id: Encrypts the stored prompt.
    :param dataset: Rows to try it on first: an S3 object or prefix, a registered dataset's ARN, or a path.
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
        *AwsOperator.template_fields,
    )

    def __init__(
        self,
        *,
        name: Any,
        reward_function: Callable[[dict[str, Any], str], Any] | None = None,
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
            return self._register_prompt(name)
        return self._register_lambda(name) if chosen == ["lambda_arn"] else self._register_function(name)

    def _register_function(self, name: str) -> str:
        from airflow_agentrft.evaluators import functions, hub, trial
        from airflow_agentrft.evaluators.package import pack
        from airflow_agentrft.evaluators.requirements import Requirements
        from airflow_agentrft.evaluators.source import Source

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
            folder, wanted = text("source_folder", self.source_folder), literal(self.requirements)
            package = pack(
                Source.of(self.reward_function),
                Path(os.path.normpath(self._dag_folder / folder)) if folder else None,
                None if is_empty(wanted) else Requirements.of(wanted, self._dag_folder),
            )
        with problems.collect():
            rows = self._sample_rows()
        problems.raise_any()
        self.log.info("The reward's package holds: %s", ", ".join(package.listing))
        function = functions.deploy(aws, name, package, role=role, timeout=timeout, memory=memory)
        invoke = functions.invoker(aws, function)
        trial.check_loads(invoke)
        self._report(trial.try_reward(invoke, rows) if rows else None)
        return hub.register(aws, name, "RewardFunction", function.arn, function.digest)

    def _register_lambda(self, name: str) -> str:
        from airflow_agentrft.evaluators import functions, hub, trial

        aws, arn = self.hook.aws, str(text("lambda_arn", self.lambda_arn))
        check_arn("lambda_arn", arn, aws.region, "lambda")
        function, rows = functions.existing(aws, arn), self._sample_rows()
        self._report(trial.try_foreign_reward(functions.invoker(aws, function), rows) if rows else None)
        if not re.search(r":function:[^:]+:\d+$", arn):
            self.log.warning("%s is not a published version, so updating it changes what a running job calls.", arn)
        return hub.register(aws, name, "RewardFunction", arn, function.digest)

    def _register_prompt(self, name: str) -> str:
        from airflow_agentrft.evaluators import hub, prompts

        aws, output = self.hook.aws, text("s3_output_path", self.s3_output_path) or ""
        if not is_s3_uri(output):
            raise InvalidInputError("judge_prompt needs s3_output_path, an s3:// prefix that the job's role can read.")
        prompt = prompts.read_prompt(self.judge_prompt, self._dag_folder, aws)
        for warning in prompts.check_prompt(prompt, self._sample_rows()):
            self.log.warning("%s", warning)
        folder = f"{output.rstrip('/')}/evaluators/{name}"
        uri = prompts.store_prompt(aws, prompt, folder, text("kms_key_id", self.kms_key_id))
        return hub.register(aws, name, "RewardPrompt", uri, digest(uri))

    @property
    def _dag_folder(self) -> Path:
        dag = self.get_dag()
        return Path(dag.folder if dag else ".").absolute()

    def _sample_rows(self) -> list[PlacedRow]:
        from airflow_agentrft.evaluators.samples import sample_rows

        if (dataset := text("dataset", self.dataset)) is None:
            return []
        if dataset.startswith("arn:"):
            check_arn("dataset", dataset, self.hook.aws.region, "dataset")
        if (location := dataset_location(self.hook.aws, dataset)) is None:
            raise InvalidInputError(f"The files of {dataset} cannot be looked up. Give dataset as an S3 URI.")
        if is_s3_uri(location):
            return sample_rows(location, self.hook.client("s3"))
        return sample_rows(str(self._dag_folder / location), None)

    def _report(self, trial: Trial | None) -> None:
        if trial is None:
            self.log.warning("The reward was not tried on any row. Set dataset, so that a fault costs no job.")
            return
        for row in trial.rows:
            self.log.info("%s", row)
        for warning in trial.warnings:
            self.log.warning("%s", warning)
