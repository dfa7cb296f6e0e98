"""What scripts and libraries import from `horovod.common.util` and `horovod.runner.util.threads`."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from instep.compat.horovod import _basics

EXTENSIONS = ["tensorflow", "torch"]


def _ignoring_verbose(query: Callable[[], bool]) -> Callable[..., bool]:
    return lambda verbose=False: query()


mpi_built, gloo_built, nccl_built, ddl_built, ccl_built = (
    _ignoring_verbose(getattr(_basics, f"{name}_built")) for name in ("mpi", "gloo", "nccl", "ddl", "ccl")
)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    return ext_base_name in EXTENSIONS and find_spec(ext_base_name) is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    if not extension_available(ext_base_name):
        return False
    framework = __import__(ext_base_name)
    if ext_base_name == "torch":
        return framework.cuda.is_available()
    return bool(framework.config.list_physical_devices("GPU"))


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Nothing is compiled, so a framework that is installed is ready."""
    if not extension_available(framework := ext_name.removeprefix("horovod.")):
        raise ImportError(f"{ext_name} needs {framework}, which is not installed or not supported.")


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1


def split_list(items: Sequence[Any], n: int) -> list[Sequence[Any]]:
    """`n` runs of neighbours, the longer ones first."""
    each, over = divmod(len(items), n)
    return [items[a:b] for a, b in pairwise(part * each + min(part, over) for part in range(n + 1))]


def is_iterable(x: Any) -> bool:
    with suppress(TypeError):
        return iter(x) is not None
    return False


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    from torch.torch_version import TorchVersion

    return TorchVersion(ver) >= target


@contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Set those that are not None, while inside."""
    given = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(before)


def in_thread(
    target: Callable[..., Any],
    args: Sequence[Any] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """A thread that has been started. With `silent`, an error in it is not shown."""

    def work() -> None:
        with suppress(*[Exception] * silent):
            target(*args)

    (thread := threading.Thread(target=work, name=name, daemon=daemon)).start()
    return thread
