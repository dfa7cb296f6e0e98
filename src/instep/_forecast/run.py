"""A run's folder, opened for use."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.files import read_json
from instep._forecast import layout

if TYPE_CHECKING:
    from instep._forecast.trained import TrainedModel


class Run:
    """A training run. `instep.train` and `instep.load` return one.

    Attributes:
        folder: Where its files are.
        result: What its `result.json` holds.
    """

    def __init__(self, folder: Path, result: dict[str, Any]) -> None:
        self.folder, self.result = folder, result

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {self.result['config'].get('model')}, {self.result['status']}>"

    def __getstate__(self) -> dict[str, Any]:
        """The model travels too, since the machine that receives it may not see the folder."""
        return self.__dict__ | ({"_model": self._model} if self.result["status"] == "done" else {})

    def predict(
        self,
        data: Any,
        *,
        interval: float | None = None,
        runtime: str = "torch",
        output: str = "pandas",
        **reading: Any,
    ) -> Any:
        """The next `horizon` rows of each series, in the data's units, with its times continued.

        Args:
            data: Paths, or pandas, Arrow or NumPy data. Columns are matched by name; an array's by position.
            interval: Such as 0.9. Adds `NAME_lower` and `NAME_upper`, from the validation residuals.
            runtime: `torch`, `onnx`, `onnx-fp16` or `onnx-int8`.
            output: `pandas` for a DataFrame, or `arrow` for a Table.
            **reading: Data flags, such as `time_column`. The default is what training was given.
        """
        from instep._forecast.prediction import predict

        if output not in ("pandas", "arrow"):
            raise InputError(f"output is {output!r}. Choose pandas or arrow.")
        table = predict(self._model, data, interval, runtime, reading)
        return table.to_pandas() if output == "pandas" else table

    def evaluate(
        self, data: Any = None, *, runtimes: Sequence[str] = ("torch",), **reading: Any
    ) -> dict[str, Any]:
        """Errors beside the baselines, in the shape of `result["test"]`.

        The data that the run trained on, which is the default, is scored on its test part. Other data is
        scored on every window. The errors are the first runtime's; `runtimes` has each one's error and speed.
        """
        from instep._forecast.evaluation import evaluate

        return evaluate(self._model, data, [runtimes] if isinstance(runtimes, str) else runtimes, reading)

    def export(
        self, out: str | os.PathLike[str], *, precision: str = "fp32", io: str = "auto"
    ) -> dict[str, Any]:
        """Write the model as ONNX, in the data's units, and return its measured difference from `predict`.

        Args:
            out: The file to write.
            precision: `fp32`, `fp16` or `int8`.
            io: The type of its input and output: `auto`, `float32` or `float64`.
        """
        path = Path(out)
        if path.exists() and path.suffix.lower() != ".onnx":
            raise InputError(f"{path} exists and is not an ONNX file, so it is left alone. Name a FILE.onnx.")
        return self._model.export(path, precision, io)

    @cached_property
    def _model(self) -> "TrainedModel":
        from instep._forecast.trained import TrainedModel  # torch loads only for those who use the model

        return TrainedModel(self.folder, self.result)


def load(folder: str | os.PathLike[str]) -> Run:
    """Open the run that `instep train` wrote to `folder`."""
    path = Path(folder, layout.RESULT)
    if not path.is_file():
        cause = f"it holds no {layout.RESULT}" if path.parent.exists() else "there is no such folder"
        raise InputError(f"{folder} is not a run: {cause}. Give the --out folder of `instep train`.")
    result = read_json(path, newest_format=layout.FORMAT)
    if not {"status", "config", "data"} <= result.keys():
        raise InputError(f"{path} is not a training run's. Give the --out folder of `instep train`.")
    return Run(path.parent, result)
