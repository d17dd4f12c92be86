"""What the tab shows while SageMaker, MLflow or the triggerer is away, and after a clear or a mark."""

import math
import re

import pytest
from playwright.sync_api import expect

from airflow_agentrft.testing import Outcome
from tests.ui.browser.acts import open_panel, shoot

pytestmark = [pytest.mark.ui, pytest.mark.timeout(1800)]


def job_of(stack, service, name, number=1):
    stack.processes.wait_for(lambda: len([job for job in service.jobs if name in job.name]) >= number, "the job")
    return service.wait_for_job(name, number=number)


def test_outages_then_a_clear_with_the_pool_full_then_a_mark(log_in, service, stack):
    diverging = Outcome(hold=True, metrics={"rollout/reward/mean": [0.2, 0.3, 0.4, math.nan]}, steps=30)
    service.script(diverging, Outcome(hold=True), name="pooled")
    run, page = stack.trigger("pooled"), log_in(stack.admin)
    first = job_of(stack, service, "pooled")
    first.step(2)
    panel = open_panel(page, run, "train")
    reward = panel.locator("figure", has_text="rollout/reward/mean")
    expect(reward.locator(".point")).to_have_count(2)
    expect(panel.locator("#figures")).to_contain_text("Time left")

    outage = service.inject("server_error", service="mlflow")
    first.step(2)
    expect(panel.locator("#curves-stale")).to_contain_text("MLflow cannot be read")
    expect(reward.locator(".point")).to_have_count(2)
    outage.clear()
    expect(reward.locator("figcaption b")).to_have_text("NaN")
    expect(panel.locator("#curves-stale")).to_have_count(0)
    shoot(page, "diverged")

    outage = service.inject("server_error")
    expect(panel.locator("#stale")).to_contain_text("SageMaker does not answer")
    expect(panel.locator("#figures")).not_to_contain_text("Time left")
    outage.clear()
    expect(panel.locator("#stale")).to_have_count(0)

    stack.processes.stop("triggerer-1")
    try:
        first.step(1)
        expect(panel.locator("#stale")).to_contain_text("The triggerer has stopped reporting")
        expect(panel.locator("#figures")).to_contain_text("Last known step4")
        shoot(page, "stale")
    finally:
        stack.start("triggerer-1")
    expect(panel.locator("#figures")).to_contain_text("Step5")

    stack.admin.upsert("pools", [{"name": "narrow", "slots": 0}])
    run.clear("train")
    expect(panel.locator("#left-over")).to_contain_text("The task waits to run again")
    expect(panel.locator("#stale")).to_contain_text("SageMaker accepted the stop")
    assert first.stop_calls
    shoot(page, "cleared")

    stack.admin.upsert("pools", [{"name": "narrow", "slots": 1}])
    second = job_of(stack, service, "pooled", number=2)
    second.step(1)
    expect(panel.locator("#head")).to_contain_text(second.name)
    expect(panel.locator("#figures")).to_contain_text("Step1")
    expect(panel.locator("#earlier")).to_contain_text(re.compile(f"Try 1.*{first.name}.*Stopped at step 5", re.S))
    run.mark("failed", "train")
    expect(panel.locator("#stale")).to_contain_text("SageMaker accepted the stop")
    expect(panel.locator("main")).not_to_contain_text("may still run")
    expect(panel.locator("#figures")).not_to_contain_text(re.compile("Not yet billed|in progress"))
    assert second.stop_calls
    shoot(page, "marked")

    for number, job in enumerate([first, second], 1):
        page.goto(f"/dags/pooled/runs/{run.run_id}/tasks/train/details?try_number={number}")
        expect(page.get_by_role("link", name="SageMaker job")).to_have_attribute("href", re.compile(job.name))


def test_a_detached_job_a_resumed_one_and_one_with_no_model(log_in, service, stack):
    service.script(Outcome(hold=True), name="endings-starter")
    service.script(Outcome(package=False, steps=2), name="endings-empty")
    service.script(Outcome(failure=Outcome.INTERNAL, at_step=3, steps=5), Outcome(steps=5), name="endings-resumed")
    run, page = stack.trigger("endings"), log_in(stack.viewer)
    panel = open_panel(page, run)

    def row(task_id):
        return panel.locator(f'[id="row/{task_id}/-1"]')

    expect(row("starter")).to_contain_text("Success")
    job_of(stack, service, "endings-starter").complete()
    expect(row("starter")).to_contain_text("Completed")
    expect(row("empty")).to_contain_text("Completed with no model")
    expect(row("resumed")).to_contain_text("Success")
    expect(row("resumed")).to_have_attribute("data-depth", "1")
    expect(panel.locator(".earlier")).to_contain_text(f"Failed at step 3: {Outcome.INTERNAL}")
    shoot(page, "endings")
