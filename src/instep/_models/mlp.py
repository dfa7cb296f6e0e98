"""One small network for every series and column, in the window's own scale.

An encoder reads the window. A head that all leads share then gets, for its lead, the rows at the same place
in earlier seasons, the calendar and the known inputs. It says how much of each such row to take, what to add,
and how far each quantile lies from the median.
"""

from typing import NamedTuple

import torch
from torch import nn

from instep._models.calendar import CalendarFeatures
from instep._models.contract import ModelSpec
from instep._models.head import joined

ENCODER, HEAD, BY_LEAD = 128, 48, 4
RECENT_ROWS = 96  # the encoder reads these one by one, and older ones as means
POOLS = 24
SEASONS_BACK = (7, 3)  # of the shortest season, and of any longer one
SHARE = 0.3  # of a lagged row, for each unit of the head's output


class Features(NamedTuple):
    """Each tensor has a row for each column of each window."""

    pooled: torch.Tensor  # (rows, any): the window, as the encoder and the linear path read it
    of_window: list[torch.Tensor]  # (rows, any) each: what else the encoder reads
    lagged: torch.Tensor  # (rows, horizon, lags)
    usual: torch.Tensor  # (rows, horizon): the forecast before any learning
    of_leads: list[torch.Tensor]  # (rows, horizon, any) each: what else the head reads


class Mlp(nn.Module):
    pooling: torch.Tensor
    past_pooling: torch.Tensor
    smoothing: torch.Tensor
    lags: torch.Tensor
    usual: torch.Tensor
    spreading: torch.Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.calendar = spec, CalendarFeatures(spec)
        self.reads_times = bool(self.calendar.width)
        lookback, horizon = spec.lookback, spec.horizon
        lags, usual = _lags(spec)
        constants = {
            "pooling": _pooling(lookback, RECENT_ROWS, POOLS),
            "past_pooling": _pooling(lookback, min(max(horizon, 4), 24), 4),
            "smoothing": _recent_means(spec),
            "lags": lags,
            "usual": usual,
            "spreading": _spreading(spec.quantiles),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        rows, past_rows = self.pooling.shape[1], self.past_pooling.shape[1]
        facts = (
            2 * rows + 2 + spec.past * (past_rows + 1) + 2 * spec.known + spec.static + self.calendar.width
        )
        self.encoder = nn.Sequential(
            nn.Linear(facts, ENCODER), nn.GELU(), nn.Linear(ENCODER, ENCODER), nn.GELU()
        )
        self.to_head = nn.Linear(ENCODER, HEAD + horizon * BY_LEAD)
        self.linear = nn.Linear(rows, horizon, bias=False)
        self.lead = nn.Parameter(torch.zeros(horizon, HEAD))
        self.first = nn.Linear(lags.shape[1] + 1 + BY_LEAD + 5 * spec.known + self.calendar.width, HEAD)
        self.last = nn.Linear(HEAD, lags.shape[1] + len(spec.quantiles))
        self.head = nn.Sequential(nn.GELU(), nn.Linear(HEAD, HEAD), nn.GELU(), self.last)
        # So a mask that training never showed changes nothing.
        of_the_mask = self.encoder.get_parameter("0.weight")[:, rows : 2 * rows]
        for start_at_zero in (of_the_mask, self.linear.weight, self.last.weight, self.last.bias):
            nn.init.zeros_(start_at_zero)

    def forward(
        self,
        windows: torch.Tensor,
        observed: torch.Tensor,
        past: torch.Tensor,
        known: torch.Tensor,
        static: torch.Tensor,
        times: torch.Tensor,
        zero: torch.Tensor,
    ) -> torch.Tensor:
        spec, given = self.spec, self.features(windows, observed, past, known, static, times, zero)
        encoded = self.to_head(self.encoder(joined(given.pooled, *given.of_window)))
        guess = (given.usual + self.linear(given.pooled))[..., None]
        by_lead = encoded[:, HEAD:].unflatten(1, (spec.horizon, BY_LEAD))
        leads = joined(given.lagged, guess, by_lead, *given.of_leads)
        output = self.head(self.first(leads) + encoded[:, None, :HEAD] + self.lead)
        shares, shift, gaps = output.split([self.lags.shape[1], 1, len(spec.quantiles) - 1], -1)
        median = guess + SHARE * (shares * given.lagged).sum(-1, keepdim=True) + shift
        quantiles = median + nn.functional.softplus(2 * gaps - 1) @ self.spreading
        return quantiles.reshape(-1, int(windows.shape[2]), spec.horizon, len(spec.quantiles)).transpose(1, 2)

    def features(
        self,
        windows: torch.Tensor,
        observed: torch.Tensor,
        past: torch.Tensor,
        known: torch.Tensor,
        static: torch.Tensor,
        times: torch.Tensor,
        zero: torch.Tensor,
    ) -> Features:
        """All that no weight touches. The fast engine calls this too, and repeats the rest of `forward`."""
        spec, columns = self.spec, int(windows.shape[2])

        def by_column(values: torch.Tensor) -> torch.Tensor:
            return values.transpose(1, 2).flatten(0, 1)

        def for_each_column(shared: torch.Tensor) -> torch.Tensor:
            return (
                shared
                if columns == 1
                else shared[:, None].expand(-1, columns, *[-1] * (shared.dim() - 1)).flatten(0, 1)
            )

        x, seen, zero = by_column(windows), by_column(observed).to(windows.dtype), by_column(zero)
        calendar = self.calendar(times[:, spec.lookback - 1 :]).to(x.dtype)
        of_window, of_leads = self._inputs(past, known)
        facts = [1 - self._pooled(seen), (zero / 2).tanh(), (zero / 20).tanh()]
        facts += [for_each_column(some) for some in (*of_window, static, calendar[:, 0]) if some.shape[-1]]
        leads = [for_each_column(some) for some in (*of_leads, calendar[:, 1:]) if some.shape[-1]]
        lagged = x.index_select(1, self.lags.flatten()).unflatten(1, tuple(self.lags.shape))
        return Features(self._pooled(x), facts, lagged, lagged @ self.usual, leads)

    def _pooled(self, x: torch.Tensor) -> torch.Tensor:
        """`x @ self.pooling`, without the work for the rows that it leaves as they are."""
        older = self.spec.lookback - RECENT_ROWS
        if older <= 0:
            return x
        return joined(x[:, :older] @ self.pooling[:older, :-RECENT_ROWS], x[:, older:])

    def _inputs(
        self, past: torch.Tensor, known: torch.Tensor
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """What the inputs say of the whole window, and of each lead."""
        spec, of_window, of_leads = self.spec, [], []
        if spec.past:
            level = past.mean(1, keepdim=True)
            moves = (past - level) / ((past - level).abs().mean(1, keepdim=True) + 0.1)
            of_window += [level[:, 0], (moves.transpose(1, 2) @ self.past_pooling).flatten(1)]
        if spec.known:
            ahead, before = known[:, spec.lookback :], known[:, : spec.lookback]
            recent = before[:, -max(spec.season, 3) :].mean(1)
            at_lags = known.index_select(1, self.lags.T.flatten()).unflatten(1, tuple(self.lags.T.shape))
            usual = (self.usual[None] @ at_lags.flatten(2)).reshape(-1, spec.horizon, spec.known)
            of_window += [recent, ahead.mean(1) - recent]
            latest = known[:, -self.smoothing.shape[1] :].transpose(1, 2).contiguous()
            smooth = (latest @ self.smoothing.T).transpose(1, 2)
            of_leads += [
                ahead,
                ahead - usual,
                ahead - at_lags[:, 0],
                ahead - before[:, -1:],
                smooth - ahead,
            ]
        return of_window, of_leads


def _lags(spec: ModelSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """(horizon, lags): each lead's rows in earlier seasons, then the last row. And their first weights."""
    leads, lags, weights = torch.arange(spec.horizon), [], []
    for number, season in enumerate([rows for rows in spec.seasons if rows <= spec.lookback]):
        for back in range(1, min(SEASONS_BACK[number > 0], spec.lookback // season) + 1):
            lags.append(spec.lookback - back * season + leads % season)
            weights.append(0.6**back if number == 0 else 0.0)
    lags.append(torch.full_like(leads, spec.lookback - 1))
    usual = torch.tensor([*weights, float(not weights)])
    return torch.stack(lags, 1), usual / usual.sum()


def _pooling(rows: int, recent: int, pools: int) -> torch.Tensor:
    """(rows, features): the last `recent` rows as they are, and the others as at most `pools` means."""
    older = max(rows - recent, 0)
    pools = min(pools, older)
    pool_of = torch.cat([torch.arange(older) * pools // max(older, 1), pools + torch.arange(rows - older)])
    members = nn.functional.one_hot(pool_of).float()
    return members / members.sum(0)


def _recent_means(spec: ModelSpec) -> torch.Tensor:
    """(horizon, rows): a fading mean up to each lead, since load follows several hours' weather."""
    fading = max(spec.season / 6, 1.5)
    rows = min(spec.lookback, round(4 * fading)) + spec.horizon
    age = torch.arange(rows - spec.horizon, rows)[:, None] - torch.arange(rows)
    weights = torch.where(age >= 0, (-age.abs() / fading).exp(), 0)
    return weights / weights.sum(1, keepdim=True)


def _spreading(levels: tuple[float, ...]) -> torch.Tensor:
    """(gaps, levels): each quantile's distance from the median, as a sum of the gaps between them."""
    gap, level, middle = torch.arange(len(levels) - 1)[:, None], torch.arange(len(levels)), len(levels) // 2
    return ((gap >= middle) & (gap < level)).float() - ((gap < middle) & (gap >= level)).float()
