"""A whole training step as one CUDA graph, so that the host launches one thing and not hundreds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch

from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.reference import ReferenceNetwork

Step = Callable[[], torch.Tensor]

MOST_GRAPHS = 8  # each holds a step's activations; shapes beyond these run without a graph


@dataclass(frozen=True)
class Captured:
    """A graph reads fixed addresses: new starts and a new scale are copied into these tensors."""

    batch: Batch
    scale: torch.Tensor
    replay: Step


class GraphedNetwork(ReferenceNetwork):
    """Windows are cut on the device from a resident table. Only their starts cross the bus."""

    engine = "fast"

    def __init__(self, spec: ModelSpec, module: torch.nn.Module, precision: str, device: str) -> None:
        super().__init__(spec, module, precision, device)
        self.capture: Callable[[Step], Step] | None = _capture if self.weights.is_cuda else None
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, Captured] = {}

    def plan(self, inputs: Windows) -> Hashable:
        """Settle, on the host, whatever besides the window count decides the shapes in `forecast`."""
        return None

    def predict(self, inputs: Windows) -> torch.Tensor:
        self.plan(self._as_table(inputs))
        return super().predict(inputs)

    def backward(self, batch: Batch, scale: float) -> float:
        tables = [
            table for table in (batch.inputs.rows, batch.targets.rows, batch.scored) if table is not None
        ]
        shapes = self.plan(self._as_table(batch.inputs))
        resident = all(table.device == self.weights.device for table in tables)
        if self.capture is None or not resident or batch.inputs.rows.dtype != self.weights.dtype:
            return super().backward(batch, scale)
        key = (len(batch.inputs), shapes, *((table.data_ptr(), table.shape) for table in tables))
        if key not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS or key not in self._seen:  # once is not worth a capture
                self._remember(key)
                return super().backward(batch, scale)
            self._graphs[key] = self._captured(batch, self.capture)
        graph = self._graphs[key]
        graph.batch.inputs.starts.copy_(batch.inputs.starts)
        graph.batch.targets.starts.copy_(batch.targets.starts)
        graph.scale.fill_(scale)
        return graph.replay().item()

    def _as_table(self, inputs: Windows) -> Windows:
        """The windows as `forecast` will get them: those from another device or type arrive end to end."""
        if (inputs.rows.dtype, inputs.rows.device) == (self.weights.dtype, self.weights.device):
            return inputs
        return replace(inputs, starts=torch.arange(len(inputs)) * inputs.length)

    def _remember(self, key: Hashable) -> None:
        if len(self._seen) > 100 * MOST_GRAPHS:
            self._seen.clear()
        self._seen.add(key)

    def _captured(self, batch: Batch, capture: Callable[[Step], Step]) -> Captured:
        inputs, targets = (
            replace(windows, starts=windows.starts.to(self.weights.device, copy=True))
            for windows in (batch.inputs, batch.targets)
        )
        fixed, scale = Batch(inputs, targets, batch.scored), self.weights.new_ones(())
        return Captured(fixed, scale, capture(lambda: self._step(fixed, scale)))


def _capture(step: Step) -> Step:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # libraries set up their workspaces on first use, which capture forbids
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL has its own threads
        loss = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return loss

    return replay
