"""Finds, opens and stores dataset files, in S3 or on disk."""

import hashlib
import io
import json
import shutil
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from airflow_agentrft.aws.errors import is_transient
from airflow_agentrft.aws.s3 import encrypted_with, is_s3_uri, split_s3_uri
from airflow_agentrft.errors import AgentRFTError

#: As many as botocore keeps connections for by default.
_READERS = 10
_READ_AHEAD = 3 * _READERS
_SMALL_BYTES = 1 << 20
_DENIED = {"403", "AccessDenied", "AllAccessDisabled", "Forbidden", "KMS.AccessDeniedException"}
_HOPELESS = {
    "NoSuchBucket": "the bucket does not exist",
    "InvalidBucketName": "the bucket's name is not valid",
    "InvalidObjectState": "the object is archived and must be restored first",
}


class AccessError(AgentRFTError):
    """The task's credentials were denied. A job runs under a role of its own, which may be allowed."""


class LocationError(AgentRFTError):
    """The location is malformed, missing or archived, so other credentials would not help."""

    retryable = False


class ChangedError(AgentRFTError):
    """An object was replaced between listing and reading."""


@dataclass(frozen=True)
class DataFile:
    uri: str
    size: int
    etag: str
    #: When it was last written, in seconds since 1970.
    modified: float = 0


def list_files(uri: str, s3: Any) -> list[DataFile]:
    """Everything that `uri` stands for. In S3 that is every key that starts with it, as for SageMaker."""
    with _explained(uri):
        if not is_s3_uri(uri):
            return _list_disk(uri)
        bucket, prefix = split_s3_uri(uri)
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        found = [item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
    return [
        DataFile(f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"], item["LastModified"].timestamp())
        for item in found
    ]


def list_folders(parent: str, s3: Any) -> list[str]:
    """The names of the folders just inside `parent`, which is empty or ends with a slash."""
    with _explained(parent):
        if not is_s3_uri(parent):
            return sorted(path.name for path in Path(parent).glob("*/"))
        bucket, prefix = split_s3_uri(parent)
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
        return [item["Prefix"][len(prefix) : -1] for page in pages for item in page.get("CommonPrefixes", ())]


def find_object(uri: str, s3: Any) -> DataFile | None:
    """The one file at `uri`, if it exists and may be read. This needs no right to list the bucket."""
    if not is_s3_uri(uri):
        return next(iter(_list_disk(uri))) if Path(uri).is_file() else None
    from botocore.exceptions import ClientError

    bucket, key = split_s3_uri(uri)
    if not key or key.endswith("/"):
        return None
    try:
        reply = s3.head_object(Bucket=bucket, Key=key)
    except ClientError as error:
        if is_transient(error):
            raise
        return None
    return DataFile(uri, reply["ContentLength"], reply["ETag"], reply["LastModified"].timestamp())


def dataset_version(uri: str, s3: Any) -> str:
    """A digest that changes when an object under `uri` is added, removed or rewritten.

    A dataset ARN names one version for good, so it is its own evidence. Raises `AccessError` if the objects cannot
    be listed: nothing can then be said about them.
    """
    files = [] if uri.startswith("arn:") else list_files(uri, s3)
    return hashlib.sha256(json.dumps([uri, sorted((file.uri, file.etag) for file in files)]).encode()).hexdigest()


@contextmanager
def open_file(file: DataFile, s3: Any) -> Iterator[IO[bytes]]:
    with _explained(file.uri):
        if is_s3_uri(file.uri):
            bucket, key = split_s3_uri(file.uri)
            # The copy is made in a second pass, which must see the bytes that the first one checked.
            stream = s3.get_object(Bucket=bucket, Key=key, IfMatch=file.etag)["Body"]
        else:
            stream = Path(file.uri).open("rb")  # noqa: SIM115
    with closing(stream):
        yield stream


def open_each(files: Sequence[DataFile], s3: Any) -> AbstractContextManager[Iterator[tuple[DataFile, IO[bytes]]]]:
    """The files in order. Small S3 objects are fetched ahead, since each costs a round trip and little else."""

    def fetch(file: DataFile) -> bytes:
        with open_file(file, s3) as stream:
            return stream.read()

    def is_small(file: DataFile) -> bool:
        return is_s3_uri(file.uri) and file.size <= _SMALL_BYTES

    def opened() -> Generator[tuple[DataFile, IO[bytes]], None, None]:
        small, ahead = filter(is_small, files), deque[Future[bytes]]()
        with ThreadPoolExecutor(_READERS, thread_name_prefix="agentrft-read") as pool:
            for file in files:
                ahead.extend(pool.submit(fetch, coming) for coming in islice(small, _READ_AHEAD - len(ahead)))
                if is_small(file):
                    yield file, io.BytesIO(ahead.popleft().result())
                else:
                    with open_file(file, s3) as stream:
                        yield file, stream

    return closing(opened())


def store(local: Path, uri: str, s3: Any, kms_key_id: str | None) -> None:
    with _explained(uri):
        if not is_s3_uri(uri):
            Path(uri).parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(local, Path(uri).with_name(f".{uuid.uuid4().hex}.partial"))).replace(uri)
            return
        from boto3.s3.transfer import TransferConfig, create_transfer_manager

        encryption = encrypted_with(kms_key_id)
        # Not upload_file, which hides the error's code in a message.
        with create_transfer_manager(s3, TransferConfig(preferred_transfer_client="classic")) as transfers:
            transfers.upload(str(local), *split_s3_uri(uri), extra_args=encryption).result()


def matches(source: str, uri: str) -> bool:
    """Whether reading `source` would pick up a file at `uri`."""
    if is_s3_uri(source) or is_s3_uri(uri):
        return uri.startswith(source if split_s3_uri(source)[1] else f"{source.rstrip('/')}/")
    return Path(uri).resolve().is_relative_to(Path(source).resolve())


def _list_disk(uri: str) -> list[DataFile]:
    root = Path(uri)
    if root.is_dir():
        paths = {str(path): path for path in sorted(root.rglob("*")) if path.is_file()}
    elif root.exists() and not root.is_file():
        raise LocationError(f"{uri} is not a regular file. Save the data to a file first.")
    else:
        paths = {uri: root} if root.exists() else {}
    return [
        DataFile(name, (stat := path.stat()).st_size, str(stat.st_mtime_ns), stat.st_mtime)
        for name, path in paths.items()
    ]


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    """Sort failures into denied, hopeless and the rest, which a retry may fix."""
    if not is_s3_uri(uri):
        try:
            yield
        except OSError as error:
            raise LocationError(f"{uri} cannot be used: {error.strerror}.") from error
        return
    from botocore.exceptions import ClientError, ParamValidationError

    try:
        yield
    except ParamValidationError as error:
        raise LocationError(f"{uri!r} is not a valid S3 URI. Write it as s3://bucket/key.") from error
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code in _DENIED:
            raise AccessError(f"{error.operation_name} on {uri} was denied") from error
        if code in _HOPELESS:
            raise LocationError(f"{uri} cannot be used: {_HOPELESS[code]}.") from error
        if code in ("PreconditionFailed", "NoSuchKey"):
            raise ChangedError(f"{uri} changed while it was being checked. Try again once it is written.") from error
        raise
