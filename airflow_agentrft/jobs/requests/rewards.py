"""How a job names its reward: as hyperparameters, or as a registered evaluator."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from airflow_agentrft import rendered
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.evaluators import holds_function, reference_of, register_first, resolve_evaluator
from airflow_agentrft.jobs.requests.lookups import REGIONS, Model, must_exist, unless_denied
from airflow_agentrft.jobs.requests.recipes import Recipe
from airflow_agentrft.techniques import Technique

_PRESET = "preset_reward_function"
_TEMPLATE = "judge_prompt_template"
_JUDGE = "judge_model_id"
#: A Lambda that RegisterEvaluatorOperator made. Those of release 0.2 name no form, and all replied with a list.
_OUR_LAMBDA = re.compile(r":function:SageMaker-reward-[\w-]+-[0-9a-f]{16}(?:-(list|http))?(:|$)")
#: The judges that the SageMaker SDK allows for RLAIF, and where.
RLAIF_JUDGES = {
    "openai.gpt-oss-120b-1:0": REGIONS,
    "openai.gpt-oss-20b-1:0": REGIONS,
    "qwen.qwen3-32b-v1:0": REGIONS,
    "qwen.qwen3-coder-30b-a3b-v1:0": REGIONS,
    "qwen.qwen3-coder-480b-a35b-v1:0": ("us-west-2", "ap-northeast-1"),
    "qwen.qwen3-235b-a22b-2507-v1:0": ("us-west-2", "ap-northeast-1"),
}


@dataclass(frozen=True)
class Reward:
    hyperparameters: dict[str, str] = field(default_factory=dict)
    evaluator_arn: str | None = None
    #: A hyperparameter whose default would name a second reward beside the evaluator, and so is left out.
    displaces: str | None = None


def resolve_reward(aws: AwsClients, technique: Technique, arguments: Arguments, recipe: Recipe, model: Model) -> Reward:
    if technique.reward != "program":
        return _judged(aws, arguments, recipe) if technique.reward == "judge" else Reward()
    reward = _verifiable(aws, technique, arguments, recipe)
    if reward.evaluator_arn and model.hub_id and not arguments.problems:
        _check_reply_form(aws, arguments, reward.evaluator_arn, model)
    return reward


def _check_reply_form(aws: AwsClients, arguments: Arguments, evaluator_arn: str, model: Model) -> None:
    """Nova's training reads only a bare list of results, and open-weight training only an HTTP reply."""
    ours = None
    # An evaluator that was only planned does not exist yet, so there is nothing to check.
    with unless_denied("the check of the reward's reply"), suppress(InvalidInputError), must_exist(evaluator_arn):
        ours = _OUR_LAMBDA.search(reference_of(aws, evaluator_arn) or "")
    if ours and (ours[1] == "http") == model.nova:
        arguments.problems.append(
            f"custom_reward_function replies in the form for {'open-weight models' if model.nova else 'Nova'}, which"
            f" the training of {model.hub_id} cannot read. Use an evaluator that was made for this model, or"
            f" register it again with RegisterEvaluatorOperator(model={model.hub_id!r})."
        )


def _refuse_other_value(arguments: Arguments, argument: str, name: str, spelling: Callable[[str], str]) -> None:
    """For an argument that sets the hyperparameter `name`."""
    ours, theirs = arguments.text(argument), str(arguments.mapping("hyperparameters").get(name) or "").strip()
    if ours and theirs and spelling(ours) != spelling(theirs):
        arguments.problems.append(
            f"{argument} is {ours[:200]!r}, but the hyperparameter {name} is {theirs!r}. Remove one of the two."
        )


def _verifiable(aws: AwsClients, technique: Technique, arguments: Arguments, recipe: Recipe) -> Reward:
    if holds_function(arguments, _PRESET, "custom_reward_function"):
        return Reward()
    _refuse_other_value(arguments, _PRESET, _PRESET, str)
    among_others = rendered.text(f"hyperparameters: {_PRESET}", arguments.mapping("hyperparameters").get(_PRESET))
    preset, custom = arguments.text(_PRESET) or among_others, arguments.text("custom_reward_function")
    if bool(preset) == bool(custom):
        other = f"the hyperparameter {_PRESET}" if among_others else _PRESET
        arguments.problems.append(
            f"{technique.name} needs exactly one reward, and this task has "
            + (
                f"two: custom_reward_function and {other}. Remove one of the two."
                if preset
                else f"none. Set either {_PRESET} (gsm8k, prime_code or prime_math) or custom_reward_function."
            )
        )
        return Reward()
    if custom:
        return Reward(evaluator_arn=resolve_evaluator(aws, arguments, "custom_reward_function", "RewardFunction"))
    if recipe.spec is not None and _PRESET not in recipe.spec:
        arguments.problems.append(
            "This model's recipe has no preset rewards. Set custom_reward_function to a registered evaluator's ARN."
        )
        return Reward()
    return Reward({_PRESET: str(preset)})


def _judge(arguments: Arguments, recipe: Recipe) -> dict[str, str]:
    if (judge := arguments.text("reward_model_id")) is None:
        return {}
    judge, rule = judge.removeprefix("bedrock/"), (recipe.spec or {}).get(_JUDGE, {})
    known = [
        name for name, where in RLAIF_JUDGES.items() if arguments.region in where or arguments.region not in REGIONS
    ]
    known += [name.removeprefix("bedrock/") for name in (rule.get("default"), *rule.get("enum", ())) if name]
    if judge not in known:
        arguments.problems.append(
            f"reward_model_id must be one of {', '.join(dict.fromkeys(known))} in {arguments.region}, not {judge!r}. "
            f"For a judge that AWS has added since, leave it empty, and set the hyperparameter {_JUDGE} to"
            " 'bedrock/<id>'."
        )
        return {}
    return {_JUDGE: f"bedrock/{judge}"}


def _judged(aws: AwsClients, arguments: Arguments, recipe: Recipe) -> Reward:
    _refuse_other_value(arguments, "reward_model_id", _JUDGE, lambda judge: judge.removeprefix("bedrock/"))
    _refuse_other_value(arguments, "reward_prompt", _TEMPLATE, _preset_name)
    chosen = _judge(arguments, recipe)
    if callable(arguments.given.get("reward_prompt")):
        arguments.problems.append(
            "reward_prompt cannot be a function. To train on one, register it with "
            "RegisterEvaluatorOperator(reward_function=...), and give that task's .output to RLVROperator."
        )
        return Reward(chosen)
    if (prompt := arguments.text("reward_prompt")) is None:
        return Reward(chosen)
    if prompt.startswith("arn:"):
        return Reward(chosen, resolve_evaluator(aws, arguments, "reward_prompt", "RewardPrompt"), displaces=_TEMPLATE)
    if len(prompt.split()) > 1 or "{{" in prompt or is_s3_uri(prompt):
        arguments.problems.append(register_first("reward_prompt", "a prompt's text or file", "judge_prompt=..."))
        return Reward(chosen)
    name = _preset_name(prompt)
    presets = {_preset_name(path): path for path in (recipe.spec or {}).get(_TEMPLATE, {}).get("enum", ())}
    if presets and name not in presets:
        arguments.problems.append(
            f"reward_prompt must be one of {', '.join(presets)} or a registered evaluator's ARN, not {prompt[:80]!r}. "
            "Register a prompt of your own with RegisterEvaluatorOperator(judge_prompt=...)."
        )
        return Reward(chosen)
    return Reward(chosen | {_TEMPLATE: presets.get(name, f"/opt/ml/code/verl/{name}.jinja")})


def _preset_name(prompt: str) -> str:
    return PurePosixPath(prompt.lower().removeprefix("builtin.")).name.removesuffix(".jinja")
