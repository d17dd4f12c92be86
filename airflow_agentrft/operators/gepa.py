"""Searches for better prompts with GEPA."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, XComArg

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError, MissingExtraError
from airflow_agentrft.hooks.sandbox import chat_endpoint
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.operators.episodes import EpisodeOperator
from airflow_agentrft.rendered import required_text, whole_number
from airflow_agentrft.runtime.compat.task_sdk import identify, redact
from airflow_agentrft.stopping import StopCondition, field_values
from airflow_agentrft.stopping.conditions import direction_notes

if TYPE_CHECKING:
    from airflow_agentrft.agents.search.problem import Problem
    from airflow_agentrft.agents.search.state import StateStore
    from airflow_agentrft.agents.search.tracking import Tracker


class GEPAOperator(EpisodeOperator):
    """Search for better prompts with GEPA, in a sandbox or with your own adapter. Needs the `gepa` extra.

    Returns a dict with the best `prompts`, their validation `score`, the `starting_score`, the `stop_reason`, and the
    numbers of `iterations`, `candidates` and `metric_calls`.

    :param prompts: The texts to start from, by name. In a sandbox the names are `system` and `user`.
    :param stop_when: A stop condition, which is checked before each iteration. It may use the metrics
        `best_score_on_valset` and `val_program_average`.
    :param reflection_model: The name of the model that rewrites prompts, or a function from text to text.
    :param reflection_conn_id: That model's connection. The default is `model_conn_id`.
    :param train_split: The sandbox's tasks whose transcripts the reflection model reads.
    :param val_split: The sandbox's tasks on which the candidates are ranked.
    :param adapter: A GEPA adapter, to use in place of `env_type`. Pass its class, or a function that makes it, to keep
        heavy imports out of DAG parsing.
    :param trainset: With `adapter`, the list of examples to learn from.
    :param valset: With `adapter`, the examples on which the candidates are ranked. The default is `trainset`.
    :param state_uri: A file, in S3 or on the worker, from which a retry resumes. It holds a pickle, so keep it where
        only Airflow can write. In a task loop, each round appends its number, as in `search.state.2`.
    :param gepa_options: More keywords for `gepa.optimize`. Set `perfect_score` here if the best reward is not 1.
        Without it, a reward above 1 fails the task.
    :param mlflow_resource_arn: A SageMaker MLflow app to log to.
    :param mlflow_tracking_uri: Any other MLflow server to log to.
    :param mlflow_experiment_name: The MLflow experiment. The default is the DAG's id.
    :param mlflow_run_name: The MLflow run's name. The default joins the task's id and the DAG run's.
    """

    template_fields: Sequence[str] = (
        *EpisodeOperator.template_fields,
        *("stop_when", "reflection_model", "reflection_conn_id", "train_split", "val_split", "trainset", "valset"),
        *("state_uri", "gepa_options", "mlflow_resource_arn", "mlflow_tracking_uri"),
        *("mlflow_experiment_name", "mlflow_run_name"),
    )

    def __init__(
        self,
        *,
        prompts: Any,
        stop_when: StopCondition,
        reflection_model: str | Callable[[str], str] | None = None,
        reflection_conn_id: str | None = None,
        train_split: str = "train",
        val_split: str = "val",
        adapter: Any = None,
        trainset: Any = None,
        valset: Any = None,
        state_uri: str | None = None,
        gepa_options: Mapping[str, Any] | None = None,
        mlflow_resource_arn: str | None = None,
        mlflow_tracking_uri: str | None = None,
        mlflow_experiment_name: str | None = None,
        mlflow_run_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(prompts=prompts, **kwargs)
        self.stop_when = stop_when
        # Airflow calls a function that it finds in a template field, so a function is stored apart.
        self.reflection_model = None if callable(reflection_model) else reflection_model
        self._reflection_function = reflection_model if callable(reflection_model) else None
        self.reflection_conn_id = reflection_conn_id
        self.train_split = train_split
        self.val_split = val_split
        self.adapter = adapter
        self.trainset = trainset
        self.valset = valset
        self.state_uri = state_uri
        self.gepa_options = gepa_options
        self.mlflow_resource_arn = mlflow_resource_arn
        self.mlflow_tracking_uri = mlflow_tracking_uri
        self.mlflow_experiment_name = mlflow_experiment_name
        self.mlflow_run_name = mlflow_run_name
        self._killed: threading.Event | None = None
        XComArg.apply_upstream_relationship(self, field_values(stop_when))

    def execute(self, context: Context) -> dict[str, Any]:
        self._killed = threading.Event()
        if not find_spec("gepa"):
            raise MissingExtraError.of("gepa", "GEPAOperator")
        from airflow_agentrft.agents.search.run import Search, stop_problems

        if problems := stop_problems(self.stop_when):
            raise InvalidInputError(problems)
        for note in direction_notes(self.stop_when):
            self.log.info("%s", note)
        instance = identify(context["ti"])
        with self._problem() as problem, self._tracker(instance) as tracker:
            return Search(
                replace(problem, inputs={**problem.inputs, **instance.to_json()}),
                self.stop_when,
                store=self._state_store(instance),
                tracker=tracker,
                interrupted=self._killed,
                s3_client_factory=lambda: self.hook.client("s3"),
                redact=redact,
            ).run()

    def on_kill(self) -> None:
        if self._killed:
            self._killed.set()
        super().on_kill()

    @contextmanager
    def _problem(self) -> Iterator[Problem]:
        from airflow_agentrft.agents.messages import bare_prompts
        from airflow_agentrft.agents.search.adapter import SandboxAdapter, reflection_through
        from airflow_agentrft.agents.search.problem import Problem

        if (self.adapter is None) == rendered.is_empty(self.env_type):
            raise InvalidInputError("Give either env_type, to search in a sandbox, or adapter with trainset.")
        self.prompts = bare_prompts(rendered.literal(self.prompts))
        options = {
            "seed": whole_number("seed", self.seed, least=0),
            **rendered.mapping("gepa_options", self.gepa_options),
        }
        with ExitStack() as stack:
            reflect: Callable[[str], str] | None = self._reflection_function
            if name := rendered.text("reflection_model", self.reflection_model):
                endpoint = chat_endpoint(self.reflection_conn_id or self.model_conn_id, name)
                reflect = reflection_through(stack.enter_context(closing(endpoint)))
            inputs = {"reflection_model": name or self._reflection_function}
            if self.adapter is None:
                player = stack.enter_context(self._playing())
                adapter = SandboxAdapter(player)
                train, val = (self._tasks(player.sandbox, split) for split in (self.train_split, self.val_split))
                inputs |= {key: getattr(self, key) for key in ("model_conn_id", "model_name", "sampling", "max_turns")}
            else:
                is_made = hasattr(self.adapter, "evaluate") and not isinstance(self.adapter, type)
                adapter = self.adapter() if callable(self.adapter) and not is_made else self.adapter
                train = rendered.literal(self.trainset)
                val = train if rendered.is_empty(self.valset) else rendered.literal(self.valset)
            yield Problem(self.prompts, adapter, train, val, reflect, options, inputs)

    def _state_store(self, instance: TaskInstanceId) -> StateStore | None:
        from airflow_agentrft.agents.search.state import StateStore

        if rendered.is_empty(self.state_uri):
            self.log.info("There is no state_uri, so a retry would start the search again.")
            return None
        uri = self._file_uri("state_uri")
        if instance.in_loop:
            uri += f".{instance.iteration}"
        return StateStore(uri, self._s3_for(uri), lambda local: self._store(local, uri))

    @contextmanager
    def _tracker(self, instance: TaskInstanceId) -> Iterator[Tracker | None]:
        arn = rendered.text("mlflow_resource_arn", self.mlflow_resource_arn)
        if not (uri := rendered.text("mlflow_tracking_uri", self.mlflow_tracking_uri) or arn):
            yield None
            return
        if not find_spec("mlflow") or (uri == arn and not find_spec("sagemaker_mlflow")):
            raise MissingExtraError.of("gepa", "Logging a prompt search to MLflow")
        from airflow_agentrft.agents.search.tracking import tracking

        with tracking(
            uri,
            session=self.hook.aws.session if uri == arn else None,
            experiment=required_text("mlflow_experiment_name", self.mlflow_experiment_name or self.dag_id),
            name=self.mlflow_run_name or f"{instance.label}-{instance.run_id}",
            tags={f"airflow.{key}": str(value) for key, value in instance.to_json().items()},
        ) as tracker:
            yield tracker
