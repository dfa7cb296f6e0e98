"""What the compiled CPU engines share: checked arguments, buffers, and the head's share of each thread."""

from collections.abc import Mapping

import torch

from instep._engines.autograd.flat import FlatWeights
from instep._engines.cpu.expanded_head import Blocks, ExpandedHead, multiplications_saved
from instep._engines.cpu.kernels import head
from instep._engines.cpu.kernels.calls import Filled
from instep._jit.target import this_cpu
from instep._models.contract import Batch, ModelSpec, Windows


class CompiledNetwork(FlatWeights):
    """A subclass gives `_compute` and `_compute_expanded`, for the windows that `self._task` describes."""

    engine = "fast"

    def __init__(self, spec: ModelSpec, module: torch.nn.Module, precision: str) -> None:
        super().__init__(module, precision)
        self.spec = spec
        self.target = this_cpu(precision)
        self.emulated = self.target.emulates
        self.outputs = spec.horizon * spec.columns
        self._task = Filled(head.Task, columns=spec.columns, lookback=spec.lookback, anchor=bool(spec.anchor))
        # In 16 bits, the expanded terms would cancel.
        self.may_expand = precision in ("fp32", "fp64") and not self.target.outruns_torch
        self._expanded = ExpandedHead(spec, self.target, self.weight, self.grad)

    def predict(self, inputs: Windows) -> torch.Tensor:
        forecast = self.weights.new_empty(len(inputs), self.spec.horizon, self.spec.columns)
        if len(inputs):
            rows, starts = self._checked(inputs, self.spec.lookback)
            self._task.set(rows=rows, starts=starts, forecast=forecast, pull=None)
            self._compute(rows, starts, training=False)
        return forecast.to(inputs.rows.dtype)

    def backward(self, batch: Batch, scale: float) -> float:
        if len(batch.inputs) != len(batch.targets):
            raise ValueError(f"{len(batch.inputs)} input windows have {len(batch.targets)} targets")
        if not len(batch.inputs):
            self.gradient.zero_()
            return 0.0
        rows, starts = self._checked(batch.inputs, self.spec.lookback)
        target_rows, target_starts = self._checked(batch.targets, self.spec.horizon)
        scored = batch.scored
        if scored is not None:
            scored = scored.to("cpu", torch.bool).expand_as(target_rows).contiguous()
        self._task.set(rows=rows, starts=starts, target_rows=target_rows, target_starts=target_starts)
        factor = 2 * float(scale) / self.outputs
        self._task.set(scored=scored, factor=factor, forecast=None, pull=None)
        if blocks := self._blocks_to_expand(batch, starts, target_starts):
            features = self._compute_expanded(rows, starts, *self._expanded.begin(rows, blocks))
            return abs(self._expanded.finish(features, factor)) / self.outputs  # rounding may dip below 0
        squares = [own.fields["squares"] for own in self._compute(rows, starts, training=True)]
        return torch.cat(squares).sum(dtype=torch.float64).item() / self.outputs

    def _compute(self, rows: torch.Tensor, starts: torch.Tensor, *, training: bool) -> list[Filled]:
        """Return the heads that did the work."""
        raise NotImplementedError

    def _compute_expanded(
        self, rows: torch.Tensor, starts: torch.Tensor, pull: torch.Tensor, gram: torch.Tensor
    ) -> torch.Tensor:
        """Train the other layers, from d_features = factor (pull + features @ gram). Return the features."""
        raise NotImplementedError

    def _blocks_to_expand(self, batch: Batch, starts: torch.Tensor, targets: torch.Tensor) -> Blocks | None:
        if batch.scored is not None or not self.may_expand:  # the expansion cannot leave out single cells
            return None
        width, count = self.weight["head.weight"].shape[1], len(starts)
        if not multiplications_saved(self.spec, width, count, 0):
            return None
        if batch.targets.rows is not batch.inputs.rows or not targets.equal(starts + self.spec.lookback):
            return None
        blocks = Blocks.of(starts)
        return blocks if multiplications_saved(self.spec, width, count, len(blocks.sizes)) else None

    def _checked(self, windows: Windows, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        return checked(windows, length, self.spec.columns, self.weights.dtype)

    def _buffer(self, *shape: int) -> torch.Tensor:
        """Pages that no kernel touches cost no memory, so buffers are sized for the worst case."""
        return self.weights.new_empty(shape)

    def _head(self, grad: Mapping[str, torch.Tensor]) -> Filled:
        width = self.weight["head.weight"].shape[1]
        return Filled(
            head.Head,
            width=width,
            outputs=self.outputs,
            end=self.outputs,
            weight=self.weight["head.weight"],
            bias=self.weight["head.bias"],
            d_weight=grad["head.weight"],
            d_bias=grad["head.bias"],
            squares=self._buffer(self.outputs),
            forward=self._buffer(width, head.OUTPUTS).zero_(),
            backward=self._buffer(max(head.OUTPUTS, width), width),
            errors=self._buffer(head.WINDOWS, head.OUTPUTS + self.target.padding),
        )


def checked(
    windows: Windows, length: int, columns: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernels trust their addresses, so every window must be known to lie inside its table."""
    rows, starts = windows.rows, windows.starts.to("cpu", torch.int64).contiguous()
    if windows.length != length or rows.shape[1:] != (columns,) or starts.dim() != 1:
        raise ValueError(
            f"windows of {windows.length} rows in a table of {tuple(rows.shape)} "
            f"do not fit a model of {length} rows by {columns} columns"
        )
    low, high = starts.numpy().min(), starts.numpy().max()
    if low < 0 or high > len(rows) - length:
        raise IndexError(f"windows of {length} rows from {low} to {high} leave a table of {len(rows)} rows")
    return rows.to("cpu", dtype).contiguous(), starts  # no copy, for a table as the contract has it
