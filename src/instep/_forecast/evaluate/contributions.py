"""What each input and each member adds, on a sample of the test windows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from instep._forecast.evaluate.scoring import shared_out
from instep._forecast.evaluate.tally import Tally, ratio
from instep._forecast.forecaster import Forecaster
from instep._models.blend import point
from instep._models.transform import ROLES
from instep._ranks.world import World

_MOST_WINDOWS, _FEWEST_WINDOWS, _CELLS = 512, 32, 1 << 19
_MOST_INPUTS = 64


def contributions(forecaster: Forecaster, tally: Tally, world: World) -> dict[str, Any]:
    """Each figure is a ratio to the forecaster's own error on the sample, scaled as MASE is.

    An input is `shuffled` among the windows. A member is scored `alone`, and the blend `without` it.
    """
    part, problem = tally.part, tally.part.table.problem
    inputs = [(role, name) for role in ROLES for name in getattr(problem, role).columns][:_MOST_INPUTS]
    singles = [single for single in forecaster.singles if single.member.weight]
    if not inputs and len(singles) < 2:
        return {}
    # All the passes together cost no more than the test did.
    most = int(np.clip(len(part) // (1 + len(inputs)), _FEWEST_WINDOWS, _MOST_WINDOWS))
    part = part.thinned(min(most, max(2, _CELLS // ((part.lookback + part.horizon) * part.columns))))
    origins = part.origins.rows(np.arange(len(part)))
    batch, padding = part.at(origins), part.table.padding
    truth, scored = batch.targets.copied_out(), batch.scored_cells()
    changes = tally.changes[tally.series.searchsorted(padding.series[padding.segment(origins)])]
    weights = truth.new_tensor(np.nan_to_num(1 / changes))[:, None] * (1 if scored is None else scored)

    def error(forecast: torch.Tensor) -> float:
        return float(((forecast - truth).abs() * weights).nansum())

    def with_shuffled(role: str, name: str) -> list[float]:
        encoding, beside = getattr(problem, role), dict(batch.inputs.beside)
        own = torch.tensor(encoding.source, device=beside[role].device) == encoding.columns.index(name)
        beside[role] = torch.where(own, beside[role][order], beside[role])
        return [error(point(forecaster.predict(replace(batch.inputs, beside=beside))))]

    def by_members() -> list[float]:
        points = torch.stack([point(single.predict(batch.inputs)).to(truth) for single in singles], -1)
        shares = truth.new_tensor([single.member.weight for single in singles])
        each = torch.eye(len(singles)).to(shares)
        return [error(points @ (own / own.sum())) for own in (shares, *each, *(shares * (1 - each)))]

    order = torch.from_numpy(np.random.default_rng(0).permutation(len(origins)))
    errors = np.zeros(len(inputs) + 1 + 2 * len(singles))
    passes = [*(partial(with_shuffled, *own) for own in inputs), partial(by_members)]
    for number, found in shared_out(lambda one: one(), passes, world):
        errors[number : number + len(found)] = found
    errors = world.allreduce(errors, name="contributions")
    ratios = ratio(errors, errors[len(inputs)])
    alone, without = ratios[len(inputs) + 1 :].reshape(2, -1).tolist()
    return {
        "windows": len(origins),
        "inputs": [
            {"name": name, "role": role, "shuffled": float(ratios[number])}
            for number, (role, name) in enumerate(inputs)
        ],
        "members": [
            {"name": single.member.name, "alone": alone[number], "without": without[number]}
            for number, single in enumerate(singles)
            if len(singles) > 1
        ],
    }
