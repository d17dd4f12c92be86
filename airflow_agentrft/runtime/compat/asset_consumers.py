"""What an asset's event starts. Only the API server imports this, since a worker cannot find out."""

from collections.abc import Collection

from airflow.models import DagModel
from airflow.models.asset import (
    AssetAliasModel,
    AssetModel,
    DagScheduleAssetAliasReference,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
)
from airflow.models.serialized_dag import SerializedDagModel
from airflow.utils.session import create_session
from sqlalchemy import select, union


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
