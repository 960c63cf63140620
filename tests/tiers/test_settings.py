import re
import socketserver
import threading
from pathlib import Path

import pytest

from mooncake_conn.counters import Counters
from mooncake_conn.errors import SettingError
from mooncake_conn.settings import Address, Settings, parse_tier
from mooncake_conn.tiers import admin
from mooncake_conn.tiers.mover import Mover
from tests.conftest import require_module


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        ([], []),
        ("", []),
        ("/mnt/kv", ["file:///mnt/kv"]),
        ([Path("/mnt/k v")], ["file:///mnt/k v"]),
        (" file:///mnt/kv?capacity=1,000GiB, peer://a  s3://b/c ", ["file:///mnt/kv", "peer://a", "s3://b/c"]),
        (["s3://b?endpoint=http://127.0.0.1:8333"], ["s3://b"]),
    ],
)
def test_tiers_are_read_as_people_type_them(given, labels):
    tiers = Settings.parse({"tiers": given}).tiers
    assert [url.label for url in tiers] == labels
    assert tuple(parse_tier(str(url)) for url in tiers) == tiers


def test_a_url_is_taken_apart():
    url = parse_tier("FILE:///mnt/k%20v?Capacity=25%&timeout=500ms")
    assert (url.scheme, url.path, url.options, url.timeout) == ("file", "/mnt/k v", {"capacity": "25%"}, 0.5)
    assert parse_tier("peer://a").timeout == 2
    assert parse_tier("/mnt/a%2Cb").path == "/mnt/a,b"


def test_a_secret_file_saved_on_windows_gives_the_same_secret(tmp_path, monkeypatch):
    require_module("zmq")
    from mooncake_conn.tiers.backends.peer.protocol import read_secret

    (tmp_path / "secret").write_text("0123456789abcdef\r\n", encoding="utf-8-sig")
    monkeypatch.delenv("MOONCAKE_CONN_SECRET", raising=False)
    monkeypatch.setenv("MOONCAKE_CONN_SECRET_FILE", str(tmp_path / "secret"))
    assert read_secret(Address("127.0.0.1", 1)) == b"0123456789abcdef"


@pytest.mark.parametrize(
    ("given", "address"),
    [("10.0.0.5", ("10.0.0.5", 7600)), ("*:81", ("0.0.0.0", 81)), ("[::1]:9", ("::1", 9)), ("tcp://a:9/", ("a", 9))],
)
def test_listen_is_read_as_people_type_it(given, address):
    assert Settings.parse({"listen": given}).listen == Address(*address)
    assert Settings.parse({"listen": str(Address(*address))}).listen == address


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"listen": 7600}, "such as 0.0.0.0:7600"),
        ({"listen": "host:70000"}, "up to 65535"),
        ({"listen": True}, "use text"),
        ({"tiers": ["mnt/kv"]}, "use URLs such as"),
        ({"tiers": {"file": "/mnt"}}, "use URLs such as"),
        ({"tiers": ["/mnt/a\nb"]}, "use URLs such as"),
        ({"tiers": ["/a", "file:///a/?timeout=1"]}, "listed twice"),
        ({"tiers": [f"/{n}" for n in range(65)]}, "the most is 64"),
        *(({"tiers": typo}, "as a list") for typo in ("/a,/b", "/a /b", "/$USER/kv", "file:///~/kv", "/a&capacity=1G")),
        ({"tiers": ["/a?timeout=0"]}, "between 10ms and 120s"),
        ({"tiers": ["/a?capacity"]}, "each option of a URL once"),
        ({"tiers": ["/a?capacity=500"]}, "did you mean 500GiB"),
        ({"tiers": ["/a?capasity=1G"]}, "nearest valid choice is 'capacity'"),
        ({"tiers": ["file://mnt/kv"]}, "three slashes"),
        ({"tiers": ["moncake://a"]}, "nearest valid choice is 'mooncake'"),
        ({"tiers": ["mooncake://a:x"]}, "such as 10.0.0.5:50051"),
        ({"tiers": ["s3://host:9000/bucket"]}, "?endpoint="),
        ({"tiers": ["s3://bucket?endpoint=127.0.0.1:9000"]}, "must start with http"),
        ({"tiers": ["peer://127.0.0.1/kv"]}, "has no path"),
    ],
)
def test_a_wrong_setting_stops_start_up_and_names_the_fix(given, advice):
    with pytest.raises(SettingError, match=re.escape(advice)):
        Mover(Settings.parse(given), Counters())


@pytest.mark.parametrize(
    "given",
    [
        {"tiers": ["s3://KEY:hunter2@bucket"]},
        {"tiers": ["s3://KEY:hunter2/x@bucket"]},
        {"tiers": ["s3://KEY:hunter2?x=@bucket"]},
        {"tiers": ["s3://bucket?secret_access_key=hunter2"]},
        {"tiers": ["s3://bucket?endpoint=http://me:hunter2%40127.0.0.1"]},
        {"tiers": ["hunter2"]},
        {"tier": "s3://bucket?token=hunter2"},
        {"secret": "hunter2"},
        {"listen": "me:hunter2@host:7600"},
    ],
)
def test_credentials_are_refused_and_not_repeated(given):
    with pytest.raises(SettingError) as caught:
        Settings.parse(given)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "extra"),
    [
        ({"tiers": "s3://bucket?endpoint=http://127.0.0.1:1"}, "s3"),
        ({"tiers": "mooncake://127.0.0.1"}, "mooncake"),
        ({"tiers": "peer://127.0.0.1"}, "peer"),
        ({"listen": "127.0.0.1"}, "peer"),
    ],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, given, extra):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SettingError, match=re.escape(f"pip install '.[{extra}]'")):
        Mover(Settings.parse(given), Counters())


@pytest.mark.parametrize(("library", "advice"), [("libcuda.so.1", "needs CUDA"), ("libnuma.so.1", "apt install")])
def test_a_mooncake_client_that_lacks_a_library_names_the_fix(tmp_path, monkeypatch, library, advice):
    (tmp_path / "mooncake.py").write_text(f"raise ImportError('{library}: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as master:
        threading.Thread(target=master.handle_request, daemon=True).start()
        url = parse_tier(f"mooncake://127.0.0.1:{master.server_address[1]}?timeout=60")
        assert advice in admin.probe(url, Settings(), timeout=90).message
