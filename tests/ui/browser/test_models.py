"""The Models page, from Airflow's navigation to a rollback."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser.acts import shoot, shoot_in_both_themes

pytestmark = [pytest.mark.ui, pytest.mark.timeout(1800)]

OVERFLOWS = "root => [root, ...root.querySelectorAll('.card')].some(each => each.scrollWidth > each.clientWidth + 1)"


def test_from_the_navigation_to_a_rollback(log_in, service, stack):
    service.create_group("billing")
    served = [service.add_package("billing") for _ in range(2)]
    for package, reward in zip(served, (0.61, 0.68), strict=True):
        assert stack.wait(stack.trigger("release", {"model": package, "reward": reward}), timeout=600) == "success"
    newest = service.add_package("billing", approval="Approved")
    page = log_in(stack.viewer)
    page.get_by_role("link", name="Models").click()
    models = page.frame_locator("iframe[title=Models]")
    models.get_by_role("link", name="billing").click()
    expect(models.locator("#differs")).to_contain_text("billing serves billing/2, while billing/3 is in use")
    expect(models.locator("#top")).to_contain_text("needs permission")

    page = log_in(stack.admin)
    page.get_by_role("link", name="Models").click()
    models = page.frame_locator("iframe[title=Models]")
    models.get_by_role("link", name="billing").click()
    expect(models.locator("#trends .point")).to_have_count(2)
    shoot_in_both_themes(page, models, "models")
    page.set_viewport_size({"width": 390, "height": 1100})
    shoot(page, "models-phone")
    assert not models.locator("html").evaluate(OVERFLOWS)

    models.get_by_role("link", name="Roll back…").click()
    models.locator("#choices").get_by_role("link", name="Version 1").click()
    expect(models.locator("#plan")).to_contain_text("This rejects billing/2, billing/3.")
    shoot(page, "models-rollback")
    assert not models.locator("html").evaluate(OVERFLOWS)
    service.client().update_model_package(ModelPackageArn=newest, ModelApprovalStatus="Rejected")
    models.get_by_role("button", name="Roll back to billing/1").click()
    expect(models.locator("#confirm-error")).to_contain_text("has changed since")

    models.locator("#choices").get_by_role("link", name="The last version that served well").click()
    expect(models.locator("#plan")).to_contain_text("This rejects billing/2.")
    models.get_by_role("button", name="Roll back to billing/1").click()
    expect(models.locator("#standing")).to_contain_text("Version 1 Matches")
    (entry,) = stack.admin.get("eventLogs", event="agentrft_rollback")["event_logs"]
    assert (entry["owner"], entry["dag_id"]) == (stack.admin.username, "release")
