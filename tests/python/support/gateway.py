"""An HTTP gateway on loopback, in front of the S3 server, that a test can make misbehave."""

import contextlib
import http.client
import http.server
import threading
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from object_store import BUCKET

CONDITIONS = ("if-match", "if-none-match")


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


@dataclass
class Request:
    server: object
    method: str
    target: str  # A whole URL if the client takes the gateway for a proxy.
    headers: dict
    body: bytes
    is_altered: bool = False

    @property
    def key(self):
        return unquote(urlsplit(self.target).path).removeprefix(f"/{BUCKET}").removeprefix("/")

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def changes(self):
        return self.method in {"PUT", "POST", "DELETE"}

    @property
    def is_conditional(self):
        return any(name in self.headers for name in CONDITIONS)

    def unconditional(self):
        kept = {name: value for name, value in self.headers.items() if name not in CONDITIONS}
        return replace(self, headers=kept, is_altered=self.is_conditional)

    def forward(self):
        url = urlsplit(self.target)
        with contextlib.closing(self.server.connect()) as connection:
            if self.is_altered:
                query = urlencode(sorted(self.query.items()), quote_via=quote)
                own = ("x-amz-meta", "x-amz-checksum")
                headers = {k: v for k, v in self.headers.items() if k.startswith(own)}
                reply = self.server.send(
                    self.method, url.path, query, self.body, connection, headers
                )
            else:
                target = url._replace(scheme="", netloc="").geturl()
                connection.request(self.method, target, self.body, self.headers)
                reply = connection.getresponse()
            return Reply(reply.status, reply.read(), {k.lower(): v for k, v in reply.getheaders()})


class Gateway:
    """Answers each request with `rule(request)`, or hangs up if that is None."""

    def __init__(self, server):
        self.rule = Request.forward
        self.requests = []
        gateway = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers.get("content-length", 0)))
                request = Request(server, self.command, self.path, headers, body)
                gateway.requests.append(replace(request, body=b""))
                if (reply := gateway.rule(request)) is None:
                    self.close_connection = True
                    return
                self.send_response_only(reply.status)
                is_head = self.command == "HEAD"
                length = {} if is_head else {"content-length": len(reply.body)}
                for name, value in (reply.headers | length).items():
                    if name not in {"transfer-encoding", "connection"}:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if is_head else reply.body)

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer  # noqa: N815

        class Listener(http.server.ThreadingHTTPServer):
            request_queue_size = 64

        self._listener = Listener(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._listener.shutdown()
        self._listener.server_close()

    def count(self, work):
        before = len(self.requests)
        work()
        return len(self.requests) - before
