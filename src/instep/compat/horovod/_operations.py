"""The operations that a channel carries. Each knows how to describe itself, and how to run on a group."""

from collections.abc import Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import lru_cache
from hashlib import blake2b
from itertools import groupby
from operator import attrgetter, index
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from instep._base.errors import InputError
from instep._ranks.collectives.transport import gather_uneven
from instep._ranks.collectives.values import as_bytes, as_real, describe, dtype_name
from instep._ranks.world.groups import Group
from instep.compat.horovod._adasum import adasum_
from instep.compat.horovod._errors import Refusal, RefusedError
from instep.compat.horovod._packing import buckets, by_kind, in_a_row

_FUSED_BELOW = 64 << 10
_WIDER = {  # For the dtypes that gloo cannot reduce.
    torch.bool: torch.uint8,
    **dict.fromkeys((torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.uint32, torch.uint64), torch.int64),
}


class ReduceOp(IntEnum):
    Average, Sum, Adasum, Min, Max, Product = range(6)


_AVERAGE = ReduceOp.Average  # Looking up a member is slow beside the rest of a small call.


def reduce_op(op: Any, average: bool | None = None) -> ReduceOp:
    if op is None:
        return _AVERAGE if average or average is None else ReduceOp.Sum
    if average is not None:
        raise InputError("Both op and average are given. Give only op: hvd.Average or hvd.Sum.")
    try:
        return op if type(op) is ReduceOp else ReduceOp(op)
    except ValueError:
        known = ", ".join(f"hvd.{known.name}" for known in ReduceOp)
        raise InputError(f"op is {op!r}. Choose from {known}.") from None


@lru_cache(maxsize=4096)
def digest(*texts: str) -> int:
    return int.from_bytes(blake2b("\t".join(texts).encode(), digest_size=6).digest()) >> 1


class Operation:
    """Also the handle of an asynchronous call."""

    outline: list[Any] | None = None  # What a rank that has joined needs in order to take part.
    fuses_with = ""
    stream: Any = None
    result: Any = None
    refusal: Refusal | None = None
    done = False
    agreed = 0.0  # When all ranks were known to have issued it.
    single = False  # The caller gave one tensor, and gets one back in place of a list.
    runs_last = False

    def __init__(self, name: str | None, what: str, tensors: Sequence[Tensor] = ()) -> None:
        """`what` says in words all that must be the same on every rank."""
        self.name, self.what = str(name or ""), what
        if tensors and tensors[0].is_cuda:  # The thread that runs this must follow the work that made them.
            self.stream, self.what = torch.cuda.current_stream(tensors[0].device), f"{what} on a GPU"

    def issue(self, channel: Any, serial: int, name: str) -> None:
        self.channel, self.serial, self.name = channel, serial, name
        self.fingerprint = digest(self.what, name)

    def run(self, group: Group) -> None:
        raise NotImplementedError


def check_dense(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise InputError(
                f"This collective takes tensors, and was given {type(tensor).__name__}. "
                "Use torch.tensor(...), or broadcast_object or allgather_object."
            )
        if tensor.layout is not torch.strided:
            raise InputError(
                "This collective takes dense tensors. Use to_dense(), or sparse_allreduce_async."
            )


def run_all(operations: list[Operation], group: Group) -> None:
    """Small reductions that follow one another travel as one."""
    agreed = perf_counter()
    for operation in operations:
        operation.agreed = agreed
    for fused, alike in groupby(operations, attrgetter("fuses_with")):
        for members in [list(alike)] if fused else ([operation] for operation in alike):
            first = members[0]
            with torch.cuda.stream(first.stream) if first.stream else nullcontext():
                if fused and isinstance(first, Allreduce):
                    first.reduce([member.result for member in members], group)
                else:
                    first.run(group)
            for member in members:
                member.done = True
            group.moved(0)


class Allreduce(Operation):
    """In place, on a tensor or on a list of them. `contents` stands for anything else that must agree."""

    def __init__(
        self,
        tensors: Tensor | list[Tensor],
        name: str | None,
        op: ReduceOp,
        prescale: float = 1.0,
        postscale: float = 1.0,
        contents: str = "",
    ) -> None:
        prescale, postscale = float(prescale), float(postscale)
        if isinstance(tensors, list):
            kinds = [trait for tensor in tensors for trait in (tensor.dtype, tensor.shape)]
            what, _ = _describe_reduction(op, prescale, postscale, *kinds)
            Operation.__init__(self, name, what + contents, tensors)
        else:
            what, fuses_with = _describe_reduction(op, prescale, postscale, tensors.dtype, tensors.shape)
            Operation.__init__(self, name, what + contents, (tensors,))
            self.fuses_with = f"{fuses_with} on a GPU" if self.stream and fuses_with else fuses_with
        self.result, self._op, self._factors = tensors, op, (prescale, postscale)

    @property
    def _tensors(self) -> list[Tensor]:
        return self.result if isinstance(self.result, list) else [self.result]

    @property
    def outline(self) -> list[Any]:  # type: ignore[override]
        parts = [(dtype_name(tensor), tensor.numel(), tensor.device.type) for tensor in self._tensors]
        return ["allreduce", self._op, self._factors, parts, isinstance(self.result, list)]

    def run(self, group: Group) -> None:
        for alike in by_kind(self._tensors):
            self.reduce(alike, group)

    def reduce(self, tensors: list[Tensor], group: Group) -> None:
        op, (prescale, postscale) = self._op, self._factors
        with in_a_row(tensors, group) as row:
            wide = row.to(_WIDER[row.dtype]) if row.dtype in _WIDER else row
            _scale_(wide, prescale)
            if group.size > 1 and row.numel() and op == ReduceOp.Adasum:
                adasum_(wide, [tensor.numel() for tensor in tensors], group)
            elif group.size > 1 and row.numel():
                how = "sum" if op <= ReduceOp.Sum else op.name.lower()
                group.transport.allreduce(as_real(wide) if wide.is_complex() else wide, how)
                group.moved(wide.nbytes)
            _scale_(wide, postscale, group.size if op == _AVERAGE else 1)
            if wide is not row:
                row.copy_(wide)


class ReduceScatter(Operation):
    """The first ranks get the rows that are left over."""

    def __init__(
        self, tensors: list[Tensor], name: str | None, op: ReduceOp, prescale: float, postscale: float
    ) -> None:
        if op > ReduceOp.Sum or any(not tensor.ndim for tensor in tensors):
            raise RefusedError("reducescatter takes the Average or Sum of tensors with a first dimension.")
        self._whole = Allreduce([copy_of(tensor) for tensor in tensors], None, op, prescale, postscale)
        super().__init__(name, self._whole.what.replace("allreduce", "reducescatter"))
        self.stream = self._whole.stream

    def run(self, group: Group) -> None:
        self._whole.run(group)
        self.result = [whole.tensor_split(group.size)[group.rank].clone() for whole in self._whole.result]


class Allgather(Operation):
    """`lengths` then has, for each tensor, every rank's number of rows.

    With `summed`, the rows are terms of a sum, so that a rank that has joined may give none.
    """

    def __init__(self, tensors: list[Tensor], name: str | None, summed: bool = False) -> None:
        self._tensors = tensors = [tensor.detach().reshape(tensor.shape or 1) for tensor in tensors]
        super().__init__(name, f"allgather of {_describe_all(tensors, ragged=True)}", tensors)
        if summed:
            self.outline = ["allgather", [(dtype_name(t), t.shape[1:], t.device.type) for t in tensors]]

    def run(self, group: Group) -> None:
        gathered = [
            gather_uneven(group.transport, group.size, tensor) if group.size > 1 else [tensor]
            for tensor in self._tensors
        ]
        self.result = [torch.cat(parts) for parts in gathered]
        self.lengths = [list(map(len, parts)) for parts in gathered]
        group.moved(sum(tensor.nbytes for tensor in self.result))


class Broadcast(Operation):
    """In place. `root` is a rank of the whole job."""

    def __init__(self, tensors: list[Tensor], root: int, name: str | None, contents: str = "") -> None:
        self.result, self._root = tensors, root
        super().__init__(name, f"broadcast from rank {root} of {_describe_all(tensors)}{contents}", tensors)

    def run(self, group: Group) -> None:
        root = group.ranks.index(self._root)
        for alike in by_kind(self.result) if group.size > 1 else []:
            for bucket in buckets(alike):
                with in_a_row(bucket, group, changed=group.rank != root) as row:
                    if row.numel():
                        group.transport.broadcast(as_bytes(row), root)
                group.moved(row.nbytes)


class Alltoall(Operation):
    """The result is the rows received, and how many came from each rank."""

    def __init__(self, tensor: Tensor, splits: Any, name: str | None, size: int) -> None:
        rows = len(tensor) if tensor.ndim else -1
        try:
            sent = [rows // size] * size if splits is None else [index(split) for split in splits]
        except TypeError:
            raise InputError(f"splits is {splits!r}. Give a whole number of rows for each rank.") from None
        if len(sent) != size or min(sent) < 0 or sum(sent) != rows:
            raise InputError(
                f"alltoall cannot deal {describe(tensor)} to {size} ranks in splits of {sent}. "
                "Give splits: a number of rows for each rank, which add up to the first dimension."
            )
        self._tensor, self._sent = tensor.detach().contiguous(), sent
        super().__init__(name, f"alltoall of {_describe_all([tensor], ragged=True)}", [tensor])

    def run(self, group: Group) -> None:
        tensor, sent = self._tensor, torch.tensor(self._sent, dtype=torch.int32)
        if group.size == 1:
            self.result = tensor.clone(), sent
            return
        received, ones = torch.empty_like(sent), [1] * group.size
        group.transport.alltoall(received, sent, ones, ones)
        output = tensor.new_empty((int(received.sum()), *tensor.shape[1:]))
        if row := tensor.shape[1:].numel() * tensor.element_size():
            lengths = ([row * rows for rows in each.tolist()] for each in (received, sent))
            group.transport.alltoall(as_bytes(output), as_bytes(tensor), *lengths)
        group.moved(output.nbytes)
        self.result = output, received


class Barrier(Operation):
    def run(self, group: Group) -> None:
        """That all ranks have agreed on it is the barrier."""


class Join(Operation):
    """The result is the rank that joined last."""

    NAME = "join()"
    runs_last = True

    def __init__(self) -> None:
        super().__init__(self.NAME, "join")
        self._began, self.rounds = perf_counter(), 0

    def run(self, group: Group) -> None:
        waits = torch.zeros(group.size, dtype=torch.float64)
        # All ranks count the same rounds. Only between those that joined in one round does a clock decide.
        waits[group.rank] = self.rounds - 1 / (1 + perf_counter() - self._began)
        if group.size > 1:
            group.transport.allreduce(waits, "sum")
        self.result = int(waits.argmin())


def stand_in(outline: list[Any]) -> Operation:
    """The part of a rank that has joined: values that change no result, or no rows."""
    if outline[0] == "allgather":
        empty = [
            torch.empty(0, *row, dtype=getattr(torch, dtype), device=on) for dtype, row, on in outline[1]
        ]
        return Allgather(empty, None)
    _, number, factors, parts, grouped = outline
    op = ReduceOp(number)
    tensors = [torch.zeros(length, dtype=getattr(torch, dtype), device=on) for dtype, length, on in parts]
    for tensor in tensors if op > ReduceOp.Adasum else []:
        if op == ReduceOp.Product or tensor.dtype == torch.bool:
            tensor.fill_(op != ReduceOp.Max)
        elif tensor.is_floating_point():
            tensor.fill_(torch.inf if op == ReduceOp.Min else -torch.inf)
        else:
            limits = torch.iinfo(tensor.dtype)
            tensor.fill_(limits.max if op == ReduceOp.Min else limits.min)
    return Allreduce(tensors if grouped else tensors[0], None, op, *factors)


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _scale_(flat: Tensor, factor: float, divisor: int = 1) -> None:
    """Whole numbers are rounded towards zero."""
    if factor == divisor:
        return
    if flat.is_floating_point() or flat.is_complex():
        flat.mul_(factor / divisor)
    elif factor == 1:
        flat.div_(divisor, rounding_mode="trunc")
    else:
        flat.copy_(flat.double() * factor / divisor)


@lru_cache(maxsize=4096)
def _describe_reduction(op: ReduceOp, prescale: float, postscale: float, *kinds: Any) -> tuple[str, str]:
    """In words, and if it is small enough to fuse, with what. A script repeats itself, so this is kept.

    `kinds` are the tensors' dtypes and shapes, by turns.
    """
    factors = prescale, postscale
    tensors = [
        torch.empty(shape, dtype=dtype, device="meta")
        for dtype, shape in zip(kinds[::2], kinds[1::2], strict=True)
    ]
    for tensor in tensors:
        if (op == ReduceOp.Adasum and not tensor.is_floating_point()) or (
            op > ReduceOp.Adasum and tensor.is_complex()
        ):
            raise InputError(f"There is no {op.name} of {dtype_name(tensor)} values.")
    how = op.name if factors == (1, 1) else f"{op.name}, scaled by {factors[0]:g} and {factors[1]:g}"
    fusable = op != ReduceOp.Adasum and sum(tensor.nbytes for tensor in tensors) < _FUSED_BELOW
    return f"allreduce ({how}) of {_describe_all(tensors)}", f"{op.name} {factors} {kinds[:1]}" * fusable


def _describe_all(tensors: list[Tensor], ragged: bool = False) -> str:
    words = [
        f"{dtype_name(t)}[{', '.join(['any', *map(str, t.shape[1:])])}]" if ragged else describe(t)
        for t in tensors
    ]
    if len(words) <= 4:
        return ", ".join(words) or "nothing"
    return f"{', '.join(words[:3])} and {len(words) - 3} more (shapes {digest(str(words)):x})"
