"""A whole LSTM step for one thread: its windows, a cache-sized tile at a time, from rows to gradients.

The first layer's projection is linear, so with P = rows @ w_input.T a window that starts at row s has

    (x[s + t] - x[s + last]) @ w_input.T + bias = P[s + t] + (bias - P[s + last])

P is computed once for each row that the tile holds. The bracket is the window's offset. Backward, each row
of P gathers the gradients of every window that read it, and one product gives w_input's gradient.
"""

from instep._engines.cpu.kernels.activations import operand
from instep._engines.cpu.kernels.cells import Layer, hidden_row, layer_backward, layer_forward, offsets_row
from instep._engines.cpu.kernels.head import Head, Task, dense_head, expanded_head
from instep._engines.cpu.kernels.products import (
    clear,
    pack,
    pack_transposed,
    product,
    transpose,
    transposed_product,
)
from instep._jit.flow import Record, choose, either, least, loop, repeat, routine, spans, when
from instep._jit.values import Int, Ints, Variable, target

SHARING_COST = 12  # looking a row up in P, and adding to its gradient, costs as much as this many columns


class LstmJob(Record):
    """The windows from `begin` to `end`, or with `packing`, laying out the weights for all jobs."""

    packing: Int
    task: Task
    head: Head
    layers: Ints
    depth: Int
    tile: Int
    begin: Int
    end: Int


def lstm(job: LstmJob) -> None:
    training = choose(job.task.forecast.given(), 0, 1)
    for packing in either(job.packing):
        if packing:
            for index in loop(job.depth):
                _pack_weights(Layer.at(job.layers, index), training)
            continue
        for index in loop(job.depth * training):
            _start_sums(Layer.at(job.layers, index))
        done = Variable(job.begin)
        for _ in repeat(lambda: done.value < job.end):  # noqa: B023 - called at once
            count = _tile_size(job, done.value)
            _tile(job, done.value, count, training)
            done.value += count
        for index in loop(job.depth * training):
            _finish_sums(Layer.at(job.layers, index))


def _pack_weights(layer: Layer, training: Int) -> None:
    pack_transposed(layer.inputs, 4 * layer.width, layer.w_input, layer.input_forward)
    pack_transposed(layer.width, 4 * layer.width, layer.w_hidden, layer.hidden_forward)
    with when(training):
        pack(4 * layer.width, layer.width, layer.w_hidden, layer.hidden_backward)
        with when(layer.d_below.given()):
            pack(4 * layer.width, layer.inputs, layer.w_input, layer.input_backward)


def _start_sums(layer: Layer) -> None:
    clear(layer.inputs * 4 * layer.width, layer.input_sums)
    clear(layer.width * 4 * layer.width, layer.hidden_sums)
    clear(4 * layer.width, layer.d_b_input)


def _finish_sums(layer: Layer) -> None:
    transpose(layer.inputs, 4 * layer.width, layer.input_sums, layer.d_w_input)
    transpose(layer.width, 4 * layer.width, layer.hidden_sums, layer.d_w_hidden)
    for at in loop(4 * layer.width, step=target().lanes):
        layer.d_b_hidden[at] = layer.d_b_input[at, target().lanes]


def _tile_size(job: LstmJob, first: Int) -> Int:
    """A full tile, or a little less where that keeps a run whole. The last two tiles share what is left."""
    left, starts = job.end - first, job.task.starts + first
    most = choose(left < 2 * job.tile, choose(left > job.tile, (left + 1) // 2, left), job.tile)
    size = Variable(most)
    with when(most < left):
        for cut in loop(most + 1, start=most - most // 4):
            size.value = choose(starts[cut] - starts[cut - 1] > 1, cut, size.value)
    return size.value


@routine
def _tile(job: LstmJob, first: Int, count: Int, training: Int) -> None:
    task, steps = job.task, job.task.lookback
    bottom, top = Layer.at(job.layers, 0), Layer.at(job.layers, job.depth - 1)
    rows = _place_windows(task, bottom, first, count)
    shared = choose((count * steps - rows) * task.columns > count * steps * SHARING_COST, 1, 0)
    for index in loop(job.depth):
        layer = Layer.at(job.layers, index)
        for at in loop(4 * layer.width, step=target().lanes):
            layer.offsets[at] = layer.b_input[at, target().lanes] + layer.b_hidden[at, target().lanes]
    for sharing in either(shared):
        (_project_rows if sharing else _copy_windows)(task, bottom, first, count, rows)
    for index in loop(job.depth):
        layer_forward(Layer.at(job.layers, index), count, steps, choose(index > 0, 0, shared), training)
    features = top.hidden + (steps - 1) * count * hidden_row(top)
    for expanded in either(task.pull.given()):
        if expanded:
            expanded_head(task, job.head, first, count, features, top.d_hidden)
        else:
            dense_head(task, job.head, first, count, features, top.d_hidden, first > job.begin)
    for back in loop(job.depth * training):
        index = job.depth - 1 - back
        _backward(task, Layer.at(job.layers, index), count, rows, choose(index > 0, 0, shared))


def _place_windows(task: Task, layer: Layer, first: Int, count: Int) -> Int:
    """Lay the tile's rows end to end, with overlaps merged. Fill in `places`, and count the rows."""
    place = Variable(Int.of(0))
    layer.places[0] = place.value
    for window in loop(count, start=1):
        gap = task.starts[first + window] - task.starts[first + window - 1]
        place.value += choose(gap < 0, task.lookback, least(gap, task.lookback))
        layer.places[window] = place.value
    return place.value + task.lookback


def _copy_row(task: Task, layer: Layer, to: Int, row: Int, origin: Int) -> None:
    source, out = task.rows + row * task.columns, layer.below + to * layer.below_row
    for anchored in either(task.anchor):
        for at, width in spans(task.columns):
            value = source[at, width]
            out[at] = operand(value - task.rows[origin * task.columns + at, width] if anchored else value)


def _copy_windows(task: Task, layer: Layer, first: Int, count: Int, rows: Int) -> None:
    for window in loop(count):
        start = task.starts[first + window]
        for step in loop(task.lookback):
            _copy_row(task, layer, step * count + window, start + step, start + task.lookback - 1)


def _project_rows(task: Task, layer: Layer, first: Int, count: Int, rows: Int) -> None:
    """With the anchor, each stretch of rows is first centred on one of its own.

    That changes no difference P[a] - P[b], but keeps a signal's level from drowning its movement in rounding.
    """
    copied, origin = Variable(Int.of(0)), Variable(Int.of(0))
    for window in loop(count):
        start, place = task.starts[first + window], layer.places[window]
        origin.value = choose(place.equals(copied.value), start + task.lookback - 1, origin.value)
        for to in loop(place + task.lookback, start=copied.value):
            _copy_row(task, layer, to, start + to - place, origin.value)
        copied.value = place + task.lookback
    n, z_row, lanes = 4 * layer.width, offsets_row(layer), target().lanes
    product(
        rows, n, layer.inputs, layer.below, layer.below_row, layer.input_forward, layer.projected, z_row, 0
    )
    for back in loop(count):
        window = count - 1 - back  # the first row holds the bias, so it is overwritten last
        last = layer.projected + (layer.places[window] + task.lookback - 1) * z_row
        for anchored in either(task.anchor):
            for at in loop(n, step=lanes):
                bias = layer.offsets[at, lanes]
                layer.offsets[window * z_row + at] = bias - last[at, lanes] if anchored else bias


def _backward(task: Task, layer: Layer, count: Int, rows: Int, shared: Int) -> None:
    n, z_row, lanes = 4 * layer.width, offsets_row(layer), target().lanes
    offsets = choose(shared, count, 1)
    clear(offsets * z_row, layer.offsets)
    clear(shared * rows * z_row, layer.projected)
    layer_backward(layer, count, task.lookback, shared)
    for window in loop(offsets):
        for at in loop(n, step=lanes):
            layer.d_b_input.add(at, layer.offsets[window * z_row + at, lanes])
    with when(shared):
        for window in loop(count * task.anchor):
            last = layer.projected + (layer.places[window] + task.lookback - 1) * z_row
            for at in loop(n, step=lanes):
                last.add(at, -layer.offsets[window * z_row + at, lanes])
        if target().emulates:
            for at, width in spans(rows * z_row):
                layer.projected[at] = operand(layer.projected[at, width])
        transposed_product(
            layer.inputs,
            n,
            rows,
            layer.below,
            layer.below_row,
            layer.projected,
            z_row,
            layer.input_sums,
            n,
            1,
        )
