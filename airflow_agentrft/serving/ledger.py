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

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Stored
from airflow_agentrft.rendered import digest

OWNER_TAG = "agentrft:deployment"
#: The tag by which the SageMaker SDK ties a model or an endpoint to its package.
SOURCE_TAG = "sagemaker.amazonaws.com/model-source"
#: Targets that name no release: whichever passed last, and nothing at all.
LAST_PASSED, NOTHING = "last-passed", "nothing"

_FORMAT_TAG = "agentrft:format"
_TARGET_TAG, _SINCE_TAG, _RUN_TAG = "agentrft:target", "agentrft:target-since", "agentrft:target-run"
_RELEASE_TAG = "agentrft:release:"
_MAX_VALUE_LENGTH = 256


@dataclass(frozen=True)
class Release:
    """One package as it is hosted: all that is needed to serve it again without the registry or the hub."""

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

    @property
    def last_passed(self) -> Release | None:
        return self.passed[0] if self.passed else None

    @property
    def settled(self) -> bool:
        """Whether no run is, or was left, on its way to something untested."""
        return self.target in {LAST_PASSED, self.last_passed and self.last_passed.id}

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
        return cls(tags.get(_TARGET_TAG, LAST_PASSED), since, tags.get(_RUN_TAG, ""), passed)


def owner_tags(name: str) -> dict[str, str]:
    return {OWNER_TAG: name.lower(), _FORMAT_TAG: str(Ledger.stored_version)}


def is_ours(tags: Mapping[str, str] | None, name: str) -> bool:
    return tags is not None and tags.get(OWNER_TAG) == name.lower()


def claim_tags(target: str, since: float, run: str) -> dict[str, str]:
    plain_run = re.sub(r"[^\w .:/=+@-]", "_", run, flags=re.ASCII)[:_MAX_VALUE_LENGTH]
    return {_TARGET_TAG: target, _SINCE_TAG: repr(since), _RUN_TAG: plain_run}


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
