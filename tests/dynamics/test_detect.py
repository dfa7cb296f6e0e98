import json

import numpy as np
import pandas as pd
import pytest

import instep
from instep._cli.main import main
from instep._dynamics import alarms
from tests.dynamics.records import ambient, frame, noisy


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Eight scenarios, and a run that has seen the first four."""
    folder = tmp_path_factory.mktemp("events")
    flags = "--scenarios 8 --rows 700 --buses 8 --events 2 --noise 0.01 --dropouts 0.005"
    assert main(["simulate", "grid", "--out", str(folder / "grid"), *flags.split()]) == 0
    paths = [str(folder / f"grid/scenario{number}") for number in range(1, 9)]
    run = instep.train(paths[:4], model="graph", lookback=30, horizon=5, out=folder / "run")
    return run, paths[4:], json.loads((folder / "grid/_truth.json").read_text())["events"][8:]


def test_each_load_step_is_reported_once_at_its_time_and_bus(grid, tmp_path, caplog):
    run, paths, true = grid
    out, page = tmp_path / "events.csv", tmp_path / "events.html"
    assert main(["detect", str(run.folder), *paths, "--out", str(out), "--report", str(page)]) == 0
    found = pd.read_csv(out)
    assert list(found) == ["series", "start", "end", "score", "columns"] and len(found) == len(true)
    for event, own in zip(true, found.to_dict("records"), strict=True):
        assert own["series"] == event["series"] and 0 < own["start"] - event["time"] < 0.2
        assert own["columns"].split(", ")[0] == f"f_{event['bus']}"
    assert "8 events" in page.read_text() and "not at hand" not in caplog.text


def test_ordinary_rows_raise_no_event_and_the_last_row_is_checked(tmp_path, caplog):
    rows = frame(noisy(ambient(channels=3, rows=4000)))
    run = instep.train(rows[:2000], model="linear", lookback=20, horizon=10, out=tmp_path / "run")
    none = run.detect(rows[2000:])
    assert none.empty and none["start"].dtype.kind == "M" and "not at hand" in caplog.text
    rows.loc[3999, "f_2"] += 0.5
    (event,) = run.detect(rows[2000:]).to_dict("records")
    assert (event["start"], event["end"], event["columns"]) == (rows["time"][3999], rows["time"][3999], "f_2")
    for data, settings, words in (
        (rows[:15], {}, "no row with 20 before it"),
        (rows[:50], {}, "needs 100 rows"),
        (rows, {"false_alarms": 0.5}, "`false_alarms` is 0.5"),
    ):
        with pytest.raises(instep.InputError, match=words):
            run.detect(data, **settings)


@pytest.mark.parametrize("draw", ["normal", "laplace"])
def test_false_alarms_keep_to_their_rate_though_the_calibration_rows_hold_events(draw):
    errors = getattr(np.random.default_rng(0), draw)(size=(33_000, 10))
    errors[500:3000:500] = 100
    scores = alarms.standardised(errors, np.ones(errors.shape)).max(axis=1)
    limit = alarms.threshold(scores[:3000], 1e-3)
    assert (scores[3000:] > limit).mean() < 2e-3 and (scores[500:3000:500] > limit).all() and limit < 12
