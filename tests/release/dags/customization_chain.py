"""All five techniques, each starting from the model package that an earlier task made.

SFT feeds DPO and AgentRFT, and DPO feeds RLVR and RLAIF. AgentRFT's model is approved if it beats the model in use, and
`on_new_model` then serves it. Every setting comes from a Variable, so this file runs unchanged in `agentrft demo` and
on AWS.
"""

from airflow.sdk import DAG, Asset

from airflow_agentrft import (
    AgentEvaluationOperator,
    AgentRFTOperator,
    DPOOperator,
    LatestModelOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RLAIFOperator,
    RLVROperator,
    SFTOperator,
)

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
        "agent_env": "{{ var.value.agentrft_agent_env }}",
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
    agent_rft = AgentRFTOperator(
        task_id="agent_rft",
        model=sft.output,
        training_dataset=f"{ROOT}/data/agent.jsonl",
        checkpoint_package_group="{{ var.value.agentrft_checkpoint_package_group }}",
        hyperparameters={"global_batch_size": 32, "group_size": 2, "max_steps": 4, "max_epochs": 2},
    )

    in_use = LatestModelOperator(task_id="in_use")
    before = AgentEvaluationOperator(task_id="before", model=in_use.output, dataset=f"{ROOT}/data/agent-eval.jsonl")
    after = AgentEvaluationOperator(task_id="after", model=agent_rft.output, dataset=f"{ROOT}/data/agent-eval.jsonl")
    gate = QualityGateOperator(
        task_id="gate",
        scores=after.output,
        baseline=before.output,
        floors={"eval/reward/mean": 0.3},
        min_gain={"eval/reward/mean": 0.01},
        trigger_rule="none_failed_min_one_success",  # While nothing is in use, `before` skips.
    )
    gate >> PromoteModelOperator(
        task_id="promote", model=agent_rft.output, scores=after.output, outlets=[Asset("approved_model")]
    )
