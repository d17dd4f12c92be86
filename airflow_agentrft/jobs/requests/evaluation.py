"""Step arguments for evaluations.

Guess: the SageMaker SDK sends these requests as steps of a pipeline. The API model allows them as direct calls too.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.job import ANSWERS_ONLY, DEFAULT_RUNTIME, EVALUATION, Job
from airflow_agentrft.jobs.requests import hyperparameters, judges, lookups
from airflow_agentrft.jobs.requests.arguments import Arguments, listed_name
from airflow_agentrft.jobs.requests.benchmarks import BENCHMARKS, Benchmark
from airflow_agentrft.jobs.requests.evaluators import holds_function, resolve_evaluator
from airflow_agentrft.jobs.requests.inputs import Datasets, channel, usable_datasets
from airflow_agentrft.jobs.requests.lookups import Model
from airflow_agentrft.jobs.requests.recipes import Recipe, Spec, read_spec
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.requests.training import JOB_SCHEMA_VERSION, without_absent
from airflow_agentrft.techniques import S3_PATH_HYPERPARAMETERS

_PRESET_SCORERS = ("prime_math", "prime_code")
_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "max_model_len", "aggregation", "postprocessing")
#: AWS's recipes, its guide and its SDK spell these differently. The service reads the recipe, so these are its names.
_AGENT_SETTINGS = (
    "eval_group_size",
    "temperature",
    "sampling_top_p",
    "sampling_max_tokens",
    "pass_k_values",
    "success_threshold",
    "rollout_timeout",
    "rollout_max_concurrency",
    "rollout_max_retries",
)
_JUDGE_SETTINGS = {"max_new_tokens": "8192", "temperature": "0", "top_k": "-1", "top_p": "1.0"}
#: The argument that chooses each method, and the others that only it reads.
_METHODS = {
    "benchmark": ("subtasks",),
    "evaluator": ("dataset",),
    "evaluator_model": ("dataset", "builtin_metrics", "custom_metrics"),
}
_ANSWERS = "inference"
_MEAN = "mean"


@dataclass(frozen=True)
class _Work:
    evaluation_type: str
    hyperparameters: Mapping[str, str | None]
    dataset: str | None = None
    evaluator_arn: str | None = None


def agent_evaluation_step_args(aws: AwsClients, arguments: Arguments) -> StepArgs:
    """Raises one InvalidInputError that lists every mistake."""
    model, accept_eula = lookups.resolve_licensed_model(aws, arguments)
    spec = _spec(aws, arguments, model, "MTRLEvaluation")
    settings = _known(arguments, {name: {} for name in _AGENT_SETTINGS} | (spec or {}))
    mlflow = lookups.resolve_mlflow(aws, arguments, apps_only=True)
    if mlflow is None and not arguments.text("mlflow_resource_arn"):
        arguments.problems.append("An agent's scores are kept only in MLflow. Set mlflow_resource_arn.")
    dataset = _dataset(aws, arguments, "AgentRFT")
    document = {
        "AgentConfig": lookups.resolve_agent(aws, arguments),
        "InputDataConfig": dataset and [channel("evaluation", dataset)],
        "OutputDataConfig": {
            "S3OutputPath": lookups.resolve_output(aws, arguments),
            "KmsKeyArn": lookups.resolve_kms_arn(aws, arguments),
            "MlflowConfig": mlflow,
        },
        "EvaluationConfig": {
            "BaseModelArn": model.arn,
            "AcceptEula": accept_eula,
            "HyperParameters": settings,
        },
        "ModelPackageConfig": model.source_package_arn and {"InputModelPackageArn": model.source_package_arn},
        "StoppingCondition": {"MaxRuntimeInSeconds": arguments.max_runtime(max_days=3) or DEFAULT_RUNTIME},
        "VpcConfig": arguments.networking(),
    }
    request = {"JobCategory": "AgentRFTEvaluation", "JobConfigSchemaVersion": JOB_SCHEMA_VERSION}
    return _finish(arguments, "CreateJob", {**request, "JobConfigDocument": document})


def model_evaluation_step_args(aws: AwsClients, arguments: Arguments, answers: Job | None = None) -> StepArgs:
    """An LLM judge takes two jobs: the model answers, and then, given that job as `answers`, the judge scores."""
    model, accept_eula = lookups.resolve_licensed_model(aws, arguments)
    method = _method(arguments)
    if method == "benchmark":
        work = _benchmark(aws, arguments, model)
    elif method == "evaluator":
        work = _scorer(aws, arguments, model)
    else:
        work = _judge(aws, arguments, model, answers) if method else _Work("", {})
    package = parse_arn(model.source_package_arn, "package")
    request = {
        "ServerlessJobConfig": {
            "BaseModelArn": model.arn,
            "AcceptEula": accept_eula,
            "JobType": EVALUATION,
            "EvaluationType": work.evaluation_type,
            "EvaluatorArn": work.evaluator_arn,
        },
        "HyperParameters": dict(work.hyperparameters),
        "InputDataConfig": work.dataset and [channel("train", work.dataset)],
        "OutputDataConfig": {
            "S3OutputPath": lookups.resolve_output(aws, arguments),
            "CompressionType": "NONE",
            "KmsKeyId": arguments.text("kms_key_id"),
        },
        "ModelPackageConfig": package
        and {
            "ModelPackageGroupArn": str(replace(package, resource=f"model-package-group/{package.path[1]}")),
            "SourceModelPackageArn": str(package),
        },
        "MlflowConfig": lookups.resolve_mlflow(aws, arguments),
        "StoppingCondition": {"MaxRuntimeInSeconds": arguments.max_runtime() or DEFAULT_RUNTIME},
        "VpcConfig": arguments.networking(),
    }
    return _finish(arguments, "CreateTrainingJob", request)


def check_ahead(aws: AwsClients, arguments: Arguments, *, nova: bool | None) -> None:
    """Add the mistakes that show before the model exists. With `plan_only` among the arguments, nothing is written.

    :param nova: Whether the model will be a Nova model. None if that is not known.
    """
    has_data = "dataset" in arguments.given
    method = "agent_env" if "agent_env" in arguments.given else _method(arguments)
    if method == "benchmark":
        _subtasks(arguments, *_named_benchmark(arguments))
    elif method == "evaluator_model":
        _check_judge(aws, arguments, nova=bool(nova))
        judges.custom_metrics(aws, arguments)
        if has_data:
            _judged_dataset(aws, arguments)
    elif method == "evaluator" and has_data:
        _dataset(aws, arguments, "evaluation", arguments.text("evaluator"), nova=nova)
    elif method and has_data:
        _dataset(aws, arguments, "AgentRFT")


def sampling_settings(aws: AwsClients, arguments: Arguments) -> dict[str, str]:
    """The settings that the job will run with: the user's, over the defaults that are known for `model`."""
    given = {name: str(value) for name, value in arguments.mapping("hyperparameters").items()}
    if arguments.text("evaluator_model"):
        return _JUDGE_SETTINGS | given
    if (model := lookups.resolve_model(aws, arguments)) is None:
        return given
    recipe = "DeterministicEvaluation"
    if arguments.text("benchmark"):
        recipe = _benchmark_recipe(_named_benchmark(arguments)[1], model)
    spec = _spec(aws, arguments, model, "MTRLEvaluation" if "agent_env" in arguments.given else recipe) or {}
    names = _AGENT_SETTINGS if "agent_env" in arguments.given else _SETTINGS
    defaults = {name: spec.get(name, {}).get("default") for name in names}
    return {name: str(value) for name, value in defaults.items() if value is not None} | given


def _method(arguments: Arguments) -> str | None:
    chosen = [name for name in _METHODS if arguments.text(name)]
    if len(chosen) != 1:
        arguments.problems.append(
            "Set exactly one of benchmark, evaluator (a scorer) and evaluator_model (an LLM judge). "
            f"This task has {' and '.join(chosen) or 'none'}."
        )
        return None
    foreign = {name for names in _METHODS.values() for name in names} - set(_METHODS[chosen[0]])
    arguments.problems += [
        f"{name} has no effect with {chosen[0]}. Remove it."
        for name in sorted(foreign)
        if not rendered.is_empty(arguments.given.get(name))
    ]
    return chosen[0]


def _named_benchmark(arguments: Arguments) -> tuple[str, Benchmark]:
    name = (arguments.text("benchmark") or "").lower()
    if name not in BENCHMARKS:
        arguments.problems.append(f"benchmark must be one of {', '.join(BENCHMARKS)}, not {name!r}.")
    return name, BENCHMARKS.get(name, Benchmark("", "", None))


def _benchmark_recipe(benchmark: Benchmark, model: Model) -> str:
    if model.nova:
        return "DeterministicMultiModalBenchmark" if benchmark.multimodal else "DeterministicTextBenchmark"
    return "DeterministicEvaluation"


def _benchmark(aws: AwsClients, arguments: Arguments, model: Model) -> _Work:
    name, benchmark = _named_benchmark(arguments)
    recipe = _benchmark_recipe(benchmark, model)
    if benchmark.multimodal and model.hub_id and not model.nova:
        arguments.problems.append(f"SageMaker runs {name} for Nova models only, not for {model.hub_id}.")
    fixed = {
        "task": name,
        "strategy": benchmark.strategy,
        _metric_key(model): benchmark.metric,
        "subtask": ",".join(_subtasks(arguments, name, benchmark)) or None,
    }
    return _Work("BenchmarkEvaluation", {**_settings(arguments, _spec(aws, arguments, model, recipe)), **fixed})


def _subtasks(arguments: Arguments, name: str, benchmark: Benchmark) -> list[str]:
    """Empty for all of them."""
    given, subtasks = rendered.names(arguments.given.get("subtasks")), []
    if benchmark.subtasks == () and given and [each.upper() for each in given] != ["ALL"]:
        arguments.problems.append(f"The {name} benchmark has no subtasks. Remove them.")
        return []
    for each in (each for each in given if each.upper() != "ALL"):
        with arguments.problems.collect():
            subtasks.append(
                listed_name(f"subtasks of {name}", each, benchmark.subtasks) if benchmark.subtasks else each
            )
    return [] if "ALL" in map(str.upper, given) else list(dict.fromkeys(subtasks))


def _scorer(aws: AwsClients, arguments: Arguments, model: Model) -> _Work:
    evaluator, arn = arguments.text("evaluator") or "", None
    settings: dict[str, str | None] = {"task": "gen_qa", "strategy": "gen_qa", _metric_key(model): "all"}
    settings["lambda_type"] = "rft" if model.nova else None
    settings |= _settings(arguments, _spec(aws, arguments, model, "DeterministicEvaluation"))
    if evaluator.startswith("arn:"):
        arn = resolve_evaluator(aws, arguments, "evaluator", "RewardFunction")
        settings |= {"postprocessing": "True", "aggregation": settings.get("aggregation") or _MEAN}
    elif evaluator in _PRESET_SCORERS:
        settings["preset_reward_function"] = evaluator
    elif not holds_function(arguments, "evaluator"):
        arguments.problems.append(
            f"evaluator must be {', '.join(_PRESET_SCORERS)} or a registered evaluator's ARN, not {evaluator!r}."
        )
    dataset = _dataset(aws, arguments, "evaluation", evaluator, nova=model.nova)
    return _Work("CustomScorerEvaluation", settings, dataset, arn)


def answers_uri(job: Job) -> str:
    """Where the first job of a judge's evaluation leaves the model's answers."""
    folder = f"{(job.output_path or '').rstrip('/')}/{job.name}/output/output/{_ANSWERS}"
    return f"{folder}/eval_results/inference_output.jsonl"


def _judge(aws: AwsClients, arguments: Arguments, model: Model, answers: Job | None) -> _Work:
    # Only the second job uses these. They are checked before the first, so that a mistake in them wastes no job.
    _check_judge(aws, arguments, nova=model.nova)
    builtin = judges.builtin_metrics(arguments, None if model.nova else _spec(aws, arguments, model, "LLMAJEvaluation"))
    settings = _JUDGE_SETTINGS | _known(arguments, {name: {} for name in _JUDGE_SETTINGS})
    custom = judges.custom_metrics(aws, arguments)
    if answers is None:
        dataset = _judged_dataset(aws, arguments)
        return _Work("BenchmarkEvaluation", {"name": _ANSWERS, "task": ANSWERS_ONLY}, dataset)
    return _Work(
        "LLMAJEvaluation",
        {
            # The SDK gives each judging a name of its own, which becomes a folder under output_path.
            "name": f"llmaj-eval-{secrets.token_hex(6)}",
            "judge_model_id": arguments.text("evaluator_model"),
            "inference_data_s3_path": answers_uri(answers),
            "output_path": arguments.s3_uri("s3_output_path"),
            "llmaj_metrics": json.dumps(builtin),
            "custom_metrics": custom,
            **settings,
        },
    )


def _check_judge(aws: AwsClients, arguments: Arguments, *, nova: bool) -> None:
    if nova:
        arguments.problems.append("SageMaker's judge cannot evaluate a Nova model. Use evaluator or benchmark.")
    if not rendered.names(arguments.given.get("builtin_metrics")) and not arguments.text("custom_metrics"):
        arguments.problems.append("The judge needs builtin_metrics, such as ['Correctness'], or custom_metrics.")
    arguments.problems += judges.judge_problems(aws, arguments.text("evaluator_model") or "")


def _judged_dataset(aws: AwsClients, arguments: Arguments) -> str | None:
    dataset = _dataset(aws, arguments, "evaluation")
    if (rows := arguments.workload.rows or 0) > judges.MAX_ROWS:
        arguments.problems.append(
            f"{arguments.text('dataset')} has {rows:,} rows, and a judge takes at most {judges.MAX_ROWS:,}. "
            "Use a smaller test set, or a scorer (evaluator), which has no such limit."
        )
    return dataset


def _spec(aws: AwsClients, arguments: Arguments, model: Model, evaluation_type: str) -> Spec | None:
    """The spec of the model's recipe for this type of evaluation. None if it cannot be read."""
    if model.document is None:
        return None
    for entry in model.document.get("RecipeCollection", ()):
        if (entry.get("Type"), entry.get("EvaluationType")) == (EVALUATION, evaluation_type):
            return read_spec(aws, entry)
    arguments.problems.append(f"{model.hub_id} has no {evaluation_type} recipe in {aws.region}. Use another model.")
    return None


def _settings(arguments: Arguments, spec: Spec | None) -> dict[str, str]:
    """Sampling settings: the user's, over the recipe's defaults."""
    rules = {name: dict((spec or {}).get(name, {})) for name in _SETTINGS}
    # Guess: two slips in AWS's open-weight spec. It calls temperature an integer, and lacks what its own SDK sends.
    if rules["temperature"].get("type") == "integer":
        rules["temperature"]["type"] = "float"
    if choices := rules["aggregation"].get("enum"):
        rules["aggregation"]["enum"] = list(dict.fromkeys([*choices, _MEAN]))
    defaults = {name: str(rule["default"]) for name, rule in rules.items() if rule.get("default") is not None}
    return defaults | _known(arguments, rules)


def _known(arguments: Arguments, rules: Spec) -> dict[str, str]:
    given = arguments.mapping("hyperparameters")
    arguments.problems += [
        f"hyperparameters: this evaluation has no {name!r}. It has: {', '.join(rules)}."
        for name in given
        if name not in rules
    ]
    known = {name: value for name, value in given.items() if name in rules}
    recipe = Recipe({name: rules[name] for name in known}, set_by_service=S3_PATH_HYPERPARAMETERS)
    return hyperparameters.check(known, recipe, arguments.problems)


def _metric_key(model: Model) -> str:
    return "metric" if model.nova else "evaluation_metric"


def _dataset(
    aws: AwsClients, arguments: Arguments, rows: str, scorer: str | None = None, nova: bool | None = None
) -> str | None:
    given = Datasets(arguments.dataset("dataset", required=True))
    return usable_datasets(aws, arguments, given, rows, scorer=scorer, nova=nova).training


def _finish(arguments: Arguments, operation: str, request: dict[str, Any]) -> StepArgs:
    request |= {"RoleArn": arguments.arn("role", "role", required=True), "Tags": arguments.tags()}
    overrides = arguments.mapping("request_overrides")
    arguments.problems.raise_any()
    return StepArgs.from_json({"operation": operation, "request": without_absent(request)}).overridden(overrides)
