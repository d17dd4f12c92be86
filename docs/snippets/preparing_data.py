# [START weekly]
from airflow.sdk import DAG

from airflow_agentrft import PrepareDatasetOperator, SFTOperator

BASE = "openai-reasoning-gpt-oss-20b"

with DAG("weekly", schedule="@weekly", default_args={"retries": 2}):
    data = PrepareDatasetOperator(
        task_id="data",
        sources="s3://acme/chats/*.jsonl",
        technique="SFT",
        destination="s3://acme/prepared",
        split={"train": 0.9, "test": 0.1},
        model=BASE,
        max_bad_share=0.01,
        skip_if_unchanged=True,
    )
    SFTOperator(
        task_id="sft",
        model=BASE,
        training_dataset=data.output["train"],
        role="arn:aws:iam::123456789012:role/agentrft-job",
        s3_output_path="s3://acme/out",
        model_package_group="support",
    )
# [END weekly]

with DAG("tickets"):
    # [START columns]
    def solved(row):
        return row if row["status"] == "solved" else None

    PrepareDatasetOperator(
        task_id="tickets",
        sources="s3://acme/tickets/**/*.csv",
        technique="RLVR",
        destination="s3://acme/prepared",
        columns={"prompt": "Ticket", "reward_model.ground_truth": "Resolution"},
        transform=solved,
    )
    # [END columns]
