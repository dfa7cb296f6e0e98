"""What the PyTorch and Keras estimators share: the driver's side of a fit."""

import logging
import os
import secrets
import time
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.ml import Estimator
from pyspark.sql import functions as F

from instep._base.errors import InputError, RankError
from instep.spark._driver.backend import SparkBackend
from instep.spark._driver.cluster import classic_session, rank_count
from instep.spark._driver.frames import arrange
from instep.spark._driver.model import NetworkModel, output_kind
from instep.spark._driver.params import Declared, declare
from instep.spark._driver.persistence import Persistent, exists
from instep.spark._executor.fitting import Fit, Fitted, no_rows
from instep.spark._freezing import freeze
from instep.spark._settings import DEFAULT_BATCH, Settings
from instep.spark._store import Store, is_url

logger = logging.getLogger("instep.spark")

_ATTEMPTS = 3
_FROM_VALIDATION_FILES = "instep_validation"
_UNUSED = None, "Accepted for Horovod's sake. It changes nothing."


@declare(
    num_proc=(None, "How many ranks train."),
    backend=(None, "A SparkBackend, in place of num_proc."),
    store=(None, "A Store, or its path, for checkpoints and logs."),
    run_id=(None, "The fit's name in the store. A fit with the same name, rows and settings resumes."),
    model=(None, "The network. It is copied, and not changed."),
    optimizer=(None, "The optimizer."),
    loss=(None, "A loss for all outputs, or a list with one for each."),
    loss_weights=(None, "A factor for each loss."),
    metrics=(None, "Metrics for the history."),
    callbacks=(None, "Callbacks, which run on the executors."),
    feature_cols=(None, "A column for each of the model's inputs."),
    label_cols=(None, "A column for each of the model's outputs."),
    sample_weight_col=(None, "A column that multiplies each row's loss."),
    input_shapes=(None, "A shape for each input, with -1 for the rows."),
    label_shapes=(None, "A shape for each label, with -1 for the rows."),
    transformation_fn=(None, "Changes each row, a dict of NumPy values, in training and validation."),
    validation=(None, "The fraction of rows to hold out, or a column that marks them."),
    batch_size=(
        DEFAULT_BATCH,
        "If set, it is for each rank, and num_proc multiplies the learning rate.",
    ),
    global_batch_size=(None, "Rows in a batch for all ranks together. The result is free of num_proc."),
    val_batch_size=(None, "Rows in a validation batch for each rank."),
    backward_passes_per_step=(1, "Batches whose gradients are averaged for one update."),
    epochs=(1, "How many epochs."),
    train_steps_per_epoch=(None, "Updates in an epoch. The default uses every row once."),
    validation_steps_per_epoch=(None, "The most validation batches. The default uses every row once."),
    shuffle=(True, "Whether each epoch has an order of its own."),
    shuffle_buffer_size=(None, "0 is shuffle=False. Other values change nothing."),
    random_seed=(None, "Decides the order, the validation rows and dropout. The default is 0."),
    use_gpu=(True, "Use a GPU where there is one."),
    verbose=(1, "0 keeps progress quiet."),
    stall_timeout=(None, "Seconds for which one rank may keep the others waiting without progress (60)."),
    gradient_compression=_UNUSED,
    compress_sparse_cols=_UNUSED,
    inmemory_cache_all=_UNUSED,
    mp_start_method=_UNUSED,
    partitions_per_process=_UNUSED,
    reader_pool_type=_UNUSED,
    train_reader_num_workers=_UNUSED,
    val_reader_num_workers=_UNUSED,
)
class NetworkEstimator(Declared, Estimator, Persistent):
    _model_class: type[NetworkModel]

    def fit_on_parquet(self, params: Any = None, *, path: str | os.PathLike[str] | None = None) -> Any:
        """Fit on Parquet files at `path`, or else on the store's training and validation files."""
        if isinstance(params, str | os.PathLike):
            params, path = None, params
        estimator, session = self.copy(params), classic_session()
        store = _store_of(estimator.getStore())
        if path is not None:
            return estimator.fit(_read_parquet(session, os.fspath(path)))
        if store is None:
            raise InputError(
                "fit_on_parquet needs to know where the files are. Give it a path, or set store."
            )
        rows = _read_parquet(session, _as_url(store.get_train_data_path()))
        if exists(session, _as_url(store.get_val_data_path())):
            held_out = _read_parquet(session, _as_url(store.get_val_data_path()))
            rows = rows.withColumn(_FROM_VALIDATION_FILES, F.lit(False)).unionByName(
                held_out.withColumn(_FROM_VALIDATION_FILES, F.lit(True)), allowMissingColumns=True
            )
            estimator.setValidation(_FROM_VALIDATION_FILES)
        return estimator.fit(rows)

    def _objects(self, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
        """The parameters that the learner takes, checked."""
        raise NotImplementedError

    def _history(self, entries: list[dict[str, Any]]) -> Any:
        raise NotImplementedError

    def _fit(self, dataset: Any) -> Any:
        if not hasattr(dataset, "sparkSession"):
            raise InputError(f"fit takes a Spark DataFrame, and was given a {type(dataset).__name__}.")
        session, given = classic_session(dataset.sparkSession), self._values()
        backend, store = _backend_of(given), _store_of(given["store"])
        precision = self._model_class._precision(given["model"])
        ranks = rank_count(session, backend._num_proc)
        if not self.isSet("batch_size"):
            given["batch_size"] = None
        settings = Settings.checked(given, ranks)
        rows = arrange(dataset, settings, ranks)
        framework = self._model_class._framework
        run_id = given["run_id"] or f"{framework}_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(3)}"
        objects = freeze(self._objects(given, settings), given.get("custom_objects"))
        checkpoints = store.get_checkpoint_path(run_id) if store else None
        default_batch = given["batch_size"] is given["global_batch_size"] is None
        fit = Fit(framework, precision, settings, objects, checkpoints, default_batch)
        logs = store.get_logs_path(run_id) if store else None
        options = {name: given[name] for name in ("use_gpu", "verbose", "stall_timeout")}
        options["logs"] = None if logs is None or is_url(logs) else logs
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                answers = backend._start(fit, rows, ranks, **options)
                break
            except RankError as error:
                # Spark never retries a barrier stage that gives a result.
                if store is None or error.failure.get("kind") != "killed" or attempt == _ATTEMPTS:
                    raise
                logger.warning("Resuming from the store, as %s", str(error).partition("\n")[0])
                rank_count(session, ranks, after_loss=True)
                rows = arrange(dataset, settings, ranks)
        if not answers:  # Spark runs no task at all on a query that it knows to be empty.
            raise no_rows()
        return self._fitted_model(answers[0], dataset, settings, run_id)

    def _fitted_model(self, fitted: Fitted, dataset: Any, settings: Settings, run_id: str) -> Any:
        kinds = [
            output_kind(dataset.schema[label].dataType, width)
            for label, width in zip(settings.labels, fitted.output_widths, strict=True)
        ]
        inherited = self._model_class._defaults.keys() & {
            "custom_objects",
            "loss",
            "loss_constructors",
            "use_gpu",
        }
        return self._model_class(
            **{name: self.getOrDefault(name) for name in inherited},
            **fitted.trained.thaw(),
            history=self._history(fitted.history),
            ranks=fitted.ranks,
            feature_columns=settings.features,
            label_columns=settings.labels,
            input_shapes=settings.input_shapes,
            run_id=run_id,
            _metadata={"outputs": kinds},
        )


def _backend_of(given: dict[str, Any]) -> SparkBackend:
    backend = given["backend"]
    if backend is None:
        return SparkBackend(given["num_proc"])
    if not isinstance(backend, SparkBackend):
        raise InputError(f"backend is a {type(backend).__name__}. Give instep's SparkBackend, or num_proc.")
    if given["num_proc"] is not None:
        raise InputError("Both num_proc and backend are set. Give one: SparkBackend takes num_proc too.")
    return backend


def _store_of(store: Any) -> Store | None:
    if store is None or isinstance(store, Store):
        return store
    if not isinstance(store, str | os.PathLike):
        raise InputError(f"store is a {type(store).__name__}. Give instep's Store.create(path), or a path.")
    return Store(store)


def _as_url(path: str) -> str:
    """A store's plain path is on the hosts' own file system, whichever is Spark's default."""
    return path if is_url(path) else f"file://{path}"


def _read_parquet(session: Any, path: str) -> Any:
    try:
        return session.read.parquet(path)
    except AnalysisException as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
