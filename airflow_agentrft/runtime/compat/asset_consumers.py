"""What an asset's event starts. Only the API server imports this, since a worker cannot find out."""

import logging
from collections.abc import Collection

from airflow.models import DagModel, Trigger
from airflow.models.asset import (
    AssetAliasModel,
    AssetModel,
    AssetWatcherModel,
    DagScheduleAssetAliasReference,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
)
from airflow.models.serialized_dag import SerializedDagModel
from airflow.utils.session import create_session
from sqlalchemy import select, union

log = logging.getLogger(__name__)


def assets_watching(group_arn: str) -> list[str]:
    """The names of the assets that a `ModelInUseTrigger` on this package group updates."""
    names_of_group = {group_arn.lower(), group_arn.rpartition("/")[2].lower()}
    watchers = select(AssetModel.name, Trigger).select_from(AssetWatcherModel).join(AssetModel).join(Trigger)
    found = []
    with create_session() as session:
        for name, trigger in session.execute(watchers.where(Trigger.classpath.endswith(".ModelInUseTrigger"))):
            try:
                if trigger.kwargs["model_package_group"].lower() in names_of_group:
                    found.append(name)
            except Exception as error:  # Such as a Fernet key that has changed. The review's card must still open.
                log.warning("Could not read the watcher of the asset %s: %r", name, error)
    return found


def operators_started_by(names: Collection[str]) -> set[str]:
    """The class names of the tasks of each unpaused DAG that is scheduled on one of these assets or aliases."""
    scheduled = union(
        select(DagScheduleAssetReference.dag_id).join(AssetModel).where(AssetModel.name.in_(names)),
        select(DagScheduleAssetAliasReference.dag_id).join(AssetAliasModel).where(AssetAliasModel.name.in_(names)),
        select(DagScheduleAssetNameReference.dag_id).where(DagScheduleAssetNameReference.name.in_(names)),
    )
    active = select(DagModel.dag_id).where(DagModel.dag_id.in_(scheduled), ~DagModel.is_paused, ~DagModel.is_stale)
    with create_session() as session:
        dags = [SerializedDagModel.get_dag(dag_id, session=session) for dag_id in session.scalars(active).all()]
        return {task.task_type for dag in dags if dag for task in dag.tasks}
