"""Put many tensors in one row, so that they travel together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from instep._ranks.world.groups import Group

_ROOM = 4 << 20  # A full bucket fits.
_MOST_LAYOUTS = 256
_VERSIONS = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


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


@contextmanager
def in_a_row(tensors: list[Tensor], group: Group, changed: bool = True) -> Iterator[Tensor]:
    """The values of tensors of one kind. They take over what is done to the row, unseen by autograd."""
    # In inference mode any tensor may be changed in place.
    with torch.inference_mode(), torch._C._ExcludeDispatchKeyGuard(_VERSIONS):
        if len(tensors) == 1 and tensors[0].is_contiguous():
            yield tensors[0].data.view(-1)
            return
        if group not in _rooms:
            _rooms[group] = _Room()
        row, parts = _rooms[group].lay_out(tensors)
        torch._foreach_copy_(parts, tensors)
        yield row
        if changed:
            torch._foreach_copy_(tensors, parts)


class _Room:
    """Memory for a group's rows, one at a time. Its views are kept: they cost more than a small copy does."""

    def __init__(self) -> None:
        self._bytes = torch.empty(_ROOM, dtype=torch.uint8, device="cpu")
        self._layouts: dict[tuple[Any, ...], tuple[Tensor, list[Tensor]]] = {}

    def lay_out(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """An empty row, and each tensor's part of it."""
        first = tensors[0]
        key = first.dtype, first.is_cpu, *[tensor.shape for tensor in tensors]
        if layout := self._layouts.get(key):
            return layout
        lengths = [tensor.numel() for tensor in tensors]
        fits = first.is_cpu and sum(lengths) * first.element_size() <= _ROOM
        row = self._bytes.view(first.dtype)[: sum(lengths)] if fits else first.new_empty(sum(lengths))
        layout = row, [part.view(t.shape) for part, t in zip(row.split(lengths), tensors, strict=True)]
        if fits:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = layout
        return layout


_rooms: "WeakKeyDictionary[Group, _Room]" = WeakKeyDictionary()
