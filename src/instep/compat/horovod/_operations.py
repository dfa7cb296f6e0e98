"""The operations that a channel carries. Each knows how to describe itself, and how to run on a group."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import lru_cache
from hashlib import blake2b
from itertools import groupby
from operator import index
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
def digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=6).digest()) >> 1


class Operation:
    """Also the handle of an asynchronous call."""

    what: str  # In words, all that must be the same on every rank.
    outline: list[Any] | None = None  # What a rank that has joined needs in order to take part.
    fuses_with: object = None
    stream: Any = None
    result: Any = None
    refusal: Refusal | None = None
    done = False
    agreed = 0.0  # When all ranks were known to have issued it.
    single = False  # The caller gave one tensor, and gets one back in place of a list.

    def __init__(self, name: str | None, what: str, tensors: Sequence[Tensor] = ()) -> None:
        self.name, self.what = str(name or ""), what
        if tensors and tensors[0].is_cuda:  # The thread that runs this must follow the work that made them.
            self.stream, self.what = torch.cuda.current_stream(tensors[0].device), f"{what} on a GPU"

    def issue(self, channel: Any, serial: int, name: str) -> None:
        self.channel, self.serial, self.name = channel, serial, name
        self.fingerprint = digest(f"{self.what}\t{name}")

    def run(self, group: Group) -> None:
        raise NotImplementedError


def check_dense(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise InputError(
                f"This collective takes tensors, and was given {type(tensor).__name__}. "
                "Use torch.tensor(...), or broadcast_object or allgather_object."
            )
        if tensor.layout != torch.strided:
            raise InputError(
                "This collective takes dense tensors. Use to_dense(), or sparse_allreduce_async."
            )


def run_all(operations: list[Operation], group: Group) -> None:
    """Small reductions that follow one another travel as one."""
    agreed = perf_counter()
    for operation in operations:
        operation.agreed = agreed
    for _, alike in groupby(operations, lambda operation: operation.fuses_with or operation):
        first, *rest = members = list(alike)
        with torch.cuda.stream(first.stream) if first.stream else nullcontext():
            if rest and isinstance(first, Allreduce):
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
        self.result, self._op, self._factors = tensors, op, (float(prescale), float(postscale))
        self._tensors = listed = tensors if isinstance(tensors, list) else [tensors]
        kinds = tuple([(tensor.dtype, tensor.shape) for tensor in listed])
        what, fusable = _describe_reduction(op, self._factors, kinds)
        super().__init__(name, what + contents, listed)
        if fusable and listed is not tensors:
            self.fuses_with = op, self._factors, kinds[0][0], self.stream is None

    @property
    def outline(self) -> list[Any]:  # type: ignore[override]
        parts = [(dtype_name(tensor), tensor.numel(), tensor.device.type) for tensor in self._tensors]
        return ["allreduce", self._op, self._factors, parts, self.result is self._tensors]

    def run(self, group: Group) -> None:
        for alike in by_kind(self._tensors):
            self.reduce(alike, group)

    def reduce(self, tensors: list[Tensor], group: Group) -> None:
        op, (prescale, postscale) = self._op, self._factors
        with torch.inference_mode():  # In which any tensor may be changed in place.
            flat, copied = _flatten(tensors)
            wide = flat.to(_WIDER[flat.dtype]) if flat.dtype in _WIDER else flat
            _scale_(wide, prescale)
            if group.size > 1 and len(flat) and op == ReduceOp.Adasum:
                adasum_(wide, [tensor.numel() for tensor in tensors], group)
            elif group.size > 1 and len(flat):
                how = "sum" if op <= ReduceOp.Sum else op.name.lower()
                group.transport.allreduce(as_real(wide) if wide.is_complex() else wide, how)
                group.moved(wide.nbytes)
            _scale_(wide, postscale, group.size if op == ReduceOp.Average else 1)
            if copied or wide is not flat:
                _unflatten(wide, tensors)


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
                with torch.inference_mode():
                    flat, copied = _flatten(bucket)
                    if len(flat):
                        group.transport.broadcast(as_bytes(flat), root)
                    if copied and group.rank != root:
                        _unflatten(flat, bucket)
                group.moved(flat.nbytes)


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


def buckets(items: Sequence[Any], nbytes: Any = lambda tensor: tensor.nbytes) -> Iterator[list[Any]]:
    """Neighbours, a few megabytes at a time. A large one goes alone, so that it needs no copy."""
    bucket, filled = [], 0
    for item in items:
        if (size := nbytes(item)) >= 1 << 20:
            yield [item]
            continue
        bucket.append(item)
        if (filled := filled + size) >= 2 << 20:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def by_kind(
    items: Iterable[Any], kind: Any = lambda tensor: (tensor.dtype, tensor.device)
) -> list[list[Any]]:
    kinds: dict[Any, list[Any]] = {}
    for item in items:
        kinds.setdefault(kind(item), []).append(item)
    return list(kinds.values())


def _flatten(tensors: list[Tensor]) -> tuple[Tensor, bool]:
    """All their values in a row, and whether that is a copy. `data` hides the change from autograd."""
    if len(tensors) == 1 and tensors[0].is_contiguous():
        return tensors[0].data.view(-1), False
    return torch._utils._flatten_dense_tensors(tensors), True


def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    parts = torch._utils._unflatten_dense_tensors(flat, tensors)
    torch._foreach_copy_([tensor.data for tensor in tensors], parts)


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
def _describe_reduction(
    op: ReduceOp, factors: tuple[float, float], kinds: tuple[tuple[torch.dtype, torch.Size], ...]
) -> tuple[str, bool]:
    """In words, and whether it is small enough to fuse. A script repeats its reductions, so this is kept."""
    tensors = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in kinds]
    for tensor in tensors:
        if (op == ReduceOp.Adasum and not tensor.is_floating_point()) or (
            op > ReduceOp.Adasum and tensor.is_complex()
        ):
            raise InputError(f"There is no {op.name} of {dtype_name(tensor)} values.")
    how = op.name if factors == (1, 1) else f"{op.name}, scaled by {factors[0]:g} and {factors[1]:g}"
    fusable = op != ReduceOp.Adasum and sum(tensor.nbytes for tensor in tensors) < _FUSED_BELOW
    return f"allreduce ({how}) of {_describe_all(tensors)}", fusable


def _describe_all(tensors: list[Tensor], ragged: bool = False) -> str:
    words = [
        f"{dtype_name(t)}[{', '.join(['any', *map(str, t.shape[1:])])}]" if ragged else describe(t)
        for t in tensors
    ]
    if len(words) <= 4:
        return ", ".join(words) or "nothing"
    return f"{', '.join(words[:3])} and {len(words) - 3} more (shapes {digest(str(words)):x})"
