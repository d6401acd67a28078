import re

from stream_knn.cli.demo_orders import DAYS, PROMISED_DAYS, STALL, STALLED
from tests.brokers.service import command


def assert_tells_the_story(result):
    assert result.returncode == 0, result.stderr
    _, days, disruptions, life, neighbors, strange, _ = result.stdout.split("\n\n")
    assert_only_the_stalled_carrier_is_at_risk(days)
    (found,) = re.findall(rf"Mar (\d+) .* {STALLED} orders leave 'shipped'", disruptions)
    assert int(found) - 1 == STALL.start
    assert_the_order_is_followed_to_its_end(life)
    assert neighbors.count(f"by {STALLED}): at distance") == 3
    assert "low support: far" in strange and "unseen_category:carrier" in strange


def assert_only_the_stalled_carrier_is_at_risk(table):
    rows = [list(map(int, re.findall(r"(\d+)%", row))) for row in table.splitlines()[2:]]
    assert len(rows) == DAYS
    assert rows[STALL.start - 1][0] < 10 and rows[STALL.start + 1][0] > 50 and rows[-1][0] < 50
    assert max(risk for row in rows[PROMISED_DAYS:] for risk in row[1:]) < 20


def assert_the_order_is_followed_to_its_end(life):
    steps = re.findall(r"created|packed|shipped|at_risk|overdue|delivered|closed", life)
    assert steps[:7] == [
        "created",
        "packed",
        "shipped",
        "at_risk",
        "overdue",
        "delivered",
        "closed",
    ]
    assert int(re.search(r"created +(\d+)%", life)[1]) < 10
    assert int(re.search(r"\(timer\) +(\d+)%.*at_risk", life)[1]) >= 50
    assert int(re.search(r"dated (\d+) hours before its deadline", life)[1]) >= 24


def test_the_demo_follows_an_order_through_a_stall_on_the_embedded_broker(tmp_path):
    assert_tells_the_story(command("demo", cwd=tmp_path))
    assert not list(tmp_path.iterdir())


def test_the_demo_leaves_no_topic_on_a_given_broker(kafka, broker):
    assert_tells_the_story(command("demo", "--bootstrap", kafka.address))
    assert not [topic for topic in broker.producer().list_topics().topics if "demo" in topic]
