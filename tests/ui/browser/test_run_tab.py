"""The run's tab: its story, its sweep, and its table."""

import math

import pytest
from playwright.sync_api import expect

from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.testing import Outcome
from tests.ui.browser.acts import open_panel, shoot, shoot_in_both_themes

pytestmark = [pytest.mark.ui, pytest.mark.timeout(1800)]

OVERFLOWS = (
    "root => [root, ...root.querySelectorAll('.card, td')].some(each => each.scrollWidth > each.clientWidth + 1)"
)


def test_from_the_gate_to_the_endpoint_at_1100_px(log_in, service, stack):
    service.script(Outcome(quality=0.9), name="retrain-sft")
    run, page = stack.trigger("retrain"), log_in(stack.viewer)
    assert stack.wait(run, timeout=600) == "success"
    panel, model = open_panel(page, run), run.xcom("sft").partition(":model-package/")[2]
    expect(panel.locator(".gate")).to_contain_text("Passed")
    expect(panel.locator(".decision")).to_contain_text(f"In use now: {model}")
    expect(panel.locator(".deployment")).to_contain_text(f"Serves now{model}")
    usd = sum(run.xcom(task_id, "cost")["usd"] for task_id in ("sft", "before", "after"))
    expect(panel.locator("#figures")).to_contain_text(f"{dollars(usd)} of a cap of $200.00")
    shoot_in_both_themes(page, panel, "story")
    assert not [each for each in run.tasks() if "XCom not found" in stack.task_log(run, each["task_id"])]

    page.set_viewport_size({"width": 1100, "height": 1100})
    panel.locator("#chain").scroll_into_view_if_needed()
    shoot(page, "narrow")
    assert not panel.locator("html").evaluate(OVERFLOWS)

    # A later run replaces the model, and this run's cards follow.
    service.script(Outcome(quality=0.95), name="retrain-sft")
    later = stack.trigger("retrain")
    assert stack.wait(later, timeout=600) == "success"
    expect(panel.locator(".decision .badge")).to_have_text("Replaced")
    expect(panel.locator(".deployment .badge")).to_have_text("Replaced")
    shoot_in_both_themes(page, panel, "replaced")
    page.goto(panel.locator("html").evaluate("() => location.href"))
    page.set_viewport_size({"width": 390, "height": 800})
    assert not page.locator("html").evaluate(OVERFLOWS)
    page.locator(".deployment").get_by_role("link", name=later.run_id).click()
    expect(page.locator(".deployment .badge")).to_have_text("Serving")


def test_a_sweeps_curves_share_a_chart(log_in, service, stack):
    def trial(gain, **options):
        curve = [0.2 + gain * (1 - math.exp(-step / 9)) for step in range(30)]
        return Outcome(metrics={"rollout/reward/mean": curve}, **options)

    service.script(*(trial(gain, hold=True) for gain in (0.55, 0.6, 0.1)), name="sweep")
    run, page = stack.trigger("sweep"), log_in(stack.viewer)
    *leaders, loser = (service.wait_for_job("sweep", number=number, timeout=300) for number in (1, 2, 3))
    for job in leaders:
        job.step(30)
        job.complete()
    loser.step(12)
    assert stack.wait(run, timeout=600) == "success"
    panel = open_panel(page, run)
    expect(panel.locator(".sweep .line")).to_have_count(3)
    rates = [job.document["TrainingConfig"]["HyperParameters"]["learning_rate"] for job in (*leaders[::-1], loser)]
    expect(panel.locator(".legend a")).to_have_text([f"learning_rate {rate}" for rate in rates])
    expect(panel.locator(".sweep h2")).to_have_text(f"Winner: learning_rate {rates[0]}")
    expect(panel.locator(".sweep .cut")).to_have_count(1)
    expect(panel.locator(".legend li", has_text="pruned")).to_have_count(1)
    shoot_in_both_themes(page, panel, "sweep")


def test_a_long_table_keeps_its_scroll_and_focus(log_in, service, stack):
    service.script(Outcome(hold=True), name="wide")
    run, page = stack.trigger("wide"), log_in(stack.viewer)
    panel = open_panel(page, run)
    training, link = panel.get_by_role("row", name="train"), panel.get_by_role("link", name="waiting_110")
    job = service.wait_for_job("wide", timeout=300)
    job.step(3)
    expect(training).to_contain_text("10%")
    expect(panel.get_by_role("link", name="waiting_")).to_have_count(120)
    panel.get_by_role("link", name="waiting_109").focus()
    page.keyboard.press("Tab")
    place = link.bounding_box()["y"]

    job.step(12)
    expect(training).to_contain_text("50%")
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(place, abs=1)
    run.mark("failed")
