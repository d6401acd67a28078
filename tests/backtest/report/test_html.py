import shutil
from html import escape

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from stream_knn.backtest.replay import replay
from stream_knn.backtest.report.html import render
from tests.backtest.logs import order_log, stopped_carrier
from tests.records.helpers import configure, write_jsonl
from tests.records.lives import LOG, created, event

MARKUP = '</td></svg>"><img src=x><script>document.title="ran"</script><i>{}'


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not installed")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_users_text_stays_text_in_a_browser(tmp_path, browser):
    feature, target = MARKUP.format("feature"), MARKUP.format("target")
    rows = [
        {"id": MARKUP.format(n), feature: MARKUP.format("value"), "x": n % 9}
        | {target: MARKUP.format(f"class{n % 2}")}
        for n in range(300)
    ]
    rows[5]["x"] = "<img src=y>"
    config = configure(features={feature: "category", "x": "number"}, targets={target: "class"})
    page = tmp_path / "report.html"
    page.write_text(render(replay(config, write_jsonl(tmp_path / "a.jsonl", rows))), "utf-8")
    browser.get(page.as_uri())
    assert browser.title == "Backtest of model"
    assert browser.find_elements(By.CSS_SELECTOR, "script, img, i, [src], [href]") == []
    text = browser.find_element(By.TAG_NAME, "body").text
    for word in ("feature", "target", "value", "class1"):
        assert MARKUP.format(word) in text
    assert "<img src=y>" in text
    assert browser.find_element(By.TAG_NAME, "h3").text.startswith(MARKUP.format(""))
    charts = browser.find_elements(By.TAG_NAME, "svg")
    assert len(charts) == 5
    assert all(chart.size["height"] > 100 for chart in charts)


def test_the_lives_of_a_few_items_are_drawn_and_their_stages_stay_text(tmp_path, browser):
    stage = MARKUP.format("stage")
    rows = [
        row | {"id": MARKUP.format(row["id"]), "status": row["status"].replace("shipped", stage)}
        for row in order_log(400)
    ]
    when = LOG["when"] | {"update": {"status": ["approved", stage]}}
    result = replay(configure(LOG, when=when, watch={}), write_jsonl(tmp_path / "a.jsonl", rows))
    (page := tmp_path / "report.html").write_text(render(result), "utf-8")
    browser.get(page.as_uri())
    assert browser.find_elements(By.CSS_SELECTOR, "script, img, i, [src], [href]") == []
    assert f"stage {stage}" in browser.find_element(By.TAG_NAME, "body").text
    figures = browser.find_elements(By.CSS_SELECTOR, "figure.trace")
    assert len(figures) == len(result.traces["late"]) >= 3
    for figure, trace in zip(figures, result.traces["late"], strict=True):
        assert trace.id in figure.text
        count = {
            part: len(figure.find_elements(By.CSS_SELECTOR, f"svg {part}"))
            for part in ("circle", "circle.b", ".mark", ".ending", ".line.c")
        }
        is_alerted = trace.story in ("caught", "recovered")
        assert list(count.values()) == [len(trace.steps), is_alerted, 1, 1, 1]


def test_a_disruption_is_named_and_marked(tmp_path):
    rows = stopped_carrier(MARKUP.format("carrier"))
    page = render(replay(configure(LOG), write_jsonl(tmp_path / "a.jsonl", rows)))
    assert f"<td>carrier = {escape(MARKUP.format('carrier'))}</td>" in page
    assert 'class="mark disruption"' in page
    assert "<img" not in page


@pytest.mark.parametrize(
    "rows",
    [
        [event("a", "shipped", 1)],
        [created("a", 0), created("b", 1)],
        [created("a", 0), event("a", "delivered", 0)],
        [created("a", 0, due=-1), event("a", "delivered", 5)],
        [created("a", 0), event("a", "canceled", 80), created("b", 1), event("b", "delivered", 9)],
    ],
)
def test_a_log_with_next_to_nothing_in_it_still_gets_a_page(tmp_path, rows):
    rows = [dict.fromkeys(created("a", 0)) | row for row in rows]
    page = render(replay(configure(LOG, watch={}), write_jsonl(tmp_path / "a.jsonl", rows)))
    assert "Quality over time" in page
    assert "nan" not in page


@pytest.mark.parametrize("kind", ["class", "number"])
@pytest.mark.parametrize("labels", [[None], [1], [1, 0], [1, 1, 1]])
def test_a_file_with_next_to_nothing_in_it_still_gets_a_page(tmp_path, kind, labels):
    path = write_jsonl(tmp_path / "a.jsonl", [{"x": 1, "y": label} for label in labels])
    page = render(replay(configure(targets={"y": kind}), path))
    assert "Quality over time" in page
    assert "nan" not in page
