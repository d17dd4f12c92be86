"""Reads and updates model packages. `promote.py` and `rollback.py` decide whether an update should be made."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.errors import error_code, error_message, is_absent
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.results.scores import finite

log = logging.getLogger(__name__)

APPROVED, REJECTED, PENDING = STATUSES = ("Approved", "Rejected", "PendingManualApproval")
MAX_PROPERTIES = 50
MAX_KEY_LENGTH, MAX_VALUE_LENGTH = 128, 256
#: How long to retry an update that SageMaker refuses because another update of the package is under way.
CONFLICT_RETRY_SECONDS = 10.0
SCORE = "score:"
#: The prefixes of the properties that the provider writes.
OWN_PREFIXES = (SCORE, "airflow:", "agentrft:")
#: The deployments on which a package has served, and those on which it failed its smoke test. See `deployments.py`.
PASSED_ON, FAILED_ON = "agentrft:passed-on", "agentrft:failed-on"
#: The metrics that the package's gates decided on, joined by " + ". Their scores come first.
GATE_METRICS_PROPERTY = "agentrft:gate-metrics"

_GROUP_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}")


def check_package(package_arn: object, argument: str = "model") -> str:
    if not parse_arn(package_arn, "package"):
        raise InvalidInputError(
            f"{argument} must be a model package's ARN, such as a trainer's .output, not {package_arn!r}."
        )
    return str(package_arn)


def group_of(package_arn: object) -> str | None:
    """The ARN of a package's group. Unlike the name, it also works from another account."""
    arn = parse_arn(package_arn, "package")
    return str(replace(arn, resource=f"model-package-group/{arn.path[1]}")) if arn else None


def is_in(group_arn: str, package_arn: object) -> bool:
    """A package's ARN has its group's name in lower case."""
    return str(group_of(package_arn)).lower() == group_arn.lower()


def package_in(group_arn: str, version: int) -> str:
    return f"{group_arn.replace(':model-package-group/', ':model-package/')}/{version}"


def short_model(arn: str) -> str:
    """`group/7` for a package, and the model's id for a hub model."""
    if package := parse_arn(arn, "package"):
        return "/".join(package.path[1:])
    model = parse_arn(arn, "hub model")
    return model.path[3] if model else arn


def version_of(package_arn: str) -> int:
    return int(package_arn.rpartition("/")[2])


def group_arn(sagemaker: Any, group: object) -> str:
    """Raises if there is no such group. SageMaker would list it as empty, and a misspelt name look like a first run."""
    if not isinstance(group, str) or not (_GROUP_NAME.fullmatch(group) or parse_arn(group, "group")):
        raise InvalidInputError(f"model_package_group must be a model package group's name or ARN, not {group!r}.")
    return str(_describe(sagemaker.describe_model_package_group, ModelPackageGroupName=group)["ModelPackageGroupArn"])


def list_packages(sagemaker: Any, group: str, status: str | None = None) -> list[Json]:
    """Summaries, highest version first."""
    only = {"ModelApprovalStatus": status} if status else {}
    pages = sagemaker.get_paginator("list_model_packages").paginate(
        ModelPackageGroupName=group, PaginationConfig={"PageSize": 100}, **only
    )
    packages = [package for page in pages for package in page["ModelPackageSummaryList"]]
    return sorted(packages, key=lambda package: -package["ModelPackageVersion"])


def newest_first(sagemaker: Any, group: str, status: str | None = None) -> Iterator[str]:
    """ARNs, listed only as far as they are taken. It is for showing a group, and decisions use `list_packages`.

    Guess: a higher version was created later.
    """
    only = {"ModelApprovalStatus": status} if status else {}
    for page in sagemaker.get_paginator("list_model_packages").paginate(
        ModelPackageGroupName=group,
        SortBy="CreationTime",
        SortOrder="Descending",
        PaginationConfig={"PageSize": 100},
        **only,
    ):
        listed = page["ModelPackageSummaryList"]
        arns = [each["ModelPackageArn"] for each in listed if not status or _is_complete(each)]
        yield from sorted(arns, key=version_of, reverse=True)


def approved_packages(sagemaker: Any, group: str) -> list[str]:
    """Highest version first."""
    listed = list_packages(sagemaker, group, APPROVED)
    return [package["ModelPackageArn"] for package in listed if _is_complete(package)]


def _is_complete(summary: Json) -> bool:
    return summary.get("ModelPackageStatus") == "Completed"


def model_in_use(sagemaker: Any, group: str, retrying: str | None = None) -> str | None:
    """The highest approved version that has not failed a smoke test, in a group that is known to exist.

    :param retrying: A package that is being deployed again, so its own earlier failure does not count.
    """
    return first_usable(sagemaker, approved_packages(sagemaker, group), retrying)


def first_usable(sagemaker: Any, arns: Iterable[str], retrying: str | None = None) -> str | None:
    usable = (arn for arn in arns if arn == retrying or not places(describe_package(sagemaker, arn), FAILED_ON))
    return next(usable, None)


def places(package: Json, key: str) -> list[str]:
    """The deployments that `PASSED_ON` or `FAILED_ON` lists."""
    return properties_of(package).get(key, "").split()


def latest_approved(sagemaker: Any, group: object) -> str | None:
    """The model in use. Raises if there is no such group."""
    group_arn(sagemaker, group)
    return model_in_use(sagemaker, str(group))


def describe_package(sagemaker: Any, package_arn: str) -> Json:
    return _describe(sagemaker.describe_model_package, ModelPackageName=package_arn)


def properties_of(package: Json) -> dict[str, str]:
    return dict(package.get("CustomerMetadataProperties", {}))


def container_of(package: Json) -> Json:
    return dict((package.get("InferenceSpecification", {}).get("Containers") or [{}])[0])


def scores_of(package: Json) -> dict[str, float]:
    properties = properties_of(package)
    recorded = {key.removeprefix(SCORE): finite(value) for key, value in properties.items() if key.startswith(SCORE)}
    return {name: value for name in _by_importance(recorded, properties) if (value := recorded[name]) is not None}


def gate_metrics_of(package: Json) -> list[str]:
    """The names of the package's scores that its gates used."""
    used = properties_of(package).get(GATE_METRICS_PROPERTY, "").split(" + ")
    return [name for name in scores_of(package) if name in used]


def _by_importance(metrics: Iterable[str], properties: Mapping[str, str]) -> list[str]:
    """Those that a gate used come first, and standard errors last."""
    used = {name: place for place, name in enumerate(properties.get(GATE_METRICS_PROPERTY, "").split(" + "))}
    return sorted(metrics, key=lambda name: (used.get(storable(name), len(used)), name.endswith("_stderr"), name))


def update_package(sagemaker: Any, package_arn: str, plan: Callable[[Json], Json]) -> bool:
    """Send the changes that `plan` wants, given the package as it is. False if it wants none.

    A conflict means that someone else has just changed the package, so `plan` is then asked again.
    """

    def attempt() -> bool:
        package = describe_package(sagemaker, package_arn)
        if request := plan(package):
            _update(sagemaker, package, {"ModelPackageArn": package_arn, **request})
        return bool(request)

    return retry_transient(attempt, CONFLICT_RETRY_SECONDS, when=lambda error: error_code(error) == "ConflictException")


def changes(
    package: Json,
    status: str | None,
    entries: Mapping[str, str | None],
    scores: Mapping[str, Any] | None = None,
    description: str | None = None,
) -> Json:
    """The fields of the `UpdateModelPackage` request. An entry that is None is removed."""
    before = properties_of(package)
    wanted: Json = {"CustomerMetadataProperties": _properties(before, entries, scores)}
    if description:
        wanted["ApprovalDescription"] = " ".join(description.split())  # The API's pattern allows no line break.
    # A status that is sent needlessly could overwrite a decision made since the package was read.
    if status and status != package.get("ModelApprovalStatus"):
        wanted["ModelApprovalStatus"] = status
    if all(package.get(key) == value for key, value in wanted.items()):
        return {}
    if stale := sorted(before.keys() - set(wanted["CustomerMetadataProperties"])):
        wanted["CustomerMetadataPropertiesToRemove"] = stale
    return wanted


def approval_problems(package_arn: object, status: object, scores: object, description: object) -> list[str]:
    problems = []
    try:
        check_package(package_arn)
    except InvalidInputError as error:
        problems += error.problems
    if status not in STATUSES:
        problems.append(f"approval_status must be one of {', '.join(STATUSES)}, not {status!r}.")
    if description is not None and (not isinstance(description, str) or len(description) > 1024):
        problems.append("description must be text of at most 1024 characters.")
    if isinstance(scores, Mapping):
        problems += [
            f"scores[{name!r}] is {value!r}, not a finite number."
            for name, value in scores.items()
            if finite(value) is None
        ]
    elif scores is not None:
        problems.append(
            f"scores must be a dict of numbers, such as an evaluation's .output, or a list of them, not {scores!r}."
        )
    return problems


def metadata_problems(metadata: Mapping[str, Any]) -> list[str]:
    """The user's entries are stored as they are or not at all."""
    problems = []
    for key, value in metadata.items():
        if key.startswith(OWN_PREFIXES):
            problems.append(f"metadata[{key!r}]: keys that start with {', '.join(OWN_PREFIXES)} are taken. Rename it.")
        elif not key or key != storable(key, MAX_KEY_LENGTH) or str(value) != storable(str(value)):
            problems.append(
                f"metadata[{key!r}] is {value!r}. SageMaker takes letters, digits, spaces and _ . : / = + - @ only, "
                f"up to {MAX_KEY_LENGTH} in a key and {MAX_VALUE_LENGTH} in a value."
            )
    return problems


def storable(text: str, length: int = MAX_VALUE_LENGTH) -> str:
    return re.sub(r"[^\w .:/=+\-@]", "_", text)[:length]


def _properties(
    before: Mapping[str, str], entries: Mapping[str, str | None], scores: Mapping[str, Any] | None
) -> dict[str, str]:
    """Other people's properties stay. New scores replace all the old ones, and scores get the room that is left."""
    properties = {key: value for key, value in before.items() if not key.startswith(SCORE) and key not in entries}
    properties["agentrft:format"] = "1"
    properties |= {key: storable(value) for key, value in entries.items() if value}
    if len(properties) > MAX_PROPERTIES:
        raise InvalidInputError(
            f"A package holds {MAX_PROPERTIES} custom properties, and this one would need {len(properties)}. "
            "Give less metadata, or remove some from the package."
        )
    if scores is None:
        values = {key.removeprefix(SCORE): value for key, value in before.items() if key.startswith(SCORE)}
    else:
        values = {str(name): repr(float(value)) for name, value in scores.items()}
    left_out = []
    for name in _by_importance(values, properties):
        key = storable(f"{SCORE}{name}", MAX_KEY_LENGTH)
        if key in properties or len(properties) >= MAX_PROPERTIES:
            left_out.append(name)
        else:
            properties[key] = values[name]
    if left_out:
        log.warning(
            "A package holds %d properties with distinct plain names, so these scores stay in XCom only: %s",
            MAX_PROPERTIES,
            ", ".join(left_out),
        )
    return properties


def _describe(call: Any, **name: str) -> Json:
    from botocore.exceptions import ClientError

    try:
        return dict(call(**name))
    except ClientError as error:
        if not is_absent(error):
            raise
        raise InvalidInputError(
            f"{next(iter(name.values()))} was not found in {call.__self__.meta.region_name} "
            f"({error_message(error)}). Check the name, the region and the connection."
        ) from error


def _update(sagemaker: Any, package: Mapping[str, Any], request: dict[str, Any]) -> None:
    from botocore.exceptions import ClientError

    try:
        sagemaker.update_model_package(**request)
    except ClientError as error:
        if error_code(error) != "ValidationException":
            raise
        registering = "ModelPackageRegistrationType" in request
        if package.get("ModelPackageRegistrationType") != "Logged" or registering:
            raise InvalidInputError(f"SageMaker refused to update {request['ModelPackageArn']}: {error}") from error
        # A training job's package has the type Logged. Guess: SageMaker refused because only Registered ones can
        # be approved.
        _update(sagemaker, package, {**request, "ModelPackageRegistrationType": "Registered"})
