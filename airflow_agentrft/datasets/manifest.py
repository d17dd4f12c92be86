"""Says what a prepared dataset or a clean copy was made from. It lies beside the data, and is written last."""

import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.storage import DataFile
from airflow_agentrft.formats import Json, Stored

MANIFEST_NAME = "manifest.json"
_MADE_BY = "airflow-agentrft"


@dataclass(frozen=True)
class SourceFile:
    uri: str
    #: The ETag of an S3 object, or the modification time of a local file.
    version: str
    bytes: int

    @classmethod
    def of(cls, file: DataFile) -> Self:
        return cls(file.uri, file.etag.strip('"'), file.size)


@dataclass(frozen=True)
class OutputFile:
    rows: int
    estimated_tokens: int
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest(Stored):
    stored_name = "dataset manifest"

    made_by: str = _MADE_BY
    #: "prepared" or "clean copy".
    kind: str
    technique: str
    #: The sources as the user wrote them, before prefixes and globs were expanded.
    given: list[str]
    files: dict[str, OutputFile]
    sources: list[SourceFile]
    # A clean copy has none of the following.
    split: dict[str, float] | None = None
    split_by: str | None = None
    pairs_from: str | None = None
    exclude: list[str] | None = None
    columns: dict[str, str] | None = None
    transform: str | None = None
    model: str | None = None
    rows_digest: str | None = None
    dropped: dict[str, int] | None = None
    bad_rows: str | None = None

    def to_json(self) -> Json:
        # msgspec would refuse a local file name that is not UTF-8.
        return {"version": self.stored_version, **asdict(self)}


def write_manifest(folder: str, manifest: Manifest, s3: Any, kms_key_id: str | None) -> None:
    """Keeps a manifest that is already there: other sources that give the same rows do not make it untrue."""
    uri = f"{folder}/{MANIFEST_NAME}"
    if storage.find_object(uri, s3):
        return
    with tempfile.TemporaryDirectory(prefix="agentrft-") as scratch:
        local = Path(scratch, MANIFEST_NAME)
        local.write_text(json.dumps(manifest.to_json(), indent=1))
        storage.store(local, uri, s3, kms_key_id)


def read_manifest(data_uri: str, s3: Any) -> Manifest | None:
    """The manifest of a split or a clean copy. None for any other file, and if the manifest may not be read."""
    folder, _, name = data_uri.rpartition("/")
    if not name.endswith(".jsonl") or (file := storage.find_object(f"{folder}/{MANIFEST_NAME}", s3)) is None:
        return None
    with storage.open_file(file, s3) as stream:
        try:
            stored = json.loads(stream.read())
        except ValueError:
            return None
    # Other tools write a manifest.json too.
    if not isinstance(stored, dict) or stored.get("made_by") != _MADE_BY:
        return None
    manifest = Manifest.from_json(stored)
    return manifest if name in manifest.files else None
