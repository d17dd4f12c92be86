"""The hub's hosting configs: for each instance type, the image and the environment that serve a model."""

from __future__ import annotations

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.serving.packages import TrainedModel


def offered(model: TrainedModel, *, for_adapters: bool = False) -> dict[str, Json]:
    """By instance type, the default first.

    :param for_adapters: A model with no recipe takes a LoRA recipe's configs, since the hub's own load no adapters.
    """
    document = model.hub_document
    recipes = [each for each in document.get("RecipeCollection", ()) if each.get("HostingConfigs")]
    fitting = [each for each in recipes if each.get("Name") == model.recipe]
    if for_adapters and not model.recipe:
        fitting = [each for each in recipes if all(map(loads_adapters, each["HostingConfigs"]))]
    if not (entries := fitting[0]["HostingConfigs"] if fitting else document.get("HostingConfigs")):
        raise InvalidInputError(
            f"The hub has no hosting config for {model.base} with the recipe {model.recipe}, so its image and "
            "instance are unknown. Try DeployBedrockOperator."
        )
    by_instance: dict[str, Json] = {}
    for entry in sorted(entries, key=lambda entry: entry.get("Profile") != "Default"):
        by_instance.setdefault(entry["InstanceType"], entry)
    return by_instance


def entry_for(entries: dict[str, Json], instance: str) -> Json:
    """The default one, for a type that the hub does not offer."""
    return entries.get(instance) or next(iter(entries.values()))


def loads_adapters(entry: Json) -> bool:
    variables = entry.get("Environment", {})
    return "true" in {variables.get("OPTION_ENABLE_LORA"), variables.get("SM_VLLM_ENABLE_LORA")}


def without_lora(entry: Json) -> Json:
    """For merged weights, which start slowly with room set aside for adapters."""
    return entry | {"Environment": {k: v for k, v in entry.get("Environment", {}).items() if not _is_for_lora(k)}}


def needs_cuda_13(image: str) -> bool:
    return "cu130" in image.rpartition(":")[2]


def with_edits(entry: Json, container: Json, old_entry: Json) -> tuple[str, dict[str, str]]:
    """The entry's image and environment, with every way in which the live container differs from its own entry."""
    if not container:
        return entry["EcrAddress"], dict(entry.get("Environment", {}))
    live, old = container.get("Environment", {}), old_entry.get("Environment", {})
    removed = {key for key in old.keys() - live.keys() if not _is_for_lora(key)}
    variables = {key: value for key, value in entry.get("Environment", {}).items() if key not in removed}
    variables |= {key: value for key, value in live.items() if old.get(key) != value}
    image = entry["EcrAddress"] if container.get("Image") in {None, old_entry["EcrAddress"]} else container["Image"]
    return image, variables


def _is_for_lora(variable: str) -> bool:
    return "LORA" in variable or "ADAPTERS" in variable
