"""Runs the chain and the serving DAG, and reports."""

import time
from contextlib import suppress
from math import inf

import boto3
from rich.console import Console

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.cost.prices import PriceList, dollars
from airflow_agentrft.jobs.cost.report import cost_report
from airflow_agentrft.local.airflow.client import Run
from airflow_agentrft.local.airflow.stack import AirflowStack
from airflow_agentrft.local.demo.progress import Stage, follow
from airflow_agentrft.local.demo.stack import demo_stack
from airflow_agentrft.local.demo.weekly import WEAK_RUN
from airflow_agentrft.local.service import LocalService
from airflow_agentrft.serving.chat import chat

DAG_ID = "customization_chain"
SERVING_DAG_ID = "on_new_model"
_TRAINERS = ("sft", "dpo", "rlvr", "rlaif", "agent_rft")
_METRIC = "eval/reward/mean"
_QUESTION = "Where is my order?"
_TIMEOUT = 1200
_LOG_LINES = 30
_MORE_RUNS: list[tuple[str, str, dict[str, bool], str]] = [
    ("weekly_retraining", "a_better_model", {}, "Passes the gate, and is served."),
    ("weekly_retraining", WEAK_RUN, {}, "The gate rejects it, and shows the rows that got worse."),
    ("weekly_retraining", "for_your_review", {"review": True}, "Waits for your answer, and so do later weekly runs."),
    ("learning_rate_sweep", "three_rates", {}, "Drops the slowest trial, and picks the best."),
]


def run_demo(*, keep: bool, train_model: str | None = None) -> bool:
    """Return whether every run succeeded."""
    # No wrapping and no markup: an ARN must come out whole, and a log as it was written.
    console, began = Console(soft_wrap=True, markup=False, highlight=False, emoji=False), time.monotonic()
    console.print("Starting the local SageMaker service, MLflow, a sandbox and Airflow. No AWS account is used.")
    with demo_stack(train_model=train_model) as (service, stack):
        results = f"Training and its metrics are {service.backend.label}."
        demo = _Demo(console, service, stack, train_model)
        console.print(f"Running {DAG_ID} on the Airflow at {stack.url}. {results}\n")
        run = stack.trigger(DAG_ID)
        stack.unpause(SERVING_DAG_ID)  # A paused DAG misses its asset's events.
        succeeded = demo.train(run)
        if succeeded and run.xcom("promote"):
            succeeded = demo.serve()
        demo.report_cost(run)
        console.print(f"\n{'Done' if succeeded else 'Failed'} in {time.monotonic() - began:.0f} s. {results}")
        if keep:
            with suppress(KeyboardInterrupt):
                demo.stay_up()
    return succeeded


class _Demo:
    def __init__(self, console: Console, service: LocalService, stack: AirflowStack, train_model: str | None) -> None:
        self._console, self._service, self._stack, self._train_model = console, service, stack, train_model
        session = boto3.Session("testing", service.secret_key, region_name=service.region)
        self._aws = AwsClients(session, endpoint_for=lambda _: service.url)

    def train(self, run: Run) -> bool:
        say, stages = self._console.print, self._follow(run)
        say("\nModel packages, as read back from XCom:")
        for stage in (stage for stage in stages if stage.task_id in _TRAINERS):
            say(f"  {stage.task_id:10} {run.xcom(stage.task_id) or f'none ({stage.state})'}")
        curves = (job.metrics.get("training/num_trajectories", []) for job in self._service.jobs)
        if episodes := int(sum(count for curve in curves for _, count in curve)):
            player = self._train_model or "a script in place of a model"
            say(f"\nAgentRFT played {episodes} episodes in the sandbox, through the bridge, with {player}.")
        if promoted := run.xcom("promote"):
            say(f"Its model scored {run.xcom('after')[_METRIC]:.2f} on held-out tasks, and passed the gate.")
            say(f"Approved: {promoted}")
        elif (verdict := run.xcom("gate")) and not verdict["passed"]:
            say(f"The gate rejected its model, so nothing is served. {' '.join(verdict['failures'])}")
        return self._succeeded(run, stages)

    def serve(self) -> bool:
        self._console.print(f"\nThe approval starts {SERVING_DAG_ID}.\n")
        [run] = self._stack.processes.wait_for(lambda: self._stack.admin.runs(SERVING_DAG_ID), "the serving DAG's run")
        if not self._succeeded(run, self._follow(run)):
            return False
        deployment = run.xcom("deploy")
        self._console.print(f"\nAsked the endpoint {deployment['endpoint_name']}: {_QUESTION}")
        self._console.print(f"It answered: {chat(self._aws, deployment, _QUESTION)}")
        return True

    def report_cost(self, run: Run) -> None:
        cost = cost_report(self._aws, PriceList(self._aws), dag_id=run.dag_id, run_id=run.run_id)
        self._console.print(f"\nThe run's jobs would have cost {dollars(cost['usd'])}, at the local service's prices:")
        for job in cost["jobs"]:
            self._console.print(f"  {job['task_id']:10} {dollars(job['usd'])}")

    def stay_up(self) -> None:
        say, service, stack = self._console.print, self._service, self._stack
        if not self._train_model:
            self._fill_the_screens()
        say(f"\nAirflow    {stack.url}/dags/{DAG_ID}")
        say(f"Login      {stack.admin.username} / {stack.admin.password}")
        say(f"MLflow     {service.mlflow.url}")
        say(f"SageMaker  {service.url} (region {service.region}, any keys)")
        say("Press Ctrl-C to stop it all and delete its data.")
        stack.processes.wait_for(lambda: False, "Ctrl-C", timeout=inf, every=1)

    def _fill_the_screens(self) -> None:
        """Airflow works through these while the user logs in."""
        self._console.print("\nThese runs have started, and take a few minutes:")
        for dag_id, run_id, conf, shows in _MORE_RUNS:
            self._stack.trigger(dag_id, conf, run_id)
            self._console.print(f"  {dag_id:20} {run_id:15} {shows}")

    def _follow(self, run: Run) -> list[Stage]:
        return follow(run, self._stack, self._service, self._console, inf if self._train_model else _TIMEOUT)

    def _succeeded(self, run: Run, stages: list[Stage]) -> bool:
        """Also shows why not."""
        for stage in (stage for stage in stages if stage.state == "failed"):
            self._console.print(f"\nThe end of {stage.task_id}'s log:", style="red")
            self._console.print("\n".join(self._stack.task_log(run, stage.task_id).splitlines()[-_LOG_LINES:]))
        return run.state() == "success"
