"""Go back to the last model that served well. `on_new_model` then puts it on the endpoint.

Each new run goes back one more version. A retry or a clear does not.
"""

from airflow.sdk import DAG, Asset, Param

from airflow_agentrft import RollbackModelOperator

with DAG(
    "roll_back",
    doc_md=__doc__,
    schedule=None,
    max_active_runs=1,
    tags=["agentrft"],
    params={"to": Param(None, type=["null", "integer"], description="An approved version. Empty goes one step back.")},
):
    RollbackModelOperator(
        task_id="back",
        model_package_group="{{ var.value.agentrft_model_package_group }}",
        to="{{ params.to or '' }}",
        outlets=[Asset("approved_model")],
        retries=2,
    )
