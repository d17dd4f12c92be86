"""What a deployment records on a package, and how the model in use and a rollback follow from it."""

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.deployments import record_failure, record_pass
from airflow_agentrft.registry.promote import Promotion
from airflow_agentrft.registry.rollback import plan_rollback
from tests.registry.test_writes import writer

HERE, THERE = "endpoint:support", "endpoint:shared/acme"


def history(service, *findings):
    """An approved package for each finding: "passed", "failed", or None if it was never deployed."""
    arns = [service.add_package(approval="Approved") for _ in findings]
    for arn, finding in zip(arns, findings, strict=True):
        if finding == "passed":
            record_pass(service.client(), arn, HERE)
        elif finding == "failed":
            record_failure(service.client(), arn, HERE, serving=None)
    return arns


def in_use(service, **retrying):
    return packages.model_in_use(service.client(), service.group, **retrying)


def test_a_package_that_failed_is_out_of_use_until_it_passes_in_the_same_place(service):
    good, bad = history(service, "passed", "failed")
    assert (in_use(service), in_use(service, retrying=bad)) == (good, bad)

    record_pass(service.client(), bad, THERE)
    assert in_use(service) == good

    record_pass(service.client(), bad, HERE)
    assert in_use(service) == bad


@pytest.mark.parametrize(("serving", "stays"), [("itself", True), ("nothing", True), ("an earlier one", False)])
def test_a_package_that_has_served_is_dropped_only_where_an_earlier_one_serves_instead(service, serving, stays):
    earlier, package = history(service, "passed", "passed")

    record_failure(service.client(), package, THERE, {"itself": package, "an earlier one": earlier}.get(serving))

    assert in_use(service) == (package if stays else earlier)


@pytest.mark.parametrize("automatic", [True, False])
def test_only_a_persons_approval_lifts_a_failure(service, automatic):
    good, bad = history(service, "passed", "failed")

    Promotion(CustomizationHook(None).aws, writer(), bad, "Approved", automatic=automatic).apply()

    assert in_use(service) == (good if automatic else bad)


@pytest.mark.parametrize(
    ("findings", "target", "rejected"),
    [
        (["passed", "failed", "passed"], 1, [2, 3]),
        (["passed", None, "passed"], 1, [2, 3]),
        ([None, None, "failed", None], 2, [3, 4]),
        (["passed", "passed", "failed"], 1, [3, 2]),
    ],
)
def test_a_rollback_goes_to_what_served_well_and_rejects_the_model_in_use_last(service, findings, target, rejected):
    history(service, *findings)

    plan = plan_rollback(service.client(), service.group_arn, None)

    assert [packages.version_of(arn) for arn in (plan.target, *plan.reject)] == [target, *rejected]


@pytest.mark.parametrize(("to", "message"), [(None, "each failed its smoke test"), ("1", "on endpoint:support")])
def test_a_rollback_never_lands_on_a_package_that_failed(service, to, message):
    history(service, "failed", "passed")

    with pytest.raises(InvalidInputError, match=message):
        plan_rollback(service.client(), service.group_arn, to)


def test_a_package_on_many_deployments_keeps_the_latest_names_whole(service):
    (package,) = history(service, None)
    names = [f"endpoint:{'x' * 50}-{number}" for number in range(6)]

    for name in names:
        record_pass(service.client(), package, name)

    assert packages.places(packages.describe_package(service.client(), package), packages.PASSED_ON) == names[:1:-1]
