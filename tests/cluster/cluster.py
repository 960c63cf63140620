"""A real Kubernetes with one node, in namespaces of its own. It has no route out, and needs no registry.

Its one image is busybox. Every container also sees this machine's /usr, Python and checkout, read-only, so the chart
runs as it is, with no hostPath of its own.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from tests.engine.process import ROOT

TOOLS = ROOT / ".deps/kubernetes"
IMAGE = "local/mooncake-conn:1"
NODE_ADDRESS = "10.200.0.1"
CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "name=systemd")
START_SECONDS = 300


def why_no_cluster():
    if os.geteuid() != 0:
        return "the cluster needs root"
    if not all((CGROUPS / each.removeprefix("name=") / "tasks").exists() for each in CONTROLLERS):
        return "the cluster needs cgroup v1, with a hierarchy for each controller"
    return None if (TOOLS / "installed.done").exists() else "Kubernetes is not installed: run `make test-cluster`"


def wait_for(condition, what, seconds=START_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(1)
    return result


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, shown_folders):
        super().__init__()
        self._folder = folder
        path = [TOOLS / "bin", TOOLS / "debian/usr/bin", TOOLS / "debian/usr/sbin", os.environ["PATH"]]
        self._variables = {
            "PATH": os.pathsep.join(map(str, path)),
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig.json"),
            "NODE_ADDRESS": NODE_ADDRESS,
            "CONTROLLERS": " ".join(CONTROLLERS),
        }
        self._write_image()
        self._write_runtime(["/usr", sys.base_prefix, ROOT, *shown_folders])
        self._write_access()

    def run(self, *command, text=None, check=True):
        """Runs a program on the node, and returns its output."""
        enter = ["nsenter", "--target", self._first_pid, "--all", f"--wdns={ROOT}"]
        done = subprocess.run(
            list(map(str, [*enter, *command])), env=self._variables, input=text, text=True, capture_output=True
        )
        assert not check or not done.returncode, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout if check else done.stdout + done.stderr

    def pods(self, app):
        listed = json.loads(self.run("kubectl", "get", "pods", "--selector", f"app={app}", "--output", "json"))
        return [pod for pod in listed["items"] if "deletionTimestamp" not in pod["metadata"]]

    def _write(self, name, content):
        path = self._folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    def _write_image(self):
        root = self._folder / "image"
        for name in ("bin", "usr", "tmp", "etc"):
            (root / name).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
        for name in ("lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        busybox = shutil.copy(next(TOOLS.glob("debian/**/bin/busybox")), root / "bin")
        for name in ("sh", "sleep"):
            (root / "bin" / name).symlink_to(Path(busybox).name)
        with tarfile.open(self._folder / "layer.tar", "w") as layer:
            layer.add(root, ".")
        digest = hashlib.sha256((self._folder / "layer.tar").read_bytes()).hexdigest()
        start = {"Cmd": ["/bin/sleep", "86400"], "Env": [f"PATH={Path(sys.executable).parent}:/bin:/usr/bin"]}
        layers = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
        self._write("config.json", {"architecture": "amd64", "os": "linux", "config": start, "rootfs": layers})
        self._write("manifest.json", [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}])
        with tarfile.open(self._folder / "image.tar", "w") as image:
            for name in ("manifest.json", "config.json", "layer.tar"):
                image.add(self._folder / name, name)

    def _write_runtime(self, shown_folders):
        specification = json.loads(subprocess.check_output(["ctr", "oci", "spec"], env=self._variables))
        del specification["process"]["rlimits"]
        for folder in map(str, shown_folders):
            mount = {"source": folder, "destination": folder, "type": "bind", "options": ["rbind", "ro"]}
            specification["mounts"].append(mount)
        self._write("container.json", specification)
        addresses = {"type": "host-local", "subnet": "10.201.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        self._write("cni/pods.conf", {"cniVersion": "0.4.0", "name": "pods", "type": "ptp", "ipam": addresses})
        self._write(
            "containerd.toml",
            f"""
            version = 2
            root = "{self._folder}/containerd"
            [plugins."io.containerd.internal.v1.opt"]
            path = "{self._folder}/opt"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "docker.io/{IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            containerd.snapshotter = "native"
            containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
            containerd.runtimes.runc.base_runtime_spec = "{self._folder}/container.json"
            cni.conf_dir = "{self._folder}/cni"
            cni.bin_dir = "{TOOLS}/debian/usr/lib/cni"
            """,
        )
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "makeIPTablesUtilChains": False,
            "protectKernelDefaults": True,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
            "volumePluginDir": f"{self._folder}/volume-plugins",
        }
        self._write("kubelet.json", kubelet)

    def _write_access(self):
        certificate = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=local -addext"
        command = ["openssl", *certificate.split(), "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)
        token = secrets.token_hex(16)
        self._write("tokens.csv", f"{token},admin,1,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{self._folder}/tls.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        self._write("kubeconfig.json", config)

    def start(self):
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        name = f"cluster-{secrets.token_hex(4)}"
        cgroups = [Path(f"{CGROUPS}/{each.removeprefix('name=')}/{own[each]}/{name}") for each in CONTROLLERS]
        for cgroup in cgroups:
            cgroup.mkdir()
            self.callback(wait_for, lambda cgroup=cgroup: _remove_cgroups(cgroup), "the cluster's processes to end")
            for inherited in cgroup.glob("cpuset.[cm][pe][um]s"):
                inherited.write_text((cgroup.parent / inherited.name).read_text())

        def join_cgroups():
            for cgroup in cgroups:
                (cgroup / "cgroup.procs").write_text("0")

        namespaces = ["--net", "--mount", "--pid", "--ipc", "--uts", "--cgroup", "--mount-proc"]
        command = ["unshare", *namespaces, "--fork", "--kill-child", "bash", Path(__file__).with_name("node.sh")]
        with open(self._folder / "node.log", "w") as log:
            node = subprocess.Popen(
                command, cwd=self._folder, env=self._variables, stdout=log, stderr=log, preexec_fn=join_cgroups
            )
        self.enter_context(node)
        self.callback(node.kill)
        wait_for(lambda: (self._folder / "ready").exists() or node.poll() is not None, f"the node in {self._folder}")
        assert node.poll() is None, (self._folder / "node.log").read_text()
        self._first_pid = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().strip()


def _remove_cgroups(top):
    with contextlib.suppress(OSError):  # One still has a process.
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)
    return not top.exists()
