import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from stream_knn.backtest.replay import replay
from stream_knn.backtest.report.html import render
from tests.records.helpers import configure, write_jsonl

MARKUP = '</td></svg>"><img src=x><script>document.title="ran"</script><i>{}'


@pytest.fixture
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


@pytest.mark.parametrize("kind", ["class", "number"])
@pytest.mark.parametrize("labels", [[None], [1], [1, 0], [1, 1, 1]])
def test_a_file_with_next_to_nothing_in_it_still_gets_a_page(tmp_path, kind, labels):
    path = write_jsonl(tmp_path / "a.jsonl", [{"x": 1, "y": label} for label in labels])
    page = render(replay(configure(targets={"y": kind}), path))
    assert "Quality over time" in page
    assert "nan" not in page
