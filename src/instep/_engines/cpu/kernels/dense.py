"""Dense layers, with GELU or without, on samples that lie along the vectors.

Every buffer is (features, samples), with rows `row` apart and samples in whole panels. So a layer may have
any width, and its weights are read where they lie.
"""

from instep._engines.cpu.kernels.activations import gelu
from instep._engines.cpu.kernels.products import add_dot_products, plain_product, transposed_product
from instep._jit.flow import Record, either, loop, routine, when
from instep._jit.values import Int, Real, Reals, Variable, target


class Dense(Record):
    inputs: Int
    outputs: Int
    weight: Reals
    bias: Reals  # may be None
    d_weight: Reals
    d_bias: Reals
    below: Reals  # its input. The backward pass overwrites this with its gradient
    values: Reals
    d_values: Reals  # `values` itself, unless they are still needed while their gradient is summed
    slopes: Reals  # of the GELU. None where there is none


@routine
def forward(layer: Dense, n: Int, row: Int, add: Int) -> None:
    """With `add`, what `values` holds is added before the GELU."""
    plain_product(layer.outputs, n, layer.inputs, layer.weight, layer.below, layer.values, row, add)
    panel = target().panel
    with when(layer.bias.given()):
        for curved in either(layer.slopes.given()):
            for unit in loop(layer.outputs):
                bias = layer.bias[unit, 1]
                for at in loop(unit * row + n, start=unit * row, step=panel):
                    value = layer.values[at, panel] + bias
                    if curved:
                        value, layer.slopes[at] = gelu(value)
                    layer.values[at] = value


@routine
def backward(layer: Dense, n: Int, row: Int, first: Int, count: Int) -> None:
    """Add to the weights' gradients, and give that of `count` inputs from `first`.

    `d_values` is left as the gradient before the GELU.
    """
    panel, dz = target().panel, layer.d_values
    with when(layer.bias.given()):
        for curved in either(layer.slopes.given()):
            for unit in loop(layer.outputs):
                total = Variable(Real.of(0.0, panel))
                for at in loop(unit * row + n, start=unit * row, step=panel):
                    gradient = dz[at, panel]
                    if curved:
                        dz[at] = gradient = gradient * layer.slopes[at, panel]
                    total.value += gradient
                layer.d_bias.add(unit, total.value.folded())
    add_dot_products(layer.outputs, layer.inputs, n, dz, layer.below, row, layer.d_weight)
    d_below = layer.below + first * row
    transposed_product(count, n, layer.outputs, layer.weight + first, layer.inputs, dz, row, d_below, row, 0)
