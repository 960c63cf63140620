"""The Helm chart on a real cluster, with real CPU engines in its pods: make test-cluster. The tests run in order."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster.cluster import IMAGE, Cluster, wait_for, why_no_cluster
from tests.conftest import require
from tests.engine.answers import ROUNDING, Answer, assert_same_answer, random_prompt
from tests.engine.counts import parse_counts, parse_metric
from tests.engine.models import make_model
from tests.engine.process import ENVIRONMENT, ROOT

CHART = ROOT / "examples/deployment/chart"
MIB = 1 << 20
POOL_MIB = 2048
ENGINE_MIB = 3072
PROMPT_TOKENS = 2049  # The first model has 64 KiB of KV for each.
HIT = PROMPT_TOKENS - 1
SHARED = random_prompt(PROMPT_TOKENS)
ARGUMENTS = "--dtype float32 --enforce-eager --max-model-len 2112 --max-num-seqs 2 --gpu-memory-utilization 0.05"
VARIABLES = {name: value for name, value in ENVIRONMENT.items() if value} | {"HF_HUB_OFFLINE": "1"}


class Release:
    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.cold = None

    def engine_values(self, model, block_size, **values):
        arguments = [*ARGUMENTS.split(), "--block-size", block_size, "--kv-cache-memory-bytes", 144 * MIB]
        engine = {
            "model": str(self.folder / "models" / model),
            # Every hit is then the pool's.
            "args": [*arguments, "--no-enable-prefix-caching"],
            "env": as_list(VARIABLES),
            "resources": {"limits": {"memory": f"{ENGINE_MIB}Mi", "nvidia.com/gpu": None}},
        }
        return {"image": IMAGE, "capacity": f"{POOL_MIB}Mi", "uninstallSeconds": 20, "engine": engine | values}

    def helm(self, *arguments, values):
        return self.cluster.run("helm", *arguments, CHART, "--values", "-", text=json.dumps(values))

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", *arguments, **options)

    def ready(self, app, count, condition=lambda _: True):
        def ready_pods():
            pods = self.cluster.pods(app)
            for pod in pods:
                assert "OOMKilled" not in json.dumps(pod["status"]), pod["status"]
            are_ready = all(container_of(pod).get("ready") and condition(pod) for pod in pods)
            return pods if len(pods) == count and are_ready else None

        try:
            return wait_for(ready_pods, app, 500)
        except AssertionError:
            print(self.kubectl("describe", "pods"), self.kubectl("logs", "-l", f"app={app}", "--tail=60", check=False))
            raise

    def fetch(self, pod, port, path, body=None):
        data = ["--json", "@-"] if body else []
        url = f"http://{pod['status']['podIP']}:{port}{path}"
        return self.cluster.run("curl", "--silent", "--fail-with-body", *data, url, text=json.dumps(body))

    def ask(self, pod, prompt):
        """Returns the answer, and its tokens from the pool."""
        before = parse_counts(self.fetch(pod, 8000, "/metrics"))
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        (choice,) = json.loads(self.fetch(pod, 8000, "/v1/completions", body | {"return_token_ids": True}))["choices"]
        added = parse_counts(self.fetch(pod, 8000, "/metrics")) - before
        assert not added["failed_loads"] and not added["skipped_saves"], added
        answer = Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], 0, 0, ROUNDING["float32"])
        return answer, added["hit_tokens"]

    def assert_all_hit(self, pods):
        for pod in pods:
            answer, num_hit = self.ask(pod, SHARED)
            assert_same_answer(self.cold, answer)
            assert num_hit == HIT

    def inside(self, pod, *command):
        return self.kubectl("exec", pod["metadata"]["name"], "--", *command)

    def status(self, pod):
        (pool,) = json.loads(self.inside(pod, "mooncake-conn", "status", "--json"))["pools"]
        return pool

    def memory_of(self, pod):
        """Returns the container's shared memory, and all that Linux cannot take back from it."""
        lines = self.inside(pod, "cat", "/sys/fs/cgroup/memory/memory.stat").splitlines()
        counters = {name: int(value) for name, value in map(str.split, lines)}
        return counters["shmem"], counters["shmem"] + counters["rss"]

    def kill(self, pod):
        """Kills a container's processes, and returns its count of restarts."""
        container = container_of(pod)
        task = container["containerID"].partition("://")[2]
        self.cluster.run("ctr", "--namespace", "k8s.io", "tasks", "kill", "--signal", "KILL", task)
        return container["restartCount"]

    def node_bytes(self):
        return int(self.cluster.run("du", "--summarize", "--block-size=1", "/dev/shm").split()[0])


def as_list(variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


def container_of(pod):
    return pod["status"].get("containerStatuses", [{}])[0]


@pytest.fixture(scope="module")
def release():
    require(not why_no_cluster(), why_no_cluster())
    folder = Path(tempfile.mkdtemp(prefix="cluster-"))
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    make_model(folder / "models/first", num_hidden_layers=8, **shape)
    make_model(folder / "models/second", num_hidden_layers=3, seed=1, **shape)
    for path in (folder / "models").rglob("*"):
        path.chmod(0o755)
    with Cluster(folder, [folder / "models"]) as cluster:
        cluster.start()
        cluster.run("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/enforce=baseline")
        yield Release(cluster, folder)
    shutil.rmtree(folder)


def test_the_default_charts_pods_pass_the_baseline_policy(release):
    def admission(pod):
        text = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": pod})
        return release.kubectl("create", "--dry-run=server", "--filename", "-", text=text, check=False)

    manifests = release.helm("template", "kv", values={"engine": {"model": "Qwen/Qwen3-8B"}})
    template = "{{if .spec.template}}{{.kind}} {{end}}"
    kinds = release.kubectl("create", "--dry-run=server", "-f", "-", "-o", f"go-template={template}", text=manifests)
    assert sorted(kinds.split()) == ["DaemonSet", "DaemonSet", "Deployment", "Job"]
    listed = release.kubectl(
        "create", "--dry-run=client", "-f", "-", "-o", 'jsonpath={.spec.template.spec}{"\\n"}', text=manifests
    )
    pods = list(map(json.loads, filter(None, listed.splitlines())))
    assert [admission(pod) for pod in pods] == ["pod/trial created (server dry run)\n"] * 4
    assert "hostPath" in admission(pods[0] | {"volumes": [{"name": "kv", "hostPath": {"path": "/dev/shm"}}]})


def test_values_arrive_as_they_were_written_or_are_refused(release):
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    engine = {"model": "m", "args": [1048576, 0.9, {"rope_theta": 5}], "env": [token, {"name": "N", "value": 1800000}]}
    manifests = release.helm("template", "kv", values={"engine": engine | {"strategy": {"type": "Recreate"}}})
    path = "jsonpath={.spec.template.spec.containers[?(@.name=='vllm')]}"
    container = json.loads(release.kubectl("create", "--dry-run=server", "-f", "-", "-o", path, text=manifests))
    assert container["args"] == ["1048576", "0.9", '{"rope_theta":5}']
    assert container["env"][-2:] == [token, {"name": "N", "value": "1800000"}]
    wrong = {
        "capcity": {"capcity": "1Gi"},
        "such as 32Gi": {"capacity": "lots"},
        "ttl": {"ttl": "3600"},
        "holder's pool": {"engine": {"model": "m", "settings": {"pool": "chat"}}},
    }
    for words, values in wrong.items():
        with pytest.raises(AssertionError, match=words):
            release.helm("template", "kv", values=values)


def test_two_engines_with_no_room_for_the_pool_fill_it_and_share(release):
    release.helm("install", "kv", values=release.engine_values("first", 32))
    first, second = release.ready("kv-vllm", 2)
    (holder,) = release.ready("kv-holder", 1)
    for seed in range(1, 20):
        release.ask((first, second)[seed % 2], random_prompt(PROMPT_TOKENS, seed))
    release.cold, num_hit = release.ask(first, SHARED)
    assert num_hit == 0
    release.assert_all_hit([second])
    pool = release.status(first)
    assert pool["evictions"] > 0 and pool["models"][0]["bytes"] > 0.98 * POOL_MIB * MIB
    assert release.memory_of(holder)[0] > 0.98 * POOL_MIB * MIB
    for pod in (first, second):
        shared_bytes, own_bytes = release.memory_of(pod)
        assert shared_bytes < POOL_MIB * MIB / 8
        assert own_bytes + POOL_MIB * MIB > ENGINE_MIB * MIB
    assert parse_metric(release.fetch(holder, 9400, "/metrics"), "mooncake_conn_pool_hit_tokens_total") == HIT


def test_status_and_doctor_need_no_flags_in_a_pod(release):
    for pod in [*release.ready("kv-vllm", 2), *release.ready("kv-holder", 1)]:
        assert "Holder     running" in release.inside(pod, "mooncake-conn", "status")
        report = release.inside(pod, "mooncake-conn", "doctor")
        assert "2 engines share" in report and "No problems found" in report
        assert release.inside(pod, "id", "-u").strip() == "2000"


def test_hits_survive_a_crash_of_an_engine(release):
    release.kill(release.ready("kv-vllm", 2)[0])
    wait_for(lambda: any(container_of(pod)["restartCount"] for pod in release.cluster.pods("kv-vllm")), "a restart")
    release.assert_all_hit(release.ready("kv-vllm", 2))


def test_hits_survive_a_killed_holder_and_a_deleted_one(release):
    engines = release.ready("kv-vllm", 2)
    (holder,) = release.ready("kv-holder", 1)
    num_restarts = release.kill(holder)
    release.assert_all_hit(engines)
    (holder,) = release.ready("kv-holder", 1, lambda pod: container_of(pod)["restartCount"] > num_restarts)
    release.kubectl("delete", "pod", holder["metadata"]["name"])
    release.assert_all_hit(engines)
    release.ready("kv-holder", 1)
    release.assert_all_hit(engines)


def test_hits_survive_a_rolling_update_of_the_engines_and_the_holder(release):
    old = {pod["metadata"]["name"] for app in ("kv-vllm", "kv-holder") for pod in release.cluster.pods(app)}
    values = release.engine_values("first", 32, env=as_list(VARIABLES | {"RELEASE": 2}))
    release.helm("upgrade", "kv", values=values | {"ttl": "1h"})
    release.ready("kv-holder", 1, lambda pod: pod["metadata"]["name"] not in old)
    engines = release.ready("kv-vllm", 2, lambda pod: pod["metadata"]["name"] not in old)
    release.assert_all_hit(engines)
    assert release.status(engines[0])["ttl_seconds"] == 3600


def test_a_deployment_with_another_model_and_block_size_joins_the_full_pool(release):
    """It has the lines that the docs add to a Deployment of one's own."""
    engine = release.engine_values("second", 128)["engine"]
    connector = json.dumps({"kv_connector": "MooncakeShmConnector", "kv_role": "kv_both"})
    variables = VARIABLES | {"MOONCAKE_CONN_DIRECTORY": "/kv", "HOME": "/tmp", "USER": "vllm"}
    container = {
        "name": "vllm",
        "image": IMAGE,
        "command": ["vllm", "serve", engine["model"], *map(str, engine["args"]), "--kv-transfer-config", connector],
        "env": as_list(variables),
        "resources": {"limits": {"memory": f"{ENGINE_MIB}Mi"}},
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 2},
        "volumeMounts": [{"name": "kv", "mountPath": "/kv"}, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    volumes = [
        {"name": "kv", "persistentVolumeClaim": {"claimName": "kv"}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    pod = {"securityContext": {"runAsUser": 2000}, "containers": [container], "volumes": volumes}
    labels = {"app": "own"}
    specification = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "own"}, "spec": specification}
    release.kubectl("create", "--filename", "-", text=json.dumps(deployment))
    (joined,) = release.ready("own", 1)
    (cold, num_cold), (warm, num_warm) = (release.ask(joined, SHARED) for _ in range(2))
    assert_same_answer(cold, warm)
    assert (num_cold, num_warm) == (0, HIT)
    assert release.memory_of(joined)[0] < POOL_MIB * MIB / 8
    release.assert_all_hit(release.ready("kv-vllm", 2))
    release.kubectl("delete", "deployment", "own", "--cascade=foreground")


def test_changing_the_user_and_uninstalling_give_the_memory_back(release):
    assert release.node_bytes() > 0.98 * POOL_MIB * MIB
    release.helm("upgrade", "kv", values={"image": IMAGE, "capacity": "64Mi", "uninstallSeconds": 20, "user": 3000})
    (holder,) = release.ready("kv-holder", 1, lambda pod: pod["spec"]["securityContext"]["runAsUser"] == 3000)
    release.inside(holder, "python", "-c", "import mooncake_conn as m; m.Pool().namespace(1).put([bytes(16)], [b'kv'])")
    wait_for(lambda: 60 * MIB < release.node_bytes() <= 64 * MIB, "the earlier user's pool to go")
    release.cluster.run("helm", "uninstall", "kv")
    wait_for(lambda: not release.kubectl("get", "pods,pv,pvc,daemonsets,jobs", "--output", "name"), "all to be gone")
    assert release.node_bytes() == 0
