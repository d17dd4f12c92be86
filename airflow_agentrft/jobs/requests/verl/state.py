"""What a verl task keeps between tries, so that a retry resumes from its checkpoints and logs to the same run."""

from __future__ import annotations

import logging
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_agentrft.formats import Json, Stored

log = logging.getLogger(__name__)

STATE_KEY = "agentrft_verl"


@dataclass
class VerlState(Stored):
    stored_name = "verl state"

    #: A digest of what the task was asked to do. Checkpoints of other work must not be resumed.
    work: str
    #: Names the S3 folder for code and checkpoints.
    workspace: str = field(default_factory=lambda: secrets.token_hex(8))
    #: The environment variables that name the MLflow run. Empty until one is opened.
    run: dict[str, str] = field(default_factory=dict)
    #: A digest of the input files' contents. Empty if they could not be listed, and in release 0.1's states.
    data: str = ""
    #: False in release 0.1's states, which took `work` from the template fields.
    from_request_fields: bool = True

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        return {"from_request_fields": False} | value

    @classmethod
    def resume(cls, stored: Any, work: str, old_work: str, data: str = "") -> VerlState:
        """The stored state if it is for this work and these files, and otherwise a fresh one.

        :param old_work: The digest as release 0.1 took it, from the template fields.
        """
        state = cls.from_json(stored) if stored else None
        if state is None or state.work != (work if state.from_request_fields else old_work):
            return cls(work, data=data)
        if data and state.data not in ("", data):
            log.warning("The job's input files have changed, so its checkpoints are not resumed. Training starts over.")
            return cls(work, data=data)
        return replace(state, work=work, data=data or state.data, from_request_fields=True)
