"""A region's jobs, and the parts of their calls that the two job APIs have in common."""

import itertools
from bisect import insort
from collections.abc import Callable

from airflow_agentrft.local.service.account import Account, Api
from airflow_agentrft.local.service.apis.quotas import Quotas
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.paging import SortKey, page
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.job import LocalJob
from airflow_agentrft.local.service.jobs.spec import JobSpec


def by_creation(job: LocalJob) -> SortKey:
    return job.created, job.number


_SORT_KEYS: dict[str, Callable[[LocalJob], SortKey]] = {
    "CreationTime": by_creation,
    "Name": lambda job: (job.name,),
    "Status": lambda job: (job.status, job.number),
}


class JobTable(Api):
    """A namespace is `training-job` or `job/<category>`. Guess: categories do not share names."""

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.by_name: dict[tuple[str, str], LocalJob] = {}
        self.listings: dict[str, list[LocalJob]] = {}
        self.serials = itertools.count(1)

    def create(self, namespace: str, name: str, kind: str, admit: Callable[[], JobSpec]) -> LocalJob:
        account = self.account
        with account.cloud.changed:
            # Guess: a taken name is reported before a full quota.
            if (namespace, name) in self.by_name:
                arn = account.arn(f"{namespace}/{name}")
                raise ApiError("ResourceInUse", f"Job names must be unique. {arn} exists.")
            account.api(Quotas).check_free_slot(kind)
            spec = admit()
            account.check_tags(spec.request.get("Tags", []))
            job = LocalJob(account, spec, account.cloud.job_script.take(name, kind))
            self.add(job)
        # Outside the lock, because a held job calls MLflow here to open its run.
        job.start()
        return job

    def add(self, job: LocalJob) -> None:
        self.account.tag(job.arn, job.request.get("Tags", []))
        self.by_name[job.spec.namespace, job.name] = job
        job.on_deleted = lambda: self._remove(job)
        insort(self.listings.setdefault(job.spec.namespace, []), job, key=by_creation)
        self.account.api(Quotas).take_slot(job.kind)
        self.account.cloud.changed.notify_all()

    def delete(self, job: LocalJob) -> Json:
        if job.running:
            raise ApiError("ResourceInUse", f"Job {job.name} is {job.status}. Stop it before deleting it.")
        job.delete()
        return {}

    def list_page(
        self, namespace: str, params: Json, *, status: str | None, size: int, order: str
    ) -> tuple[list[LocalJob], Json]:
        key = _SORT_KEYS[params.get("SortBy", "CreationTime")]
        jobs = self.listings.get(namespace, [])
        text, never = params.get("NameContains", ""), float("inf")
        created_after, created_before = params.get("CreationTimeAfter", -never), params.get("CreationTimeBefore", never)
        after, before = params.get("LastModifiedTimeAfter", -never), params.get("LastModifiedTimeBefore", never)

        def keep(job: LocalJob) -> bool:
            return bool(
                after < job.modified < before
                and created_after < job.created < created_before
                and text in job.name
                and status in (None, job.status)
            )

        return page(
            jobs if key is by_creation else sorted(jobs, key=key), key, params, keep=keep, size=size, order=order
        )

    def _remove(self, job: LocalJob) -> None:
        with self.account.cloud.changed:
            del self.by_name[job.spec.namespace, job.name], self.account.tags[job.arn]
            self.listings[job.spec.namespace].remove(job)
            self.account.cloud.changed.notify_all()


def epoch_progress(job: LocalJob) -> Json:
    """The step counts within its epoch."""
    epoch, step = divmod(job.current_step - 1, job.steps_per_epoch)
    return {"CurrentEpoch": epoch + 1, "MaxEpoch": -(-job.total_steps // job.steps_per_epoch), "CurrentStep": step + 1}
