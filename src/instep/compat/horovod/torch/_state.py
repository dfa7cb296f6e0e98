"""Start every rank from the root's weights and optimizer state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from instep._base.errors import InputError
from instep.compat.horovod._basics import rank
from instep.compat.horovod._objects import broadcast_object
from instep.compat.horovod._operations import Broadcast, check_dense, digest
from instep.compat.horovod._session import ProcessSet, channel_of, check_root, global_process_set
from instep.compat.horovod.torch._optimizer import load_in_place


def broadcast_parameters(params: Any, root_rank: int, process_set: ProcessSet = global_process_set) -> None:
    """In place. `params` is a state dict, or holds tensors or (name, tensor) pairs."""
    if isinstance(params, torch.nn.Module | torch.Tensor):
        raise InputError(f"params is a {type(params).__name__}. Pass model.state_dict(), or a list.")
    items = params.items() if isinstance(params, Mapping) else params
    pairs = sorted(
        (item if isinstance(item, tuple) else ("", item) for item in items), key=lambda p: str(p[0])
    )
    tensors, names = [tensor for _, tensor in pairs], f" (names {digest(str([name for name, _ in pairs])):x})"
    check_dense(tensors)
    root = check_root(root_rank, process_set)
    channel_of(process_set).run(Broadcast(tensors, root, "broadcast_parameters", names))


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """The root's state and settings. With no state yet, all take a step of zero gradients, as in Horovod."""
    plain = getattr(optimizer, "plain_class", type(optimizer))
    is_root = rank() == root_rank
    own = tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict()) if is_root else None
    state = broadcast_object(own, root_rank, "broadcast_optimizer_state", process_set)
    if not is_root:
        load_in_place(optimizer, state, plain)
    if state["state"] or isinstance(optimizer, torch.optim.LBFGS):
        return
    # This step moves Adam's count and applies weight decay, so leaving it out would change a script's result.
    sparse = {
        parameter
        for module in (model.modules() if model else [])
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
        for parameter in module.parameters()
    }
    for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
        as_sparse = isinstance(optimizer, torch.optim.SparseAdam) or (
            isinstance(optimizer, torch.optim.SGD) and parameter in sparse
        )
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if as_sparse else zeros
    plain.step(optimizer)
