"""The built-in models by name, and where their engines live. Importing this loads no torch."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

NARROW_COLUMNS = 32  # below this, neighbouring windows have too little work in common to pay for runs
FEWEST_RUNS = 32  # in a batch; with fewer, convergence suffers more than speed gains


@dataclass(frozen=True)
class Model:
    """Each place is `module:name`, with the module relative to `instep`. It is imported on first use.

    plain: (spec) -> torch module from (windows, lookback, columns) to (windows, horizon, columns), which
        knows nothing of the anchor or scaling. For a solver, or a model that is used as it is: (spec) ->
        that.
    formula: the class with which a stored run forecasts in NumPy (formulas/formula.py).
    inputs, quantiles: it takes past, known and static inputs; it gives quantiles where they are asked for.
    any_series: it reads one column at a time, with a mask and in the window's own scale, and always gives
        quantiles. So it learns from series of any length and size, on windows drawn at random.
    pretrained: it is large, so it is scored on a sample, and fine-tuned gently if at all.
    decay: of the weights, times the root of the number of windows, so that little data is fitted gently.
    options: the model options that it reads.
    fast: (spec, plain module, precision) -> Network on the CPU; for weights that stay fixed, a Predictor.
    gpu: (spec, plain module, precision, device) -> Network on a CUDA device.
    keras: (spec, plain module, precision) -> Network in TensorFlow.
    flops: (spec, run_length) -> floating-point operations for one window of a training step.
    head_width: the features of a dense head that the fast engine can expand (expanded_head.py).
    large_products: the step is mostly large matrix products, which a CPU's bf16 instructions speed up.
    run_length: consecutive windows to shuffle as one, on wide data.
    """

    plain: str
    formula: str | None = None
    fast: str | None = None
    gpu: str | None = None
    keras: str | None = None
    flops: str | None = None
    solver: bool = False
    inputs: bool = False
    quantiles: bool = False
    any_series: bool = False
    pretrained: bool = False
    decay: float = 0
    options: tuple[str, ...] = ()
    head_width: int = 0
    large_products: bool = False
    run_length: int = 1


MODELS: dict[str, Model] = {
    "lstm": Model(
        "_models.networks.lstm:build",
        inputs=True,
        quantiles=True,
        fast="_engines.cpu.lstm:FastLstm",
        gpu="_engines.cuda.networks:SharedLstm",
        keras="_engines.keras.twins:lstm",
        flops="_models.networks.lstm:flops",
        head_width=64,
        run_length=8,
    ),
    "stacked-lstm": Model(
        "_models.networks.lstm:build",
        inputs=True,
        quantiles=True,
        fast="_engines.cpu.lstm:FastLstm",
        gpu="_engines.cuda.graphs:GraphedNetwork",
        large_products=True,
        keras="_engines.keras.twins:lstm",
        flops="_models.networks.lstm:flops",
        head_width=64,
        run_length=8,
    ),
    "cnn": Model(
        "_models.networks.cnn:Cnn",
        quantiles=True,
        fast="_engines.cpu.cnn:FastCnn",
        gpu="_engines.cuda.networks:RecentRowsCnn",
        large_products=True,
        keras="_engines.keras.twins:cnn",
        flops="_models.networks.cnn:flops",
        head_width=256,
        run_length=8,
    ),
    "cnn2d": Model(
        "_models.networks.cnn2d:Cnn2d",
        fast="_engines.cpu.cnn2d:FastCnn2d",
        keras="_engines.keras.twins:cnn2d",
        flops="_models.networks.cnn2d:flops",
    ),
    "stgcn": Model(
        "_models.networks.stgcn:Stgcn",
        options=("channels", "control_str", "features"),
        fast="_engines.cpu.stgcn:FastStgcn",
        keras="_engines.keras.twins:stgcn",
        flops="_engines.cpu.stgcn:flops",
        run_length=8,
    ),
    "linear": Model(
        "_models.closed_form.regression:build",
        formula="_models.formulas.regression:RegressionMap",
        solver=True,
        inputs=True,
        options=("noise",),
    ),
    "dmd": Model(
        "_models.closed_form.dmd:build",
        formula="_models.formulas.dmd:StateResponse",
        solver=True,
        options=("delays", "rank", "noise"),
    ),
    "graph": Model(
        "_models.closed_form.graph:GraphFilter",
        formula="_models.formulas.graph:GraphMap",
        solver=True,
        quantiles=True,
        options=("noise",),
    ),
    "harmonic": Model(
        "_models.closed_form.regression:Regression",
        formula="_models.formulas.regression:RegressionMap",
        solver=True,
        inputs=True,
        options=("calendar",),
    ),
    "chronos-2": Model(
        "_models.pretrained:Chronos",
        fast="_engines.cpu.chronos:fast_chronos",
        inputs=True,
        quantiles=True,
        any_series=True,
        pretrained=True,
        options=("finetune",),
    ),
    "mlp": Model(
        "_models.networks.mlp:Mlp",
        formula="_models.formulas.mlp:MlpMap",
        fast="_engines.cpu.mlp:FastMlp",
        inputs=True,
        quantiles=True,
        any_series=True,
        decay=60,
        options=("calendar",),
    ),
    "smoothing": Model(
        "_models.smoothing.search:Smoothing",
        formula="_models.smoothing.bank:Bank",
        solver=True,
        inputs=True,
        quantiles=True,
        any_series=True,
    ),
    "seasonal": Model("_models.formulas.seasonal:LastSeason", formula="_models.formulas.seasonal:LastSeason"),
}
_AUTO = ("smoothing", "mlp", "harmonic", "linear", "dmd", "graph", "seasonal")
BLENDS = {"auto": _AUTO, "best": (*_AUTO, "chronos-2")}
USERS_OWN = Model("_models.factory:user_module", inputs=True)


def entry(name: str) -> Model:
    return MODELS.get(name, USERS_OWN)


def load(place: str) -> Any:
    module, name = place.split(":")
    return getattr(import_module(f"instep.{module}"), name)


def auto_run_length(model: str, columns: int, batch_size: int) -> int:
    """The default run length. It must not depend on ranks or hardware, or results would too."""
    if model not in MODELS or columns < NARROW_COLUMNS:
        return 1
    return max(1, min(MODELS[model].run_length, batch_size // FEWEST_RUNS))
