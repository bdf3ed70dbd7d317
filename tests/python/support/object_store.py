"""A real S3 server on loopback, and a relay that can watch or break the way to it.

`python object_store.py COMMAND...` runs a command against a server of its own. Without minio it
runs the command all the same, with TORCHCAIRN_TEST_S3 unset.
"""

import contextlib
import hashlib
import hmac
import http.client
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import quote

MINIO = shutil.which("minio")
ACCESS_KEY = "cairn-test-user"
SECRET_KEY = "cairn-test-secret"
REGION = "us-east-1"
BUCKET = "checkpoints"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_inherited(name):
    """Whether a variable of the caller's may reach the server and its clients."""
    foreign = ("AWS_", "MINIO_", "GOOGLE_", "HADOOP_")
    return not name.startswith(foreign) and not name.lower().endswith("_proxy")


def client_settings(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def environment_with(settings):
    return {name: value for name, value in os.environ.items() if is_inherited(name)} | settings


class Server:
    """MinIO with one empty bucket. It speaks TLS if `directory`/certs has a certificate."""

    def __init__(self, directory, host="127.0.0.1", launcher=()):
        self.directory = Path(directory)
        self.host, self.launcher = host, launcher
        self.certificate = self.directory / "certs" / "public.crt"
        self.port = free_port()
        self.endpoint = f"http{'s' * self.certificate.exists()}://{host}:{self.port}"

    def __enter__(self):
        self.start()
        self.request("PUT", "")
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        settings = {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_SITE_REGION": REGION,
            "MINIO_DOMAIN": "localhost",  # For requests to "<bucket>.localhost".
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [*self.launcher, "setpriv", "--pdeathsig", "KILL"]  # In case a test crashes.
        command += [MINIO, "server", "--quiet", "--address", f"{self.host}:{self.port}"]
        command += ["--certs-dir", self.certificate.parent, self.directory / "data"]
        log = self.directory / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                command, env=environment_with(settings), stdout=output, stderr=output
            )
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.send("GET", "/").status == 200:
                    return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"minio did not start:\n{log.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connect(self):
        if not self.certificate.exists():
            return http.client.HTTPConnection(self.host, self.port)
        context = ssl.create_default_context(cafile=self.certificate)
        return http.client.HTTPSConnection(self.host, self.port, context=context)

    def send(self, method, path, query="", body=None, connection=None, headers=None):  # noqa: PLR0917
        """One request with an AWS version 4 signature. `query` is sorted and escaped already."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = (headers or {}) | {
            "host": f"{self.host}:{self.port}",
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
            "x-amz-date": now,
        }
        headers = dict(sorted(headers.items()))
        names = ";".join(headers)
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        canonical = "\n".join([method, path, query, lines, names, "UNSIGNED-PAYLOAD"])
        scope = f"{now[:8]}/{REGION}/s3/aws4_request"
        signed = (
            f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        )
        signature = f"AWS4{SECRET_KEY}".encode()
        for part in [*scope.split("/"), signed]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, "
            f"Signature={signature.hex()}"
        )
        if connection is None:
            connection, headers["connection"] = self.connect(), "close"
        connection.request(method, f"{path}?{query}" if query else path, body, headers)
        return connection.getresponse()

    def request(self, method, key, query="", body=None):
        with self.send(method, f"/{BUCKET}/{quote(key)}", query, body) as response:
            contents = response.read()
        assert response.status < 300, contents
        return contents

    def keys(self, prefix):
        """Every object under `prefix`, directory markers included."""
        listing = self.request("GET", "", f"list-type=2&prefix={quote(prefix, safe='')}")
        return re.findall("<Key>(.*?)</Key>", listing.decode())

    def unfinished_uploads(self):
        return re.findall("<Key>(.*?)</Key>", self.request("GET", "", "uploads=").decode())


class Relay:
    """Shows `watch` all that clients send, before the server sees it.

    If `watch` returns true, the connection is cut instead. A tunnel first answers a CONNECT.
    """

    def __init__(self, server, is_tunnel=False):
        self._is_tunnel = is_tunnel
        self.watch = lambda data: False
        self._server = server
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        address = "127.0.0.1", self._server.port
        with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
            if self._is_tunnel:
                assert client.recv(1 << 16).startswith(f"CONNECT 127.0.0.1:{address[1]} ".encode())
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            replies = threading.Thread(target=self._pump, args=[server, client], daemon=True)
            replies.start()
            self._pump(client, server, self._cuts)
            replies.join()

    def _cuts(self, data):
        with self._lock:
            return self.watch(data)

    @staticmethod
    def _pump(source, sink, cuts=lambda data: False):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 18)) and not cuts(data):
                sink.sendall(data)
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def main():
    if MINIO is None:
        settings = client_settings(f"http://127.0.0.1:{free_port()}")
        return subprocess.call(sys.argv[1:], env=environment_with(settings))
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        settings = client_settings(server.endpoint) | {"TORCHCAIRN_TEST_S3": f"s3://{BUCKET}"}
        return subprocess.call(sys.argv[1:], env=environment_with(settings))


if __name__ == "__main__":
    sys.exit(main())
