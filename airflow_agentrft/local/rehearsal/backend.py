"""Does each kind of job with a real model."""

import logging
import random
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from airflow_agentrft.agents.messages import Message
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.rehearsal import evaluation, process
from airflow_agentrft.local.rehearsal.download import DEFAULT_MODEL, fetch_model
from airflow_agentrft.local.rehearsal.plan import Plan, Scale
from airflow_agentrft.local.rehearsal.policy import ModelPolicy
from airflow_agentrft.local.rehearsal.process import StopRequestedError, Worker
from airflow_agentrft.local.rehearsal.rewards import Handler, Judge, Rewards
from airflow_agentrft.local.rehearsal.rows import Example, examples_of, plain_chat
from airflow_agentrft.local.rollouts.backend import AgentBackend, Groups, Rows, evaluation_of, job_metrics
from airflow_agentrft.local.rollouts.driver import Agent
from airflow_agentrft.local.rollouts.policy import Policy, SampleRequest
from airflow_agentrft.local.service import JobContext, JobFailed

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_TURN_POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


class _Invocation:
    stop_requested = False

    def log(self, line: str) -> None:
        log.info("%s", line)


class RehearsalBackend(AgentBackend):
    """Makes the local service train `model` in place of the model that a job names.

    Use it as `with backend.serving(service):`. Jobs run one at a time, since each fills the CPU or the GPU.

    :param model: A Hugging Face id or a folder. It needs a chat template and safetensors weights.
    :param agents: The local agent for each ARN that a job may name as `agent_env`.
    :param reward_functions: A handler for each reward Lambda that exists only on AWS, by ARN. It gets a training
        job's event, in evaluations too.
    :param judge: Replaces every Bedrock judge. It is usually a `ChatEndpoint`.
    :param scale: How far jobs are cut down.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        agents: Mapping[str, Agent] | None = None,
        reward_functions: Mapping[str, Handler] | None = None,
        judge: Judge | None = None,
        scale: Scale | None = None,
    ) -> None:
        self.scale = scale or Scale()
        super().__init__(agents or {}, concurrency=self.scale.max_rollouts)
        self.model = fetch_model(model)
        self.label = f"real, but from a rehearsal on {model}"
        self._rewards = Rewards(dict(reward_functions or {}), judge)
        self._turn = threading.Lock()
        self._policies: dict[str, ModelPolicy] = {}

    def run(self, job: JobContext) -> None:
        if job.kind == "Training":
            raise JobFailed("ClientError: A rehearsal cannot run a training image. Use the simulated back end.")
        if job.agent_arn and job.agent_arn not in self.agents:
            raise JobFailed(f"ClientError: A rehearsal cannot call {job.agent_arn}. Put it in agents.")
        work = {"AgentRFT": self._train_agent, "AgentRFTEvaluation": self._score_agent, "Evaluation": self._score_model}
        try:
            with suppress(StopRequestedError):
                work.get(job.kind, self._train)(job)
        except InvalidInputError as error:
            raise JobFailed(f"ClientError: Invalid input error: {error}") from error

    def policy(self, job: JobContext, step: int) -> Policy:
        self._policies[job.arn].step = step
        return self._policies[job.arn]

    def answer(self, files: Mapping[str, bytes], messages: list[Message], max_tokens: int | None) -> str | None:
        """An endpoint's greedy answer from a package's adapter, or None if no rehearsal made the package.

        It does not queue behind jobs, since a job can run for longer than a caller waits.
        """
        if not files.keys() >= set(_ADAPTER_FILES):
            return None
        length = min(max_tokens or self.scale.max_new_tokens, self.scale.max_new_tokens)
        request = SampleRequest(plain_chat(messages), temperature=0, max_tokens=length)
        with process.started(_Invocation()) as worker:
            worker.call("load", self.model, {name: files[name] for name in _ADAPTER_FILES}, None)
            return str(worker.call("sample", [vars(request)])[0])

    def _train(self, job: JobContext) -> None:
        rows = job.rows()
        plan = self._plan(job, rows)
        examples = examples_of(job.kind, rows)
        random.Random(plan.seed).shuffle(examples)
        held_out = examples_of(job.kind, self._first_rows(job, job.rows("validation")))
        find_reward = {"RLVR": self._rewards.verifiable, "RLAIF": self._rewards.judged}.get(job.kind)
        reward = find_reward(job) if find_reward else None

        def report(step: int, metrics: dict[str, float], tokens: int) -> None:
            job.add_tokens(train=tokens)
            _report(job, plan, step, metrics)

        def score(numbers: list[int], answers: list[str]) -> list[float]:
            assert reward
            return reward([(examples[number], answer) for number, answer in zip(numbers, answers, strict=True)])

        with self._loaded(job, plan) as worker:
            worker.call("train", job.kind, examples, [] if reward else held_out, report=report, score=score)
            if reward and held_out:
                answers = evaluation.answers_to(worker, held_out, self.scale, plan.max_new_tokens)
                job.log_metrics({"val/reward/mean": statistics.fmean(reward(answers))}, plan.steps)
            job.save_model(worker.call("adapter"))

    def _train_agent(self, job: JobContext) -> None:
        rows = job.rows()
        plan = self._plan(job, rows)
        random.Random(plan.seed).shuffle(rows)
        held_out, every = self._first_rows(job, job.rows("validation")), int(job.hyperparameters.get("val_every", 0))
        with self._loaded(job, plan) as worker:
            for step in range(job.first_step, plan.steps + 1):
                batch = [rows[at % len(rows)] for at in range((step - 1) * plan.batch_size, step * plan.batch_size)]
                groups = self._episodes(job, batch, step, plan.group_size)
                metrics = job_metrics("rollout", job, groups) | worker.call("reinforce", _experience(groups))
                metrics |= {"training/global_step": step, "training/num_trajectories": len(batch) * plan.group_size}
                job.add_tokens(train=int(metrics["training/total_tokens"]))
                if held_out and every and step % every == 0:
                    # Step 0 gives every validation the same random seeds, so that their scores can be compared.
                    metrics |= job_metrics("val", job, self._episodes(job, held_out, 0, 1))
                job.save_checkpoint(step, worker.call("adapter"))
                _report(job, plan, step, metrics)
            job.save_model(worker.call("adapter"))

    def _score_agent(self, job: JobContext) -> None:
        rows = self._test_rows(job)
        with self._loaded(job):
            groups = self._episodes(job, rows, 0, int(job.hyperparameters.get("eval_group_size", 1)))
        job.save_scores(evaluation_of(job, groups))

    def _score_model(self, job: JobContext) -> None:
        settings, method = job.hyperparameters, job.request["ServerlessJobConfig"]["EvaluationType"]
        if method == "LLMAJEvaluation":
            job.save_scores(evaluation.judge_inference(job, self._rewards))
            return
        if method == "BenchmarkEvaluation" and settings.get("task") != "inference_only":
            raise JobFailed("ClientError: A rehearsal has no benchmark data. Evaluate on a dataset of your own.")
        scorer = self._rewards.scorer(job) if method == "CustomScorerEvaluation" else None
        examples: list[Example] = examples_of("evaluation", self._test_rows(job))
        most = int(settings.get("max_new_tokens", self.scale.max_new_tokens))
        sampling = float(settings.get("temperature", 0)), float(settings.get("top_p", 1))
        with self._loaded(job) as worker:
            answers = evaluation.answers_to(worker, examples, self.scale, most, *sampling)
        if scorer:
            job.save_scores(evaluation.score_answers(job, answers, scorer(answers)))
        job.save_inference(evaluation.as_rows(answers))

    def _plan(self, job: JobContext, rows: Rows) -> Plan:
        plan = Plan.of(job.kind, job.hyperparameters, len(rows), self.scale)
        job.log(f"Read {len(rows)} rows. Training a LoRA adapter on {self.model} with {plan}.")
        return plan

    def _first_rows(self, job: JobContext, rows: Rows) -> Rows:
        if len(rows) > (most := self.scale.max_evaluation_rows):
            job.log(f"Scoring the first {most} of {len(rows)} rows.")
        return rows[:most]

    def _test_rows(self, job: JobContext) -> Rows:
        if not (rows := job.rows()):
            raise InvalidInputError("The dataset has no rows.")
        return self._first_rows(job, rows)

    def _episodes(self, job: JobContext, rows: Rows, step: int, group_size: int) -> Groups:
        try:
            groups = self.play(job, rows, step, group_size)
        finally:
            self._policies[job.arn].check()
        if not groups:
            raise StopRequestedError
        return groups

    @contextmanager
    def _loaded(self, job: JobContext, plan: Plan | None = None) -> Iterator[Worker]:
        """Wait for this job's turn, and load the model with the source package's adapter."""
        source, packages = job.source_files(), (job.document or job.request).get("ModelPackageConfig", {})
        chained = packages.keys() & {"SourceModelPackageArn", "InputModelPackageArn"}
        if chained and not source.keys() >= set(_ADAPTER_FILES):
            raise JobFailed("ClientError: The source package holds no adapter. Start from one that a rehearsal made.")
        adapter = {name: source[name] for name in _ADAPTER_FILES if source}
        while not self._turn.acquire(timeout=_TURN_POLL_SECONDS):
            if job.stop_requested:
                raise StopRequestedError
        try:
            with process.started(job) as worker:
                worker.call("load", self.model, adapter, plan)
                self._policies[job.arn] = ModelPolicy(worker, self.scale.max_new_tokens)
                yield worker
        finally:
            self._policies.pop(job.arn, None)
            self._turn.release()


def _report(job: JobContext, plan: Plan, step: int, metrics: Mapping[str, float]) -> None:
    job.log_metrics(metrics, step)
    job.log(" - ".join([f"step:{step}", *(f"{name}:{value:g}" for name, value in metrics.items())]))
    job.progress(step, plan.steps, plan.steps_per_epoch)


def _experience(groups: Groups) -> Sequence[Any]:
    """Each group's rewarded episodes, as a reward and the turns that earned it."""
    return [
        [
            (episode.reward, [(plain_chat(turn.messages), turn.completion) for turn in episode.turns])
            for episode in group
            if episode.reward is not None
        ]
        for group in groups
    ]
