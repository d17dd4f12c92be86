"""Turns a recipe's hyperparameters into work that a laptop can do."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from airflow_agentrft.errors import InvalidInputError


@dataclass(frozen=True, kw_only=True)
class Scale:
    """The limits to which a rehearsal cuts each job down. The defaults suit the default model on one CPU core.

    :param max_steps: Steps in a training job.
    :param max_batch_size: Rows in an SFT or DPO step. No steps are added to make up for it, so an epoch may see only
        some of the rows.
    :param max_rollouts: Answers or episodes in one step of RLVR, RLAIF or AgentRFT.
    :param max_new_tokens: Tokens in an answer. An answer that is cut off is scored as it stands.
    :param max_length: Tokens in a training row. Longer rows are left out, and the job's log says so.
    :param max_lora_rank: The adapter's rank. `lora_alpha` shrinks in proportion. A job that starts from a package
        keeps that adapter's rank and layers.
    :param max_lora_layers: How many of the model's last layers are adapted.
    :param max_evaluation_rows: Rows of validation or test data, taken from the top.
    :param learning_rate_factor: Multiplies `learning_rate`, which is meant for hundreds of steps and would show
        nothing in a few.
    """

    max_steps: int = 24
    max_batch_size: int = 4
    max_rollouts: int = 16
    max_new_tokens: int = 12
    max_length: int = 512
    max_lora_rank: int = 8
    max_lora_layers: int = 16
    max_evaluation_rows: int = 32
    learning_rate_factor: float = 20

    def __post_init__(self) -> None:
        if wrong := [name for name, value in asdict(self).items() if not value > 0]:
            raise InvalidInputError(f"Scale: {name} must be above 0." for name in wrong)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a training job will really do. A step takes `batch_size` rows and `group_size` tries at each."""

    steps: int
    steps_per_epoch: int
    batch_size: int
    group_size: int
    learning_rate: float
    schedule: str
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    lora_rank: int
    lora_alpha: int
    lora_layers: int
    beta: float
    temperature: float
    max_new_tokens: int
    max_length: int
    seed: int

    @classmethod
    def of(cls, kind: str, settings: Mapping[str, str], rows: int, scale: Scale) -> "Plan":
        def number(*names: str, default: float) -> float:
            """Recipes differ in what they call a setting."""
            return next((float(settings[name]) for name in names if name in settings), default)

        def enabled(name: str) -> bool:
            return settings.get(name, "true").lower() == "true"

        asked_batch = int(settings["global_batch_size"])
        if rows < asked_batch:
            raise InvalidInputError(
                f"There are {rows} rows, fewer than one batch of {asked_batch}. Add rows or lower global_batch_size."
            )
        per_epoch = rows // asked_batch
        steps = int(
            min(
                scale.max_steps,
                number("max_steps", default=math.inf),
                per_epoch * number("max_epochs", default=math.inf),
            )
        )
        if kind in ("SFT", "DPO"):
            group, batch = 1, scale.max_batch_size
            beta = number("adam_beta", "beta", default=0)
        else:
            # A reward only counts relative to the others in its group, so one try alone teaches nothing.
            group = max(
                2, int(min(scale.max_rollouts, number("group_size", "rollout_n", "number_generation", default=8)))
            )
            batch = max(1, scale.max_rollouts // group)
            beta = number("kl_loss_coef", default=0) * enabled("use_kl_loss")
        asked_rank = number("lora_rank", default=scale.max_lora_rank)
        rank = int(min(asked_rank, scale.max_lora_rank))
        clip = number("gradient_clipping_threshold", "adam_grad_clip_norm", default=1)
        return cls(
            steps=steps,
            steps_per_epoch=min(per_epoch, steps),
            batch_size=min(asked_batch, batch),
            group_size=group,
            learning_rate=float(settings["learning_rate"]) * scale.learning_rate_factor,
            schedule="cosine" if settings.get("lr_scheduler") == "cosine" else "constant_with_warmup",
            # Rounded down: a warm-up's first step has a rate of 0, which a short job cannot spare.
            warmup_steps=int(steps * number("lr_warmup_steps_ratio", default=0)),
            weight_decay=number("weight_decay", "adam_weight_decay", default=0),
            max_grad_norm=clip * enabled("gradient_clipping"),
            lora_rank=rank,
            lora_alpha=max(1, round(number("lora_alpha", default=2 * asked_rank) * rank / asked_rank)),
            lora_layers=scale.max_lora_layers,
            beta=beta,
            temperature=number("rollout_temperature", "temperature", default=1),
            max_new_tokens=int(min(scale.max_new_tokens, number("max_response_length", default=math.inf))),
            max_length=int(min(scale.max_length, number("dataset_max_len", "max_length", default=math.inf))),
            seed=int(number("seed", default=42)),
        )

    def __str__(self) -> str:
        return ", ".join(
            f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in asdict(self).items()
        )
