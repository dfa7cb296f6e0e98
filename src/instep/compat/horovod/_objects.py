"""Python objects between the ranks of one job, as pickles."""

import pickle
from typing import Any

import cloudpickle
import torch

from instep._ranks.world.groups import Group
from instep.compat.horovod._operations import Allgather, Broadcast, Operation
from instep.compat.horovod._session import ProcessSet, channel_of, check_root, global_process_set


class _BroadcastBytes(Operation):
    def __init__(self, own: torch.Tensor, root: int, name: str) -> None:
        super().__init__(name, f"broadcast_object from rank {root}")
        self._own, self._root = own, root

    def run(self, group: Group) -> None:
        length = torch.tensor([len(self._own)])
        Broadcast([length], self._root, None).run(group)
        self.result = self._own if len(self._own) else torch.empty(int(length), dtype=torch.uint8)
        Broadcast([self.result], self._root, None).run(group)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """The root's `obj`. What the other ranks pass is ignored."""
    root, channel = check_root(root_rank, process_set), channel_of(process_set)
    is_root = channel.group.ranks[channel.group.rank] == root
    own = _pickled(obj) if is_root else torch.empty(0, dtype=torch.uint8)
    received = channel.run(_BroadcastBytes(own, root, name or "broadcast_object"))
    return obj if is_root else pickle.loads(received.numpy())


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Every rank's `obj`, by rank."""
    gathering = Allgather([_pickled(obj)], name or "allgather_object")
    (received,) = channel_of(process_set).run(gathering)
    return [pickle.loads(part.numpy()) for part in received.split(gathering.lengths[0])]


def _pickled(obj: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(cloudpickle.dumps(obj)), dtype=torch.uint8)
