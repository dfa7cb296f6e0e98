"""The driver sits in a network namespace that accepts no inbound connection but Spark's own two.

Spark's executors cannot work without those. Everything happens inside a fresh user namespace, so the host's
network is never touched. Run as a module, this file plays the cluster's side or the driver's.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.spark.samples import frame_of, regression
from tests.spark.sessions import QUICK_JAVA, environment, session

CLUSTER, DRIVER = "10.78.0.1", "10.78.0.2"
MASTER_PORT, DRIVER_PORT, BLOCK_PORT, OTHER_PORT = 7077, 7078, 7079, 9000
THIS = [sys.executable, "-m", "tests.spark.test_firewall"]


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def cluster_side(folder):
    command = ["unshare", "--net", *THIS, "driver", folder]
    driver = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert driver.stdout.readline() == "unshared\n"
    ip("link set lo up", f"link add cluster type veth peer name driver netns {driver.pid}")
    ip(f"address add {CLUSTER}/24 dev cluster", "link set cluster up")
    variables = os.environ | environment(folder / "cluster", CLUSTER)
    variables |= {"SPARK_DAEMON_MEMORY": "500m", "SPARK_DAEMON_JAVA_OPTS": QUICK_JAVA}
    variables["SPARK_LOCAL_DIRS"] = str(folder / "cluster/local")
    launcher = [folder / "cluster/home/bin/spark-class"]
    with ExitStack() as undo:
        for arguments in (
            f"master.Master --host {CLUSTER} --port {MASTER_PORT}",
            f"worker.Worker --host {CLUSTER} --cores 2 --memory 1g spark://{CLUSTER}:{MASTER_PORT}",
        ):
            words = f"org.apache.spark.deploy.{arguments}".split()
            daemon = undo.enter_context(
                subprocess.Popen([*launcher, *words], env=variables, stdout=sys.stderr)
            )
            undo.callback(daemon.terminate)
            while not accepts(CLUSTER, MASTER_PORT, 1):
                assert daemon.poll() is None
                time.sleep(0.2)
        print(driver.communicate("ready\n")[0])
    sys.exit(driver.returncode)


def accepts(host, port, seconds):
    with socket.socket() as probe:
        probe.settimeout(seconds)
        return probe.connect_ex((host, port)) == 0


def driver_side(folder):
    print("unshared", flush=True)
    import keras
    import torch

    import instep.spark

    input()
    ip("link set lo up", f"address add {DRIVER}/24 dev driver", "link set driver up")
    ports = {"spark.driver.port": str(DRIVER_PORT), "spark.blockManager.port": str(BLOCK_PORT)}
    with (
        socket.create_server((DRIVER, OTHER_PORT)),
        session(f"spark://{CLUSTER}:{MASTER_PORT}", folder / "driver", DRIVER, **ports) as spark,
    ):
        assert instep.spark.run(accepts, (DRIVER, OTHER_PORT, 30), num_proc=2) == [True, True]
        # From now on only packets of Spark's own connections leave, so no other handshake completes.
        for port in (
            f"dport {MASTER_PORT}",
            f"dport {BLOCK_PORT}",
            f"sport {DRIVER_PORT}",
            f"sport {BLOCK_PORT}",
        ):
            ip(f"rule add priority 10 ipproto tcp {port} lookup main")
        ip("rule add priority 20 blackhole")
        assert instep.spark.run(accepts, (DRIVER, OTHER_PORT, 0.5), num_proc=2) == [False, False]

        x, y = regression()
        rows, net = frame_of(spark, x=x, y=y), torch.nn.Linear(3, 1)
        shared = {"num_proc": 2, "feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "epochs": 3}
        for estimator in (
            instep.spark.TorchEstimator(
                model=net, optimizer=torch.optim.SGD(net.parameters(), 0.05), loss=torch.nn.MSELoss()
            ),
            instep.spark.KerasEstimator(
                model=keras.Sequential([keras.layers.Dense(1)]),
                optimizer=keras.optimizers.SGD(0.05),
                loss="mse",
            ),
        ):
            predicted = estimator.setParams(**shared).fit(rows).transform(rows)
            assert predicted.selectExpr("avg(abs(y - y__output))").first()[0] < 0.2
            print("fitted", type(estimator).__name__)


@pytest.mark.slow
def test_both_estimators_fit_though_executors_reach_only_sparks_ports_on_the_driver(sessions, tmp_path):
    # A namespace for process numbers too, so that nothing outlives the test.
    unshare = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    probe = "ip link add name left type veth peer name right && ip rule add ipproto tcp dport 1 lookup main"
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare, "sh", "-c", probe], capture_output=True).returncode
    ):
        pytest.skip("network namespaces with veth devices and routing rules are not available")
    sessions.close()
    command, root = [*unshare, *THIS, "cluster", tmp_path], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-5000:]
    assert done.stdout.count("fitted") == 2


if __name__ == "__main__":
    {"cluster": cluster_side, "driver": driver_side}[sys.argv[1]](Path(sys.argv[2]))
