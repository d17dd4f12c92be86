"""Tells whether two tries of a task ask for the same job."""

from dataclasses import dataclass

from airflow_agentrft.rendered import digest

#: The schemes that choose which arguments count. Release 0.1 counted the template fields.
FROM_TEMPLATE_FIELDS = 1
FROM_REQUEST_FIELDS = 2


@dataclass(frozen=True)
class Fingerprint:
    #: A digest of the arguments that describe the job.
    arguments: str
    scheme: int = FROM_REQUEST_FIELDS

    def of_work_in(self, region: str) -> str:
        return digest([self.arguments, region])
