"""The client sits in a network namespace that accepts no inbound connection.

Everything happens inside a fresh user namespace, so the host's network is never touched. Run as a
script, this file plays the cluster's side or the client's.
"""

import shutil
import socket
import subprocess
import sys

import pytest

CLUSTER, CLIENT, PORT, CLIENT_PORT = "10.77.0.1", "10.77.0.2", 8786, 9000


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def cluster_side():
    from distributed import LocalCluster

    command = ["unshare", "--net", sys.executable, __file__, "client"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "unshared\n"
        ip("link set lo up", f"link add cluster type veth peer name client netns {client.pid}")
        ip(f"address add {CLUSTER}/24 dev cluster", "link set cluster up")
        ip(f"address add {CLUSTER}/32 dev lo")  # the link goes with the client, before the cluster closes
        with LocalCluster(
            n_workers=2, threads_per_worker=1, host=CLUSTER, scheduler_port=PORT, dashboard_address=None
        ):
            print(client.communicate("ready\n")[0])
    sys.exit(client.returncode)


def client_side():
    print("unshared", flush=True)
    import numpy as np
    from distributed import Client

    from instep.dask import PCA, KMeans, TruncatedSVD, make_blobs

    def reaches_client():
        with socket.socket() as probe:
            probe.settimeout(0.5 if walled else 30)
            return probe.connect_ex((CLIENT, CLIENT_PORT)) == 0

    input()
    ip("link set lo up", f"address add {CLIENT}/24 dev client", "link set client up")
    with socket.create_server((CLIENT, CLIENT_PORT)), Client(f"tcp://{CLUSTER}:{PORT}", timeout=60) as client:
        walled = False
        assert all(client.run(reaches_client).values())
        # From now on only packets to the scheduler's port leave, so no handshake from outside completes.
        ip(f"rule add priority 10 ipproto tcp dport {PORT} lookup main", "rule add priority 20 blackhole")
        walled = True
        assert not any(client.run(reaches_client).values())

        data, _ = make_blobs(3000, 6, 3, n_parts=4, random_state=0, dtype="float64")
        rows = data.compute()
        for model in (KMeans(3), PCA(2), PCA(2, svd_solver="randomized"), TruncatedSVD(2)):
            result = model.set_params(random_state=0).fit_transform(data).compute()
            np.testing.assert_allclose(result, model.fit_transform(rows), atol=1e-8)
            print("fitted", type(model).__name__)


@pytest.mark.slow
def test_every_estimator_fits_though_workers_cannot_reach_the_client():
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    probe = "ip link add name left type veth peer name right && ip rule add ipproto tcp dport 1 lookup main"
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare, "sh", "-c", probe], capture_output=True).returncode
    ):
        pytest.skip("network namespaces with veth devices and routing rules are not available")
    done = subprocess.run(
        [*unshare, sys.executable, __file__, "cluster"], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("fitted") == 4


if __name__ == "__main__":
    {"cluster": cluster_side, "client": client_side}[sys.argv[1]]()
