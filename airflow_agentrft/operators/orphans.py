"""Report or stop the jobs that have lost their task."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.jobs.submission.orphans import AT_WORK, DEFAULT_GRACE, Sweep, TaskStatus
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.operators.aws import AwsOperator, SkipsInPlan
from airflow_agentrft.runtime import installation, task_states
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.serving import orphaned_trials

if TYPE_CHECKING:
    from airflow.sdk import Context


class StopOrphanedJobsOperator(SkipsInPlan):
    """Find this Airflow's running jobs that no task waits for any more. Returns their ARNs.

    It also finds the trial endpoints of DAG runs that have ended, and pushes their ARNs as the XCom `trial_endpoints`.

    It never defers, because a missing triggerer is one cause of orphans.

    :param stop: Stop the orphans, and delete the trial endpoints. With False, the task only logs them.
    :param grace: Seconds or a timedelta to wait before checking each orphan again and stopping it. A job younger than
        this is only logged.
    """

    template_fields: Sequence[str] = (*AwsOperator.template_fields, "stop", "grace")

    def __init__(
        self, *, stop: bool | str = False, grace: float | timedelta | str = DEFAULT_GRACE, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.stop = stop
        self.grace = grace

    def execute(self, context: Context) -> list[str]:
        stop, grace = rendered.flag("stop", self.stop), self._grace()
        sweep = Sweep(self.hook.aws, installation.known_names(), partial(_status_of, context["ti"]))
        orphans = sweep.find()
        for orphan in orphans:
            self.log.warning("%s", orphan)
        if stop:
            orphans = sweep.stop(orphans, grace)
        stopped = sum(orphan.stopped for orphan in orphans)
        self.log.info("Orphans in %s: %d, of which %d were stopped.", self.hook.aws.region, len(orphans), stopped)
        context["ti"].xcom_push("trial_endpoints", self._sweep_trials(context["ti"], delete=stop))
        return [orphan.job.arn for orphan in orphans]

    def _sweep_trials(self, ti: Any, *, delete: bool) -> list[str]:
        """These need no grace: a task that is cleared later creates its trial again."""

        def is_active(dag_id: str, run_id: str) -> bool:
            return bool(ti.get_dr_count(dag_id, run_ids=[run_id], states=["queued", "running"]))

        trials = orphaned_trials.find(self.hook.aws, installation.known_names(), is_active)
        for trial in trials:
            self.log.warning("%s", trial)
            if delete and orphaned_trials.delete(self.hook.aws, trial):
                self.log.info("Deleted %s.", trial.name)
        return [trial.arn for trial in trials]

    def _grace(self) -> float:
        if self.grace in (0, "0", timedelta(0)):
            return 0.0
        return rendered.seconds("grace", self.grace) or DEFAULT_GRACE


def _status_of(ti: Any, task: TaskInstanceId) -> TaskStatus | None:
    state = task_states.read_state(task)
    if state == "removed":
        return None
    if task.in_loop and task.region_id is None:  # That is the state of the latest iteration, which may be another.
        state = task_states.UNFINISHED
    # Airflow shows the XComs of a loop to no task of another run.
    job_arn = TaskXComs(task).job_arn() if state in AT_WORK and not task.in_loop else None
    return TaskStatus(state, ti.get_dagrun_state(task.dag_id, task.run_id), job_arn)
