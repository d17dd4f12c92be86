"""Turns a sandbox's tasks into a prompt dataset, or into scores."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.hooks.sandbox import SandboxHook
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.operators.aws import HeedsPlan
from airflow_agentrft.operators.episodes import EpisodeOperator, SandboxOperator
from airflow_agentrft.rendered import real_number, whole_number
from airflow_agentrft.runtime.compat.task_sdk import redact
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.openlineage import keeps_result
from airflow_agentrft.runtime.planned_data import push_unwritten
from airflow_agentrft.runtime.scores import push_scores

if TYPE_CHECKING:
    from airflow_agentrft.agents.batch import Outcome

_PROGRESS_SECONDS = 10


class SandboxDatasetOperator(SandboxOperator, HeedsPlan):
    """Write a sandbox's tasks to a file, as an AgentRFT dataset for the bridge. Returns `destination`.

    Each row's `prompt` is a JSON string that names one task by `env_type`, `task_id` and `params`.

    :param destination: The `.jsonl` file to write, in S3 or on the worker.
    :param split: The environment's set of tasks to write.
    :param min_rows: Repeat all the tasks, shuffled each time, until there are at least this many rows. AgentRFT needs
        more rows than `global_batch_size`.
    """

    task_kind = TaskKind.DATA
    template_fields: Sequence[str] = (*SandboxOperator.template_fields, "split", "destination", "min_rows")

    def __init__(
        self, *, env_type: str, destination: str, split: str = "train", min_rows: int | str = 0, **kwargs: Any
    ) -> None:
        super().__init__(env_type=env_type, **kwargs)
        self.destination = destination
        self.split = split
        self.min_rows = min_rows

    @keeps_result
    def execute(self, context: Context) -> str:
        destination = self._file_uri("destination", ".jsonl")
        min_rows = whole_number("min_rows", self.min_rows, least=0)
        with SandboxHook(self.sandbox_conn_id).get_conn() as sandbox:
            tasks = self._tasks(sandbox, self.split, min_rows=min_rows)
        with NamedTemporaryFile("w") as rows:
            rows.writelines(json.dumps({"prompt": task.to_prompt()}) + "\n" for task in tasks)
            rows.flush()
            if self._plans(context):
                from airflow_agentrft.datasets.rules.measures import BYTES_PER_TOKEN

                push_unwritten(context, {destination: Workload(len(tasks), rows.tell() // BYTES_PER_TOKEN)})
                return destination
            self._store(Path(rows.name), destination)
        self.log.info("Wrote %d rows of %d tasks to %s", len(tasks), len({one.task_id for one in tasks}), destination)
        return destination


class SandboxRolloutOperator(EpisodeOperator):
    """Score a served model by playing a sandbox's tasks on the worker.

    Returns `{metric: number}`, with the names that `AgentEvaluationOperator` uses, and `eval/reward/broken_rollouts`.
    Each metric is also an XCom. The XCom `transcripts` holds that file's URI.

    :param split: The environment's set of tasks to play.
    :param group_size: How often to play each task. `pass_at_<k>` is reported for this k, and the powers of two below.
    :param success_threshold: An episode passes if its reward is at least this.
    :param max_broken_share: Fail as soon as more than this share of all episodes has broken. An episode is broken if
        an outage left it without a score.
    :param transcripts: A `.jsonl` file, in S3 or on the worker, for each episode's task, reward, ending and messages,
        or its error. It is written even if the task fails.
    """

    template_fields: Sequence[str] = (
        *EpisodeOperator.template_fields,
        *("split", "group_size", "success_threshold", "max_broken_share", "transcripts"),
    )

    def __init__(
        self,
        *,
        env_type: str,
        model_name: str,
        split: str = "val",
        group_size: int | str = 1,
        success_threshold: float | str = 1.0,
        max_broken_share: float | str = 0.1,
        transcripts: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(env_type=env_type, model_name=model_name, **kwargs)
        self.split = split
        self.group_size = group_size
        self.success_threshold = success_threshold
        self.max_broken_share = max_broken_share
        self.transcripts = transcripts

    def execute(self, context: Context) -> dict[str, float]:
        from airflow_agentrft.agents.batch import summarise

        group_size = whole_number("group_size", self.group_size)
        threshold = real_number("success_threshold", self.success_threshold)
        if not 0 <= (share := real_number("max_broken_share", self.max_broken_share)) < 1:
            raise InvalidInputError(f"max_broken_share must be at least 0 and less than 1, not {share:g}.")
        with self._playing() as player:
            tasks = self._tasks(player.sandbox, self.split) * group_size
            self.log.info("Playing %d episodes, %d at a time", len(tasks), player.concurrency)
            with self._transcript_writer(context) as write:
                log_progress = self._progress_logger(len(tasks))

                def record(outcome: Outcome) -> None:
                    write(outcome)
                    log_progress(outcome)

                outcomes = player.play(tasks, max_broken=int(round(share * len(tasks), 9)), on_outcome=record)
        scores = summarise(outcomes, threshold)
        self.log.info("Scores:\n%s", "\n".join(f"{name}: {value:.4g}" for name, value in scores.items()))
        push_scores(context, scores)
        return scores

    @contextmanager
    def _transcript_writer(self, context: Context) -> Iterator[Callable[[Outcome], object]]:
        if rendered.is_empty(self.transcripts):
            yield lambda _: None
            return
        uri = self._file_uri("transcripts", ".jsonl")
        with NamedTemporaryFile("w") as lines:
            self._store(Path(lines.name), uri)  # Finds a place that cannot be written before any episode is paid for.
            context["ti"].xcom_push("transcripts", uri)
            try:
                yield lambda outcome: lines.write(
                    json.dumps(replace(outcome, error=redact(outcome.error)).transcript()) + "\n"
                )
            finally:
                lines.flush()
                self._store(Path(lines.name), uri)
                self.log.info("The transcripts are in %s", uri)

    def _progress_logger(self, total: int) -> Callable[[Outcome], None]:
        done, rewards, logged_at = 0, [], time.monotonic()

        def log_progress(outcome: Outcome) -> None:
            nonlocal done, logged_at
            done += 1
            if outcome.episode:
                rewards.append(outcome.episode.reward)
            else:
                self.log.warning("An episode of task %r broke: %s", outcome.task.task_id, outcome.error)
            if done == total or time.monotonic() - logged_at >= _PROGRESS_SECONDS:
                logged_at = time.monotonic()
                mean = f"{sum(rewards) / len(rewards):.3f}" if rewards else "unknown"
                self.log.info("%d of %d episodes, %d broken, mean reward %s", done, total, done - len(rewards), mean)

        return log_progress
