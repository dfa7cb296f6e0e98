"""From a workload's file or a forecasting run, and the command line's changes, to one Workload."""

import logging
import math
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, listing, suggest
from instep._base.files import check_format, config_text, read_json
from instep._runs import names
from instep._runs.result import FORMAT as RESULT_FORMAT
from instep._storage.workloads.parameters import CLOSED, DATA_SEED, PARAMETERS, TRIAL, Workload, checked

log = logging.getLogger(__name__)

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
FORMAT = 1
_FORECAST_FILE_BYTES = 64 * 2**20


def configure(
    workload: str,
    accelerator: str | None = None,
    params: Iterable[str] = (),
    *,
    category: str = CLOSED,
    from_run: Path | None = None,
    needs_accelerator: bool = True,
    seed: int = DATA_SEED,
) -> Workload:
    """`workload` is a built-in name, "forecast" or a TOML file; `params` are KEY=VALUE.

    `seed` serves where neither gives one.
    """
    if (workload == "forecast") != (from_run is not None):
        raise InputError(
            "--workload forecast and --from-run go together: give the folder that `instep train` wrote."
        )
    if from_run is not None:
        base = replace(_forecast(from_run), seed=seed)
    else:
        base = _from_file(_find(workload), accelerator, needs_accelerator, seed)
    changed = _changed(replace(base, category=category), params)
    if changed.format == "jpeg" and changed.num_samples_per_file != 1:
        raise InputError(
            "A JPEG holds one sample. Set dataset.num_samples_per_file=1, or choose another format."
        )
    if not (changed.train or changed.num_checkpoints_write or changed.num_checkpoints_read):
        raise InputError("checkpoint.num_checkpoints_write and _read are both 0. Leave one of them as it is.")
    if not changed.train and changed.num_checkpoints_read > changed.num_checkpoints_write > 0:
        return replace(changed, num_checkpoints_read=changed.num_checkpoints_write)
    return changed


def _find(workload: str) -> Path:
    if workload in BUILT_IN:
        return BUILT_IN[workload]
    if not Path(workload).is_file():
        known = [*BUILT_IN, "forecast"]
        raise InputError(f"{workload!r} is neither a workload nor a file. {suggest(workload, known)}")
    return Path(workload)


def _from_file(path: Path, accelerator: str | None, needs_accelerator: bool, seed: int) -> Workload:
    try:
        document = tomllib.loads("\n".join(config_text(path).splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} cannot be read as TOML: {error}. `instep storage configview` prints an example."
        ) from error
    version = document.pop("format", FORMAT)
    if not isinstance(version, int):
        raise InputError(f"{path}: `format` is this file's version, 1. The data's format is dataset.format.")
    check_format(path, version, FORMAT)
    step_seconds = document.pop("accelerators", {})
    if not isinstance(step_seconds, dict):
        raise InputError(f"{path}: accelerators must be a table of step seconds, such as h100 = 0.25.")
    values = _values(document, path)
    if not values:
        raise InputError(f"{path} sets no parameter. `instep storage configview` prints an example.")
    if step_seconds and accelerator:
        if accelerator not in step_seconds:
            raise InputError(
                f"{path.stem} has no step time for {accelerator!r}. {suggest(accelerator, step_seconds)}"
            )
        own = step_seconds[accelerator]
        values |= _values(own if isinstance(own, dict) else {"train.computation_time": own}, path)
    elif step_seconds and needs_accelerator:
        raise InputError(f"{path.stem} needs --accelerator-type: one of {listing(step_seconds)}.")
    departures = () if path in BUILT_IN.values() else (f"the workload is the file {path.name}",)
    values.setdefault("seed", seed)
    return Workload(path.stem, accelerator or "", departures=departures, **values)


def _values(table: dict[str, Any], path: Path) -> dict[str, Any]:
    given = {key: checked(key, value, str(path)) for key, value in _flat(table)}
    return {PARAMETERS[key].name: value for key, value in given.items()}


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _own_name(prefix + key), value


def _own_name(key: str) -> str:
    """Since version 2.0, MLPerf Storage has `record_length_bytes`."""
    return key.replace("record_length_bytes", "record_length")


def _forecast(run: Path) -> Workload:
    """One accelerator is one rank of the run, fed with windows that are stored whole."""
    path = run if run.is_file() else run / names.RESULT
    result = read_json(path, newest_format=RESULT_FORMAT)
    try:
        config, data, ranks = result["config"], result["data"], len(result["ranks"])
        windows = data["windows"]["train"]
        batch = math.ceil(min(config["batch_size"], windows) / ranks)
        value_bytes = 8 if config.get("precision") == "fp64" else 4
        window_bytes = (config["lookback"] + config["horizon"]) * len(data["columns"]) * value_bytes
        step_seconds = batch * ranks / result["speed"]["windows_per_second"]
        per_file = max(1, min(_FORECAST_FILE_BYTES // window_bytes, windows // 16))
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} lacks the sizes or the speed of a finished training run ({error}). "
            "Give the folder of a run whose status is done."
        ) from error
    return Workload(
        "forecast",
        accelerator=f"a rank of {path.resolve().parent.name}",
        departures=("the workload comes from a forecasting run",),
        data_folder="data/forecast",
        format="parquet",
        num_files_train=math.ceil(windows / per_file),
        num_samples_per_file=per_file,
        record_length=float(window_bytes),
        batch_size=batch,
        read_threads=2,
        epochs=5,
        computation_time=step_seconds,
    )


def _changed(base: Workload, params: Iterable[str]) -> Workload:
    values, departures = {}, list(base.departures)
    for param in params:
        key, equals, text = param.partition("=")
        if not equals:
            raise InputError(f"--param {param}: write it as KEY=VALUE, such as reader.read_threads=8.")
        key = _own_name(
            key.strip().lstrip("+").removeprefix("workload.")
        )  # as DLIO's own command line has it
        value = checked(key, text, "--param")
        name, category = PARAMETERS[key].name, PARAMETERS[key].metadata["category"]
        if name.startswith("num_checkpoints_") and value in (0, getattr(base, name)):
            category = CLOSED  # The rules let one run write, and the next one read.
        if base.category == CLOSED and category != CLOSED:
            raise InputError(f"--param: {key} cannot be changed in a closed run. Add --category open.")
        if value != getattr(base, name) and (category == TRIAL or value == "synthetic"):
            departures.append(f"{key} is {text}")
        values[name] = value
    if "record_length" in values and "record_length_stdev" not in values and base.record_length_stdev:
        # unet3d's spread of 68 MB around a mean of 1 MB would give files of gigabytes.
        spread = round(base.record_length_stdev * values["record_length"] / base.record_length)
        values["record_length_stdev"] = float(spread)
        log.info("dataset.record_length_stdev is scaled with the record length, to %d.", spread)
    return replace(base, departures=tuple(departures), **values)
