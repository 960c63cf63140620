"""A stand-in for the Hugging Face Hub on loopback, so that the real client downloads a tiny model by name."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME = "example/tiny"
COMMIT = "c0" * 20


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body = self._find(urlsplit(self.path).path)
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        body = body or b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass

    def _find(self, path):
        files = self.server.files
        if path.startswith(f"/{NAME}/resolve/"):
            return files.get(path.rpartition("/")[2])
        if not self.server.lists_files:
            return None
        if path.startswith(f"/api/models/{NAME}/tree/"):
            reply = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
        elif path.startswith(f"/api/models/{NAME}"):
            reply = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        else:
            return None
        return json.dumps(reply).encode()


@contextmanager
def serve_hub(model_folder, cache_folder, lists_files=True):
    """Serves the folder as NAME, and yields the variables for a new interpreter. Some mirrors list no files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.lists_files = lists_files
        server.files = {file.name: file.read_bytes() for file in model_folder.iterdir()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": cache_folder,
                "HF_HUB_CACHE": cache_folder / "hub",
                "no_proxy": "127.0.0.1",
                **dict.fromkeys(("HF_HUB_OFFLINE", "HF_TOKEN")),
            }
        finally:
            server.shutdown()
