import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import instep
from instep._base.order import Order
from instep._engines.build import plain_module
from instep._forecast.problem.preparation import auto_batch_size
from instep._models.contract import ModelSpec
from tests.forecast.signals import SMALL, waves

PHASES = {"startup", "read", "batch", "compute", "communicate", "wait", "evaluate", "checkpoint", "other"}


def windows_of(values, first_target, stop, lookback, horizon):
    starts = range(max(0, first_target - lookback), stop - lookback - horizon + 1)
    whole = np.stack([values[start : start + lookback + horizon] for start in starts])
    return whole[:, :lookback], whole[:, lookback:]


def test_the_folder_holds_a_run_and_nothing_else(waves_run):
    names = {path.name for path in waves_run.folder.iterdir()}
    assert names == {
        *("result.json", "report.html", "forecasts.json", "checkpoint", "logs"),
        *("weights.safetensors", "intervals.safetensors", "samples.safetensors", "learnt.safetensors"),
    }
    result = json.loads((waves_run.folder / "result.json").read_text())
    assert result == waves_run.result
    assert (result["format"], result["status"]) == (2, "done")
    assert result["data"]["windows"] == {"train": 420 - 29, "val": 60 - 5, "test": 120 - 5}
    assert [entry["epoch"] for entry in result["history"]] == [1, 2, 3, 4, 5, 6]
    (rank,) = result["ranks"]
    assert rank["seconds"].keys() == PHASES
    assert sum(rank["seconds"].values()) == pytest.approx(rank["wall_seconds"], rel=0.01)
    assert result["test"]["mse"] < result["test"]["baselines"]["persistence"]["mse"]


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_training_and_scores_equal_a_plain_torch_loop(tmp_path, engine):
    settings = SMALL | {"epochs": 2, "precision": "fp64", "schedule": "constant", "lr": 0.01, "seed": 3}
    run = instep.train(waves(), engine=engine, out=tmp_path / "run", **settings)

    raw = waves().drop(columns="time").to_numpy()
    values = (raw - raw[:420].mean(0)) / raw[:420].std(0)
    inputs, targets = map(torch.from_numpy, windows_of(values, 0, 420, 24, 6))
    module = plain_module(ModelSpec("lstm", 3, 24, 6), seed=3).double()
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    order = Order(len(inputs), 50, seed=3)

    def forecast(windows):
        return module(windows - windows[:, -1:]) + windows[:, -1:]

    for epoch in range(2):
        for step in range(order.steps):
            chosen = order.samples(epoch, order.batch(step))
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(forecast(inputs[chosen]), targets[chosen]).backward()
            optimizer.step()

    assert run.result["best_epoch"] == 2
    stored = load_file(run.folder / "weights.safetensors")
    torch.testing.assert_close(stored, dict(module.state_dict()), rtol=0, atol=1e-9)
    inputs, targets = windows_of(values, 480, 600, 24, 6)
    errors = forecast(torch.from_numpy(inputs)).detach().numpy() - targets
    test = run.result["test"]
    assert (test["mse"], test["mae"]) == pytest.approx((np.mean(errors**2), np.abs(errors).mean()))
    assert test["by_lead"]["mse"] == pytest.approx(np.mean(errors**2, axis=(0, 2)))
    assert test["columns"]["load"]["mae"] == pytest.approx(np.abs(errors[..., 0]).mean() * raw[:420, 0].std())
    assert test["baselines"]["persistence"]["mse"] == pytest.approx(np.mean((inputs[:, -1:] - targets) ** 2))
    assert test["baselines"]["seasonal"]["mse"] == pytest.approx(np.mean((inputs[:, :6] - targets) ** 2))


def test_the_weights_with_the_best_validation_error_are_kept(tmp_path):
    noise = waves(noise=30)
    run = instep.train(noise, out=tmp_path / "run", **SMALL | {"epochs": 25, "lr": 0.02})
    errors = [entry["val_mse"] for entry in run.result["history"]]
    assert run.result["best_epoch"] == np.argmin(errors) + 1 < 25
    # Other data is scored on every window, and these are exactly the validation windows.
    assert run.evaluate(noise[420 - 24 : 480])["mse"] == pytest.approx(min(errors), rel=1e-4)


def test_a_filled_value_is_never_scored(tmp_path):
    data = waves()
    data.loc[[500, 501, 550], "load"] = np.nan
    run = instep.train(data, out=tmp_path / "run", **SMALL | {"model": "linear"})
    raw = data["load"].to_numpy()[:, None]
    inputs = windows_of(data["load"].ffill().to_numpy()[:, None], 480, 600, 24, 6)[0]
    squares = [(inputs[:, -1:] - windows_of(raw, 480, 600, 24, 6)[1]) ** 2 / raw[:420].var()]
    for name in ("frequency", "angle"):
        inputs, targets = windows_of(data[[name]].to_numpy(), 480, 600, 24, 6)
        squares.append((inputs[:, -1:] - targets) ** 2 / data[name][:420].var(ddof=0))
    assert run.result["test"]["baselines"]["persistence"]["mse"] == pytest.approx(np.nanmean(squares))


def test_a_blend_can_keep_just_the_best_of_the_members_named(tmp_path):
    options = {"members": "linear,dmd,cnn,lstm", "choose": True}
    settings = SMALL | {"model": "auto", "epochs": 2, "model_options": options, "refit": False}
    result = instep.train(waves(), out=tmp_path / "run", **settings).result
    errors = {candidate["model"]: candidate["val_mse"] for candidate in result["candidates"]}
    assert errors.keys() == {"linear", "dmd", "cnn", "lstm"}
    assert [member["name"] for member in result["model"]["members"]] == [min(errors, key=errors.get)]
    assert len(instep.load(tmp_path / "run").predict(waves())) == 6


def test_a_run_needs_neither_validation_nor_test_windows(tmp_path):
    run = instep.train(waves(), split="1,0,0", out=tmp_path / "run", **SMALL | {"epochs": 2})
    assert "test" not in run.result
    assert [entry["val_mse"] for entry in run.result["history"]] == [None, None]
    with pytest.raises(instep.InputError, match="needs validation residuals"):
        run.predict(waves(), interval=0.9)


def test_a_diverging_run_names_its_step_and_goes_on_with_a_lower_learning_rate(tmp_path):
    settings = SMALL | {"model": "cnn", "optimizer": "sgd", "lr": 50, "checkpoint_every": 1}
    with pytest.raises(
        instep.InputError, match=r"diverged at step \d+ .*(weight|gradient).*lower learning rate"
    ):
        instep.train(waves(), out=tmp_path / "run", **settings)
    assert instep.load(tmp_path / "run").result["status"] == "failed"
    with pytest.raises(instep.InputError, match=r"`lr` was 50.* and is now 60"):
        instep.train(waves(), out=tmp_path / "run", resume=True, lr=60)
    result = instep.train(waves(), out=tmp_path / "run", resume=True, lr=0.01).result
    assert (result["status"], result["config"]["lr"]) == ("done", 0.01)
    assert result["test"]["mse"] < result["test"]["baselines"]["persistence"]["mse"]


def test_each_run_without_out_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {instep.train(waves(), **SMALL | {"model": "linear"}).folder for _ in range(2)}
    assert len(folders) == 2
    assert {folder.parent.name for folder in folders} == {"runs"}


@pytest.mark.parametrize(("windows", "size"), [(1, 32), (391, 32), (1688, 128), (8551, 512), (10**7, 1024)])
def test_the_batch_size_suits_the_data(windows, size):
    assert auto_batch_size(windows) == size
