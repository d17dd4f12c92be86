"""Submit the request that one of the SageMaker SDK's trainers builds."""

from airflow.sdk import DAG

from airflow_agentrft import SubmitJobOperator


# [START capture]
def fine_tune(session):
    from sagemaker.train.sft_trainer import SFTTrainer

    trainer = SFTTrainer(
        model="openai-reasoning-gpt-oss-20b",
        training_dataset="s3://acme/sft.jsonl",
        model_package_group="support",
        role="arn:aws:iam::123456789012:role/agentrft-job",
        s3_output_path="s3://acme/out",
        overrides={"training_config": {"max_epochs": 3}},
        sagemaker_session=session,
    )
    return trainer.train()


with DAG("with_the_sdk"):
    SubmitJobOperator(task_id="sft", step_args=fine_tune, retries=2)
# [END capture]
