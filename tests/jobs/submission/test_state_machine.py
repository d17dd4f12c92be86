"""The guarantees under any order of crashes, retries, clears, lost replies and faults."""

import itertools
from datetime import timedelta

import pytest
from airflow.sdk.exceptions import AirflowTaskTimeout
from botocore.exceptions import BotoCoreError, ClientError
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from airflow_agentrft import errors
from airflow_agentrft.jobs.polling import create_queue
from airflow_agentrft.local.service import Outcome
from tests.support.stepped_airflow import WAITING_FOR_A_WORKER, SteppedTask, pausing_clients
from tests.support.tasks import both_apis, both_ways, trainer

TIMEOUT = timedelta(hours=1)
FAULTS = ["lost_reply", "drop", "throttle", "server_error", "expired_token"]
ENDS = {
    "complete": lambda job: job.complete(),
    "capacity": lambda job: job.fail(Outcome.CAPACITY, package=True),
    "bad input": lambda job: job.fail("ClientError: bad rows", package=True),
    "stopped by someone": lambda job: job.stop(),
}
EXPECTED_ERRORS = (errors.AgentRFTError, AirflowTaskTimeout, BotoCoreError, ClientError, RuntimeError)


class OneTask(RuleBasedStateMachine):
    """What may justify a new job or a stop is tracked here, from the events alone, and never read from the task."""

    def __init__(self, service, aws, technique, deferrable):
        super().__init__()
        self.service, self.technique, self.deferrable = service, technique, deferrable
        service.reset()
        service.default_outcome = Outcome(hold=True, stop_seconds=float("inf"))
        self.patch = pytest.MonkeyPatch()
        self.task = SteppedTask(self.patch, aws, self.make_operator)
        self.edition, self.editions_this_try = 0, set()
        self.known_jobs, self.may_replace, self.may_stop = 0, True, set()
        self.faults, self.late_kills, self.others, self.cleared_outputs = [], [], [], set()
        self.typo, self.of_deleted_runs = False, set()

    def make_operator(self):
        self.editions_this_try.add(str(self.edition))
        return trainer(
            self.service,
            self.technique,
            aws_conn_id=None,
            base_job_name="own",
            check_dataset=False,
            request_overrides={"RoleArn": 0} if self.typo else None,
            deferrable=self.deferrable,
            execution_timeout=TIMEOUT,
            poll_interval=0.002,
            s3_output_path=f"{self.service.output_path}/{self.edition}",
            tags={"edition": str(self.edition)},
        )

    @property
    def jobs(self):
        return [job for job in self.service.jobs if job.name.startswith("own") and job.name not in self.of_deleted_runs]

    def with_status(self, *statuses):
        return [job for job in self.jobs if job.status in statuses]

    def user_intervened(self):
        self.may_replace, self.known_jobs = True, len(self.jobs)
        self.may_stop |= {job.name for job in self.jobs}

    def awaits_a_live_job(self):
        trigger = self.task.trigger
        return not trigger["slot"] and self.service.job(trigger["job"]["name"]).running

    @initialize(quota=st.sampled_from([1, 100]), effects=st.integers(0, 30))
    def begin(self, quota, effects):
        self.service.quotas = {"customization": quota, "AgentRFT": quota}
        self.work(effects)

    @precondition(lambda self: self.task.busy or self.task.state in WAITING_FOR_A_WORKER)
    @rule(effects=st.integers(0, 30) | st.just(10_000))
    def work(self, effects):
        if not self.task.busy:
            if self.task.event is None:
                self.editions_this_try.clear()
            self.task.start()
        self.task.step(effects)

    @precondition(lambda self: self.task.busy or self.task.state in WAITING_FOR_A_WORKER)
    @rule()
    def work_until_idle(self):
        self.work(10_000)

    @precondition(lambda self: self.task.worker)
    @rule()
    def worker_crashes(self):
        self.task.crash()

    @precondition(lambda self: self.task.trigger)
    @rule(failover=st.booleans())
    def triggerer_runs_and_goes_down(self, failover):
        self.service.calls.clear()

        def has_looked():
            return any(call.code == "OK" for call in self.service.calls_to("Describe*Job"))

        self.task.poll(has_looked if self.awaits_a_live_job() else None)
        if failover and self.task.state == "deferred":
            self.task.kill_trigger(self.task.trigger)

    @precondition(lambda self: self.with_status("InProgress"))
    @rule(end=st.sampled_from(["complete", *ENDS]))
    def job_ends(self, end):
        ENDS[end](self.with_status("InProgress")[0])
        self.may_replace |= end == "capacity"

    @precondition(lambda self: self.with_status("Stopping") or self.others)
    @rule()
    def slot_comes_free(self):
        for job in self.with_status("Stopping"):
            job.finish_stopping()
        while self.others:
            other = self.others.pop()
            other.finish_stopping() if other.status == "Stopping" else other.complete()

    @precondition(lambda self: not self.service.running)
    @rule()
    def another_job_takes_a_slot(self):
        self.others += self.service.add_jobs(1, self.technique)

    @precondition(lambda self: all(fault.hits == fault.times for fault in self.faults))
    @rule(fault=st.sampled_from(FAULTS), call=st.sampled_from(["Create", "Describe"]), times=st.integers(1, 2))
    def calls_fail(self, fault, call, times):
        self.faults.append(self.service.inject(fault, f"{call}*Job", times=times))

    @precondition(lambda self: self.task.busy or (self.task.trigger and not self.task.trigger["slot"]))
    @rule(fault=st.sampled_from(["lost_reply", "unavailable"]))
    def long_outage(self, fault):
        outage = self.service.inject(fault)
        try:
            if self.task.busy:
                self.task.step()
            else:
                self.task.poll(outage_limit=0)
        finally:
            outage.clear()

    @precondition(lambda self: self.task.worker or self.task.trigger)
    @rule()
    def execution_timeout_passes(self):
        self.task.airflow.clock_ahead += 2 * TIMEOUT.total_seconds()
        if self.task.worker:
            self.task.time_out_worker()
        else:
            self.task.poll()
            self.task.start()
        self.task.step()
        self.user_intervened()
        assert not self.with_status("InProgress"), "a job outlived execution_timeout"

    @precondition(lambda self: self.task.worker or self.task.trigger)
    @rule(signal_in_time=st.booleans())
    def user_marks_it_failed(self, signal_in_time):
        if cancelled := self.task.interrupt("failed", signal_in_time):
            self.task.kill_trigger(cancelled)
        self.user_intervened()
        assert not self.with_status("InProgress"), "a job outlived its task"

    @precondition(lambda self: self.task.try_number)
    @rule(signal_in_time=st.booleans(), pool_is_full=st.booleans(), fewer_retries=st.booleans())
    def user_clears_it(self, signal_in_time, pool_is_full=False, fewer_retries=False):
        adoptable = isinstance(self.task.error, errors.LostContactError) and self.with_status("InProgress")
        self.cleared_outputs.add(self.task.output)
        if fewer_retries and not self.task.worker:  # So few that max_tries stays as it is.
            self.task.retries = max(0, self.task.max_tries - self.task.try_number)
        cancelled = self.task.clear(signal_in_time)
        if not adoptable:
            self.user_intervened()
        if cancelled and pool_is_full:
            self.task.state = "scheduled"
            self.task.kill_trigger(cancelled)
            assert not self.with_status("InProgress"), "a job ran on while its cleared task waited for the pool"
        elif cancelled:
            self.late_kills.append(cancelled)

    @rule()
    def user_clears_another_task(self):
        self.task.airflow.run_clears += 1

    @precondition(lambda self: self.task.state == "deferred" and self.task.trigger["owns_job"])
    @rule(effects=st.integers(0, 30) | st.just(10_000))
    def run_is_deleted_and_made_again(self, effects):
        old_jobs = self.jobs
        self.of_deleted_runs |= {job.name for job in old_jobs}
        cancelled = self.task.delete_and_make_again()
        self.user_intervened()
        self.work(effects)
        if self.task.state in {"running", "deferred"}:
            self.task.kill_trigger(cancelled)
            assert "InProgress" not in {job.status for job in old_jobs}, "a job outlived its run"
        self.others += [job for job in old_jobs if job.running]

    @precondition(lambda self: self.task.trigger and self.task.trigger["owns_job"] and self.with_status("InProgress"))
    @rule()
    def contact_is_lost_and_the_retry_has_a_typo(self):
        self.long_outage("unavailable")
        if self.task.event:
            self.work_until_idle()
        self.typo = True
        if self.task.state == "up_for_retry":
            self.work_until_idle()
        self.typo = False

    @precondition(lambda self: self.late_kills)
    @rule()
    def cancelled_trigger_is_killed(self):
        self.task.kill_trigger(self.late_kills.pop())

    @precondition(lambda self: not self.task.worker)
    @rule()
    def user_edits_the_dag(self):
        self.edition += 1
        self.user_intervened()

    @invariant()
    def never_two_live_jobs(self):
        assert len(self.with_status("InProgress", "Stopping")) <= 1

    @invariant()
    def a_new_job_needs_a_reason(self):
        if new := len(self.jobs) - self.known_jobs:
            assert (new, self.may_replace) == (1, True), "the earlier job could have been adopted"
            self.known_jobs, self.may_replace = len(self.jobs), False

    @invariant()
    def no_healthy_job_is_stopped(self):
        assert {job.name for job in self.jobs if job.stop_calls} <= self.may_stop

    @invariant()
    def only_a_successful_job_gives_an_arn(self):
        good = {job.package_arn: job for job in self.with_status("Completed")}
        assert self.task.xcom.get("output_model_package_arn") in {None, *good}
        if self.task.state == "success":
            assert good[self.task.output].tags["edition"] in self.editions_this_try
            assert self.task.output not in self.cleared_outputs

    @invariant()
    def nothing_else_goes_wrong(self):
        assert self.task.error is None or isinstance(self.task.error, EXPECTED_ERRORS)

    def finish(self):
        """With no more trouble, the task comes to an end."""
        for _ in range(30):
            if self.task.state in {"success", "failed"}:
                return
            if self.task.trigger:
                self.slot_comes_free()
                for job in self.with_status("InProgress"):
                    job.complete()
                self.task.poll()
            else:
                self.work_until_idle()
            self.check_all()
        raise AssertionError(f"The task is stuck in the state {self.task.state}.")

    def check_all(self):
        self.never_two_live_jobs()
        self.a_new_job_needs_a_reason()
        self.no_healthy_job_is_stopped()
        self.only_a_successful_job_gives_an_arn()
        self.nothing_else_goes_wrong()

    def teardown(self):
        try:
            self.finish()
        finally:
            if self.task.worker:
                self.task.crash()
            self.patch.undo()


@pytest.fixture
def machine(service, unpaced, monkeypatch, technique, deferrable):
    # The worker's patience is counted in calls here, not in seconds.
    monkeypatch.setattr("tenacity.stop_after_delay.__call__", lambda _, state: state.attempt_number > 3)
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0)
    monkeypatch.setattr(create_queue, "_SPACING", 0.002)
    aws = pausing_clients()
    return lambda: OneTask(service, aws, technique, deferrable)


@both_apis
@both_ways
def test_the_guarantees_hold_in_any_order_of_events(machine, examples):
    # Shrinking would replay hundreds of examples over HTTP, and 25 steps are few enough to read.
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples(60), stateful_step_count=25, phases=[Phase.generate])
    )


@both_apis
@both_ways
@pytest.mark.parametrize("lost_reply", [False, True], ids=["answered", "unanswered"])
def test_a_crash_at_any_point_of_submit_leaves_one_job(machine, lost_reply):
    for effects in itertools.count():
        one = machine()
        try:
            if lost_reply:
                one.calls_fail("lost_reply", "Create", 1)
            one.begin(100, effects)
            if not one.task.busy:
                break
            one.worker_crashes()
            one.finish()
            assert [one.task.output] == [job.package_arn for job in one.jobs]
        finally:
            one.teardown()
    assert effects > 10


@both_apis
@pytest.mark.parametrize("deferrable", [True])
def test_a_clear_at_any_point_of_submit_ends_with_one_good_job(machine):
    for effects in itertools.count():
        one = machine()
        try:
            one.begin(100, effects)
            if not one.task.busy:
                break
            one.user_clears_it(signal_in_time=False)
            assert not one.with_status("InProgress")
            one.finish()
            assert [one.task.output] == [job.package_arn for job in one.with_status("Completed")]
        finally:
            one.teardown()
    assert effects > 10
