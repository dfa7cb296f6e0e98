"""`cnn2d` as one matrix product."""

import torch

from instep._engines.autograd.network import ReferenceNetwork
from instep._models.contract import Windows
from instep._models.networks.cnn2d import Cnn2d


class FastCnn2d(ReferenceNetwork):
    """A convolution with one output channel leaves a CPU's matrix units idle, so this uses one product.

    The channels are equal, so their kernels add to one, K. With P = K' X for the window X, output j is the
    sum over k of P[k, j + k]. Reading P with rows one cell longer lines those diagonals up as columns.
    """

    engine = "fast"
    module: Cnn2d

    def forecast(self, inputs: Windows) -> torch.Tensor:
        conv, head, columns = self.module.conv, self.module.head, self.spec.columns
        windows = inputs.copied_out()
        last = windows[:, -1:].clone()
        if self.spec.anchor:
            windows -= last
        kernel = conv.weight.sum((0, 1)).T
        products = torch.bmm(kernel.expand(len(windows), -1, -1), windows.to(self.working_dtype))
        skewed = torch.nn.functional.pad(products.flatten(1), (0, len(kernel))).unflatten(
            1, (-1, columns + 1)
        )
        features = skewed[:, :, : head.in_features].sum(1) + conv.bias
        output = head(features).unflatten(1, self.module.forecast_shape).to(self.weights.dtype)
        return output + last if self.spec.anchor else output
