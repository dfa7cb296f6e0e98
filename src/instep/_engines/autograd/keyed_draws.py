"""Random draws that depend on a sample's place in the global batch, and not on the slice that holds it.

They are caught below autograd, where dropout in an LSTM or in attention looks like any other draw. Each takes
its key from torch's own generator, so a block that is computed again for its backward pass draws the same.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home.

_FILLS = (
    "bernoulli_",
    "uniform_",
    "normal_",
    "exponential_",
    "random_",
    "cauchy_",
    "log_normal_",
    "geometric_",
)
_FROM_SHAPE = (*_FILLS, "rand", "randn", "randint", "rand_like", "randn_like", "randint_like")
_FROM_VALUES = ("bernoulli", "normal", "poisson", "binomial", "multinomial", "_standard_gamma")
_KEYED = (*_FROM_SHAPE, *_FROM_VALUES, "native_dropout")
_BLOCK = 1 << 15  # Values drawn from one seed. A slice wastes up to two blocks, and seeding one costs 30 us.


@dataclass(frozen=True)
class Draw:
    """The shape for one sample, and the axis along which samples follow one another, if any does."""

    shape: tuple[int, ...]
    axis: int | None

    def shape_for(self, samples: int) -> tuple[int, ...]:
        return tuple(size * samples if axis == self.axis else size for axis, size in enumerate(self.shape))


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first operator imports the compiler stack, which takes seconds.


class DrawRecorder(_Mode):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[int, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _can_be_keyed(func, kwargs or {}):
            self.shapes.append(_shape_of(func, args))
        return func(*args, **(kwargs or {}))


def draws_between(fewer: DrawRecorder, more: DrawRecorder, samples: int) -> list[Draw]:
    """From two passes, of `samples` and of one more. A draw that grows in any other way is left out."""
    draws = []
    for small, large in zip(fewer.shapes, more.shapes, strict=False):
        grown = (axis for axis, (a, b) in enumerate(zip(small, large, strict=False)) if a != b)
        axis = next(grown, None)
        draw = Draw(tuple(size // samples if at == axis else size for at, size in enumerate(small)), axis)
        if (draw.shape_for(samples), draw.shape_for(samples + 1)) == (small, large):
            draws.append(draw)
    return draws


class KeyedDraws(_Mode):
    """For the samples `own` of a batch of `batch_size`. Seed torch's generator alike on all ranks first."""

    def __init__(self, draws: Sequence[Draw], own: range, batch_size: int, cuda: bool) -> None:
        super().__init__()
        self._draws, self._own, self._batch_size, self._cuda = draws, own, batch_size, cuda
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        key = int(torch.randint(1 << 31, (), device="cpu"))
        try:
            draw = self._recognise(_shape_of(func, args)) if _can_be_keyed(func, kwargs) else None
            if draw is not None and draw.axis is not None:
                return self._by_sample(func, args, kwargs, draw, key + 1)
            # A draw for the whole batch is the same in every slice. One that is not understood must not be.
            self._seed(key + 1 + (0 if draw else self._own.start))
            return func(*args, **kwargs)
        finally:
            torch.default_generator.manual_seed(key)

    def _recognise(self, shape: tuple[int, ...]) -> Draw | None:
        """Usually the next that was recorded, but a model may skip layers at random."""
        expected, self._count = self._draws[self._count : self._count + 1], self._count + 1
        known = (*expected, *self._draws, Draw((), None))
        return next((draw for draw in known if draw.shape_for(len(self._own)) == shape), None)

    def _by_sample(self, func: Any, args: Any, kwargs: dict[str, Any], draw: Draw, key: int) -> Any:
        name, first = func.overloadpacket.__name__, args[0]
        if name == "native_dropout":  # What a GPU has in place of bernoulli_.
            rate = 0 if args[2] is False else args[1]
            kept = self._in_blocks(lambda shape: first.new_empty(shape).bernoulli_(1 - rate), draw, key)
            return first * kept / ((1 - rate) or 1), kept.bool()
        if (place := _place_of_size(func)) is not None:
            return self._in_blocks(
                lambda shape: func(*args[:place], shape, *args[place + 1 :], **kwargs), draw, key
            )
        if name in _FROM_SHAPE and not any(isinstance(value, Tensor) for value in args[1:]):
            values = self._in_blocks(
                lambda shape: func(first.new_empty(shape), *args[1:], **kwargs), draw, key
            )
        else:
            values = self._one_by_one(func, args, kwargs, draw, key)
        return first.copy_(values) if name in _FILLS else values

    def _in_blocks(self, make: Callable[[tuple[int, ...]], Tensor], draw: Draw, key: int) -> Tensor:
        assert draw.axis is not None
        own, each, blocks = self._own, draw.shape[draw.axis], []
        size = min(max(_BLOCK // max(math.prod(draw.shape), 1), 1), self._batch_size)
        for number in range(own.start // size, -(-own.stop // size)):
            self._seed(key + number)
            blocks.append(make(draw.shape_for(size)))
        values = torch.cat(blocks, draw.axis) if len(blocks) > 1 else blocks[0]
        return values.narrow(draw.axis, own.start % size * each, len(own) * each).contiguous()

    def _one_by_one(self, func: Any, args: Any, kwargs: dict[str, Any], draw: Draw, key: int) -> Tensor:
        """How many numbers such a draw uses up depends on its values, so no sample can follow another."""
        assert draw.axis is not None
        axis, shape, parts = draw.axis, draw.shape_for(len(self._own)), []
        pieces = [value.expand(shape) if isinstance(value, Tensor) else value for value in args]
        for place, sample in enumerate(self._own):
            self._seed(key + sample)
            at = (slice(None),) * axis + (slice(place * draw.shape[axis], (place + 1) * draw.shape[axis]),)
            parts.append(
                func(*[v[at].contiguous() if isinstance(v, Tensor) else v for v in pieces], **kwargs)
            )
        return torch.cat(parts, axis)

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._cuda:
            torch.cuda.manual_seed(seed)


def _can_be_keyed(func: Any, kwargs: dict[str, Any]) -> bool:
    return func.overloadpacket.__name__ in _KEYED and kwargs.get("generator") is None and "out" not in kwargs


def _place_of_size(func: Any) -> int | None:
    return next((at for at, argument in enumerate(func._schema.arguments) if argument.name == "size"), None)


def _shape_of(func: Any, args: Any) -> tuple[int, ...]:
    if (place := _place_of_size(func)) is not None:
        return tuple(args[place])
    return max((tuple(value.shape) for value in args if isinstance(value, Tensor)), key=math.prod)
