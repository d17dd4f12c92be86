"""The tabs, the stop button and the links."""

import re
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.testing import Outcome
from tests.ui.browser.acts import Form, open_panel, shoot, shoot_in_both_themes

pytestmark = [pytest.mark.ui, pytest.mark.timeout(1800)]

MARKUP = '<img src=x onerror="window.hacked = true"><b>bold</b>'


def test_from_the_form_to_the_stop_button_to_the_next_task(log_in, service, stack):
    service.script(Outcome(hold=True), name="fine-tune-form")
    page = log_in(stack.admin)
    form = Form(page, stack)
    form.paste("Hyperparameters", "learning_rate", "4e-5")
    form.type("Budget", "max_steps", "40")
    form.type("Budget", "max_cost", "50")
    run = form.trigger()

    job = stack.processes.wait_for(lambda: [each for each in service.running if "fine-tune" in each.name], "the job")[0]
    sent = job.document["TrainingConfig"]["HyperParameters"]
    assert (float(sent["learning_rate"]), sent["max_steps"]) == (4e-5, "40")
    panel = open_panel(page, run, "agentrft")
    expect(panel.get_by_text("Curves appear once")).to_be_visible()
    panel.get_by_role("button", name="Stop and keep the checkpoint").click()
    expect(panel.get_by_text("No step has finished yet")).to_be_visible()
    panel.get_by_role("button", name="Cancel").click()

    reward = panel.locator("figure", has_text="rollout/reward/mean").locator(".point")
    for more, total in [(3, 3), (21, 24)]:
        job.step(more)
        expect(panel.locator(".stats")).to_contain_text(f"{total} of 40")
        expect(reward).to_have_count(total)
    shoot_in_both_themes(page, panel, "task")
    expect(panel.locator("#details")).to_contain_text("data/agent.jsonl")
    frame = page.locator("iframe[title=Fine-tuning]")  # Airflow's own layout does not shrink to a phone's width.
    frame.evaluate("frame => { frame.style.maxWidth = '390px'; }")
    shoot(page, "task-phone")
    assert panel.locator("html").evaluate("html => innerWidth <= 390 && html.scrollWidth <= html.clientWidth")
    frame.evaluate("frame => { frame.style.maxWidth = ''; }")
    reward.nth(9).hover()
    expect(reward.nth(9).get_by_text("step 10:")).to_be_visible()
    panel.get_by_role("button", name="Copy Job").click()
    assert page.evaluate("navigator.clipboard.readText()") == job.arn

    assert run.task("agentrft")["state"] == "deferred"

    def opens_mlflow_beside_airflow(link):
        with page.context.expect_page() as opened:
            link.click()
        expect(opened.value).to_have_url(re.compile(f"^{service.mlflow.url}.*{job.mlflow_run.id}"))
        expect(opened.value.get_by_text("rollout/reward/mean").first).to_be_visible()
        opened.value.close()
        expect(page).to_have_url(re.compile(f"^{stack.url}/dags/"))

    opens_mlflow_beside_airflow(panel.get_by_role("link", name="Open MLflow"))
    page.get_by_role("link", name="Details").click()
    expect(page.get_by_role("link", name="CloudWatch logs")).to_have_attribute("href", re.compile(job.name))
    expect(page.get_by_role("link", name="SageMaker job")).to_have_attribute("href", re.compile(job.name))
    expect(page.get_by_role("link", name="Output model")).to_have_attribute("href", re.compile(service.group))
    page.get_by_role("link", name="MLflow run").click()
    opens_mlflow_beside_airflow(page.get_by_role("link", name="Open MLflow"))
    assert "authToken" not in stack.processes.log("api-server")

    stop_url = f"{stack.url}/agentrft/dags/fine_tune_form/stop"
    request = {"params": {"run_id": run.run_id, "task_id": "agentrft"}, "json": {"job_arn": job.arn}}
    assert httpx.post(stop_url, headers={"X-Requested-With": "x"}, trust_env=False, **request).status_code == 401
    viewers_panel = open_panel(log_in(stack.viewer), run, "agentrft")
    button = viewers_panel.get_by_role("button", name="Stop and keep the checkpoint")
    expect(button).to_be_disabled()
    button.evaluate("button => { button.disabled = false; button.click(); }")
    viewers_panel.get_by_role("button", name="Stop the job").click()
    expect(viewers_panel.get_by_role("alert")).to_contain_text("Forbidden")
    assert not job.stop_calls

    panel = open_panel(page, run, "agentrft")
    panel.get_by_role("button", name="Stop and keep the checkpoint").click()
    shoot(page, "confirm")
    for fault, words in [("access_denied", "AccessDenied"), ("drop", "may or may not be stopping")]:
        injected = service.inject(fault, "StopJob")
        panel.get_by_role("button", name="Stop the job").click()
        expect(panel.get_by_role("alert")).to_contain_text(words)
        injected.clear()
    expect(panel.locator("#stopped")).to_contain_text("The stop is not confirmed")
    panel.get_by_role("button", name="Stop the job").click()
    expect(panel.locator("#stopped")).to_contain_text("Stopped earlyadmin stopped it from the Airflow UI")
    assert stack.wait(run) == "success"
    assert run.xcom("use_model") == job.package_arn
    expect(panel.locator("#details")).to_contain_text(job.package_arn)
    expect(panel.locator("#stop")).to_have_count(0)
    shoot(page, "stopped")
    events = stack.admin.get("eventLogs", run_id=run.run_id, event_pattern="agentrft_stop", order_by="id")["event_logs"]
    assert [each["event"].removeprefix("agentrft_stop_job") for each in events] == ["_refused", "_unconfirmed", ""]
    assert "XCom not found" not in stack.task_log(run, "agentrft")

    expect(open_panel(page, run, "choose").get_by_text("Not a fine-tuning task")).to_be_visible()
    shoot(page, "empty")


@pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")
def test_the_tab_follows_the_iteration_that_is_open_and_stops_its_job(log_in, service, stack):
    service.script(Outcome(steps=3), Outcome(hold=True), name="looped")
    run, page = stack.trigger("looped"), log_in(stack.admin)

    def both_jobs():
        jobs = [job for job in service.jobs if "looped" in job.name]
        return len(jobs) == 2 and jobs

    first, second = stack.processes.wait_for(both_jobs, "the second iteration's job")
    second.step(3)
    found = stack.admin.get(f"dags/looped/dagRuns/{quote(run.run_id)}/taskInstances", task_id="rounds.train")
    regions = {each["region_index"]: each["region_id"] for each in found["task_instances"]}

    def open_iteration(number):
        return open_panel(page, run, f"rounds.train?region_id={regions[number]}&region_index={number}")

    panel = open_iteration(1)
    expect(panel.locator("#head")).to_contain_text(first.name)
    expect(panel.locator("#stop")).to_have_count(0)
    panel.locator("#iterations").get_by_role("link", name="2").click()
    expect(panel.locator("#head")).to_contain_text(second.name)

    panel = open_iteration(2)
    expect(panel.locator(".stats")).to_contain_text("3 of 30")
    shoot(page, "loop")
    panel.get_by_role("button", name="Stop and keep the checkpoint").click()
    panel.get_by_role("button", name="Stop the job").click()
    expect(panel.locator("#stopped")).to_contain_text("Stopped earlyadmin stopped it from the Airflow UI")
    assert stack.wait(run) == "success"
    assert (first.status, second.status) == ("Completed", "Stopped")

    panel = open_panel(page, run)
    expect(panel.get_by_role("row", name="rounds.train#2")).to_contain_text("Stopped")
    panel.locator("#chain").get_by_role("link", name="rounds.train#1").click()
    expect(panel.locator("#head")).to_contain_text(first.name)


def test_a_chain_with_a_failure_whose_reason_is_markup(log_in, service, stack):
    service.script(Outcome(failure=f"AlgorithmError: {MARKUP}", at_step=1), kind="RLAIF")
    service.script(Outcome(hold=True), name="customization-chain", kind="AgentRFT")
    run = stack.trigger("customization_chain")
    page = log_in(stack.viewer)
    panel = open_panel(page, run)
    for task_id, state in [("sft", "Success"), ("dpo", "Success"), ("rlaif", "Failed"), ("rlvr", "Success")]:
        expect(panel.get_by_role("row").filter(has=panel.get_by_text(task_id, exact=True))).to_contain_text(state)
    agent = service.wait_for_job("customization-chain-agent-rft")
    agent.step(3)
    expect(panel.get_by_role("row", name="agent_rft")).to_contain_text("75%")
    expect(panel.get_by_role("row", name="rlvr")).to_have_attribute("data-depth", "2")
    shoot_in_both_themes(page, panel, "run")

    panel.locator("#chain").get_by_role("link", name="rlaif").click()
    expect(panel.locator("#failure")).to_contain_text(MARKUP)
    expect(panel.locator("#failure :is(img, b)")).to_have_count(0)
    assert panel.locator("body").evaluate("() => window.hacked") is None
    shoot_in_both_themes(page, panel, "failed")
    panel.get_by_role("link", name="All jobs of this run").click()
    expect(panel.get_by_role("row", name="agent_rft")).to_be_visible()

    page.context.set_offline(True)
    expect(panel.get_by_role("status")).to_contain_text("Airflow cannot be reached")
    expect(panel.get_by_role("row", name="agent_rft")).to_be_visible()
    shoot(page, "offline")
    page.context.set_offline(False)
    agent.complete()
    expect(panel.get_by_role("row", name="agent_rft")).to_contain_text("Success")
    expect(panel.get_by_role("status")).to_be_hidden()


def test_an_anonymous_visitor_is_told_to_log_in(browser, stack):
    page = browser.new_page()
    assert page.goto(f"{stack.url}/agentrft/dags/customization_chain/run?run_id=any").status == 401
    expect(page.get_by_text("Log in to Airflow")).to_be_visible()
    shoot(page, "anonymous")
    page.close()
