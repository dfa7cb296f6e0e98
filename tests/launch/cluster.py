"""Two hosts made of namespaces, each with its own network, name and clock, and joined by one cable."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.launch.processes import eventually

ADDRESSES = {"alpha": "10.231.0.1", "beta": "10.231.0.2"}


class Cluster:
    def __init__(self, folder, undo):
        self.folder, self._undo, self._pids = folder, undo, {}
        known = {"localhost": "127.0.0.1", **ADDRESSES}
        (folder / "hosts").write_text("".join(f"{a} {n}\n::ffff:{a} {n}.mapped\n" for n, a in known.items()))
        for index, name in enumerate(ADDRESSES):
            setup = (
                f"hostname {name} && mount --bind {folder}/hosts /etc/hosts && ip link set lo up && echo $$"
            )
            spaces = ["--net", "--uts", "--mount", "--time", f"--monotonic={1000 * index}", "--fork"]
            holder = undo.enter_context(
                subprocess.Popen(
                    ["unshare", *spaces, "sh", "-c", f"{setup} && exec cat"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            )
            self._pids[name] = holder.stdout.readline().decode().strip()
            if not self._pids[name]:
                pytest.skip("this user may not make network namespaces")
        self.run(
            "alpha",
            "ip",
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            self._pids["beta"],
        )
        for name, address in ADDRESSES.items():
            self.run(name, "sh", "-c", f"ip address add {address}/24 dev cable && ip link set cable up")
            (folder / name).write_text(f'#!/bin/sh\nexec {" ".join(self.on(name))} "$@"\n')
            (folder / name).chmod(0o755)
        self.remote_shell = f"{folder}/{{host}}"

    def on(self, name):
        return ["nsenter", f"--target={self._pids[name]}", "--net", "--uts", "--mount", "--time", "--wd=."]

    def run(self, name, *command):
        return subprocess.run(
            [*self.on(name), *map(str, command)], check=True, capture_output=True, text=True
        ).stdout

    def serve(self, name, *command):
        log = self._undo.enter_context((self.folder / "servers.log").open("a"))
        server = subprocess.Popen([*self.on(name), *map(str, command)], stdout=log, stderr=log)
        self._undo.callback(server.wait)
        self._undo.callback(server.kill)

    def start_ssh(self):
        """sshd on beta, with keys made for this test. Returns the client's command."""
        need("ssh", "ssh-keygen", "sshd")
        key = self.folder / "key"
        self.run("beta", "ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key)
        self.run("beta", "sh", "-c", "mount -t tmpfs none /run && mkdir /run/sshd")
        options = [f"-oAuthorizedKeysFile={key}.pub", "-oStrictModes=no", "-oPidFile=none", "-oUsePAM=yes"]
        self.serve("beta", shutil.which("sshd"), "-De", "-f/dev/null", f"-h{key}", *options)
        assert eventually(lambda: ":22 " in self.run("beta", "ss", "-ltn"))
        (self.folder / "known").write_text(f"beta {key.with_suffix('.pub').read_text()}")
        known = f"-oUserKnownHostsFile={self.folder}/known"
        return f"ssh -F/dev/null -i {key} -oIdentitiesOnly=yes -oBatchMode=yes {known}"

    def start_slurm(self):
        """A controller on alpha, and a node on each host. Returns the configuration file."""
        need("munged", "slurmctld", "slurmd", "srun", "sbatch")
        folder, config = self.folder, self.folder / "slurm.conf"
        (folder / "munge.key").write_bytes(b"a key for this test alone, 32 bytes or more")
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.serve("alpha", "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        settings = f"""ClusterName=test SlurmctldHost=alpha SlurmUser=root AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/ctld.pid SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            SelectType=select/cons_tres SlurmdParameters=config_overrides ReturnToService=2 MailProg=/bin/true
            SchedulerParameters=batch_sched_delay=0,sched_interval=1"""
        nodes = ["NodeName=alpha,beta CPUs=32", "PartitionName=all Nodes=ALL Default=YES"]
        config.write_text("\n".join([*settings.split(), *nodes, ""]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        assert eventually((folder / "munge").exists)
        self.serve("alpha", "slurmctld", "-D", "-f", config)
        for name in ADDRESSES:
            self.serve(name, "slurmd", "-D", "-f", config)

        def idle():
            command = [*self.on("alpha"), "env", f"SLURM_CONF={config}", "sinfo", "-hNo", "%t"]
            return subprocess.run(command, capture_output=True, text=True).stdout.split() == ["idle"] * 2

        if not eventually(idle, 30):
            pytest.skip(f"Slurm does not start here: {(folder / 'servers.log').read_text()[-1500:]}")
        return config


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@contextmanager
def two_hosts(folder):
    need("ip", "unshare", "nsenter")
    with ExitStack() as undo:
        yield Cluster(folder, undo)
