"""The guarantees when plain and mapped tasks share quotas, a triggerer and data that can be replaced."""

from functools import partial
from itertools import pairwise

import pytest
from airflow.sdk import DAG
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from airflow_agentrft import ModelEvaluationOperator, errors
from airflow_agentrft.jobs.polling import create_queue
from airflow_agentrft.local.service import Outcome
from tests.support.stepped_airflow import WAITING_FOR_A_WORKER, SteppedAirflow, SteppedTask, pausing_clients
from tests.support.tasks import trainer

#: Each task instance, and the quota that its jobs count against.
QUOTAS = {
    ("sft", 0): "customization",
    ("sft", 1): "customization",
    ("score", 0): "evaluation",
    ("agent", -1): "AgentRFT",
}
any_task = st.sampled_from(list(QUOTAS))


class ManyTasks(RuleBasedStateMachine):
    def __init__(self, service, aws):
        super().__init__()
        self.service = service
        service.reset()
        service.default_outcome = Outcome(hold=True)
        service.quotas = dict.fromkeys(QUOTAS.values(), 1)
        self.patch = pytest.MonkeyPatch()
        self.airflow = SteppedAirflow(self.patch, aws)
        self.tasks = self.airflow.tasks
        for key in QUOTAS:
            SteppedTask(self.patch, aws, partial(self.make_operator, key[0]), self.airflow, *key)
        self.allowed_jobs, self.may_stop = dict.fromkeys(QUOTAS, 1), set()
        self.data_version, self.trained_on = 0, {}

    def make_operator(self, task_id):
        service, shared = self.service, {"task_id": task_id, "aws_conn_id": None, "poll_interval": 0.002}
        if task_id == "agent":
            return trainer(service, "AgentRFT", resume=True, **shared)
        if task_id == "sft":
            return trainer(service, check_dataset=False, **shared)
        places = {"role": service.role_arn, "s3_output_path": service.output_path}
        return ModelEvaluationOperator(model=service.model, benchmark="mmlu", dag=DAG("dag"), **places, **shared)

    def jobs_of(self, key):
        ids = {"airflow:task-id": key[0], "airflow:map-index": str(key[1])}
        return [job for job in self.service.jobs if ids.items() <= job.tags.items()]

    def running(self, key):
        return [job for job in self.jobs_of(key) if job.running]

    def has_room(self, quota):
        return not any(self.running(key) for key in QUOTAS if QUOTAS[key] == quota)

    def is_queued(self, key):
        return bool(self.tasks[key].trigger and self.tasks[key].trigger["slot"])

    @initialize(order=st.permutations(list(QUOTAS)))
    def begin(self, order):
        for key in order:
            self.work(key)
        for key in reversed(order):
            self.a_quota_with_room_is_used(key)

    @rule(key=any_task)
    def work(self, key):
        if self.tasks[key].state in WAITING_FOR_A_WORKER:
            self.tasks[key].start()
            self.tasks[key].step()
        for job in self.jobs_of(key):
            self.trained_on.setdefault(job, self.data_version)

    @rule(key=any_task)
    def a_quota_with_room_is_used(self, key):
        """Whoever waits for another quota must not be in the way. If one is, no turn comes and this times out."""
        rivals = [each for each in QUOTAS if QUOTAS[each] == QUOTAS[key] and self.is_queued(each)]
        if rivals and self.has_room(QUOTAS[key]):
            self.airflow.poll_all([self.tasks[each] for each in rivals])
            for each in QUOTAS:
                self.work(each)
            assert not self.has_room(QUOTAS[key])

    @rule(key=any_task, failure=st.sampled_from([None, Outcome.INTERNAL, "ClientError: bad rows"]))
    def job_ends(self, key, failure):
        for job in self.running(key):
            if key[0] == "agent":
                job.step()
            job.fail(failure) if failure else job.complete()
            self.allowed_jobs[key] += failure == Outcome.INTERNAL
            self.airflow.poll_all([self.tasks[key]])
            self.work(key)

    @rule(key=any_task)
    def user_clears_it_while_the_pool_is_full(self, key):
        task = self.tasks[key]
        self.may_stop.update(self.running(key))
        self.allowed_jobs[key] = len(self.jobs_of(key)) + 1
        if cancelled := task.clear(signal_in_time=True):
            task.state = "scheduled"
            task.kill_trigger(cancelled)
        assert not self.running(key)

    @rule(key=any_task)
    def triggerer_fails_over(self, key):
        if self.tasks[key].trigger:
            self.tasks[key].kill_trigger(self.tasks[key].trigger)

    @rule()
    def data_is_replaced(self):
        self.data_version += 1
        self.service.put(self.service.datasets["AgentRFT"], [{"prompt": f"{self.data_version} {n}"} for n in range(40)])

    @rule(replaced=st.booleans())
    def agent_job_fails_and_is_cleared(self, replaced):
        """Chance alone would seldom line these up."""
        self.job_ends(("agent", -1), "ClientError: the agent is down")
        if replaced:
            self.data_is_replaced()
        self.user_clears_it_while_the_pool_is_full(("agent", -1))
        self.work(("agent", -1))

    @invariant()
    def every_job_and_every_stop_has_a_cause(self):
        assert {job for job in self.service.jobs if job.stop_calls} <= self.may_stop
        for key, allowed in self.allowed_jobs.items():
            assert len(self.jobs_of(key)) <= allowed

    @invariant()
    def a_checkpoint_comes_from_the_same_data(self):
        jobs = self.jobs_of(("agent", -1))
        for earlier, job in pairwise(jobs):
            if "InputModelPackageArn" in job.document["ModelPackageConfig"]:
                assert self.trained_on[earlier] == self.trained_on[job]

    @invariant()
    def each_task_returns_its_own_newest_job(self):
        for key, task in self.tasks.items():
            assert task.error is None or isinstance(task.error, errors.JobFailedError | errors.JobInfrastructureError)
            if task.state == "success":
                newest = self.jobs_of(key)[-1]
                assert (task.xcom["job_arn"], newest.status) == (newest.arn, "Completed")

    def teardown(self):
        self.patch.undo()


def test_the_guarantees_hold_among_many_tasks(service, unpaced, monkeypatch, examples):
    monkeypatch.setattr(create_queue, "_SPACING", 0.002)
    monkeypatch.setattr(create_queue, "_TURN", float("inf"))  # Else a starved task would get its turn by waiting.
    aws = pausing_clients()

    run_state_machine_as_test(
        lambda: ManyTasks(service, aws),
        settings=settings(max_examples=examples(8), stateful_step_count=25, phases=[Phase.generate]),
    )
