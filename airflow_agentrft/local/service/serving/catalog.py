"""The hub's hosting configs, and the files that a package needs in order to be served.

The configs are cut down from AWS's recipes. Guess: which model has which, but for GPT-OSS.
"""

import json
from collections.abc import Mapping

from airflow_agentrft.local.service.http.wire import Json

#: The GPUs of each instance type, and the CPUs that a component on it asks for.
INSTANCES = {
    "ml.g5.12xlarge": (4, 36),
    "ml.g6.12xlarge": (4, 36),
    "ml.g6e.12xlarge": (4, 36),
    "ml.g6e.48xlarge": (8, 100),
    "ml.p5.48xlarge": (8, 100),
}
#: By a word of the hub's name for the model.
_ARCHITECTURES = {
    "gpt-oss": "GptOssForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "llama": "LlamaForCausalLM",
}
_LMI_IMAGE = "763104351884.dkr.ecr.{region}.amazonaws.com/djl-inference:0.35.0-lmi17.0.0-cu128"
_NOVA_IMAGE = "176779409107.dkr.ecr.{region}.amazonaws.com/nova-inference-repo:SM-Inference-latest"
_NO_WEIGHTS = b"The local service simulated this model. There are no weights here.\n"


def with_hosting(model: str, document: Json) -> Json:
    """A model's hub document with its hosting configs. `{region}` is left for the hub to fill in."""
    recipes = [
        each | {"HostingConfigs": _hosting_configs(model, lora=bool(each.get("Peft")))}
        if each["Type"] == "FineTuning"
        else each
        for each in document["RecipeCollection"]
    ]
    document = document | {"RecipeCollection": recipes, "HostingConfigs": _hosting_configs(model, lora=True)}
    if "nova" in model:
        return document
    cache = "jumpstart-private-cache-prod" if document.get("GatedBucket") else "jumpstart-cache-prod"
    licence = {"HostingEulaUri": "s3://jumpstart-cache-prod-{region}/eula.txt"} if document.get("GatedBucket") else {}
    return document | {"HostingArtifactUri": f"s3://{cache}-{{region}}/{model}/artifacts/v1.0.0/", **licence}


def _hosting_configs(model: str, *, lora: bool) -> list[Json]:
    if "nova" in model:
        variables = {"CONTEXT_LENGTH": "64000", "MAX_CONCURRENCY": "32"}
        return [
            {
                "InstanceType": "ml.p5.48xlarge",
                "Profile": "Default",
                "EcrAddress": _NOVA_IMAGE,
                "Environment": variables,
            }
        ]
    small = ["ml.g6e.12xlarge"] if "gpt-oss" in model else ["ml.g6.12xlarge", "ml.g5.12xlarge"]
    entries = []
    for instance in (*small, "ml.g6e.48xlarge", "ml.p5.48xlarge"):
        gpus, cpus = INSTANCES[instance]
        variables = {"OPTION_TENSOR_PARALLEL_DEGREE": str(gpus)} | ({"OPTION_ENABLE_LORA": "true"} if lora else {})
        needs = {"NumberOfAcceleratorDevicesRequired": gpus, "NumberOfCpuCoresRequired": cpus}
        entry = {"InstanceType": instance, "EcrAddress": _LMI_IMAGE, "Environment": variables}
        entries.append(entry | {"ComputeResourceRequirements": needs | {"MinMemoryRequiredInMb": 49152 * gpus}})
    return [entries[0] | {"Profile": "Default"}, *entries[1:]]


def escrow_of(prefix: str) -> str:
    """Where AWS would keep the weights of the Nova package at this prefix."""
    return f"s3://customer-escrow-local/{prefix.removeprefix('s3://')}"


def serving_files(prefix: str, model: str, saved: Mapping[str, bytes], *, lora: bool, merge: bool) -> dict[str, bytes]:
    """By S3 URI. A real adapter among the `saved` files is kept as it is, since nothing here can merge it."""
    if "nova" in model:
        manifest = {"checkpoint_s3_bucket": escrow_of(prefix).rstrip("/")}
        return {f"{prefix.removesuffix('model/')}output/manifest.json": json.dumps(manifest).encode()}
    if "adapter_config.json" in saved:
        return {f"{prefix}checkpoints/hf/{name}": content for name, content in saved.items()}
    files = {"hf/adapter_config.json": b"{}"} if lora else {}
    if merge or not lora:
        architecture = next((name for word, name in _ARCHITECTURES.items() if word in model), "UnknownForCausalLM")
        files |= {
            "hf_merged/config.json": json.dumps({"architectures": [architecture]}).encode(),
            "hf_merged/model.safetensors": _NO_WEIGHTS,
            "hf_merged/tokenizer.json": b"{}",
            "hf_merged/tokenizer_config.json": b"{}",
        }
    return {f"{prefix}checkpoints/{name}": content for name, content in files.items()}
