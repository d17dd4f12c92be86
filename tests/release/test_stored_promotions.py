"""What a gate, a review, a promotion, a rollback and a watcher have stored opens in every later release.

The sample is of one run, in which version 2 of a group beat version 1, and was reviewed and approved.
"""

import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_agentrft import CustomizationHook, ModelEvaluationOperator, ModelInUseTrigger, QualityGateOperator
from airflow_agentrft.registry.evaluation import SETUP_KEY
from airflow_agentrft.registry.verdict import DECISION_KEY, GATE_KEY, Decision
from tests.registry import runs
from tests.support.registry import decide, defaults, statuses
from tests.support.tasks import started
from tests.support.variables import fake_variables
from tests.triggers.test_model_in_use import Store, watch

STORED = json.loads((Path(__file__).with_name("stored") / "promotion-1.json").read_text())


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    fake_variables(monkeypatch)


@pytest.fixture
def packages(service):
    return [service.add_package(approval="Approved"), service.add_package()]


@pytest.fixture
def run(service, packages):
    run = runs.Run(runs.retraining(service), "stored", service, random.Random(0))
    for task_id, xcoms in STORED["xcom"].items():
        run.xcoms[task_id].update(xcoms)
        run.states[task_id], run.tries[task_id] = "success", 1
    return run


def rerun(run, task_id):
    run.clear([task_id])
    while run.next_task:
        run.step()
    return run.states[task_id]


@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_stored_verdict_counts_while_its_baseline_is_in_use(run, service, packages, release, is_stale):
    if release == "0.1":  # It pushed none of these.
        for xcoms in run.xcoms.values():
            for key in [key for key in xcoms if key.startswith("agentrft_")]:
                del xcoms[key]
    if is_stale:
        service.add_package(approval="Approved")

    assert rerun(run, "write") == ("failed" if is_stale else "success")
    assert ("Clear in_use" in str(run.error), statuses(service)[1] == "Approved") == (is_stale, not is_stale)


def test_a_gate_reads_the_stored_lookup_and_setups(run):
    assert rerun(run, "gate") == "failed"
    assert "differ in more than the model. temperature" in str(run.error)

    run.xcoms["after"][SETUP_KEY] = run.xcoms["after"][SETUP_KEY] | {
        "settings": run.xcoms["before"][SETUP_KEY]["settings"]
    }
    rerun(run, "gate")

    assert run.xcoms["gate"][GATE_KEY]["expected_in_use"] == STORED["xcom"]["gate"][GATE_KEY]["premises"]


def test_a_gate_reads_the_lookup_that_an_evaluator_stored_for_itself(service, packages):
    with DAG("retrain", default_args=defaults(service)) as dag:
        before = ModelEvaluationOperator(task_id="before", model=packages[0], benchmark="mmlu")
        QualityGateOperator(task_id="gate", scores={"accuracy": 1}, baseline=before.output, min_gain={"accuracy": 0})
    run = runs.Run(dag, "stored", service, random.Random(0))
    run.xcoms["before"].update(STORED["xcom"]["in_use"] | STORED["xcom"]["before"])
    run.states["before"] = "success"

    rerun(run, "gate")

    assert [each["package"] for each in run.xcoms["gate"][GATE_KEY]["expected_in_use"]] == packages[:1]


def test_the_answer_to_a_stored_question_is_recorded(run, service):
    review, ti = run.dag.task_dict["review"], runs.Instance(run, "review")
    event = {"chosen_options": ["Reject"], "responded_by_user": {"id": "7"}, "responded_at": datetime.now(UTC)}

    review._record({"ti": ti, "task_state_store": STORED["state"]["review"]}, event)

    assert statuses(service) == ["Approved", "Rejected"]


@pytest.mark.parametrize("kept", ["state", "package"])
def test_a_stored_write_is_not_repeated_over_a_later_decision(run, service, packages, kept):
    decide(service, packages[1], "PendingManualApproval")
    if kept == "state":
        run.stores["write"].update(STORED["state"]["write"])
    else:
        service.client().update_model_package(ModelPackageArn=packages[1], CustomerMetadataProperties=STORED["package"])

    assert (rerun(run, "write"), statuses(service)[1]) == ("skipped", "PendingManualApproval")


def test_a_stored_rollback_goes_no_further(service, packages):
    decide(service, packages[1], "Rejected")
    service.add_package(approval="Approved")
    run = runs.Run(runs.rollback(service), "stored", service, random.Random(0))
    run.stores["write"].update(STORED["rollback_state"])

    assert (rerun(run, "write"), statuses(service)) == ("success", ["Approved", "Rejected", "Approved"])


def test_lineage_reads_stored_metadata_and_provenance(service):
    provenance = STORED["provenance"]
    job = started(service, name=provenance["job_arn"].rpartition("/")[2])
    job.complete()
    service.put(f"{service.output_path}/agentrft-provenance/{job.name}.json", json.dumps(provenance))
    service.client().update_model_package(ModelPackageArn=job.package_arn, CustomerMetadataProperties=STORED["package"])

    model = CustomizationHook(None).lineage(job.package_arn)

    assert (model["scores"], model["metadata"]) == ({"accuracy": 0.75}, {"ticket": "ML-7"})
    assert (model["review"]["reviewer"], model["promotion"]["run_id"]) == ("reviewer", "stored")
    assert model["job"]["run"]["dag_version"] == provenance["run"]["dag_version"] is not None
    assert model["job"]["data"][0]["version"] == provenance["data"][0]["version"]


def test_a_stored_watcher_fires_for_what_changed_since(service, packages):
    kwargs = STORED["watcher"]["kwargs"]
    decide(service, packages[1], "Approved")

    assert ModelInUseTrigger(**kwargs).serialize()[1].items() >= kwargs.items()
    assert watch(service, Store(STORED["watcher"]["state"])) == [tuple(packages)]


def test_a_stored_decision_names_the_model_in_use(packages):
    assert Decision.from_json(STORED["xcom"]["write"][DECISION_KEY]).model_in_use == packages[1]
