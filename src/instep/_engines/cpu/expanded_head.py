"""The dense head's loss and gradients for windows in runs, with no forecast ever computed.

A window has the features h, and the targets u (less its anchor). With r = bias - u its error is W h + r.
Expanding the square, with G = W.T W, M = sum of h h.T, and f the loss's factor:

    loss = sum of |r|^2 + 2 h . (r W) + h . (h G)        d_features = f (r W + h G)
    d_weight = f (sum of r h.T + W M)                    d_bias = f (sum of r + W (sum of h))

Only u W and the sum of u h.T are as large as the targets. Consecutive windows have the same target rows,
each shifted by one, so both are correlations along time, and a block of 8 windows takes them as products of
spectra: at a horizon of 30, 56 matrix products in place of 240.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import numpy as np
import torch

from instep._base.order.batches import share
from instep._engines.cpu.kernels import transforms
from instep._engines.cpu.kernels.calls import Compiled, Filled
from instep._engines.cpu.spectra import correlation_transforms
from instep._jit.target import Target
from instep._models.contract import ModelSpec

BLOCK = 8
_FIXED_COST = 15e6  # of the torch calls, in multiplications
_MARGIN = 1.5  # the plain head keeps its operands in the cache, and this one does not


def multiplications_saved(spec: ModelSpec, width: int, windows: int, blocks: int) -> float:
    """Beside the plain head's three products. 0 where too few are saved for this head to be faster."""
    span, outputs = spec.horizon + BLOCK, spec.horizon * spec.columns
    each_term = 2 * outputs * width + blocks * (spec.columns * (2 * width + span) + 2 * BLOCK * width)
    expanded = (3 * _period(spec.horizon) // 2 - 1) * each_term + 2 * width**2 * (outputs + windows)
    plain = 3 * windows * outputs * width
    return plain - expanded if _MARGIN * (expanded + _FIXED_COST) < plain else 0


@dataclass(frozen=True)
class Blocks:
    """Windows cut into blocks of up to `BLOCK` consecutive ones."""

    starts: torch.Tensor  # of each block's first window
    sizes: torch.Tensor
    slots: torch.Tensor  # each window's place in a flattened (BLOCK, blocks)

    @classmethod
    def of(cls, starts: torch.Tensor) -> "Blocks":
        numbers, rows = np.arange(len(starts)), starts.numpy()
        run_starts = np.maximum.accumulate(numbers * (np.diff(rows, prepend=rows[0]) != 1))
        within = (numbers - run_starts) % BLOCK
        block = np.cumsum(within == 0) - 1
        sizes = np.bincount(block)
        return cls(*map(torch.from_numpy, (rows[within == 0], sizes, within * len(sizes) + block)))


class ExpandedHead:
    """`begin` gives what the features' gradient needs. `finish` takes the features, and does the rest."""

    def __init__(
        self, spec: ModelSpec, target: Target, weight: dict[str, torch.Tensor], grad: dict[str, torch.Tensor]
    ) -> None:
        self._spec, self._target = spec, target
        self._weight, self._bias = weight["head.weight"], weight["head.bias"]
        self._d_weight, self._d_bias = grad["head.weight"], grad["head.bias"]
        self._buffers: dict[str, torch.Tensor] = {}

    def begin(self, rows: torch.Tensor, blocks: Blocks) -> tuple[torch.Tensor, torch.Tensor]:
        """r W for each window, and G."""
        spec, weight = self._spec, self._weight
        to_terms, to_taps, from_terms, leads = _matrices(spec.horizon, spec.anchor, weight.dtype)
        self._blocks, self._present = blocks, (torch.arange(BLOCK)[:, None] < blocks.sizes).to(weight.dtype)
        x = self._block_rows(rows, blocks)
        self._squares = self._target_squares(x, leads)
        self._terms = self._along_time("terms", to_terms, x)
        taps = self._along_time("taps", to_taps, weight.view(spec.horizon, spec.columns, -1))
        products = self._buffer("products", *self._terms.shape[:2], weight.shape[1])
        targets_pull = self._along_time("slots", from_terms, torch.bmm(self._terms, taps, out=products))
        self._pull = self._buffer("pull", len(blocks.slots), weight.shape[1])
        torch.index_select(targets_pull.flatten(0, 1), 0, blocks.slots, out=self._pull)
        self._gram = weight.T @ weight
        return torch.sub(self._bias @ weight, self._pull, out=self._pull), self._gram

    def finish(self, features: torch.Tensor, factor: float) -> float:
        """Write the head's gradients, and return the summed squared error."""
        spec, weight, bias, (count, width) = self._spec, self._weight, self._bias, features.shape
        _, to_taps, from_terms, _ = _matrices(spec.horizon, spec.anchor, weight.dtype)
        slots = self._buffer("slots", *self._present.shape, width).zero_()
        slots.flatten(0, 1).index_copy_(0, self._blocks.slots, features)
        products = self._along_time("products", from_terms.T, slots)
        taps = self._buffer("taps", len(products), spec.columns, width)
        torch.bmm(self._terms.mT, products, out=taps)
        moments, totals = features.T @ features, features.sum(0)
        self._transform(-factor * to_taps.T, taps.flatten(1), self._d_weight.view(spec.horizon, -1))
        self._d_weight.addmm_(weight, moments, alpha=factor).addcmul_(bias[:, None], totals, value=factor)
        targets = (
            to_taps.T @ torch.bmm((from_terms.T @ self._present)[:, None], self._terms)[:, 0]
        ).flatten()
        torch.addmv(count * bias - targets, weight, totals, beta=factor, alpha=factor, out=self._d_bias)
        parts = (
            bias * (count * bias - 2 * targets),
            self._pull.mul_(features).sum(1) * 2,
            self._gram * moments,
        )
        return sum(part.sum(dtype=torch.float64).item() for part in (self._squares, *parts))

    def _block_rows(self, rows: torch.Tensor, blocks: Blocks) -> torch.Tensor:
        """(time, blocks, columns), from the first window's last input row. A short block repeats its last."""
        spec = self._spec
        times = torch.arange(spec.horizon + BLOCK)[:, None].minimum(blocks.sizes + (spec.horizon - 1))
        x = self._buffer("rows", *times.shape, spec.columns)
        places = times + (blocks.starts + (spec.lookback - 1))
        torch.index_select(rows, 0, places.flatten(), out=x.flatten(0, 1))
        # Anchored, the level cancels. Left in, it would drown the signal's movement in rounding.
        return x.sub_(x[0].clone()) if spec.anchor else x

    def _target_squares(self, x: torch.Tensor, leads: torch.Tensor) -> torch.Tensor:
        """|u|^2 for each slot."""
        row_squares = torch.linalg.vector_norm(x, dim=2).square_()
        squares = leads @ row_squares
        if self._spec.anchor:
            cross = self._along_time("sums", leads, x).mul_(x[:BLOCK]).sum(2)
            squares += self._spec.horizon * row_squares[:BLOCK] - 2 * cross
        return squares * self._present

    def _along_time(self, name: str, matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        out = self._buffer(name, len(matrix), *x.shape[1:])
        self._transform(matrix, x.flatten(1), out.flatten(1))
        return out

    def _transform(self, matrix: torch.Tensor, given: torch.Tensor, out: torch.Tensor) -> None:
        """out = matrix @ given, where those two are contiguous."""
        (k, n), panel = given.shape, self._target.panel
        whole = n // panel * panel
        if whole < n:
            out[:, whole:] = matrix @ given[:, whole:]
        threads, transposed = torch.get_num_threads(), matrix.T.contiguous()
        stretches = self._buffer("stretches", threads, k, transforms.COLUMNS + self._target.padding)
        jobs = []
        for thread, stretch in enumerate(stretches):
            own = share(range(n // panel), thread, threads)
            jobs.append(Filled(transforms.Transform, m=len(matrix), n=n, k=k, matrix=transposed, given=given))
            jobs[-1].set(out=out, stretch=stretch, begin=own.start * panel, end=own.stop * panel)
        self._kernel(jobs)

    @cached_property
    def _kernel(self) -> Compiled:
        return Compiled(transforms.transform, self._target)

    def _buffer(self, name: str, *shape: int) -> torch.Tensor:
        """Kept between steps: fresh memory costs a page fault for every 4 kB."""
        if len(self._buffers.get(name, ())) < prod(shape):
            self._buffers[name] = self._weight.new_empty(prod(shape) * 9 // 8)
        return self._buffers[name][: prod(shape)].view(shape)


def _period(horizon: int) -> int:
    return horizon + BLOCK + horizon % 2


@lru_cache(maxsize=8)
def _matrices(horizon: int, anchor: bool, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The three transforms, and which of a block's rows are each window's targets.

    The anchor is the row before the targets, so it is one more tap: minus the sum of the others.
    """
    span = horizon + BLOCK
    to_terms, to_taps, from_terms = correlation_transforms(_period(horizon), horizon + 1, torch.float64)
    leads = torch.ones(BLOCK, span).triu(1).tril(horizon)
    matrices = to_terms[:, :span], to_taps[:, 1:] - anchor * to_taps[:, :1], from_terms[:BLOCK], leads
    return tuple(matrix.to(dtype).contiguous() for matrix in matrices)
