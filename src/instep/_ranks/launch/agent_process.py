"""The launcher's end of a host agent: start it, here or through a remote shell, and dismiss it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from instep._base.errors import InputError, RankError
from instep._ranks.launch.hosts import SSH, Host, remote_command
from instep._ranks.watchdog.link import Link, python_command

_OUTER_JOB = ("INSTEP_RANK", "INSTEP_TRACE", "INSTEP_THREADS")


class AgentProcess:
    """`state` names the host's folder for what outlasts a restart. `alone`: the job has no other host."""

    def __init__(self, host: Host, remote_shell: str | None, state: str, *, alone: bool) -> None:
        self.host, self.state = host, state
        command = python_command("instep._ranks.launch.host_agent")
        self._local = host.is_local and not (remote_shell and host.name != "localhost")
        if not self._local:
            command = remote_command(remote_shell or SSH, host.name, command)
        (their_input, to_agent), (from_agent, their_output) = os.pipe(), os.pipe()
        self.link = Link(from_agent, to_agent, "" if self._local and alone else host.name)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  `dismiss` closes it.
        try:
            self.process = subprocess.Popen(
                command,
                stdin=their_input,
                stdout=their_output,
                stderr=self._errors,
                env={name: value for name, value in os.environ.items() if name not in _OUTER_JOB},
                process_group=0,
            )
        except OSError as error:
            self.link.close()
            self._errors.close()
            raise InputError(f"{command[0]} cannot be run to reach {host.name}: {error.strerror}.") from error
        finally:
            os.close(their_input)
            os.close(their_output)

    def explain_loss(self) -> InputError | RankError:
        """For an agent that ended before it had started any rank."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self._errors.seek(0)
        said = " ".join(self._errors.read().decode(errors="replace").strip().splitlines()[-3:])
        said = said or f"exit status {self.process.returncode}"
        if not self.link.name:
            return RankError(f"the process that starts the ranks ended early: {said}")
        return InputError(
            f"No rank can be started on {self.link.name}: {said}\nThe host must be reachable without a "
            f"password, and have {sys.executable} with instep installed."
        )

    @staticmethod
    def dismiss(agents: Iterable["AgentProcess"]) -> None:
        agents = list(agents)
        for agent in agents:
            agent.link.close()
            agent._errors.close()
            if not agent.link.name:  # It has no ranks now, and may be deep in an import.
                agent.process.kill()
        deadline = time.monotonic() + 1.0
        for agent in agents:
            try:
                agent.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                agent.process.kill()
                agent.process.wait()
            if agent._local:
                shutil.rmtree(Path(tempfile.gettempdir(), agent.state), ignore_errors=True)
