"""Keep an endpoint serving the model in use, and reject a model that fails its smoke test.

On AWS the endpoint bills by the hour from the first run, until `DeleteEndpointOperator` removes it.
"""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset
from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft import DeployEndpointOperator, LatestModelOperator, PromoteModelOperator

APPROVED_MODEL = Asset("approved_model")


def only_if_the_model_is_at_fault(context):
    status = context["ti"].xcom_pull(task_ids="deploy", key="agentrft_deployment")
    if not status or status["state"] != "smoke_test_failed":
        raise AirflowSkipException("The deployment failed for a reason that says nothing about the model.")
    if status["serving_package_arn"] == status["model_package_arn"]:
        raise AirflowSkipException("This model passed before and still serves, so the smoke test may be at fault.")


with DAG(
    "on_new_model",
    doc_md=__doc__,
    schedule=[APPROVED_MODEL],
    catchup=False,
    max_active_runs=1,
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "retries": 2,
    },
):
    # One run can stand for several promotions and rollbacks, so it asks the registry and not the event.
    in_use = LatestModelOperator(task_id="in_use")
    deploy = DeployEndpointOperator(
        task_id="deploy", model=in_use.output, endpoint_name="approved-model", smoke_test=["Where is my order?"]
    )

    # Its event starts another run, which serves whichever model is then in use.
    reject = PromoteModelOperator(
        task_id="reject",
        model=in_use.output,
        approval_status="Rejected",
        description="It failed its smoke test.",
        trigger_rule="one_failed",
        pre_execute=only_if_the_model_is_at_fault,
        outlets=[APPROVED_MODEL],
    )
    deploy >> reject

    # A run takes the state of its last tasks, so without this one a failed deployment would look like a success.
    deploy >> EmptyOperator(task_id="served")
