"""A real S3-compatible server on loopback. Use it with `from tests.s3_server import s3_server`."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec

import pytest

KEY, SECRET, REGION = "testing", "testing", "us-east-1"


@dataclass(frozen=True)
class S3Server:
    endpoint: str

    @property
    def storage_options(self):
        """Arguments for s3fs. Everything is explicit, so no client looks elsewhere for credentials."""
        return {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": self.endpoint,
            "client_kwargs": {"region_name": REGION},
        }

    @property
    def environment(self):
        """The same settings as variables, for a child process or `monkeypatch.setenv`."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def filesystem(self):
        import s3fs

        return s3fs.S3FileSystem(skip_instance_cache=True, **self.storage_options)

    def bucket(self, name):
        """Make a bucket and give its URL."""
        self.filesystem().call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The running server. This process's AWS variables point at it from here on."""
    if not (find_spec("moto") and find_spec("s3fs")):
        pytest.skip("moto[server] and s3fs are needed")
    log = tmp_path_factory.mktemp("s3") / "server.log"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
        )
    try:
        server = S3Server(_announced_endpoint(process, log))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            yield server
    finally:
        process.kill()
        process.wait()


def _announced_endpoint(process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"Running on (http://127\.0\.0\.1:\d+)", log.read_text()):
            return found[1]
        time.sleep(0.1)
    pytest.fail(f"the S3 server did not start:\n{log.read_text()}")
