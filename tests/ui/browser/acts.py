"""What a person does in Airflow's UI."""

import re
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import expect

from airflow_agentrft.local.airflow.client import Run
from airflow_agentrft.runtime.compat import HAS_LOOPS

SCREENSHOTS = Path(__file__).parents[3] / "build" / "screenshots"


def open_panel(page, run, task_id=None):
    page.goto(f"/dags/{run.dag_id}/runs/{quote(run.run_id)}" + (f"/tasks/{task_id}" if task_id else ""))
    page.get_by_role("link", name="Fine-tuning").click()
    return page.frame_locator("iframe[title=Fine-tuning]")


def shoot(page, name):
    page.screenshot(path=SCREENSHOTS / f"{name}.png")


def shoot_in_both_themes(page, panel, name):
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("html")).to_have_class(re.compile(theme))
        airflows = page.locator("html").evaluate("html => getComputedStyle(html).backgroundColor")
        expect(panel.locator("body")).to_have_css("background-color", airflows)
        shoot(page, f"{name}-{theme}")


class Form:
    """The trigger form of `fine_tune_form`, opened. Playwright's `fill` would skip the key presses."""

    def __init__(self, page, stack):
        stack.processes.wait_for(lambda: stack.admin.request("GET", "dags/fine_tune_form").is_success, "the DAG")
        self.page, self.stack, self.dialog, self._section = page, stack, page.get_by_role("dialog"), None
        page.goto("/dags/fine_tune_form")
        page.get_by_role("button", name="Trigger").first.click()
        expect(self.dialog.get_by_text("Accept the licence")).to_be_visible()

    def _focus(self, section, name):
        field = self.dialog.locator(f"[name=element_{name}]")
        # Airflow 3.3 folds the form's sections, and 3.4 shows them all.
        if not HAS_LOOPS and section and section != self._section:
            self.dialog.get_by_role("button", name=section).click()
            self._section = section
        field.click()
        return field

    def type(self, section, name, text):
        field = self._focus(section, name)
        self.page.keyboard.type(text, delay=30)
        expect(field).to_have_value(text)

    def paste(self, section, name, text):
        field = self._focus(section, name)
        self.page.evaluate("text => navigator.clipboard.writeText(text)", text)
        self.page.keyboard.press("ControlOrMeta+V")
        expect(field).to_have_value(text)

    def switch_on(self, name):
        self.dialog.locator(f"label:has([name=element_{name}])").click()

    def choose(self, technique):
        self.dialog.locator("#element_technique").click()
        self.page.get_by_role("option", name=re.compile(f"^{technique}:")).click()

    def trigger(self):
        with self.page.expect_response(lambda reply: reply.request.method == "POST" and "dagRuns" in reply.url) as sent:
            self.dialog.get_by_role("button", name="Trigger").click()
        assert sent.value.ok, sent.value.text()
        return Run(self.stack.admin, "fine_tune_form", sent.value.json()["dag_run_id"])
