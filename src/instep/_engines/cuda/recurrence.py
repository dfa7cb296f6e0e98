# mypy: allow-untyped-defs, allow-incomplete-defs
"""All time steps of a narrow LSTM layer in one Triton kernel, and their backward pass in another.

A program keeps the recurrent weights and the state of a few windows on chip from the first step to the last.
The algebra is that of kernels/cells.py: z = projected[place + step] + offset + h' @ w_hidden.T.
No kernel uses atomics, so results repeat exactly.
"""

from typing import Any

import torch
import triton
import triton.language as tl

WINDOWS = 16  # for a program: the least that tl.dot takes, so that a batch spreads over most multiprocessors
LAUNCH = {"num_warps": 8, "num_stages": 1}


@triton.jit
def _tanh(x):
    """Near 0 the closed form cancels, and the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _times(a, b, addend):
    """tf32x3 gives float32's accuracy on tensor cores. It has no effect on 16-bit weights."""
    return tl.dot(a.to(b.dtype), b, addend, input_precision="tf32x3")


@triton.jit
def forward_kernel(
    projected, offsets, w_hidden, places, gates, cells, hidden, count,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, WINDOWS: tl.constexpr, KEEP: tl.constexpr,
):  # fmt: skip
    window = (tl.program_id(0) * WINDOWS + tl.arange(0, WINDOWS)).to(tl.int64)
    live = (window < count)[:, None]
    window = tl.minimum(window, count - 1)[:, None]
    unit = tl.arange(0, WIDTH)[None, :]
    w = w_hidden + unit * WIDTH + tl.arange(0, WIDTH)[:, None]
    w_i, w_f = tl.load(w), tl.load(w + WIDTH * WIDTH)
    w_g, w_o = tl.load(w + 2 * WIDTH * WIDTH), tl.load(w + 3 * WIDTH * WIDTH)
    q = offsets + window * 4 * WIDTH + unit
    q_i, q_f, q_g, q_o = tl.load(q), tl.load(q + WIDTH), tl.load(q + 2 * WIDTH), tl.load(q + 3 * WIDTH)
    p = projected + tl.load(places + window) * 4 * WIDTH + unit
    h = tl.zeros((WINDOWS, WIDTH), tl.float32)
    c = tl.zeros((WINDOWS, WIDTH), tl.float32)
    slot = window
    for _ in range(STEPS):
        i = tl.sigmoid(_times(h, w_i, tl.load(p) + q_i))
        f = tl.sigmoid(_times(h, w_f, tl.load(p + WIDTH) + q_f))
        g = _tanh(_times(h, w_g, tl.load(p + 2 * WIDTH) + q_g))
        o = tl.sigmoid(_times(h, w_o, tl.load(p + 3 * WIDTH) + q_o))
        c = f * c + i * g
        h = o * _tanh(c)
        p += 4 * WIDTH
        if KEEP:
            z = gates + slot * 4 * WIDTH + unit
            tl.store(z, i, live)
            tl.store(z + WIDTH, f, live)
            tl.store(z + 2 * WIDTH, g, live)
            tl.store(z + 3 * WIDTH, o, live)
            tl.store(cells + slot * WIDTH + unit, c, live)
            tl.store(hidden + slot * WIDTH + unit, h, live)
            slot += count
    if not KEEP:
        tl.store(hidden + slot * WIDTH + unit, h, live)


@triton.jit
def backward_kernel(
    d_last,
    w_hidden,
    gates,
    cells,
    d_gates,
    count,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOWS: tl.constexpr,
):
    window = (tl.program_id(0) * WINDOWS + tl.arange(0, WINDOWS)).to(tl.int64)
    live = (window < count)[:, None]
    window = tl.minimum(window, count - 1)[:, None]
    unit = tl.arange(0, WIDTH)[None, :]
    w = w_hidden + tl.arange(0, WIDTH)[:, None] * WIDTH + unit
    w_i, w_f = tl.load(w), tl.load(w + WIDTH * WIDTH)
    w_g, w_o = tl.load(w + 2 * WIDTH * WIDTH), tl.load(w + 3 * WIDTH * WIDTH)
    slot = window + (STEPS - 1) * count
    dh = tl.load(d_last + window * WIDTH + unit)
    dc = tl.zeros((WINDOWS, WIDTH), tl.float32)
    c = tl.load(cells + slot * WIDTH + unit)
    for _ in range(STEPS):
        z = gates + slot * 4 * WIDTH + unit
        i, f, g, o = tl.load(z), tl.load(z + WIDTH), tl.load(z + 2 * WIDTH), tl.load(z + 3 * WIDTH)
        squashed = _tanh(c)
        c = tl.load(cells + (slot - count) * WIDTH + unit, slot >= count, 0.0)
        dc += dh * o * (1 - squashed * squashed)
        dz_i = dc * g * i * (1 - i)
        dz_f = dc * c * f * (1 - f)
        dz_g = dc * i * (1 - g * g)
        dz_o = dh * squashed * o * (1 - o)
        dc *= f
        dz = d_gates + slot * 4 * WIDTH + unit
        tl.store(dz, dz_i, live)
        tl.store(dz + WIDTH, dz_f, live)
        tl.store(dz + 2 * WIDTH, dz_g, live)
        tl.store(dz + 3 * WIDTH, dz_o, live)
        dh = _times(dz_i, w_i, tl.zeros((WINDOWS, WIDTH), tl.float32))
        dh = _times(dz_o, w_o, _times(dz_g, w_g, _times(dz_f, w_f, dh)))
        slot -= count


@triton.jit
def gather_kernel(d_gates, places, firsts, ends, d_projected, count, GATES: tl.constexpr):
    """A projected row's gradient is the sum over the windows that read it, which are consecutive."""
    row = tl.program_id(0).to(tl.int64)
    gate = tl.arange(0, GATES)
    total = tl.zeros((GATES,), tl.float32)
    window, end = tl.load(firsts + row), tl.load(ends + row)
    while window < end:
        total += tl.load(d_gates + ((row - tl.load(places + window)) * count + window) * GATES + gate)
        window += 1
    tl.store(d_projected + row * GATES + gate, total)


def recurrence(
    projected: torch.Tensor, offsets: torch.Tensor, w_hidden: torch.Tensor, places: torch.Tensor, steps: int
) -> torch.Tensor:
    """The last hidden state. All is float32 but `w_hidden`, whose type the products take."""
    return _Recurrence.apply(projected, offsets, w_hidden, places, steps, torch.is_grad_enabled())


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected, offsets, w_hidden, places, steps: int, keep: bool) -> torch.Tensor:
        count, width = len(places), w_hidden.shape[1]
        gates, cells, hidden = (
            projected.new_empty(steps if keep else 1, count, n * width) for n in (4, 1, 1)
        )
        forward_kernel[(triton.cdiv(count, WINDOWS),)](
            projected,
            offsets,
            w_hidden,
            places,
            gates,
            cells,
            hidden,
            count,
            steps,
            width,
            WINDOWS,
            keep,
            **LAUNCH,
        )
        ctx.save_for_backward(w_hidden, places, gates, cells, hidden)
        ctx.rows = len(projected)
        return hidden[-1].clone()

    @staticmethod
    def backward(ctx: Any, d_last: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        w_hidden, places, gates, cells, hidden = ctx.saved_tensors
        steps, count, width = hidden.shape
        d_gates, d_projected = torch.empty_like(gates), gates.new_empty(ctx.rows, 4 * width)
        backward_kernel[(triton.cdiv(count, WINDOWS),)](
            d_last.contiguous(), w_hidden, gates, cells, d_gates, count, steps, width, WINDOWS, **LAUNCH
        )
        row = torch.arange(ctx.rows, device=places.device)
        firsts, ends = (torch.searchsorted(places, bound, right=True) for bound in (row - steps, row))
        gather_kernel[(ctx.rows,)](d_gates, places, firsts, ends, d_projected, count, 4 * width, num_warps=2)
        # A product for each step spreads over the device; one long, thin product would not.
        d_w_hidden = torch.bmm(d_gates[1:].transpose(1, 2), hidden[:-1]).sum(0)
        return d_projected, d_gates.sum(0), d_w_hidden.to(w_hidden.dtype), None, None, None
