"""Promotions and rollbacks without Airflow, with something going wrong at a chosen call."""

import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import BotoCoreError

from airflow_agentrft import CustomizationHook
from airflow_agentrft.errors import InvalidInputError, QualityGateError
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.promote import OverruledError, Promotion
from airflow_agentrft.registry.rejection import note_rejection, passed_entries, rejection_reason
from airflow_agentrft.registry.rollback import roll_back
from airflow_agentrft.registry.verdict import ExpectedInUse, Verdict
from tests.support.registry import decide, statuses, writer
from tests.support.tasks import started


@pytest.fixture
def aws(service):
    return CustomizationHook(None, botocore_config={"retries": {"total_max_attempts": 1}}).aws


def approved(service, count):
    return [service.add_package(approval="Approved") for _ in range(count)]


@pytest.mark.parametrize("reply_is_lost", [False, True])
def test_an_approval_that_collides_with_a_persons_is_withdrawn(service, aws, reply_is_lost):
    (old,), rival, candidate, store = approved(service, 1), service.add_package(), service.add_package(), {}
    promote = lambda: Promotion(aws, writer(store), candidate, "Approved", expected_in_use=[ExpectedInUse(old)]).apply()  # noqa: E731

    def collide(params, **_):
        if params.get("ModelApprovalStatus") == "Approved":
            decide(service, rival, "Approved")
            if reply_is_lost:
                service.inject("lost_reply", "UpdateModelPackage", times=1)

    aws.client("sagemaker").meta.events.register("provide-client-params.sagemaker.UpdateModelPackage", collide)
    if reply_is_lost:
        with pytest.raises(BotoCoreError):
            promote()

    with pytest.raises(QualityGateError, match=f"but {rival} is in use now"):
        promote()

    assert statuses(service) == ["Approved", "Approved", "PendingManualApproval"]


@pytest.mark.parametrize("fault", ["lost_reply", "drop"])
@pytest.mark.parametrize(("status", "decision"), [("Approved", "Rejected"), ("Rejected", "Approved")])
def test_a_retry_leaves_a_decision_made_between_tries(service, aws, fault, status, decision):
    package, store = service.add_package(), {}
    service.inject(fault, "UpdateModelPackage", times=1)
    with pytest.raises(BotoCoreError):
        Promotion(aws, writer(store), package, status).apply()
    decide(service, package, decision)

    with pytest.raises(OverruledError):
        Promotion(aws, writer(store, first_try=False), package, status).apply()
    assert statuses(service) == [decision]

    Promotion(aws, writer(run_id="a new run"), package, status).apply()
    assert statuses(service) == [status]


def test_a_write_by_release_0_1_is_recognised(service, aws):
    package = service.add_package()
    ids = {"airflow:dag-id": "dag", "airflow:run-id": "run", "airflow:task-id": "task"}
    service.client().update_model_package(
        ModelPackageArn=package, ModelApprovalStatus="Rejected", CustomerMetadataProperties=ids
    )
    assert writer(first_try=False).earlier_writes(service.client(), service.group, "Rejected") == [package]
    decide(service, package, "Approved")
    with pytest.raises(OverruledError):
        Promotion(aws, writer(first_try=False), package, "Rejected").apply()


def test_a_package_whose_job_cannot_be_looked_for_is_of_unknown_origin(service, aws):
    started(service).fail("AlgorithmError", package=True)
    service.inject("access_denied", "*Job*")
    assert Promotion(aws, writer(), service.packages()[0].arn, "Approved").apply()


def test_an_approval_is_described_on_one_line(service, aws):
    Promotion(aws, writer(), service.add_package(), "Approved", description="Won:\n- by 0.1\n").apply()
    assert service.packages()[0].description["ApprovalDescription"] == "Won: - by 0.1"


def test_a_gates_long_reason_is_kept_whole_until_the_package_passes(service, aws):
    package, client = service.add_package(), service.client()
    reason = lambda: rejection_reason(packages.describe_package(client, package))  # noqa: E731
    failures = [f"The candidate is worse on metric {number} than the model in use." for number in range(40)]

    note_rejection(client, package, {}, Verdict(False, failures))
    assert reason().endswith("The log of the gate has the rest.")

    note_rejection(client, package, {}, Verdict(False, failures[:10]))
    assert reason() == " ".join(failures[:10])

    Promotion(aws, writer(), package, "Approved", metadata=passed_entries([Verdict(True, [])])).apply()
    assert reason() is None


def test_new_scores_replace_old_ones_and_other_properties_stay(service, aws, caplog):
    package, client = service.add_package(), service.client()
    properties = lambda: packages.properties_of(packages.describe_package(client, package))  # noqa: E731
    client.update_model_package(ModelPackageArn=package, CustomerMetadataProperties={"owner": "ml", "score:old": "1"})

    Promotion(aws, writer(), package, "Rejected").apply()
    assert properties()["score:old"] == "1"

    Promotion(aws, writer(), package, "Approved", scores={f"m{index:02}": index for index in range(60)}).apply()
    assert (len(properties()), properties()["owner"], "score:old" in properties()) == (50, "ml", False)
    assert "stay in XCom only: m44" in caplog.text


@pytest.mark.parametrize("code", ["ConflictException", "ValidationException"])
def test_a_conflict_is_tried_again_and_a_logged_package_is_registered_if_need_be(service, aws, code):
    package, refusals = service.add_package(), [{"Error": {"Code": code}}]
    aws.client("sagemaker").meta.events.register(
        "before-call.sagemaker.UpdateModelPackage",
        lambda **_: (AWSResponse("", 400, {}, None), refusals.pop()) if refusals else None,
    )

    Promotion(aws, writer(), package, "Approved").apply()

    after = packages.describe_package(service.client(), package)
    assert (refusals, after["ModelApprovalStatus"]) == ([], "Approved")
    assert after["ModelPackageRegistrationType"] == ("Logged" if code == "ConflictException" else "Registered")


def test_a_package_full_of_scores_still_takes_a_rollback(service, aws):
    approved(service, 1)
    Promotion(aws, writer(), service.add_package(), "Approved", scores={f"m{n}": n for n in range(60)}).apply()
    roll_back(service.client(), writer(run_id="back"), service.group_arn, None)
    assert statuses(service) == ["Approved", "Rejected"]


@pytest.mark.parametrize("by_arn", [False, True])
def test_a_rollback_to_a_version_passes_through_none_in_between(service, by_arn):
    packages, in_use = approved(service, 4), []
    service.after(
        "UpdateModelPackage",
        lambda _: in_use.append([p.arn for p in service.packages() if p.approval == "Approved"][-1]),
    )
    roll_back(service.client(), writer(), service.group_arn, packages[0] if by_arn else "1")
    assert in_use == [packages[3], packages[3], packages[0]]


@pytest.mark.parametrize("state_is_kept", [True, False])
def test_a_repeated_rollback_spares_a_newer_model(service, state_is_kept):
    approved(service, 3)
    roll_back(service.client(), writer(store := {}), service.group_arn, None)
    approved(service, 1)
    roll_back(service.client(), writer(store if state_is_kept else {}, first_try=False), service.group_arn, None)
    assert statuses(service) == ["Approved", "Approved", "Rejected", "Approved"]


@pytest.mark.parametrize(
    ("to", "message"), [(None, "none to go back to"), ("2", r"\(approved: 1\)"), ("v1", "not 'v1'")]
)
def test_a_rollback_needs_an_approved_package_to_go_to(service, to, message):
    approved(service, 1)
    service.add_package()
    with pytest.raises(InvalidInputError, match=message):
        roll_back(service.client(), writer(), service.group_arn, to)
    assert statuses(service) == ["Approved", None]


@pytest.mark.parametrize("metadata", [{"score:f1": 1}, {"note": "a, b"}, {"note": "x" * 257}, {"a|b": "c"}])
def test_metadata_is_stored_as_it_is_or_refused(metadata):
    assert len(packages.metadata_problems(metadata | {"ticket": "ML-12 für Zoë", "rows": 12})) == 1
