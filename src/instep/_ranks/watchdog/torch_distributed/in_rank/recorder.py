"""Note each torch.distributed call of this rank, before a byte of it is sent.

Every collective passes through a `c10d` operator of torch's dispatcher, also when DistributedDataParallel or
FSDP issues it from C++, so a kernel on those operators sees them all, on any backend. A kernel in Python
costs over 100 µs, which on a CPU is the step's own time. So with gloo, the two operators that a data-parallel
step uses get none: their methods are wrapped, and calls from C++ are left to the flight recorder.
"""

from __future__ import annotations

import atexit
import functools
import importlib.util
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import call_log, flight_record
from .call_log import ACTIVITY, ANY_SOURCE, BEATS, COUNTS, GAVE_UP, GENERATION, INSIDE, ISSUED, CallLog
from .flight_record import FlightRecord
from .frames import is_working, place, users_frame

# Each operator's name in torch.distributed, and the argument whose size must be the same on every rank.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather_into_tensor", 0),
    "allgather_coalesced_": ("all_gather_coalesced", 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all_single", None),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("monitored_barrier", None),
    "send": ("send", None),
    "recv_": ("recv", None),
    "recv_any_source_": (ANY_SOURCE, None),
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_METHODS = {"allreduce_": "allreduce", "broadcast_": "broadcast"}
_C10D = "torch.distributed.distributed_c10d"
_BEAT_SECONDS, _PARTING_SECONDS = 0.25, 0.05
_MOST_CACHED = 4096


def install(folder: str, rank: int, size: int) -> Callable[[], None]:
    """Record once the script has imported torch. Call the result on catching an error that ends it."""
    recorders: list[Recorder] = []
    if size > 1:
        _after_import(_C10D, lambda c10d: recorders.append(Recorder(CallLog(folder, rank), rank, size, c10d)))
    return lambda: recorders[0].last_words() if recorders else None


class Recorder:
    def __init__(self, log: CallLog, rank: int, size: int, c10d: Any) -> None:
        self._log, self._rank, self._size, self._c10d = log, rank, size, c10d
        self._entries: dict[tuple[Any, ...], tuple[int, bytes] | None] = {}
        self._main, self._pid = threading.main_thread().ident or 0, os.getpid()
        self._library: Any = None
        self._flight: FlightRecord | None = None
        self._methods = {method: vars(c10d.ProcessGroup)[method] for method in _METHODS.values()}
        self._recording = self._connecting = self._on_device = False
        os.register_at_fork(after_in_child=lambda: vars(self).update(_recording=False, _flight=None))
        watches = {"init_process_group": self._init, "new_group": self._new_group}
        for name, watch in {**watches, "destroy_process_group": self._destroy}.items():
            wrapper = _wrap(getattr(c10d, name), watch)
            for module in (c10d, sys.modules["torch.distributed"]):
                if hasattr(module, name):
                    setattr(module, name, wrapper)
        atexit.register(self._leave)
        if hasattr(time, "pthread_getcpuclockid"):
            threading.Thread(target=self._beat, name="instep-torch-heartbeat", daemon=True).start()

    def last_words(self) -> None:
        self._catch_up(describe=True, finished=True)

    def _init(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if self._c10d.is_initialized() or os.getpid() != self._pid:
            return call()
        self._recording, self._flight, log = False, None, self._log
        size = arguments.get("world_size", -1)
        size = os.environ.get("WORLD_SIZE") if size == -1 else size
        if str(size) != str(self._size) or arguments.get("backend") == "fake":
            return call()
        channel = log.channel("init_process_group", list(range(self._size)))
        log.fields[COUNTS + channel] = 0  # The script may be trying again.
        result = self._connect(call, channel, "init_process_group")
        log.fields[GENERATION] += 1
        self._entries.clear()
        self._recording = (self._c10d.get_rank(), self._c10d.get_world_size()) == (self._rank, self._size)
        if not self._recording:
            log.fields[GAVE_UP] = 1
            return result
        if flight_record.is_on():
            self._flight = FlightRecord(log)
            self._follow(self._c10d.GroupMember.WORLD)
        if self._library is None:
            flight_record.before_failing(self.last_words)
            if "torch._dynamo" not in sys.modules:
                _after_import("torch._dynamo", lambda _: self._register())
        self._register()
        return result

    def _new_group(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if not self._recording:
            return call()
        ranks, everyone = arguments.get("ranks"), range(self._size)
        ranks = everyone if ranks is None else ranks if isinstance(ranks, (list, tuple, range)) else ()
        if self._rank in ranks and all(rank in everyone for rank in ranks):
            group = self._connect(call, self._log.channel("new_group", sorted(map(int, ranks))), "new_group")
        else:
            group = call()
        if self._flight and isinstance(group, self._c10d.ProcessGroup):
            self._follow(group)
            if not self._flight:
                self._register()
        return group

    def _destroy(self, call: Callable[[], Any], _: dict[str, Any]) -> Any:
        if self._flight:
            self._catch_up()
        # gloo's thread needs the GIL to drop its last tensors, and torch may soon join it without letting go.
        time.sleep(_PARTING_SECONDS)
        return call()

    def _connect(self, call: Callable[[], Any], channel: int, name: str) -> Any:
        log = self._log
        log.describe(log.count(channel), call_log.entry(channel, name, place(users_frame(sys._getframe()))))
        self._connecting, log.fields[INSIDE] = True, 1
        try:
            return call()
        finally:
            self._connecting, log.fields[INSIDE] = False, 0

    def _follow(self, group: Any) -> None:
        """Leave this group's calls from C++ to the flight recorder, or if it is not gloo's, no group's."""
        if self._flight and set(self._backends(group).values()) == {"gloo"}:
            if len(ranks := self._c10d.get_process_group_ranks(group)) > 1:
                self._flight.follow(group, self._log.channel(f"{group.group_name} gloo", ranks))
        else:
            self._catch_up()
            self._flight = None

    def _register(self) -> None:
        import torch

        self._library = None  # Dropping a library takes its kernels away.
        # Or torch.compile would try to compile these. To import it only for that would take seconds.
        shield: Any = torch.compiler.disable if "torch._dynamo" in sys.modules else lambda function: function
        try:
            library = torch.library.Library("c10d", "IMPL")
            for operator, (name, sized) in _OPERATORS.items():
                if method := _METHODS.get(operator):
                    wrapper = shield(self._method(method, name)) if self._flight else self._methods[method]
                    setattr(self._c10d.ProcessGroup, method, wrapper)
                if not (method and self._flight):
                    kernel = shield(self._kernel(getattr(torch.ops.c10d, operator).default, name, sized))
                    # That key is on the path of every call, whatever its device, and in inference mode too.
                    library.impl(operator, kernel, "BackendSelect", with_keyset=True)
            self._library = library
        except Exception as error:
            self._give_up(error)

    def _kernel(self, operator: Any, name: str, sized: int | None) -> Callable[..., Any]:
        import torch

        names = [argument.name for argument in operator._schema.arguments]
        group_at, reduction_at, peer_at = (
            next((names.index(name) for name in choices if name in names), 0)
            for choices in (["process_group"], ["reduce_op"], ["root_rank", "src", "dst"])
        )
        unbox, ours = self._c10d.ProcessGroup.unbox, torch._C.DispatchKey.BackendSelect

        def kernel(keys: Any, *arguments: Any) -> Any:
            def details() -> tuple[Any, ...]:
                reduction = arguments[reduction_at].op() if reduction_at else None
                peer = arguments[peer_at] if peer_at else None
                return unbox(arguments[group_at]), arguments[sized or 0], sized is not None, reduction, peer

            return self._issue(name, details, lambda: operator.redispatch(keys.remove(ours), *arguments))

        return kernel

    def _method(self, method: str, name: str) -> Callable[..., Any]:
        original = getattr(self._methods[method], "__func__", self._methods[method])

        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            def details() -> tuple[Any, ...]:
                tensors = args[0] if args else kwargs.get("tensors", kwargs.get("tensor"))
                options: Any = args[1] if len(args) > 1 else kwargs.get("opts")
                reduction = int(options.reduceOp.op) if hasattr(options, "reduceOp") else None
                return group, tensors, True, reduction, getattr(options, "rootRank", None)

            return self._issue(name, details, lambda: original(group, *args, **kwargs))

        return wrapper

    def _issue(self, name: str, details: Callable[[], tuple[Any, ...]], call: Callable[[], Any]) -> Any:
        if not self._recording:
            return call()
        try:
            group, tensor, sized, reduction, peer = details()
            elements = _elements(tensor)
            while isinstance(tensor, (list, tuple)):
                tensor = tensor[0]
            # On a GPU, the backward pass has a thread of its own, with no frames of the user's.
            frame = users_frame(sys._getframe(), self._main)
            device, sent = tensor.device.type, (tensor.dtype, elements) if sized else None
            key = (name, group.group_name, device, sent, reduction, peer, id(frame.f_code), frame.f_lasti)
            if key not in self._entries:
                if len(self._entries) > _MOST_CACHED:
                    self._entries.clear()
                self._entries[key] = self._describe(name, group, place(frame), device, sent, reduction, peer)
            followed = self._flight and self._flight.groups.get(group.group_name)
            with self._log.lock:
                if followed:
                    followed.enter()
                if entry := self._entries.get(key):
                    self._log.describe(self._log.count(entry[0]), entry[1])
            self._on_device = device != "cpu"
        except Exception as error:
            self._give_up(error)
            followed = None
        try:
            return call()
        finally:
            if followed:
                followed.leave()

    def _describe(
        self, name: str, group: Any, where: str, device: str, sent: Any, reduction: Any, peer: Any
    ) -> tuple[int, bytes] | None:
        try:
            ranks, backend = self._c10d.get_process_group_ranks(group), self._backends(group)[device]
        except (KeyError, ValueError):  # A group that torch.distributed did not make, or has destroyed.
            return None
        if backend == "fake" or len(ranks) == 1 or not 0 <= (peer or 0) < len(ranks):
            return None
        label, option = f"{group.group_name} {backend}", ""
        if name == ANY_SOURCE:
            ranks = [self._rank]
        elif name in ("send", "recv"):
            ranks = [self._rank, ranks[peer]] if name == "send" else [ranks[peer], self._rank]
            label += " message"
        else:
            options = [] if reduction is None else [_REDUCTIONS[reduction]]
            options += [] if peer is None else [f"root {ranks[peer]}"]
            option = f" ({', '.join(options)})" if options else ""
        channel, data = self._log.channel(label, ranks), call_log.data_words(*sent) if sent else ""
        return channel, call_log.entry(channel, name, where, option, data, device)

    def _backends(self, group: Any) -> dict[str, str]:
        return dict(pair.split(":") for pair in self._c10d.get_backend_config(group).split(","))

    def _catch_up(self, *, describe: bool = False, finished: bool = False) -> None:
        with self._log.lock:
            try:
                if self._flight:
                    self._flight.describe(finished) if describe else self._flight.count()
            except Exception as error:
                self._give_up(error)

    def _leave(self) -> None:
        """The heartbeat must not be inside torch while Python shuts down."""
        if os.getpid() == self._pid:
            with self._log.lock:
                self._catch_up()
                self._recording, self._flight = False, None

    def _give_up(self, error: Exception) -> None:
        """Watching must never be what breaks a script."""
        self._recording, self._flight, self._log.fields[GAVE_UP] = False, None, 1
        os.write(2, f"instep: torch.distributed is not watched from here on: {error!r}\n".encode())

    def _beat(self) -> None:
        """Between calls, tell whether the main thread is getting anywhere, or is blocked in a collective."""
        fields, clock = self._log.fields, time.pthread_getcpuclockid(self._main)
        before = fields[ISSUED], time.clock_gettime(clock)
        while True:
            fields[BEATS] += 1
            time.sleep(_BEAT_SECONDS)
            self._catch_up()
            now, inside = (fields[ISSUED], time.clock_gettime(clock)), self._connecting
            if now[0] == before[0] and not inside and (frame := sys._current_frames().get(self._main)):
                seconds, module = now[1] - before[1], frame.f_globals.get("__name__", "")
                working = is_working(frame, seconds / _BEAT_SECONDS)
                del frame  # It would keep its tensors alive.
                fields[ACTIVITY] += working
                waits = module == _C10D or (module == "torch.autograd.graph" and not self._on_device)
                inside = waits and not seconds
                if not working:
                    self._catch_up(describe=True)
            fields[INSIDE], before = inside, now


def _elements(tensors: Any) -> int:
    return sum(map(_elements, tensors)) if isinstance(tensors, (list, tuple)) else tensors.numel()


def _wrap(function: Callable[..., Any], watch: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return watch(lambda: function(*args, **kwargs), dict(zip(names, args), **kwargs))  # noqa: B905

    return wrapper


def _after_import(name: str, then: Callable[[Any], Any]) -> None:
    class Finder:
        asking = False

        def find_spec(self, wanted: str, *_: Any) -> Any:
            if wanted != name or self.asking:
                return None
            self.asking = True
            spec: Any = importlib.util.find_spec(name)
            self.asking = False
            if spec:
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), then(module))
            return spec

    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
