"""Step arguments: a create request that has no job name yet. Every operator makes them, one path submits them."""

from __future__ import annotations

import copy
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.apis import TRAINING_JOBS, api_of_request
from airflow_agentrft.jobs.apis.sagemaker import SageMakerJobApi
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.rendered import Problems, is_empty, literal, mapping

_SCALARS = {"integer": (int,), "long": (int,), "float": (int, float), "double": (int, float), "boolean": (bool,)}
_OUTSIDE_TAGS = re.compile(r"[^\w .:/=+@-]")
MAX_TAGS = 50
_HIDDEN = "***"
MAX_NAME_LENGTH = 63
#: What a label of 12 characters, a random part of 10 and their hyphens leave of a name.
_PREFIX_BESIDE_LABEL = MAX_NAME_LENGTH - 24
_NAME_FIELDS = {"TrainingJobName", "JobName"}
#: The fields that the provider can send and its oldest botocore cannot, each with a version that is known to have it.
BOTOCORE_NEEDED = {"SequenceLength": "1.43.66"}
OWN_TAGS = ("airflow:dag-id", "airflow:run-id", "airflow:task-id", "airflow:map-index")


@dataclass(frozen=True)
class StepArgs:
    operation: str
    request: dict[str, Any]

    @classmethod
    def from_json(cls, value: Any) -> StepArgs:
        given = mapping("step_args", value)
        request = copy.deepcopy(mapping("step_args['request']", given.get("request")))
        api = api_of_request(given.get("operation"), request) if "request" in given else None
        if api is None:
            raise InvalidInputError(
                'step_args must be {"operation": "CreateTrainingJob" or "CreateJob", "request": {...}}, '
                f"but it has the keys {sorted(given)} and the operation {given.get('operation')!r}."
            )
        unnamed = {key: entry for key, entry in request.items() if key not in _NAME_FIELDS}
        return cls(api.create_operation, api.normalized(unnamed))

    @classmethod
    def training_job(cls, request: dict[str, Any]) -> StepArgs:
        return cls(TRAINING_JOBS.create_operation, request)

    def to_json(self) -> dict[str, Any]:
        return {"operation": self.operation, "request": self.request}

    def without_secrets(self) -> StepArgs:
        """With the environment's values hidden: people put tokens there, and a plan goes into logs and XComs."""
        hidden = {"Environment": dict.fromkeys(self.request["Environment"], _HIDDEN)} if self.may_hold_secrets else {}
        return StepArgs(self.operation, self.request | hidden)

    def as_job(self) -> Job:
        """The job that this would create. A Describe reply repeats the request, so one reader serves both."""
        return Job("", self.kind, "", "Planned", **self.api.read_details(self.request))

    @property
    def may_hold_secrets(self) -> bool:
        return bool(self.request.get("Environment"))

    @property
    def api(self) -> SageMakerJobApi:
        if (api := api_of_request(self.operation, self.request)) is None:
            raise InvalidInputError(f"{self.operation!r} does not create a SageMaker job.")
        return api

    @property
    def kind(self) -> JobKind:
        return self.api.kind

    @property
    def body(self) -> dict[str, Any]:
        """The part that holds channels and outputs: the request itself, or its config document."""
        return self.api.body(self.request)

    @property
    def logs_to_mlflow(self) -> bool:
        """Whether it logs to an MLflow that SageMaker hosts. The provider can sign requests to no other."""
        return bool(re.search(r'"(MlflowResourceArn|MLFLOW_TRACKING_URI)": "arn:', json.dumps(self.body, default=str)))

    @property
    def purpose(self) -> str:
        """What sort of run this is, in the words that stop conditions and quotas use."""
        return self.api.purpose(self.request)

    def overridden(self, overrides: Any) -> StepArgs:
        """Merge `request_overrides` in, dict by dict. They reach inside a JobConfigDocument too."""
        overrides = mapping("request_overrides", overrides)
        if named := _NAME_FIELDS & overrides.keys():
            raise InvalidInputError(f"request_overrides cannot set {named.pop()}. Use base_job_name.")
        request = dict(self.request)
        if "JobConfigDocument" in overrides and "JobConfigDocument" in request:
            request["JobConfigDocument"] = json.loads(request["JobConfigDocument"])
            overrides["JobConfigDocument"] = mapping("JobConfigDocument", overrides["JobConfigDocument"])
        return StepArgs.from_json({"operation": self.operation, "request": merged(request, overrides)})

    def wire_request(self, name: str, tags: Mapping[str, str], checkpoint: str | None = None) -> dict[str, Any]:
        """The request as it is sent."""
        own = [{"Key": key, "Value": tag_value(value)} for key, value in tags.items()]
        request: dict[str, Any] = self.request | {
            "Tags": [t for t in self.request.get("Tags", ()) if t.get("Key") not in tags] + own
        }
        return self.api.named(request, name, checkpoint)

    def coerced(self, sagemaker: Any) -> StepArgs:
        """With the types that the API asks for, whatever rendering made of the values."""
        return StepArgs(self.operation, _coerced(self.request, self._shape(sagemaker)))

    def _shape(self, sagemaker: Any) -> Any:
        return sagemaker.meta.service_model.operation_model(self.operation).input_shape

    def check(self, sagemaker: Any) -> None:
        """Check the request against botocore's model, and against the limits that botocore does not check."""
        from botocore.validate import ParamValidator

        problems = Problems()
        report = ParamValidator().validate(self.without_secrets().wire_request("name", {}), self._shape(sagemaker))
        problems += map(_with_version, report.generate_report().splitlines())
        problems += [
            f"Environment variable {name} is {_HIDDEN}, as plan_only shows it. Put its value back before you submit."
            for name, value in mapping("Environment", self.request.get("Environment")).items()
            if value == _HIDDEN
        ]
        with problems.collect():
            read_tags(self.request.get("Tags"))
        problems.raise_any()


def _with_version(problem: str) -> str:
    """An old botocore gives the same error for a new field as for a misspelt one."""
    import botocore

    if not problem.startswith("Unknown parameter"):
        return problem
    known = next((version for name, version in BOTOCORE_NEEDED.items() if f'"{name}"' in problem), None)
    fix = (
        f"It needs boto3 and botocore {known} or later" if known else "If AWS has added it, upgrade boto3 and botocore"
    )
    return f"{problem}. {fix}: this is botocore {botocore.__version__}."


def new_job_name(prefix: str, label: str = "") -> str:
    """A readable prefix, cut so that the label and the random part always survive."""
    suffix = "-".join(filter(None, [label, secrets.token_hex(5)]))
    return f"{start_of_name(prefix, MAX_NAME_LENGTH - len(suffix) - 1)}-{suffix}"


def start_of_name(prefix: str, length: int = _PREFIX_BESIDE_LABEL) -> str:
    """By default, what the names of all jobs with this prefix start with."""
    return re.sub(r"[^a-zA-Z0-9]+", "-", prefix)[:length].strip("-") or "job"


def tag_value(text: str) -> str:
    """As much of `text` as a tag can hold."""
    return _OUTSIDE_TAGS.sub("_", text)[:256]


def read_tags(value: Any) -> list[dict[str, str]]:
    """Tags from a dict, or from a list of Key/Value pairs in either of the SDK's spellings."""
    given = [] if is_empty(value) else literal(value)
    try:
        pairs = given.items() if isinstance(given, Mapping) else [_pair(tag) for tag in given]
    except (TypeError, KeyError, AttributeError):
        raise InvalidInputError(f'tags must be a dict or a list of {{"Key", "Value"}}, not {value!r}.') from None
    tags = [(str(key), str(entry)) for key, entry in pairs if not is_empty(entry)]
    problems = Problems()
    for key, entry in tags:
        if not 1 <= len(key) <= 128 or len(entry) > 256:
            problems.append(f"Tag {key!r}: keep the key to 1-128 characters and the value to 256.")
        if odd := _OUTSIDE_TAGS.search(key + entry):
            problems.append(f"Tag {key!r} holds {odd[0]!r}. Use letters, digits, spaces and _ . : / = + - @ only.")
        if key.lower().startswith("aws:"):
            problems.append(f"Tag {key!r}: the prefix 'aws:' is reserved. Choose another key.")
    keys = [key for key, _ in tags]
    problems += [f"Tag {key!r} is given twice. Keep one." for key in set(keys) if keys.count(key) > 1]
    if excess := max(0, len({*keys, *OWN_TAGS}) - MAX_TAGS):
        problems.append(f"A job takes {MAX_TAGS} tags, the provider's own included. Remove {excess}.")
    problems.raise_any()
    return [{"Key": key, "Value": entry} for key, entry in tags]


def _pair(tag: Mapping[str, Any]) -> tuple[Any, Any]:
    lowered = {key.lower(): entry for key, entry in tag.items()}
    return lowered["key"], lowered["value"]


def merged(base: Any, changes: Any) -> Any:
    """Dict by dict. None removes a key."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    both = {**base, **{key: merged(base.get(key), change) for key, change in changes.items()}}
    return {key: value for key, value in both.items() if value is not None}


def _coerced(value: Any, shape: Any) -> Any:
    """Jinja makes text of a count, and native rendering makes a number of "3". What fits no type is left as it is."""
    kind = shape.type_name if shape else None
    if kind == "string":
        return json.dumps(value) if isinstance(value, dict | list) else str(value)
    parsed = literal(value)
    if kind == "list" and isinstance(parsed, list | tuple):
        return [_coerced(entry, shape.member) for entry in parsed]
    if kind in ("structure", "map") and isinstance(parsed, dict):
        return {
            key: _coerced(entry, shape.value if kind == "map" else shape.members.get(key))
            for key, entry in parsed.items()
            if entry is not None
        }
    return parsed if type(parsed) in _SCALARS.get(str(kind), ()) else value
