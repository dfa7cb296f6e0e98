"""The built-in models by name, and where their engines live. Importing this loads no torch."""

from dataclasses import dataclass

NARROW_COLUMNS = 32  # below this, neighbouring windows have too little work in common to pay for runs
OPTIONS = ["channels", "control_str", "delays", "features", "rank"]  # that any built-in model reads
FEWEST_RUNS = 32  # in a batch; with fewer, convergence suffers more than speed gains


@dataclass(frozen=True)
class Model:
    """Each place is `module:name`, with the module relative to `instep`. It is imported on first use.

    plain: (spec) -> torch module from (windows, lookback, columns) to (windows, horizon, columns), which
        knows nothing of the anchor. For a solver: (spec) -> Solver.
    fast: (spec, plain module, precision) -> Network on the CPU.
    gpu: (spec, plain module, precision, device) -> Network, used with INSTEP_GPU_ENGINE=1.
    keras: (spec, plain module, precision) -> Network in TensorFlow.
    flops: (spec, run_length) -> floating-point operations for one window of a training step.
    head_width: the features of a dense head that the fast engine can expand (expanded_head.py).
    large_products: the step is mostly large matrix products, which a CPU's bf16 instructions speed up.
    run_length: consecutive windows to shuffle as one, on wide data.
    """

    plain: str
    fast: str | None = None
    gpu: str | None = None
    keras: str | None = None
    flops: str | None = None
    solver: bool = False
    head_width: int = 0
    large_products: bool = False
    run_length: int = 1


MODELS: dict[str, Model] = {
    "lstm": Model(
        "_models.lstm:single",
        fast="_engines.cpu.lstm:FastLstm",
        gpu="_engines.cuda.networks:SharedLstm",
        keras="_engines.keras.twins:lstm",
        flops="_models.lstm:flops",
        head_width=64,
        run_length=8,
    ),
    "stacked-lstm": Model(
        "_models.lstm:stacked",
        fast="_engines.cpu.lstm:FastLstm",
        gpu="_engines.cuda.graphs:GraphedNetwork",
        large_products=True,
        keras="_engines.keras.twins:lstm",
        flops="_models.lstm:flops",
        head_width=64,
        run_length=8,
    ),
    "cnn": Model(
        "_models.cnn:Cnn",
        fast="_engines.cpu.cnn:FastCnn",
        gpu="_engines.cuda.networks:RecentRowsCnn",
        large_products=True,
        keras="_engines.keras.twins:cnn",
        flops="_models.cnn:flops",
        head_width=256,
        run_length=8,
    ),
    "cnn2d": Model(
        "_models.cnn2d:Cnn2d",
        fast="_engines.cpu.cnn2d:FastCnn2d",
        keras="_engines.keras.twins:cnn2d",
        flops="_models.cnn2d:flops",
    ),
    "stgcn": Model(
        "_models.stgcn:Stgcn",
        fast="_engines.cpu.stgcn:FastStgcn",
        keras="_engines.keras.twins:stgcn",
        flops="_engines.cpu.stgcn:flops",
        run_length=8,
    ),
    "linear": Model("_models.linear:Linear", solver=True),
    "dmd": Model("_models.dmd:Dmd", solver=True),
}


def auto_run_length(model: str, columns: int, batch_size: int) -> int:
    """What `--run-length auto` picks. It must not depend on ranks or hardware, or results would too."""
    if model not in MODELS or columns < NARROW_COLUMNS:
        return 1
    return max(1, min(MODELS[model].run_length, batch_size // FEWEST_RUNS))
