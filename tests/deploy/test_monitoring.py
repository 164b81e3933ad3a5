"""The alerts under promtool, and the dashboards on a real Prometheus that scrapes real routers."""

import json
import math
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.deploy.containers import DEPLOY, require
from tests.support.cluster import Cluster, Process, Server, free_port, wait_until
from tests.support.models import tiny_model
from tests.support.redis import RedisServer

ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")
GROUPS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))]
MANUAL = (DEPLOY.parent / "docs/monitoring.md").read_text()


def test_every_alert_fires_when_it_should():
    require("promtool")
    for command in (
        ["check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml"],
        ["test", "rules", ALERT_TESTS],
    ):
        subprocess.run(["promtool", *command], check=True)
    cases = [
        case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == set(ALERTS)
    assert set(re.findall(r"`(Warmroute\w+)`", MANUAL)) == set(ALERTS)


def test_grafana_is_given_the_dashboards_and_their_data_source():
    provisioning = DEPLOY / "grafana/provisioning"
    [source] = yaml.safe_load((provisioning / "datasources/prometheus.yaml").read_text())["datasources"]
    [provider] = yaml.safe_load((provisioning / "dashboards/warmroute.yaml").read_text())["providers"]
    assert f"./grafana/dashboards:{provider['options']['path']}:" in (DEPLOY / "compose.yaml").read_text()
    assert [dashboard["uid"] for dashboard in DASHBOARDS] == ["warmroute-cache", "warmroute-fleet"]
    assert {panel["datasource"]["uid"] for each in DASHBOARDS for panel in each["panels"]} == {source["uid"]}


def drive(router):
    messages = [{"role": "user", "content": "Say it again. " * 40}]
    body = {"model": "sim", "messages": messages, "max_tokens": 4, "a_field_from_the_future": 1}
    assert router.post("/v1/chat/completions", body).status == 200
    assert router.post("/v1/chat/completions", body | {"model": "other"}).status == 404


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    require("prometheus")
    folder = tmp_path_factory.mktemp("watched")
    with RedisServer() as redis, Cluster(tiny_model(folder / "model")) as cluster:
        cluster.add_workers(2)
        flags = ["--redis", redis.url, "--processes=2", f"--database={folder}/accounts.db", "--api-key=key"]
        flags.append(f"--capture={folder}/capture.jsonl")
        router, port = cluster.add_router(*flags, admin_key="root"), free_port()
        router.headers["x-api-key"] = "key"
        job = {"job_name": "warmroute", "static_configs": [{"targets": [f"127.0.0.1:{router.port}"]}]}
        job["authorization"] = {"credentials": "root"}
        (folder / "config.yml").write_text(
            json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]})
        )
        flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
        process = Process(["prometheus", f"--web.listen-address=127.0.0.1:{port}", *flags], folder / "log")
        try:
            prometheus = Server(f"http://127.0.0.1:{port}")
            process.wait_until(lambda: prometheus.get("/-/ready").status == 200)
            process.wait_until(
                lambda: drive(router) or values(prometheus, "sum(rate(warmroute_repairs_total[1m])) > 0")
            )
            yield prometheus, router
        finally:
            process.kill()


def values(prometheus, query):
    query = query.replace("$model", ".+").replace("$__rate_interval", "1m")
    answer = prometheus.get("/api/v1/query?" + urlencode({"query": query})).json()
    assert answer["status"] == "success", (query, answer)
    numbers = [float(series["value"][1]) for series in answer["data"]["result"]]
    return [number for number in numbers if math.isfinite(number)]


def test_every_panel_has_data(watched):
    prometheus, router = watched
    empty = [target["expr"] for each in DASHBOARDS for panel in each["panels"] for target in panel["targets"]]

    def all_have_data():
        drive(router)
        empty[:] = [query for query in empty if not values(prometheus, query)]
        return not empty

    wait_until(all_have_data, 20, lambda: "\n".join(empty))
    figures = {
        panel["title"]: values(prometheus, panel["targets"][0]["expr"]) for panel in DASHBOARDS[1]["panels"]
    }
    assert (figures["Ready workers"], figures["Routers"]) == ([2], [2])
    assert 0.5 < figures["Hit rate"][0] < 1


def test_every_series_that_an_alert_reads_exists(watched):
    selectors = {each for expr in ALERTS.values() for each in re.findall(r"warmroute_\w+(?:\{.*?\})?", expr)}
    # No request has failed here, so the outcomes that count as failures have no series yet.
    assert [each for each in selectors if "outcome" not in each and not values(watched[0], each)] == []


def test_the_manual_lists_the_metrics_and_their_labels(watched):
    page = watched[1].get("/metrics", watched[1].admin_headers).body.decode()
    served = {name: set() for name in re.findall(r"^# TYPE warmroute_(?!process_)(\w+)", page, re.M)}
    for name, labels in re.findall(r"^warmroute_(?!process_)(\w+)\{(.*)\}", page, re.M):
        family = name if name in served else name.rpartition("_")[0]
        served[family] |= set(re.findall(r'(\w+)="', labels)) - {"process", "le"}
    rows = re.findall(r"^\| `warmroute_(\w+)` \|(.*?)\|", MANUAL, re.M)
    assert {name: set(re.findall(r"\w+", labels)) for name, labels in rows} == served


def test_no_label_takes_its_value_from_a_client(watched):
    router, word = watched[1], "chosen-by-the-client"
    refused = router.metric("warmroute_requests_total", status=404)
    body = {"model": "sim", "prompt": word, "max_tokens": 1, "user": word, word: 1}
    assert router.post("/v1/completions", body, {"x-request-id": word}).status == 200
    router.post("/v1/completions", body | {"model": word})
    router.get(f"/{word}")
    router.get(f"/v1/models/{word}")
    wait_until(lambda: router.metric("warmroute_requests_total", status=404) >= refused + 3)
    assert word not in router.get("/metrics", router.admin_headers).body.decode()
