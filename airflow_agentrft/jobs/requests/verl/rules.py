"""What verl 0.9.1 asserts about its GPUs and batches, when it starts or at its first update."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

log = logging.getLogger(__name__)

ACTOR, ROLLOUT, REFERENCE = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
_MODEL, _REWARD_MODEL = "actor_rollout_ref.model", "reward.reward_model"
_BATCH, _SAMPLES = "data.train_batch_size", f"{ROLLOUT}.n"
_MAX_VLLM_LORA_RANK = 512
#: verl's own defaults, for when there is no config folder to read them from. Other sizes are 1, and switches off.
DEFAULTS = {
    _BATCH: 1024,
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ACTOR}.ppo_max_token_len_per_gpu": 16384,
    "critic.ppo_mini_batch_size": 256,
    f"{ROLLOUT}.tensor_model_parallel_size": 2,
    f"{ROLLOUT}.temperature": 1.0,
    f"{_MODEL}.use_remove_padding": True,
    f"{_REWARD_MODEL}.n_gpus_per_node": 8,
    "distillation.n_gpus_per_node": 8,
    f"{ROLLOUT}.n_gpus_per_node": 8,
    "trainer.v1.trainer_mode": "sync",
    "trainer.v1.separate_async.parameter_sync_step": 4,
}


class Rules:
    """`config` holds settings by dotted key. `gpus_per_instance` is None for an instance type that is not known."""

    def __init__(self, config: Mapping[str, Any], gpus_per_instance: int | None) -> None:
        self._config = {**DEFAULTS, **config}
        self._per_node, self._nodes = self._size("trainer.n_gpus_per_node"), self._size("trainer.nnodes")
        self._gpus = self._per_node * self._nodes
        self._spare_gpus = None if gpus_per_instance is None else gpus_per_instance * self._nodes - self._gpus
        self._batch, self._samples = self._size(_BATCH), self._size(_SAMPLES)
        self._dynamic = bool(self._config.get(f"{ACTOR}.use_dynamic_bsz"))
        self._engine = self._config.get(f"{ACTOR}.strategy") or self._config.get("model_engine") or "fsdp"

    def broken(self) -> Iterator[str]:
        critic = self._config.get("critic.enable")
        has_critic = self._config.get("algorithm.adv_estimator") == "gae" if critic is None else critic
        yield from self._train_batch()
        for role in (ACTOR, "critic") if has_critic else (ACTOR,):
            yield from self._update(role)
        yield from self._log_probabilities()
        yield from self._rollout_engine()
        yield from self._other_gpu_pools()
        yield from self._switches()

    def _size(self, key: str, default: int = 1) -> int:
        value = self._config.get(key)
        return value if type(value) is int and value > 0 else default

    def _gpus_per_replica(self, role: str) -> int:
        """How many GPUs share one copy of the model, and so work on the same rows."""
        if self._engine == "megatron":
            kinds = ("tensor_model", "pipeline_model", "context")
            return math.prod(self._size(f"{role}.megatron.{kind}_parallel_size") for kind in kinds)
        places = (role, f"{role}.fsdp_config", f"{role}.fsdp")
        return max(self._size(f"{place}.ulysses_sequence_parallel_size") for place in places)

    def _replicas(self, role: str) -> int | None:
        """None for an engine whose layout is not known here, and for one that does not divide the GPUs."""
        replicas, left_over = divmod(self._gpus, self._gpus_per_replica(role))
        return replicas if self._engine in ("dp", "fsdp", "fsdp2", "megatron") and not left_over else None

    def _train_batch(self) -> Iterator[str]:
        rollouts, product = self._batch * self._samples, f"{_BATCH} ({self._batch}) times {_SAMPLES} ({self._samples})"
        if self._engine != "megatron":
            if rollouts % self._gpus:
                yield f"{product} must be a multiple of the {self._gpus} GPUs."
        elif not self._dynamic:
            least = (self._replicas(ACTOR) or 1) * self._size(f"{ACTOR}.ppo_micro_batch_size_per_gpu")
            if rollouts % least:
                yield f"{product} must be a multiple of {least}, which is one micro batch for each model replica."
        mode, mini = self._config["trainer.v1.trainer_mode"], self._size(f"{ACTOR}.ppo_mini_batch_size")
        if mode == "separate_async" and self._batch != mini * self._size(
            "trainer.v1.separate_async.parameter_sync_step"
        ):
            yield f"With separate_async, {_BATCH} must be parameter_sync_step times {ACTOR}.ppo_mini_batch_size."
        # In other modes, and when it refills groups, verl sets gen_batch_size to 1 itself.
        refills = ("algorithm.filter_groups.enable", "trainer.v1.sampler.sync_refill_failed_groups")
        if (
            mode == "sync"
            and not any(map(self._config.get, refills))
            and self._batch % self._size("data.gen_batch_size")
        ):
            yield f"{_BATCH} ({self._batch}) must be a multiple of data.gen_batch_size."

    def _update(self, role: str) -> Iterator[str]:
        key = f"{role}.ppo_mini_batch_size"
        mini, replicas, sharing = self._size(key), self._replicas(role), self._gpus_per_replica(role)
        if self._batch < mini:
            yield f"{_BATCH} ({self._batch}) is below {key} ({mini}). Lower the mini batch size."
        if self._gpus % sharing:
            yield f"A replica of {role} takes {sharing} GPUs, which does not divide the job's {self._gpus}."
        elif replicas and mini * self._samples % replicas:
            yield f"{key} ({mini}) times {_SAMPLES} ({self._samples}) must be a multiple of the {replicas} replicas."
            replicas = None
        if not self._config.get(f"{role}.use_dynamic_bsz", self._dynamic):
            yield from self._micro_batches(f"{role}.ppo_micro_batch_size", mini * self._samples, replicas)
            return
        longest = self._size("data.max_prompt_length") + self._size("data.max_response_length")
        if (limit := self._size(f"{role}.ppo_max_token_len_per_gpu", longest) * sharing) < longest:
            log.warning(
                "verl fails at the first sequence over %d tokens. Raise %s.ppo_max_token_len_per_gpu.", limit, role
            )

    def _log_probabilities(self) -> Iterator[str]:
        if self._config.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz", self._dynamic) != self._dynamic:
            yield f"{ROLLOUT}.log_prob_use_dynamic_bsz must equal {ACTOR}.use_dynamic_bsz. Leave it out."
        if self._dynamic:
            return
        # verl pads a batch up to whole mini batches.
        mini = self._size(f"{ACTOR}.ppo_mini_batch_size")
        rollouts = math.ceil(self._batch / mini) * mini * self._samples
        has_reference = self._config.get(f"{ACTOR}.use_kl_loss") or self._config.get("algorithm.use_kl_in_reward")
        for role in (ROLLOUT, REFERENCE) if has_reference else (ROLLOUT,):
            yield from self._micro_batches(f"{role}.log_prob_micro_batch_size", rollouts, self._replicas(ACTOR))

    def _micro_batches(self, old_key: str, rollouts: int, replicas: int | None) -> Iterator[str]:
        key = f"{old_key}_per_gpu"
        if self._config.get(key) is None:
            yield f"Without {ACTOR}.use_dynamic_bsz, verl needs {key}. Set one of the two."
        elif self._config.get(old_key) is not None:
            yield f"verl refuses {old_key} beside {key}. Remove the first."
        elif replicas and rollouts // replicas % self._size(key):
            yield f"{key} ({self._size(key)}) must divide the {rollouts // replicas} rollouts that each replica gets."

    def _rollout_engine(self) -> Iterator[str]:
        tensor, data, pipeline, experts = (
            self._size(f"{ROLLOUT}.{kind}_parallel_size")
            for kind in ("tensor_model", "data", "pipeline_model", "expert")
        )
        engine, change = tensor * data * pipeline, f"Change {ROLLOUT}.tensor_model_parallel_size."
        if self._gpus % engine:
            yield f"A rollout engine takes {engine} GPUs, which does not divide the job's {self._gpus}. {change}"
        elif engine > self._per_node and engine % self._per_node:
            yield f"A rollout engine of {engine} GPUs must take whole instances of {self._per_node}. {change}"
        if experts > 1 and experts != tensor * data and self._config.get(f"{ROLLOUT}.name") != "trtllm":
            yield f"{ROLLOUT}.expert_parallel_size must be {tensor * data}, its tensor times its data parallel size."

    def _other_gpu_pools(self) -> Iterator[str]:
        used = {
            _REWARD_MODEL: self._config.get(f"{_REWARD_MODEL}.enable_resource_pool"),
            "distillation": self._config.get("distillation.enabled"),
            ROLLOUT: self._config["trainer.v1.trainer_mode"] == "separate_async",
        }
        pools = {
            name: self._size(f"{name}.nnodes", 0) * self._size(f"{name}.n_gpus_per_node", 0)
            for name in used
            if used[name]
        }
        for name in (name for name, gpus in pools.items() if not gpus):
            yield f"{name} runs on GPUs of its own. Set {name}.nnodes and {name}.n_gpus_per_node above 0."
        if self._spare_gpus is not None and sum(pools.values()) > self._spare_gpus:
            yield (
                f"The pools for {' and '.join(pools)} take {sum(pools.values())} GPUs, and the trainer leaves "
                f"{self._spare_gpus}. Lower trainer.n_gpus_per_node."
            )

    def _switches(self) -> Iterator[str]:
        get = self._config.get
        sequence_parallel = self._engine != "megatron" and self._gpus_per_replica(ACTOR) > 1
        if sequence_parallel and not get(f"{_MODEL}.use_remove_padding"):
            yield f"Sequence parallelism needs {_MODEL}.use_remove_padding. Leave that on."
        if get(f"{ROLLOUT}.val_kwargs.do_sample") and get(f"{ROLLOUT}.temperature") == 0:
            yield f"{ROLLOUT}.val_kwargs.do_sample needs {ROLLOUT}.temperature above 0."
        rank = self._size(f"{_MODEL}.lora.rank", self._size(f"{_MODEL}.lora_rank"))
        if rank > _MAX_VLLM_LORA_RANK and get(f"{ROLLOUT}.name") == "vllm" and not get(f"{_MODEL}.lora.merge"):
            yield f"vLLM takes a LoRA rank of at most {_MAX_VLLM_LORA_RANK}, not {rank}."
        if get("algorithm.filter_groups.enable") and not get("algorithm.filter_groups.metric"):
            yield "algorithm.filter_groups needs a metric. Set algorithm.filter_groups.metric."
