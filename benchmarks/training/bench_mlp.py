"""The default network beside eager PyTorch.

A step draws 128 windows of real data, scales them, builds `mlp`'s features, takes the pinball loss and its
gradient, and makes a fused Adam update. The eager loop does so with the same sampler, transform and module,
under autograd. `torch.compile` gets that module and its loss, with default settings. Forecasts are of 512
windows that are scaled already. Times are CPU seconds on one thread. The contenders take turns, and each
keeps its best epoch of 50 steps. The GEMM rate is the best of torch's, oneDNN's and NumPy's on 1,024 x 1,024
matrices, and the share of it counts only the layers' matrix products.
"""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import torch

from benchmarks.harness import Figure, best_seconds, real_data
from benchmarks.training.steps import gemm_rate, set_threads
from instep._base.order import Order
from instep._engines.build import build, plain_module
from instep._forecast.config.settings import Settings
from instep._forecast.fit.learner import WindowLearner
from instep._forecast.fit.samplers import DRAWN_STEPS, Drawn
from instep._forecast.fit.task import write_tables
from instep._forecast.problem.parts import Table
from instep._forecast.problem.preparation import prepare
from instep._models.losses import pinball
from instep._models.transform import arguments, scaled_batch

DEMAND = {"target": ["Demand"], "known": ["Temperature", "Holiday"], "horizon": 48}
CASES = {
    "M3 monthly, 18 ahead": ("forecasting/m3_monthly.parquet", {"horizon": 18}),
    "ETTh1, 96 ahead": ("ett/ETTh1.csv", {"horizon": 96}),
    "Victoria's demand, 48 ahead, 2 known inputs": ("forecasting/vic_electricity.csv.gz", DEMAND),
}
COMPILED = "ETTh1, 96 ahead"


def run():
    set_threads(1)
    for name, (file, given) in CASES.items():
        with TemporaryDirectory() as scratch:
            case = Case(real_data() / file, given, Path(scratch))
            yield from training(name, case)
            yield forecasting(name, case)


class Case:
    def __init__(self, file, given, scratch):
        prepared = prepare([file], Settings.from_mapping({"model": "mlp", **given}), 1)
        self.settings, self.spec = prepared.settings, prepared.problem.spec(prepared.members[0])
        tensors = {name: file.tensor() for name, file in write_tables(prepared, scratch)["sample"].items()}
        table = Table(tensors, prepared.problem, prepared.padding, prepared.folds)
        self.order = Order(DRAWN_STEPS * self.settings.batch_size, self.settings.batch_size)
        self.sampler = Drawn(table.part("train", self.spec.lookback, masked=True), self.order)

    def engine_epoch(self, precision="fp32"):
        network, epochs = build(self.spec, precision=precision), count()
        learner = WindowLearner(network, self.spec, self.sampler, self.settings, lambda: None)

        def epoch():
            number = next(epochs)
            for step, batch in enumerate(map(self.order.batch, range(DRAWN_STEPS))):
                learner.backward(learner.load(number, batch, 0, 1), 1 / len(batch))
                learner.update(network.gradient, step)

        return epoch

    def torch_epoch(self, compiled=False):
        module, epochs = plain_module(self.spec), count()
        optimizer = torch.optim.Adam(module.parameters(), fused=True)

        def loss(windows, beside, targets, scored):
            return (pinball.errors(module(windows, **beside), targets, self.spec.quantiles) * scored).mean()

        loss = torch.compile(loss) if compiled else loss

        def epoch():
            number = next(epochs)
            for batch in map(self.order.batch, range(DRAWN_STEPS)):
                scaled = scaled_batch(self.spec, self.sampler.load(number, batch, batch))
                windows, targets, scored = (
                    rows.unflatten(0, (len(batch), -1)).float()
                    for rows in (scaled.inputs.rows, scaled.targets.rows, scaled.scored)
                )
                optimizer.zero_grad()
                loss(windows, arguments(module, windows, scaled.inputs.beside), targets, scored).backward()
                optimizer.step()

        return epoch

    def flops_per_window(self):
        """Three products for a layer, or two where its input is data. The head's are for each lead."""
        module = plain_module(self.spec)
        head, on_data = {module.first, *module.head}, {module.first, module.encoder[0], module.linear}
        return sum(
            2 * (3 - (layer in on_data)) * layer.weight.numel() * (self.spec.horizon if layer in head else 1)
            for layer in module.modules()
            if isinstance(layer, torch.nn.Linear)
        )


def training(name, case):
    epochs = {"fast": case.engine_epoch(), "eager": case.torch_epoch()}
    if name == COMPILED:
        epochs["compiled"], started = case.torch_epoch(compiled=True), process_time()
        epochs["compiled"]()
        compiling = process_time() - started
    if not build(case.spec, precision="bf16").emulated:
        epochs["bf16"] = case.engine_epoch("bf16")
    rate = {key: case.order.count / taken for key, taken in best_seconds(epochs, 4, process_time).items()}
    ratio, gemm = rate["fast"] / rate["eager"], gemm_rate()
    yield Figure(
        f"{name}: training",
        f"**{ratio:.1f} times**: {rate['fast']:,.0f} windows/s beside {rate['eager']:,.0f}; "
        f"{rate['fast'] * case.flops_per_window() / gemm:.0%} of the GEMM rate of {gemm / 1e9:.0f} GFLOP/s"
        + (f"; in `bf16`, {rate['bf16'] / rate['eager']:.1f} times" if "bf16" in rate else ""),
        "3 times",
        ratio >= 3,
    )
    if name == COMPILED:
        yield Figure(
            f"{name}: training beside `torch.compile`",
            f"{rate['fast'] / rate['compiled']:.1f} times: beside {rate['compiled']:,.0f} windows/s, "
            f"after over {compiling:.0f} s of compiling",
        )


def forecasting(name, case):
    inputs = scaled_batch(case.spec, case.sampler.load(0, range(512), range(512))).inputs
    fast, module, windows = build(case.spec), plain_module(case.spec), inputs.copied_out().float()
    eager = torch.no_grad()(lambda: module(windows, **arguments(module, windows, inputs.beside)))
    seconds = best_seconds({"fast": lambda: fast.predict(inputs), "eager": eager}, 10, process_time)
    ours, theirs = (len(inputs) / taken for taken in seconds.values())
    return Figure(
        f"{name}: forecasts", f"{ours / theirs:.1f} times: {ours:,.0f} windows/s beside {theirs:,.0f}"
    )
