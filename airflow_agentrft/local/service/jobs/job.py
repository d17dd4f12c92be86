"""One job's life: its statuses, its results, and the controls that a test has over it."""

import logging
import threading
from collections.abc import Callable, Mapping

from airflow_agentrft.local.service.account import Account
from airflow_agentrft.local.service.apis.quotas import Quotas
from airflow_agentrft.local.service.errors import JobFailed, LocalServiceError
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.artifacts import Artifacts
from airflow_agentrft.local.service.jobs.backend import Backend, JobContext, JobWithArtifacts
from airflow_agentrft.local.service.jobs.outcomes import EVALUATIONS, Outcome
from airflow_agentrft.local.service.jobs.simulated import SimulatedBackend
from airflow_agentrft.local.service.jobs.spec import JobSpec

log = logging.getLogger(__name__)

_MESSAGES = {
    "Starting": "Starting the job",
    "Pending": "Preparing the instances",
    "Downloading": "Downloading the input data",
    "Training": "Training in progress",
    "Evaluating": "Evaluation in progress",
    "Uploading": "Uploading the results",
    "Completed": "Job completed",
    "Failed": "Job failed",
    "Stopping": "Stopping the job",
    "Stopped": "Job was stopped",
    "MaxRuntimeExceeded": "Job ran for longer than its maximum runtime",
    "Deleting": "Deleting the job",
}


class LocalJob(JobWithArtifacts):
    """A job in the local service. Each method has taken effect by the time it returns.

    Tests can read `name`, `arn`, `kind`, `status`, `package_arn`, `metrics` and `stop_calls`. `request` is the create
    call's arguments, and `document` is an agent job's parsed `JobConfigDocument`.
    """

    def __init__(
        self, account: Account, spec: JobSpec, outcome: Outcome, *, bare: bool = False, age: float = 0
    ) -> None:
        self.backend: Backend = SimulatedBackend() if outcome.hold or spec.raw else account.cloud.backend
        super().__init__(account, spec, outcome, label=self.backend.label, bare=bare, age=age)
        self.artifacts = Artifacts(self)
        self.thread: threading.Thread | None = None
        #: Set by the table that lists the job.
        self.on_deleted: Callable[[], None] = lambda: None
        self._changed = account.cloud.changed
        self._stop_as = "Stopped"
        self._stop_is_due = self._working = False

    def step(self, count: int = 1, metrics: Mapping[str, float] | None = None) -> None:
        """Advance a held job by `count` steps, each with progress, metrics and a checkpoint. The job keeps running."""
        self._require_running("step")
        if not self.outcome.hold:
            raise LocalServiceError(f"Job {self.name} steps by itself. Script it with Outcome(hold=True).")
        for _ in range(count):
            SimulatedBackend().step_held(JobContext(self), metrics or {})

    def complete(self, *, package: bool | None = None) -> None:
        """End the job successfully. With `package=False`, it leaves no model package."""
        self._require_running("complete")
        if self.outcome.hold and self.kind in EVALUATIONS and not self.bare:
            SimulatedBackend().report_evaluation(JobContext(self))
        with self._changed:
            self._enter("Uploading")
            self._end("Completed", "Completed", package)

    def fail(self, reason: str = "AlgorithmError: The job failed.", *, package: bool | None = None) -> None:
        """Fail the job. With `package=True`, it still leaves a model package, as jobs on AWS can."""
        self._require_running("fail")
        self._fail(reason, package)

    def stop(self) -> None:
        """Stop it as someone at the console would."""
        self._require_running("stop")
        self._begin_stop("Stopped")

    def exceed_runtime(self) -> None:
        """Stop the job as if it had reached its runtime limit."""
        self._require_running("time out")
        self._begin_stop("MaxRuntimeExceeded")

    def finish_stopping(self) -> None:
        """Move a job from `Stopping` to `Stopped`."""
        if self.status != "Stopping":
            raise LocalServiceError(f"Job {self.name} is {self.status}, not Stopping. Stop it first.")
        self._end("Stopped", self._stop_as)

    def wait(self, status: str | None = None, *, step: int | None = None, timeout: float = 60) -> "LocalJob":
        """Wait for a status, a secondary status or a step. Without either argument, wait until the job ends."""

        def reached() -> bool:
            if step is not None:
                return self.current_step >= step
            return not self.running if status is None else status == self.status or status in dict(self.transitions)

        with self._changed:
            self._changed.wait_for(lambda: reached() or not self.running, timeout)
            if not reached():
                goal = f"step {step}" if step is not None else status or "its end"
                raise TimeoutError(f"{self!r} did not reach {goal}. {self.failure_reason or ''}".strip())
        return self

    def timeline(self) -> list[Json]:
        ends = [start for _, start in self.transitions[1:]] + [self.ended and self.modified]
        return [
            {"Status": status, "StartTime": start, "StatusMessage": f"{_MESSAGES[status]} ({self.backend.label})"}
            | ({"EndTime": end} if end else {})
            for (status, start), end in zip(self.transitions, ends, strict=True)
        ]

    def start(self) -> None:
        if not self.bare:
            self.account.cloud.timers.after(self.spec.max_runtime, lambda: self._begin_stop("MaxRuntimeExceeded"))
        if self.outcome.hold:
            self._prepare()
            self._schedule_step()
            return
        with self._changed:
            self.interrupted, self._working = threading.Event(), True
            if self.status != "InProgress":
                self.interrupted.set()
            self.thread = threading.Thread(target=self._work, name=f"job-{self.name}", daemon=True)
            self.thread.start()

    def delete(self) -> None:
        if self.status != "Deleting":
            self._change("Deleting", "Deleting" if self.spec.in_job_api else None)
            if seconds := self.account.cloud.phase_seconds:
                self.account.cloud.timers.after(seconds, self.on_deleted)
            else:
                self.on_deleted()

    def abandon(self) -> None:
        """End it without results, because the service is being reset or closed."""
        if self.running:
            self.status, self.ended = "Stopped", self.account.now()
            if self.interrupted:
                self.interrupted.set()

    def backdate(self) -> None:
        """Move its whole life to the moment of its creation."""
        self.transitions = [(status, self.created) for status, _ in self.transitions]
        self.modified, self.ended = self.created, self.ended and self.created

    def _prepare(self) -> None:
        for phase in ("Pending", "Downloading"):
            self._pause()
            self._enter(phase)
        if not self.bare and self.status == "InProgress":
            self.mlflow_run = self.artifacts.open_mlflow_run()
        self._pause()
        if not self.bare and self.running:
            self.log(f"{self.kind} job {self.name} on the local service. Its results are {self.backend.label}.")
        self._enter("Evaluating" if self.kind == "AgentRFTEvaluation" else "Training")

    def _schedule_step(self) -> None:
        def take() -> None:
            if self.status == "InProgress":
                SimulatedBackend().step_held(JobContext(self), {})
                self._schedule_step()

        if self.outcome.step_seconds:
            self.account.cloud.timers.after(self.outcome.step_seconds, take)

    def _work(self) -> None:
        try:
            self._prepare()
            if self.outcome.failure is not None and self.outcome.at_step == 0:
                raise JobFailed(self.outcome.failure)
            if self.status == "InProgress":
                self.backend.run(JobContext(self))
            if self.outcome.failure is not None and self.status == "InProgress":
                raise JobFailed(self.outcome.failure)
            self._enter("Uploading")
            self._pause()
        except JobFailed as error:
            self._fail(str(error))
        except Exception as error:
            if self.running:
                log.exception("The back end crashed on job %s", self.name)
            self._fail(f"InternalServerError: The local back end crashed with {error!r}")
        with self._changed:
            self._working = False
            if self.status == "InProgress":
                self._end("Completed", "Completed")
            elif self._stop_is_due:
                self._end("Stopped", self._stop_as)

    def _pause(self) -> None:
        if self.interrupted:
            self.interrupted.wait(self.account.cloud.phase_seconds)

    def _enter(self, phase: str) -> None:
        with self._changed:
            if self.status == "InProgress":
                self._change("InProgress", phase)

    def _change(self, status: str, secondary: str | None) -> None:
        """The only place that moves `LastModifiedTime`: on AWS it follows statuses, not steps."""
        self.status, self.modified = status, self.account.now()
        if secondary:
            self.secondary_status = secondary
            self.transitions.append((secondary, self.modified))
        self._changed.notify_all()

    def _begin_stop(self, stop_as: str) -> None:
        with self._changed:
            if self.status != "InProgress":
                return
            self._stop_as = stop_as
            self._change("Stopping", "Stopping")
            if self.interrupted:
                self.interrupted.set()
            scripted = self.outcome.stop_seconds
            if seconds := self.account.cloud.phase_seconds if scripted is None else scripted:
                self.account.cloud.timers.after(seconds, self._settle_stop)
            else:
                self._settle_stop()

    def _settle_stop(self) -> None:
        with self._changed:
            self._stop_is_due = True
            if not self._working:
                self._end("Stopped", self._stop_as)

    def _fail(self, reason: str, package: bool | None = None) -> None:
        with self._changed:
            if self.running:
                self.failure_reason = reason[:1024]
                if not self.bare:
                    self.log(f"ERROR {reason}")
                if self.secondary_status == "Training":
                    self._enter("Uploading")
                self._end("Failed", "Failed", package)

    def _end(self, status: str, secondary: str, package: bool | None = None) -> None:
        with self._changed:
            if not self.running:
                return
            wanted = self.outcome.package if package is None else package
            if self.artifacts.leaves_model(status) if wanted is None else wanted:
                self.package_arn = self.artifacts.publish_model()
            self._change(status, secondary)
            self.ended = self.modified
            self.account.api(Quotas).free_slot(self.kind)
            if self.interrupted:
                self.interrupted.set()
            if (run := self.mlflow_run) and run.stored:
                self.account.cloud.timers.after(0, lambda: self.account.cloud.mlflow.close_run(run, status))

    def _require_running(self, action: str) -> None:
        if not self.running:
            raise LocalServiceError(f"Cannot {action} job {self.name}: it is already {self.status}.")
