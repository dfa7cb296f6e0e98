"""One LSTM layer over a tile of windows, forward and backward through time.

    z = x @ w_input.T + h' @ w_hidden.T + bias      (a prime marks the step before)
    i, f, o = sigmoid(z_i, z_f, z_o);  g = tanh(z_g);  c = f c' + i g;  h = o tanh(c)

In a *shared* tile, x @ w_input.T is not computed here: it is looked up in `projected`, which has one row for
each row of data, however many windows hold it.
"""

from instep._engines.cpu.kernels.activations import operand, sigmoid, tanh
from instep._engines.cpu.kernels.products import clear, product, transposed_product
from instep._jit.flow import Record, choose, either, least, loop, routine, when
from instep._jit.values import Int, Ints, Reals, target

GRADIENT_ROWS = 256  # steps are gathered until a weight's gradient has about this many rows to sum over


class Layer(Record):
    """Buffers are (steps, windows, ...). The rows of those that products use are padded."""

    inputs: Int
    width: Int
    w_input: Reals  # the model's own weights and gradients
    w_hidden: Reals
    b_input: Reals
    b_hidden: Reals
    d_w_input: Reals
    d_w_hidden: Reals
    d_b_input: Reals
    d_b_hidden: Reals
    input_forward: Reals  # packed; all threads read one copy
    hidden_forward: Reals
    input_backward: Reals  # None in the first layer, whose input is data
    hidden_backward: Reals
    input_sums: Reals  # d_w_input.T and d_w_hidden.T, over this thread's tiles
    hidden_sums: Reals
    below: Reals  # this layer's input, with rows of `below_row`
    below_row: Int
    d_below: Reals
    has_above: Int  # without a layer above, only the last step's d_hidden comes from outside
    gates: Reals  # i, f, g, o, c', tanh(c); the backward pass overwrites the gates with the gradient of z
    hidden: Reals
    d_hidden: Reals
    d_cell: Reals
    offsets: Reals  # what a window adds to z at every step: one row for all, or in a shared tile one each
    projected: Reals  # the backward pass overwrites this and `offsets` with their gradients
    places: Ints  # each window's first row in `projected`


def gates_row(layer: Layer) -> Int:
    return 6 * layer.width + target().padding


def offsets_row(layer: Layer) -> Int:
    return 4 * layer.width + target().padding


def hidden_row(layer: Layer) -> Int:
    return layer.width + target().padding


@routine
def layer_forward(layer: Layer, count: Int, steps: Int, shared: Int, keep: Int) -> None:
    """Without `keep`, each step overwrites the gates and cells of the last, which stay in the cache."""
    width, z_row, h_row = layer.width, gates_row(layer), hidden_row(layer)
    for window in loop(count):
        clear(width, layer.gates + window * z_row + 4 * width)
    for step in loop(steps):
        z = layer.gates + keep * step * count * z_row
        with when(shared.equals(0)):
            x = layer.below + step * count * layer.below_row
            product(count, 4 * width, layer.inputs, x, layer.below_row, layer.input_forward, z, z_row, 0)
        with when((shared > 0) & step.equals(0)):
            for window in loop(count):
                clear(4 * width, z + window * z_row)
        with when(step > 0):
            before = layer.hidden + (step - 1) * count * h_row
            later, add = (z + count * z_row, keep * count * z_row), shared.equals(0)
            product(count, 4 * width, width, before, h_row, layer.hidden_forward, z, z_row, add, fetch=later)
        _gates_forward(layer, count, step, shared, keep)


@routine
def _gates_forward(layer: Layer, count: Int, step: Int, shared: Int, keep: Int) -> None:
    """Each loop works on several registers at once, so that their long chains of latency overlap."""
    width, z_row, wide = layer.width, gates_row(layer), 4 * target().lanes
    slot = keep * step * count
    for sharing in either(shared):
        for window in loop(count):
            z = layer.gates + (slot + window) * z_row
            offset = layer.offsets + window * offsets_row(layer) if sharing else layer.offsets
            if sharing:
                projected = layer.projected + (layer.places[window] + step) * offsets_row(layer)
            for gate, activation in enumerate([sigmoid, sigmoid, tanh, sigmoid]):
                for at in loop((gate + 1) * width, start=gate * width, step=wide):
                    added = offset[at, wide] + projected[at, wide] if sharing else offset[at, wide]
                    z[at] = activation(z[at, wide] + added)
    for window in loop(count):
        z = layer.gates + (slot + window) * z_row
        hidden = layer.hidden + (step * count + window) * hidden_row(layer)
        for at in loop(width, step=wide):
            i, f, g = (z[gate * width + at, wide] for gate in range(3))
            cell = f.times_plus(z[4 * width + at, wide], i * g)
            z[keep * count * z_row + 4 * width + at] = cell
            squashed = tanh(cell)
            z[5 * width + at] = squashed
            hidden[at] = operand(z[3 * width + at, wide] * squashed)


@routine
def layer_backward(layer: Layer, count: Int, steps: Int, shared: Int) -> None:
    width, z_row, h_row = layer.width, gates_row(layer), hidden_row(layer)
    clear(count * width, layer.d_cell)
    together = choose(count < GRADIENT_ROWS, Int.of(GRADIENT_ROWS) // count, 1)
    for back in loop(steps):
        step = steps - 1 - back
        _gates_backward(layer, count, step, shared)
        dz = layer.gates + step * count * z_row
        with when(step > 0):
            before = layer.d_hidden + layer.has_above * (step - 1) * count * h_row
            earlier, add = (layer.gates + (step - 1) * count * z_row, count * z_row), layer.has_above
            product(
                count, width, 4 * width, dz, z_row, layer.hidden_backward, before, h_row, add, fetch=earlier
            )
        with when(layer.d_below.given()):
            d_below = layer.d_below + step * count * layer.below_row
            product(
                count, layer.inputs, 4 * width, dz, z_row, layer.input_backward, d_below, layer.below_row, 0
            )
        with when((step % together).equals(0)):
            _sum_weight_gradients(layer, count, step, least(step + together, steps), shared)


def _sum_weight_gradients(layer: Layer, count: Int, begin: Int, end: Int, shared: Int) -> None:
    n, z_row, h_row = 4 * layer.width, gates_row(layer), hidden_row(layer)
    with when(shared.equals(0)):
        x, dz = layer.below + begin * count * layer.below_row, layer.gates + begin * count * z_row
        transposed_product(
            layer.inputs, n, (end - begin) * count, x, layer.below_row, dz, z_row, layer.input_sums, n, 1
        )
    begin = choose(begin > 0, begin, 1)  # the first step has no h'
    before, dz = layer.hidden + (begin - 1) * count * h_row, layer.gates + begin * count * z_row
    transposed_product(
        layer.width, n, (end - begin) * count, before, h_row, dz, z_row, layer.hidden_sums, n, 1
    )


@routine
def _gates_backward(layer: Layer, count: Int, step: Int, shared: Int) -> None:
    """dc = dc_next f_next + dh o (1 - tanh(c)^2), and

    dz_i = dc g i (1 - i),  dz_f = dc c' f (1 - f),  dz_g = dc i (1 - g^2),  dz_o = dh tanh(c) o (1 - o).
    """
    width, z_row, lanes = layer.width, gates_row(layer), target().lanes
    for sharing in either(shared):
        for window in loop(count):
            slot = step * count + window
            z, d_cell = layer.gates + slot * z_row, layer.d_cell + window * width
            d_hidden = layer.d_hidden + (layer.has_above * step * count + window) * hidden_row(layer)
            sums = [layer.offsets]
            if sharing:
                sums = [
                    layer.offsets + window * offsets_row(layer),
                    layer.projected + (layer.places[window] + step) * offsets_row(layer),
                ]
            for at in loop(width, step=lanes):
                i, f, g, o, before, squashed = (z[part * width + at, lanes] for part in range(6))
                through = d_hidden[at, lanes] * o
                dc = through.times_plus((-squashed).times_plus(squashed, 1.0), d_cell[at, lanes])
                one, dc_i, dc_f = dc.like(1.0), dc * i, dc * f
                d_cell[at] = dc_f
                dz = [
                    dc_i * g * (one - i),
                    dc_f * before * (one - f),
                    dc_i * (-g).times_plus(g, 1.0),
                    through * squashed * (one - o),
                ]
                for gate, gradient in enumerate(dz):
                    z[gate * width + at] = operand(gradient)
                    for total in sums:
                        total.add(gate * width + at, gradient)
