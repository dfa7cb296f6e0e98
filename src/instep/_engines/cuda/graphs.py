"""A whole training step as one CUDA graph, so that the host launches one thing and not hundreds."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from instep._engines.autograd.network import ReferenceNetwork
from instep._models.contract import Batch, ModelSpec, Windows

# Each item queues one stage of a step on the device, and is the loss.
Stages = Callable[[], Iterator[torch.Tensor]]

MOST_GRAPHS = 8  # each holds a step's activations; shapes beyond these run without a graph


@dataclass(frozen=True)
class Captured:
    """A graph reads fixed addresses: new starts and a new scale are copied into these tensors."""

    batch: Batch
    scale: torch.Tensor
    replay: Stages


class GraphedNetwork(ReferenceNetwork):
    """Windows are cut on the device from a resident table. Only their starts cross the bus.

    The module ends in a dense `head`, whose gradient is `gradient[head_start:]`. If `after_head` is set, a
    step has two stages, and it is called between them: that part is final then, and can be reduced.
    """

    engine = "fast"

    def __init__(
        self, spec: ModelSpec, module: Any, precision: str, device: str, kernels: str = "cudnn"
    ) -> None:
        super().__init__(spec, module, precision, device)
        self._head: torch.nn.Module = module.head
        self.head_start = len(self.weights) - sum(value.numel() for value in self._head.parameters())
        self.after_head: Callable[[], None] | None = None
        self.capture: Callable[[Stages, int], Stages] | None = _capture if self.weights.is_cuda else None
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, Captured] = {}

    def plan(self, inputs: Windows) -> Hashable:
        """Settle, on the host, whatever besides the window count decides the shapes in `forecast`."""
        return None

    def predict(self, inputs: Windows) -> torch.Tensor:
        self.plan(self._as_table(inputs))
        return super().predict(inputs)

    def backward(self, batch: Batch, scale: float) -> float:
        if graph := self._graph_for(batch):
            graph.batch.inputs.starts.copy_(batch.inputs.starts)
            graph.batch.targets.starts.copy_(batch.targets.starts)
            graph.scale.fill_(scale)
        stages = graph.replay() if graph else self._stages(batch, scale)
        loss = next(stages)
        if self.after_head:
            self.after_head()
            next(stages)
        return loss.item()

    def _stages(self, batch: Batch, scale: float | torch.Tensor) -> Iterator[torch.Tensor]:
        if self.after_head is None:
            yield self._step(batch, scale)
            return
        entering: list[torch.Tensor] = []
        with torch.enable_grad(), self._head.register_forward_pre_hook(lambda _, args: entering.extend(args)):
            loss = self._loss(batch)
            scaled = loss * scale
        head, views = list(self._head.parameters()), list(self.grad.values())
        *gradients, d_features = torch.autograd.grad(scaled, [*head, *entering])
        torch._foreach_copy_(views[-len(head) :], gradients)
        yield loss.detach()
        gradients = list(torch.autograd.grad(entering, self._working[: -len(head)], d_features))
        torch._foreach_copy_(views[: -len(head)], gradients)
        yield loss.detach()

    def _graph_for(self, batch: Batch) -> Captured | None:
        tables = [rows for rows in (batch.inputs.rows, batch.targets.rows, batch.scored) if rows is not None]
        shapes = self.plan(self._as_table(batch.inputs))
        resident = all(table.device == self.weights.device for table in tables)
        if self.capture is None or not resident or batch.inputs.rows.dtype != self.weights.dtype:
            return None
        stages = 2 if self.after_head else 1
        key = (len(batch.inputs), shapes, stages, *((table.data_ptr(), table.shape) for table in tables))
        if key not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS or key not in self._seen:  # once is not worth a capture
                self._remember(key)
                return None
            inputs, targets = (
                replace(windows, starts=windows.starts.to(self.weights.device, copy=True))
                for windows in (batch.inputs, batch.targets)
            )
            fixed, scale = Batch(inputs, targets, batch.scored), self.weights.new_ones(())
            self._graphs[key] = Captured(
                fixed, scale, self.capture(lambda: self._stages(fixed, scale), stages)
            )
        return self._graphs[key]

    def _as_table(self, inputs: Windows) -> Windows:
        """The windows as `forecast` will get them: those from another device or type arrive end to end."""
        if (inputs.rows.dtype, inputs.rows.device) == (self.weights.dtype, self.weights.device):
            return inputs
        return replace(inputs, starts=torch.arange(len(inputs)) * inputs.length)

    def _remember(self, key: Hashable) -> None:
        if len(self._seen) > 100 * MOST_GRAPHS:
            self._seen.clear()
        self._seen.add(key)


def _capture(stages: Stages, count: int) -> Stages:
    """A graph for each stage. They share their memory, since a later one reads what an earlier one left."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # libraries set up their workspaces on first use, which capture forbids
        list(stages())
    torch.cuda.current_stream().wait_stream(side)
    graphs, pool, running = (
        [torch.cuda.CUDAGraph() for _ in range(count)],
        torch.cuda.graph_pool_handle(),
        stages(),
    )
    for graph in graphs:
        # NCCL has threads of its own, which must stay free to call CUDA.
        with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
            loss = next(running)

    def replay() -> Iterator[torch.Tensor]:
        for graph in graphs:
            graph.replay()
            yield loss

    return replay
