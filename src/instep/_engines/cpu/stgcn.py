"""The fast engine for `stgcn`: each row goes through the network once, however many windows hold it.

Lead h of the window at row s is a function of rows s + h to s + h + lookback - horizon alone, and the same
function for every s and h. So the network runs along a stretch of rows, and each window reads its `horizon`
outputs from that one result. A stretch is finished, backward pass and all, before the next begins: its
activations stay in the cache, and memory does not grow with the batch.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from instep._engines.autograd.flat import FlatWeights
from instep._engines.cpu import stgcn_layers as layers
from instep._engines.cpu.stgcn_layers import Backward, Step, Weights, WideConvolution
from instep._jit.target import this_cpu
from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.networks.stgcn import GRAPH_PASSES, Stgcn, plan

Layer = Callable[[torch.Tensor], Step]

_STRETCH_STARTS = 72  # the transforms' cost grows with the square of a stretch's length
_ROUNDING = {"amp": torch.bfloat16, "bf16": torch.bfloat16, "fp16": torch.float16}


class FastStgcn(FlatWeights):
    """In low precision, weights, activations and gradients are rounded to it, and products add in float32.

    They are also kept in it where the CPU can multiply it. Elsewhere torch's 16-bit products are very slow.
    """

    engine = "fast"

    def __init__(self, spec: ModelSpec, module: Stgcn, precision: str) -> None:
        super().__init__(module, precision)
        self.spec = spec
        self._plan = module.plan
        self._rounding, self._dtype = _ROUNDING.get(precision), self.weights.dtype
        self.emulated = self._rounding is not None
        if self._rounding == torch.bfloat16 and this_cpu(precision).has("avx512bf16"):
            self._rounding, self._dtype, self.emulated = None, torch.bfloat16, False
        self._graph = module.graph.to(self._dtype)

    def predict(self, inputs: Windows) -> torch.Tensor:
        chain, _ = self._chain()
        forecasts = inputs.rows.new_empty(len(inputs), self.spec.horizon, self.spec.columns)
        for some in self._stretches(inputs.starts):
            forecasts[some], _ = self._forecast(chain, inputs.rows, inputs.starts[some])
        return forecasts

    def backward(self, batch: Batch, scale: float) -> float:
        self.gradient.zero_()
        chain, finish = self._chain()
        cells, loss = self.spec.horizon * self.spec.columns, 0.0
        for some in self._stretches(batch.inputs.starts):
            forecast, backward = self._forecast(chain, batch.inputs.rows, batch.inputs.starts[some])
            target_rows = batch.targets.starts[some, None] + torch.arange(self.spec.horizon)
            error = forecast.sub_(batch.targets.rows[target_rows])
            if batch.scored is not None:
                error *= batch.scored[target_rows]
            loss += error.square().sum().item() / cells
            backward(error.mul_(2 * scale / cells))
        finish()
        return loss

    def _stretches(self, starts: torch.Tensor) -> Iterator[slice]:
        """Windows that are cheaper together: a gap wastes outputs, but a new stretch repeats rows."""
        widest_gap = (self.spec.lookback + self.spec.horizon) // 2
        span = max(_STRETCH_STARTS, self.spec.horizon)
        places, first = starts.tolist(), 0
        for index, place in enumerate(places[1:], 1):
            if place - places[index - 1] > widest_gap or place - places[first] > span:
                yield slice(first, index)
                first = index
        if places:
            yield slice(first, len(places))

    def _forecast(self, chain: list[Layer], table: torch.Tensor, starts: torch.Tensor) -> Step:
        lookback, horizon, anchored = self.spec.lookback, self.spec.horizon, self.spec.anchor
        rows = table[int(starts[0]) : int(starts[-1]) + lookback].to(self.weights.dtype)
        offsets = starts - starts[0]
        x = rows.diff(dim=0).mul_(horizon) if anchored else rows
        x = self._by_node(x)
        undo: list[Backward] = []
        for layer in chain:
            x, layer_backward = layer(x)
            undo.append(layer_backward)
        outputs = x.mT.flatten(1).to(rows.dtype)
        leads = offsets[:, None] + torch.arange(horizon)
        forecast = outputs[leads]
        if anchored:
            forecast = forecast.div_(horizon).cumsum_(1).add_(rows[offsets + lookback - 1, None])

        def backward(grad: torch.Tensor) -> torch.Tensor:
            if anchored:
                grad = grad.flip(1).cumsum_(1).flip(1).div_(horizon)
            grad = torch.zeros_like(outputs).index_add_(0, leads.flatten(), grad.flatten(0, 1))
            grad = self._by_node(grad)
            for layer_backward in reversed(undo):
                grad = layer_backward(grad)
            return grad

        return forecast, backward

    def _by_node(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(1, (self._plan.features, self._plan.nodes)).mT.to(self._dtype).contiguous()

    def _chain(self) -> tuple[list[Layer], Callable[[], None]]:
        """The layers with the present weights, and a function that writes their gradients to `gradient`."""
        working = self.views(self.weights.to(self._dtype))
        rounding: list[Layer] = []
        if self._rounding:
            working = self.views(self.weights.to(self._rounding).float())
            rounding = [partial(layers.rounded, dtype=self._rounding)]
        laid_out: dict[str, Weights] = {}

        def own(name: str) -> Weights:
            weight = _by_tap(working[f"{name}.weight"]).contiguous()
            grads = torch.zeros_like(weight, dtype=self.weights.dtype), self.grad[f"{name}.bias"]
            laid_out[name] = Weights(weight, working[f"{name}.bias"], *grads)
            return laid_out[name]

        chain = [*rounding]
        for index, block in enumerate(self._plan.blocks):
            weights = own(f"blocks.{index}")
            if block.letter == "N":
                chain += [partial(layers.norm, own=weights), *rounding]
                continue
            mix: list[Layer] = [
                partial(layers.convolve, own=weights, dilation=block.dilation),
                layers.relu,
                *rounding,
            ]
            if block.letter == "T":
                chain += mix
            else:
                chain += [partial(layers.spread, graph=self._graph), *mix] * GRAPH_PASSES[block.letter]
        closing = WideConvolution(own("closing"))
        for layer in (
            closing,
            partial(layers.norm, own=own("norm")),
            partial(layers.convolve, own=own("head")),
        ):
            chain += [layer, *rounding]

        def finish() -> None:
            closing.finish()
            for name, weights in laid_out.items():
                _by_tap(self.grad[f"{name}.weight"]).copy_(weights.weight_grad)

        return chain, finish


def flops(spec: ModelSpec, run_length: int) -> float:
    """For runs that lie far apart. Each product is computed three times: forward, and for two gradients."""
    shape = plan(spec)
    windows = min(run_length, max(_STRETCH_STARTS, spec.horizon) + 1)
    rows, products = spec.lookback + windows - 1, 0.0
    for block in shape.blocks:
        if block.letter == "T":
            rows -= block.dilation
            products += 3 * rows * block.taps * block.channels_in * block.channels_out
        elif block.letter != "N":
            each = block.channels_in * (3 * block.channels_out + 2 * shape.nodes)
            products += GRAPH_PASSES[block.letter] * rows * each
    taps, channels, outputs = shape.closing.taps, shape.closing.channels_in, spec.horizon + windows - 1
    spectral = layers.spectral_products(rows, taps, channels)
    products += 3 * channels * (channels * min(spectral, taps * outputs) + outputs * shape.features)
    return 2 * products * shape.nodes / windows


def _by_tap(weight: torch.Tensor) -> torch.Tensor:
    """A view of a convolution's or dense layer's weight as (taps, in, out). A norm's stays as it is."""
    return weight if weight.dim() == 1 else weight.view(*weight.shape[:2], -1).permute(2, 1, 0)
