"""Give each customer an adapter of their own on one endpoint, and retrain it only when their chats change.

On AWS the endpoint bills by the hour from the first deployment, until `DeleteEndpointOperator` removes it.
"""

from airflow.sdk import DAG, Asset, task_group

from airflow_agentrft import (
    DeployEndpointOperator,
    LatestModelOperator,
    ModelEvaluationOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    SFTOperator,
)

CUSTOMERS = ["acme", "globex"]
CUSTOMER = "{{ customers[ti.map_index] }}"  # In a mapped task, this renders as that task's customer.
ROOT, BASE = "{{ var.value.agentrft_s3_root }}", "{{ var.value.agentrft_model }}"
APPROVED = Asset("approved_adapter")
GROUP = "{{ var.value.agentrft_model_package_group }}-" + CUSTOMER
shared = {
    "role": "{{ var.value.agentrft_role_arn }}",
    "lambda_role": "{{ var.value.agentrft_lambda_role_arn }}",
    "s3_output_path": f"{ROOT}/output",
    "accept_eula": True,
    "max_cost": 50,  # US dollars for each task, so that no customer can use up another's budget.
    "retries": 2,
}


def resolved(row, answer):
    return row["ground_truth"].casefold() in answer.casefold()


@task_group(default_args={"model_package_group": GROUP, "map_index_template": CUSTOMER})
def retrain(customer, evaluator):
    data = PrepareDatasetOperator(
        task_id="data",
        sources=f"{ROOT}/customers/{CUSTOMER}/",
        technique="SFT",
        destination=f"{ROOT}/prepared/{CUSTOMER}",
        split={"train": 0.8, "test": 0.2},
        max_bad_share=0.01,
        skip_if_unchanged=True,
    )
    sft = SFTOperator(task_id="sft", model=BASE, training_dataset=data.output["train"], tags={"customer": customer})
    in_use = LatestModelOperator(task_id="in_use", fallback=BASE)
    scoring = {"evaluator": evaluator, "dataset": data.output["test"], "tags": {"customer": customer}}
    before = ModelEvaluationOperator(task_id="before", model=in_use.output, **scoring)
    after = ModelEvaluationOperator(task_id="after", model=sft.output, **scoring)
    gate = QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, min_gain={"reward": 0.01})
    gate >> PromoteModelOperator(task_id="promote", model=sft.output, scores=after.output, outlets=[APPROVED])


@task_group(default_args={"model_package_group": GROUP, "map_index_template": CUSTOMER})
def serve(customer):
    in_use = LatestModelOperator(task_id="in_use")  # Skips a customer who has no approved adapter yet.
    DeployEndpointOperator(
        task_id="deploy",
        model=in_use.output,
        endpoint_name="approved-models",
        adapter_name=customer,
        smoke_test=["Where is my order?"],
    )


settings = {"max_active_runs": 1, "user_defined_macros": {"customers": CUSTOMERS}, "default_args": shared}

with DAG("many_customers", **settings):
    scorer = RegisterEvaluatorOperator(task_id="scorer", name="customer-resolved", reward_function=resolved)
    scorer >> retrain.partial(evaluator=scorer.output).expand(customer=CUSTOMERS)

with DAG("serve_customers", schedule=[APPROVED], **settings):
    serve.expand(customer=CUSTOMERS)
