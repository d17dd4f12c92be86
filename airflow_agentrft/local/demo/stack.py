"""Starts the local service and an Airflow that holds the examples."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from airflow_agentrft.local.airflow.stack import AirflowStack
from airflow_agentrft.local.demo.examples import (
    POOLS,
    enlarge_rl_data,
    example_connections,
    examples_folder,
    order_agent_arn,
    script_jobs,
    seed_examples,
)
from airflow_agentrft.local.demo.order_agent import OrderAgent
from airflow_agentrft.local.model import SimulatedModelServer
from airflow_agentrft.local.rollouts.backend import AgentBackend, bridged
from airflow_agentrft.local.sandbox import SandboxServer
from airflow_agentrft.local.service import LocalService

_ROLLOUTS_A_STEP = 16


@contextmanager
def demo_stack(
    *, dags: Path | None = None, train_model: str | None = None, template_database: Path | None = None
) -> Iterator[tuple[LocalService, AirflowStack]]:
    """The local service, MLflow, the example sandbox, and an Airflow that is ready to run any of the examples.

    :param dags: A folder to run in place of the examples.
    :param train_model: A Hugging Face model that the jobs really train. Without one they are simulated.
    :param template_database: A migrated SQLite file for Airflow to start from.
    """
    with ExitStack() as started:
        service = started.enter_context(LocalService(step_seconds=0.5, phase_seconds=0.25))
        service.mlflow.launch()  # It starts while Airflow does.
        sandbox, model = started.enter_context(SandboxServer()), started.enter_context(SimulatedModelServer())
        stack = AirflowStack(
            dags or examples_folder(),
            env=service.env,
            # On a very busy machine Airflow can lose a try, and the default wait of five minutes looks like a hang.
            settings={"core.default_task_retry_delay": 5},
            variables=seed_examples(service),
            connections=example_connections(service, sandbox.url, model.url),
            template_database=template_database,
        )
        backend = started.enter_context(_back_end(service, sandbox.url, train_model))
        started.enter_context(stack)
        backend.agents[order_agent_arn(service)] = OrderAgent(service, stack.processes)
        stack.admin.upsert("pools", POOLS)
        service.mlflow.start()
        yield service, stack


def _back_end(service: LocalService, sandbox_url: str, train_model: str | None) -> AbstractContextManager[AgentBackend]:
    if train_model is None:
        enlarge_rl_data(service)
        script_jobs(service)
        return bridged(service, sandbox_url, max_rollouts=_ROLLOUTS_A_STEP)
    from airflow_agentrft.local.rehearsal.demo import rehearsing

    return rehearsing(service, train_model, sandbox_url)
