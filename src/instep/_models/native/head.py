"""The dense head fused with its loss and both its gradients.

    error = features @ weight.T + bias + anchor - target        (0 where not scored)
    d_features = e @ weight,  d_weight = e.T @ features,  d_bias = sum of e,  with e = factor * error

A window's targets are consecutive rows, so they are one stretch of the table and are read in place. The
errors exist only as a block that fits the cache.
"""

from collections.abc import Iterator

from instep._models.native.activations import operand
from instep._models.native.flow import Record, blocks, either, least, loop, repeat, routine, spans, when
from instep._models.native.products import clear, pack, pack_transposed, product, transposed_product
from instep._models.native.values import Flags, Int, Ints, Real, Reals, Variable, target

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
    backward: Reals  # (OUTPUTS, width), packed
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
    width, row, errors_row = head.width, head.width + target().padding, OUTPUTS + target().padding
    for predicting in either(task.forecast.given()):
        for output, size in blocks(head.end, OUTPUTS, start=head.begin):
            pack_transposed(width, size, head.weight + output * width, head.forward)
            if not predicting:
                pack(size, width, head.weight + output * width, head.backward)
                with when(add.equals(0)):
                    clear(size, head.d_bias + output)
                    clear(size, head.squares + output)
            for window, windows in blocks(count, WINDOWS):
                own = features + window * row
                product(windows, size, width, own, row, head.forward, head.errors, errors_row, 0)
                if predicting:
                    _write_forecasts(task, head, first + window, windows, output, size)
                    continue
                _take_errors(task, head, first + window, windows, output, size)
                d_own, d_weight = d_features + window * row, head.d_weight + output * width
                product(
                    windows,
                    width,
                    size,
                    head.errors,
                    errors_row,
                    head.backward,
                    d_own,
                    row,
                    output > head.begin,
                )
                transposed_product(
                    size, width, windows, head.errors, errors_row, own, row, d_weight, width, add + window
                )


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
                block = head.errors + window * (OUTPUTS + target().padding) + begin
                for at, width in spans(length):
                    anchor = last[at, width] if anchored else Real.of(0.0, width)
                    yield first + window, output + begin + at, block + at, anchor, width
        done.value = begin + length
