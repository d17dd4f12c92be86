"""One record for each technique. Adding a technique takes an entry here and an operator that names it."""

from dataclasses import dataclass
from typing import Literal

from airflow_agentrft.errors import InvalidInputError

#: Which of the row checks in `datasets/` its data must pass.
RowRule = Literal["demonstration", "preference", "judged", "verifiable", "agent_task"]
#: Who scores an answer: a program, a judge model, or the user's agent.
RewardSource = Literal["program", "judge", "agent"]


@dataclass(frozen=True)
class Technique:
    name: str
    #: What the hub's recipes call it.
    hub_alias: str
    row_rule: RowRule
    #: The techniques that AWS documents as a next stage on its model.
    followed_by: frozenset[str]
    #: Hyperparameters that a recipe lists, but that the service fills from other parts of the request.
    set_by_service: frozenset[str]
    #: The kind of job that runs it, which decides the AWS API.
    job_kind: str = "TrainingJob"
    #: None if it learns from the rows alone.
    reward: RewardSource | None = None
    #: The `S3DataType` of its channels when the model is a Nova.
    nova_data_type: str = "S3Prefix"

    @property
    def multi_turn(self) -> bool:
        return self.reward == "agent"

    @property
    def purpose(self) -> str:
        """What sort of run it makes, in the words that stop conditions and quotas use."""
        return "agent" if self.multi_turn else "training"


PATH_HYPERPARAMETERS = frozenset({"data_path", "output_path", "validation_data_path"})
S3_PATH_HYPERPARAMETERS = PATH_HYPERPARAMETERS | {"data_s3_path", "output_s3_path", "validation_data_s3_path"}
_SUPERVISED = PATH_HYPERPARAMETERS | {"data_s3_path", "output_s3_path", "training_data_name", "validation_data_name"}

TECHNIQUES: list[Technique] = [
    Technique(
        name="SFT",
        hub_alias="SFT",
        row_rule="demonstration",
        followed_by=frozenset({"SFT", "DPO", "RLVR", "RLAIF", "AgentRFT"}),
        set_by_service=_SUPERVISED,
        nova_data_type="Converse",
    ),
    Technique(
        name="DPO",
        hub_alias="DPO",
        row_rule="preference",
        followed_by=frozenset({"SFT", "DPO", "RLVR", "RLAIF"}),
        set_by_service=_SUPERVISED,
        nova_data_type="Converse",
    ),
    Technique(
        name="RLAIF",
        hub_alias="RLAIF",
        row_rule="judged",
        followed_by=frozenset({"RLAIF", "DPO"}),
        set_by_service=PATH_HYPERPARAMETERS,
        reward="judge",
    ),
    Technique(
        name="RLVR",
        hub_alias="RLVR",
        row_rule="verifiable",
        followed_by=frozenset({"RLVR", "DPO"}),
        set_by_service=PATH_HYPERPARAMETERS | {"data_s3_path", "reward_lambda_arn"},
        reward="program",
    ),
    Technique(
        name="AgentRFT",
        hub_alias="MTRL",
        row_rule="agent_task",
        followed_by=frozenset({"AgentRFT"}),
        set_by_service=S3_PATH_HYPERPARAMETERS,
        job_kind="AgentRFT",
        reward="agent",
    ),
]


def technique_names() -> list[str]:
    return [technique.name for technique in TECHNIQUES]


def find_technique(name: object) -> Technique | None:
    """By its name, in any case."""
    wanted = str(name).strip().lower()
    return next((technique for technique in TECHNIQUES if technique.name.lower() == wanted), None)


def technique_named(name: object) -> Technique:
    if technique := find_technique(name):
        return technique
    raise InvalidInputError(f"technique is {name!r}. Use one of {', '.join(technique_names())}.")


def technique_of_hub_alias(alias: str) -> Technique | None:
    return next((technique for technique in TECHNIQUES if technique.hub_alias.lower() == alias.lower()), None)
