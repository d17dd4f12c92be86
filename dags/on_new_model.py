"""Keep an endpoint serving the model in use. One that fails its smoke test goes out of use, and reaches no caller.

On AWS the endpoint bills by the hour from the first run, until `DeleteEndpointOperator` removes it.
"""

from airflow.sdk import DAG, Asset

from airflow_agentrft import DeployEndpointOperator, LatestModelOperator

with DAG(
    "on_new_model",
    doc_md=__doc__,
    schedule=[Asset("approved_model")],
    catchup=False,
    max_active_runs=1,
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "retries": 2,
    },
):
    # The registry may have changed again since the event that started this run, so ask the registry.
    in_use = LatestModelOperator(task_id="in_use")
    DeployEndpointOperator(
        task_id="deploy", model=in_use.output, endpoint_name="approved-model", smoke_test=["Where is my order?"]
    )
