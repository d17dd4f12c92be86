"""Finds the names that the SageMaker SDK makes up afresh on each call, and says what each stands for.

A name alone cannot tell a retry from an edit: uploaded code gets a new prefix either way. So an upload is known by
its contents, and a registered evaluator or dataset by what it points to.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.errors import is_transient
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.jobs.requests.step_args import MAX_NAME_LENGTH
from airflow_agentrft.rendered import digest

_STAMPED_NAME = re.compile(r"(?<![\w.-])([\w.-]*-)(\d{8}_\d{6}|\d{1,14})(?![\w-])")
_REGISTRY_UPLOAD = re.compile(r"\d{8}_\d{6}")
# The SDK uploads its own driver scripts beside the user's code, and they change with its version. Only sm_train.sh
# and distributed.json hold anything that the user chose.
_NOT_THE_USERS = re.compile(r"/__pycache__/|/sm_drivers/(?!sm_train\.sh$|distributed\.json$)")


class GeneratedNames:
    """Make one straight after a capture. A timestamp counts as generated only if it lies within the capture."""

    def __init__(self, session: Any, started: datetime) -> None:
        self._session = session
        seconds = int((datetime.now() - started).total_seconds())  # noqa: DTZ005
        self._stamps = [f"{started + timedelta(seconds=second):%Y%m%d%H%M%S}" for second in range(seconds + 2)]

    def stand_ins(self, request: dict[str, Any]) -> dict[str, str]:
        """For each text in the request that holds a generated name, a text that stays the same between tries."""
        found = {text: self._stand_in(text) for text in set(_texts(request))}
        return {text: stand_in for text, stand_in in found.items() if stand_in != text}

    def _stand_in(self, text: str) -> str:
        from botocore.exceptions import ClientError

        unstamped = _STAMPED_NAME.sub(self._unstamp, text)
        try:
            if registered := parse_arn(text, "evaluator", "dataset"):
                return self._registered(*registered.path[1:])
            if is_s3_uri(text) and unstamped != text:
                return f"{unstamped} holding {self._contents(text)}"
        except ClientError as error:
            if is_transient(error):
                raise
        return unstamped

    def _unstamp(self, name: re.Match[str]) -> str:
        digits = name[2].replace("_", "")
        # The SDK cuts a long name at the length limit, so a name of that length may end in part of a timestamp.
        whole = len(digits) == len(self._stamps[0]) or len(name[0]) in (MAX_NAME_LENGTH, MAX_NAME_LENGTH + 1)
        return f"{name[1]}<time>" if whole and any(stamp.startswith(digits) for stamp in self._stamps) else name[0]

    def _registered(self, hub: str, kind: str, name: str, version: str) -> str:
        reply = self._session.client("sagemaker").describe_hub_content(
            HubName=hub, HubContentType=kind, HubContentName=name, HubContentVersion=version
        )
        document = json.loads(reply["HubContentDocument"])
        if kind == "DataSet":
            target = f"s3://{document.get('DatasetS3Bucket')}/{document.get('DatasetS3Prefix')}"
            known = "DatasetS3Prefix" in document
        else:
            target = json.loads(document.get("JsonContent", "{}")).get("Reference", "")
            known = bool(target)
        if not known:
            return f"{kind} {digest(document)}"
        # The SDK uploads every version of a prompt to the same key, and every version of a dataset to a new one. In
        # both cases the URI does not tell whether the contents changed.
        if is_s3_uri(target) and (kind == "JsonDoc" or _REGISTRY_UPLOAD.search(target)):
            return f"{kind} holding {self._contents(target)}"
        return f"{kind} at {_STAMPED_NAME.sub(self._unstamp, target)}"

    def _contents(self, uri: str) -> str:
        """The objects are read, because under KMS the same bytes get a new ETag each time."""
        s3 = self._session.client("s3")
        bucket, prefix = split_s3_uri(uri)
        files = {}
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for key in (item["Key"] for item in page.get("Contents", ())):
                if not key.endswith("/") and not _NOT_THE_USERS.search(key):
                    content = hashlib.sha256()
                    for chunk in s3.get_object(Bucket=bucket, Key=key)["Body"].iter_chunks(1 << 20):
                        content.update(chunk)
                    files[key.removeprefix(prefix)] = content.hexdigest()
        return files.get("") or digest(files)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _texts(entry)
