"""The tags that say which task a job belongs to."""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_absent, is_denied
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import MAX_TAGS, OWN_TAGS, tag_value
from airflow_agentrft.jobs.task_instance import TaskInstanceId

INSTALLATION_TAG = "airflow:installation"
DETACHED_TAG = "airflow:detached"
ITERATION_TAG = "airflow:iteration"
TRAJECTORY_TAG = "airflow:trajectory"
_LOOP_REGION_TAG = "airflow:loop-region"
#: If an id is too long or has characters that tags forbid, it gets a second tag whose key ends in this.
_EXACT = "-base64"


@dataclass(frozen=True)
class Owner:
    task: TaskInstanceId
    #: Names the Airflow. None if the tags do not say: the ids may then be cut short, and `detached` is not known.
    installation: str | None = None
    #: The task ends without waiting for its job.
    detached: bool = False

    def tags(self, beside: Collection[str] = ()) -> dict[str, str]:
        """`beside` holds the keys of the user's own tags. If there are too many, only the task's ids are added."""
        ids = id_tags(self.task)
        if self.task.in_loop and (excess := len({*beside, *ids}) - MAX_TAGS) > 0:
            raise InvalidInputError(
                f"A job takes {MAX_TAGS} tags, and {len(ids)} name a task in a loop. Remove {excess}."
            )
        if self.installation is None:
            return ids
        exact = {key + _EXACT: _encoded(value) for key, value in ids.items() if tag_value(value) != value}
        every = ids | exact | {INSTALLATION_TAG: self.installation, DETACHED_TAG: str(self.detached).lower()}
        every |= {_LOOP_REGION_TAG: self.task.region_id} if self.task.region_id else {}
        fits = len({*beside, *every}) <= MAX_TAGS and all(tag_value(value) == value for value in exact.values())
        return every if fits else ids

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> Owner | None:
        """None for a job that no task started."""
        try:
            dag_id, run_id, task_id, index = (
                urlsafe_b64decode(tags[key + _EXACT]).decode() if key + _EXACT in tags else tags[key]
                for key in OWN_TAGS
            )
            loop = int(tags.get(ITERATION_TAG, 0)), int(tags.get(TRAJECTORY_TAG, 1)), tags.get(_LOOP_REGION_TAG)
            task = TaskInstanceId(dag_id, run_id, task_id, int(index), *loop)
        except (KeyError, ValueError):
            return None
        return cls(task, tags.get(INSTALLATION_TAG), tags.get(DETACHED_TAG) == "true")


def id_tags(task: TaskInstanceId) -> dict[str, str]:
    """The tags that name the task instance, before their values are made fit for a tag."""
    ids = dict(zip(OWN_TAGS, (task.dag_id, task.run_id, task.task_id, str(task.map_index)), strict=True))
    return ids | ({ITERATION_TAG: str(task.iteration), TRAJECTORY_TAG: str(task.trajectory)} if task.in_loop else {})


def owner_of(aws: AwsClients, job: Job) -> Owner | None:
    """None for a job that no task started, or that has just been deleted."""
    return Owner.from_tags(tags_of(aws, job))


def tags_of(aws: AwsClients, job: Job) -> dict[str, str]:
    """Empty for a job that has just been deleted."""
    pages = aws.client("sagemaker").get_paginator("list_tags").paginate(ResourceArn=job.arn)
    try:
        return {tag["Key"]: tag["Value"] for page in pages for tag in page["Tags"]}
    except Exception as error:
        if is_absent(error):
            return {}
        if is_denied(error):
            raise InvalidInputError(
                f"The tags of job {job.name} cannot be read, so its task is unknown: {error_message(error)} "
                "Allow sagemaker:ListTags on the account's jobs."
            ) from error
        raise


def _encoded(value: str) -> str:
    return urlsafe_b64encode(value.encode()).decode()
