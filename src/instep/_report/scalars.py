"""A run's curves and final errors as TensorBoard scalars."""

import time
from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

from instep._base.extras import require
from instep._base.files import writing
from instep._base.spelling import setting
from instep._report.record import RunRecord, figure, read_run

CURVES = {"train_loss": "loss/train", "val_mse": "loss/validation", "lr": "lr", "seconds": "seconds/epoch"}
FINALS = {
    "test/mse": ("test", "mse"),
    "test/mae": ("test", "mae"),
    "test/persistence_mse": ("test", "baselines", "persistence", "mse"),
    "test/seasonal_mse": ("test", "baselines", "seasonal", "mse"),
    "speed/windows_per_second": ("speed", "windows_per_second"),
}


def write_tensorboard(run_folder: Path) -> Path:
    """Write the run's scalars into its `tensorboard` folder, in place of those from an earlier call."""
    run = read_run(Path(run_folder))
    needs = {"extra": "tensorboard", "purpose": setting("tensorboard")}
    events = require("tensorboard.compat.proto.event_pb2", **needs)
    records = require("tensorboard.summary.writer.record_writer", **needs)
    folder = run.folder / "tensorboard"
    start = time.time() - sum(figure(epoch, "seconds") or 0 for epoch in run.history)
    with writing(folder):
        folder.mkdir(exist_ok=True)
        # TensorBoard would read a scratch file beside the final one as a second set of events.
        scratch = folder / f"{uuid4().hex}.partial"
        with scratch.open("xb") as file:
            writer = records.RecordWriter(file)
            writer.write(events.Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
            for tag, step, elapsed, value in _scalars(run):
                event = events.Event(wall_time=start + elapsed, step=step)
                event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())
        scratch.replace(folder / "events.out.tfevents.instep")
    return folder


def _scalars(run: RunRecord) -> Iterator[tuple[str, int, float, float]]:
    step, elapsed = 0, 0.0
    for epoch in run.history:
        step, elapsed = epoch["epoch"], elapsed + (figure(epoch, "seconds") or 0)
        for key, tag in CURVES.items():
            if (value := figure(epoch, key)) is not None:
                yield tag, step, elapsed, value
    for tag, keys in FINALS.items():
        if (value := run.figure(*keys)) is not None:
            yield tag, step, elapsed, value
