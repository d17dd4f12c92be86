"""What AWS sells: the name under which a job is priced, and how to find it in the Price List."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.jobs.job import EVALUATION, TRAINING_JOB, Job
from airflow_agentrft.techniques import find_technique

HOUR = "hour"
MILLION_TOKENS = "million_tokens"

#: For each kind of agent job: its name here, its component in the Price List, and the tokens that it is billed for.
_AGENT_JOBS = {
    "AgentRFT": ("AgentRFT", "MultiTurnRFT:Finetuning", ("prefill", "sample", "train")),
    "AgentRFTEvaluation": ("AgentEvaluation", "MultiTurnRFT:Evaluation", ("prefill", "sample")),
}


def token_unit(token_type: str) -> str:
    return f"million_{token_type.lower()}_tokens"


@dataclass(frozen=True)
class Product:
    #: Such as `RLVR/LORA/<hub id>`. Users give their own prices under this name.
    name: str
    #: Each set of units that makes a whole price. The usual one comes first.
    billed_by: tuple[tuple[str, ...], ...] = ((HOUR,),)
    #: The Price List attributes that it has.
    attributes: Mapping[str, str] = field(default_factory=dict)
    #: Its usage type contains the first text and ends with the second. It starts with a region code, which varies.
    usage_type: tuple[str, str] = ("", "")
    #: Some attribute of it contains the first word, in any case, and none contains the second.
    words: tuple[str, str] | None = None

    @property
    def is_listed(self) -> bool:
        return bool(self.attributes or any(self.usage_type))

    def is_listed_as(self, attributes: Mapping[str, str]) -> bool:
        """Checks what the Price List's own filters cannot."""
        text = " ".join(map(str, attributes.values())).lower()
        has_words = self.words is None or (self.words[0] in text and self.words[1] not in text)
        return has_words and attributes.get("usagetype", "").endswith(self.usage_type[1])


def hosting(instance_type: str) -> Product:
    return _instance("Hosting", "Host", instance_type)


def products_of(job: Job) -> list[tuple[Product, int]]:
    """Each product with its quantity. Only a job on several types of instance has more than one."""
    if job.instances:
        return [(_instance("Training", "Train", name), count) for name, count in job.instances.items()]
    return [(_serverless(job), 1)]


def usual_products(model: str) -> list[Product]:
    """What a first run on this hub model pays for, by each way of billing."""
    arn = f"arn:aws:sagemaker:us-east-1:aws:hub-content/SageMakerPublicHub/Model/{model}/1.0.0"
    work = {"SFT": TRAINING_JOB, "RLVR": TRAINING_JOB, EVALUATION: TRAINING_JOB, "AgentRFT": "AgentRFT"}
    lora = {"Peft": "LORA"}
    return [
        _serverless(Job("", kind, "", "Planned", technique=technique, base_model_arn=arn, training_config=lora))
        for technique, kind in work.items()
    ]


def _instance(purpose: str, usage: str, name: str) -> Product:
    return Product(f"{purpose}/{name}", attributes={"instanceName": name}, usage_type=("", f"-{usage}:{name}"))


def _serverless(job: Job) -> Product:
    arn = parse_arn(job.base_model_arn, "hub model")
    if arn is None or job.technique is None:
        return Product(job.kind)
    model = arn.path[3]
    if job.kind in _AGENT_JOBS:
        name, component, token_types = _AGENT_JOBS[job.kind]
        units = tuple(map(token_unit, token_types))
        return Product(f"{name}/{model}", (units,), {"modelname": model, "component": component})
    if job.is_evaluation:
        # Guess: AWS's recipes say that an evaluation is billed by tokens, but no source shows its entry.
        billed = ((MILLION_TOKENS,), (HOUR,))
        return Product(f"Evaluation/{model}", billed, {"modelname": model}, words=("evaluation", "multiturnrft"))
    lora = bool(job.training_config.get("Peft"))
    usage = f"ServerlessTraining:FineTuning-{job.technique}-{'LORA' if lora else 'FULLRANK'}-{model}"
    technique = find_technique(job.technique)
    billed_by = ((HOUR,),) if technique and technique.reward else ((MILLION_TOKENS,), (HOUR,))
    return Product(f"{job.technique}/{'LORA' if lora else 'FULL'}/{model}", billed_by, usage_type=(usage, usage))
