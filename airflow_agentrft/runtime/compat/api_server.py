"""What the panel uses of Airflow's API server: its login, its permissions and its stored operator links."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import get_user, requires_access_dag
from airflow.serialization.definitions.operatorlink import XComOperatorLink
from fastapi import Depends, HTTPException, Request

#: A dependency that answers 401 unless somebody is logged in.
LOGGED_IN = Depends(get_user)
#: A route's parameter of this type receives that user, whose `get_name()` is their name.
User = Annotated[Any, LOGGED_IN]


def dag_permission(method: Literal["GET", "PUT"], entity: Literal["TASK_INSTANCE", "XCOM"]) -> Callable[..., None]:
    """A dependency, taking the request and the user, that answers 403 unless they may do this to the path's DAG."""
    return requires_access_dag(method, DagAccessEntity[entity])


def may_read(request: Request, user: Any, dag_id: str) -> bool:
    """Whether the user may see this DAG's tabs."""
    return _may(request, user, dag_id, "GET", "TASK_INSTANCE") and _may(request, user, dag_id, "GET", "XCOM")


def may_edit(request: Request, user: Any, dag_id: str) -> bool:
    """Whether the user may clear this DAG's tasks."""
    return _may(request, user, dag_id, "PUT", "TASK_INSTANCE")


def _may(request: Request, user: Any, dag_id: str, method: Literal["GET", "PUT"], entity: str) -> bool:
    try:
        requires_access_dag(method, DagAccessEntity[entity], dag_id)(request, user)
    except HTTPException:
        return False
    return True


def stored_link(name: str, xcom_key: str, operator: Any, ti_key: Any) -> str:
    """The link that a worker stored when the task last deferred or ended."""
    return XComOperatorLink(name, xcom_key).get_link(operator, ti_key=ti_key)
