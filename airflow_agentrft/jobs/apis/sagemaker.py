"""What SageMaker's two job APIs share. Their calls and fields differ mostly by one noun."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import suppress
from typing import ClassVar

from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.base import Call, JobApi
from airflow_agentrft.jobs.apis.replies import read_time
from airflow_agentrft.jobs.job import Job, Transition

_LIST_FILTERS = {
    "status": "StatusEquals",
    "name_contains": "NameContains",
    "created_after": "CreationTimeAfter",
    "created_before": "CreationTimeBefore",
    "modified_after": "LastModifiedTimeAfter",
    "modified_before": "LastModifiedTimeBefore",
}


class SageMakerJobApi(JobApi):
    """Also knows the shape of a create request, since users may bring their own."""

    service = "sagemaker"
    create_operation: ClassVar[str]
    #: What the API calls a job in its fields, such as `JobArn`, and in boto3's methods, such as `describe_job`.
    noun: ClassVar[str]
    method_noun: ClassVar[str]

    @property
    def scope(self) -> Json:
        """What every call but Create carries, besides a name."""
        return {}

    @property
    def name_field(self) -> str:
        return f"{self.noun}Name"

    @abstractmethod
    def purpose(self, request: Json) -> str:
        """What sort of run a create request asks for, in the words that stop conditions and quotas use."""

    @abstractmethod
    def purpose_of(self, job: Job) -> str:
        """The same, from a described job."""

    @abstractmethod
    def read_details(self, reply: Json) -> Json:
        """The fields of `Job` that only this API's Describe holds."""

    def body(self, request: Json) -> Json:
        """The part of a create request that holds channels and outputs."""
        return request

    def normalized(self, request: Json) -> Json:
        """A create request as the user gave it, in the form that is sent."""
        return request

    def named(self, request: Json, name: str, checkpoint: str | None = None) -> Json:
        return request | {self.name_field: name}

    def create(self, call: Call, request: Json) -> str:
        return str(call(f"create_{self.method_noun}", **request)[f"{self.noun}Arn"])

    def describe(self, call: Call, name: str) -> Job:
        return self.read(self._call_on(call, "describe", name))

    def stop(self, call: Call, name: str) -> None:
        self._call_on(call, "stop", name)

    def delete(self, call: Call, name: str) -> None:
        self._call_on(call, "delete", name)

    def list_page(self, call: Call, token: str | None, filters: Json) -> tuple[list[Job], str | None]:
        request = {_LIST_FILTERS[name]: value for name, value in filters.items() if value}
        request |= {"MaxResults": 100, "SortBy": "CreationTime", "SortOrder": "Descending"}
        request |= {"NextToken": token} if token else {}
        reply = call(f"list_{self.method_noun}s", **self.scope, **request)
        jobs = []
        for summary in reply[f"{self.noun}Summaries"]:
            with suppress(KeyError):  # One malformed summary must not hide the other jobs.
                jobs.append(Job(**self._summary_fields(summary)))
        return jobs, reply.get("NextToken")

    def read(self, reply: Json) -> Job:
        """A Describe reply. Every optional field may be missing or empty."""
        transitions = tuple(
            Transition(
                each.get("Status", ""),
                read_time(each.get("StartTime")),
                read_time(each.get("EndTime")),
                each.get("StatusMessage"),
            )
            for each in reply.get("SecondaryStatusTransitions") or ()
        )
        return Job(
            **self._summary_fields(reply),
            **self.read_details(reply),
            transitions=transitions,
            failure_reason=reply.get("FailureReason") or None,
        )

    def _summary_fields(self, reply: Json) -> Json:
        return {
            "name": reply[self.name_field],
            "kind": self.kind,
            "arn": reply[f"{self.noun}Arn"],
            "status": self.status_of(reply[f"{self.noun}Status"]),
            "secondary_status": reply.get("SecondaryStatus") or reply.get("JobSecondaryStatus"),
            "created_at": read_time(reply.get("CreationTime")),
            "modified_at": read_time(reply.get("LastModifiedTime")),
            "ended_at": read_time(reply.get("TrainingEndTime") or reply.get("EndTime")),
        }

    def _call_on(self, call: Call, verb: str, name: str) -> Json:
        return call(f"{verb}_{self.method_noun}", **self.scope, **{self.name_field: name})
