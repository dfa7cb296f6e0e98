"""SeaweedFS on loopback, and a proxy before it that fails as S3 does under load."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.s3_server import KEY, SECRET

WEED = shutil.which("weed") or shutil.which(Path(sys.prefix, "seaweedfs/bin/weed"))


@contextmanager
def seaweedfs(folder):
    """Yields its port."""
    if not WEED:
        pytest.skip(
            "SeaweedFS is not installed: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
        )
    parts = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as held:
        ports = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in parts
        }
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    settings = ports | {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    settings |= {"s3": "true", "s3.config": "users.json", "s3.port.iceberg": 0, "master.peers": "none"}
    settings |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    settings |= {"master.volumeSizeLimitMB": 64, "volume.max": 32, "volume.minFreeSpace": 0}
    command = [WEED, "-logtostderr=true", "server", *(f"-{name}={value}" for name, value in settings.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.1)
            assert server.poll() is None, (folder / "log").read_text()
            yield ports["s3.port"]
        finally:
            server.kill()


class FaultyProxy(ThreadingHTTPServer):
    """`faults` holds (method, text in the URL, fault). Each spoils the first request that it fits."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.faults, self.requests = port, [], []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def fault_for(self, request):
        with self.lock:
            self.requests.append((request.command, request.path, request.headers))
            for place, (method, text, _) in enumerate(self.faults):
                if method == request.command and text in request.path:
                    return self.faults.pop(place)[2]
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault_for(self)
        if fault == "silence":
            self.close_connection = not self.rfile.read(1)  # until the client gives up
            return None
        if fault == "slow down":
            return self.refuse(503, "SlowDown")
        server = http.client.HTTPConnection("127.0.0.1", self.server.port)
        server.request(
            self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
        )
        response = server.getresponse()
        content = response.read()
        server.close()
        if fault == "lose the answer":
            return self.refuse(500, "InternalError")
        headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        self.answer(response.status, {"Content-Length": len(content)} | headers)
        self.wfile.write(content[: {"cut": len(content) // 3, "no body": 0}.get(fault)])
        self.close_connection = fault is not None
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = pass_on

    def refuse(self, status, code):
        content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.answer(status, {"Content-Length": len(content)})
        self.wfile.write(content * (self.command != "HEAD"))

    def answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
