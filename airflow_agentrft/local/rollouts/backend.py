"""Makes the local service's AgentRFT and evaluation jobs call a real agent."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from botocore.credentials import Credentials

from airflow_agentrft.agents.bridge.rollouts import Bridge
from airflow_agentrft.agents.bridge.settings import Settings
from airflow_agentrft.agents.episode import Limits
from airflow_agentrft.local.rollouts.driver import Agent, play_rollouts, prompt_of, reward_metrics
from airflow_agentrft.local.rollouts.policy import Policy, SimulatedPolicy
from airflow_agentrft.local.rollouts.runtime import JobRuntimeApi, Trajectory
from airflow_agentrft.local.service import JobContext, JobFailed, LocalService, Request, Response, SimulatedBackend
from airflow_agentrft.local.service.jobs.row_files import Scored

Rows = Sequence[dict[str, Any]]
Groups = list[list[Trajectory]]

# Guess: AWS's guide says that failed rollouts are retried, while one of its samples saw a single one fail the job.
_MAX_FAILED_SHARE = 0.5
_TRAINING_METRICS = ("reward/mean", "reward/std", "reward/min", "reward/max", "reward/zero_frac", "turns/mean")


@dataclass(frozen=True)
class _Attachment:
    model: Policy | None
    max_rollouts: int
    timeout: float
    played: list[Trajectory] = field(default_factory=list)


class AgentBackend(SimulatedBackend):
    """Rewards come from the agent's rollouts. The policy is a script whose skill rises as the job goes on.

    A job whose agent ARN is not in `agents` is simulated whole.

    :param max_rollouts: Thins each step and each evaluation to about this many rollouts, to save time.
    """

    def __init__(self, agents: Mapping[str, Agent], *, max_rollouts: int | None = None, concurrency: int = 8) -> None:
        self.agents = dict(agents)
        self.runtime = JobRuntimeApi()
        self._max_rollouts = max_rollouts
        self._concurrency = concurrency
        self._attachments: dict[str, _Attachment] = {}

    def attach(
        self, arns: Sequence[str], agent: Agent, model: Policy | None, *, max_rollouts: int, timeout: float
    ) -> list[Trajectory]:
        """Add an agent under test, with its own model and limits. Returns a list that fills with its rollouts."""
        attachment = _Attachment(model, max_rollouts, timeout)
        for arn in arns:
            self.agents[arn], self._attachments[arn] = agent, attachment
        return attachment.played

    @contextmanager
    def serving(self, service: LocalService) -> Iterator[None]:
        """Be the service's back end, and answer the job runtime API at its address."""
        previous, service.backend = service.backend, self
        unmount = service.mount(self.route)
        try:
            yield
        finally:
            unmount()
            service.backend = previous

    def route(self, request: Request) -> Response | None:
        if request.method != "POST" or request.path not in self.runtime.PATHS:
            return None
        status, headers, body = self.runtime.handle(request.path, request.headers, request.body)
        return Response(status, body, headers)

    def policy(self, job: JobContext, step: int) -> Policy:
        """What answers Sample calls at this step, or at step 0 in an evaluation."""
        quality, attachment = job.simulated_quality(step), self._attachments.get(job.agent_arn)
        if attachment and (model := attachment.model):
            return lambda request: model(replace(request, quality=quality))
        # A task takes two right moves, so this solves about the share that the simulation calls quality.
        return SimulatedPolicy(math.sqrt(quality))

    def measure(self, job: JobContext, batch: Rows, step: int) -> dict[str, float]:
        if job.agent_arn not in self.agents or not batch:
            return super().measure(job, batch, step)
        settings = job.hyperparameters
        if not (groups := self.play(job, batch, step, int(settings.get("group_size", 8)))):
            return {}
        played = [one for group in groups for one in group]
        tokens = sum(one.prefill_tokens + one.sample_tokens for one in played)
        job.add_tokens(train=tokens)
        measured = reward_metrics(groups)
        metrics = {f"rollout/{name}": measured[name] for name in _TRAINING_METRICS}
        metrics |= {
            "training/global_step": step,
            "training/total_tokens": tokens,
            "training/num_trajectories": len(played),
        }
        every = int(settings.get("val_every", 0))
        validates = "validation" in job.channels and every and step % every == 0
        if validates and (held_out := self.play(job, job.rows("validation"), step, group_size=1)):
            scores = job_metrics("val", job, held_out)
            metrics |= {name: value for name, value in scores.items() if name.startswith("val/reward/")}
        return metrics

    def evaluate(self, job: JobContext, rows: Rows) -> dict[str, float]:
        if job.agent_arn not in self.agents:
            return super().evaluate(job, rows)
        groups = self.play(job, rows, 0, int(job.hyperparameters.get("eval_group_size", 1)))
        return evaluation_of(job, groups) if groups else {}

    def play(self, job: JobContext, rows: Rows, step: int, group_size: int) -> Groups:
        """A group of rollouts for each row, or nothing if the job is stopping. Fails the job if too many break."""
        settings, attachment = job.hyperparameters, self._attachments.get(job.agent_arn)
        limit = attachment.max_rollouts if attachment else self._max_rollouts
        kept = rows[: max(1, limit // group_size)] if limit else rows
        self.runtime.refusals.clear()
        groups = play_rollouts(
            self.runtime,
            self.agents[job.agent_arn],
            job.arn,
            list(map(prompt_of, kept)),
            self.policy(job, step),
            group_size=group_size,
            inference_params={
                "temperature": float(settings.get("temperature", 1)),
                "topP": float(settings.get("sampling_top_p", 1)),
                "maxTokens": int(settings.get("sampling_max_tokens", 4096)),
            },
            concurrency=self._concurrency,
            timeout=attachment.timeout if attachment else float(settings.get("rollout_timeout", 600)),
            max_retries=0 if attachment else int(settings.get("rollout_max_retries", 3)),
            cancelled=lambda: job.stop_requested,
            endpoint=job.endpoint_url,
        )
        played = [one for group in groups for one in group]
        if attachment:
            attachment.played.extend(played)
        job.add_tokens(
            prefill=sum(one.prefill_tokens for one in played), sample=sum(one.sample_tokens for one in played)
        )
        if job.stop_requested:
            return []
        failed = [one.error for one in played if one.reward is None]
        summary = f"{len(played) - len(failed)} of {len(played)} rollouts of {job.agent_arn} earned a reward."
        job.log(f"{summary} Latest failure: {failed[-1]}" if failed else summary)
        if len(failed) > len(played) * _MAX_FAILED_SHARE:
            refused = "".join(f" The job runtime refused {one}" for one in list(self.runtime.refusals)[:1])
            raise JobFailed(f"ClientError: {summary} {failed[-1]}{refused}")
        return groups


def job_metrics(prefix: str, job: JobContext, groups: Groups) -> dict[str, float]:
    metrics = reward_metrics(groups, float(job.hyperparameters.get("success_threshold", 1)))
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def evaluation_of(job: JobContext, groups: Groups) -> dict[str, float]:
    """An evaluation's totals. The job keeps each rollout, to leave as a trace."""
    rows = [
        Scored(
            [{"role": "user", "content": one.prompt}],
            "\n".join(turn.completion for turn in one.turns),
            scores={"reward": one.reward},
        )
        for group in groups
        for one in group
    ]
    return job.keep_rows(job_metrics("eval", job, groups), rows)


@contextmanager
def bridged(service: LocalService, sandbox_url: str, *, max_rollouts: int | None = None) -> Iterator[AgentBackend]:
    """Put a bridge to this sandbox behind the service's sample agent ARNs."""
    with bridge_agents(service, sandbox_url, Limits()) as agents:
        backend = AgentBackend(agents, max_rollouts=max_rollouts)
        with backend.serving(service):
            yield backend


@contextmanager
def bridge_agents(service: LocalService, sandbox_url: str, limits: Limits) -> Iterator[Mapping[str, Agent]]:
    """One bridge to this sandbox, under each of the service's sample agent ARNs."""
    made_up = Credentials(service.env["AWS_ACCESS_KEY_ID"], service.env["AWS_SECRET_ACCESS_KEY"])
    settings = Settings(sandbox_url, limits=limits, runtime_endpoint=service.url)
    with closing(Bridge(settings, credentials=made_up)) as bridge:
        yield dict.fromkeys((service.agent_arn, service.lambda_arn), bridge.handle)
