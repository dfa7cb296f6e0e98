"""S3 as it is under load, with a real server behind the faults."""

import json
import os
import secrets
import sys
from pathlib import Path

import numpy as np
import pytest

from instep._base.urls import locate
from instep._cli.main import main
from instep._storage.emulation.prefetch import Prefetcher
from instep._storage.emulation.shards import ShardFolder
from instep._storage.stores import s3, s3_client
from instep._storage.stores.reader import Reader
from tests.s3_server import S3Server
from tests.storage import small
from tests.storage.s3_faults import FaultyProxy, seaweedfs

pytestmark = pytest.mark.slow
SIZE = 6 * 2**20
DATA = np.random.default_rng(0).bytes(SIZE)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with (
        seaweedfs(tmp_path_factory.mktemp("weed")) as port,
        FaultyProxy(port) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in S3Server(proxy.endpoint).environment.items():
            patch.setenv(name, value)
        s3_client.client(60.0).api.create_bucket(Bucket="faults")
        yield proxy


@pytest.fixture
def proxy(running, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.2)
    monkeypatch.setattr(s3, "_PART_BYTES", 5 * 2**20)
    running.faults.clear()
    running.requests.clear()
    return running


@pytest.fixture
def store(proxy):
    return s3.S3Store("faults", secrets.token_hex(4))


def write(store, name, size=SIZE):
    store.write(name, (memoryview(DATA)[at : min(size, at + 2**20)] for at in range(0, size, 2**20)))


def read(store, name):
    with Reader(store).open(name) as source:
        return source.read(0, source.size)


def open_uploads(store):
    return [each["Key"] for each in store._list("list_multipart_uploads", "Uploads", "")]


@pytest.mark.parametrize("faults", [["cut"] * 4, ["slow down"] * 5, ["cut", "slow down", "cut"], ["silence"]])
def test_a_read_goes_on(proxy, faults):
    store = s3.S3Store("faults", secrets.token_hex(4), stall_timeout=4)
    write(store, "a")
    proxy.faults += [("GET", "/a", fault) for fault in faults]
    assert read(store, "a") == DATA
    assert not proxy.faults


def test_an_object_that_changes_under_a_broken_read_is_not_spliced(proxy, store):
    write(store, "a", 2**21)
    proxy.faults.append(("GET", "/a", "cut"))
    with Reader(store).open("a") as source:
        store.remove("a")
        write(store, "a", 2**21 + 1)
        with pytest.raises(OSError, match="replaced while"):
            source.read(0, source.size)


@pytest.mark.parametrize(
    ("fault", "message"), [("slow down", "raise AWS_MAX_ATTEMPTS"), ("no body", "broke off 2 times")]
)
def test_the_users_count_of_attempts_holds(proxy, store, monkeypatch, fault, message):
    write(store, "a", 10_000)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    proxy.faults += [("GET", "/a", fault)] * 5
    with pytest.raises(OSError, match=message):
        read(store, "a")
    assert len(proxy.faults) == 3


def test_retries_count_as_progress(proxy):
    workload = small.workload(f"s3://faults/{secrets.token_hex(4)}", num_files_train=1, read_threads=1)
    store, names = small.generate(workload)
    proxy.faults += [("GET", "/img", "slow down")] * 9
    seen = []
    work = iter([(0, range(1))])
    options = {"on_progress": lambda: seen.append(store.retries), "patience": 60}
    with Prefetcher(workload, names, [Reader(store)], work, **options) as prefetcher:
        prefetcher.take(1)
    assert len(set(seen)) > 1 and not proxy.faults


@pytest.mark.parametrize(("size", "request_"), [(1000, ("PUT", "/a")), (len(DATA), ("POST", "uploadId"))])
def test_a_write_that_was_stored_and_answered_500_is_done(proxy, store, size, request_):
    proxy.faults.append((*request_, "lose the answer"))
    write(store, "a", size)
    assert not proxy.faults and read(store, "a") == DATA[:size]
    with pytest.raises(FileExistsError):
        write(store, "a", size - 1)
    assert read(store, "a") == DATA[:size] and not open_uploads(store)


@pytest.mark.parametrize("keep", [False, True])
def test_uploads_of_killed_ranks_are_aborted_and_no_others(store, keep):
    checkpoints = ShardFolder(store, keep)
    for name in (checkpoints.name(1, 0), checkpoints.name(1, 1), "mine"):
        s3_client.client(60.0).api.create_multipart_upload(**store._place(name))
    checkpoints.clear()
    assert open_uploads(store) == [store._place("mine")["Key"]]


def test_aws_region_wins_as_in_awss_other_tools(proxy, store, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    list(store.names("train"))
    assert "/eu-north-1/s3/" in proxy.requests[-1][2]["Authorization"]
    for options, region in [
        ({}, "eu-north-1"),
        ({"client_kwargs": {"region_name": "us-west-2"}}, "us-west-2"),
    ]:
        filesystem, path = locate("s3://faults", skip_instance_cache=True, **options)  # as the loader does
        filesystem.ls(path)
        assert f"/{region}/s3/" in proxy.requests[-1][2]["Authorization"]


def test_datagen_and_a_run_outlive_faults(proxy, tmp_path, capsys):
    flags = ["-n", "1", *small.flags(f"s3://faults/{secrets.token_hex(4)}", record_length=300_000)]
    proxy.faults.append(("PUT", "/img_1", "lose the answer"))
    assert main(["storage", "datagen", *flags]) == 0
    assert "Wrote 4 files" in capsys.readouterr().out
    proxy.faults += [("GET", "/img_2", fault) for fault in ("slow down", "cut")]
    assert main(["storage", "run", "--json", "-r", str(tmp_path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["samples_read"] == [4] and not proxy.faults


def test_other_hosts_get_the_settings_and_no_credential(tmp_path, monkeypatch):
    settings = ["AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_PROFILE", "AWS_CA_BUNDLE", "AWS_MAX_ATTEMPTS"]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in [*settings, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]:
        monkeypatch.setenv(name, "1")
    login = tmp_path / "login"  # As ssh does, it starts with none of the caller's variables.
    login.write_text(
        f'#!/bin/sh\nshift\nexec env -i PYTHONPATH="{os.pathsep.join(sys.path)}" /bin/sh -c "$*"\n'
    )
    login.chmod(0o700)
    assert (
        main(["run", "-H", "127.0.0.1", "--remote-shell", str(login), "--out", str(tmp_path), "--", "env"])
        == 0
    )
    lines = Path(tmp_path, "logs/rank-0.log").read_text().splitlines()
    assert {line.partition("=")[0] for line in lines if line.startswith("AWS_")} == set(settings)
