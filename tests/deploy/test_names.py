"""A misspelled metric or variable fails nowhere else: a panel stays empty, a setting unset."""

import re
from pathlib import Path

import pytest
import yaml

from hornbeam.app.errors import STATUS
from hornbeam.app.metrics import Metrics
from hornbeam.app.settings import Settings
from hornbeam.engine.results import Stats

ROOT = Path(__file__).parents[2]
MANUAL = "docs/deployment.md"


def find(pattern, *paths):
    return {name for path in paths for name in re.findall(pattern, (ROOT / path).read_text())}


@pytest.fixture(scope="module")
def families():
    metrics = Metrics()
    metrics.watch(Stats, str)
    metrics.responses.labels(200)
    return list(metrics.registry.collect())


@pytest.mark.parametrize(
    "path",
    [
        "deploy/monitoring/dashboard.json",
        "deploy/monitoring/alerts.yaml",
        "deploy/kubernetes/base/autoscaler.yaml",
        "deploy/kubernetes/monitoring/adapter-values.yaml",
    ],
)
def test_every_metric_that_a_file_names_is_exported(families, path):
    exported = {sample.name for family in families for sample in family.samples}
    named = find(r"\b(?:hornbeam|process)_\w+", path)
    assert named
    assert named <= exported


def test_manual_lists_the_exported_metrics(families):
    listed = {re.sub("_total$|_info$", "", name) for name in find(r"`(hornbeam_\w+)", MANUAL)}
    assert listed == {family.name for family in families if family.name.startswith("hornbeam_")}


def test_alerts_select_real_error_codes():
    selectors = find(r'code=~?"([^"]+)"', "deploy/monitoring/alerts.yaml")
    assert set("|".join(selectors).split("|")) <= set(STATUS)


def test_every_variable_is_a_setting():
    files = [*(ROOT / "docs").glob("*.md"), *(ROOT / "deploy").rglob("*.yaml")]
    named = find(r"HORNBEAM_(\w+)", "Dockerfile", *files)
    assert {"API_KEY", "HOST"} <= named <= {name.upper() for name in Settings.model_fields}


def test_the_pod_monitor_selects_every_deployments_pods():
    folder = ROOT / "deploy/kubernetes"
    monitor = yaml.safe_load((folder / "monitoring/pod-monitor.yaml").read_text())
    [selected] = monitor["spec"]["selector"]["matchExpressions"]
    assert find(rf"{selected['key']}: ([\w-]+)", *folder.rglob("*.yaml")) == set(selected["values"])


def test_kubernetes_waits_for_the_drain_before_it_kills():
    base = ROOT / "deploy/kubernetes/base"
    pod = yaml.safe_load((base / "deployment.yaml").read_text())["spec"]["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    [drain] = find(r"HORNBEAM_DRAIN_TIMEOUT=(\d+)", base / "kustomization.yaml")
    assert pod["terminationGracePeriodSeconds"] > int(pause) + int(drain)
