"""Serving runs as a whole: what their summary says, and two of them at once."""

import itertools

import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import DeployEndpointOperator, errors, run_summary
from tests.serving.tasks import silent


def test_the_summary_names_the_package_and_the_endpoint(run_dag, local_sagemaker, unpaced):
    service = local_sagemaker

    @task
    def tell(**context):
        return run_summary(context)

    def summary_of(package):
        with DAG("serve", default_args={"role": service.role_arn, "poll_interval": 0.02}) as dag:
            deploy = DeployEndpointOperator(
                task_id="deploy", model=package, endpoint_name="desk", smoke_test=["Hello?"], deferrable=False
            )
            deploy >> tell().as_teardown()
        summary = run_dag(dag)["tell"].output
        return summary["outcome"], next(line for line in summary["markdown"].splitlines() if "desk" in line)

    good, bad = service.add_package(), service.add_package(answers=silent)
    first, second = (f"{service.group}/{version}" for version in (1, 2))

    assert summary_of(good) == ("deployed", f"- The endpoint desk now serves {first}")
    assert summary_of(good) == ("unchanged", f"- The endpoint desk still serves {first}")
    assert summary_of(bad) == ("failed", f"- The endpoint desk, for {second}: smoke test failed. It serves {first}")


@pytest.mark.parametrize("first_deployment", [True, False])
@pytest.mark.parametrize("same_package", [True, False])
@pytest.mark.parametrize("head_start", [1, 3, 6])
def test_two_quick_promotions_end_with_the_later_one_serving(
    service, tasks, first_deployment, same_package, head_start
):
    """Airflow 3.4 starts a run for each event. The earlier run may already find the later package."""
    if not first_deployment:
        tasks.serving()
    earlier, later = (service.add_package(approval="Approved") for _ in range(2))
    runs = [tasks.endpoint(later if same_package else earlier), tasks.endpoint(later)]
    ended = {}

    for run in itertools.islice(itertools.chain([runs[0]] * head_start, itertools.cycle(runs[::-1])), 80):
        if run not in ended:
            try:
                if not run.step().trigger:
                    ended[run] = "success"
            except errors.DeploymentFailedError as error:
                ended[run] = str(error)

    assert ended[runs[1]] == "success"
    if ended[runs[0]] != "success":  # The later run took the name over, or deleted this one's trial to make its own.
        assert not same_package
        assert "has taken support over" in ended[runs[0]] or (first_deployment and "-trial-" in ended[runs[0]])
        assert "later run" in ended[runs[0]]
    assert {name: endpoint.serves for name, endpoint in service.endpoints.by_name.items()} == {"support": [later]}
