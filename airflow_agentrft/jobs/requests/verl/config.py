"""verl's settings for a SageMaker job: the defaults, and the rules that verl would check only once it is paid for."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.verl.overrides import Setting, Settings
from airflow_agentrft.jobs.requests.verl.rules import ACTOR, DEFAULTS, ROLLOUT, Rules

log = logging.getLogger(__name__)

MODEL_PATH = "actor_rollout_ref.model.path"
LOGGER = "trainer.logger"
_GPUS = "trainer.n_gpus_per_node"
_SIZE_KEY = re.compile("batch_size|parallel_size|dynamic_bsz|nnodes|n_gpus")

#: Keys that the operator or the launch script sets, and what decides each.
_TAKEN = {
    MODEL_PATH: "model",
    "data.train_files": "training_dataset",
    "data.val_files": "validation_dataset",
    "trainer.nnodes": "instance_count",
    "trainer.default_local_dir": "s3_output_path",
}
_VERL_COUNTS = {
    **{key: DEFAULTS[key] for key in ("data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size")},
    **{
        f"{ROLLOUT}.{kind}_parallel_size": size
        for kind, size in (("tensor_model", 2), ("data", 1), ("pipeline_model", 1))
    },
}
_VERL_LENGTH, _VERL_TOKENS_PER_GPU = 512, 16384
_GPUS_BY_TYPE = {
    r"(g4dn|g5|g6|g6e|g7e)\.(2|4|8|16)?xlarge|p3\.2xlarge|p5\.4xlarge": 1,
    r"g7e\.12xlarge": 2,
    r"(g4dn|g5|g6|g6e)\.12xlarge|(g5|g6|g6e|g7e)\.24xlarge|p3\.8xlarge": 4,
    r"(g5|g6|g6e|g7e|p5|p5e|p5en|p6-b200|p6-b300)\.48xlarge|(p3dn|p4d|p4de)\.24xlarge|p3\.16xlarge": 8,
}


def _gpus_of(instance_type: str) -> int | None:
    return next((n for types, n in _GPUS_BY_TYPE.items() if re.fullmatch(rf"ml\.({types})", instance_type)), None)


def with_defaults(given: Settings, instance_type: str, instance_count: int, *, validates: bool) -> Settings:
    problems = [f"config cannot set {key}. Use {argument}." for key, argument in _TAKEN.items() if key in given]
    known = _gpus_of(instance_type)
    chosen = given[_GPUS].value if _GPUS in given else known
    if chosen is None:
        problems.append(f"The number of GPUs of {instance_type} is not known. Check instance_type, or set {_GPUS}.")
    elif known and isinstance(chosen, int) and chosen > known:
        problems.append(f"{_GPUS} is {chosen}, but {instance_type} has {known}. Leave it out.")
    if problems:
        raise InvalidInputError(problems)

    defaults: dict[str, Any] = {
        "algorithm.adv_estimator": "grpo",
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.n": 8,
        f"{ACTOR}.use_dynamic_bsz": not any(key.startswith(f"{ACTOR}.ppo_micro_batch_size") for key in given),
        "trainer.nnodes": instance_count,
        _GPUS: chosen,
        "trainer.total_epochs": 1,
        "trainer.save_freq": 10,
        "trainer.max_actor_ckpt_to_keep": 2,
        "trainer.max_critic_ckpt_to_keep": 2,
        "trainer.test_freq": 10 if validates else -1,
        "trainer.val_before_train": validates,
    }
    # With dynamic batches, verl fails at the first sequence that is longer than a GPU's share of tokens.
    lengths = [given.get(f"data.max_{part}_length", Setting(_VERL_LENGTH)).value for part in ("prompt", "response")]
    if (longest := sum(length for length in lengths if isinstance(length, int))) > _VERL_TOKENS_PER_GPU:
        defaults[f"{ACTOR}.ppo_max_token_len_per_gpu"] = longest
    if chosen == 1:
        defaults[f"{ROLLOUT}.tensor_model_parallel_size"] = 1
    return {key: Setting(value) for key, value in defaults.items()} | given


def broken_rules(settings: Settings, composed: Mapping[str, Any] | None, instance_type: str = "") -> Iterator[str]:
    """`composed` is the whole configuration by dotted key, if there was a config folder to compose it from."""
    given = {key: setting.value for key, setting in settings.items()}
    config = {**_VERL_COUNTS, **given, **(composed or {})}
    counts = [*_VERL_COUNTS, f"{ROLLOUT}.n", _GPUS, "trainer.save_freq"]
    if composed is None:
        _warn_of_numbers_as_text(given)
        if any("${" in str(value) for key, value in given.items() if key in counts or _SIZE_KEY.search(key)):
            log.warning("The batch sizes are not checked: following their references needs verl_config_dir.")
            return
    if wrong := [key for key in counts if type(config[key]) is not int or config[key] < 1]:
        yield from (f"{key} must be a whole number above 0, not {config[key]!r}.{_why(key, config)}" for key in wrong)
        return
    yield from Rules(config, _gpus_of(instance_type)).broken()


def _why(key: str, config: Mapping[str, Any]) -> str:
    if isinstance(config[key], str):
        return " A template gives text unless the DAG has render_template_as_native_obj=True."
    return " The model is made from the last checkpoint." if key == "trainer.save_freq" else ""


def _warn_of_numbers_as_text(given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if isinstance(value, str) and re.fullmatch(r"True|False|None|-?[\d.]+(e[-+]?\d+)?", value):
            log.warning("verl gets %s as the text %r.%s", key, value, _why(key, given))
