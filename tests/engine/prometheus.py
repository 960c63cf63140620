"""A real Prometheus on a loopback port, which scrapes some servers and evaluates the example alerts."""

import contextlib
import json
import shutil
import subprocess
import urllib.parse
import urllib.request

from tests.engine.counts import wait_until
from tests.engine.process import ROOT
from tests.engine.rig import free_port

PROGRAM = shutil.which("prometheus") or shutil.which("prometheus", path=ROOT / ".deps/prometheus/bin")


class Prometheus:
    def __init__(self, folder, ports):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ROOT / "examples/alerts.yml")],
            "scrape_configs": [{"job_name": "vllm", "static_configs": [{"targets": list(map(instance, ports))}]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self._address = instance(free_port())
        # setpriv ends it with the tests, however they end.
        command = ["setpriv", "--pdeathsig", "KILL", PROGRAM, f"--web.listen-address={self._address}"]
        self._process = subprocess.Popen([*command, "--log.level=warn"], cwd=folder)

    def query(self, expression):
        """Returns the labels and the value of each series. An expression that is wrong raises."""
        found = self._get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def values(self, expression):
        return sorted(value for _, value in self.query(expression))

    def rules(self):
        return [rule for group in self._get("rules")["groups"] for rule in group["rules"]]

    def wait_for_targets(self, count):
        def are_up():
            assert self._process.poll() is None, "Prometheus has refused its configuration or the alerts"
            with contextlib.suppress(OSError):
                return self.values("sum(up)") == [count]

        wait_until(are_up, "the first scrapes")

    def close(self):
        self._process.kill()
        self._process.wait()

    def _get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxies.open(url, timeout=60) as response:
            return json.load(response)["data"]


def instance(port):
    return f"127.0.0.1:{port}"


def dashboard_queries():
    """The example dashboard's queries by panel, with its variables filled in as Grafana does."""
    text = (ROOT / "examples/grafana.json").read_text()
    for variable, value in {"$model": ".*", "$__rate_interval": "10m", "$__range": "10m"}.items():
        text = text.replace(variable, value)
    return {panel["title"]: [target["expr"] for target in panel["targets"]] for panel in json.loads(text)["panels"]}
