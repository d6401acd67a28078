import re

from stream_knn.cli.demo_orders import DAYS, DISRUPTION_DAY
from tests.brokers.service import command


def assert_tells_the_story(result):
    assert result.returncode == 0, result.stderr
    accuracy = list(map(int, re.findall(r"^ *\d+ .* (\d+)% ", result.stdout, re.MULTILINE)))
    assert len(accuracy) == DAYS
    assert accuracy[DISRUPTION_DAY - 1] >= 90 and accuracy[DISRUPTION_DAY] <= 70
    assert accuracy[-1] >= 90
    assert "low support: far" in result.stdout and "unseen_category:carrier" in result.stdout


def test_the_demo_dips_and_recovers_on_the_embedded_broker(tmp_path):
    assert_tells_the_story(command("demo", cwd=tmp_path))
    assert not list(tmp_path.iterdir())


def test_the_demo_leaves_no_topic_on_a_given_broker(kafka, broker):
    assert_tells_the_story(command("demo", "--bootstrap", kafka.address))
    assert not [topic for topic in broker.producer().list_topics().topics if "demo" in topic]
