"""A task and a run spend no more than their caps, plus the time to stop, and no job is stopped within its allowance."""

import itertools
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from airflow_agentrft import ModelEvaluationOperator, errors
from airflow_agentrft.jobs.polling import create_queue
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.stopping import Point
from airflow_agentrft.triggers.live_reporter import LiveReporter
from tests.support.stepped_airflow import WAITING_FOR_A_WORKER, SteppedAirflow, SteppedTask, pausing_clients
from tests.support.tasks import trainer

MAX_COST, MAX_RUN_COST = 40, 100
PRICES = """{
    "RLVR/*": {"hour": 80},
    "SFT/*": {"million_tokens": 5000},
    "Evaluation/*": {"million_tokens": 2000},
    "AgentRFT/*": {"million_prefill_tokens": 200, "million_sample_tokens": 500, "million_train_tokens": 600}
}"""
PER_MILLION = {"SFT": {"Train": 5000}, "Evaluation": {"Train": 2000}}
PER_MILLION["AgentRFT"] = {"Prefill": 200, "Sample": 500, "Train": 600}
#: What a job may overshoot by. For AgentRFT it is one step of a held job, at those prices.
STEP = {"SFT": 0, "Evaluation": 0, "AgentRFT": 1.4}
#: A held job's step takes 8 rows.
ROWS, SFT_STEPS = 48, 6
#: Real time passes too, and no more than this between a job's runtime limit and the test ending the job.
HOURLY_SLACK = 5 * 80 / 3600
TECHNIQUES = {"rl": "RLVR", "agent": "AgentRFT", "sft": "SFT"}
INSTANCES = [("rl", 0), ("rl", 1), ("agent", -1), ("sft", -1), ("score", -1)]
any_task = st.sampled_from(INSTANCES)


class CappedRun(RuleBasedStateMachine):
    """What a job costs is worked out here from the service's own state, and never read from the task."""

    def __init__(self, service, aws, figures):
        super().__init__()
        self.service, self.patch, self.reports = service, pytest.MonkeyPatch(), 0
        #: By job name: the allowance that it started with, and whether a cap stopped it.
        self.allowances, self.cut_short, self.figures = {}, set(), figures
        service.reset()
        service.default_outcome = Outcome(hold=True, steps=1000)
        service.inject("access_denied", "GetProducts")
        self.airflow = SteppedAirflow(self.patch, aws)
        self.tasks = self.airflow.tasks
        for key in INSTANCES:
            SteppedTask(self.patch, aws, partial(self.make_operator, key[0]), self.airflow, *key)
        report = LiveReporter._report

        async def counted(*arguments):
            await report(*arguments)
            self.reports += 1

        def read_logged_tokens(history, aws, job):
            """In place of an MLflow server, which would take too long to start."""
            logged = next(each for each in service.jobs if each.name == job.name).metrics
            for name in history._others:
                history._others[name] = SimpleNamespace(own=[Point(*each) for each in logged.get(name, ())])

        self.patch.setattr(LiveReporter, "_report", counted)
        self.patch.setattr(HistoryReader, "read", read_logged_tokens)

    def make_operator(self, task_id):
        shared = {"aws_conn_id": None, "poll_interval": 0.002, "max_cost": MAX_COST, "max_run_cost": MAX_RUN_COST}
        own = {"rl": {"check_dataset": False}, "sft": {"hyperparameters": {"max_epochs": 1}}}
        own["agent"] = {"check_dataset": False, "hyperparameters": {"global_batch_size": 32, "group_size": 2}}
        service = self.service
        rows = service.put(service.datasets["SFT"], [{"prompt": f"{n}", "completion": "a"} for n in range(ROWS)])
        scoring = {"evaluator": "prime_math", "dataset": rows, "hyperparameters": {"max_new_tokens": 64}}
        places = {"model": service.model, "role": service.role_arn, "s3_output_path": service.output_path}
        with DAG("dag") as dag:
            for name, technique in TECHNIQUES.items():
                trainer(self.service, technique, task_id=name, **shared, **own[name])
            ModelEvaluationOperator(task_id="score", **places, **scoring, **shared)
        return dag.get_task(task_id)

    def jobs_of(self, key):
        ids = {"airflow:task-id": key[0], "airflow:map-index": str(key[1])}
        return [job for job in self.service.jobs if ids.items() <= job.tags.items()]

    def seconds(self, job):
        return (job.ended or job.account.now()) - job.created

    def cost(self, job):
        if job.kind == "RLVR":
            return self.seconds(job) * 80 / 3600
        return sum(count * PER_MILLION[job.kind][kind] for kind, count in job.tokens.items() if count) / 1e6

    def within(self, cap, jobs):
        return sum(self.cost(job) - STEP.get(job.kind, HOURLY_SLACK) for job in jobs) <= cap

    def watch(self, key):
        """Run the task's trigger until it has judged the job as it is now, or has fired."""
        task, before = self.tasks[key], self.reports
        if task.trigger:
            task.poll(until=lambda: self.reports > before and any(job.running for job in self.jobs_of(key)))

    @initialize(order=st.permutations(INSTANCES), pace=st.integers(1, 9))
    def all_start_at_once(self, order, pace):
        for _ in range(2):  # A mapped task first waits for its turn.
            for key in order:
                self.work(key, 0)
            while any(task.busy for task in self.tasks.values()):
                for key in order:
                    self.tasks[key].step(pace)
            for key in order:
                if self.tasks[key].trigger and self.tasks[key].trigger["slot"]:
                    self.tasks[key].poll()

    @rule(key=any_task, effects=st.integers(0, 40) | st.just(10_000))
    def work(self, key, effects=10_000):
        task = self.tasks[key]
        if task.trigger and task.trigger["slot"]:
            task.poll()
        if task.state in WAITING_FOR_A_WORKER:
            task.start()
        task.step(effects)
        if task.state == "deferred" and not task.trigger["slot"] and "cost" in task.xcom:
            self.allowances.setdefault(task.trigger["job"]["name"], task.xcom["cost"]["allowance"])

    @rule(known=st.booleans())
    def prices_go_or_come_back(self, known):
        """Those of the jobs that are billed by tokens. The Price List cannot be read."""
        self.patch.setenv("AIRFLOW__AGENTRFT__PRICES", PRICES if known else '{"RLVR/*": {"hour": 80}}')

    @rule(silent=st.booleans())
    def new_jobs_report_tokens_or_not(self, silent):
        omit = ["BillableTokenCount", "BillableTokenUsage"] if silent else []
        self.service.default_outcome = Outcome(hold=True, steps=1000, omit=omit)

    @rule(key=any_task)
    def worker_crashes(self, key):
        if self.tasks[key].worker:
            self.tasks[key].crash()

    @rule(minutes=st.sampled_from([10, 60]))
    def time_passes_with_airflow_down(self, minutes):
        left = minutes * 60
        while left > 0:
            due = {job: job.spec.max_runtime - self.seconds(job) for job in self.service.running if job.kind == "RLVR"}
            passed = max(0, min([left, *due.values()]))
            self.service.clock_skew += passed
            left -= passed
            for job in [job for job, seconds in due.items() if seconds <= passed]:
                job.exceed_runtime()
                self.cut_short.add(job.name)

    @rule(key=st.sampled_from(INSTANCES[2:4]), steps=st.sampled_from([3, 40]))
    def watched_job_trains(self, key, steps):
        for _ in range(steps):
            for job in self.jobs_of(key):
                if job.running and self.tasks[key].trigger:
                    self.watch(key)
                    if not job.running:
                        self.cut_short.add(job.name)
                    elif job.kind != "SFT" or sum(job.tokens.values()) < SFT_STEPS * 800:
                        job.step()
        self.watch(key)

    @rule(key=any_task, failure=st.sampled_from([None, Outcome.INTERNAL]))
    def job_ends(self, key, failure):
        for job in self.jobs_of(key):
            if job.running:
                job.fail(failure) if failure else job.complete()
        self.watch(key)
        self.work(key)

    @rule(key=any_task, effects=st.integers(0, 40) | st.just(10_000))
    def user_clears_it(self, key, effects):
        task = self.tasks[key]
        if cancelled := task.clear(signal_in_time=True):
            task.kill_trigger(cancelled)
        self.work(key, effects)
        if effects > 40:
            self.work(key)

    @rule(order=st.permutations(INSTANCES), steps=st.sampled_from([6, 40]))
    def all_run_their_course_and_are_cleared(self, order, steps):
        """The single events alone seldom spend enough to reach a cap."""
        self.time_passes_with_airflow_down(10)
        for key in order:
            self.work(key)
            if key in INSTANCES[2:4]:
                self.watched_job_trains(key, steps)
            self.job_ends(key, None)
            self.user_clears_it(key, 10_000)

    @rule(key=any_task)
    def user_marks_it_failed(self, key):
        if cancelled := self.tasks[key].interrupt("failed", signal_in_time=True):
            self.tasks[key].kill_trigger(cancelled)

    @invariant()
    def no_cap_is_passed(self):
        assert self.within(MAX_RUN_COST, self.service.jobs)
        for key in INSTANCES:
            assert self.within(MAX_COST, self.jobs_of(key))

    @invariant()
    def no_job_is_stopped_within_its_allowance(self):
        for job in (job for job in self.service.jobs if job.name in self.cut_short):
            assert self.cost(job) >= self.allowances.get(job.name, 0) - 80 / 3600
            assert job.kind in {"RLVR", "AgentRFT"}

    @invariant()
    def aws_alone_holds_the_hourly_jobs_within_the_caps(self):
        def at_worst(jobs):
            hourly = [job for job in jobs if job.running and job.kind == "RLVR"]
            return sum(job.spec.max_runtime - self.seconds(job) for job in hourly) * 80 / 3600

        for cap, jobs in [(MAX_RUN_COST, self.service.jobs), *((MAX_COST, self.jobs_of(key)) for key in INSTANCES)]:
            assert self.within(cap - at_worst(jobs), jobs)

    @invariant()
    def a_task_accounts_for_all_its_jobs_and_fails_only_with_cause(self):
        for key, task in self.tasks.items():
            expected = errors.CostCapError | errors.JobInfrastructureError | errors.JobStoppedError | RuntimeError
            assert task.error is None or isinstance(task.error, expected)
            if isinstance(task.error, errors.JobStoppedError):
                assert "cost cap" in str(task.error) or "marked or cleared" in str(task.error)
            if task.state == "success":
                assert [job["name"] for job in task.xcom["cost"]["jobs"]] == [job.name for job in self.jobs_of(key)]
                paid = sum(self.cost(job) for job in self.jobs_of(key) if job.kind == "RLVR" or not job.outcome.omit)
                assert task.xcom["cost"]["known_usd"] == pytest.approx(paid, abs=0.2)

    def teardown(self):
        for task in self.tasks.values():
            if task.worker:
                task.crash()
        spent = [(MAX_RUN_COST, self.service.jobs), *((MAX_COST, self.jobs_of(key)) for key in INSTANCES)]
        self.figures["worst overshoot"] = max(
            self.figures["worst overshoot"], *(sum(map(self.cost, jobs)) - cap for cap, jobs in spent)
        )
        for job in self.service.jobs:
            self.figures[f"spent on {job.kind}"] += self.cost(job)
            if job.name in self.cut_short and not (job.kind == "AgentRFT" and job.package_arn):
                self.figures[f"wasted on {job.kind}"] += self.cost(job)
        self.patch.undo()


@pytest.fixture
def machine(service, unpaced, monkeypatch):
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", PRICES)
    monkeypatch.setattr("tenacity.stop_after_delay.__call__", lambda _, state: state.attempt_number > 3)
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0)
    monkeypatch.setattr(create_queue, "_SPACING", 0.002)
    aws, figures = pausing_clients(), Counter()
    yield lambda: CappedRun(service, aws, figures)
    print({name: round(usd, 2) for name, usd in sorted(figures.items())})  # docs/reference/figures.md quotes these.


def test_the_caps_hold_in_any_order_of_events(machine, examples):
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples(8), stateful_step_count=25, phases=[Phase.generate])
    )


def test_a_task_that_starts_at_any_point_of_anothers_claim_cannot_take_the_same_dollars(machine):
    """Neither knows the other as a parallel task, so each wants all of the budget."""
    for effects in itertools.count():
        run = machine()
        try:
            run.patch.setitem(globals(), "MAX_COST", 1000)
            run.patch.setattr("airflow_agentrft.runtime.cost._parallel_tasks", lambda *_: [])
            first, second = INSTANCES[:2]
            run.work(first)
            run.work(second)
            run.work(first, effects)
            was_busy = run.tasks[first].busy
            run.work(second)
            run.work(first)
            assert 4490 <= sum(job.spec.max_runtime for job in run.service.jobs) <= 4500
        finally:
            run.teardown()
        if not was_busy:
            break
    assert effects > 10


@pytest.mark.parametrize("keys", [INSTANCES[:1], INSTANCES[:3]], ids=["max_cost", "max_run_cost"])
def test_clearing_tasks_that_have_spent_all_they_may_buys_no_more(machine, keys):
    """Chance alone would seldom line these up."""
    run = machine()
    try:
        for key in set(INSTANCES) - set(keys):
            run.tasks[key].state = "skipped"
        for _ in range(3):
            for key in keys:
                run.user_clears_it(key, 10_000)
            run.time_passes_with_airflow_down(60)
            for key in keys:
                run.watched_job_trains(key, 12)
                run.work(key)
            run.no_cap_is_passed()
        assert sum(map(run.cost, run.service.jobs)) > 0.9 * min(MAX_RUN_COST, MAX_COST * len(keys))
    finally:
        run.teardown()


def test_an_agent_job_that_reports_no_tokens_is_stopped_between_its_allowance_and_its_cap(machine):
    run, key = machine(), ("agent", -1)
    try:
        for other in set(INSTANCES) - {key}:
            run.tasks[other].state = "skipped"
        run.new_jobs_report_tokens_or_not(True)
        run.work(key)
        run.watched_job_trains(key, 40)
        (job,) = run.service.jobs
        assert (job.status, job.name in run.cut_short) == ("Stopped", True)
        assert 0.7 * MAX_COST < run.allowances[job.name] <= run.cost(job) <= MAX_COST
    finally:
        run.teardown()
