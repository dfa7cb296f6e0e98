"""The layers of the fast `stgcn` engine, on one stretch of rows laid out as (time, nodes, channels).

Each returns its output and a function from the output's gradient to the input's. That function also adds to
the gradients of the layer's weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from instep._engines.cpu.spectra import correlation_transforms
from instep._models.networks.stgcn import NORM_EPSILON

Backward = Callable[[torch.Tensor], torch.Tensor]
Step = tuple[torch.Tensor, Backward]

_PERIOD_STEP = 8  # periods are rounded up to this, so that stretches of like length share a spectrum


@dataclass(frozen=True)
class Weights:
    """A convolution's or dense layer's `weight` is (taps, in, out)."""

    weight: torch.Tensor
    bias: torch.Tensor
    weight_grad: torch.Tensor
    bias_grad: torch.Tensor


def relu(x: torch.Tensor) -> Step:
    y = x.relu_()
    return y, lambda grad: torch.ops.aten.threshold_backward(grad, y, 0)


def rounded(x: torch.Tensor, dtype: torch.dtype) -> Step:
    return x.to(dtype).to(x.dtype), lambda grad: grad.to(dtype).to(grad.dtype)


def norm(x: torch.Tensor, own: Weights) -> Step:
    shape = x.shape[-1:]
    y, mean, inverse_deviation = torch.native_layer_norm(x, shape, own.weight, own.bias, NORM_EPSILON)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        x_grad, weight_grad, bias_grad = torch.ops.aten.native_layer_norm_backward(
            grad, x, shape, mean, inverse_deviation, own.weight, own.bias, [True] * 3
        )
        own.weight_grad.add_(weight_grad)
        own.bias_grad.add_(bias_grad)
        return x_grad

    return y, backward


def spread(x: torch.Tensor, graph: torch.Tensor) -> Step:
    """The graph is symmetric, so the backward pass is the same product."""
    graphs = graph.expand(len(x), -1, -1)
    return torch.bmm(graphs, x), lambda grad: torch.bmm(graphs, grad)


def convolve(x: torch.Tensor, own: Weights, dilation: int = 1) -> Step:
    """y[t] = bias + sum over k of x[t + k * dilation] W[k]. With time outermost, a term is one product."""
    taps, nodes = len(own.weight), x.shape[1]
    rows = x.flatten(0, 1)
    count = len(rows) - (taps - 1) * dilation * nodes
    places = [slice(tap * dilation * nodes, tap * dilation * nodes + count) for tap in range(taps)]
    y = torch.addmm(own.bias, rows[places[0]], own.weight[0])
    for place, weight in zip(places[1:], own.weight[1:], strict=True):
        y.addmm_(rows[place], weight)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        grad = grad.flatten(0, 1)
        own.bias_grad.add_(grad.sum(0))
        rows_grad = torch.empty_like(rows)
        rows_grad[count:] = 0
        for tap, place in enumerate(places):
            own.weight_grad[tap].add_(rows[place].T @ grad)
            rows_grad[place].addmm_(grad, own.weight[tap].T, beta=int(tap > 0))
        return rows_grad.view_as(x)

    return y.unflatten(0, (-1, nodes)), backward


class WideConvolution:
    """`convolve` for many taps, as a product of spectra. It serves one batch, and `finish` ends it.

    With the matrices of spectra.py, y = OUT ((IN x) . (TAPS W)), where the dot is one product of channel
    matrices for each of about 1.5 * len(x) terms. The plain sum has taps * len(y) such products.
    """

    def __init__(self, own: Weights) -> None:
        self._own = own
        self._spectra: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by period, with their gradients

    def __call__(self, x: torch.Tensor) -> Step:
        own = self._own
        taps, channels, _ = own.weight.shape
        if spectral_products(len(x), taps, channels) >= taps * (len(x) - taps + 1):
            return convolve(x, own)
        period = _period(len(x))
        transform_in, transform_taps, transform_out = correlation_transforms(period, taps, x.dtype)
        transform_in, transform_out = transform_in[:, : len(x)], transform_out[: len(x) - taps + 1]
        if period not in self._spectra:
            spectrum = _along_time(transform_taps, own.weight)
            self._spectra[period] = spectrum, torch.zeros_like(spectrum, dtype=own.weight_grad.dtype)
        spectrum, spectrum_grad = self._spectra[period]
        terms = _along_time(transform_in, x)

        def backward(grad: torch.Tensor) -> torch.Tensor:
            own.bias_grad.add_(grad.sum(0).sum(0))
            products_grad = _along_time(transform_out.T, grad)
            if spectrum_grad.dtype == terms.dtype:
                spectrum_grad.baddbmm_(terms.mT, products_grad)
            else:
                spectrum_grad.add_(torch.bmm(terms.mT, products_grad))
            return _along_time(transform_in.T, torch.bmm(products_grad, spectrum.mT))

        return _along_time(transform_out, torch.bmm(terms, spectrum)).add_(own.bias), backward

    def finish(self) -> None:
        for period, (_, grad) in self._spectra.items():
            transform_taps = correlation_transforms(period, len(self._own.weight), grad.dtype)[1]
            self._own.weight_grad.add_(_along_time(transform_taps.T, grad))


def spectral_products(rows: int, taps: int, channels: int) -> float:
    """What the spectral form costs, transforms included, counted in products of channel matrices."""
    terms = 3 * _period(rows) // 2 - 1
    return terms * (1 + (2 * rows - taps + 1) / channels)


def _period(rows: int) -> int:
    return -(-rows // _PERIOD_STEP) * _PERIOD_STEP


def _along_time(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (matrix @ x.flatten(1)).unflatten(1, x.shape[1:])
