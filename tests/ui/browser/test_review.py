"""A waiting review: from the run's tab to the rows behind it, and on to Airflow's form."""

import re

import pytest
from playwright.sync_api import expect

from tests.ui.browser.acts import open_panel, shoot, shoot_in_both_themes
from tests.ui.browser.test_run_tab import OVERFLOWS

pytestmark = [pytest.mark.ui, pytest.mark.timeout(1800)]


def test_a_reviewer_reads_the_rows_and_finds_the_form(log_in, service, stack):
    run, page = stack.trigger("reviewed", {"package": service.add_package(quality=0.9)}), log_in(stack.admin)
    panel = open_panel(page, run)
    card = panel.locator("main > .card").first
    expect(card).to_contain_text("Waiting for an answer", timeout=600_000)
    expect(card).to_contain_text("A deployment follows")
    shoot_in_both_themes(page, panel, "review")

    with page.context.expect_page() as opened:
        card.get_by_role("link", name="Answer in Airflow's form").click()
    form = opened.value
    expect(form.get_by_text(re.compile(r"^math_exact_match: [\d.]+ → 0.9"))).to_be_in_viewport()
    shoot(form, "review-form")
    rows_url = form.get_by_role("link", name="Compare the answers side by side").evaluate("link => link.href")

    card.get_by_role("link", name="Compare the answers").click()
    expect(panel.locator("h1")).to_contain_text("better")
    shoot_in_both_themes(page, panel, "rows")
    panel.get_by_label("Slice").select_option("subtask=geometry")
    panel.get_by_role("button", name="Filter").click()
    expect(panel.get_by_text(re.compile("got better, and the filter leaves [1-9]"))).to_be_visible()
    assert set(panel.locator(".change .label").all_inner_texts()) == {"geometry"}
    shoot(page, "rows-filtered")

    form.set_viewport_size({"width": 390, "height": 1200})
    for name, url, shown in [("rows", rows_url, "#filter"), ("review", rows_url.replace("/rows?", "/run?"), ".gate")]:
        form.goto(url)
        expect(form.locator(shown)).to_be_visible()
        shoot(form, f"{name}-phone")
        assert not form.locator("html").evaluate(OVERFLOWS)
