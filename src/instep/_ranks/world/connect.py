"""Build a World: meet the other ranks, put them under a watchdog, and connect the backend."""

import json
import os
import secrets
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep._base.spelling import uses_flags
from instep._ranks.accounting.clock import PhaseClock
from instep._ranks.collectives.mpi_transport import MpiTransport
from instep._ranks.collectives.sequencer import Sequencer
from instep._ranks.collectives.transport import NEVER, TorchTransport
from instep._ranks.watchdog import sidecar
from instep._ranks.watchdog.client import WatchdogClient
from instep._ranks.watchdog.status_page import STEP, StatusPage, scratch_root
from instep._ranks.world import devices, rendezvous
from instep._ranks.world.environment import Placement
from instep._ranks.world.rendezvous import LOOPBACK, Exchange
from instep._ranks.world.threads import check_thread_limit, limited_threads, thread_budget
from instep._ranks.world.world import World


@dataclass(frozen=True)
class Request:
    """What the caller of `init` or `join` asked for. `started` is on `perf_counter`'s clock."""

    backend: str
    device: str
    threads: int | None
    stall_timeout: float
    started: float
    folder: Path | None = None


@dataclass(frozen=True)
class _Meeting:
    place: Placement
    page: StatusPage
    address: str = LOOPBACK
    store: Any = None  # None on one host, where a file beside the status page serves.


def connect(
    place: Placement, request: Request, undo: ExitStack, exchange: Exchange | None = None
) -> tuple[World, WatchdogClient | None]:
    """`undo` receives what must be released when the rank leaves. `exchange` is a foreign engine's."""
    devices.check_request(request.backend, request.device, request.threads)
    watchdog, arrived = None, time.perf_counter()
    if place.launcher == "instep":
        first = place.rank - place.local_rank
        page = StatusPage(
            Path(os.environ["INSTEP_STATUS_FOLDER"]), list(range(first, first + place.local_size))
        )
        meeting = _Meeting(place, page)
    elif place.size > 1:
        # Kept until the backend is connected, as a slower rank may still be reading from it.
        meet_through = exchange or rendezvous.find_exchange(place, request.stall_timeout)
        arrived = time.perf_counter()
        meeting = _meet(place, request, meet_through, announce=exchange is None)
        place = meeting.place
    met = time.perf_counter()
    if place.launcher == "instep" or place.size > 1:
        watchdog = WatchdogClient(meeting.page, place.rank, request.stall_timeout)
        undo.callback(watchdog.leave)

    clock = PhaseClock(
        request.started, watchdog.record if watchdog else [-1.0 * (i == STEP) for i in range(16)]
    )
    try:
        threads = (
            request.threads or int(os.environ.get("INSTEP_THREADS", 0)) or thread_budget(place.local_size)
        )
        if place.launcher != "instep" and place.local_rank == 0:
            check_thread_limit(place.local_size, threads)
        undo.enter_context(limited_threads(threads))
        backend, device = devices.choose(request.backend, request.device, place)
        calls = None
        if watchdog and place.size > 1:
            clock.book_collective("init", arrived, met, met)
            calls = Sequencer(watchdog, clock, place.size)
            undo.callback(calls.close)
            if backend != "mpi":
                import torch.distributed  # noqa: F401  Here, so that the import is booked as start-up.
            what = f"init with backend {backend} on {device.partition(':')[0]}"
            backend = calls.run("init", what, _open, calls, meeting, watchdog, backend, device, settle=True)
    except Exception as error:
        if watchdog and place.launcher != "instep":
            watchdog.fail(error)
        raise
    clock.nvtx = devices.nvtx(device)
    clock.ready()
    return World(place, threads, "gloo" if backend == "auto" else backend, device, clock, calls), watchdog


def _meet(place: Placement, request: Request, exchange: Exchange, announce: bool) -> _Meeting:
    """Find out who shares a host, and start one watchdog process on each."""
    card = {"host": rendezvous.host_identity(), "pid": os.getpid(), "token": secrets.token_hex(24)}
    cards = [json.loads(text) for text in exchange(json.dumps(card))]
    ranks = [rank for rank, theirs in enumerate(cards) if theirs["host"] == card["host"]]
    place = place._replace(local_rank=ranks.index(place.rank), local_size=len(ranks))
    folder = scratch_root() / f"instep-{cards[ranks[0]]['token'][:12]}"
    address, store, head, listener = LOOPBACK, None, None, None
    if len(ranks) < place.size:
        offer, secret = {}, cards[0]["token"]
        if place.rank == 0:
            master = rendezvous.master_address(place)
            address = rendezvous.own_address(master[0] if master else None)
            listener = socket.create_server((address, 0), backlog=4096)
            gate = socket.create_server((address, 0), backlog=4096)
            offer = {
                "address": address,
                "store": gate.getsockname()[1],
                "watchdog": listener.getsockname()[1],
            }
            store = rendezvous.serve_guarded_store(gate, secret)
        offer = json.loads(exchange(json.dumps(offer))[0])
        if place.rank:
            address = rendezvous.own_address(offer["address"])
            head = (offer["address"], offer["watchdog"])
            sidecar.check_reachable(head, place.rank, request.stall_timeout)
            store = rendezvous.reach_store(offer["address"], offer["store"], secret, NEVER)
    page = StatusPage(rendezvous.private_folder(folder), ranks)
    if place.local_rank == 0:
        settings = sidecar.SidecarSettings(
            status_folder=str(folder),
            pids=[(rank, cards[rank]["pid"]) for rank in ranks],
            size=place.size,
            token=cards[0]["token"],
            stall_timeout=request.stall_timeout,
            folder=str(request.folder) if request.folder else None,
            announce=announce,
            head=head,
            flags=uses_flags(),
        )
        sidecar.start(settings, listener)
    return _Meeting(place, page, address, store)


def _open(calls: Sequencer, meeting: _Meeting, watchdog: WatchdogClient, backend: str, device: str) -> str:
    """Connect the backend, and return its name."""
    place, address, store = meeting.place, meeting.address, meeting.store
    if backend == "mpi":
        calls.transport = MpiTransport(place.rank, place.size)
    else:
        import torch.distributed as dist

        if not calls.spans_hosts:
            store = dist.FileStore(str(meeting.page.folder / f"store-{calls.sequence}"), -1)
            store.set_timeout(NEVER)
        elif store is None:  # `instep run` over hosts, whose agents serve the store and vouch for ranks.
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.PrefixStore(
                f"instep/{calls.sequence}", dist.TCPStore(host, port, None, False, NEVER)
            )
            address = rendezvous.own_address(host)
        if device != "cpu" and backend != "gloo":
            store.set(f"gpu/{place.rank}", devices.gpu_identifier(device))
            backend = devices.choose_gpu_backend(backend, [store.get(f"gpu/{r}") for r in range(place.size)])
        calls.transport = TorchTransport(store, place.rank, place.size, address, backend == "nccl")
    watchdog.on_failure.append(calls.transport.abort)
    calls.transport.barrier()
    calls.address = address
    if calls.spans_hosts:
        calls.store, calls.host_offset = store, _host_offset(calls, meeting)
    return backend


def _host_offset(calls: Sequencer, meeting: _Meeting) -> float:
    """What to add to this host's clock to get that of rank 0's host.

    No rank leaves a reduction before all have entered it. So each round bounds the offset from both sides,
    and the middle of the tightest bounds is off by at most the time that a small reduction takes.
    """
    import numpy as np

    times = np.zeros((8, 2))
    for round_times in times:
        round_times[0] = time.perf_counter()
        calls.transport.barrier()
        round_times[1] = time.perf_counter()
    everyone = np.zeros((meeting.place.size, times.size))
    calls.transport.allgather(everyone, times.ravel())
    reference, here = everyone[0].reshape(-1, 2), everyone[meeting.page.ranks[0]].reshape(-1, 2)
    return float((reference[:, 0] - here[:, 1]).max() + (reference[:, 1] - here[:, 0]).min()) / 2
