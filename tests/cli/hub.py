"""A model hub on loopback, with one model, that can fail in the ways of a network."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "acme/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit = "a" * 40
        self.next_commit = None  # is pushed once a file has been fetched
        self.status = 200  # of every answer
        self.stalls_at = None  # a GET whose path holds this is never answered
        self.stalled = threading.Event()
        self.closed = threading.Event()
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }

    def close(self):
        """From now on, connections are refused."""
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if self.command == "GET" and hub.stalls_at and hub.stalls_at in path:
            hub.stalled.set()
            hub.closed.wait()
        elif hub.status != 200:
            self._answer(hub.status, b"")
        elif f"/{MODEL}/" not in f"{path}/":
            self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            hub.commit = hub.next_commit or hub.commit
            commit, name = path.partition("/resolve/")[2].split("/", 1)
            self._answer(200, hub.files[name], {"X-Repo-Commit": commit, "ETag": _digest(hub.files[name])})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in hub.files.items()
            ]
            self._answer(200, json.dumps(listing).encode())
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            self._answer(200, json.dumps({"id": MODEL, "sha": hub.commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _answer(self, status, body, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha256(data).hexdigest()


@contextmanager
def run_hub(folder, home):
    hub = Hub(folder, home)
    thread = threading.Thread(target=hub.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield hub
    finally:
        hub.close()
        thread.join()
