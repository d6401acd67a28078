"""The files of deploy/, checked by their own tools and against the worker. No container runs."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from stream_knn.config import load_config
from stream_knn.kafka.topology import Topology
from tests.brokers.service import ROOT, environment
from tests.kafka.configs import queries, samples
from tests.kafka.item_log import WATCHED, send_log, synthetic_log

DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def output(*line, **options):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def alerts():
    return [rule for group in read("prometheus/alerts.yml")["groups"] for rule in group["rules"]]


def panel_queries():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    return [target for panel in panels for target in panel.get("targets", [])]


@needs("promtool")
def test_every_alert_fires_and_stays_silent_when_it_should():
    output("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yml")
    shown = {
        (re.search(r'alertname="(\w+)"', check["expr"])[1], bool(check["exp_samples"]))
        for case in read("prometheus/alerts.test.yml")["tests"]
        for check in case["promql_expr_test"]
    }
    assert shown == {(rule["alert"], fires) for rule in alerts() for fires in (False, True)}


def test_every_alert_is_in_the_manual():
    manual = (ROOT / "docs/deployment.md").read_text()
    listed = re.findall(r"^\| `(StreamKnn\w+)`", manual, re.MULTILINE)
    assert listed == [rule["alert"] for rule in alerts()]


@needs("promtool")
def test_prometheus_accepts_its_configs_and_the_dashboards_queries(tmp_path):
    folder = DEPLOY / "prometheus"
    output("promtool", "check", "config", folder / "prometheus.yml", folder / "kubernetes.yml")
    rules = [
        {"record": f"panel_{n}", "expr": query["expr"].replace("$__rate_interval", "1m")}
        for n, query in enumerate(panel_queries())
    ]
    path = tmp_path / "panels.yml"
    path.write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in output("promtool", "check", "rules", path)


def test_alerts_and_panels_use_only_what_a_worker_exports(service):
    line = service(
        {"features": {"x": "number"}, "targets": {"y": "class"}, "model": {"index": "hnsw"}}
    )
    xs = np.random.default_rng(0).random(3000).tolist()
    line.send("samples", samples(xs))
    worker = line.spawn().wait_until_ready()
    line.send("queries", queries(xs[:300]))
    worker.until(lambda: worker.metric("stream_knn_recall"))  # the last metric to appear
    orders = service(WATCHED)
    send_log(orders, synthetic_log(300))
    watching = orders.fork()
    watching.until(lambda: watching.metric("stream_knn_stage_pace"))
    exported = {
        sample.name: {"job", "instance", *sample.labels}
        for each in (worker, watching)
        for family in text_string_to_metric_families(each.get("/metrics")[1])
        for sample in family.samples
    } | {"up": {"job", "instance"}}

    uses = [(rule["expr"], rule["annotations"]["summary"]) for rule in alerts()]
    uses += [(query["expr"], query.get("legendFormat", "")) for query in panel_queries()]
    for expression, caption in uses:
        metrics = set(re.findall(r"\b(?:up|stream_knn_\w+|process_\w+)\b", expression))
        assert metrics and metrics <= exported.keys(), expression
        labels = re.findall(r"(?:\{\{|\$labels\.)(\w+)", caption)
        labels += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
        assert set(labels) <= set().union(*map(exported.get, metrics)), expression


@needs("docker-compose")
def test_compose_is_valid_and_publishes_only_on_loopback():
    line = ["docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    services = json.loads(output(*line))["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    assert all(os.path.exists(mount["source"]) for mount in mounts if mount["type"] == "bind")

    worker = services["worker"]
    assert worker["command"][1] in [mount["target"] for mount in worker["volumes"]]
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"//{worker['environment']['STREAM_KNN_BOOTSTRAP']}," in listeners
    (job,) = read("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"worker:{image_setting('HTTP').split(':')[1]}"]}]


def image_setting(name):
    return re.search(rf"STREAM_KNN_{name}=(\S+)", DOCKERFILE)[1]


@pytest.fixture(scope="module")
def manifests():
    built = yaml.safe_load_all(output("kubectl", "kustomize", DEPLOY / "kubernetes"))
    return {each["kind"]: each for each in [*built, read("kubernetes/seed.yaml")]}


@needs("kubectl")
def test_the_manifests_fit_the_kubernetes_schemas_and_are_confined(manifests):
    validator = pytest.importorskip("kubernetes_validate")
    for manifest in manifests.values():
        validator.validate(manifest, validator.utils.latest_version(), strict=True)
    assert "Secret" not in manifests
    pods = [manifests[kind]["spec"]["template"] for kind in ("StatefulSet", "Job")]
    for pod in [*pods, manifests["Pod"]]:
        assert f"USER {pod['spec']['securityContext']['runAsUser']}:" in DOCKERFILE
        assert pod["spec"]["containers"][0]["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


@needs("kubectl")
def test_the_workers_pod_mounts_what_the_image_and_the_config_name(manifests):
    (worker,) = manifests["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in worker["volumeMounts"]}
    (file,) = manifests["ConfigMap"]["data"]
    config = load_config(DEPLOY / "kubernetes" / file)
    Topology(config).check_config()
    assert worker["args"] == ["run", f"{mounts['config']}/{file}"]
    assert os.path.dirname(config.kafka.sasl.password_file) == mounts["kafka"]
    assert os.path.dirname(image_setting("STATE_DIR")) == mounts["state"]
    assert f"NUMBA_CACHE_DIR={mounts['tmp']}/" in DOCKERFILE
    assert image_setting("HTTP") == f"0.0.0.0:{worker['ports'][0]['containerPort']}"


# One small kernel stands for them all. It prints how many times it was compiled.
ONE_KERNEL = """
import os, pathlib, sys
import launch
launch.KERNELS = pathlib.Path(sys.argv[1])
if sys.argv[2] == "build":
    launch.compile_for(launch.cpu_class())
    os.environ["NUMBA_CACHE_DIR"] = str(launch.KERNELS / launch.cpu_class())
else:
    import llvmlite.binding
    llvmlite.binding.get_host_cpu_name = lambda: "another-model"
    launch.prepare()
from numba.core import event
from stream_knn.kafka.sink import partitioner
with event.install_recorder("numba:compile") as recorder:
    partitioner.partitions_of([b""], 1)
modules = [each.data["dispatcher"].__module__ for _, each in recorder.buffer if each.is_start]
print(modules.count(partitioner.__name__))
"""


def test_a_kernel_of_the_image_is_reused_on_another_model_of_cpu(tmp_path):
    def compilations(step):
        line = [sys.executable, "-c", ONE_KERNEL, tmp_path / "image", step]
        variables = environment(NUMBA_CACHE_DIR=str(tmp_path / "writable"))
        return int(output(*line, cwd=DEPLOY / "image", env=variables))

    assert compilations("build") == 1
    assert compilations("start") == 0


def test_the_launcher_names_no_cpu_class_that_the_host_cannot_run():
    cpu_class = runpy.run_path(str(DEPLOY / "image/launch.py"))["cpu_class"]
    haswell = dict.fromkeys(["avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"], True)
    haswell["xsave"] = True
    hosts = [(haswell, "x86-64-v3"), (haswell | {"fma": False}, "generic"), ({}, "generic")]
    for features, expected in hosts:
        cpu_class.__globals__["get_host_cpu_features"] = features.copy
        assert cpu_class() == expected


@pytest.mark.parametrize("choice", ["native", "fastest"])
def test_the_launcher_says_which_kernels_it_chose(choice):
    line = [sys.executable, DEPLOY / "image/launch.py", "run", "--help"]
    variables = environment(STREAM_KNN_KERNELS=choice, STREAM_KNN_LOG_FORMAT="json")
    done = subprocess.run(line, env=variables, capture_output=True, text=True)
    assert choice in json.loads(done.stderr)["message"]
    assert done.returncode == (0 if choice == "native" else 2)
