"""Which structural models a bank keeps: each round tries the best so far, and others near them."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import nnls

from instep._models.contract import Batch, ModelSpec
from instep._models.smoothing.bank import Bank, believed, places_of_rows
from instep._models.smoothing.matrices import RANGES, matrices
from instep._models.solver import SolvedModel, as_array, in_torch

_PRODUCTS, _KEPT = 1 << 19, (6, 64)  # for each window: decides how many models are kept, within these bounds
_PRODUCTS_TO_TRY, _TRIED = 1 << 22, (32, 128)
_MASS = 0.95  # of the prior. The models beyond it are not worth their time
_ROUNDS = 3
_BY_ERROR = 0.75
_WORTHS = (3.0, 8.0, 24.0, 72.0)  # Unlike series want a window to count for much, and one series for little.
_STEP = 0.2  # from a model to one near it, as a share of each range


class Smoothing(SolvedModel):
    """The sums are the bank's error at each worth, how often each model is the likeliest, and the products of
    the models' errors. Solving again, as on more rows, is one more round.
    """

    dtype = torch.float32
    module: Bank

    def __init__(self, spec: ModelSpec) -> None:
        rows = int(places_of_rows(spec)[-1]) + 1
        products = rows * (rows + 2 * spec.horizon)
        self._kept = int(np.clip(_PRODUCTS // products, *_KEPT))
        self._count = int(np.clip(_PRODUCTS_TO_TRY // products, *_TRIED))
        sobol = torch.quasirandom.SobolEngine(len(RANGES) + 1, scramble=True, seed=0)
        self._settings, self._round = sobol.draw(self._count).double().numpy(), 0
        self._trial: Bank | None = None
        super().__init__(spec, _even(spec, self._settings[:1]))

    def zero_sums(self) -> torch.Tensor:
        self._on_trial()  # before the threads that share a pass ask for it
        return torch.zeros(self._count * (self._count + 1) + len(_WORTHS), dtype=torch.float64)

    def sums(self, batch: Batch) -> torch.Tensor:
        inputs, scored = batch.inputs, batch.scored_cells()
        trial = self._on_trial()
        medians, _, likelihood, count = trial.each(
            inputs.copied_out().to("cpu", self.dtype),
            inputs.beside["observed"].cpu(),
            inputs.beside["known"].to("cpu", self.dtype),
            inputs.beside["zero"].to("cpu", self.dtype),
            tamed=self._round > 0,  # by the best model so far, which comes first
        )
        errors = medians - batch.targets.copied_out().to("cpu", self.dtype).transpose(1, 2).flatten(0, 1)
        if scored is not None:
            errors *= scored.cpu().transpose(1, 2).flatten(0, 1)
        kept = len(self.module.prior)
        mixes = [believed(self.module.prior, likelihood[:kept], count, worth) for worth in _WORTHS]
        losses = torch.stack([(mix * errors[:kept]).sum(0).abs().sum() for mix in mixes])
        likeliest = believed(trial.prior, likelihood, count, trial.worth).sum((1, 2))
        # So weighted, squares stand in for absolute errors, and one wild window decides nothing.
        errors = (errors / (errors.abs().mean(0) + 0.1).sqrt()).flatten(1).double()
        return torch.cat([losses.double(), likeliest.double(), (errors @ errors.T).flatten()])

    def solve(self, sums: torch.Tensor) -> bool:
        losses, likeliest, products = np.split(as_array(sums), [len(_WORTHS), len(_WORTHS) + self._count])
        prior, worth = _prior(likeliest, products), np.array(_WORTHS)[losses.argmin() if losses.any() else 2]
        order = np.argsort(-prior, kind="stable")
        kept = order[: min(self._kept, 1 + prior[order].cumsum().searchsorted(_MASS))]
        stored = {
            name: values.numpy()[kept]
            for name, values in self._on_trial().state_dict().items()
            if values.dim()
        }
        self.module = in_torch(Bank(self.spec, stored | {"prior": prior[kept], "worth": worth}), self.dtype)
        self._round, self._trial = self._round + 1, None
        self._settings = np.concatenate([self._settings[kept], self._near(kept, prior[kept])])
        return self._round < _ROUNDS

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        arrays = {name: values.numpy() for name, values in state.items()}
        self.module = in_torch(Bank.restored(self.spec, arrays), self.dtype)

    def _on_trial(self) -> Bank:
        if self._trial is None:
            self._trial = in_torch(_even(self.spec, self._settings), self.dtype)
        return self._trial

    def _near(self, kept: np.ndarray, prior: np.ndarray) -> np.ndarray:
        random, count = np.random.default_rng(self._round), self._count - len(kept)
        parents = kept[np.searchsorted(prior.cumsum() / prior.sum(), (np.arange(count) + 0.5) / count)]
        moved = self._settings[parents] + _STEP * random.normal(size=(count, len(RANGES) + 1))
        return np.clip(moved, -0.1, 1.1)


def _even(spec: ModelSpec, settings: np.ndarray) -> Bank:
    return Bank(spec, matrices(spec, settings) | {"prior": np.ones(len(settings)), "worth": np.array(24)})


def _prior(likeliest: np.ndarray, products: np.ndarray) -> np.ndarray:
    """By how often each model is the likeliest, and by the mix with the least error."""
    count = len(likeliest)
    prior, products = (likeliest + 2 / count) / (likeliest.sum() + 2), products.reshape(count, count)
    if not products.any():
        return prior
    root = np.linalg.cholesky(products / products.diagonal().min().clip(1e-12) + 0.01 * np.eye(count)).T
    best = nnls(root, np.linalg.solve(root.T, np.ones(count)), maxiter=100 * count)[0]
    return (1 - _BY_ERROR) * prior + _BY_ERROR * best / best.sum()
