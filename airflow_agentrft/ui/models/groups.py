"""Which package groups a user may see or roll back, and on which connection. Both follow from the groups' DAGs."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.runtime.compat import panel_store
from airflow_agentrft.runtime.group_use import KEY_PREFIX, ROLES, GroupUse
from airflow_agentrft.ui.readings import Account

log = logging.getLogger(__name__)

#: Takes a DAG's id.
May = Callable[[str], bool]


@dataclass(frozen=True)
class Group:
    """A group as one user sees it."""

    #: By the DAGs that the user may read, in the order of `ROLES`. There is at least one.
    uses: list[GroupUse]
    #: By any DAG. For deciding on rights, and never for showing.
    all_uses: list[GroupUse]

    @property
    def arn(self) -> str:
        return self.uses[0].group

    @property
    def name(self) -> str:
        return self.uses[0].arn.path[1]

    @property
    def location(self) -> str:
        """Tells groups of one name apart."""
        return f"{self.uses[0].arn.region}:{self.uses[0].arn.account}"

    @property
    def dag_ids(self) -> list[str]:
        return sorted({use.dag_id for use in self.uses})

    @property
    def account(self) -> Account:
        return account_of(self.uses[0])

    def accounts(self, role: str) -> list[Account]:
        """Those of the DAGs in this role, which may work in another account than the registry's."""
        return list(dict.fromkeys(account_of(use) for use in self.uses if use.role == role)) or [self.account]

    def use_for_rollback(self, endpoint: str | None, may_edit: May) -> GroupUse:
        """Picks the DAG whose connection makes the changes. The user must be allowed to edit it."""
        role = "decides" if any(use.role == "decides" for use in self.all_uses) else "deploys"
        editable = [use for use in self.uses if use.role in {"decides", "deploys"} and may_edit(use.dag_id)]
        if (deciding := next((use for use in editable if use.role == role), None)) is None:
            does = "promotes or rolls back" if role == "decides" else "promotes, rolls back or deploys"
            raise PermissionError(f"A rollback needs permission to edit a DAG that {does} {self.name}.")
        if endpoint is None:
            return deciding
        if (deploying := next((use for use in editable if use.endpoint == endpoint.lower()), None)) is None:
            raise PermissionError(f"Moving {endpoint} needs permission to edit a DAG that deploys {self.name} to it.")
        return deploying


def account_of(use: GroupUse) -> Account:
    return Account(use.aws_conn_id, use.arn.region)


def visible_groups(may_read: May) -> list[Group]:
    """By name."""
    order = list(ROLES)
    by_group = defaultdict(list)
    for use in sorted(_stored_uses(), key=lambda use: (order.index(use.role), use.dag_id, use.key)):
        by_group[use.group.lower()].append(use)
    readable = set(filter(may_read, {use.dag_id for uses in by_group.values() for use in uses}))
    groups = [Group([use for use in uses if use.dag_id in readable], uses) for uses in by_group.values()]
    return sorted((group for group in groups if group.uses), key=lambda group: (group.name.lower(), group.location))


def _stored_uses() -> list[GroupUse]:
    """Without those of DAGs that have been deleted."""
    uses = []
    for key, stored in panel_store.variables_starting_with(KEY_PREFIX).items():
        try:
            uses.append(GroupUse.from_json(json.loads(stored)))
        except (InvalidInputError, ValueError) as error:
            log.warning("The Models page ignores the Variable %s: %s", key, error)
    existing = panel_store.existing_dags({use.dag_id for use in uses})
    return [use for use in uses if use.dag_id in existing]
