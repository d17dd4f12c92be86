"""The five training operators. They store arguments; `jobs/requests/training.py` turns them into a request."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_agentrft import rendered
from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.arguments import Arguments, normal_form
from airflow_agentrft.jobs.requests.inputs import TooFewRows
from airflow_agentrft.jobs.requests.reuse import find_reusable, work_label
from airflow_agentrft.jobs.requests.training import training_step_args
from airflow_agentrft.jobs.submission.submit import Plan
from airflow_agentrft.operators.model_job import Dict, ModelJobOperator, Text
from airflow_agentrft.runtime import reporting
from airflow_agentrft.runtime.loops import model_of_previous_round
from airflow_agentrft.runtime.preflight import LaterTask
from airflow_agentrft.runtime.task_xcoms import skipping
from airflow_agentrft.runtime.template_fields import declared, unless_misplaced
from airflow_agentrft.stopping import StopCondition
from airflow_agentrft.techniques import technique_named

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.jobs.submission.events import TryState, WaitEvent


class TrainingOperator(ModelJobOperator):
    """Base of the five trainers. Each returns the ARN of the model package that its job made.

    :param model: A base model's id or ARN in SageMaker's hub, or a package's ARN such as ``sft.output``.
    :param training_dataset: The training rows: an S3 URI, or the ARN of a registered dataset.
    :param model_package_group: The name or ARN of the group that receives the model. The group must exist.
    :param validation_dataset: The validation rows: an S3 URI, or the ARN of a registered dataset.
    :param hyperparameters: Values that replace the recipe's defaults, such as ``{"max_epochs": 2}``.
    :param accept_eula: Accept the licence of a gated base model. Not needed if ``model`` is a package.
    :param hub_name: The private hub that holds the model. By default, SageMaker's public hub.
    :param check_dataset: Check every row before paying for a job.
    :param reuse: If a completed job had the same request and the same data, return its package and start no job.
    :param from_previous_round: In a loop, only the first round starts from ``model``. Each later round trains on from
        the package that this task made in the round before.
    """

    technique: ClassVar[str]
    request_fields: ClassVar[Sequence[str]] = (
        "training_dataset",
        "validation_dataset",
        "model_package_group",
        "hyperparameters",
        "accept_eula",
        "hub_name",
        "check_dataset",
        "reuse",
        "from_previous_round",
    )
    incidental_fields: ClassVar[Sequence[str]] = ("check_dataset", "reuse")
    template_fields: Sequence[str] = (*request_fields, *ModelJobOperator.template_fields)
    template_fields_renderers = {"hyperparameters": "json", "request_overrides": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        training_dataset: Text,
        model_package_group: Text,
        validation_dataset: Text | None = None,
        hyperparameters: Dict | None = None,
        accept_eula: bool | Text = False,
        hub_name: Text | None = None,
        check_dataset: bool | Text = True,
        reuse: bool | Text = False,
        from_previous_round: bool | Text = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.training_dataset = training_dataset
        self.model_package_group = model_package_group
        self.validation_dataset = validation_dataset
        self.hyperparameters = hyperparameters
        self.accept_eula = accept_eula
        self.hub_name = hub_name
        self.check_dataset = check_dataset
        self.reuse = reuse
        self.from_previous_round = from_previous_round

    def pre_execute(self, context: Context) -> None:
        super().pre_execute(context)
        goes_on = rendered.flag("from_previous_round", self.from_previous_round)
        if goes_on and (previous := model_of_previous_round(context)):
            self.log.info("This round starts from %s, the model of the round before.", previous)
            self.model = previous

    def _describe(self, values: dict[str, Any]) -> Any:
        return [self.technique, normal_form(values)]

    def build(self, context: Context, earlier: list[Job]) -> Plan:
        aws = self.hook.aws
        arguments = self._rendered()
        reuse = arguments.flag("reuse")
        if isinstance(self.stop_when, StopCondition):  # Checked again later, but here it joins the other mistakes.
            arguments.problems += self.stop_when.problems(technique_named(self.technique).purpose)
        step_args = training_step_args(aws, arguments, self.technique)
        may_read_data = (reuse or arguments.flag("check_dataset", default=True)) and not arguments.flag("plan_only")
        label = work_label(aws, step_args) if may_read_data else ""
        reused = find_reusable(aws, step_args, label) if reuse and label else None
        return Plan(step_args, label, reused, arguments.workload)

    @classmethod
    def preflight(cls, later: LaterTask) -> list[str]:
        """Build the request without writing anything, which raises the mistakes in it and in the data."""
        later.require_final_inputs()
        given = {name: later.value(name) for name in declared(cls, "request_fields") if name != "model"}
        # The model may be a stand-in, whose licence is for the task that trains it to accept.
        given |= {"model": later.model_to_come(), "accept_eula": True, "plan_only": True}
        with suppress(TooFewRows):
            training_step_args(later.aws, Arguments(given, later.aws.region), cls.technique)
        return []


class SingleTurnOperator(TrainingOperator):
    """Base of the trainers that run as serverless training jobs.

    :param training_type: ``"LORA"`` trains an adapter, and ``"FULL"`` trains all weights.
    :param sequence_length: Chooses among a model's recipes by their length in tokens, such as ``"8K"``.
    :param max_runtime: Seconds or a timedelta after which SageMaker stops the job. By default, one day.
    :param optional: For a later stage, whose ``model`` is a package. If the rows do not fill one batch, start no job
        and return ``model``. The log, the Fine-tuning tab and the XCom ``not_trained`` say so.
    """

    request_fields: ClassVar[Sequence[str]] = ("training_type", "sequence_length", "max_runtime", "optional")
    incidental_fields: ClassVar[Sequence[str]] = ("optional",)
    template_fields: Sequence[str] = (*TrainingOperator.template_fields, *request_fields)

    def __init__(
        self,
        *,
        training_type: Text = "LORA",
        sequence_length: Text | None = None,
        max_runtime: float | timedelta | Text | None = None,
        optional: bool | Text = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.training_type = training_type
        self.sequence_length = sequence_length
        self.max_runtime = max_runtime
        self.optional = optional

    def _run(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        try:
            return super()._run(context, state, event)
        except TooFewRows as shortage:
            return self._pass_model_on(context, str(shortage))

    def _pass_model_on(self, context: Context, shortage: str) -> str:
        model = rendered.required_text("model", self.model)
        if not parse_arn(model, "package") or not self.wait_for_completion:
            raise InvalidInputError(
                f"{shortage} Add rows. optional applies only if model is a package, and wait_for_completion is on."
            )
        note = f"{shortage} No {self.technique} job was started, and the run goes on with {model}."
        if rendered.flag("plan_only", self.plan_only):
            raise skipping(context, note)
        if self._lifecycle.open_job_name:  # An earlier try's, which had other arguments.
            self._lifecycle.abandon()
        reporting.push_not_trained(context, self, model, note)
        return model


class SFTOperator(SingleTurnOperator):
    """Fine-tune a model on prompts with good answers (supervised fine-tuning).

    Returns the new model package's ARN, and pushes :ref:`the XComs of a job task <job-xcoms>`.
    """

    technique = "SFT"


class DPOOperator(SingleTurnOperator):
    """Train a model on prompts with a better and a worse answer (direct preference optimisation).

    Returns the new model package's ARN, and pushes :ref:`the XComs of a job task <job-xcoms>`.
    """

    technique = "DPO"


class RLVROperator(SingleTurnOperator):
    """Train a model by reinforcement learning, with a function that scores its answers.

    Returns the new model package's ARN, and pushes :ref:`the XComs of a job task <job-xcoms>`.

    :param preset_reward_function: One of AWS's rewards: ``"gsm8k"``, ``"prime_code"`` or ``"prime_math"``. Give either
        this or ``custom_reward_function``.
    :param custom_reward_function: The ARN of your own reward, as `RegisterEvaluatorOperator` returns it.
    """

    technique = "RLVR"
    request_fields: ClassVar[Sequence[str]] = ("preset_reward_function", "custom_reward_function")
    template_fields: Sequence[str] = (*SingleTurnOperator.template_fields, *request_fields)

    def __init__(
        self, *, preset_reward_function: Text | None = None, custom_reward_function: Text | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.preset_reward_function = unless_misplaced(preset_reward_function)
        self.custom_reward_function = unless_misplaced(custom_reward_function)


class RLAIFOperator(SingleTurnOperator):
    """Train a model by reinforcement learning, with a judge model that scores its answers.

    Returns the new model package's ARN, and pushes :ref:`the XComs of a job task <job-xcoms>`.

    :param reward_model_id: The judge's model id in Bedrock, such as ``"openai.gpt-oss-120b-1:0"``.
    :param reward_prompt: The judge's instructions: a preset such as ``"summarize"``, or the ARN that
        `RegisterEvaluatorOperator` returns for your own prompt.
    """

    technique = "RLAIF"
    request_fields: ClassVar[Sequence[str]] = ("reward_model_id", "reward_prompt")
    template_fields: Sequence[str] = (*SingleTurnOperator.template_fields, *request_fields)

    def __init__(
        self, *, reward_model_id: Text | None = None, reward_prompt: Text | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.reward_model_id = reward_model_id
        self.reward_prompt = unless_misplaced(reward_prompt)


class AgentRFTOperator(TrainingOperator):
    """Train a model by reinforcement learning on tasks that your agent attempts over several turns.

    Returns the new model package's ARN, and pushes :ref:`the XComs of a job task <job-xcoms>`. Each job writes to its
    own folder under ``s3_output_path``.

    :param agent_env: Your agent: the ARN or id of an AgentCore runtime, or the ARN of a Lambda function.
    :param checkpoint_package_group: The group that receives each step's checkpoint. It must exist, and differ from
        ``model_package_group``.
    :param bedrock_agentcore_qualifier: The endpoint of the AgentCore runtime.
    :param resume: If you clear the task after its job failed, continue from that job's last checkpoint.
    """

    technique = "AgentRFT"
    request_fields: ClassVar[Sequence[str]] = (
        "agent_env",
        "checkpoint_package_group",
        "bedrock_agentcore_qualifier",
        "resume",
    )
    incidental_fields: ClassVar[Sequence[str]] = ("resume",)
    template_fields: Sequence[str] = (*TrainingOperator.template_fields, *request_fields)

    def __init__(
        self,
        *,
        agent_env: Text,
        checkpoint_package_group: Text,
        bedrock_agentcore_qualifier: Text = "DEFAULT",
        resume: bool | Text = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.agent_env = unless_misplaced(agent_env)
        self.checkpoint_package_group = checkpoint_package_group
        self.bedrock_agentcore_qualifier = bedrock_agentcore_qualifier
        self.resume = resume

    def resumes_after_clear(self) -> bool:
        return rendered.flag("resume", self.resume)
