"""What a deployment's tags say: that it is ours, what it should serve, and what has passed a smoke test on it.

This lives in AWS because the run that must go back is often not the run that deployed the earlier package. Tags have
no conditional write, so each release has tags of its own, and two runs never overwrite each other's history.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Stored
from airflow_agentrft.rendered import digest

OWNER_TAG = "agentrft:deployment"
#: The tag by which the SageMaker SDK ties a model or an endpoint to its package.
SOURCE_TAG = "sagemaker.amazonaws.com/model-source"
#: Targets that name no release: whichever passed last, and nothing at all.
LAST_PASSED, NOTHING = "last-passed", "nothing"
#: What a deployment was switched to when release 0.2 left it half-way.
UNTESTED = "untested"

_FORMAT_TAG = "agentrft:format"
_TARGET_TAG, _SINCE_TAG, _RUN_TAG = "agentrft:target", "agentrft:target-since", "agentrft:target-run"
_SWITCHED_TAG, _PASSED_BY_TAG = "agentrft:switched-to", "agentrft:passed-by"
_RELEASE_TAG, _GROUP_TAG = "agentrft:release:", "agentrft:fallback-of"
_INSTALLATION_TAG = "agentrft:target-installation"
_MAX_VALUE_LENGTH = 256


@dataclass(frozen=True)
class Release:
    """One package as it is hosted: all that is needed to serve it again without the registry or the hub."""

    #: A package's ARN, or the hub's id of a base model.
    package: str
    #: SageMaker models, or one model in Bedrock.
    models: list[str]
    config: str | None = None
    instance_types: list[str] = field(default_factory=list)
    #: Each inference component's specifications, a base before its adapter.
    components: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return digest(msgspec.to_builtins(self))[:12]

    @property
    def model_id(self) -> str:
        """Equal for releases that give the same answers, whatever the endpoint's other settings."""
        return digest([self.package, self.models, self.components])[:12]


@dataclass(frozen=True)
class Ledger(Stored):
    stored_name = "deployment's tags"

    #: A release's id, `LAST_PASSED` or `NOTHING`.
    target: str = LAST_PASSED
    #: When the task that set the target started, in epoch seconds. Of two tasks, the later one prevails.
    since: float = 0.0
    #: That task's DAG and run, for messages.
    run: str = ""
    #: The releases that have passed here, the latest first.
    passed: tuple[Release, ...] = ()
    #: Since when the latest of them serves, in epoch seconds, and by which run. Release 0.2 kept no run.
    passed_at: float = 0.0
    passed_by: str = ""
    #: The release that a run last began to give to callers, or `LAST_PASSED` once it went back. Release 0.2 kept none.
    switched_to: str | None = None
    #: While a base model serves, the ARN of the group or the package that it stands in for.
    fallback_of: str = ""
    #: On a trial, the Airflow to which `run` belongs, if that is known.
    installation: str = ""

    @property
    def owner(self) -> str | None:
        """A package's or a group's ARN. Only packages of that group may be deployed under this name."""
        package = self.last_passed.package if self.last_passed else None
        return package if parse_arn(package, "package") else self.fallback_of or None

    @property
    def last_passed(self) -> Release | None:
        return self.passed[0] if self.passed else None

    @property
    def settled(self) -> bool:
        """Whether the target has already passed here, so that no deployment is under way or was abandoned."""
        return self.target in {LAST_PASSED, self.last_passed and self.last_passed.id}

    @property
    def switching(self) -> bool:
        """Whether a run has begun to change what callers get, and has neither finished nor gone back."""
        if self.switched_to is None:
            return not self.settled
        return self.switched_to not in {LAST_PASSED, self.last_passed and self.last_passed.id}

    @classmethod
    def read(cls, tags: Mapping[str, str]) -> Ledger:
        version = tags.get(_FORMAT_TAG, "")
        cls.from_json({"version": int(version) if version.isdecimal() else version})  # Refuses a later format.
        try:
            heads = [key for key in tags if key.startswith(_RELEASE_TAG) and key.count(":") == 2]
            heads.sort(key=lambda key: float(tags[key]), reverse=True)
            passed = tuple(_read_release(tags, key) for key in heads)
            since = float(tags.get(_SINCE_TAG, 0))
        except (ValueError, msgspec.MsgspecError) as error:
            raise InvalidInputError(
                f"The `agentrft:` tags of {tags.get(OWNER_TAG)} are damaged ({error}). Remove those that start with "
                f"`{_RELEASE_TAG}` or `{_TARGET_TAG}`, and deploy the package that it serves again."
            ) from None
        return cls(
            tags.get(_TARGET_TAG, LAST_PASSED),
            since,
            tags.get(_RUN_TAG, ""),
            passed,
            passed_at=float(tags[heads[0]]) if heads else 0.0,
            passed_by=tags.get(_PASSED_BY_TAG, ""),
            switched_to=tags.get(_SWITCHED_TAG),
            fallback_of=tags.get(_GROUP_TAG, ""),
            installation=tags.get(_INSTALLATION_TAG, ""),
        )


def check_group(name: str, served: str | None, package: str) -> None:
    """Refuses to put a model of one package group where another group's serves, as a copied DAG would.

    A group's ARN may stand for either package.
    """
    old, new = (parse_arn(each, "package") or parse_arn(each, "group") for each in (served, package))
    if old and (not new or (old.account, old.path[1].lower()) != (new.account, new.path[1].lower())):
        raise InvalidInputError(
            f"{name} serves the group {old.path[1]}, and {package} is not in that group. If this DAG is a copy, give "
            "it a name of its own to deploy to. To replace what serves, set take_over=True."
        )


def owner_tags(name: str) -> dict[str, str]:
    return {OWNER_TAG: name.lower(), _FORMAT_TAG: str(Ledger.stored_version)}


def is_ours(tags: Mapping[str, str] | None, name: str) -> bool:
    return tags is not None and tags.get(OWNER_TAG) == name.lower()


def claim_tags(target: str, since: float, run: str) -> dict[str, str]:
    return {_TARGET_TAG: target, _SINCE_TAG: repr(since), _RUN_TAG: _plain(run)}


def installation_tags(installation: str | None, run: str) -> dict[str, str]:
    """Lets that Airflow's sweep look the run up. A run whose id does not fit a tag would wrongly seem to be gone."""
    return {_INSTALLATION_TAG: installation if installation and _plain(run) == run else "unknown"}


def switch_tags(target: str) -> dict[str, str]:
    return {_SWITCHED_TAG: target}


def fallback_tags(owner: str) -> dict[str, str]:
    return {_GROUP_TAG: owner}


def passed_by_tags(run: str) -> dict[str, str]:
    return {_PASSED_BY_TAG: _plain(run)}


def _plain(run: str) -> str:
    return re.sub(r"[^\w .:/=+@-]", "_", run, flags=re.ASCII)[:_MAX_VALUE_LENGTH]


def withdrawal_tags() -> dict[str, str]:
    return {_TARGET_TAG: LAST_PASSED}


def passed_tags(release: Release, at: float) -> dict[str, str]:
    """A tag's value is short and may hold no quotes or braces, so the release is encoded and cut into pieces."""
    head, encoded = _RELEASE_TAG + release.id, base64.b64encode(msgspec.json.encode(release)).decode()
    starts = range(0, len(encoded), _MAX_VALUE_LENGTH)
    pieces = {f"{head}:{number}": encoded[start : start + _MAX_VALUE_LENGTH] for number, start in enumerate(starts)}
    return {head: repr(at), **pieces, SOURCE_TAG: release.package}


def tags_of_releases(releases: tuple[Release, ...]) -> list[str]:
    return [key for release in releases for key in passed_tags(release, 0) if key != SOURCE_TAG]


def _read_release(tags: Mapping[str, str], head: str) -> Release:
    encoded = "".join(tags.get(f"{head}:{number}", "") for number in range(len(tags)))
    return msgspec.json.decode(base64.b64decode(encoded), type=Release)
