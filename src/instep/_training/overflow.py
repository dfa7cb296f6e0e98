"""Steps that are not finite: fp16's loss scale, and telling an overflow from a run that has diverged."""

from instep._training.progress import Progress

_STEPS_BEFORE_GROWTH = 200
_LARGEST_SCALE = 2.0**24
_SMALLEST_SCALE = 2.0**-14
_MOST_BAD_STEPS = 3


def first_loss_scale(batch_size: int) -> float:
    """About 2**14 times the mean loss. A power of two, so that scaling itself rounds nothing."""
    return 2.0 ** (15 - batch_size.bit_length())


def note_good_step(progress: Progress, *, scaled: bool) -> None:
    progress.bad_streak = 0
    progress.good_streak += 1
    if scaled and progress.good_streak % _STEPS_BEFORE_GROWTH == 0:
        progress.loss_scale = min(2 * progress.loss_scale, _LARGEST_SCALE)


def note_skipped_step(progress: Progress, *, scaled: bool, loss_is_finite: bool) -> None:
    progress.skipped_steps += 1
    progress.good_streak = 0
    if scaled and loss_is_finite and progress.loss_scale > _SMALLEST_SCALE:
        progress.loss_scale /= 4
    else:
        progress.bad_streak += 1


def has_diverged(progress: Progress) -> bool:
    return progress.bad_streak >= _MOST_BAD_STEPS
