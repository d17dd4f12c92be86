"""The public hub's models and their recipes.

Those of GPT-OSS and Nova 2 Lite are as in recorded hub documents. The other models' are from
aws/sagemaker-hyperpod-recipes. Guess: their RL recipes have the sequence lengths of GPT-OSS's.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from airflow_agentrft.local.service.catalog.recipe_specs import PLUMBING, SPECS, Spec, with_defaults
from airflow_agentrft.local.service.http.wire import Json

BUCKET = "local-sagemaker-recipes"
VERSION = "1.0.0"


@dataclass(frozen=True)
class Recipe:
    name: str
    #: The hub's word: AgentRFT is `MTRL`, and an evaluation goes by its type.
    technique: str
    #: Its key in `SPECS`.
    family: str
    #: None for an evaluation.
    sequence_length: str | None = None
    #: The defaults in which it differs from its family.
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def lora(self) -> bool:
        return not self.family.endswith("_full")

    @property
    def nova(self) -> bool:
        return "nova" in self.name

    @property
    def spec(self) -> Spec:
        return with_defaults(PLUMBING | SPECS[self.family], **self.defaults)

    def entry(self) -> Json:
        uris = {
            "SmtjRecipeTemplateS3Uri": f"s3://{BUCKET}/{self.family}.yaml",
            "SmtjOverrideParamsS3Uri": f"s3://{BUCKET}/{self.name if self.defaults else self.family}.json",
        }
        if self.sequence_length is None:
            return {"Name": self.name, "Type": "Evaluation", "EvaluationType": self.technique, **uris}
        entry = {"Name": self.name, "Type": "FineTuning", "CustomizationTechnique": self.technique}
        return entry | ({"Peft": "LORA"} if self.lora else {}) | {"SequenceLength": self.sequence_length, **uris}


@dataclass(frozen=True)
class Model:
    recipes: tuple[Recipe, ...]
    gated: bool = False

    def document(self) -> Json:
        return {"GatedBucket": self.gated, "RecipeCollection": [recipe.entry() for recipe in self.recipes]}


def _open_weight(hub_id: str, supervised: str, reinforced: str, **defaults: dict[str, Any]) -> tuple[Recipe, ...]:
    """`supervised` and `reinforced` are how those recipes spell the model. `defaults` are by technique and tuning."""
    names = {
        "sft_lora": (f"llmft_{supervised}_seq4k_gpu_sft_lora", "4K"),
        "sft_full": (f"llmft_{supervised}_seq4k_gpu_sft_fft", "4K"),
        "dpo_lora": (f"llmft_{supervised}_seq4k_gpu_dpo", "4K"),
        "dpo_full": (f"llmft_{supervised}_seq4k_gpu_dpo_fft", "4K"),
        "rlvr_lora": (f"verl-grpo-rlvr-{reinforced}-lora", "16K"),
        "rlvr_full": (f"verl-grpo-rlvr-{reinforced}-fft", "8K"),
        "rlaif_lora": (f"verl-grpo-rlaif-{reinforced}-lora", "16K"),
        "rlaif_full": (f"verl-grpo-rlaif-{reinforced}-fft", "8K"),
    }
    return (
        *(
            Recipe(name, kind.partition("_")[0].upper(), f"open_weight_{kind}", length, defaults.get(kind, {}))
            for kind, (name, length) in names.items()
        ),
        Recipe(f"open-source-eval-{hub_id}-deterministic", "DeterministicEvaluation", "open_weight_evaluation"),
        Recipe(f"open-source-eval-{hub_id}-llmaj", "LLMAJEvaluation", "judge"),
    )


def _nova_evaluations(model: str, *, multimodal: bool) -> list[Recipe]:
    types = {
        "bring_your_own_dataset": "DeterministicEvaluation",
        "general_text_benchmark": "DeterministicTextBenchmark",
    }
    types |= {"general_multi_modal_benchmark": "DeterministicMultiModalBenchmark"} if multimodal else {}
    return [Recipe(f"{model}_p5_48xl_gpu_{name}_eval", kind, "nova_evaluation") for name, kind in types.items()]


_GPT_OSS, _NOVA_2 = "openai-reasoning-gpt-oss-20b", "nova-textgeneration-lite-v2"
_QWEN_3, _QWEN_2 = "huggingface-reasoning-qwen3-8b", "huggingface-llm-qwen2-5-7b-instruct"
_LLAMA = "meta-textgeneration-llama-3-2-1b-instruct"
_DEEPSEEK = {"judge_model_id": "bedrock/deepseek.v3-v1:0"}

MODELS = {
    _GPT_OSS: Model(
        (
            *_open_weight(
                _GPT_OSS,
                "gpt_oss_20b",
                "gpt-oss-20b",
                sft_lora={"lora_dropout": 0.0},
                rlaif_lora=_DEEPSEEK,
                rlaif_full=_DEEPSEEK | {"max_epochs": 2},
            ),
            Recipe("mtrl-gpt-oss-20b-lora", "MTRL", "open_weight_mtrl", "64K"),
            Recipe(f"mtrl-eval-{_GPT_OSS}", "MTRLEvaluation", "agent_evaluation"),
        )
    ),
    _QWEN_3: Model(_open_weight(_QWEN_3, "qwen3_8b", "qwen-3-8b", rlaif_lora=_DEEPSEEK, rlaif_full=_DEEPSEEK)),
    _QWEN_2: Model(_open_weight(_QWEN_2, "qwen2_5_7b", "qwen-2-dot-5-7b-instruct")),
    _LLAMA: Model(_open_weight(_LLAMA, "llama3_2_1b_instruct", "llama-3-dot-2-1b-instruct"), gated=True),
    _NOVA_2: Model(
        (
            Recipe("nova_lite_2_0_p5_gpu_lora_sft", "SFT", "nova_2_sft_lora", "32K"),
            Recipe("nova_lite_2_0_p5_gpu_sft", "SFT", "nova_2_sft_full", "32K"),
            Recipe("nova_lite_v2_smtj_p5_p5en_gpu_lora_rft", "RLVR", "nova_2_rlvr_lora", "8K"),
            Recipe("nova_lite_v2_smtj_p5_p5en_gpu_rft", "RLVR", "nova_2_rlvr_full", "8K"),
            Recipe("mtrl_nova_lite_2_0_lora", "MTRL", "nova_2_mtrl", "32K"),
            Recipe(f"mtrl-eval-{_NOVA_2}", "MTRLEvaluation", "agent_evaluation"),
            *_nova_evaluations("nova_lite_2_0", multimodal=False),
        )
    ),
    "nova-textgeneration-lite": Model(
        (
            Recipe("nova_lite_1_0_p5_p4d_gpu_lora_sft", "SFT", "nova_1_sft_lora", "32K"),
            Recipe("nova_lite_1_0_p5_p4d_gpu_lora_dpo", "DPO", "nova_1_dpo_lora", "16K"),
            *_nova_evaluations("nova_lite_1_0", multimodal=True),
        )
    ),
}


@cache
def recipe_files() -> dict[str, bytes]:
    """Every spec and template, by S3 URI."""
    files = {}
    for recipe in (recipe for model in MODELS.values() for recipe in model.recipes):
        run = "".join(f"  {name}: '{{{{{name}}}}}'\n" for name in recipe.spec if name in PLUMBING)
        training = "".join(f"  {name}: '{{{{{name}}}}}'\n" for name in recipe.spec if name not in PLUMBING)
        files[recipe.entry()["SmtjRecipeTemplateS3Uri"]] = f"run:\n{run}training_config:\n{training}".encode()
        files[recipe.entry()["SmtjOverrideParamsS3Uri"]] = json.dumps(recipe.spec).encode()
    return files
