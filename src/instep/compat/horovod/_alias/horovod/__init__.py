"""`instep run --horovod` puts this package's folder first on the path, so that `import horovod` finds it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import instep
from instep.compat.horovod._unsupported import refusal

__version__ = "0.28.1"

_SAME = {
    "horovod.torch": "torch",
    "horovod.tensorflow": "tensorflow",
    "horovod.keras": "keras",
    "horovod.keras.callbacks": "keras.callbacks",
    "horovod.tensorflow.keras": "keras",
    "horovod.tensorflow.keras.callbacks": "keras.callbacks",
    **{f"horovod.{top}.elastic": f"{top}.elastic" for top in ("torch", "tensorflow", "keras")},
    "horovod.tensorflow.keras.elastic": "keras.elastic",
}
# Horovod's inner modules. The names that scripts take from them are all in the module given.
_INNER = {
    **{f"horovod.torch.{part}": "torch" for part in ("mpi_ops", "optimizer", "sync_batch_norm")},
    **{
        f"horovod.{top}.{part}": top
        for top in ("torch", "tensorflow")
        for part in ("compression", "functions")
    },
    **{f"horovod.tensorflow.{part}": "tensorflow" for part in ("mpi_ops", "sync_batch_norm")},
    **{f"horovod.torch.elastic.{part}": "torch.elastic" for part in ("state", "sampler")},
    **{f"horovod.common{part}": "torch" for part in ("", ".process_sets")},
    **{f"horovod.common.{part}": "_elastic" for part in ("elastic", "exceptions")},
    **{f"horovod.runner{part}": "_inner" for part in ("", ".util", ".util.threads")},
    "horovod.common.util": "_inner",
}
_SPARK = ("", ".torch", ".keras", ".common", ".common.store", ".common.backend")
_HOMES = {name: f"instep.compat.horovod.{home}" for name, home in (_SAME | _INNER).items()}
_HOMES |= {f"horovod.spark{part}": f"instep.spark{part}" for part in _SPARK}


class _Aliases:
    """A finder and a loader, as importlib defines them."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("horovod.") and name not in _HOMES:
            raise ModuleNotFoundError(refusal(name))
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(_HOMES[module.__name__])
        if module.__name__ in _SAME:
            sys.modules[module.__name__] = home
        else:
            vars(module)["__getattr__"] = lambda name: getattr(home, name)


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    hosts: str | None = None,
    **launcher_options: Any,
) -> list[Any]:
    """`func`'s result on each rank. The options that choose and tune Horovod's launcher have no effect."""
    return instep.launch(func, np or num_proc, args=args, kwargs=kwargs, hosts=hosts)


sys.meta_path.insert(0, _Aliases())
