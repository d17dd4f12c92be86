"""The Models page, in Airflow's real API app and against the local service."""

import html
import json
import re
import threading
from collections import Counter
from pathlib import Path

import pytest
from airflow.sdk import DAG

import airflow_agentrft as rft
from airflow_agentrft import errors
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.registry.packages import group_arn
from airflow_agentrft.runtime.group_use import GroupUse
from airflow_agentrft.ui import readings
from tests.iam.calls import Policies
from tests.serving.tasks import Tasks, silent
from tests.support.tasks import trainer
from tests.ui.reading import text_of, until

MODELS = "/agentrft/models"
FROM_OUR_PAGE = {"X-Requested-With": "test"}


@pytest.fixture(autouse=True)
def _patient_and_forgetful(monkeypatch):
    monkeypatch.setattr(readings, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr("airflow_agentrft.registry.endpoint_rollback.POLL_SECONDS", 0.02)
    readings.forget()
    yield
    for thread in threading.enumerate():  # A read that is left running would count among the next test's calls.
        if thread.name == "agentrft-read":
            thread.join()


@pytest.fixture
def service(local_sagemaker, client):
    local_sagemaker.create_group("support")
    return local_sagemaker


@pytest.fixture
def use(service):
    """Leaves what a task of this DAG would, which spares a run."""
    from airflow.models import DagModel, Variable
    from airflow.models.dagbundle import DagBundleModel
    from airflow.utils.session import create_session

    def note(dag_id, role, group="support", endpoint=None, aws_conn_id=None, region=None):
        with create_session() as session:
            session.merge(DagBundleModel(name="models"))
            session.flush()
            session.merge(DagModel(dag_id=dag_id, bundle_name="models"))
        arn = group_arn(service.client(), group).replace(service.region, region or service.region)
        used = GroupUse(dag_id, arn, role, aws_conn_id, endpoint)
        Variable.set(used.key, json.dumps(used.to_json()))

    return note


@pytest.fixture
def serve(service, use):
    """Approves a new package and deploys it, as the DAGs `retrain` and `serve` would."""
    tasks = Tasks(service, rft.CustomizationHook(None))
    role = service.create_role("agentrft-serving")
    use("retrain", "decides")
    use("serve", "deploys", endpoint="live")

    def deploy(package=None, endpoint_name="live", **traits):
        package = package or service.add_package("support", approval="Approved", **traits)
        tasks.endpoint(package, endpoint_name=endpoint_name, role=role).run()
        return package

    return deploy


def allow(monkeypatch, read, edit=()):
    from airflow.api_fastapi.app import get_auth_manager

    def is_authorized(method, details, **_):
        return details.id in (read if method == "GET" else edit)

    monkeypatch.setattr(get_auth_manager(), "is_authorized_dag", is_authorized)


def read(user, path=""):
    return text_of(user.get(MODELS + path).raise_for_status())


def confirmation(user, query=""):
    """What the rollback's page says, and a function that presses its button."""
    page = user.get(f"{MODELS}/support/rollback{query}").raise_for_status()
    url, confirmed = (html.unescape(re.search(f'data-{name}="(.*?)"', page.text)[1]) for name in ("url", "confirmed"))
    return text_of(page), lambda by=user: by.post(url, json={"confirmed": confirmed}, headers=FROM_OUR_PAGE)


def audit_log():
    from airflow.models import Log
    from airflow.utils.session import create_session

    with create_session() as session:
        entries = session.query(Log).filter(Log.event.startswith("agentrft_rollback")).order_by(Log.id)
        return [(each.event.removeprefix("agentrft_"), each.owner, each.dag_id) for each in entries]


def statuses(service):
    return [package.approval for package in service.packages("support")]


def annotate(service, package, **properties):
    service.client().update_model_package(ModelPackageArn=package, CustomerMetadataProperties=properties)


def test_a_run_brings_its_group_to_the_page_with_its_origin_and_cost(service, client, run_dag):
    with DAG("weekly", default_args={"aws_conn_id": "training"}) as dag:
        sft = trainer(service, task_id="sft", model_package_group="support", tags={"customer": "acme"})
        promote = rft.PromoteModelOperator(task_id="promote", model=sft.output, scores={"reward": 0.75})
        serving = {"endpoint_name": "live", "role": service.role_arn, "poll_interval": 0.05}
        rft.DeployEndpointOperator(task_id="deploy", model=promote.output, **serving)
    connection = {"conn_type": "aws", "login": "trainer", "password": "secret-key"}
    run = run_dag(dag, connections={"training": connection}).check()
    service.add_jobs(1, finished=True)
    user = client()
    service.calls.clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_TRAINING", json.dumps(connection))
        everything, version, cost = read(user), read(user, "/support/versions/1"), read(user, "/support/cost")
        assert "Roll back…" in read(user, "/support?dag_id=weekly")

    assert "in use Version 1 reward 0.75 when it was approved Endpoint live serves Version 1 Matches" in everything
    paid = f"${run['sft'].xcom['cost']['usd']:.2f}"[:4]
    for fact in (service.jobs[0].name, service.datasets["SFT"], f"weekly, run {run.run_id}", f"Training cost {paid}"):
        assert fact in version
    assert re.search(rf"By month \w+ \d+ 1 job \{paid}\d* By tag customer acme 1 job \{paid}", cost)
    assert {call.access_key for call in service.calls} == {"trainer"}
    Policies(service, "ApiServer", group="support").check({"AddUpJobs"})


def test_the_page_tells_approved_from_serving_and_gives_each_refusal(service, client, serve):
    annotate(service, serve(), **{"score:reward": "0.5", "score:length": "90", "agentrft:gate-metrics": "reward"})
    annotate(service, service.add_package("support"), **{"score:reward": "0.4", "agentrft:gate-rejected": "Too low."})
    with pytest.raises(errors.SmokeTestError):
        serve(answers=silent)
    rejected = service.add_package("support", approval="Rejected")
    service.client().update_model_package(ModelPackageArn=rejected, ApprovalDescription="<b>Rude</b> answers")
    annotate(service, service.add_package("support", approval="Approved"), **{"score:reward": "0.7"})

    page = read(client(), "/support")

    assert "live serves support/1, while support/5 is in use" in page
    assert "Endpoint live serves Version 1 Differs from approved" in page
    assert "Matches" not in page
    assert re.search(
        r"Version 4 Rejected \S+ <b>Rude</b> answers Version 3 Failed its smoke test \S+ On endpoint:live", page
    )
    assert re.search(
        r"Version 2 Turned down by a gate \S+ 0.4 Too low. Version 1 Approved \S+ 0.5 Serves on live", page
    )
    assert re.findall(r"version (\d), \S+: ([\d.]+)", page) == [("1", "0.5"), ("2", "0.4"), ("5", "0.7")]


def test_the_calls_do_not_grow_with_the_packages(service, client, use):
    use("retrain", "decides")
    user, group = client(), service.registry.group("support")

    def calls_with(count, path="/support"):
        while group.last_version < count:
            service.registry.add(group, {"ModelApprovalStatus": "Approved"})
        readings.forget()
        service.calls.clear()
        return read(user, path), Counter(call.operation for call in service.calls)

    (_, few), (page, many) = calls_with(30), calls_with(2000)
    assert few == many
    assert many.total() <= 28
    assert "in use Version 2000" in page
    assert re.findall(r"Version (\d+) Approved", page)[-1] == "1981"
    service.calls.clear()
    assert "in use Version 2000" in read(user)
    assert not service.calls, "The answers are still fresh."

    service.client().delete_model_package(ModelPackageName=group.packages[1979].arn)
    older, calls = calls_with(2000, "/support?older_than=1981")
    assert re.findall(r"Version (\d+) Approved", older)[:2] == ["1980", "1978"]
    assert calls.total() <= 27
    assert calls_with(2000, "/support/versions/7")[1].total() <= 12

    annotate(service, group.packages[2000].arn, **{"score:reward": "0.5"})
    for _ in range(30):  # A sweep's trials.
        service.registry.add(group, {})
    page, calls = calls_with(2030)
    assert re.findall(r"version (\d+), \S+: ([\d.]+)", page) == [("2000", "0.5")]
    assert calls.total() <= 38


def test_an_outage_and_a_slow_answer_are_shown_as_such(service, client, serve, monkeypatch):
    serve()
    user, answer = client(), threading.Event()
    outage = service.inject("access_denied")
    page = read(user)
    assert "AWS could not be read" in page
    assert "Approved and in use Unknown Serving Unknown" in page

    outage.clear()
    monkeypatch.setattr(readings, "_RETRY_SECONDS", 0)
    assert "Read from AWS at" in read(user)

    service.inject("access_denied")
    confirm = read(user, "/support/rollback")
    assert "This rollback cannot be made" in confirm
    page = read(user)
    assert "may be out of date" in page
    assert "Version 1 Last seen to match" in page

    service.reset()
    readings.forget()
    monkeypatch.setattr(readings, "PATIENCE_SECONDS", 0)
    service.before("DescribeModelPackageGroup", lambda _: answer.wait(60))
    slow = user.get(MODELS)
    answer.set()
    assert 'data-live="true"' in slow.text
    assert "Approved and in use Reading…" in text_of(slow)
    until(lambda: "was not found" in read(user))


def test_a_user_sees_only_the_groups_of_dags_that_they_may_read(service, client, use, monkeypatch):
    from airflow_agentrft.ui.models.routes import router

    service.create_group("payroll")
    use("retrain", "decides")
    use("secret", "decides", "payroll")
    use("secret", "deploys", aws_conn_id="secrets_connection")
    allow(monkeypatch, read={"retrain"}, edit={"retrain", "secret"})
    user = client()

    def answers(client, name):
        paths = [
            (*each.methods, each.path.format(name=name, number=1)) for each in router.routes if "{name}" in each.path
        ]
        sent = {"json": {"confirmed": ""}, "headers": FROM_OUR_PAGE}
        return {client.request(method, f"/agentrft{path}?dag_id=retrain", **sent).status_code for method, path in paths}

    assert answers(client(None), "support") | {client(None).get(MODELS).status_code} == {401}
    assert answers(user, "payroll") == answers(user, "nothing") == {404}
    assert not service.calls_to("List*")
    page = read(user) + read(user, "/support")
    assert "support" in page
    assert not re.search("payroll|secret|could not be read", page)


def test_groups_of_one_name_are_told_apart(service, client, use):
    use("retrain", "decides")
    use("europe", "decides", region="eu-west-1")
    user = client()

    assert user.get(f"{MODELS}/support").status_code == 409
    assert f"{service.region} · DAG retrain" in read(user, "/support?dag_id=retrain")
    links = set(re.findall(r'href="/agentrft/models(/support\?.*?)"', user.get(MODELS).text))
    assert sorted("eu-west-1 · DAG europe" in read(user, link) for link in links) == [False, True]


def test_a_rollback_says_what_will_serve_and_answers_before_the_endpoint_has_moved(service, client, serve):
    good = serve()
    with pytest.raises(errors.SmokeTestError):
        serve(answers=silent)
    serve(serve(), "staging")
    user, go_on = client("user", "bob"), threading.Event()
    service.calls.clear()

    page, press = confirmation(user)
    assert (
        "In use Version 3 Version 1 live serves Version 3 Version 1 staging serves Version 3 Version 3 Not moved"
        in page
    )
    assert "This rejects support/2, support/3." in page
    assert "This sends no asset event" in page
    assert statuses(service) == ["Approved"] * 3

    service.before("UpdateInferenceComponent", lambda _: go_on.wait(60))
    try:
        assert press().status_code == 204
        assert statuses(service) == ["Approved", "Rejected", "Rejected"]
        assert "bob began to move live to support/1" in read(user, "/support")
    finally:
        go_on.set()
    until(lambda: len(audit_log()) == 2)

    assert audit_log() == [("rollback", "bob", "serve"), ("rollback_endpoint_moved", "bob", "serve")]
    page = read(user, "/support")
    assert "live serves Version 1 Matches" in page
    assert "Rolled back by bob in the Airflow UI" in page
    Policies(service, "ApiServer", "AirflowServing", group="support", endpoint="live").check()
    assert good in rft.CustomizationHook(None).chat("live", "Hello?")
    assert press().status_code == 409, "A second press goes back no further."


def test_a_failed_move_is_shown_and_a_repeat_finishes_it(service, client, serve):
    serve(), serve()
    user = client()
    service.script_deployment(DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY))

    assert confirmation(user)[1]().status_code == 204
    until(lambda: len(audit_log()) == 2)
    assert re.search("The rollback by alice failed.*InsufficientInstanceCapacity", read(user, "/support"))

    page, press = confirmation(user)
    assert "has gone back to support/1 already" in page
    assert press().status_code == 204
    until(lambda: len(audit_log()) == 4)
    assert not re.search("failed|began|Differs", read(user, "/support"))


def test_a_rollback_needs_the_right_and_a_confirmation_that_still_holds(service, client, serve, monkeypatch):
    serve(), serve()
    user = client()
    _, press = confirmation(user)

    assert "needs permission to edit" in read(client("viewer"), "/support")
    assert press(client("viewer", "vic")).status_code == 403
    assert user.post(f"{MODELS}/support/rollback", json={"confirmed": ""}).status_code == 403
    for dag_id, refusal in {"serve": "promotes or rolls back", "retrain": "deploys support to it"}.items():
        allow(monkeypatch, read={"retrain", "serve"}, edit={dag_id})
        assert refusal in press().json()["detail"]
    page, press = confirmation(user)
    assert "live serves Version 2 Version 2 Not moved" in page

    service.add_package("support", approval="Approved")
    late = press()

    assert (late.status_code, "has changed since" in late.text) == (409, True)
    assert statuses(service) == ["Approved"] * 3
    assert [entry[:2] for entry in audit_log()] == [("rollback_refused", name) for name in ("vic", *["alice"] * 3)]


def test_a_job_counts_for_one_group_or_is_said_to_be_left_out():
    from datetime import UTC, datetime

    from airflow_agentrft.jobs.cost.accounting import JobCost
    from airflow_agentrft.jobs.task_instance import TaskInstanceId
    from airflow_agentrft.ui.models.costs import Costs, PaidJob
    from airflow_agentrft.ui.models.groups import Group

    acme, globex = (f"arn:aws:sagemaker:us-west-2:123456789012:model-package-group/{name}" for name in ("a", "g"))
    groups = [Group(uses := [GroupUse("all", arn, "trains", None)], uses) for arn in (acme, globex)]

    def job(usd, run_id, group, month=1, dag_id="all", **tags):
        cost = JobCost(f"job-{usd}", f"arn-{usd}", "SFT", "Completed", usd)
        return PaidJob(TaskInstanceId(dag_id, run_id, "task"), datetime(2026, month, 1, tzinfo=UTC), group, tags, cost)

    jobs = [
        job(1, "one", acme, team="x"),
        job(2, "one", None),
        job(4, "both", acme, 2, team="x"),
        job(8, "both", globex),
    ]
    costs = Costs.of(groups[0], [*jobs, job(16, "both", None), job(32, "one", acme, dag_id="unreadable")], groups)

    assert [(month, total.usd) for month, total in costs.by_month.items()] == [
        ("February 2026", 4),
        ("January 2026", 3),
    ]
    assert {value: total.usd for value, total in costs.by_tag["team"].items()} == {"x": 5, "(not tagged)": 2}
    assert costs.shared.usd == 16


def test_a_stored_note_names_its_dag_group_and_connection():
    ((key, stored),) = json.loads((Path(__file__).parents[1] / "release/stored/group-1.json").read_text()).items()

    use = GroupUse.from_json(stored)

    assert (use.key, use.dag_id, use.arn.path[1], use.aws_conn_id) == (key, "serve", "support", "production")
