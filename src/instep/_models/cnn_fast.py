"""`cnn` on the compiled engine. Nearly all its work is the head, which native/head.py fuses with the loss."""

import torch

from instep._models.cnn import FILTERS, WIDTH, Cnn
from instep._models.compiled import CompiledNetwork
from instep._models.contract import ModelSpec
from instep._models.native import head
from instep._models.native.calls import Compiled, Filled
from instep._models.reference import PRECISIONS
from instep._order.batches import share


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
        count, taps = len(starts), self._taps
        recent = starts[:, None] + torch.arange(self.spec.lookback - WIDTH, self.spec.lookback)
        x = rows.index_select(0, recent.flatten()).view(count, WIDTH, -1)
        x = self._operand(x[:, :taps] - x[:, taps:] if self.spec.anchor else x).flatten(1)
        filters = self._operand(self.weight["conv.weight"][:, :, :taps].transpose(1, 2).flatten(1))
        jobs = self._divide(count)
        features, d_features, *others = self._features[: 1 + len(jobs), :count, :FILTERS]
        torch.clamp_min(self._operand(torch.addmm(self.weight["conv.bias"], x, filters.T)), 0, out=features)
        self._kernel(jobs)
        if training:
            d_active = torch.ops.aten.threshold_backward(sum(others, d_features), features, 0)
            torch.sum(d_active, 0, out=self.grad["conv.bias"])
            d_filters = (self._operand(d_active).T @ x).view(FILTERS, taps, -1)
            for tap in range(WIDTH):
                self.grad["conv.weight"][:, :, tap] = d_filters[:, tap] if tap < taps else 0
        return [job.fields["head"] for job in jobs]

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
            self._assign(job.fields["head"], count, range(self.outputs)[own.start * panel : own.stop * panel])
            job.set(count=count, features=self._features[0], d_features=self._features[1 + thread])
        return self._jobs[:threads]

    def _operand(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(PRECISIONS[self.target.precision]).to(values.dtype)
