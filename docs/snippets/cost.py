from airflow.sdk import DAG, task

from airflow_agentrft import CustomizationHook, RLVROperator

# [START caps]
with DAG("capped", default_args={"max_run_cost": 200, "retries": 2}):
    rlvr = RLVROperator(
        task_id="rlvr",
        model="openai-reasoning-gpt-oss-20b",
        training_dataset="s3://acme/rlvr.jsonl",
        preset_reward_function="gsm8k",
        model_package_group="support",
        role="arn:aws:iam::123456789012:role/agentrft-job",
        s3_output_path="s3://acme/out",
        max_cost=120,
    )
    # [END caps]

    # [START bill]
    @task(trigger_rule="all_done")
    def bill(dag=None, run_id=None):
        return CustomizationHook().run_cost(dag.dag_id, run_id)["usd"]

    # [END bill]
    rlvr >> bill()
