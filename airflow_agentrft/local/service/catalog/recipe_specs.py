"""The hyperparameters of each family of recipes, with their defaults and ranges.

AgentRFT's on GPT-OSS are from a recorded spec. The others are from aws/sagemaker-hyperpod-recipes (June 2026), out of
which AWS builds the hub's specs. Entries that only AWS's own launcher uses, such as `namespace`, are left out.
"""

from typing import Any

from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.http.wire import Json, present

Spec = dict[str, Json]


def _rule(default: Any, low: float | None = None, high: float | None = None, *, enum: Any = None) -> Json:
    kind = {bool: "boolean", int: "integer", float: "float", str: "string", list: "array"}[type(default)]
    return present({"type": kind, "default": default, "min": low, "max": high, "enum": enum and list(enum)})


def _doubling(low: int, high: int) -> list[int]:
    return [low << shift for shift in range((high // low).bit_length())]


def _batch(default: int, largest: int) -> Spec:
    """AWS allows no batch below the recipe's default."""
    return {"global_batch_size": _rule(default, enum=_doubling(default, largest)) | {"required": True}}


def _lora(rank: int) -> Spec:
    return {"lora_rank": _rule(rank, enum=_doubling(8, 128)), "lora_alpha": _rule(2 * rank, enum=_doubling(16, 256))}


def with_defaults(spec: Spec, **defaults: Any) -> Spec:
    return spec | {name: spec[name] | {"default": default} for name, default in defaults.items()}


PLUMBING = {
    "name": _rule("local-run") | {"required": True},
    "data_path": _rule(""),
    "output_path": _rule("/opt/ml/model"),
    "mlflow_run_id": _rule(""),
}

# Open-weight models

_SPLIT = {"train_val_split_ratio": _rule(0.9, 0, 1), "validation_data_path": _rule("")}
_SUPERVISED = _SPLIT | {
    "max_epochs": _rule(5, 1, 100) | {"required": True},
    "learning_rate": _rule(1e-4, 5e-7, 1e-4) | {"required": True},
    "lr_scheduler": _rule("cosine", enum=["cosine", "constant"]),
    "lr_warmup_steps_ratio": _rule(0.1, 0, 1),
    "weight_decay": _rule(0.0, 0, 1),
    "dataset_max_len": _rule(4096, 256, 131072),
    "logging_steps": _rule(1, 1, 100),
    "gradient_clipping": _rule(True),
    "gradient_clipping_threshold": _rule(1.0, 0, 5),
    "temperature": _rule(0.6, 0, 2),
    "seed": _rule(42, 0, 2**31 - 1),
}
_SFT = _SUPERVISED | _batch(8, 1024)
_DPO = with_defaults(_SUPERVISED, max_epochs=3) | _batch(16, 128) | {"adam_beta": _rule(0.01, 0.001, 0.1)}
_ADAPTER = _lora(16) | {"lora_dropout": _rule(0.05, 0, 1), "merge_weights": _rule(True)}
_ALL_WEIGHTS = {"max_response_length": _rule(2048, 100, 200_000)}
_RL = {
    **_SPLIT,
    **_batch(128, 1024),
    "max_epochs": _rule(2, 1, 100) | {"required": True},
    "learning_rate": _rule(1e-5, 1e-7, 1e-3) | {"required": True},
    "lr_warmup_steps_ratio": _rule(0.0, 0, 1),
    "warmup_steps": _rule(-1, -1, 100),
    "min_lr": _rule(0.0, 0, 1),
    "weight_decay": _rule(0.01, 0, 1),
    "max_prompt_length": _rule(512, 512, 16384),
    # June's recipes fix this, but the SDK checks it as a hyperparameter. Guess: its range.
    "max_response_length": _rule(1024, 128, 16384),
    "rollout_n": _rule(8, enum=_doubling(1, 32)),
    "rollout_temperature": _rule(1.0, 0.01, 2),
    "temperature": _rule(0.0, 0, 2),
    "kl_loss_coef": _rule(0.001, 0, 0.1),
    "use_kl_loss": _rule(True),
    "clip_ratio": _rule(0.2, 0.1, 1.5),
    "clip_ratio_low": _rule(0.2, 0, 0.5),
    "clip_ratio_high": _rule(0.2, 0, 0.5),
}
_RLVR = _RL | {
    "preset_reward_function": _rule("", enum=["", "gsm8k", "prime_code", "prime_math"]),
    "reward_lambda_arn": _rule(""),
}
_JUDGE_PROMPTS = [
    *(f"/opt/ml/code/verl/{name}.jinja" for name in ("summarize", "cot", "evaluate", "faithfulness")),
    "bedrock/RLAIF/PandaLM/prompts/grader.jinja",
]
_RLAIF = with_defaults(_RL, max_prompt_length=4000, max_response_length=4096) | {
    "judge_model_id": _rule("bedrock/openai.gpt-oss-120b-1:0"),
    "judge_prompt_template": _rule(_JUDGE_PROMPTS[0], enum=_JUDGE_PROMPTS),
}

# Agents

_ADVANTAGES = "group_based monte_carlo group_based_per_turn rloo reinforce_pp reinforce_pp_baseline opo grpo_passk gpg"
_ROLLOUTS = {
    "temperature": _rule(1.0, 0, 2),
    "sampling_top_p": _rule(1.0, 0, 1),
    "sampling_max_tokens": _rule(4096, 512, 8192),
    "pass_k_values": _rule([1, 2, 4, 8, 16, 32]),
    "success_threshold": _rule(1.0),
    "rollout_max_concurrency": _rule(96, 32, 96),
    "rollout_timeout": _rule(600.0, 300, 86400),
    "rollout_max_retries": _rule(3, 1, 10),
}
_MTRL = _ROLLOUTS | {
    "global_batch_size": _rule(128, enum=[32, 64, 128]),
    "group_size": _rule(8, 2, 32),
    "max_steps": _rule(100, 1, 1000),
    "max_epochs": _rule(1, 1, 30),
    "val_every": _rule(10, 0, 100),
    "learning_rate": _rule(1e-5, 0, 0.01),
    "lora_rank": _rule(32, 16, 64),
    "lora_alpha": _rule(64, 16, 128),
    "advantage_method": _rule("group_based", enum=_ADVANTAGES.split()),
    "loss_fn": _rule("ppo", enum=["ppo", "importance_sampling", "cispo"]),
    "clip_low_threshold": _rule(0.8, 0, 1),
    "clip_high_threshold": _rule(1.2, 1, 10),
    "adam_beta1": _rule(0.9, 0, 0.999999),
    "adam_beta2": _rule(0.95, 0, 0.999999),
    "adam_eps": _rule(1e-8, 1e-16, 1e-2),
    "adam_weight_decay": _rule(0.0, 0, 1),
    "adam_grad_clip_norm": _rule(1.0, 0, 100),
    "max_steps_off_policy": _rule(3, 0, 10),
}
_NOVA_MTRL = with_defaults(_MTRL, group_size=4, adam_weight_decay=0.01) | {
    "global_batch_size": _rule(32, enum=_doubling(8, 64)),
    "lora_rank": _rule(32, 16, 32),
    "save_every": _rule(5, 0, 100),
    "lora_plus_lr_ratio": _rule(32.0, 1, 100),
}

# Nova

_NOVA_PATHS = {"data_s3_path": _rule(""), "output_s3_path": _rule("")}
_NOVA = _NOVA_PATHS | {
    "learning_rate": _rule(1e-5, 0, 1),
    "max_context_length": _rule(8192, 1, 131072),
    "warmup_steps": _rule(15, 0, 100),
    "min_lr": _rule(1e-6, 1e-7, 1),
    "weight_decay": _rule(0.0, 0, 1),
}
_NOVA_ADAPTER = {"lora_alpha": _rule(64, enum=range(32, 193, 32)), "learning_rate_ratio": _rule(64.0, 1, 70)}
_NOVA_2_SFT = {
    **_NOVA,
    **_batch(32, 256),
    "max_steps": _rule(100, 4, 100_000),
    "save_steps": _rule(100, 1, 100_000),
    "reasoning_enabled": _rule(True),
    "fine_tuned_model": _rule(1.0, 0, 1),
}
_NOVA_2_RLVR = _NOVA_PATHS | {
    "reward_lambda_arn": _rule(""),
    "learning_rate": _rule(1e-4, 1e-7, 1e-3),
    "global_batch_size": _rule(64, 16, 256),
    "max_steps": _rule(5, 5, 100_000),
    "save_steps": _rule(5, 0, 100_000),
    "max_length": _rule(8192, 4096, 32768),
}
_NOVA_2_RLVR_ADAPTER = {
    "global_batch_size": _rule(64, 16, 128),
    "lora_alpha": _rule(32, enum=[16, 32, 64]),
    "learning_rate_ratio": _rule(64.0, 0, 100),
}
_NOVA_1 = with_defaults(_NOVA, warmup_steps=10) | _NOVA_ADAPTER | _batch(64, 64) | {"max_epochs": _rule(2, 1, 100)}

# Evaluation

_TEXT_BENCHMARKS = [name for name, benchmark in BENCHMARKS.items() if not benchmark.multimodal]
_SCORING = {"subtask": _rule(""), "top_k": _rule(-1)}
_EVALUATION = _SCORING | {
    "task": _rule("mmlu", enum=[*_TEXT_BENCHMARKS, "gen_qa", "inference_only"]),
    "strategy": _rule("zs_cot", enum=["zs_cot", "gen_qa", "zs", "fs_cot"]),
    "evaluation_metric": _rule("", enum=["all", "deflection", "accuracy", "exact_match"]),
    "preset_reward_function": _rule("", enum=["prime_code", "prime_math"]),
    "max_new_tokens": _rule(8192),
    "max_model_len": _rule(12000),
    "temperature": _rule(0),
    "top_p": _rule(1.0) | {"type": "number"},
    "postprocessing": _rule(False),
    "aggregation": _rule("", enum=["average", "median", "max", "min", "sum"]),
}
_NOVA_EVALUATION = _SCORING | {
    **{name: _rule("") for name in ("task", "strategy", "metric")},
    "max_new_tokens": _rule(32768, 0, 32768),
    "temperature": _rule(0.0, 0, 2),
    "top_p": _rule(1.0, 0, 1),
}
_CRITERIA = """
    Correctness Completeness Faithfulness Helpfulness Coherence Relevance FollowingInstructions ProfessionalStyleAndTone
    Harmfulness Stereotyping Refusal FaithfulnessRelevance Evaluation ChainOfThought Summarization
"""

SPECS: dict[str, Spec] = {
    "open_weight_sft_lora": _SFT | _ADAPTER,
    "open_weight_sft_full": _SFT | _ALL_WEIGHTS,
    "open_weight_dpo_lora": _DPO | _ADAPTER,
    "open_weight_dpo_full": _DPO | _ALL_WEIGHTS,
    "open_weight_rlvr_lora": _RLVR | _lora(32),
    "open_weight_rlvr_full": with_defaults(_RLVR, max_epochs=1, learning_rate=1e-6),
    "open_weight_rlaif_lora": _RLAIF | _lora(32),
    "open_weight_rlaif_full": with_defaults(_RLAIF, max_epochs=1, learning_rate=1e-6),
    "open_weight_mtrl": _MTRL,
    "open_weight_evaluation": _EVALUATION,
    "judge": {"judge_model_id": _rule(""), "llmaj_metrics": _rule("Faithfulness", enum=_CRITERIA.split())},
    "agent_evaluation": with_defaults(_ROLLOUTS, temperature=0.0) | {"eval_group_size": _rule(1, 1, 128)},
    "nova_1_sft_lora": with_defaults(_NOVA_1, lora_alpha=128, learning_rate_ratio=16.0),
    "nova_1_dpo_lora": with_defaults(_NOVA_1, weight_decay=0.01, learning_rate_ratio=20.0)
    | {"adam_beta": _rule(0.1, 0.001, 0.1)},
    "nova_2_sft_lora": _NOVA_2_SFT | _NOVA_ADAPTER,
    "nova_2_sft_full": _NOVA_2_SFT,
    "nova_2_rlvr_lora": _NOVA_2_RLVR | _NOVA_2_RLVR_ADAPTER,
    "nova_2_rlvr_full": _NOVA_2_RLVR,
    "nova_2_mtrl": _NOVA_MTRL,
    "nova_evaluation": _NOVA_EVALUATION,
}
