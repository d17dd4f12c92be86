"""The five training operators. They store arguments; `jobs/requests/training.py` turns them into a request."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_agentrft import rendered
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.arguments import Arguments, normal_form
from airflow_agentrft.jobs.requests.reuse import find_reusable, work_label
from airflow_agentrft.jobs.requests.training import training_step_args
from airflow_agentrft.jobs.submission.submit import Plan
from airflow_agentrft.operators.model_job import Dict, ModelJobOperator, Text
from airflow_agentrft.runtime.preflight import LaterTask
from airflow_agentrft.runtime.template_fields import declared, unless_misplaced
from airflow_agentrft.stopping import StopCondition
from airflow_agentrft.techniques import technique_named

if TYPE_CHECKING:
    from airflow.sdk import Context


class TrainingOperator(ModelJobOperator):
    """Base of the five trainers. Each returns the ARN of the model package that its job made.

    :param model: A hub id, a hub ARN, or an earlier stage's package ARN such as ``sft.output``.
    :param training_dataset: An S3 URI or a registered dataset's ARN.
    :param model_package_group: Name or ARN of the existing group that receives the model.
    :param validation_dataset: An S3 URI or a registered dataset's ARN.
    :param hyperparameters: Checked against the recipe, whose defaults fill the rest.
    :param accept_eula: Accept a gated model's licence.
    :param hub_name: The hub that holds the model. The default is SageMaker's public hub.
    :param check_dataset: Check the data before paying for a job.
    :param reuse: Return the package of an earlier job with the same request and data, if there is one.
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
        training_step_args(later.aws, Arguments(given, later.aws.region), cls.technique)
        return []


class SingleTurnOperator(TrainingOperator):
    """Base of the trainers that run as serverless training jobs.

    :param training_type: ``LORA`` or ``FULL``.
    :param sequence_length: Chooses among a model's recipes, such as ``"8K"``.
    :param max_runtime: SageMaker stops the job after this long. Its default is one day.
    """

    request_fields: ClassVar[Sequence[str]] = ("training_type", "sequence_length", "max_runtime")
    template_fields: Sequence[str] = (*TrainingOperator.template_fields, *request_fields)

    def __init__(
        self,
        *,
        training_type: Text = "LORA",
        sequence_length: Text | None = None,
        max_runtime: float | timedelta | Text | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.training_type = training_type
        self.sequence_length = sequence_length
        self.max_runtime = max_runtime


class SFTOperator(SingleTurnOperator):
    """Supervised fine-tuning on prompts and their completions."""

    technique = "SFT"


class DPOOperator(SingleTurnOperator):
    """Direct preference optimisation on chosen and rejected answers."""

    technique = "DPO"


class RLVROperator(SingleTurnOperator):
    """Reinforcement learning from a reward that a program computes. Give exactly one of the two.

    :param preset_reward_function: ``gsm8k``, ``prime_code`` or ``prime_math``.
    :param custom_reward_function: A registered evaluator's ARN, as `RegisterEvaluatorOperator` returns it.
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
    """Reinforcement learning from a judge model's scores.

    :param reward_model_id: The judge's Bedrock model id.
    :param reward_prompt: A preset of the recipe, such as ``summarize``, or a registered evaluator's ARN.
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
    """Multi-turn reinforcement learning on episodes that your agent plays.

    :param agent_env: An AgentCore runtime's ARN or id, or a Lambda function's ARN.
    :param checkpoint_package_group: An existing group, other than ``model_package_group``, for each step's checkpoint.
    :param bedrock_agentcore_qualifier: The AgentCore runtime's endpoint.
    :param resume: When the task is cleared after its job failed, go on from that job's last checkpoint.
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
