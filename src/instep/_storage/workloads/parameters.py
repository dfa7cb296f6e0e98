"""A workload's parameters under DLIO's names, each with its limits and the category that may change it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from instep._base.errors import InputError, suggest

# Each is a module of `formats`, and the files' extension.
FORMATS = ("hdf5", "jpeg", "npy", "npz", "parquet", "tfrecord")
# Who may set a parameter on the command line. TRIAL is open too, but the result is then not comparable.
CLOSED, OPEN, TRIAL = "closed", "open", "trial"
DATA_SEED = 123
LARGEST_SAMPLE = 2**31 - 2**10  # neither a protobuf nor a Parquet value can reach 2 GiB


def _parameter(
    section: str,
    default: Any,
    category: str = TRIAL,
    *,
    least: float = 0,
    most: float = 2**60,
    choices: tuple[str, ...] = (),
) -> Any:
    limits = {"section": section, "category": category, "least": least, "most": most, "choices": choices}
    return field(default=default, metadata=limits)


@dataclass(frozen=True)
class Workload:
    name: str
    accelerator: str = ""
    category: str = CLOSED
    departures: tuple[str, ...] = ()  # why results cannot be compared with the published workload's

    framework: str = _parameter("", "pytorch", OPEN, choices=("pytorch", "tensorflow"))
    train: bool = _parameter("workflow", True)
    au: float = _parameter("metric", 0.9, most=1)

    data_folder: str = _parameter("dataset", "data", CLOSED)
    format: str = _parameter("dataset", "npz", OPEN, choices=FORMATS)
    num_files_train: int = _parameter("dataset", 8, CLOSED, least=1, most=10**8)
    num_subfolders_train: int = _parameter("dataset", 0, CLOSED, most=10**6)
    num_samples_per_file: int = _parameter("dataset", 1, OPEN, least=1, most=10**8)
    record_length: float = _parameter("dataset", 65536.0, least=1, most=LARGEST_SAMPLE)
    record_length_stdev: float = _parameter("dataset", 0.0, most=LARGEST_SAMPLE)

    data_loader: str = _parameter(
        "reader", "pytorch", OPEN, choices=("pytorch", "tensorflow", "dali", "native_dali", "synthetic")
    )
    batch_size: int = _parameter("reader", 1, least=1, most=10**8)
    read_threads: int = _parameter("reader", 1, CLOSED, most=1024)
    computation_threads: int = _parameter("reader", 1, CLOSED, most=1024)
    prefetch_size: int = _parameter("reader", 2, CLOSED, most=2)
    transfer_size: int = _parameter("reader", 0, CLOSED, most=2**30)
    odirect: bool = _parameter("reader", False, CLOSED)
    preprocess_time: float = _parameter("reader", 0.0, most=3600)

    epochs: int = _parameter("train", 1, least=1, most=10**4)
    computation_time: float = _parameter("train", 0.0, most=3600)
    seed: int = _parameter("train", DATA_SEED, CLOSED)

    checkpoint_folder: str = _parameter("checkpoint", "checkpoints", CLOSED)
    model_size: int = _parameter("checkpoint", 0)
    checkpoint_after_epoch: int = _parameter("checkpoint", 1, least=1)
    epochs_between_checkpoints: int = _parameter("checkpoint", 1, least=1)
    optimizer_size: int = _parameter("checkpoint", 0)
    num_processes: int = _parameter("checkpoint", 1, least=1, most=10**6)
    model_writers: int = _parameter("checkpoint", 1, least=1, most=10**6)
    num_checkpoints_write: int = _parameter("checkpoint", 1, most=10**4)
    num_checkpoints_read: int = _parameter("checkpoint", 1, most=10**4)
    time_between_checkpoints: float = _parameter("checkpoint", 0.0, most=3600)

    storage_type: str = _parameter("storage", "local_fs", CLOSED, choices=("local_fs", "parallel_fs", "s3"))
    storage_root: str = _parameter("storage", ".", CLOSED)

    @property
    def samples(self) -> int:
        return self.num_files_train * self.num_samples_per_file

    @property
    def reads(self) -> bool:
        return self.data_loader != "synthetic"

    @property
    def threads(self) -> int:
        return max(1, self.read_threads)

    @property
    def batches_ahead(self) -> int:
        """How far reading may run ahead of the accelerator, as in the loader that is emulated."""
        if self.data_loader == "pytorch":
            return self.threads * (math.ceil(self.prefetch_size / self.threads) or 2)
        return self.threads + self.prefetch_size

    def steps(self, accelerators: int) -> int:
        """Steps in an epoch, on every rank. The last may be short."""
        return -(-self.samples // (self.batch_size * accelerators))

    def checkpoints_after(self, epoch: int) -> bool:
        """Whether a checkpoint follows this epoch, counted from 1."""
        since_first = epoch - self.checkpoint_after_epoch
        return self.model_size > 0 and since_first >= 0 and since_first % self.epochs_between_checkpoints == 0

    def parameters(self) -> dict[str, Any]:
        return {key: getattr(self, parameter.name) for key, parameter in PARAMETERS.items()}


PARAMETERS = {
    f"{parameter.metadata['section']}.{parameter.name}".lstrip("."): parameter
    for parameter in fields(Workload)
    if parameter.metadata
}


def checked(key: str, value: object, where: str) -> Any:
    """The value, typed or as text, in the type of the parameter `key`."""
    if key not in PARAMETERS:
        same_name = [known for known in PARAMETERS if known.split(".")[-1] == key.split(".")[-1]]
        advice = f"Did you mean {same_name[0]!r}?" if same_name else suggest(key, PARAMETERS)
        raise InputError(f"{where}: there is no parameter {key!r}. {advice}")
    kind, limits = PARAMETERS[key].type, PARAMETERS[key].metadata
    text = str(value).strip()
    if not text or isinstance(value, list):
        raise InputError(f"{where}: {key} needs one value.")
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise InputError(f"{where}: {key} is {text!r}, and must be true or false.")
        return text.lower() == "true"
    if limits["choices"] and text.lower() not in limits["choices"]:
        raise InputError(f"{where}: {key} cannot be {text!r}. {suggest(text, limits['choices'])}")
    if kind is str:
        return text.lower() if limits["choices"] else text
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not limits["least"] <= number <= limits["most"] or (kind is int and not number.is_integer()):
        raise InputError(
            f"{where}: {key} is {text!r}, and must be a {'whole ' * (kind is int)}number "
            f"from {limits['least']} to {limits['most']}."
        )
    return int(number) if kind is int else number
