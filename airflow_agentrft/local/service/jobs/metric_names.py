"""Which metric names a real job is known to report. Any other name that a local job reports is local only."""

import re
from collections.abc import Iterable

from airflow_agentrft.local.service.catalog.benchmarks import BENCHMARKS
from airflow_agentrft.local.service.jobs.spec import JobSpec

#: What a scorer's evaluation reports beside the scorer's own metrics, as recorded.
TEXT_METRICS = ("rouge1", "rouge2", "rougeL", "em", "qem", "f1", "f1_score_quasi", "bleu")
#: How the names of the reward functions that the provider deploys begin.
_PROVIDER_FUNCTION = "SageMaker-reward-"

_REWARDS = (
    r"reward/((mean|std|min|max)(_within_groups)?|valid_mean|zero_frac|pass_(at|power)_\d+|(succeeded|failed)_rollouts"
    r"|num_prompts|rollouts_per_prompt|success_threshold)"
)
_EPISODES = rf"({_REWARDS}|turns/(mean|min|max)|tokens/\w+)"
_AGENT_TRAINING = rf"(rollout|val)/{_EPISODES}|training/(global_step|epoch|total_tokens|num_trajectories)|timing_s/step"
#: The open-weight RL recipes run verl, and send its metrics to MLflow under verl's own names.
_VERL = r"(critic|actor|response_length|prompt_length|training|timing_s|perf|val-core|val-aux)/.+"


def local_only(spec: JobSpec, names: Iterable[str]) -> list[str]:
    known = re.compile(_known_names(spec))
    return sorted(name for name in names if not known.fullmatch(name))


def _known_names(spec: JobSpec) -> str:
    nova = "nova" in spec.base_model
    if spec.kind in ("SFT", "DPO"):
        return "reduced_train_loss" if nova else "total_loss"
    if spec.kind in ("RLVR", "RLAIF"):
        return "critic/rewards/mean" if nova else _VERL
    if spec.kind == "Evaluation":
        return _known_scores(spec)
    return {"AgentRFT": _AGENT_TRAINING, "AgentRFTEvaluation": rf"eval/{_EPISODES}|timing_s/eval"}.get(spec.kind, ".+")


def _known_scores(spec: JobSpec) -> str:
    task = spec.hyperparameters.get("task")
    if benchmark := BENCHMARKS.get(task or ""):
        name = benchmark.metric
        # The provider also returns `mmlu_accuracy` and its like as `accuracy`.
        return rf"({name}{'|accuracy' if name.endswith('_accuracy') else ''})(_stderr)?"
    if task == "gen_qa" and spec.evaluator is None:
        return rf"({'|'.join(TEXT_METRICS)})(_stderr)?"
    # The user's scorer, or the request to the judge, chooses the names. A function that the provider deployed reports
    # `reward` itself. With any other, that name is a rehearsal's own.
    return ".+" if _PROVIDER_FUNCTION in (spec.evaluator or {}).get("Reference", "") else "(?!reward$).+"
