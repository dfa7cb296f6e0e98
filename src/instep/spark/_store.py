"""A place that keeps a fit's checkpoints and logs, so that it can resume. No rows pass through it."""

import logging
import os
from pathlib import Path
from typing import Any

from instep._base.errors import InputError

logger = logging.getLogger(__name__)


class Store:
    """A folder that rank 0 can reach from any executor. Make one with `Store.create(path)`.

    Args:
        prefix_path: A path, or a URL that pyarrow opens (`hdfs://`, `s3://`, `gs://`). `dbfs:/` is `/dbfs/`.
        train_path: The Parquet files that `fit_on_parquet` trains on.
        val_path: Those that it validates on.
        runs_path: The folder with a folder for each `run_id`.
        **unused: Horovod's other options, which change nothing.
    """

    def __init__(
        self,
        prefix_path: str | os.PathLike[str],
        train_path: str | None = None,
        val_path: str | None = None,
        runs_path: str | None = None,
        **unused: Any,
    ) -> None:
        self.prefix_path = _normal(prefix_path)
        self._train_path = _normal(train_path or f"{self.prefix_path}/intermediate_train_data")
        self._val_path = _normal(val_path or f"{self.prefix_path}/intermediate_val_data")
        self._runs_path = _normal(runs_path or f"{self.prefix_path}/runs")
        for name in unused.keys() - {"save_runs", "test_path"}:
            logger.warning(
                "A store takes no %s. Give hosts and users in its URL, or in the environment.", name
            )

    @classmethod
    def create(cls, prefix_path: str | os.PathLike[str], **options: Any) -> "Store":
        return cls(prefix_path, **options)

    def get_train_data_path(self) -> str:
        return self._train_path

    def get_val_data_path(self) -> str:
        return self._val_path

    def get_run_path(self, run_id: str) -> str:
        if not isinstance(run_id, str) or run_id in ("", ".", "..") or "/" in run_id:
            raise InputError(f"run_id is {run_id!r}. Give a name for a folder, with no slash.")
        return f"{self._runs_path}/{run_id}"

    def get_checkpoint_path(self, run_id: str) -> str:
        return f"{self.get_run_path(run_id)}/checkpoints"

    def get_logs_path(self, run_id: str) -> str:
        return f"{self.get_run_path(run_id)}/logs"


def is_url(path: str) -> bool:
    return "://" in path


def _normal(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if text.startswith("dbfs:/"):
        text = f"/dbfs/{text.removeprefix('dbfs:').lstrip('/')}"
    return text.rstrip("/") if is_url(text) else str(Path(text).expanduser().absolute())
