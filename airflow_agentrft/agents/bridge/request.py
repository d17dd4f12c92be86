"""Reads a rollout request, in the developer guide's spelling or the SageMaker SDK's."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.errors import InvalidInputError

_HEADER_SAFE_ID = re.compile(r"[!-~]{1,256}")
_SAMPLING_NAMES = {
    "temperature": ("temperature",),
    "top_p": ("topP", "top_p"),
    "max_tokens": ("maxTokens", "max_tokens"),
}


@dataclass(frozen=True)
class RolloutRequest:
    job_arn: str
    region: str
    rollout_id: str
    prompt: object
    sampling: dict[str, Any]
    endpoint: object

    @classmethod
    def parse(cls, payload: object) -> "RolloutRequest":
        """Check only the job and the rollout id. With those, a bad prompt can later be reported as a failure."""
        request = _unwrapped(payload)
        metadata = _mapping(request.get("metadata"))
        fields = {**request, **metadata}
        arn = parse_arn(_first(fields, "jobArn", "job_arn"), "job")
        rollout_id = _first(fields, "rolloutId", "rollout_id", "trajectoryId", "trajectory_id")
        problems = []
        if not arn or not arn.region:
            problems.append("metadata.jobArn must be the ARN of a SageMaker job.")
        if not isinstance(rollout_id, str) or not _HEADER_SAFE_ID.fullmatch(rollout_id):
            problems.append("metadata.rolloutId must be 1 to 256 visible ASCII characters.")
        if problems or not arn:
            raise InvalidInputError(problems)
        given = _mapping(_first(request, "inferenceParams", "inference_params"))
        sampling = {name: _first(given, *spellings) for name, spellings in _SAMPLING_NAMES.items()}
        prompt = _first(request, "prompt", "instance")
        return cls(
            job_arn=str(arn),
            region=arn.region,
            rollout_id=rollout_id,
            prompt=_mapping(prompt).get("prompt", prompt),
            sampling={name: value for name, value in sampling.items() if value is not None},
            endpoint=metadata.get("endpoint"),
        )


def _unwrapped(payload: object) -> Mapping[str, Any]:
    if isinstance(payload, dict) and isinstance(payload.get("body"), str):
        try:
            payload = json.loads(payload["body"])
        except (ValueError, RecursionError):
            payload = None
    if not isinstance(payload, dict):
        raise InvalidInputError("A rollout request must be a JSON object with prompt and metadata.")
    return payload


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
