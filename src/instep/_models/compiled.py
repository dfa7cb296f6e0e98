"""What the compiled CPU engines share: checked arguments, buffers, and the head's share of each thread."""

from collections.abc import Mapping

import torch

from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.flat import FlatWeights
from instep._models.native import gram, head
from instep._models.native.calls import Filled
from instep._models.native.target import this_cpu


class CompiledNetwork(FlatWeights):
    """A subclass gives `_compute`, which does the windows that `self._task` describes."""

    engine = "fast"

    def __init__(self, spec: ModelSpec, module: torch.nn.Module, precision: str) -> None:
        super().__init__(module, precision)
        self.spec = spec
        self.target = this_cpu(precision)
        self.outputs = spec.horizon * spec.columns
        self._task = Filled(head.Task, columns=spec.columns, lookback=spec.lookback, anchor=bool(spec.anchor))

    def predict(self, inputs: Windows) -> torch.Tensor:
        forecast = self.weights.new_empty(len(inputs), self.spec.horizon, self.spec.columns)
        if len(inputs):
            rows, starts = self._checked(inputs, self.spec.lookback)
            self._task.set(rows=rows, starts=starts, forecast=forecast)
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
        self._task.set(scored=scored, factor=2 * float(scale) / self.outputs, forecast=None)
        heads = self._compute(rows, starts, training=True)
        terms = [own.fields["squares"] for own in heads]
        terms += [own.fields["gram"].fields["cross"] for own in heads if own.fields["gram"].fields["used"]]
        return (
            abs(torch.cat(terms).sum(dtype=torch.float64).item()) / self.outputs
        )  # rounding may dip below 0

    def _compute(self, rows: torch.Tensor, starts: torch.Tensor, *, training: bool) -> list[Filled]:
        """Return the heads that did the work."""
        raise NotImplementedError

    def _checked(self, windows: Windows, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The kernels trust their addresses, so every window must be known to lie inside its table."""
        rows, starts = windows.rows, windows.starts.to("cpu", torch.int64).contiguous()
        if windows.length != length or rows.shape[1:] != (self.spec.columns,) or starts.dim() != 1:
            raise ValueError(
                f"windows of {windows.length} rows in a table of {tuple(rows.shape)} "
                f"do not fit a model of {length} rows by {self.spec.columns} columns"
            )
        low, high = starts.numpy().min(), starts.numpy().max()
        if low < 0 or high > len(rows) - length:
            raise IndexError(
                f"windows of {length} rows from {low} to {high} leave a table of {len(rows)} rows"
            )
        return rows.to(self.weights).contiguous(), starts  # no copy, for a table as the contract has it

    def _buffer(self, *shape: int) -> torch.Tensor:
        """Pages that no kernel touches cost no memory, so buffers are sized for the worst case."""
        return self.weights.new_empty(shape)

    def _assign(self, own: Filled, windows: int, outputs: range) -> None:
        """Give a head its outputs, and choose its method.

        The expanded square cannot leave out single cells, and in 16 bits its terms would cancel.
        """
        task = self._task.fields
        allowed = task["forecast"] is None and task["scored"] is None and 1e-20 < abs(task["factor"]) < 1e20
        allowed = allowed and self.target.precision in ("fp32", "fp64")
        own.set(begin=outputs.start, end=outputs.stop)
        own.fields["gram"].set(used=allowed and gram.pays(windows, len(outputs), own.fields["width"]))

    def _head(self, grad: Mapping[str, torch.Tensor]) -> Filled:
        width = self.weight["head.weight"].shape[1]
        return Filled(
            head.Head,
            width=width,
            outputs=self.outputs,
            weight=self.weight["head.weight"],
            bias=self.weight["head.bias"],
            d_weight=grad["head.weight"],
            d_bias=grad["head.bias"],
            squares=self._buffer(self.outputs),
            forward=self._buffer(width, head.OUTPUTS).zero_(),
            backward=self._buffer(head.OUTPUTS, width),
            errors=self._buffer(head.WINDOWS, head.OUTPUTS + self.target.padding),
            gram=Filled(
                gram.Gram,
                width=width,
                pulled=self._buffer(gram.ROWS, width),
                **{name: self._buffer(width, width) for name in ("matrix", "packed", "moments")},
                **{name: self._buffer(width) for name in ("totals", "cross")},
            ),
        )
