"""The size of data that no dataset check has read, which a cap needs in order to bound a job."""

import logging
import re

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_transient
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.jobs.requests.workload import Workload

log = logging.getLogger(__name__)

_CHUNK = 1 << 20
#: The names and types under which a JSON row holds a picture, a video or a document. It matches once a line.
_MEDIA = re.compile(rb'"(images?|image_url|input_image|video|document|audio)".*')


def measure(aws: AwsClients, dataset: str) -> Workload | None:
    """Counts lines as rows, and all their bytes as text, so it errs on the high side. None if it cannot be read."""
    from airflow_agentrft.datasets import storage
    from airflow_agentrft.datasets.rules.measures import BYTES_PER_TOKEN, most_tokens

    s3, rows, most, media = aws.client("s3"), 0, 0, 0
    try:
        location = dataset_location(aws, dataset)
        files = storage.list_files(location, s3) if location else []
        for file in files:
            with storage.open_file(file, s3) as stream:
                last = b"\n"
                while chunk := stream.read(_CHUNK):
                    media += len(_MEDIA.findall(last + chunk))  # A name may lie across two chunks.
                    rows, most, last = rows + chunk.count(b"\n"), most + most_tokens(chunk), chunk[-16:]
                rows += not last.endswith(b"\n")
    except Exception as error:
        if is_transient(error):
            raise
        log.warning("The size of %s is not known: %s", dataset, error_message(error))
        return None
    tokens = sum(file.size for file in files) // BYTES_PER_TOKEN
    return Workload(rows, tokens, most, media_rows=min(media, rows)) if rows else None
