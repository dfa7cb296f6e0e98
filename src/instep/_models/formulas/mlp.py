"""One small network for every series and column, in the window's own scale.

An encoder reads the window. A head that all leads share then gets, for its lead, the rows at the same place
in earlier seasons, the calendar and the known inputs. It says how much of each such row to take, what to add,
and how far each quantile lies from the median.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from instep._models.arrays import (
    Tensor,
    contiguous,
    flatten,
    joined,
    library,
    like,
    repeated,
    softplus,
    take,
    unflatten,
)
from instep._models.calendar import CalendarFeatures
from instep._models.contract import ModelSpec
from instep._models.formulas import layers
from instep._models.formulas.formula import Formula

ENCODER, HEAD, BY_LEAD = 128, 48, 4
RECENT_ROWS = 96  # the encoder reads these one by one, and older ones as means
POOLS = 24
SEASONS_BACK = (7, 3)  # of the shortest season, and of any longer one
SHARE = 0.3  # of a lagged row, for each unit of the head's output


class Features(NamedTuple):
    """Each tensor has a row for each column of each window."""

    pooled: Tensor  # (rows, any): the window, as the encoder and the linear path read it
    of_window: list[Tensor]  # (rows, any) each: what else the encoder reads
    lagged: Tensor  # (rows, horizon, lags)
    usual: Tensor  # (rows, horizon): the forecast before any learning
    of_leads: list[Tensor]  # (rows, horizon, any) each: what else the head reads


class MlpLayout:
    """What the module that learns and the formula that serves have in common."""

    lead: Tensor  # (horizon, HEAD)
    pooling: Tensor
    past_pooling: Tensor
    smoothing: Tensor
    lags: Tensor
    usual: Tensor
    spreading: Tensor

    def lay_out(self, spec: ModelSpec, nn: Any) -> None:
        """From the layers of `nn`, once it has its `constants`."""
        self.spec, self.calendar = spec, CalendarFeatures(spec)
        self.reads_times = bool(self.calendar.width)
        horizon, lags = spec.horizon, self.lags
        rows, past_rows = self.pooling.shape[1], self.past_pooling.shape[1]
        facts = (
            2 * rows + 2 + spec.past * (past_rows + 1) + 2 * spec.known + spec.static + self.calendar.width
        )
        self.encoder = nn.Sequential(
            nn.Linear(facts, ENCODER), nn.GELU(), nn.Linear(ENCODER, ENCODER), nn.GELU()
        )
        self.to_head = nn.Linear(ENCODER, HEAD + horizon * BY_LEAD)
        self.linear = nn.Linear(rows, horizon, bias=False)
        self.first = nn.Linear(lags.shape[1] + 1 + BY_LEAD + 5 * spec.known + self.calendar.width, HEAD)
        self.last = nn.Linear(HEAD, lags.shape[1] + len(spec.quantiles))
        self.head = nn.Sequential(nn.GELU(), nn.Linear(HEAD, HEAD), nn.GELU(), self.last)

    def forward(
        self,
        windows: Tensor,
        observed: Tensor,
        past: Tensor,
        known: Tensor,
        static: Tensor,
        times: Tensor,
        zero: Tensor,
    ) -> Tensor:
        spec, given = self.spec, self.features(windows, observed, past, known, static, times, zero)
        encoded = self.to_head(self.encoder(joined(given.pooled, *given.of_window)))
        guess = (given.usual + self.linear(given.pooled))[..., None]
        by_lead = unflatten(encoded[:, HEAD:], 1, (spec.horizon, BY_LEAD))
        leads = joined(given.lagged, guess, by_lead, *given.of_leads)
        output = self.head(self.first(leads) + encoded[:, None, :HEAD] + self.lead)
        lags = self.lags.shape[1]
        shares, shift, gaps = output[..., :lags], output[..., lags : lags + 1], output[..., lags + 1 :]
        median = guess + SHARE * (shares * given.lagged).sum(-1, keepdims=True) + shift
        quantiles = median + softplus(2 * gaps - 1) @ self.spreading
        return quantiles.reshape(-1, int(windows.shape[2]), spec.horizon, len(spec.quantiles)).swapaxes(1, 2)

    def features(
        self,
        windows: Tensor,
        observed: Tensor,
        past: Tensor,
        known: Tensor,
        static: Tensor,
        times: Tensor,
        zero: Tensor,
    ) -> Features:
        """All that no weight touches. The fast engine calls this too, and repeats the rest of `forward`."""
        spec, columns, xp = self.spec, int(windows.shape[2]), library(windows)

        def by_column(values: Tensor) -> Tensor:
            return flatten(values.swapaxes(1, 2), 0, 1)

        x, seen, zero = by_column(windows), like(by_column(observed), windows), by_column(zero)
        calendar = like(self.calendar(times[:, spec.lookback - 1 :]), x)
        of_window, of_leads = self._inputs(past, known)
        facts = [1 - self._pooled(seen), xp.tanh(zero / 2), xp.tanh(zero / 20)]
        facts += [repeated(some, columns) for some in (*of_window, static, calendar[:, 0]) if some.shape[-1]]
        leads = [repeated(some, columns) for some in (*of_leads, calendar[:, 1:]) if some.shape[-1]]
        lagged = unflatten(take(x, self.lags.flatten(), 1), 1, self.lags.shape)
        return Features(self._pooled(x), facts, lagged, lagged @ self.usual, leads)

    def _pooled(self, x: Tensor) -> Tensor:
        """`x @ self.pooling`, without the work for the rows that it leaves as they are."""
        older = self.spec.lookback - RECENT_ROWS
        if older <= 0:
            return x
        return joined(x[:, :older] @ self.pooling[:older, :-RECENT_ROWS], x[:, older:])

    def _inputs(self, past: Tensor, known: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """What the inputs say of the whole window, and of each lead."""
        spec, of_window, of_leads = self.spec, [], []
        if spec.past:
            level = past.mean(1, keepdims=True)
            moves = (past - level) / (abs(past - level).mean(1, keepdims=True) + 0.1)
            of_window += [level[:, 0], flatten(moves.swapaxes(1, 2) @ self.past_pooling, 1)]
        if spec.known:
            ahead, before = known[:, spec.lookback :], known[:, : spec.lookback]
            recent = before[:, -max(spec.season, 3) :].mean(1)
            at_lags = unflatten(take(known, self.lags.T.flatten(), 1), 1, self.lags.T.shape)
            usual = (self.usual[None] @ flatten(at_lags, 2)).reshape(-1, spec.horizon, spec.known)
            of_window += [recent, ahead.mean(1) - recent]
            latest = contiguous(known[:, -self.smoothing.shape[1] :].swapaxes(1, 2))
            smooth = (latest @ self.smoothing.T).swapaxes(1, 2)
            of_leads += [
                ahead,
                ahead - usual,
                ahead - at_lags[:, 0],
                ahead - before[:, -1:],
                smooth - ahead,
            ]
        return of_window, of_leads


class MlpMap(MlpLayout, Formula):
    stored = ("lead",)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        vars(self).update(constants(spec))
        self.lay_out(spec, layers)
        self.lead = np.zeros((spec.horizon, HEAD))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        self.dtype = state["lead"].dtype.name


def constants(spec: ModelSpec) -> dict[str, np.ndarray]:
    lookback, horizon = spec.lookback, spec.horizon
    lags, usual = _lags(spec)
    made = {
        "pooling": _pooling(lookback, RECENT_ROWS, POOLS),
        "past_pooling": _pooling(lookback, min(max(horizon, 4), 24), 4),
        "smoothing": _recent_means(spec),
        "lags": lags,
        "usual": usual,
        "spreading": _spreading(spec.quantiles),
    }
    return {name: own.astype(np.float32) if own.dtype.kind == "f" else own for name, own in made.items()}


def _lags(spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """(horizon, lags): each lead's rows in earlier seasons, then the last row. And their first weights."""
    leads, lags, weights = np.arange(spec.horizon), [], []
    for number, season in enumerate([rows for rows in spec.seasons if rows <= spec.lookback]):
        for back in range(1, min(SEASONS_BACK[number > 0], spec.lookback // season) + 1):
            lags.append(spec.lookback - back * season + leads % season)
            weights.append(0.6**back if number == 0 else 0.0)
    lags.append(np.full_like(leads, spec.lookback - 1))
    usual = np.array([*weights, float(not weights)])
    return np.stack(lags, 1), usual / usual.sum()


def _pooling(rows: int, recent: int, pools: int) -> np.ndarray:
    """(rows, features): the last `recent` rows as they are, and the others as at most `pools` means."""
    older = max(rows - recent, 0)
    pools = min(pools, older)
    pool_of = np.concatenate([np.arange(older) * pools // max(older, 1), pools + np.arange(rows - older)])
    members = pool_of[:, None] == np.arange(pool_of[-1] + 1)
    return members / members.sum(0)


def _recent_means(spec: ModelSpec) -> np.ndarray:
    """(horizon, rows): a fading mean up to each lead, since load follows several hours' weather."""
    fading = max(spec.season / 6, 1.5)
    rows = min(spec.lookback, round(4 * fading)) + spec.horizon
    age = np.arange(rows - spec.horizon, rows)[:, None] - np.arange(rows)
    weights = np.where(age >= 0, np.exp(-abs(age) / fading), 0)
    return weights / weights.sum(1, keepdims=True)


def _spreading(levels: tuple[float, ...]) -> np.ndarray:
    """(gaps, levels): each quantile's distance from the median, as a sum of the gaps between them."""
    gap, level, middle = np.arange(len(levels) - 1)[:, None], np.arange(len(levels)), len(levels) // 2
    return ((gap >= middle) & (gap < level)).astype(float) - ((gap < middle) & (gap >= level)).astype(float)
