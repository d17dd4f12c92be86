"""The same few calls on a job of any kind, with our errors. `jobs/apis/` holds what differs between AWS's APIs."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from airflow_agentrft.aws.errors import error_code, is_absent, is_denied
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import InvalidInputError, JobNotFoundError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.apis.base import Call, JobApi
from airflow_agentrft.jobs.job import KINDS, Job, JobKind, all_kinds, parse_kind, parse_reference
from airflow_agentrft.techniques import technique_names

_SEARCH_RETRY_SECONDS = 60.0


class JobClient:
    """:param client_for: Gives the boto3 client of a service, as `AwsClients.client` does."""

    def __init__(self, client_for: Callable[[str], Any]) -> None:
        self._client_for = client_for
        self._clock = (datetime.now(UTC), time.monotonic())

    @property
    def region(self) -> str:
        return str(self._client_for("sagemaker").meta.region_name)

    def now(self) -> datetime:
        """The time on AWS's clock, which stamps the jobs. Ours may differ from it by minutes."""
        moment, read_at = self._clock
        return moment + timedelta(seconds=time.monotonic() - read_at)

    def require(self, kind: JobKind) -> None:
        """Raise if the installed botocore is too old for jobs of this kind."""
        api = api_of(kind)
        api.require(self._client_for(api.service))

    def create(self, kind: JobKind, request: Json) -> str:
        return api_of(kind).create(self._caller(kind), request)

    def describe(self, name: str, kind: JobKind) -> Job:
        with self._must_exist(name, kind):
            return api_of(kind).describe(self._caller(kind), name)

    def find(self, name: str, kind: JobKind) -> Job | None:
        try:
            return self.describe(name, kind)
        except JobNotFoundError:
            return None

    def attach(self, job: str, kind: str | None = None) -> Job:
        """Describe a job given by ARN, or by name. A name without a kind is looked for in every kind."""
        name, known_kind = parse_reference(job, kind, self.region)
        if known_kind:
            return self.describe(name, known_kind)
        found: list[Job] = []
        denials = []
        for candidate in all_kinds():
            try:
                with _if_offered(candidate):
                    found += filter(None, [self.find(name, candidate)])
            except Exception as error:
                if not is_denied(error):
                    raise
                denials.append(error)
        if len(found) > 1:
            raise InvalidInputError(f"Jobs of the kinds {[j.kind for j in found]} are named {name}. Give the kind.")
        if not found:
            raise denials[0] if denials else self._not_found(name, "SageMaker")
        return found[0]

    def stop(self, name: str, kind: JobKind) -> None:
        """Ask for a stop. A job that has already ended or is already stopping is left as it is."""
        try:
            with self._must_exist(name, kind):
                api_of(kind).stop(self._caller(kind), name)
        except Exception as error:
            refused = error_code(error) in {"ValidationException", "ConflictException", "ResourceInUse"}
            if not refused or self.describe(name, kind).status == "InProgress":
                raise

    def delete(self, name: str, kind: JobKind) -> None:
        try:
            api_of(kind).delete(self._caller(kind), name)
        except Exception as error:
            if is_absent(error):
                return
            if error_code(error) != "ResourceInUse":
                raise
            raise InvalidInputError(f"{name} is still running. Stop it, wait for it to end, then delete it.") from error

    def list_page(self, kind: JobKind, token: str | None = None, **filters: Any) -> tuple[list[Job], str | None]:
        return api_of(kind).list_page(self._caller(kind), token, filters)

    def list(self, kind: JobKind, **filters: Any) -> Iterator[Job]:
        page, token = self.list_page(kind, **filters)
        yield from page
        while token:
            time.sleep(0.5)  # AWS allows two List calls a second.
            page, token = self.list_page(kind, token, **filters)
            yield from page

    def search(self, kind: str | None, **filters: Any) -> Iterator[Job]:
        """The jobs of a kind or a technique as users write it, or of every kind."""
        if not kind:
            return self.list_all(**filters)
        job_kind, word = parse_kind(kind), kind.strip().lower()
        listing = self.list(job_kind, **filters)
        if word == job_kind.lower() or word not in map(str.lower, technique_names()):
            return listing
        # Several techniques share this API, and a summary does not say which one a job uses.
        described = (retry_transient(partial(self.find, job.name, job.kind), _SEARCH_RETRY_SECONDS) for job in listing)
        return (job for job in described if job and (job.technique or "").lower() == word)

    def list_all(self, **filters: Any) -> Iterator[Job]:
        """SageMaker's jobs of every kind, newest first."""

        def listing(kind: JobKind) -> Iterable[Job]:
            with _if_offered(kind):
                yield from self.list(kind, **filters)

        oldest = datetime.min.replace(tzinfo=UTC)
        return iter(heapq.merge(*map(listing, all_kinds()), key=lambda job: job.created_at or oldest, reverse=True))

    def _caller(self, kind: JobKind) -> Call:
        return partial(self._call, api_of(kind))

    def _call(self, api: JobApi, method: str, /, **request: Any) -> Json:
        client = self._client_for(api.service)
        api.require(client)
        reply: Json = getattr(client, method)(**request)
        if reply.keys() <= {"ResponseMetadata"} and not method.startswith(("stop", "delete")):
            from botocore.parsers import ResponseParserError

            # botocore reads a body that was cut short as an empty reply.
            raise ResponseParserError("AWS's reply was cut short")
        with suppress(KeyError, ValueError):
            date = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            self._clock = (date.replace(tzinfo=date.tzinfo or UTC), time.monotonic())
        return reply

    @contextmanager
    def _must_exist(self, name: str, kind: JobKind) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_absent(error):
                raise self._not_found(name, kind) from error
            raise

    def _not_found(self, name: str, kind: str) -> JobNotFoundError:
        return JobNotFoundError(f"No {kind} job named {name} in {self.region}. Check the name, region and account.")


@contextmanager
def _if_offered(kind: JobKind) -> Iterator[None]:
    """A newer botocore brings categories that a region or an IAM policy may not allow. Nobody asked for them by name,
    so a refusal must not break a search of all kinds."""
    try:
        yield
    except Exception as error:
        if kind in KINDS or not (is_denied(error) or error_code(error) == "ValidationException"):
            raise
