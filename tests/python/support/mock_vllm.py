"""A server that answers as vLLM does to an update. tests/serving has real ones."""

import contextlib
import http.server
import json
import threading
import time

ANSWER = {"is_paused": False, "weight_version": "0", "results": [{"done": True, "error": None}]}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.heard.append(endpoint := self.path.partition("?")[0])
        if endpoint == self.server.stalls_at:
            time.sleep(2)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(ANSWER).encode())

    do_GET = do_POST  # noqa: N815


@contextlib.contextmanager
def mock_server(*, starts_after=0, stalls_at=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.heard, server.stalls_at = [], stalls_at

    def serve():
        time.sleep(starts_after)
        server.server_activate()
        server.serve_forever(0.01)

    with server:
        server.server_bind()
        if not starts_after:
            server.server_activate()
        threading.Thread(target=serve).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.heard
        finally:
            server.shutdown()
