"""A whole step of `mlp` for one thread, from its features to its gradients. `Mlp.forward` is the algebra.

The encoder takes a tile of windows. The head then takes one panel of them and several leads at a time, and
goes forward, through the pinball loss and back while that block is in the cache. In a block's buffers, each
lead has one panel.
"""

from instep._engines.cpu.kernels.activations import softplus
from instep._engines.cpu.kernels.dense import Dense, backward, forward
from instep._engines.cpu.kernels.products import clear, plain_product, transposed_product
from instep._jit.flow import Record, blocks, either, least, loop, routine, when
from instep._jit.values import DOUBLE, Doubles, Int, Ints, Real, Reals, Variable, target

# The pieces that every call has. Those of the window follow, and then the other pieces of the leads.
USUAL, TARGETS, SCORED, LAGGED, FIXED_PIECES = range(5)
PIECE_WORDS = 5


class Piece(Record):
    """Features as torch left them: (windows, leads, width), with any strides."""

    values: Reals
    width: Int
    window_step: Int
    lead_step: Int
    feature_step: Int


class MlpTask(Record):
    horizon: Int
    lags: Int
    by_lead: Int
    quantiles: Int
    share: Real
    spreading: Reals  # (quantiles - 1, quantiles)
    tilts: Reals  # 2 level - 1
    lead: Reals
    pieces: Ints  # a Piece after another
    window_pieces: Int
    lead_pieces: Int
    factor: Real  # scale / (horizon * columns * quantiles)
    forecast: Reals  # (horizon, quantiles, forecast_row). With it, this is a prediction
    forecast_row: Int


class MlpJob(Record):
    """The windows from `begin` to `end`."""

    task: MlpTask
    begin: Int
    end: Int
    tile: Int
    tile_row: Int
    leads: Int  # in a block
    block_row: Int
    encoder: Ints  # Dense layers
    encoder_depth: Int
    head: Ints
    head_depth: Int
    linear: Dense
    gradient: Reals
    gradient_size: Int
    d_lead: Reals
    cells: Reals  # a block's targets, then which of them are scored
    gaps: Reals
    quantiles: Reals
    loss: Doubles


def mlp(job: MlpJob) -> None:
    task, panel, row = job.task, target().panel, job.tile_row
    training = Int(task.forecast.to_word()).equals(0)
    bottom, top = Dense.at(job.encoder, 0), Dense.at(job.encoder, job.encoder_depth - 1)
    with when(training):
        clear(job.gradient_size, job.gradient)
        job.loss[0] = job.loss[0, 1].like(0.0)
    for first, count in blocks(job.end, job.tile, start=job.begin):
        n = (count + panel - 1) // panel * panel
        for at, present in blocks(count, panel):
            _gather_all(
                task, FIXED_PIECES, task.window_pieces, first + at, present, 0, 1, bottom.below + at, row
            )
        for index in loop(job.encoder_depth):
            forward(Dense.at(job.encoder, index), n, row, 0)
        forward(job.linear, n, row, 0)
        clear(Dense.at(job.head, 0).outputs * row, top.d_values)
        for at, present in blocks(count, panel):
            for lead, leads in blocks(task.horizon, job.leads):
                _block(job, first + at, at, present, lead, leads)
        with when(training):
            backward(job.linear, n, row, 0, 0)
            for back in loop(job.encoder_depth):
                index = job.encoder_depth - 1 - back
                layer = Dense.at(job.encoder, index)
                backward(layer, n, row, 0, layer.inputs * least(index, 1))


def _block(job: MlpJob, window: Int, at: Int, present: Int, lead: Int, leads: Int) -> None:
    """For the panel of windows that begins with `window`, and lies at `at` in the tile."""
    task, row, n = job.task, job.block_row, leads * target().panel
    inputs = Dense.at(job.head, 0).below
    place = window, present, lead, leads
    _gather_all(task, LAGGED, 1, *place, inputs, row)
    _gather_all(task, USUAL, 1, *place, inputs + task.lags * row, row)
    others = inputs + (task.lags + 1 + task.by_lead) * row
    _gather_all(task, task.window_pieces + FIXED_PIECES, task.lead_pieces, *place, others, row)
    _take_from_the_encoder(job, at, lead, leads)
    for index in loop(job.head_depth):
        forward(Dense.at(job.head, index), n, row, index.equals(0))
    _spread(job, n)
    for predicting in either(task.forecast.given()):
        if predicting:
            _write_forecasts(job, window, lead, leads)
            continue
        _gather_all(task, TARGETS, 2, *place, job.cells, row)
        for own in loop(leads):
            clear(Int.of(target().panel) - present, job.cells + row + own * target().panel + present)
        _pinball(job, n)
        for index in loop(job.head_depth - 1):
            layer = Dense.at(job.head, job.head_depth - 1 - index)
            backward(layer, n, row, 0, layer.inputs)
        backward(Dense.at(job.head, 0), n, row, task.lags, task.by_lead + 1)
        _give_to_the_encoder(job, at, lead, leads)


@routine
def _gather_all(
    task: MlpTask,
    first: Int,
    pieces: Int,
    window: Int,
    present: Int,
    lead: Int,
    leads: Int,
    out: Reals,
    row: Int,
) -> None:
    """Lay pieces one below another. The last of the `present` windows also fills out the panel."""
    panel, side, below = target().panel, min(target().lanes, 8), Variable(out)
    for number in loop(first + pieces, start=first):
        piece = Piece((task.pieces + number * PIECE_WORDS).to_word())
        for at in loop(panel, step=side):
            starts = [(window + least(at + lane, present - 1)) * piece.window_step for lane in range(side)]
            for own in loop(leads):
                for feature in loop(piece.width):
                    source = piece.values + (lead + own) * piece.lead_step + feature * piece.feature_step
                    vector = Real.joined([source[start, 1] for start in starts])
                    below.value[feature * row + own * panel + at] = vector
        below.value += piece.width * row


def _take_from_the_encoder(job: MlpJob, at: Int, lead: Int, leads: Int) -> None:
    task, panel, row = job.task, target().panel, job.block_row
    first, encoded = Dense.at(job.head, 0), Dense.at(job.encoder, job.encoder_depth - 1).values + at
    for own in loop(leads):
        guess = first.below + task.lags * row + own * panel
        guess.add(0, job.linear.values[(lead + own) * job.tile_row + at, panel])
        for unit in loop(task.by_lead):
            source = first.outputs + (lead + own) * task.by_lead + unit
            guess[(unit + 1) * row] = encoded[source * job.tile_row, panel]
    for unit in loop(first.outputs):
        shared = encoded[unit * job.tile_row, panel]
        for own in loop(leads):
            first.values[unit * row + own * panel] = (
                shared + task.lead[(lead + own) * first.outputs + unit, 1]
            )


def _give_to_the_encoder(job: MlpJob, at: Int, lead: Int, leads: Int) -> None:
    task, panel, row = job.task, target().panel, job.block_row
    first, d_encoded = Dense.at(job.head, 0), Dense.at(job.encoder, job.encoder_depth - 1).d_values + at
    for own in loop(leads):
        d_guess = first.below + task.lags * row + own * panel
        d_median = job.cells[own * panel, panel]
        job.linear.d_values[(lead + own) * job.tile_row + at] = d_guess[0, panel] + d_median
        for unit in loop(task.by_lead):
            source = first.outputs + (lead + own) * task.by_lead + unit
            d_encoded[source * job.tile_row] = d_guess[(unit + 1) * row, panel]
    for unit in loop(first.outputs):
        total = Variable(d_encoded[unit * job.tile_row, panel])
        for own in loop(leads):
            gradient = first.d_values[unit * row + own * panel, panel]
            total.value += gradient
            job.d_lead.add((lead + own) * first.outputs + unit, gradient.folded())
        d_encoded[unit * job.tile_row] = total.value


def _spread(job: MlpJob, n: Int) -> None:
    """From the head's output to the quantiles. Each gap's output gives way to its softplus's slope."""
    task, panel, row = job.task, target().panel, job.block_row
    inputs, output = Dense.at(job.head, 0).below, Dense.at(job.head, job.head_depth - 1).values
    for at in loop(n, step=panel):
        taken = Variable(Real.of(0.0, panel))
        for lag in loop(task.lags):
            taken.value = output[lag * row + at, panel].times_plus(inputs[lag * row + at, panel], taken.value)
        after = task.lags * row + at
        median = taken.value.times_plus(task.share, inputs[after, panel]) + output[after, panel]
        for level in loop(task.quantiles):
            job.quantiles[level * row + at] = median
        for gap in loop(task.quantiles - 1):
            own = output + after + (gap + 1) * row
            job.gaps[gap * row + at], slope = softplus(own[0, panel].times_plus(2.0, -1.0))
            own[0] = slope * 2.0
    levels = task.quantiles
    transposed_product(levels, n, levels - 1, task.spreading, levels, job.gaps, row, job.quantiles, row, 1)


def _write_forecasts(job: MlpJob, window: Int, lead: Int, leads: Int) -> None:
    task, panel = job.task, target().panel
    for own in loop(leads):
        for level in loop(task.quantiles):
            place = ((lead + own) * task.quantiles + level) * task.forecast_row + window
            task.forecast[place] = job.quantiles[level * job.block_row + own * panel, panel]


def _pinball(job: MlpJob, n: Int) -> None:
    """Add to the loss. The head's output gives way to its gradient, and the targets to the median's."""
    task, panel, row = job.task, target().panel, job.block_row
    inputs, output = Dense.at(job.head, 0).below, Dense.at(job.head, job.head_depth - 1).values
    zero = Real.of(0.0, panel)
    loss = Variable(zero)
    for at in loop(n, step=panel):
        truth, scored, d_median = job.cells[at, panel], job.cells[row + at, panel], Variable(zero)
        for level in loop(task.quantiles):
            miss = truth - job.quantiles[level * row + at, panel]
            sign = zero.like(1.0).where(zero < miss, zero.like(-1.0).where(miss < zero, zero))
            slope = (sign + task.tilts[level, 1]) * scored
            loss.value = miss.times_plus(slope, loss.value)
            job.quantiles[level * row + at] = gradient = -slope * task.factor
            d_median.value += gradient
        job.cells[at] = output[task.lags * row + at] = d_median.value
        for lag in loop(task.lags):
            output[lag * row + at] = d_median.value * task.share * inputs[lag * row + at, panel]
    job.loss.add(0, loss.value.folded().to(DOUBLE))
    plain_product(task.quantiles - 1, n, task.quantiles, task.spreading, job.quantiles, job.gaps, row, 0)
    for gap in loop(task.quantiles - 1):
        own = output + (task.lags + 1 + gap) * row
        for at in loop(n, step=panel):
            own[at] = own[at, panel] * job.gaps[gap * row + at, panel]
