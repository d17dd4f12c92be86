"""A gate's and a review's cards, and the page of the rows behind them."""

import html
import re
from urllib.parse import quote

import pytest
from airflow.sdk import DAG, Asset, AssetWatcher, task

import airflow_agentrft as rft
from airflow_agentrft.registry.review import QUESTION_KEY, Question
from airflow_agentrft.registry.verdict import GATE_KEY, REVIEW_KEY
from airflow_agentrft.ui import pages, readings, rows
from tests.support.registry import answering, decide, defaults, statuses
from tests.ui.reading import main_of, text_of, until
from tests.ui.test_models import read

MARKUP = "<img src=x onerror=alert(1)>"


def reviewed(service):
    """The candidate answers 30 more of 100 orders than the model in use, and gets orders 0 to 3 wrong."""

    def knowing(orders, wrong, **options):
        def answer(row):
            return "It has left." if int(re.search(r"Order (\d+)", str(row))[1]) in orders else wrong

        return service.add_package(answers=answer, **options)

    knowing(range(50), "No idea.", approval="Approved")
    candidate = knowing(range(4, 80), MARKUP)
    test = [{"query": f"Order {n}?", "response": "It has left.", "language": ("nl", "en")[n % 2]} for n in range(100)]
    scoring = {"evaluator": "prime_math", "dataset": service.put("s3://acme/test.jsonl", test)}
    with DAG("reviewed", default_args=defaults(service)) as dag:
        in_use = rft.LatestModelOperator(task_id="in_use")
        before = rft.ModelEvaluationOperator(task_id="before", model=in_use.output, **scoring)
        after = rft.ModelEvaluationOperator(task_id="after", model=candidate, **scoring)
        rules = {"min_gain": {"em": 0.01}, "slices": ["language"]}
        gate = rft.QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, **rules)
        review = gate >> rft.ReviewModelOperator(task_id="review", model=candidate)
        promote = review >> rft.PromoteModelOperator(task_id="promote", model=candidate, outlets=[Asset("approved")])
        promote >> task(lambda **context: rft.run_summary(context), task_id="tell")().as_teardown()
    return dag


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


@pytest.fixture
def approved(run_dag, service, monkeypatch):
    answering(monkeypatch, "Approve", "Reject")
    rows._reader.cache_clear()
    return run_dag(reviewed(service)).check()


def once_read(browser, url):
    return until(lambda: "Reading the rows" not in (reply := browser.get(url)).text and [reply])[0]


def test_the_rows_behind_a_verdict(client, approved, service, task_at):
    viewer, (gate, review) = (
        client("viewer"),
        (task_at("reviewed", approved.run_id, each) for each in ("gate", "review")),
    )
    assert f"Gate Passed {service.group}/2 against {service.group}/1" in gate.text(viewer)
    links = re.findall(r'href="([^"]*)">Compare the answers', main_of(viewer.get(gate.url("run"))))
    assert len(set(links)) == 2
    for url in map(html.unescape, links):
        page = once_read(viewer, url)
        assert "em : 0.5 → 0.76, better" in text_of(page)
        assert (text_of(page).count(f"Candidate, scored 0 {MARKUP}"), MARKUP in page.text) == (4, False)

    service.calls.clear()
    for query, worse, better in [("text=ORDER+3%3F", 1, 0), ("slice=language%3Dnl", 2, 15), ("text=no+idea", 0, 30)]:
        page = viewer.get(f"{review.url('rows')}&{query}")
        assert f"4 rows got worse, and the filter leaves {worse}" in text_of(page)
        assert [page.text.count(f'class="change {each}"') for each in ("worse", "better")] == [worse, min(better, 20)]
    assert not service.calls, "The files are read once."
    assert viewer.get(gate.url("rows") + "&metric=f1").status_code == 404

    stored = gate.xcom(GATE_KEY)
    files = stored["row_files"]["em"]
    for edit, refusal in [
        ({"candidate": files["baseline"]}, "no longer hold the rows that the gate judged"),
        ({"candidate": __file__}, "no evaluation's rows"),
        ({"candidate": "s3://acme/deleted/agentrft-rows.jsonl"}, "are gone"),
    ]:
        gate.set_xcom(stored | {"row_files": {"em": files | edit}}, GATE_KEY)
        text = text_of(once_read(viewer, gate.url("rows")))
        assert (refusal in text, "Order" in text) == (True, False)

    gate.set_xcom(stored, GATE_KEY)
    rows._reader.cache_clear()
    service.inject("unavailable", service="s3")
    page = once_read(viewer, gate.url("rows"))
    assert (page.status_code, "The rows could not be read AWS answered HeadObject" in text_of(page)) == (502, True)


def test_a_waiting_review_and_a_rejection_that_comes_too_late(client, approved, service, task_at, run_dag):
    from airflow.models import DagModel
    from airflow.utils.session import create_session

    browser, review, group = client(), task_at("reviewed", approved.run_id, "review"), service.group
    question = review.xcom(QUESTION_KEY)
    again = approved.clear("review", "promote", "tell").check()

    assert statuses(service) == ["Approved", "Approved"]
    remains = f"answered Reject after the model had been approved. {group}/2 stays approved and in use"
    story, summary = review.text(browser, "run"), again["tell"].output
    assert ("Review Still in use" in story, remains in story, "Rejected" in story) == (True, True, False)
    assert f"models/{group}/rollback?dag_id=reviewed" in browser.get(review.url()).text
    assert (remains in summary["markdown"], f"models rollback {group}" in summary["markdown"]) == (True, True)
    assert summary["outcome"] != "rejected"

    service.client().update_model_package(ModelPackageArn=service.packages()[1].arn, ModelApprovalStatus="Rejected")
    readings.forget()
    rolled_back = review.text(browser)
    assert f"Review Not in use {group}/2" in rolled_back
    assert (f"In use now: {group}/1" in rolled_back, "stays approved" in rolled_back) == (True, False)

    # `dag.test()` cannot pause, so the task is put back to its first wait.
    xcoms = f"/api/v2/dags/reviewed/dagRuns/{quote(approved.run_id)}/taskInstances/review/xcomEntries"
    browser.delete(f"{xcoms}/{REVIEW_KEY}").raise_for_status()
    review.set_xcom(question, QUESTION_KEY)
    review.set_state("awaiting_input")
    story = review.text(browser, "run")
    waiting = f"Review Waiting for an answer {group}/2 against {group}/1 em 0.5 → 0.76 +0.26"
    assert story.index(waiting) < story.index("Jobs ended")
    assert "deploy" not in story
    decide(service, service.packages()[1].arn, "PendingManualApproval")
    readings.forget()
    for path in ("", "/versions/2"):
        page = until(lambda path=path: "Waiting for a review" in (text := read(browser, f"/{group}{path}")) and text)
        assert f"A reviewer is asked in reviewed, run {approved.run_id}" in page

    with DAG("serve", schedule=[Asset("approved")], default_args=defaults(service)) as serve:
        rft.DeployEndpointOperator(task_id="deploy", model="unused", endpoint_name="support")
    review.set_state("success")
    run_dag(serve)
    review.set_state("awaiting_input")
    with create_session() as session:
        session.get(DagModel, "serve").is_paused = False
    assert "A deployment follows: the asset approved starts a DAG that deploys." in review.text(browser)


def test_a_review_announces_the_deployment_that_a_watcher_starts(service, run_dag):
    from airflow.models import DagModel
    from airflow.utils.session import create_session

    watcher = AssetWatcher(name="registry", trigger=rft.ModelInUseTrigger(service.group))
    with DAG("follow", schedule=[Asset("in_use", watchers=[watcher])], default_args=defaults(service)) as follow:
        rft.DeployEndpointOperator(task_id="deploy", model="unused", endpoint_name="support")
    run_dag(follow)
    with create_session() as session:
        session.get(DagModel, "follow").is_paused = False
    run_dag(follow)  # Airflow stores the watchers of a DAG only once it is unpaused.

    package = service.add_package()
    other = package.replace(service.group, "other")
    said = [pages._on_approval(Question(each, None, promotions=["promote"])) for each in (package, other)]
    assert "A deployment follows: the asset in_use starts a DAG that deploys." in said[0]
    assert "deploy" not in said[1]
