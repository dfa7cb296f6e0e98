"""The same weights at any rank count, for a module that has dropout or batch normalisation."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm  # Users' own norms have no public base class.

from instep._base.order import derive_seed, share
from instep._engines.autograd.keyed_draws import Draw, DrawRecorder, KeyedDraws, draws_between
from instep._engines.autograd.shared_norms import SharedNorms
from instep._ranks.world import World


class _Slice(NamedTuple):
    samples: Any
    own: range  # Their places in the batch.
    batch_size: int
    seed: int
    counted: bool


def ranks_alike(
    learner: Any, module: torch.nn.Module, world: World, first_batch: range, *, seed: int, exact: bool
) -> Any:
    """The training loop's `learner` of `module`, wrapped if a pass shows that it draws or normalises.

    Two passes, of two and of three samples, show which axis of each draw runs over the samples.
    """
    fewer = min(len(first_batch), 3) - 1
    recorders, norms = (DrawRecorder(), DrawRecorder()), SharedNorms(None)
    before = copy.deepcopy(module.state_dict())
    with torch.random.fork_rng(devices=[]), norms.in_place_of_torchs():
        for count, recorder in enumerate(recorders, fewer) if fewer else ():
            samples = learner.load(0, first_batch[:count], 0, 1)
            torch.default_generator.manual_seed(0)
            with recorder:
                learner.backward(samples, 1.0)
    module.load_state_dict(before)
    draws = draws_between(*recorders, fewer)
    normalises = norms.used or any(
        isinstance(part, _BatchNorm) and part.training for part in module.modules()
    )
    return _Alike(learner, world, seed, draws, normalises, exact) if draws or normalises else learner


class _Alike:
    def __init__(
        self, learner: Any, world: World, seed: int, draws: list[Draw], normalises: bool, exact: bool
    ) -> None:
        self._learner, self._seed, self._draws = learner, seed, draws
        # An exact batch's slices are computed one after another, so none could have the others' statistics.
        self._keeps_whole = normalises and exact
        self._peers = world if normalises and not exact and world.size > 1 else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def load(self, epoch: int, batch: range, part: int, parts: int) -> _Slice | None:
        if self._keeps_whole:
            if part:
                return None
            parts = 1
        if not (counted := bool(share(batch, part, parts))):
            if not self._peers:
                return None
            part = 0  # The others wait for this rank in each norm, so it goes through them with a copy.
        own, seed = share(range(len(batch)), part, parts), derive_seed(self._seed, epoch, batch.start)
        return _Slice(self._learner.load(epoch, batch, part, parts), own, len(batch), seed, counted)

    def backward(self, piece: _Slice, scale: float) -> Sequence[float]:
        gradient = self._learner.gradient
        torch.default_generator.manual_seed(piece.seed)
        with (
            SharedNorms(self._peers, piece.counted).in_place_of_torchs(),
            KeyedDraws(self._draws, piece.own, piece.batch_size, gradient.is_cuda)
            if self._draws
            else nullcontext(),
        ):
            tallies = self._learner.backward(piece.samples, scale)
        if piece.counted:
            return tallies
        gradient.zero_()
        return [0.0] * len(tallies)
