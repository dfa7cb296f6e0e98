"""`lstm` and `stacked-lstm` on the compiled engine. The algebra is in kernels/tiles.py and cells.py."""

from itertools import pairwise

import torch

from instep._base.order.batches import share
from instep._engines.cpu.compiled import CompiledNetwork
from instep._engines.cpu.kernels import cells, tiles
from instep._engines.cpu.kernels.calls import Compiled, Filled
from instep._models.contract import ModelSpec
from instep._models.networks.lstm import WIDTHS, Lstm

TILE = 48  # windows that go through time together: whole register blocks, and whole runs of 8
FEWEST_WINDOWS = 6  # for a thread; with fewer, its copy of the gradient costs more than it saves
PARAMETERS = {"w_input": "weight_ih", "w_hidden": "weight_hh", "b_input": "bias_ih", "b_hidden": "bias_hh"}


class FastLstm(CompiledNetwork):
    """Each thread takes a fixed share of the windows and sums its own gradient, so results repeat exactly."""

    def __init__(self, spec: ModelSpec, module: Lstm, precision: str) -> None:
        super().__init__(spec, module, precision)
        self._kernel = Compiled(tiles.lstm, self.target)
        self._sizes = list(pairwise([spec.columns, *WIDTHS[spec.name]]))
        self._packed = [
            {
                "input_forward": self._buffer(inputs, 4 * width),
                "hidden_forward": self._buffer(width, 4 * width),
                "input_backward": self._buffer(4 * width, inputs) if index else None,
                "hidden_backward": self._buffer(4 * width, width),
            }
            for index, (inputs, width) in enumerate(self._sizes)
        ]
        self._gradients = [self.gradient]
        self._jobs = [self._job(self.gradient)]

    def _compute(self, rows: torch.Tensor, starts: torch.Tensor, *, training: bool) -> list[Filled]:
        threads = max(1, min(torch.get_num_threads(), len(starts) // FEWEST_WINDOWS))
        while len(self._jobs) < threads:
            self._gradients.append(torch.empty_like(self.gradient))
            self._jobs.append(self._job(self._gradients[-1]))
        jobs = self._jobs[:threads]
        jobs[0].set(packing=True)
        self._kernel(jobs[:1])
        for thread, job in enumerate(jobs):
            own = share(range(len(starts)), thread, threads)
            job.set(packing=False, begin=own.start, end=own.stop)
        self._kernel(jobs)
        if training:
            for other in self._gradients[1:threads]:
                self.gradient += other
        return [job.fields["head"] for job in jobs]

    def _compute_expanded(
        self, rows: torch.Tensor, starts: torch.Tensor, pull: torch.Tensor, gram: torch.Tensor
    ) -> torch.Tensor:
        features = torch.empty_like(pull)
        self._task.set(pull=pull, gram=gram, features=features)
        self._compute(rows, starts, training=True)
        return features

    def _job(self, gradient: torch.Tensor) -> Filled:
        grad, padding, slots = self.views(gradient), self.target.padding, self.spec.lookback * TILE
        below_row = self.spec.columns
        below, d_below = self._buffer(slots, below_row), None
        layers = []
        for index, (inputs, width) in enumerate(self._sizes):
            has_above = index + 1 < len(self._sizes)
            names = {field: f"layers.{index}.{name}_l0" for field, name in PARAMETERS.items()}
            layer = Filled(
                cells.Layer, inputs=inputs, width=width, has_above=has_above, **self._packed[index]
            )
            layer.set(**{field: self.weight[name] for field, name in names.items()})
            layer.set(**{f"d_{field}": grad[name] for field, name in names.items()})
            layer.set(
                input_sums=self._buffer(inputs, 4 * width),
                hidden_sums=self._buffer(width, 4 * width),
                below=below,
                below_row=below_row,
                d_below=d_below,
                gates=self._buffer(slots + TILE, 6 * width + padding),
                hidden=self._buffer(slots, width + padding),
                d_hidden=self._buffer(slots if has_above else TILE, width + padding),
                d_cell=self._buffer(TILE, width),
                offsets=self._buffer(TILE, 4 * width + padding),
                projected=None if index else self._buffer(slots, 4 * width + padding),
                places=torch.empty(TILE, dtype=torch.int64),
            )
            layers.append(layer)
            below, d_below, below_row = layer.fields["hidden"], layer.fields["d_hidden"], width + padding
        return Filled(
            tiles.LstmJob, task=self._task, head=self._head(grad), layers=layers, depth=len(layers), tile=TILE
        )
