"""Many DAG runs under a model of Airflow that a test steps by hand.

The DAGs, the registry's operators, boto3 and the local service are real. Training and scoring are stood in for by the
XComs that they would leave. A worker pauses on either side of each AWS call, so runs can overlap and crash anywhere.
"""

import json
from collections import defaultdict
from datetime import UTC, datetime

from airflow.sdk import DAG
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowSkipException,
    DownstreamTasksSkipped,
    TaskAwaitingInput,
)

import airflow_agentrft as rft
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.runtime.evaluation_record import record_start
from tests.support.registry import defaults
from tests.support.stepped_airflow import Worker

MIN_GAIN = 0.01


def retraining(service):
    with DAG("retrain", default_args=defaults(service)) as dag:
        in_use = rft.LatestModelOperator(task_id="in_use", fallback=service.model)
        before = rft.ModelEvaluationOperator(task_id="before", model=in_use.output, benchmark="mmlu")
        sft = rft.SFTOperator(task_id="sft", model=in_use.output, training_dataset=service.datasets["SFT"])
        after = rft.ModelEvaluationOperator(task_id="after", model=sft.output, benchmark="mmlu")
        rule = {"min_gain": {"accuracy": MIN_GAIN}}
        gate = rft.QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, **rule)
        review = gate >> rft.ReviewModelOperator(task_id="review", model=sft.output)
        review >> rft.PromoteModelOperator(task_id="write", model=sft.output, trigger_rule="none_failed")
    return dag


def rollback(service):
    with DAG("rollback", default_args=defaults(service)) as dag:
        rft.RollbackModelOperator(task_id="write")
    return dag


def rejection_of_the_latest(service):
    with DAG("reject", default_args=defaults(service)) as dag:
        in_use = rft.LatestModelOperator(task_id="in_use")
        rft.PromoteModelOperator(task_id="write", model=in_use.output, approval_status="Rejected")
    return dag


class Store(dict):
    def set(self, key, value, **_):
        self[key] = json.loads(json.dumps(value))


class Instance:
    map_index, id = -1, None

    def __init__(self, run, task_id):
        self.run, self.task_id, self.dag_id, self.run_id = run, task_id, run.dag.dag_id, run.run_id
        self.try_number, self.task = run.tries[task_id], run.dag.task_dict[task_id]

    def xcom_push(self, key, value):
        self.run.xcoms[self.task_id].set(key, value)

    def xcom_pull(self, task_ids, key="return_value", default=None, **_):
        return self.run.xcoms[task_ids].get(key, default)

    def get_task_states(self, dag_id, task_ids, run_ids):
        return {self.run_id: {task_id: self.run.states[task_id] for task_id in task_ids}}


class Run:
    """Its tasks run one at a time, in the order in which the DAG defines them."""

    def __init__(self, dag, run_id, service, chance):
        self.dag, self.run_id, self.service, self.chance = dag, run_id, service, chance
        self.states = dict.fromkeys(dag.task_dict)
        self.xcoms, self.stores, self.tries = defaultdict(Store), defaultdict(Store), defaultdict(int)
        self.worker = self.error = None
        self.run_after, self.clear_number = datetime.now(UTC), 0

    @property
    def next_task(self):
        unfinished = (name for name, state in self.states.items() if state in (None, "running"))
        return None if "failed" in self.states.values() else next(unfinished, None)

    @property
    def candidate(self):
        return self.xcoms["sft"].get("return_value")

    def step(self):
        """Up to the worker's next pause."""
        self.worker = self.worker or Worker(self._try)
        self.worker.switch()
        if self.worker.dead:
            self.worker = None

    def crash(self):
        """The task is then up for a retry."""
        while self.worker and not self.worker.dead:
            self.worker.throw()
        self.worker = None

    def clear(self, task_ids):
        self.crash()
        self.states |= dict.fromkeys(task_ids)

    def _try(self):
        name, self.error = self.next_task, None
        written = self.dag.task_dict[name]
        # Airflow's own protection reaches only direct children.
        if any(self._holds_back(parent, written) for parent in written.upstream_task_ids):
            self.states[name] = "skipped"
            return
        self.tries[name] += 1
        self.xcoms[name].clear()
        self.states[name], ti, task = "running", Instance(self, name), written.prepare_for_execution()
        context = {"ti": ti, "task_instance": ti, "task": task, "task_state_store": self.stores[name]}
        context["dag_run"] = self
        task.render_template_fields(context)
        try:
            ti.xcom_push("return_value", self._execute(task, context))
            self.states[name] = "success"
        except DownstreamTasksSkipped as skip:
            self.states |= {name: "success"} | {each: self.states[each] or "skipped" for each in skip.tasks}
        except AirflowSkipException as error:
            self.states[name], self.error = "skipped", error
        except Exception as error:
            if not (isinstance(error, AirflowFailException) or task.is_final(error)):
                raise
            self.states[name], self.error = "failed", error

    def _holds_back(self, parent, task):
        skipped_by_it = task.task_id in self.xcoms[parent].get("skipmixin_key", {}).get("skipped", ())
        return skipped_by_it or (self.states[parent] == "skipped" and task.trigger_rule == "all_success")

    def _execute(self, task, context):
        if isinstance(task, rft.SFTOperator):
            return self.service.add_package(quality=round(self.chance.uniform(0.2, 1), 2))
        if isinstance(task, rft.ModelEvaluationOperator):
            job = Job("scoring", "TrainingJob", "arn", "Completed", source_model_package_arn=task.model)
            record_start(context, task.hook.aws, job, [])
            return {"accuracy": {each.arn: each.quality for each in self.service.packages()}.get(task.model, 0.1)}
        if isinstance(task, rft.ReviewModelOperator) and self.chance.random() < 0.5:
            raise AirflowSkipException("This run was triggered without a review.")
        try:
            return task.execute(context)
        except TaskAwaitingInput:
            answer = "Reject" if self.chance.random() < 0.25 else "Approve"
            user, now = {"id": "1", "name": "reviewer"}, datetime.now(UTC)
            event = {"chosen_options": [answer], "params_input": {}, "responded_by_user": user, "responded_at": now}
            task.execute_complete(context, event)
            return None
