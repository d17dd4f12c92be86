"""Looks for stop files."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri

log = logging.getLogger(__name__)


def _path(uri: str) -> Path:
    return Path(uri.removeprefix("file://"))


def is_stop_file(uri: str) -> bool:
    """Whether `uri` names one S3 object or an absolute path. A triggerer's working folder is not the DAG's."""
    if not is_s3_uri(uri):
        return _path(uri).is_absolute()
    bucket, key = split_s3_uri(uri)
    return bucket.split() == [bucket] and bool(key) and not key.endswith("/")


def existing_files(uris: Iterable[str], s3_client_factory: Callable[[], Any]) -> frozenset[str]:
    """The given stop files that exist. Blocks. One that cannot be checked counts as absent, with a warning."""
    found = set()
    for uri in uris:
        try:
            if is_s3_uri(uri):
                bucket, key = split_s3_uri(uri)
                s3_client_factory().head_object(Bucket=bucket, Key=key)
            else:
                _path(uri).stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except Exception as error:
            status = (getattr(error, "response", None) or {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status != 404:
                # Without s3:ListBucket, S3 answers 403 for an object that does not exist.
                fix = " Allow s3:GetObject and s3:ListBucket on it." if status == 403 else ""
                log.warning("Could not look for the stop file %s, so the job keeps running: %s.%s", uri, error, fix)
        else:
            found.add(uri)
    return frozenset(found)
