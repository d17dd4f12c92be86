"""The DAG of the scenarios that restart Airflow: five techniques, each starting from an earlier task's model."""

from airflow.sdk import DAG

from airflow_agentrft import AgentRFTOperator, DPOOperator, RLAIFOperator, RLVROperator, SFTOperator

ROOT = "{{ var.value.agentrft_s3_root }}"

with DAG(
    "customization_chain",
    doc_md=__doc__,
    schedule=None,
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "mlflow_resource_arn": "{{ var.value.agentrft_mlflow_arn }}",
        "accept_eula": True,
        "retries": 2,
    },
):
    sft = SFTOperator(
        task_id="sft",
        model="{{ var.value.agentrft_model }}",
        training_dataset=f"{ROOT}/data/sft.jsonl",
        hyperparameters={"max_epochs": 2},
    )
    dpo = DPOOperator(
        task_id="dpo",
        model=sft.output,  # The package ARN, through XCom. Using it also orders the tasks.
        training_dataset=f"{ROOT}/data/dpo.jsonl",
        hyperparameters={"max_epochs": 1},
    )
    RLVROperator(
        task_id="rlvr",
        model=dpo.output,
        training_dataset=f"{ROOT}/data/rlvr.jsonl",
        preset_reward_function="gsm8k",
    )
    RLAIFOperator(
        task_id="rlaif",
        model=dpo.output,
        training_dataset=f"{ROOT}/data/rlaif.jsonl",
        reward_model_id="{{ var.value.agentrft_reward_model_id }}",
    )
    AgentRFTOperator(
        task_id="agent_rft",
        model=sft.output,
        training_dataset=f"{ROOT}/data/agent.jsonl",
        agent_env="{{ var.value.agentrft_agent_env }}",
        checkpoint_package_group="{{ var.value.agentrft_checkpoint_package_group }}",
        hyperparameters={"global_batch_size": 32, "group_size": 2, "max_steps": 4, "max_epochs": 2},
    )
