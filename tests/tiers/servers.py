"""The real servers behind the tiers. Each runs in `network.near`, and can be killed, frozen and started again."""

import ctypes
import importlib.util
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.tiers.hosts import wait_until

ROOT = Path(__file__).resolve().parents[2]
WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / ".deps/seaweedfs/bin")

# For every process that uses the servers. No client may look for credentials or a proxy anywhere else.
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "TESTACCESSKEY",
    "AWS_SECRET_ACCESS_KEY": "test-secret-of-the-bucket",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "MOONCAKE_CONN_SECRET": "test-secret-of-the-peers",
    "NO_PROXY": "*,10.77.0.0/24",
    "no_proxy": "*,10.77.0.0/24",
}


def _why_no_modules(*names):
    missing = [name for name in names if not importlib.util.find_spec(name)]
    return f"{' and '.join(missing)} must be installed: `make test` does it" if missing else None


class Program:
    """One process of a server."""

    def __init__(self, side, port, *command):
        self._side, self._port, self._command = side, port, [str(word) for word in command]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the program
        self.process = None

    def start(self):
        # setpriv ends it with the tests, however they end.
        command = ["setpriv", "--pdeathsig", "KILL", *self._command]
        with self._side.entered():
            self.process = subprocess.Popen(command, env=os.environ | VARIABLES, stdout=self._log, stderr=self._log)
            wait_until(self._is_listening, self._command)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")[-3000:]
        with socket.socket() as probe:
            return probe.connect_ex((self._side.address, self._port)) == 0


class Server:
    programs = ()

    def start(self):
        """Starts whatever is not running."""
        for program in self.programs:
            if program.process is None or program.process.poll() is not None:
                program.start()
        return self

    def kill(self):
        for program in self.programs:
            program.kill()

    def freeze(self):
        for program in self.programs:
            program.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        for program in self.programs:
            program.process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()


class SeaweedFs(Server):
    BUCKET = "kv-cache"

    @staticmethod
    def why_missing():
        no_weed = None if WEED else "SeaweedFS is not installed: put `weed` or `micromamba` on the PATH"
        return no_weed or _why_no_modules("obstore", "botocore")

    def __init__(self, network):
        self._side, address = network.near, network.near.address
        self._folder = tempfile.mkdtemp(prefix="seaweedfs-")
        # Its parts also talk through sockets in /tmp that are named after their ports, across network namespaces.
        self._port = port = next(n for n in random.sample(range(10_000, 20_000, 4), 100) if not self._sockets(n))
        self.endpoint = f"http://{address}:{port}"
        options = (
            f"-dir={self._folder} -ip={address} -ip.bind={address} -master.telemetry=false -master.peers=none "
            "-s3 -s3.port.iceberg=0 -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.preStopSeconds=0 "
            f"-s3.port={port} -master.port={port + 1} -volume.port={port + 2} -filer.port={port + 3}"
        )
        self.programs = [
            Program(self._side, port, "env", "WEED_MASTER_VOLUME_GROWTH_COPY_1=1", WEED, "server", *options.split())
        ]

    def url(self, bucket=BUCKET, **options):
        """Of a new, empty tier."""
        query = "".join(f"&{name}={value}" for name, value in options.items())
        return f"s3://{bucket}/{secrets.token_hex(4)}?endpoint={self.endpoint}{query}"

    def start(self):
        super().start()
        with self._side.entered():
            wait_until(self._takes_writes, "SeaweedFS to take writes")
        return self

    def close(self):
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
        for path in self._sockets(self._port):
            path.unlink(missing_ok=True)

    @staticmethod
    def _sockets(first_port):
        """Each port has a twin for gRPC, 10,000 higher."""
        ports = [first_port + offset + twin for offset in range(4) for twin in (0, 10_000)]
        return [path for port in ports for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")]

    def _takes_writes(self):
        import botocore.config
        import botocore.exceptions
        import botocore.session

        client = botocore.session.get_session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=VARIABLES["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=VARIABLES["AWS_SECRET_ACCESS_KEY"],
            config=botocore.config.Config(proxies={}, retries={"max_attempts": 0}),
        )
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=self.BUCKET)
            return client.put_object(Bucket=self.BUCKET, Key="ready", Body=bytes(1 << 20))
        except (botocore.exceptions.ClientError, botocore.exceptions.BotoCoreError):
            return False


class MooncakeStore(Server):
    """A master, and a client that lends it memory. Every client listens on all interfaces: stay in the namespaces."""

    @staticmethod
    def why_missing():
        try:
            for library in ("libibverbs.so.1", "libnuma.so.1", "libcurl.so.4"):
                ctypes.CDLL(library)
        except OSError:
            return "Mooncake needs the Debian packages libibverbs1, libnuma1 and libcurl4"
        return _why_no_modules("mooncake")

    def __init__(self, network, memory="512MB", port=31051):
        """Mooncake's usual ports are among those that Linux gives to outgoing connections, which could take them."""
        side, address, programs = network.near, network.near.address, Path(sys.executable).parent
        self.address = f"{address}:{port}"
        master = f"--rpc_address={address} --rpc_port={port} --metrics_host=127.0.0.1 --metrics_port={port + 2}"
        lender = (
            f"--host={address} --port={port + 1} --master_server_address={self.address} --threads=2 "
            f"--metadata_server=P2PHANDSHAKE --protocol=tcp --global_segment_size={memory}"
        )
        self.master = Program(side, port, programs / "mooncake_master", *master.split())
        self.lender = Program(side, port + 1, programs / "mooncake_client", *lender.split())
        self.programs = [self.master, self.lender]

    def url(self, **options):
        """Of a new, empty tier."""
        query = "&".join(f"{name}={value}" for name, value in options.items())
        return f"mooncake://{self.address}/{secrets.token_hex(4)}?{query}"
