import pickle
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import instep
from instep._forecast.bands import LEVELS
from instep._forecast.evaluate.bands import conformal_quantiles
from tests.forecast.signals import SMALL, waves

COLUMNS = ["load", "frequency", "angle"]


@pytest.fixture(scope="module")
def linear_run(tmp_path_factory):
    return instep.train(
        waves(6000, 0.05), out=tmp_path_factory.mktemp("runs") / "a", **SMALL | {"model": "linear"}
    )


def test_the_forecast_continues_the_series_in_its_own_units(linear_run):
    truth = waves(206, noise=0)
    forecast = instep.load(linear_run.folder).predict(truth[:200])
    assert list(forecast.columns) == ["time", *COLUMNS]
    assert list(forecast["time"]) == list(truth["time"][200:])
    errors = (forecast[COLUMNS].to_numpy() - truth[COLUMNS][200:].to_numpy()) / truth[
        COLUMNS
    ].std().to_numpy()
    assert np.abs(errors).max() < 0.1


def test_every_form_of_data_gives_one_forecast(waves_run, waves_csv):
    data = waves()
    expected = waves_run.predict(waves_csv)[COLUMNS]
    shuffled = data[["angle", "time", "frequency", "load"]].assign(note="text", other=1.0)
    for form in (data, shuffled, data.set_index("time"), pa.table(data), data[COLUMNS].to_numpy()):
        pd.testing.assert_frame_equal(waves_run.predict(form, output="pandas")[COLUMNS], expected)


def test_many_series_are_forecast_each_as_alone(waves_run):
    series = {f"station {n}": waves(30 + n % 7, seed=n) for n in range(300)}
    together = waves_run.predict(pd.concat(series, names=["station"]).reset_index(0), series_column="station")
    for name in ("station 0", "station 299"):
        own = together[together["station"] == name][COLUMNS].to_numpy()
        np.testing.assert_allclose(own, waves_run.predict(series[name])[COLUMNS], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (waves().drop(columns="angle"), "angle"),
        (waves()[::3], "a row every 3 hours.*every 1 hour"),
        (np.zeros((50, 2)), "2 columns with no names.*needs 3"),
    ],
)
def test_data_that_does_not_fit_the_model_is_refused(waves_run, data, message):
    with pytest.raises(instep.InputError, match=message):
        waves_run.predict(data)


def test_result_and_weights_are_all_that_predict_needs(waves_run, tmp_path):
    for name in ("result.json", "weights.safetensors"):
        shutil.copy(waves_run.folder / name, tmp_path)
    pd.testing.assert_frame_equal(instep.load(tmp_path).predict(waves()), waves_run.predict(waves()))


def test_a_pickled_run_needs_no_folder(waves_run, tmp_path):
    sent = pickle.dumps(instep.load(shutil.copytree(waves_run.folder, tmp_path / "run")))
    shutil.rmtree(tmp_path / "run")
    pd.testing.assert_frame_equal(
        pickle.loads(sent).predict(waves(), interval=0.8), waves_run.predict(waves(), interval=0.8)
    )


def test_evaluate_repeats_the_test_scores_and_scores_all_of_other_data(waves_run):
    for scores in (waves_run.evaluate(), waves_run.evaluate(waves())):
        for key in ("mse", "mae", "windows"):
            assert scores[key] == pytest.approx(waves_run.result["test"][key], rel=1e-5)
    assert waves_run.evaluate(waves(100, seed=5))["windows"] == 100 - 29


def test_intervals_match_the_noise_and_cover_their_share(linear_run):
    assert linear_run.result["test"]["coverage"]["0.9"] == pytest.approx(0.9, abs=0.02)
    forecast = linear_run.predict(waves(), interval=0.9)
    # The errors are normal, so 90% of them lie within 1.645 times their root mean square.
    half_width = (forecast["load_upper"] - forecast["load_lower"]) / 2
    assert np.sqrt((half_width**2).mean()) == pytest.approx(
        1.645 * linear_run.result["test"]["columns"]["load"]["rmse"], rel=0.05
    )
    with pytest.raises(instep.InputError, match=r"interval is 90\. .*such as 0\.9"):
        linear_run.predict(waves(), interval=90)


def test_intervals_widen_where_the_signal_is_rougher_than_in_validation(tmp_path):
    """A random walk's errors are in proportion to its steps. Fixed widths would hold 26% of these."""
    steps = np.random.default_rng(0).normal(size=(6000, 3))
    steps[4800:] *= 5
    steps[:, 2] = 0
    run = instep.train(steps.cumsum(0), out=tmp_path / "run", **SMALL | {"model": "linear"})
    assert run.result["test"]["coverage"]["0.9"] == pytest.approx((0.9 + 0.9 + 1) / 3, abs=0.03)
    calm, rough = (run.predict(steps[:rows].cumsum(0), interval=0.9) for rows in (4000, 6000))
    calm, rough = (
        frame.filter(like="_upper").values - frame.filter(like="_lower").values for frame in (calm, rough)
    )
    assert rough[:, :2] / calm[:, :2] == pytest.approx(5, rel=0.5)
    assert np.abs(rough[:, 2]).max() < 1e-9


def test_conformal_quantiles_skip_what_was_not_observed():
    residuals = np.append(np.random.default_rng(0).permutation(99) + 1, [np.nan] * 20)
    assert conformal_quantiles(residuals, independent=99)[list(LEVELS).index(0.9)] == 90


@pytest.mark.slow
def test_onnx_forecasts_as_torch_does(waves_run):
    plain, onnx = (waves_run.predict(waves(), runtime=name)[COLUMNS] for name in ("torch", "onnx"))
    assert ((plain - onnx).abs().max() < 1e-4 * waves()[COLUMNS].std()).all()
    runtimes = waves_run.evaluate(runtimes=["torch", "onnx", "onnx-int8"])["runtimes"]
    assert runtimes["onnx"]["mse"] == pytest.approx(runtimes["torch"]["mse"], rel=1e-3)
    assert runtimes["onnx-int8"]["mse"] == pytest.approx(runtimes["torch"]["mse"], rel=0.2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not a run"),
        ("{", "not valid JSON"),
        ('{"format": 1}', "not a training run"),
        ('{"format": 99}', "Upgrade"),
    ],
)
def test_a_folder_that_is_no_run_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "result.json").write_text(content)
    with pytest.raises(instep.InputError, match=message):
        instep.load(tmp_path)


def test_an_arrays_columns_and_gaps_are_read_as_in_training(tmp_path):
    rows, path = waves()[COLUMNS].to_numpy(copy=True), tmp_path / "rows.npy"
    rows[100:120] = np.nan
    np.save(path, rows)
    run = instep.train(
        path, columns=["2", "1", "0"], max_gap=30, out=tmp_path / "a", **SMALL | {"model": "linear"}
    )
    assert run.predict(path)["0"].between(4000, 6000).all()
    assert run.evaluate()["mse"] == pytest.approx(run.result["test"]["mse"])


def test_a_series_that_lacks_a_column_is_forecast_alike_in_any_company(waves_run):
    lacking = waves(40).assign(angle=np.nan, station="a")
    together = pd.concat([lacking, waves(40).assign(angle=100.0, station="b")])
    alone, beside = (waves_run.predict(data, series_column="station") for data in (lacking, together))
    np.testing.assert_allclose(alone[COLUMNS], beside[COLUMNS][: len(alone)], rtol=1e-5, atol=1e-5)


def test_predict_warns_of_intervals_that_failed_on_the_test_part(linear_run, tmp_path, caplog):
    linear_run.predict(waves(), interval=0.9)
    assert "too narrow" not in caplog.text
    data = waves()
    data.loc[480:, COLUMNS] = waves(noise=0.2)[COLUMNS][480:]
    instep.train(data, out=tmp_path / "run", **SMALL | {"model": "linear"}).predict(data, interval=0.9)
    assert "too narrow" in caplog.text
