"""Brokers for the tests.

STREAM_KNN_TEST_BROKER chooses: "apache" requires Apache Kafka and allows no skip, "embedded" does
without it, and by default it is used where Java and Maven can get it.
"""

import gc
import os
from contextlib import ExitStack

import pytest

# The tests already keep every core busy, and BLAS threads spin while they wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

CHOICE = os.environ.get("STREAM_KNN_TEST_BROKER")


def pytest_xdist_setupnodes():
    """Compile the kernels once, or each process of a parallel run would."""
    from stream_knn.warm_up import warm_up

    warm_up(lambda: None)


def pytest_collection_finish():
    """Spare the cycle collector from searching all that has been imported, again and again."""
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def start_kafka(tmp_path_factory):
    """Starts a node of Apache Kafka, or skips the test with the reason."""
    from tests.brokers.apache import ApacheKafka, KafkaUnavailable

    def start(**options):
        if CHOICE == "embedded":
            pytest.skip("needs Apache Kafka, and STREAM_KNN_TEST_BROKER is embedded")
        try:
            return ApacheKafka(tmp_path_factory.mktemp("kafka"), **options)
        except KafkaUnavailable as error:
            pytest.skip(str(error))

    return start


@pytest.fixture(scope="session")
def kafka(start_kafka):
    """The shared Apache Kafka. A test that stops it starts it again."""
    with start_kafka() as node:
        yield node


@pytest.fixture(scope="session")
def broker(request):
    """A client of Apache Kafka where there is one, and otherwise of the embedded broker."""
    from stream_knn.kafka.tools.embedded import embedded_broker
    from tests.brokers.client import Client

    with ExitStack() as stack:
        try:
            client = Client(request.getfixturevalue("kafka").address)
        except pytest.skip.Exception:
            if CHOICE == "apache":
                raise
            client = Client(stack.enter_context(embedded_broker()), has_admin=False)
        yield client


@pytest.fixture
def service(broker, tmp_path):
    """Makes a `Service` from a config's table."""
    from tests.brokers.service import Service

    with ExitStack() as stack:
        yield lambda table, **options: stack.enter_context(
            Service(broker, tmp_path, table, **options)
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if CHOICE == "apache" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"no skip is allowed: {report.longrepr[-1]}"
    return report
