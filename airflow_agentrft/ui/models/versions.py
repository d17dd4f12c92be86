"""A group's versions and what serves them. The number of calls to AWS does not grow with the number of packages."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.origin.lineage import origin, recorded
from airflow_agentrft.registry.packages import APPROVED, REJECTED, version_of
from airflow_agentrft.serving.inventory import Deployment
from airflow_agentrft.ui.charts import Chart
from airflow_agentrft.ui.models.groups import Group
from airflow_agentrft.ui.readings import FRESH_SECONDS, Reading

VERSIONS_ON_A_PAGE = 20
#: Approved versions that the first page's charts show, even if a sweep's trials have pushed them off the page.
APPROVED_IN_A_CHART = 10
MAX_CHARTS = 4
_PARALLEL_CALLS = 4


@dataclass(frozen=True)
class Version:
    #: What `lineage.recorded` returns.
    facts: Json
    gate_metrics: Sequence[str] = ()

    @property
    def arn(self) -> str:
        return str(self.facts["package"])

    @property
    def number(self) -> int:
        return version_of(self.arn)

    @property
    def created_at(self) -> datetime:
        return datetime.fromisoformat(self.facts["created_at"])

    @property
    def is_usable(self) -> bool:
        return self.facts["approval_status"] == APPROVED and not self.facts["failed_on"]

    @property
    def refusal(self) -> tuple[str, str] | None:
        """What keeps it from use, in a few words and in full. None if it is usable, or nobody has decided."""
        facts, review = self.facts, self.facts["review"] or {}
        if facts["failed_on"]:
            return "Failed its smoke test", f"On {', '.join(facts['failed_on'])}."
        if facts["approval_status"] == REJECTED:
            note = facts["description"] or facts["gate_rejection"] or "No reason was recorded."
            if facts["rolled_back_by"] and note.startswith("Rolled back"):
                return "Withdrawn", note
            return "Rejected", f"Reviewer: {review['reviewer']}. {note}" if review.get("reviewer") else note
        if facts["gate_rejection"] and facts["approval_status"] != APPROVED:
            return "Turned down by a gate", facts["gate_rejection"]
        return None


@dataclass(frozen=True)
class Trend:
    """One metric by version. The line joins the usable versions, and the others stand apart."""

    metric: str
    chart: Chart
    versions: dict[float, Version]


@dataclass(frozen=True)
class VersionPage:
    #: The highest first.
    versions: list[Version]
    #: The next page has the versions below this. None on the last page.
    older_than: int | None
    #: `versions`, and then the earlier ones that only the charts show.
    charted: list[Version]

    @property
    def metrics(self) -> list[str]:
        """Those that gates decided on, the latest gate's first. With no gate, each version's first score."""
        gated = [name for each in self.charted for name in each.gate_metrics]
        first = [name for each in self.charted for name in islice(each.facts["scores"], 1)]
        return list(dict.fromkeys(gated or first))[:MAX_CHARTS]

    @property
    def trends(self) -> list[Trend]:
        found = []
        for metric in self.metrics:
            scored = {float(each.number): each for each in reversed(self.charted) if metric in each.facts["scores"]}
            curves = [
                [(number, each.facts["scores"][metric]) for number, each in scored.items() if each.is_usable == usable]
                for usable in (True, False)
            ]
            # One score is no trend, so it is charted only if the table lacks it.
            if len(scored) > 1 or any(each not in self.versions for each in scored.values()):
                found.append(Trend(metric, Chart.of(curves), scored))
        return found


@dataclass(frozen=True)
class Standing:
    """What is in use in the registry, beside what serves."""

    in_use: Reading[Version | None]
    deployments: Reading[list[Deployment]]

    @property
    def readings(self) -> list[Reading[Any]]:
        return [self.in_use, self.deployments]

    def differs(self, deployment: Deployment) -> bool:
        """False while the model in use is unknown. With none in use, a base model may serve."""
        if self.in_use.at is None:
            return False
        if self.in_use.value is None:
            return packages.group_of(deployment.package) is not None
        return str(deployment.package).lower() != self.in_use.value.arn.lower()

    @property
    def differing(self) -> list[Deployment]:
        return [each for each in self.deployments.value or () if self.differs(each)]

    def serving(self, version: Version) -> list[str]:
        return [each.address for each in self.deployments.value or () if each.package == version.arn]

    def is_in_use(self, version: Version) -> bool:
        return self.in_use.value is not None and self.in_use.value.arn == version.arn


class StandingReader:
    """Starts to read at once, so that the groups of a page are read side by side."""

    def __init__(self, group: Group, fresh_seconds: float = FRESH_SECONDS) -> None:
        self._group = group
        self._in_use = group.account.read(_in_use, group.arn, fresh_seconds=fresh_seconds)
        self._deployments = [account.deployments(fresh_seconds) for account in group.accounts("deploys")]

    def wait(self, deadline: float) -> Standing:
        readings = [reader.wait(deadline) for reader in self._deployments]
        found = {(each.arn, each.address): each for one in readings for each in one.value or () if self._is_ours(each)}
        value = list(found.values()) if all(each.at for each in readings) else None
        return Standing(self._in_use.wait(deadline), replace(Reading.together(readings), value=value))

    def _is_ours(self, deployment: Deployment) -> bool:
        """What it held before counts only while it serves no package, since another group may have taken it over."""
        held = [deployment.package] if packages.group_of(deployment.package) else deployment.passed
        return any(packages.is_in(self._group.arn, each) for each in held)


def read_versions(hook: CustomizationHook, group: str, older_than: int | None) -> VersionPage:
    sagemaker, approved = hook.get_conn(), []
    if older_than is None:
        approved = list(islice(packages.newest_first(sagemaker, group, APPROVED), APPROVED_IN_A_CHART))
        arns = list(islice(packages.newest_first(sagemaker, group), VERSIONS_ON_A_PAGE + 1))
        lowest = version_of(arns[-2]) if len(arns) > VERSIONS_ON_A_PAGE else 1
    else:  # A listing cannot start at a version.
        lowest = max(1, older_than - VERSIONS_ON_A_PAGE)
        arns = [packages.package_in(group, number) for number in range(older_than - 1, lowest - 1, -1)]
    wanted = dict.fromkeys([*arns[:VERSIONS_ON_A_PAGE], *approved])
    with ThreadPoolExecutor(_PARALLEL_CALLS) as pool:
        found = list(filter(None, pool.map(partial(_version, sagemaker), wanted)))
    return VersionPage([each for each in found if each.number >= lowest], lowest if lowest > 1 else None, found)


def read_origin(hook: CustomizationHook, package: str) -> Json:
    return origin(hook.aws, package, hook.price_list)


def _in_use(hook: CustomizationHook, group: str) -> Version | None:
    sagemaker = hook.get_conn()
    packages.group_arn(sagemaker, group)  # SageMaker would list a deleted group as empty.
    arn = packages.first_usable(sagemaker, packages.newest_first(sagemaker, group, APPROVED))
    return _version(sagemaker, arn) if arn else None


def _version(sagemaker: Any, arn: str) -> Version | None:
    """None if it has been deleted."""
    try:
        package = packages.describe_package(sagemaker, arn)
    except InvalidInputError:
        return None
    return Version(recorded(package), packages.gate_metrics_of(package))
