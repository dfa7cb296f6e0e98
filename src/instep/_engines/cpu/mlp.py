"""`mlp` on the compiled engine. The module builds the features, and kernels/mlp.py does the rest."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from threading import Lock

import numpy as np
import torch
from torch import nn

from instep._base.order.batches import share
from instep._base.workers import worker_count
from instep._engines.autograd.flat import FlatWeights
from instep._engines.cpu.compiled import checked
from instep._engines.cpu.kernels import mlp, scaling
from instep._engines.cpu.kernels.calls import Compiled, Filled
from instep._engines.cpu.kernels.dense import Dense
from instep._jit.target import this_cpu
from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.formulas.mlp import BY_LEAD, SHARE
from instep._models.networks.mlp import Mlp
from instep._models.transform import FARTHEST, ROUNDING, arguments, scaled_batch

TILE = 128  # windows that go through the encoder together
BLOCK = 288  # the most cells that go through the head together, so that they stay in the second-level cache
FEWEST_WINDOWS = 32  # for a thread; with fewer, its copy of the gradient costs more than it saves


@dataclass(frozen=True)
class Featured:
    """Windows as the kernel reads them."""

    inputs: range  # which of the pieces' windows
    columns: int
    pieces: list[torch.Tensor]
    places: np.ndarray  # a `mlp.Piece` for each
    window_pieces: int
    lead_pieces: int


class FastMlp(FlatWeights):
    """Each thread takes a fixed share of the windows and sums its own gradient, so results repeat exactly."""

    engine = "fast"

    def __init__(self, spec: ModelSpec, module: Mlp, precision: str) -> None:
        super().__init__(module, precision)
        self.spec, self.target, self._module = spec, this_cpu(precision), module
        self._task = Filled(
            mlp.MlpTask,
            horizon=spec.horizon,
            lags=module.lags.shape[1],
            by_lead=BY_LEAD,
            quantiles=len(spec.quantiles),
            share=SHARE,
            spreading=module.spreading.contiguous(),
            tilts=2 * torch.tensor(spec.quantiles, dtype=torch.float32) - 1,
            lead=self.weight["lead"],
        )
        self._jobs: list[Filled] = []
        self._predicting = Lock()  # Several threads may build features at once, but there is one task.
        self._kernel, self._scaling = (Compiled(own, self.target) for own in (mlp.mlp, scaling.scale_windows))

    @staticmethod
    def supports(spec: ModelSpec, precision: str) -> bool:
        in_singles = precision == "fp32" or this_cpu(precision).multiplies_pairs
        return in_singles and spec.loss == "pinball" and len(spec.quantiles) > 1 and not spec.anchor

    def scaled(self, batch: Batch) -> Batch:
        """`scaled_batch`, in one pass over the table."""
        spec, beside, count = self.spec, batch.inputs.beside, len(batch.inputs)
        if batch.inputs.rows.shape[1] > 1 or spec.scaling != "window" or not spec.masked:
            return scaled_batch(spec, batch)
        rows, starts = checked(batch.inputs, spec.lookback, 1, torch.float64)
        target_rows, target_starts = checked(batch.targets, spec.horizon, 1, torch.float64)
        windows, targets, zero = (
            self.weights.new_empty(count, length, 1) for length in (spec.lookback, spec.horizon, 1)
        )
        job = Filled(scaling.ScalingJob, lookback=spec.lookback, horizon=spec.horizon, season=spec.season)
        job.set(
            limits=np.array([FARTHEST, ROUNDING]),
            filled=np.empty(spec.lookback),
            seen=np.empty(spec.lookback),
        )
        job.set(count=count, rows=rows, starts=starts, windows=windows, scaled_zero=zero)
        job.set(target_rows=target_rows, target_starts=target_starts.view(count), targets=targets)
        job.set(observed=beside["observed"].bool().reshape(count, spec.lookback).contiguous())
        job.set(**{name: beside[name].double().reshape(count).contiguous() for name in ("zero", "quiet")})
        self._scaling([job])
        scored = None if batch.scored is None else _plain(replace(batch.targets, rows=batch.scored))
        inputs = Windows.of(windows, ChainMap({"zero": zero}, beside))  # type: ignore[arg-type]
        return Batch(inputs, Windows.of(targets), None if scored is None else scored.flatten(0, 1))

    def prepared(self, batch: Batch, sizes: Sequence[int]) -> list[Featured]:
        """What `backward` needs of several steps' unscaled windows, which lie end to end in `batch`."""
        whole = self._with_targets(self.scaled(batch))
        return [replace(whole, inputs=range(*ends)) for ends in pairwise([0, *accumulate(sizes)])]

    def predict(self, inputs: Windows) -> torch.Tensor:
        spec, count, columns = self.spec, len(inputs), inputs.rows.shape[1]
        row = self.target.whole_panels(count * columns)
        forecast = self.weights.new_empty(spec.horizon, len(spec.quantiles), row)
        if count:
            given = self._featured(inputs, [])
            with self._predicting:
                self._task.set(forecast=forecast, forecast_row=row)
                self._compute(given)
        by_window = forecast[..., : count * columns].unflatten(2, (count, columns)).permute(2, 0, 3, 1)
        return by_window.to(inputs.rows.dtype, memory_format=torch.contiguous_format, copy=True)

    def backward(self, batch: Batch | Featured, scale: float) -> float:
        if not len(batch.inputs):
            self.gradient.zero_()
            return 0.0
        given = batch if isinstance(batch, Featured) else self._with_targets(batch)
        terms = self.spec.horizon * given.columns * len(self.spec.quantiles)
        self._task.set(forecast=None, factor=float(scale) / terms)
        jobs = self._compute(given)
        for other in jobs[1:]:
            self.gradient += other.fields["gradient"]
        return float(sum(job.fields["loss"][0] for job in jobs)) / terms

    def _with_targets(self, batch: Batch) -> Featured:
        targets = _plain(batch.targets).float()
        scored = targets.new_ones(())
        if batch.scored is not None:
            scored = _plain(replace(batch.targets, rows=batch.scored)).float()
        cells = [own.transpose(1, 2).flatten(0, 1)[..., None] for own in (targets, scored.expand_as(targets))]
        return self._featured(batch.inputs, cells)

    def _featured(self, inputs: Windows, cells: list[torch.Tensor]) -> Featured:
        """`cells` are the targets, and which of them are scored."""
        windows = _plain(inputs).float()
        given = self._module.features(windows, **arguments(self._module, windows, inputs.beside))
        count, columns, usual = len(windows), windows.shape[2], given.usual[..., None]
        fixed = [usual, *(cells or [usual, usual]), given.lagged]
        of_window = [piece[:, None] for piece in (given.pooled, *given.of_window)]
        self._check(count * columns, fixed, of_window, given.of_leads)
        pieces = [*fixed, *of_window, *given.of_leads]
        places = np.array([(piece.data_ptr(), piece.shape[2], *piece.stride()) for piece in pieces])
        return Featured(range(count), columns, pieces, places, len(of_window), len(given.of_leads))

    def _compute(self, given: Featured) -> list[Filled]:
        """Return the jobs that did the work."""
        self._task.set(pieces=given.places, window_pieces=given.window_pieces, lead_pieces=given.lead_pieces)
        first, count = given.inputs.start * given.columns, len(given.inputs) * given.columns
        panel = self.target.panel
        panels = range(-(-count // panel))
        cores = max(torch.get_num_threads(), worker_count() // 2)  # the other workers prepare batches
        threads = max(1, min(cores, count // max(FEWEST_WINDOWS, panel)))
        while len(self._jobs) < threads:
            self._jobs.append(self._job(torch.empty_like(self.gradient) if self._jobs else self.gradient))
        for thread, job in enumerate(self._jobs[:threads]):
            own = share(panels, thread, threads)
            job.set(begin=first + own.start * panel, end=first + min(own.stop * panel, count))
        self._kernel(self._jobs[:threads])
        return self._jobs[:threads]

    def _check(
        self,
        count: int,
        fixed: list[torch.Tensor],
        of_window: list[torch.Tensor],
        of_leads: list[torch.Tensor],
    ) -> None:
        """The kernel trusts its addresses."""
        module, horizon = self._module, self.spec.horizon
        widths = [sum(piece.shape[2] for piece in some) for some in (of_window, [fixed[-1], *of_leads])]
        if (
            widths != [self.weight["encoder.0.weight"].shape[1], module.first.in_features - 1 - BY_LEAD]
            or any(piece.shape[:2] != (count, horizon) for piece in (*fixed, *of_leads))
            or any(len(piece) != count for piece in of_window)
            or any(piece.dtype != torch.float32 for piece in (*fixed, *of_window, *of_leads))
        ):
            shapes = [tuple(piece.shape) for piece in (*fixed, *of_window, *of_leads)]
            raise ValueError(f"features and targets of the shapes {shapes} do not fit this model")

    def _job(self, gradient: torch.Tensor) -> Filled:
        module, grad, panel, horizon = (
            self._module,
            self.views(gradient),
            self.target.panel,
            self.spec.horizon,
        )
        names = {id(value): name for name, value in module.named_parameters()}
        blocks = -(-horizon // max(1, BLOCK // panel))
        leads = -(-horizon // blocks)
        # An odd number of cache lines, so that a column does not crowd a few cache sets.
        line = self.target.padding
        tile_row, block_row = ((-(-size // line) | 1) * line for size in (TILE, leads * panel))

        def layers(parts: list[nn.Module], row: int) -> list[Filled]:
            made: list[Filled] = []
            for part, after in pairwise([*parts, None]):
                if not isinstance(part, nn.Linear):
                    continue
                outputs, inputs = part.weight.shape
                values = gradient.new_empty(outputs, row)
                layer = Filled(Dense, inputs=inputs, outputs=outputs, values=values, d_values=values)
                layer.set(below=made[-1].fields["values"] if made else gradient.new_empty(inputs, row))
                layer.set(slopes=torch.empty_like(values) if isinstance(after, nn.GELU) else None)
                for field, value in part.named_parameters():
                    name = names[id(value)]
                    layer.set(**{field: self.weight[name], f"d_{field}": grad[name]})
                made.append(layer)
            return made

        encoder = layers([*module.encoder, module.to_head], tile_row)
        encoder[-1].set(d_values=torch.empty_like(encoder[-1].fields["values"]))
        head, (linear,) = layers([module.first, *module.head], block_row), layers([module.linear], tile_row)
        linear.set(below=encoder[0].fields["below"])  # whose first rows are the pooled window
        job = Filled(
            mlp.MlpJob, task=self._task, tile=TILE, tile_row=tile_row, leads=leads, block_row=block_row
        )
        job.set(encoder=encoder, encoder_depth=len(encoder), head=head, head_depth=len(head), linear=linear)
        job.set(gradient=gradient, gradient_size=len(gradient), d_lead=grad["lead"], loss=np.zeros(1))
        rows = {"cells": 2, "gaps": len(self.spec.quantiles), "quantiles": len(self.spec.quantiles)}
        job.set(**{name: gradient.new_empty(count, block_row) for name, count in rows.items()})
        return job


def _plain(windows: Windows) -> torch.Tensor:
    """`copied_out`, with no copy where the windows are laid end to end."""
    count, length = len(windows), windows.length
    if len(windows.rows) == count * length and np.array_equal(windows.starts, np.arange(count) * length):
        return windows.rows.unflatten(0, (count, length))
    return windows.copied_out()
