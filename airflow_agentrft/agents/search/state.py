"""A search's saved state: one line of JSON, then GEPA's own pickle. Being one file, it is never half saved."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from airflow_agentrft.datasets.storage import list_files, open_file
from airflow_agentrft.errors import InvalidInputError

log = logging.getLogger(__name__)

_KIND = "airflow-agentrft prompt search"
_FORMAT = 1


@dataclass
class SearchProgress:
    """What GEPA's state lacks. `candidate_steps` holds the iteration that found each candidate."""

    fingerprint: str
    started_at: float = field(default_factory=time.time)
    candidate_steps: list[int] = field(default_factory=list)
    reflections_tried: int = 0
    reflections_done: int = 0
    mlflow_run_id: str | None = None
    #: See `Problem.adapter_code`. Releases before 0.3 saved none.
    adapter_code: str | None = None


@dataclass(frozen=True)
class StateStore:
    uri: str
    s3: Any
    upload: Callable[[Path], None]

    def load(self, fresh: SearchProgress) -> tuple[SearchProgress, bytes] | None:
        """What an earlier try of the same search saved, if that is worth resuming."""
        file = next((file for file in list_files(self.uri, self.s3) if file.uri == self.uri), None)
        if file is None or not file.size:
            return None
        with open_file(file, self.s3) as stream:
            header, _, pickled = stream.read().partition(b"\n")
        try:
            saved = json.loads(header)
        except ValueError:
            saved = None
        if not isinstance(saved, dict) or saved.get("kind") != _KIND:
            raise InvalidInputError(
                f"{self.uri} holds something other than a search's state. Choose another state_uri."
            )
        if saved["format"] != _FORMAT:
            raise InvalidInputError(
                f"{self.uri} has format {saved['format']!r}, and this release reads format {_FORMAT}. "
                "Upgrade airflow-agentrft, or choose another state_uri."
            )
        if saved["progress"]["fingerprint"] != fresh.fingerprint:
            log.info("The state in %s is from other inputs or another run, so the search starts again.", self.uri)
            return None
        progress = SearchProgress(**saved["progress"])
        if progress.adapter_code not in (None, fresh.adapter_code):
            log.info("The adapter was edited after it gave the scores in %s, so the search starts again.", self.uri)
            return None
        progress.adapter_code = fresh.adapter_code
        if progress.reflections_tried and not progress.reflections_done:
            log.info("The saved search spent its budget on reflections that failed, so it starts again.")
            return None
        return progress, pickled

    def save(self, progress: SearchProgress, pickled: bytes) -> None:
        header = json.dumps({"kind": _KIND, "format": _FORMAT, "progress": asdict(progress)})
        with NamedTemporaryFile() as file:
            file.write(header.encode() + b"\n" + pickled)
            file.flush()
            self.upload(Path(file.name))
