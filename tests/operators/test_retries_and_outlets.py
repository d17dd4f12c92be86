"""What all operators and sensors share: the default retry policy, and events for asset aliases."""

from datetime import timedelta

import pytest
from airflow.sdk import DAG, AssetAlias, BaseOperator, ExceptionRetryPolicy, RetryAction, RetryPolicy, RetryRule

import airflow_agentrft as rft
from airflow_agentrft import errors
from airflow_agentrft.runtime.provider_operator import ProviderOperator
from tests.support.tasks import one_task


def policy(error, action):
    return ExceptionRetryPolicy([RetryRule(exception=error, action=action)])


class Broken(RetryPolicy):
    def evaluate(self, exception, try_number, max_tries, context=None):
        raise RuntimeError("a typo in the policy")


def test_every_operator_and_sensor_has_the_default_policy():
    classes = [each for name in rft.__all__ if isinstance(each := getattr(rft, name), type)]
    tasks = [each for each in classes if issubclass(each, BaseOperator)]

    assert len(tasks) > 20
    assert [each for each in tasks if each.retry_policy is not ProviderOperator.retry_policy] == []


@pytest.mark.parametrize(
    ("given", "error", "action"),
    [
        (None, errors.JobFailedError, RetryAction.FAIL),
        (None, errors.JobInfrastructureError, RetryAction.DEFAULT),
        (policy(errors.JobFailedError, RetryAction.RETRY), errors.JobFailedError, RetryAction.RETRY),
        (policy(errors.LostContactError, RetryAction.FAIL), errors.LostContactError, RetryAction.FAIL),
        (policy(OSError, RetryAction.RETRY), errors.JobFailedError, RetryAction.FAIL),
        (Broken(), errors.JobFailedError, RetryAction.FAIL),
    ],
)
def test_the_users_policy_decides_first(given, error, action):
    task = rft.StopJobOperator(task_id="stop", job=None)
    task.retry_policy = given

    assert task.retry_policy.evaluate(error("It failed."), 1, 3).action is action


def test_airflow_consults_the_policy_for_a_final_error(run_dag):
    retried, failed = [], []
    shared = {
        "retries": 1,
        "retry_delay": timedelta(0),
        "on_retry_callback": lambda context: retried.append(context["ti"].task_id),
        "on_failure_callback": lambda context: failed.append(type(context["exception"])),
    }
    retry = policy(errors.InvalidInputError, RetryAction.RETRY)
    with DAG("policies", default_args=shared) as dag:
        rft.StopJobOperator(task_id="plain", job="not a name")
        rft.StopJobOperator.partial(task_id="plain_mapped").expand(job=["not a name"])
        rft.JobSensor(task_id="sensor", job="not a name", retry_policy=retry)
        rft.StopJobOperator.partial(task_id="mapped", retry_policy=retry).expand(job=["not a name"])

    run_dag(dag)

    assert sorted(retried) == ["mapped", "sensor"]
    assert failed == [errors.InvalidInputError] * 4


def test_an_alias_gets_one_event_that_names_the_model(run_dag, local_sagemaker):
    from airflow.models.asset import AssetAliasModel
    from airflow.utils.session import create_session
    from sqlalchemy import select

    run_dag(one_task(local_sagemaker, outlets=[AssetAlias("new")])).check()

    with create_session() as session:
        [event] = session.scalar(select(AssetAliasModel).filter_by(name="new")).asset_events
        assert event.extra["model_package_arn"] == local_sagemaker.packages()[-1].arn
