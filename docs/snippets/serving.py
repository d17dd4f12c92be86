"""Serve the model in use from an endpoint or from Bedrock, and try a package out."""

from airflow.sdk import DAG, Asset, task

from airflow_agentrft import (
    CustomizationHook,
    DeleteBedrockOperator,
    DeleteEndpointOperator,
    DeployBedrockOperator,
    DeployEndpointOperator,
    LatestModelOperator,
)


# [START smoke_test]
def knows_the_policy(chat):
    return "30 days" in chat("How long do I have to return an order?")
    # [END smoke_test]


# [START serve]
shared = {"role": "arn:aws:iam::123456789012:role/agentrft-serving", "model_package_group": "support", "retries": 2}

with DAG("serve", schedule=[Asset("model")], max_active_runs=1, default_args=shared):
    in_use = LatestModelOperator(task_id="in_use")
    DeployEndpointOperator(task_id="deploy", model=in_use.output, endpoint_name="support", smoke_test=knows_the_policy)
# [END serve]

# [START try_out]
with DAG("try_out", default_args=shared | {"endpoint_name": "support-preview"}):

    @task
    def ask(deployment):
        return CustomizationHook().chat(deployment, "Where is my order?")

    deploy = DeployEndpointOperator(task_id="deploy", model="{{ params.package }}")
    ask(deploy.output) >> DeleteEndpointOperator(task_id="delete").as_teardown()
# [END try_out]

# [START bedrock]
with DAG("serve_from_bedrock", schedule=[Asset("model")], max_active_runs=1, default_args=shared):
    in_use = LatestModelOperator(task_id="in_use")
    DeployBedrockOperator(task_id="deploy", model=in_use.output, name="support", smoke_test=["Where is my order?"])

with DAG("retire"):
    DeleteBedrockOperator(task_id="delete", name="support")
# [END bedrock]
