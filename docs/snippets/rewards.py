# [START function]
from airflow.sdk import DAG

from airflow_agentrft import ModelEvaluationOperator, RegisterEvaluatorOperator, RLAIFOperator, RLVROperator

BASE = "openai-reasoning-gpt-oss-20b"
SHARED = {
    "role": "arn:aws:iam::123456789012:role/agentrft-job",
    "s3_output_path": "s3://acme/out",
    "model_package_group": "support",
    "retries": 2,
}


def exact(row, answer):
    return answer.rpartition("####")[2].strip() == row["ground_truth"]


with DAG("sums", default_args=SHARED):
    reward = RegisterEvaluatorOperator(
        task_id="reward",
        name="exact",
        reward_function=exact,
        lambda_role="arn:aws:iam::123456789012:role/agentrft-reward",
        dataset="s3://acme/rlvr.jsonl",
    )
    rlvr = RLVROperator(
        task_id="rlvr", model=BASE, training_dataset="s3://acme/rlvr.jsonl", custom_reward_function=reward.output
    )
    ModelEvaluationOperator(
        task_id="score", model=rlvr.output, evaluator=reward.output, dataset="s3://acme/evaluation.jsonl"
    )
# [END function]

# [START judge]
PROMPT = """Rate how politely the response answers, from 0 to 1. Reply as {"score": <number>}.
Question: {{ prompt }}
Response: {{ response }}"""

with DAG("polite", default_args=SHARED):
    judge = RegisterEvaluatorOperator(task_id="judge", name="polite", judge_prompt=PROMPT)
    RLAIFOperator(task_id="rlaif", model=BASE, training_dataset="s3://acme/rlaif.jsonl", reward_prompt=judge.output)
# [END judge]
