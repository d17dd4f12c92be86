"""`plan_only` in `default_args` also holds back the operators that have no plan to show."""

from airflow.sdk import DAG

import airflow_agentrft as rft


def test_a_plan_stops_plays_and_changes_nothing(run_in_memory, service):
    with DAG("plan", default_args={"plan_only": "{{ params.plan }}"}, params={"plan": True}) as dag:
        rft.StopJobOperator(task_id="stop", job="some-job")
        rft.StopOrphanedJobsOperator(task_id="orphans", stop=True)
        rft.SandboxRolloutOperator(task_id="play", env_type="wordle", model_name="a-model")
        rft.DeleteEndpointOperator(task_id="endpoint", endpoint_name="support")
        rft.DeleteBedrockOperator(task_id="bedrock", name="support")
        rft.PromoteModelOperator(task_id="promote", model=service.add_package())
        rft.RollbackModelOperator(task_id="rollback", model_package_group=service.group)
    service.calls.clear()

    assert set(run_in_memory(dag).states.values()) == {"skipped"}
    assert service.calls == []
