"""A reverse proxy that strips its prefix, of which the server knows nothing."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/team/llm"


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            code, body = self.server.upstream.get(self.path.removeprefix(PREFIX))
        except OSError:
            code, body = 502, b"<h1>Bad gateway</h1>"
        self.send_response(code)
        self.send_header("Content-Type", "text/html" if body.startswith(b"<") else "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_proxy(upstream):
    """Its `upstream` may be changed while it runs."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.upstream, proxy.url = upstream, f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
