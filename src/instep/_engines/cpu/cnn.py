"""`cnn` on the compiled engine. Nearly all its work is the head: kernels/head.py or expanded_head.py."""

import torch

from instep._base.order.batches import share
from instep._engines.autograd.network import PRECISIONS
from instep._engines.cpu.compiled import CompiledNetwork
from instep._engines.cpu.kernels import head
from instep._engines.cpu.kernels.calls import Compiled, Filled
from instep._models.contract import ModelSpec
from instep._models.networks.cnn import FILTERS, WIDTH, Cnn


class FastCnn(CompiledNetwork):
    """Threads divide the head by outputs, so each owns its rows of the large gradient and none is copied.

    The convolution has one position, so it is a matrix product. With the anchor, the last row is all zeros
    and its tap drops out.
    """

    def __init__(self, spec: ModelSpec, module: Cnn, precision: str) -> None:
        super().__init__(spec, module, precision)
        self._kernel = Compiled(head.head_alone, self.target)
        self._taps = WIDTH - 1 if spec.anchor else WIDTH
        self._jobs: list[Filled] = []
        self._features = self._buffer(1, 0, FILTERS + self.target.padding)  # then each thread's d_features

    def _compute(self, rows: torch.Tensor, starts: torch.Tensor, *, training: bool) -> list[Filled]:
        x, jobs = self._inputs(rows, starts), self._divide(len(starts))
        features, d_features, *others = self._features[: 1 + len(jobs), : len(starts), :FILTERS]
        torch.clamp_min(self._convolved(x), 0, out=features)
        self._kernel(jobs)
        if training:
            self._convolution_backward(x, features, sum(others, d_features))
        return [job.fields["head"] for job in jobs]

    def _compute_expanded(
        self, rows: torch.Tensor, starts: torch.Tensor, pull: torch.Tensor, gram: torch.Tensor
    ) -> torch.Tensor:
        x, factor = self._inputs(rows, starts), self._task.fields["factor"]
        features = self._convolved(x).relu_()
        self._convolution_backward(x, features, torch.addmm(pull, features, gram, beta=factor, alpha=factor))
        return features

    def _inputs(self, rows: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        recent = starts[:, None] + torch.arange(self.spec.lookback - WIDTH, self.spec.lookback)
        x = rows.index_select(0, recent.flatten()).view(len(starts), WIDTH, -1)
        return self._operand(x[:, :-1] - x[:, -1:] if self.spec.anchor else x).flatten(1)

    def _convolved(self, x: torch.Tensor) -> torch.Tensor:
        filters = self._operand(self.weight["conv.weight"][:, :, : self._taps].transpose(1, 2).flatten(1))
        return self._operand(torch.addmm(self.weight["conv.bias"], x, filters.T))

    def _convolution_backward(
        self, x: torch.Tensor, features: torch.Tensor, d_features: torch.Tensor
    ) -> None:
        d_active = torch.ops.aten.threshold_backward(d_features, features, 0)
        torch.sum(d_active, 0, out=self.grad["conv.bias"])
        d_filters = (self._operand(d_active).T @ x).view(FILTERS, self._taps, -1)
        for tap in range(WIDTH):
            self.grad["conv.weight"][:, :, tap] = d_filters[:, tap] if tap < self._taps else 0

    def _divide(self, count: int) -> list[Filled]:
        panel = self.target.panel
        panels = range(self.target.whole_panels(self.outputs) // panel)
        threads = min(torch.get_num_threads(), len(panels))
        layers, room, row = self._features.shape
        if layers <= threads or room < count:
            self._features = self._buffer(1 + threads, max(room, count), row)
        while len(self._jobs) < threads:
            self._jobs.append(Filled(head.HeadJob, task=self._task, head=self._head(self.grad)))
        for thread, job in enumerate(self._jobs[:threads]):
            own = share(panels, thread, threads)
            job.fields["head"].set(begin=own.start * panel, end=min(own.stop * panel, self.outputs))
            job.set(count=count, features=self._features[0], d_features=self._features[1 + thread])
        return self._jobs[:threads]

    def _operand(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(PRECISIONS[self.target.precision]).to(values.dtype)
