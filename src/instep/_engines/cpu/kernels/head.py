"""The dense head fused with its loss and both its gradients.

    error = features @ weight.T + bias + anchor - target        (0 where not scored)
    d_features = e @ weight,  d_weight = e.T @ features,  d_bias = sum of e,  with e = factor * error

A window's targets are consecutive rows, so they are one stretch of the table and are read in place. The
errors exist only as a block that fits the cache.
"""

from collections.abc import Iterator

from instep._engines.cpu.kernels.activations import operand
from instep._engines.cpu.kernels.products import clear, pack, pack_transposed, product, transposed_product
from instep._jit.flow import Record, blocks, either, least, loop, repeat, routine, spans, when
from instep._jit.values import Flags, Int, Ints, Real, Reals, Variable, target

OUTPUTS = 128  # of a block; whole panels on every CPU
WINDOWS = 96


class Task(Record):
    """One call's windows. With `forecast` it is a prediction, and otherwise a training step."""

    columns: Int
    lookback: Int
    anchor: Int
    rows: Reals
    starts: Ints
    target_rows: Reals
    target_starts: Ints
    scored: Flags
    factor: Real  # 2 * scale / outputs
    forecast: Reals  # (windows, outputs)
    pull: Reals  # (windows, width). Where it is given, `expanded_head` stands in for `dense_head`
    gram: Reals  # (width, width)
    features: Reals  # (windows, width), for it to fill


class Head(Record):
    """One thread's share of the head: the outputs from `begin` to `end`."""

    width: Int
    outputs: Int
    begin: Int
    end: Int
    weight: Reals
    bias: Reals
    d_weight: Reals
    d_bias: Reals
    squares: Reals  # (outputs,): each one's squared errors, summed over windows
    forward: Reals  # (width, OUTPUTS), packed
    backward: Reals  # (OUTPUTS, width) or (width, width), packed
    errors: Reals  # (WINDOWS, OUTPUTS + padding)


class HeadJob(Record):
    task: Task
    head: Head
    count: Int
    features: Reals
    d_features: Reals


def head_alone(job: HeadJob) -> None:
    dense_head(job.task, job.head, 0, job.count, job.features, job.d_features, 0)


@routine
def dense_head(
    task: Task, head: Head, first: Int, count: Int, features: Reals, d_features: Reals, add: Int
) -> None:
    """For `count` windows from `first`. The rows of `features` and `d_features` are padded.

    With `add`, the head's gradients and squares grow; without, they start from nothing.
    """
    for predicting in either(task.forecast.given()):
        if predicting:
            _predict(task, head, first, count, features)
        else:
            _train(task, head, first, count, features, d_features, add)


def expanded_head(task: Task, head: Head, first: Int, count: Int, features: Reals, d_features: Reals) -> None:
    """The part of expanded_head.py that the backward pass waits for: d_features = factor (r W + h G)."""
    width, row, lanes = head.width, head.width + target().padding, target().lanes
    pack(width, width, task.gram, head.backward)
    product(count, width, width, features, row, head.backward, d_features, row, 0)
    for window in loop(count):
        for at in loop(width, step=lanes):
            own, among_all = window * row + at, (first + window) * width + at
            task.features[among_all] = features[own, lanes]
            d_features[own] = (d_features[own, lanes] + task.pull[among_all, lanes]) * task.factor


def _predict(task: Task, head: Head, first: Int, count: Int, features: Reals) -> None:
    width, row = head.width, head.width + target().padding
    for output, size in blocks(head.end, OUTPUTS, start=head.begin):
        pack_transposed(width, size, head.weight + output * width, head.forward)
        for window, n in blocks(count, WINDOWS):
            product(n, size, width, features + window * row, row, head.forward, head.errors, _block_row(), 0)
            _write_forecasts(task, head, first + window, n, output, size)


def _train(
    task: Task, head: Head, first: Int, count: Int, features: Reals, d_features: Reals, add: Int
) -> None:
    width, row, e, e_row = head.width, head.width + target().padding, head.errors, _block_row()
    with when(add.equals(0)):
        clear(head.end - head.begin, head.d_bias + head.begin)
        clear(head.outputs, head.squares)
    for output, size in blocks(head.end, OUTPUTS, start=head.begin):
        weight, d_weight = head.weight + output * width, head.d_weight + output * width
        pack(size, width, weight, head.backward)
        pack_transposed(width, size, weight, head.forward)
        for window, n in blocks(count, WINDOWS):
            h, d_h = features + window * row, d_features + window * row
            product(n, size, width, h, row, head.forward, e, e_row, 0)
            _take_errors(task, head, first + window, n, output, size)
            product(n, width, size, e, e_row, head.backward, d_h, row, output > head.begin)
            transposed_product(size, width, n, e, e_row, h, row, d_weight, width, add + window)


def _block_row() -> int:
    return OUTPUTS + target().padding


def _write_forecasts(task: Task, head: Head, first: Int, count: Int, output: Int, size: Int) -> None:
    for window, at, block, anchor, width in _cells(task, head, first, count, output, size):
        task.forecast[window * head.outputs + at] = block[0, width] + head.bias[at, width] + anchor


def _take_errors(task: Task, head: Head, first: Int, count: Int, output: Int, size: Int) -> None:
    for masked in either(task.scored.given()):
        for window, at, block, anchor, width in _cells(task, head, first, count, output, size):
            cell = task.target_starts[window] * task.columns + at
            error = block[0, width] + head.bias[at, width] + (anchor - task.target_rows[cell, width])
            if masked:
                error = error * task.scored[cell, width]
            head.squares[at] = error.times_plus(error, head.squares[at, width])
            head.d_bias.add(at, error * task.factor)
            block[0] = operand(error * task.factor)


def _cells(
    task: Task, head: Head, first: Int, count: Int, output: Int, size: Int
) -> Iterator[tuple[Int, Int, Reals, Real, int]]:
    """Each vector of a block: its window, output, place in `errors`, anchor and width.

    The block is cut where a forecast row ends, since the anchor starts again there.
    """
    done = Variable(Int.of(0))
    for _ in repeat(lambda: done.value < size):
        begin = done.value
        column = (output + begin) % task.columns
        length = least(size - begin, task.columns - column)
        for anchored in either(task.anchor):
            for window in loop(count):
                last = task.rows + (task.starts[first + window] + task.lookback - 1) * task.columns + column
                block = head.errors + window * _block_row() + begin
                for at, width in spans(length):
                    anchor = last[at, width] if anchored else Real.of(0.0, width)
                    yield first + window, output + begin + at, block + at, anchor, width
        done.value = begin + length
