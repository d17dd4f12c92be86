"""The page that `agentrft compare --html` writes. It needs no Airflow."""

import pytest
from playwright.sync_api import expect

from airflow_agentrft.cli import run
from airflow_agentrft.jobs.results.rows import ScoredRow, write_rows
from tests.ui.browser.acts import shoot

pytestmark = pytest.mark.ui

MARKUP = "<img src=x onerror=alert(1)></p><script>alert(1)</script>"


def answers(better):
    """Made-up rows. The better model fixes English and French ones, and breaks Dutch ones."""
    for n in range(240):
        language = ("en", "en", "fr", "nl")[n % 4] if n < 239 else MARKUP
        right = n % 7 < 5 if not better else n % 7 < 3 if language == "nl" else n % 7 < 6 or n % 3 == 0
        score = 1.0 if right else 0.0 if n % 8 == 7 else 0.5
        day = "Monday" if right else "Friday"
        yield ScoredRow(
            id=str(n),
            cluster=str(n),
            messages=[{"role": "user", "content": f"When did order {4100 + n} leave the warehouse?"}],
            answer=MARKUP
            if n == 3 and better
            else f"Order {4100 + n} left on {day}, and should reach you in two days.",
            ground_truth="It left on Monday.",
            scores={"Correctness": score, "Faithfulness": None if n % 5 else 1.0},
            reasons={"Correctness": "The day matches the reference." if right else "The reference says Monday."},
            fields={"language": language},
        )


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("light", 390)])
def test_the_worst_answers_come_first_and_stay_text(browser, tmp_path, monkeypatch, scheme, width):
    monkeypatch.chdir(tmp_path)
    for name, better in {"in-use.jsonl": False, "candidate.jsonl": True}.items():
        write_rows(answers(better), name, None)
    assert run(["compare", "in-use.jsonl", "candidate.jsonl", "--by", "language", "--html", "page.html"]) == 0
    page, requests = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 1000}), []
    page.on("request", lambda request: requests.append(request.url))

    page.goto((tmp_path / "page.html").as_uri())

    expect(page.locator("tr.worse")).to_contain_text("nl")
    expect(page.get_by_role("row", name="Faithfulness")).to_contain_text("48 of 240")
    worse = page.locator(".change.worse")
    expect(worse.first.locator(".scores")).to_have_text("1 → 0")
    expect(worse.last.locator(".scores")).to_have_text("1 → 0.5")
    expect(worse.first.locator("mark")).to_have_text(["Monday", "Friday"])
    expect(worse.first.get_by_text("The reference says Monday.")).to_be_visible()
    before, after = (side.bounding_box() for side in worse.first.locator(".answer").all())
    assert (before["y"] == after["y"]) is (width > 760)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    shoot(page, f"compare-{scheme}-{width}")
    marked = worse.filter(has_text="order 4103")
    marked.locator("summary").click()
    expect(marked.get_by_text(MARKUP)).to_be_visible()
    assert (page.locator("img, script").count(), len(requests)) == (0, 1)
    page.close()
