"""Which server and region the S3 tier chooses. One server on loopback plays them all, told apart by their paths."""

import http.server
import os
import shutil
import ssl
import subprocess
import threading

import pytest

from mooncake_conn.settings import parse_tier
from mooncake_conn.tiers import Context, TierError
from mooncake_conn.tiers.backends.s3 import S3Tier
from tests.conftest import require, require_module
from tests.tiers.servers import VARIABLES

PROFILE = "endpoint_url = {server}/profile"
SERVICES = PROFILE + "\nservices = own\n[services own]\ns3 =\n  endpoint_url = {server}/services"
GENERAL = {"AWS_ENDPOINT_URL": "{server}/general"}
BOTH = GENERAL | {"AWS_ENDPOINT_URL_S3": "{server}/specific"}


class EmptyBucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        region = self.headers["Authorization"].split("/")[2]
        self.server.asked.append({"endpoint": self.path.split("/")[1], "region": region})
        body = b"<ListBucketResult></ListBucketResult>"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """Connects a tier, and returns the endpoint and the region of its one request."""
    require_module("obstore")
    for name in [name for name in os.environ if name.startswith(("AWS_", "REQUESTS_CA_"))]:
        monkeypatch.delenv(name)
    server = http.server.HTTPServer(("127.0.0.1", 0), EmptyBucket)
    server.asked = []

    def connect(options, variables, profile, tls=None):
        address = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.get_request = lambda: (tls.wrap_socket(server.socket.accept()[0], server_side=True), ("", 0))
        (tmp_path / "config").write_text(f"[default]\n{profile.format(server=address)}\n")
        # Only obstore reads AWS_ENDPOINT, and last of all, so a request that would go to AWS stays here.
        usual = VARIABLES | {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_ENDPOINT": "{server}/aws"}
        for name, value in (usual | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | variables).items():
            monkeypatch.setenv(name, value.format(server=address))
        S3Tier(parse_tier(f"s3://bucket?timeout=60{options.format(server=address)}"), Context()).connect()
        (request,) = server.asked
        return request

    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield connect
        server.shutdown()


@pytest.mark.parametrize(
    ("options", "variables", "profile", "endpoint"),
    [
        ("&endpoint={server}/url", BOTH, SERVICES, "url"),
        ("", BOTH, SERVICES, "specific"),
        ("", GENERAL | {"AWS_ENDPOINT_URL_S3": ""}, SERVICES, "general"),
        ("", {}, SERVICES, "services"),
        ("", {}, SERVICES.replace("s3 =", "sts ="), "profile"),
        ("", {}, PROFILE, "profile"),
        ("", {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, SERVICES, "aws"),
        ("", {}, "", "aws"),
    ],
)
def test_the_most_specific_endpoint_wins(connect, options, variables, profile, endpoint):
    assert connect(options, variables, profile)["endpoint"] == endpoint


@pytest.mark.parametrize(
    ("options", "variables", "region"),
    [
        ("&region=url", {"AWS_REGION": "variable"}, "url"),
        ("", {"AWS_REGION": "variable", "AWS_DEFAULT_REGION": "default"}, "variable"),
        ("", {"AWS_DEFAULT_REGION": "default"}, "default"),
        ("", {}, "profile"),
    ],
)
def test_the_most_specific_region_wins(connect, options, variables, region):
    assert connect(options, variables, "region = profile")["region"] == region


@pytest.mark.parametrize(
    ("profile", "advice"),
    [
        ("services = typo", r"lacks the profile's \[services typo\]"),
        (SERVICES.replace("  endpoint_url", "endpoint_url"), "Indent endpoint_url"),
        ("endpoint_url = 127.0.0.1:9", "must start with http"),
    ],
)
def test_a_broken_profile_for_another_server_is_never_sent_to_aws(connect, profile, advice):
    with pytest.raises(TierError, match=advice):
        connect("", {}, profile)


@pytest.fixture
def private_ca(tmp_path):
    """Returns a server's TLS context, whose certificate is signed by the authority in ca.pem."""
    require(shutil.which("openssl"), "needs openssl")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    leaf = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for name, options in (("ca", ""), ("server", leaf)):
        command = f"{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    return context


def test_a_private_ca_is_trusted_once_it_is_named(connect, private_ca, tmp_path):
    with pytest.raises(TierError, match="certificate is not trusted.*AWS_CA_BUNDLE"):
        connect("", {}, PROFILE, private_ca)
    with pytest.raises(TierError, match="typo.pem cannot be read"):
        connect("", {"AWS_CA_BUNDLE": str(tmp_path / "typo.pem")}, PROFILE, private_ca)
    assert connect("", {"AWS_CA_BUNDLE": str(tmp_path / "ca.pem")}, PROFILE, private_ca)["endpoint"] == "profile"
