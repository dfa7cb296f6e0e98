"""`transform.scaled_batch` for masked windows of one column: filled and scaled in float64, from the table."""

from collections.abc import Callable

from instep._jit.flow import Record, loop, spans, when
from instep._jit.values import DOUBLE, SINGLE, Doubles, Flags, Int, Ints, Real, Singles, Variable, target


class ScalingJob(Record):
    count: Int
    lookback: Int
    horizon: Int
    season: Int
    limits: Doubles  # the farthest target, and the share of a value that is rounding
    rows: Doubles
    starts: Ints
    target_rows: Doubles
    target_starts: Ints
    observed: Flags  # (count, lookback)
    zero: Doubles  # (count,)
    quiet: Doubles
    filled: Doubles  # (lookback,)
    seen: Doubles
    windows: Singles
    targets: Singles
    scaled_zero: Singles


def scale_windows(job: ScalingJob) -> None:
    for window in loop(job.count):
        values, observed = Variable(job.rows + job.starts[window]), job.observed + window * job.lookback
        seen = _count(job.lookback, observed)
        with when(seen.truncated() < job.lookback):
            _fill(job, values.value, observed)
            values.value = job.filled
        centre, scale = _moments(job, window, values.value, observed, seen.clamped(1, float("inf")))
        shrink = scale.like(1.0) / scale
        job.scaled_zero[window] = ((job.zero[window, 1] - centre) * shrink).to(SINGLE)
        for at, width in spans(job.lookback):
            job.windows[window * job.lookback + at] = ((values.value[at, width] - centre) * shrink).to(SINGLE)
        for at, width in spans(job.horizon):
            truth = (job.target_rows[job.target_starts[window] + at, width] - centre) * shrink
            job.targets[window * job.horizon + at] = truth.clamped(-job.limits[0, 1], job.limits[0, 1]).to(
                SINGLE
            )


def _count(length: Int, observed: Flags) -> Real:
    return _sum(length, lambda at, width: observed[at, width].to(DOUBLE))


def _moments(job: ScalingJob, window: Int, x: Doubles, observed: Flags, seen: Real) -> tuple[Real, Real]:
    last = x + (job.lookback - job.season)
    centre = _sum(job.season, lambda at, width: last[at, width]) / job.season.to_real(DOUBLE)
    level = _sum(job.lookback, lambda at, width: x[at, width] * observed[at, width].to(DOUBLE)) / seen
    spread = (
        _sum(job.lookback, lambda at, width: abs(x[at, width] - level) * observed[at, width].to(DOUBLE))
        / seen
    )
    zero = job.zero[window, 1]
    size, rounding = abs(centre - zero), (abs(centre) + abs(zero)) * job.limits[1, 1]
    still = (size * 0.01).clamped(0, 0.1).where(rounding < size, job.quiet[window, 1])
    return centre, spread.where(rounding < spread, still)


def _fill(job: ScalingJob, x: Doubles, observed: Flags) -> None:
    for at, width in spans(job.lookback):
        job.seen[at] = seen = observed[at, width].to(DOUBLE)
        job.filled[at] = x[at, width].where(seen.like(0.5) < seen, seen.like(0.0))
    for period in (job.season, Int.of(1)):
        for earlier in (True, False):
            for step in loop(job.lookback, start=period):
                at = step if earlier else job.lookback - 1 - step
                source = at - period if earlier else at + period
                with when(job.seen[at, 1] < job.seen[source, 1]):
                    job.filled[at], job.seen[at] = job.filled[source, 1], job.seen[source, 1]


def _sum(count: Int, term: Callable[[Int, int], Real]) -> Real:
    sums = {width: Variable(Real.of(0.0, width, DOUBLE)) for width in (2 * target().lanes, 1)}
    for at, width in spans(count, max(sums)):
        sums[width].value += term(at, width)
    return sums[max(sums)].value.folded() + sums[1].value
