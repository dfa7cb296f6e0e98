"""ProxyTSPRD's config files, as instep's settings."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep._base.errors import InputError

logger = logging.getLogger(__name__)

SECTIONS = {"info", "data_params", "model_info"}
_APP = re.compile(r"(Grid|Climate)(LSTM|CNN2D|CNN|STGCN)ProxyApp(PTATT|PT|TF)")
_OPTIMIZERS = {
    "lstm": ("adagrad", 0.08),
    "cnn": ("adagrad", 0.0015),
    "cnn2d": ("adam", 0.0015),
    "stgcn": ("adagrad", 0.0015),
}
_PREP = "data_params.load_and_prep"


class _Keys:
    """A nested document by dotted key. It remembers which keys were never asked for."""

    def __init__(self, document: dict[str, Any], path: Path) -> None:
        self.unused = dict(_leaves(document, ""))
        self._path = path

    def take(self, key: str, kind: type, default: Any = None, least: int = 0) -> Any:
        for section in self.unused:
            if key.startswith(section + "."):
                raise self.error(section, self.unused[section], "It must be an object with keys of its own.")
        value = self.unused.pop(key, None)
        if value is None:
            return default
        if type(value) not in ((int, float) if kind is float else (kind,)):
            wanted = {int: "a whole number", float: "a number", str: "text", list: "a list"}[kind]
            raise self.error(key, value, f"It must be {wanted}.")
        if kind in (int, float) and value < least:
            raise self.error(key, value, f"It must be {least} or more.")
        return value

    def error(self, key: str, value: object, remedy: str) -> InputError:
        return InputError(f"{self._path}: {key} is {value!r}. {remedy}")


def translate(document: dict[str, Any], path: Path) -> dict[str, Any]:
    keys = _Keys(document, path)
    settings = _model(keys) | _windows(keys) | _files(keys)
    if keys.unused:
        logger.info("%s: these keys have no effect: %s.", path, ", ".join(keys.unused))
    return settings


def _model(keys: _Keys) -> dict[str, Any]:
    name = keys.take("info.app_name", str)
    app = _APP.fullmatch(name or "")
    if not app:
        pattern = "{Grid,Climate}{LSTM,CNN,CNN2D,STGCN}ProxyApp{PT,TF,PTATT}"
        raise keys.error("info.app_name", name, f"It must be one of {pattern}, such as GridLSTMProxyAppPT.")
    model = app[2].lower()
    label = keys.take("model_info.model_name", str, app[2])
    if label.lower() != model:
        remedy = (
            f"info.app_name asks for {app[2]}; make them agree. The models are LSTM, CNN, CNN2D and STGCN."
        )
        if label.lower() not in _OPTIMIZERS:
            raise keys.error("model_info.model_name", label, remedy)
        logger.warning("model_info.model_name is %s, but info.app_name decides: %s.", label, app[2])
    optimizer, lr = _OPTIMIZERS[model]
    options = {}
    if model == "stgcn":
        options = {
            "control_str": keys.take("model_info.other.control_str", str),
            "channels": keys.take("model_info.other.channels", list),
            "features": keys.take(f"{_PREP}.n_features", int, least=1),
        }
    return {
        "model": model,
        "model_options": {key: value for key, value in options.items() if value is not None} or None,
        "framework": "tensorflow" if app[3] == "TF" else "torch",
        "scaling": app[1].lower(),
        "anchor": False,
        "optimizer": optimizer,
        "lr": keys.take("model_info.opt_parameters.learning_rate", float, lr),
        "schedule": "constant",
        "rank_batch_size": 1024,
    }


def _windows(keys: _Keys) -> dict[str, Any]:
    inputs, outputs = f"{_PREP}.iw_params", f"{_PREP}.ow_params"
    lookback = keys.take(f"{inputs}.window_size", int, 60, least=1)
    horizon = keys.take(f"{outputs}.window_size", int, 30, least=1)
    shift = keys.take(f"{inputs}.shift_size", int, 1, least=1)
    leave_last = keys.take(f"{outputs}.leave_last", int, 0)
    follows = "so that each output window follows its input window"
    for key, needed, reason in [
        (f"{inputs}.stride", 1, "as a window holds consecutive rows; --resample thins the data"),
        (f"{outputs}.stride", 1, "as a window holds consecutive rows; --resample thins the data"),
        (f"{inputs}.start_at", 0, "as windows start at the first row; n_rows cuts a series"),
        (f"{outputs}.start_at", lookback, follows),
        (f"{outputs}.shift_size", shift, follows),
        (f"{inputs}.leave_last", horizon + leave_last, follows),
    ]:
        if (value := keys.take(key, int, needed)) != needed:
            raise keys.error(key, value, f"It must be {needed}, {reason}.")
    return {
        "lookback": lookback,
        "horizon": horizon,
        "window_shift": shift,
        "leave_last": leave_last,
        "series_rows": keys.take(f"{_PREP}.n_rows", int, least=1),
        "repeat_columns": keys.take(f"{_PREP}.repeat_cols", int, least=1),
    }


def _files(keys: _Keys) -> dict[str, Any]:
    folder = keys.take("data_params.init.training_data_dir", str)
    pattern = keys.take("data_params.init.file_format", str, "*")
    counts = [keys.take(f"data_params.init.{part}_files", int, 0) for part in ("train", "val", "test")]
    return {
        "data": [] if folder is None else [folder if pattern == "*" else str(Path(folder) / pattern)],
        "series_counts": counts if counts[0] else None,
        "runs_folder": keys.take("info.output_dir", str),
    }


def _leaves(document: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
