"""One run of a job, from starting its ranks until the last is gone."""

import logging
import os
import secrets
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, listing
from instep._base.host.signals import catching
from instep._base.spelling import setting
from instep._ranks.launch.forked import RESULT_STREAM
from instep._ranks.launch.output import Output
from instep._ranks.watchdog import failure
from instep._ranks.watchdog.client import as_error
from instep._ranks.watchdog.judge import Verdict
from instep._ranks.watchdog.link import Link, Message
from instep._ranks.watchdog.supervisor import Supervisor

logger = logging.getLogger(__name__)
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_STOP = 5.0  # For ranks that have not said that they are saving their work.
_SECONDS_TO_NOTICE = 30.0
_SECONDS_TO_IMPORT = 120.0  # Beyond the stall timeout: torch can take minutes on a cold shared file system.


class Attempt:
    def __init__(
        self, ranks_of: Mapping[Link, Sequence[int]], stall_timeout: float, folder: Path, output: Output
    ) -> None:
        links, size = list(ranks_of), sum(map(len, ranks_of.values()))
        self._ranks_of, self._noticed = ranks_of, False
        self._supervisor = Supervisor(links, size, stall_timeout, self._hear)
        self._links, self._stall_timeout, self._folder, self._output = links, stall_timeout, folder, output
        self._results: dict[int, bytearray] = {}
        self._master: Message | None = None
        self._started: dict[Link, Message] = {}
        self.unanswered: set[Link] = (
            set()
        )  # Agents that may yet speak of this attempt, and so spoil the next.
        self.ordered_start = False  # From then on, some rank may have done some of the job's work.
        self._signals: list[int] = []
        self._stacks_wanted = False

    def run(
        self, job: bytes, began: float, environment: dict[str, str], **order: Any
    ) -> dict[int, bytearray]:
        """Each rank's pickled result. Raises the first failure, once no process of the job is left."""
        spans_hosts = len(self._links) > 1
        order["secret"] = secrets.token_hex(16) if spans_hosts else None
        self.unanswered.add(self._links[0])
        self._links[0].send("listen", name=self._links[0].name, secret=order["secret"])
        while self._master is None:
            self._supervisor.listen(0.5)
            self._check_agents(self._links[:1])
        environment |= {"MASTER_ADDR": self._master["address"], "MASTER_PORT": str(self._master["port"])}
        # The ranks have process groups of their own, so the terminal's signals come only here.
        with catching((*_STOPS, signal.SIGUSR1, signal.SIGQUIT), self._note_signal):
            try:
                self.ordered_start = True
                order["size"] = len(self._supervisor.statuses)
                for number, (link, ranks) in enumerate(self._ranks_of.items()):
                    order["environment"] = environment | {"GROUP_RANK": str(number)}
                    self.unanswered.add(link)
                    link.send("start", job, ranks=ranks, age=time.perf_counter() - began, **order)
                report = self._watch()
            finally:
                self._end(local=not spans_hosts and self._links[0].name == "")
        if report:
            raise as_error(report)
        interrupted = [
            status.error["text"]
            for status in self._supervisor.statuses
            if status.interrupted and status.error
        ]
        if self._signals or interrupted:
            raise KeyboardInterrupt(*interrupted[:1])
        return self._results

    def _watch(self) -> dict[str, Any] | None:
        supervisor, stopping_since = self._supervisor, None
        while True:
            supervisor.listen(0.1 if stopping_since else 0.3)
            statuses = supervisor.statuses
            if len(self._started) < len(self._links):
                self._check_agents([link for link in self._links if link not in self._started])
                if self._signals:
                    return None
                continue
            verdict = supervisor.verdict()
            if self._signals and stopping_since is None:
                stopping_since = time.monotonic()
                supervisor.tell(
                    "signal", number=signal.SIGINT if self._signals[0] == signal.SIGINT else signal.SIGTERM
                )
            if stopping_since is not None:
                saving = any(status.handling_stop and not status.gone for status in statuses)
                waited = time.monotonic() - stopping_since
                patience = max(self._stall_timeout, 30.0) if saving else _SECONDS_TO_STOP
                if (
                    self._signals.count(signal.SIGINT) > 1
                    or waited > patience
                    or (verdict and verdict.kind == "stall")
                ):
                    return None
                # A rank that died of the signal itself leaves the others waiting for nothing.
                if verdict and any(status.waiting for status in statuses):
                    return self._explain(verdict) if verdict.cause in ("raised", "input") else None
            elif verdict:
                return self._explain(verdict)
            if all(status.ended is not None for status in statuses):
                if stopping_since is not None and verdict and verdict.cause in ("raised", "input"):
                    return self._explain(verdict)
                if stopping_since is not None or all(s.exit_code == 0 or s.interrupted for s in statuses):
                    return None
            for notice in supervisor.take_notices():
                logger.warning("%s", notice)
            if self._stacks_wanted:
                self._stacks_wanted = False
                for rank, stack in sorted(supervisor.stacks(range(len(statuses))).items()):
                    logger.warning("Stack of rank %d:\n%s", rank, stack.rstrip() or "It did not answer.")
                    self._output.note(rank, stack)

    def _explain(self, verdict: Verdict) -> dict[str, Any]:
        if verdict.cause == "status":
            self._supervisor.listen(0.05)
            last_words = "".join(f"\n  {line}" for line in self._output.last_errors[verdict.ranks[0]])
            verdict = replace(verdict, headline=verdict.headline + last_words)
        report = self._supervisor.explain(verdict, self._folder / "logs")
        failure.save(report, self._folder)
        if self._supervisor.run_logs:
            failure.save(report, Path(self._supervisor.run_logs).parent)
        for rank in verdict.ranks if not verdict.error else []:
            self._output.note(rank, f"instep: {verdict.headline}\n{report['stacks'].get(str(rank), '')}")
        return report

    def _end(self, local: bool) -> None:
        self._supervisor.tell("end")
        deadline = time.monotonic() + (5.0 if local else 3.0)
        with suppress(InputError):
            while any(link.open for link in self.unanswered) and time.monotonic() < deadline:
                self._supervisor.listen(0.05)
        self._output.flush()
        if local and self.unanswered:  # The host agent itself was killed or is stuck.
            for started in self._started.values():
                shutil.rmtree(started["status_folder"], ignore_errors=True)
                for pid in started["pids"]:
                    with suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)

    def _hear(self, link: Link, message: Message) -> None:
        match message["kind"]:
            case "output" if message["stream"] == RESULT_STREAM:
                self._results.setdefault(message["rank"], bytearray()).extend(message["data"])
            case "output":
                self._output.take(message["rank"], message["stream"], message["data"])
            case "listening":
                self._master = message
                self.unanswered.discard(link)
            case "started":
                self._started[link] = message
                self._supervisor.expect(link, self._ranks_of[link])
            case "ended":
                self.unanswered.discard(link)
            case "refused":
                raise InputError(message["text"])

    def _check_agents(self, silent: list[Link]) -> None:
        """No rank exists yet for the watchdog to judge, so the wait for the host agents has its own limit."""
        for link in silent:
            if not link.open:
                raise HostAgentLost(link)
        waited = self._supervisor.now
        hosts = listing(link.name or "this host" for link in silent)
        if waited > self._stall_timeout + _SECONDS_TO_IMPORT:
            headline = f"no rank has started on {hosts} after {waited:.0f} s."
            advice = (
                "Check its login scripts, and the file system that Python's packages are on. "
                f"If start-up is meant to be slow, raise {setting('stall_timeout')}."
            )
            ranks = [rank for link in silent for rank in self._ranks_of[link]]
            report = failure.describe(Verdict("stall", "host", ranks, headline, advice=advice), {}, None)
            failure.save(report, self._folder)
            raise as_error(report)
        if waited > _SECONDS_TO_NOTICE and not self._noticed:
            self._noticed = True
            logger.warning("Still waiting for ranks to start on %s.", hosts)

    def _note_signal(self, number: int, _: object) -> None:
        if number in _STOPS:
            self._signals.append(number)
        else:
            self._stacks_wanted = True


class HostAgentLost(Exception):
    """A host's agent ended before it had started any rank."""
