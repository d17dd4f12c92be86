"""The default back end. It reads the data, trains nothing, and makes its numbers up."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from airflow_agentrft.local.service.catalog.judges import JUDGES
from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.backend import JobContext
from airflow_agentrft.local.service.jobs.outcomes import EVALUATIONS, KINDS
from airflow_agentrft.local.service.jobs.rewards import evaluation_scores, simulated_reward
from airflow_agentrft.local.service.jobs.row_files import Scored, with_own_scores
from airflow_agentrft.local.service.jobs.simulated_scores import (
    Evaluation,
    agent_evaluation,
    benchmark_evaluation,
    binary_rewards,
    judged_evaluation,
    read_answers,
    simulated_answers,
    text_evaluation,
)

_DEFAULT_STEPS = 10
# A large single-turn dataset has thousands of steps; only this many are acted out.
_MAX_STEPS_SHOWN = 200
_TOKENS_PER_ROW = 100
_BENCHMARK_ROWS = 200
_MAX_JUDGED_ROWS = 1000
_WEIGHTS = {"SIMULATED.txt": b"The local service simulated this job. There are no weights here.\n"}
_ROW_FORMS = {
    "SFT": [{"prompt", "completion"}, {"messages"}],
    "DPO": [{"chosen", "rejected"}, {"messages"}],
    "RLVR": [{"prompt"}, {"messages"}],
    "RLAIF": [{"prompt"}, {"messages"}],
}


class SimulatedBackend:
    """Subclass it and override `measure` and `evaluate` to keep the stepping but supply the numbers."""

    label = "simulated"

    def run(self, job: JobContext) -> None:
        if job.kind not in KINDS:  # A raw document: there is no work to simulate.
            job.wait(job.step_seconds)
            return
        if job.kind in EVALUATIONS:
            if not job.wait(job.step_seconds):
                self.report_evaluation(job)
            return
        rows = [] if job.kind == "Training" else job.rows()
        size = int(job.hyperparameters.get("global_batch_size", 0)) if job.kind != "Training" else 0
        _check_rows(job, rows, size)
        total, per_epoch = _plan(job, len(rows) // size if size else _DEFAULT_STEPS)
        job.log(f"Read {len(rows)} rows; {total} steps to take, from step {job.first_step} ({self.label}).")
        acts_out_all = job.kind == "AgentRFT" or job.outcome.scripted_steps
        stride = 1 if acts_out_all else math.ceil(total / _MAX_STEPS_SHOWN)
        for step in reversed(range(total, job.first_step - 1, -stride)):
            if job.wait(job.step_seconds):
                return
            start = (step - 1) % (len(rows) // size) * size if size else 0
            measured = self.measure(job, rows[start : start + size], step)
            if job.kind in ("SFT", "DPO"):  # The steps that are not acted out are billed all the same.
                job.add_tokens(train=min(stride - 1, step - job.first_step) * size * _TOKENS_PER_ROW)
            if job.stop_requested:
                return
            self._report_step(job, job.outcome.shape(measured, step), step)
            job.progress(step, total, per_epoch)

    def measure(self, job: JobContext, batch: Sequence[Json], step: int) -> dict[str, float]:
        """One step's metrics. `metric_names.py` says which of the names AWS is known to use."""
        quality = job.simulated_quality(step)
        rows = len(batch) or 8
        if job.kind in ("SFT", "DPO"):
            job.add_tokens(train=rows * _TOKENS_PER_ROW)
            margins = {"rewards/margins": round(quality * 2, 4)} if job.kind == "DPO" else {}
            losses = ["total_loss", *(["reduced_train_loss"] if "nova" in job.base_model else [])]
            return dict.fromkeys(losses, round(-math.log(max(quality, 1e-3)), 4)) | margins
        if job.kind != "AgentRFT":
            reward = simulated_reward(job, batch, step)
            return {
                "critic/rewards/mean": round(quality if reward is None else reward, 4),
                "actor/entropy": round(1 - quality, 4),
            }
        trajectories = rows * int(job.hyperparameters.get("group_size", 8))
        tokens = trajectories * _TOKENS_PER_ROW
        job.add_tokens(prefill=tokens * 3 // 4, sample=tokens // 4, train=tokens)
        metrics = {
            **binary_rewards("rollout/reward", quality + 0.02 * math.sin(step * 2.4)),
            "rollout/turns/mean": round(6 - 3 * quality, 4),
            "training/global_step": step,
            "training/total_tokens": tokens,
            "training/num_trajectories": trajectories,
            "timing_s/step": job.step_seconds,
        }
        every = int(job.hyperparameters.get("val_every", 0))
        if "validation" in job.channels and every and step % every == 0:
            metrics |= {"val/reward/mean": round(quality, 4), "val/reward/pass_at_1": round(quality, 4)}
        return metrics

    def evaluate(self, job: JobContext, rows: Sequence[Json]) -> dict[str, float]:
        """The totals. If a subclass changes them or makes up its own, each row scores exactly those."""
        quality, settings = job.simulated_quality(), job.hyperparameters
        if job.kind == "AgentRFTEvaluation":
            tokens = len(rows) * int(settings["eval_group_size"]) * _TOKENS_PER_ROW
            job.add_tokens(prefill=tokens, sample=tokens // 4)
            return job.keep_rows(*agent_evaluation(rows, quality, settings)) | {"timing_s/eval": job.step_seconds}
        if job.request["ServerlessJobConfig"]["EvaluationType"] == "LLMAJEvaluation":
            answers = job.read(settings["inference_data_s3_path"])
            return job.keep_rows(*judged_evaluation(answers, _judged_metrics(job)))
        if settings.get("task") == "gen_qa":
            return job.keep_rows(*_scorer_evaluation(job, rows))
        return job.keep_rows(*benchmark_evaluation(settings, quality))

    def report_evaluation(self, job: JobContext) -> None:
        rows = job.rows()
        if job.kind == "Evaluation":  # Guess: it reports its tokens in the field that training uses.
            job.add_tokens(train=(len(rows) or _BENCHMARK_ROWS) * _TOKENS_PER_ROW)
        if job.hyperparameters.get("task") == "inference_only":
            job.save_inference(simulated_answers(rows, job.simulated_quality(), job.scripted_answers))
            return
        answers = job.hyperparameters.get("inference_data_s3_path")
        if answers and len(job.read(answers).splitlines()) > _MAX_JUDGED_ROWS:
            raise JobFailed(f"ClientError: The judge takes at most {_MAX_JUDGED_ROWS} records.")  # Guess: the words.
        scores = self.evaluate(job, rows) if job.outcome.scores is None else job.outcome.scores
        if scores and job.outcome.failure is None:
            if not job.has_rows_for(scores):
                job.keep_rows(scores, _even_rows(job, rows, scores))
            job.log(f"Scores ({self.label}): {json.dumps(dict(scores))}")
            job.save_scores(scores)

    def step_held(self, job: JobContext, metrics: Mapping[str, float]) -> None:
        step = job.current_step + 1
        self._report_step(job, job.outcome.shape(self.measure(job, [], step), step) | dict(metrics), step)
        planned = job.outcome.scripted_steps or int(job.hyperparameters.get("max_steps", _DEFAULT_STEPS))
        job.progress(step, max(step, planned))

    def _report_step(self, job: JobContext, metrics: Mapping[str, float], step: int) -> None:
        job.log_metrics(metrics, step)
        job.log(" - ".join([f"step:{step}", *(f"{name}:{value:g}" for name, value in metrics.items()), self.label]))
        job.save_checkpoint(step, _WEIGHTS)


def _even_rows(job: JobContext, rows: Sequence[Json], scores: Mapping[str, float]) -> list[Scored]:
    """Rows that each score exactly the scripted total. There are none if the script gives a standard error."""
    if any(name.endswith(("_stderr", "/reward/std")) for name in scores):
        return []
    settings, each = job.hyperparameters, {name: scores[name] for name in scores if name != "byoc_failure_count"}
    if job.kind == "AgentRFTEvaluation":
        asked, each = agent_evaluation(rows, 1, settings)[1], {"reward": scores.get("eval/reward/mean", math.nan)}
    elif "inference_data_s3_path" in settings:
        asked = read_answers(job.read(settings["inference_data_s3_path"]))
    else:
        asked = simulated_answers(rows, 1, job.scripted_answers) if rows else benchmark_evaluation(settings, 1)[1]
    return [replace(row, scores=each) for row in asked]


def _scorer_evaluation(job: JobContext, rows: Sequence[Json]) -> Evaluation:
    totals, scored = text_evaluation(simulated_answers(rows, job.simulated_quality(), job.scripted_answers))
    if job.evaluator is None:
        return totals, scored
    if invoke := job.reward_lambda:
        own = evaluation_scores(job, invoke, [(row, each.answer) for row, each in zip(rows, scored, strict=True)])
    else:  # A stub that was never deployed here rewards an exact match.
        own = [{"aggregate_reward_score": float(each.scores["em"] or 0)} for each in scored]
    own_totals, scored = with_own_scores(scored, own)
    return totals | own_totals, scored


def _check_rows(job: JobContext, rows: Sequence[Json], batch_size: int) -> None:
    if job.kind == "AgentRFT" and len(rows) <= batch_size:
        raise JobFailed(
            f"ClientError: Training data has {len(rows)} prompts but global_batch_size is {batch_size}. "
            "The number of prompts must be greater than the batch size."
        )
    if len(rows) < batch_size:
        raise JobFailed(
            f"ClientError: Invalid input error: Number of samples {len(rows)} out of bounds between {batch_size}"
            f" and inf for {job.base_model}, exit code: 0"
        )
    forms = _ROW_FORMS.get(job.kind, [set()])
    for number, row in enumerate(rows, 1):
        if not any(form <= row.keys() for form in forms):
            expected = " or ".join(" and ".join(sorted(form)) for form in forms)
            raise JobFailed(f"ClientError: Invalid input error: sample {number} needs {expected}, exit code: 0")


def _plan(job: JobContext, per_epoch: int) -> tuple[int, int]:
    """Total steps, and steps an epoch. Guess: of `max_steps` and `max_epochs`, the one reached first ends the job."""
    if scripted := job.outcome.scripted_steps:
        return scripted, scripted
    if job.kind == "Training":
        return per_epoch, per_epoch
    settings = job.hyperparameters
    limits = [
        int(settings[name]) * steps for name, steps in (("max_steps", 1), ("max_epochs", per_epoch)) if name in settings
    ]
    total = max(min(limits), job.outcome.at_step)
    return total, min(per_epoch, total)


def _judged_metrics(job: JobContext) -> list[str]:
    """As on AWS, the judge and its metrics are looked at only once the job runs. Guess: the messages."""
    settings = job.hyperparameters
    if (judge := settings.get("judge_model_id", JUDGES[0])) not in JUDGES:
        raise JobFailed(f"ClientError: {judge} is not a supported judge model")
    names = [name for part in settings.get("llmaj_metrics", "").strip("[]").split(",") if (name := part.strip(" \"'"))]
    if uri := settings.get("custom_metrics"):
        try:
            names += [entry["customMetricDefinition"]["name"] for entry in json.loads(job.read(uri).decode())]
        except (ValueError, KeyError, TypeError) as error:
            raise JobFailed(f"ClientError: {uri} holds no custom metric definitions: {error!r}") from error
    return names or ["Correctness"]
