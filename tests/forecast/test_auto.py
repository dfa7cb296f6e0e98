"""The default: any series gets an answer, with a band that holds, from a blend that has learnt every row."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import instep
from instep._data import read
from instep._forecast.fit.weighing import blend_weights
from instep._forecast.problem.scaling import floors
from instep._forecast.problem.seasons import find_seasons

QUICK = {"epochs": 1, "lookback": 48, "horizon": 12, "threads": 1}


def cycle(rows, level=100.0, seed=0, noise=0.01, period=24):
    wobble = np.random.default_rng(seed).normal(0, noise, rows)
    return level * (1 + 0.2 * np.sin(2 * np.pi * np.arange(rows) / period) + wobble)


def hourly(values, site="a", first=0):
    times = pd.date_range("2024-01-01", periods=first + len(values), freq="h")[first:]
    return pd.DataFrame({"site": site, "time": times, "y": values})


SITES = pd.concat([hourly(cycle(500, 10.0**n, seed=n), f"site {n}") for n in range(4)])
NEXT = cycle(512, noise=0)[500:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return instep.train(SITES, out=tmp_path_factory.mktemp("auto"), **QUICK)


def test_it_nears_the_noise_and_its_bands_hold(run):
    result = run.result
    assert result["model"]["name"] == "auto" and result["problem"]["seasons"][0] == 24
    assert sum(member["weight"] for member in result["model"]["members"]) == pytest.approx(1, abs=0.03)
    # The noise's own mean size is 0.8 of its deviation, and last season's value has twice its variance.
    assert result["test"]["mse"] < 0.7 * result["test"]["baselines"]["seasonal"]["mse"]
    assert result["test"]["coverage"]["0.8"] == pytest.approx(0.8, abs=0.07)
    forecast = run.predict(hourly(cycle(500, seed=9)), quantiles=np.linspace(0.005, 0.995, 45))
    np.testing.assert_allclose(forecast["y"], NEXT, rtol=0.015)
    assert (np.diff(forecast.filter(like="_q"), axis=1) >= 0).all()
    width = run.predict(hourly(cycle(500, seed=9)), interval=0.8).eval("y_upper - y_lower").mean()
    assert width == pytest.approx(2 * 1.2816, rel=0.3)


def test_threads_that_share_the_chunks_change_no_byte(run, tmp_path):
    with torch.inference_mode():  # which is this thread's alone
        shared = instep.train(SITES, out=tmp_path, **QUICK | {"threads": 3})
    for name in ("weights.safetensors", "intervals.safetensors"):
        assert (shared.folder / name).read_bytes() == (run.folder / name).read_bytes()
    assert shared.result["test"] == run.result["test"]


@pytest.mark.parametrize(
    ("history", "level", "tolerance"),
    [
        (hourly(cycle(500, 1e-7)), 1e-7, 0.02),
        (hourly(-cycle(500)), -100, 0.02),
        (hourly(cycle(500)).drop(range(465, 497)), 100, 0.05),
        (hourly(cycle(500)).drop(range(100, 497)), 100, 0.4),
        (hourly(cycle(500))[-3:], 100, 0.4),
        (hourly(cycle(500))[-1:], 100, 0.4),
    ],
    ids=["tiny", "negative", "past a gap", "past a long gap", "three rows", "one row"],
)
def test_any_series_gets_an_answer(run, history, level, tolerance):
    forecast = run.predict(history, interval=0.9)
    np.testing.assert_allclose(forecast["y"], NEXT * level / 100, rtol=tolerance)
    assert ((forecast["y_lower"] < forecast["y"]) & (forecast["y"] < forecast["y_upper"])).all()


@pytest.mark.parametrize("back", [1, 2, 15])
def test_one_wild_reading_is_named_and_left_out(run, back, caplog):
    values = cycle(500)
    values[-back] = 0
    np.testing.assert_allclose(run.predict(hourly(values))["y"], NEXT, rtol=0.02)
    assert f"y = 0 in series 'a' at {hourly(values)['time'].iloc[-back]}" in caplog.text
    caplog.clear()
    kept = run.predict(hourly(values), keep_readings=True)["y"]
    assert not caplog.text and not np.allclose(kept, run.predict(hourly(values))["y"])


def test_a_shift_that_lasts_is_believed(run, caplog):
    values = cycle(500)
    values[-40:] += 300
    assert run.predict(hourly(values))["y"].mean() > 300 and not caplog.text


def test_a_sensor_that_has_stopped_gets_a_wide_band_or_none(tmp_path):
    data = hourly(cycle(500)).assign(x=cycle(500, seed=1))
    run = instep.train(data, model="linear", out=tmp_path, **QUICK)
    for last in (np.nan, data["x"][470]):
        forecast = run.predict(data.assign(x=data["x"].where(data.index < 470, last)), interval=0.9)
        assert ((forecast["x_lower"] < NEXT) & (forecast["x_upper"] > NEXT)).all()
    forecast = run.predict(data.assign(x=data["x"].where(data.index < 400)), interval=0.9)
    assert forecast.filter(like="x").isna().all(axis=None) and forecast["y"].notna().all()


def test_past_its_horizon_it_goes_on_with_wider_bands(run):
    short, long = (run.predict(hourly(cycle(500)), interval=0.8, horizon=rows) for rows in (None, "2d"))
    pd.testing.assert_frame_equal(long[:12], short)
    np.testing.assert_allclose(long["y"], cycle(548, noise=0)[500:], rtol=0.03)
    assert (np.diff(long.eval("y_upper - y_lower").to_numpy().reshape(4, 12).mean(1)) > 0).all()


@pytest.mark.slow
def test_evaluate_scores_no_fit_on_rows_that_it_learnt(run):
    assert run.result["refitted"]
    assert run.evaluate(SITES)["mse"] == pytest.approx(run.result["test"]["mse"], rel=1e-4)
    longer = pd.concat([hourly(cycle(530, 10.0**n, seed=n), f"site {n}") for n in range(4)])
    assert run.evaluate(longer)["windows"] == 4 * (30 - 12 + 1)
    with pytest.raises(instep.InputError, match="has learnt 500 of its 500 rows"):
        run.evaluate(SITES[SITES["site"] == "site 2"])


def test_evaluate_knows_the_learnt_rows_of_series_that_end_in_zeros(tmp_path):
    sales = np.random.default_rng(0).poisson(0.1, (3, 130)).astype(float)
    sales[:, 90:100] = 0
    rows = pd.concat([hourly(own, f"site {n}") for n, own in enumerate(sales)])
    job = {"model": "linear", "lookback": 8, "horizon": 4, "refit": True, "threads": 1}
    run = instep.train(rows[rows.index < 100], out=tmp_path, **job)
    assert run.evaluate(rows)["windows"] == 3 * (30 - 4 + 1)


def test_an_update_with_no_new_rows_keeps_the_regularisation_that_was_chosen(tmp_path):
    rows = hourly(cycle(600, noise=0.05)).assign(other=cycle(600, seed=1, noise=0.05, period=17))
    job = {"model": "dmd", "refit": True, **QUICK}
    run = instep.train(rows, out=tmp_path / "first", **job)
    assert run.result["model"]["members"][0]["strength"] != 1
    updated = run.update(rows, out=tmp_path / "second")
    np.testing.assert_allclose(updated.predict(rows)["y"], run.predict(rows)["y"], rtol=1e-9)


def test_the_newest_rows_are_learnt_by_a_refit_and_by_an_update(tmp_path):
    """Only the last rows show that a price matters."""
    price = np.random.default_rng(1).normal(size=612) * (np.arange(612) >= 500)
    data = hourly(cycle(612) - 10 * price).assign(price=price)
    job = QUICK | {"model": "linear", "known": ["price"]}
    plain, refitted = (
        instep.train(data[:600], refit=on, out=tmp_path / str(on), **job) for on in (None, True)
    )
    updated = instep.train(data[:500], out=tmp_path / "old", **job).update(data[:600], out=tmp_path / "new")
    errors = [
        abs(own.predict(data[:600], future=data[600:])["y"] - data["y"][600:].values).mean()
        for own in (plain, refitted, updated)
    ]
    assert errors[0] > 4 and max(errors[1:]) < 2


def test_the_new_rows_alone_are_refused_by_an_update_and_noted_by_a_forecast(run, tmp_path, caplog):
    today = SITES[SITES.index >= 490]
    with pytest.raises(instep.InputError, match="has 40 rows, and the run learnt from 2,000"):
        run.update(today, out=tmp_path)
    with pytest.raises(instep.InputError, match="has 800 rows"):
        run.update(SITES[SITES.index >= 300], out=tmp_path)
    run.predict(today)
    assert "looks back 48 rows, and no series has over 10" in caplog.text


def test_a_regression_on_smooth_inputs_exports_in_float32(tmp_path):
    """Such inputs are nearly collinear with their own means, which magnifies rounding."""
    pytest.importorskip("onnxruntime")
    heat = cycle(700, 20.0, seed=1) + np.random.default_rng(2).normal(0, 0.5, 700).cumsum()
    rows = hourly(cycle(700) + abs(heat - 20)).assign(heat=heat, rest=np.arange(700) // 24 % 7 > 4)
    job = {"known": ["heat", "rest"], "horizon": 24, "lookback": 192, "threads": 1}
    instep.train(rows, model="smoothing", out=tmp_path / "run", **job)
    run, asked = instep.load(tmp_path / "run"), {"future": rows[-24:]}
    made = [run.predict(rows[:-24], runtime=runtime, **asked)["y"] for runtime in ("onnx", "torch")]
    np.testing.assert_allclose(*made, rtol=1e-5)


def test_an_update_keeps_the_blend(run, tmp_path):
    longer = pd.concat([hourly(cycle(524, 10.0**n, seed=n), f"site {n}") for n in range(5)])
    updated = run.update(longer, out=tmp_path, threads=1)
    assert updated.result["model"]["members"] == run.result["model"]["members"]
    np.testing.assert_allclose(updated.predict(longer, interval=0.8)["y"][-12:], 100 * NEXT, rtol=0.02)


def test_rows_after_the_validation_part_change_nothing_that_was_tested(run, tmp_path):
    changed = SITES.assign(
        y=SITES["y"] * np.where(SITES.index >= 400, np.random.default_rng(0).normal(size=2000), 1)
    )
    other = instep.train(changed, out=tmp_path, **QUICK)
    assert (other.folder / "tested.safetensors").read_bytes() == (
        run.folder / "tested.safetensors"
    ).read_bytes()
    assert other.result["tested"] == run.result["tested"]


@pytest.mark.slow
def test_the_same_bytes_on_any_number_of_ranks(tmp_path):
    runs = [instep.train(SITES[:900], ranks=n, exact=True, out=tmp_path / str(n), **QUICK) for n in (1, 3)]
    for name in ("weights", "intervals"):
        np.testing.assert_equal(*(load_file(own.folder / f"{name}.safetensors") for own in runs))


@pytest.mark.slow
def test_the_exported_blend_takes_times_and_absent_values(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run.export(tmp_path / "a.onnx", quantiles=[0.1, 0.9])
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["instep"])
    assert about["inputs"] == ["windows", "times"]
    data = hourly(cycle(512)).assign(y=lambda frame: frame["y"].mask(frame.index.isin(range(470, 480))))
    seconds = (data["time"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    given = {"windows": data[["y"]].to_numpy(about["io"])[None, 452:500], "times": seconds[None, 452:]}
    forecast, quantiles = session.run(None, given)
    expected = run.predict(data[:500], quantiles=[0.1, 0.9]).filter(like="y")
    np.testing.assert_allclose(np.column_stack([forecast[0], quantiles[0, :, 0]]), expected, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_too_few_rows_to_validate_on_get_the_safest_member(rows, caplog):
    forecast = instep.forecast(hourly(cycle(rows)), horizon=4, interval=0.8, epochs=1, threads=1)
    assert forecast["y"].between(80, 150).all() and (forecast["y_lower"] < forecast["y_upper"]).all()
    assert "the safest is taken: smoothing" in caplog.text


def test_counts_that_are_mostly_zero_get_no_negative_bound():
    counts = np.random.default_rng(0).poisson(0.15, 400)
    forecast = instep.forecast(hourly(counts), quantiles=[0.05, 0.97], **QUICK)
    assert forecast.filter(like="y").min(axis=None) == 0 and 0.3 < forecast["y_q0.97"].mean() < 3


@pytest.mark.parametrize(
    ("values", "floored"),
    [
        (lambda random: random.poisson(3, 500), True),
        (lambda random: random.lognormal(3, 0.8, 500), True),
        (lambda random: np.maximum(random.normal(size=500), 0), True),
        (lambda random: random.normal(21, 4, 500), False),
        (lambda random: random.normal(21, 4, 500).round(), False),
        (lambda random: random.normal(1, 1, 500), False),
    ],
    ids=["counts", "sizes", "sunshine", "summer", "summer in whole degrees", "winter"],
)
def test_a_floor_at_zero_needs_evidence(values, floored):
    for seed in range(10):
        assert floors(read(values(np.random.default_rng(seed)).astype(float)), np.array([[0, 500]])) == [
            floored
        ]


@pytest.mark.parametrize("period", [5, 12, 52, None])
def test_a_season_is_found_in_rows_that_have_no_dates(period):
    for seed in range(10):
        walk = np.random.default_rng(seed).normal(size=600).cumsum()
        values = walk + (cycle(600, seed=seed, noise=0.05, period=period) if period else 0)
        assert find_seasons(read(values), np.array([[0, 600]])) == pytest.approx(
            (period,) * bool(period), abs=period == 52
        )


def test_weights_share_out_like_errors_and_leave_out_a_bad_member():
    errors = np.random.default_rng(0).normal(size=(3, 4000, 2)) * np.array([1, 1, 8])[:, None, None]
    weights = blend_weights(errors, np.linspace(0, 1, 4000), np.ones(3, bool), 4000)
    assert weights == pytest.approx([0.5, 0.5, 0], abs=0.05)
