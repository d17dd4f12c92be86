"""What the operators that work with a sandbox's tasks have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.hooks.sandbox import SandboxHook, chat_endpoint
from airflow_agentrft.operators.aws import AwsOperator, SkipsInPlan
from airflow_agentrft.rendered import required_text, whole_number

if TYPE_CHECKING:
    from airflow_agentrft.agents.batch import Player
    from airflow_agentrft.agents.sandbox import SandboxClient
    from airflow_agentrft.agents.tasks import Task


class SandboxOperator(AwsOperator):
    """Base of the operators that use a sandbox's tasks. The AWS arguments matter only for files in S3.

    :param env_type: The sandbox's environment, such as `appworld` or `bfcl`.
    :param sandbox_conn_id: The sandbox's HTTP connection.
    :param env_params: A dict that is sent as `params` with each call to the environment, such as `{"sparse": True}`.
    :param prompts: `{"system": ..., "user": ...}`, or a prompt search's output. Each text is appended to the
        environment's first message of that role.
    :param seed: Fixes the order of the tasks, whatever order the sandbox lists them in.
    :param max_tasks: Use only this many of a split's tasks, chosen by `seed`.
    :param kms_key_id: The KMS key that encrypts the files written to S3.
    """

    template_fields: Sequence[str] = (
        *AwsOperator.template_fields,
        *("sandbox_conn_id", "env_type", "env_params", "prompts", "seed", "max_tasks", "kms_key_id"),
    )
    ui_color = "#e3f2e1"

    def __init__(
        self,
        *,
        env_type: str | None = None,
        sandbox_conn_id: str = "sandbox_default",
        env_params: Any = None,
        prompts: Any = None,
        seed: int | str = 0,
        max_tasks: int | str | None = None,
        kms_key_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.env_type = env_type
        self.sandbox_conn_id = sandbox_conn_id
        self.env_params = env_params
        self.prompts = prompts
        self.seed = seed
        self.max_tasks = max_tasks
        self.kms_key_id = kms_key_id

    def _tasks(self, sandbox: SandboxClient, split: Any, *, min_rows: int = 0) -> list[Task]:
        from airflow_agentrft.agents.messages import checked_prompts
        from airflow_agentrft.agents.tasks import Task, in_epochs

        env_type, split = required_text("env_type", self.env_type), required_text("split", split)
        params, seed = rendered.mapping("env_params", self.env_params), whole_number("seed", self.seed, least=0)
        prompts = checked_prompts(
            rendered.mapping("prompts", self.prompts) if isinstance(self.prompts, str) else self.prompts
        )
        limit = None if rendered.is_empty(self.max_tasks) else whole_number("max_tasks", self.max_tasks)
        if not (ids := sandbox.task_ids(env_type, split, params)):
            raise InvalidInputError(f"The sandbox has no {env_type} tasks in the split {split!r}. Choose another.")
        chosen = list(in_epochs(ids, seed=seed))[:limit]
        return [Task(env_type, task_id, params, prompts) for task_id in in_epochs(chosen, seed=seed, min_rows=min_rows)]

    def _file_uri(self, name: str, suffix: str = "") -> str:
        uri = required_text(name, getattr(self, name))
        placed = all(split_s3_uri(uri)) if is_s3_uri(uri) else Path(uri).is_absolute()
        if not placed or uri.endswith("/") or not uri.endswith(suffix):
            raise InvalidInputError(
                f"{name} must name a file, as s3://bucket/name{suffix} or /path/name{suffix}: {uri!r}."
            )
        return uri

    def _s3_for(self, uri: str) -> Any:
        return self.hook.client("s3") if is_s3_uri(uri) else None

    def _store(self, local: Path, uri: str) -> None:
        from airflow_agentrft.datasets.storage import store

        store(local, uri, self._s3_for(uri), rendered.text("kms_key_id", self.kms_key_id))


class EpisodeOperator(SandboxOperator, SkipsInPlan):
    """Base of the operators that play episodes on the worker, with a model behind an OpenAI-compatible API.

    :param model_name: The `model` field of each request.
    :param model_conn_id: An HTTP connection to the model's API. Its address usually ends in `/v1`.
    :param sampling: More fields for each request, such as `{"temperature": 0.7}`.
    :param concurrency: How many episodes run at once.
    :param max_turns: An episode ends after this many turns, and is scored on what the model has done.
    :param episode_timeout: Seconds for one episode. The model gets four fifths of them, and the rest is kept for
        scoring.
    """

    template_fields: Sequence[str] = (
        *SandboxOperator.template_fields,
        *("model_name", "model_conn_id", "sampling", "concurrency", "max_turns", "episode_timeout"),
    )

    def __init__(
        self,
        *,
        model_name: str | None = None,
        model_conn_id: str = "model_default",
        sampling: Any = None,
        concurrency: int | str = 8,
        max_turns: int | str = 30,
        episode_timeout: float | timedelta | str = 540,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_name = model_name
        self.model_conn_id = model_conn_id
        self.sampling = sampling
        self.concurrency = concurrency
        self.max_turns = max_turns
        self.episode_timeout = episode_timeout
        self._player: Player | None = None

    def on_kill(self) -> None:
        if self._player:
            self._player.abort()

    @contextmanager
    def _playing(self) -> Iterator[Player]:
        from airflow_agentrft.agents.batch import Player
        from airflow_agentrft.agents.episode import Limits

        problems = rendered.Problems()
        with problems.collect():
            seconds = rendered.seconds("episode_timeout", self.episode_timeout) or Limits.max_seconds
            limits = Limits(whole_number("max_turns", self.max_turns), seconds)
        with problems.collect():
            concurrency = whole_number("concurrency", self.concurrency)
        with problems.collect():
            model_name = required_text("model_name", self.model_name)
            model = chat_endpoint(self.model_conn_id, model_name, rendered.mapping("sampling", self.sampling))
        problems.raise_any()
        with closing(model), SandboxHook(self.sandbox_conn_id).get_conn() as sandbox:
            self._player = Player(sandbox, model, limits, concurrency)
            try:
                yield self._player
            finally:
                self._player = None
