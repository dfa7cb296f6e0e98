import csv
import html
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import instep
from instep._base.spreadsheet import write_csv
from instep._cli.main import main
from instep._report import merge_traces, units, write_report
from instep._report.sections import examples
from tests.report.made_up import account, forecasts, result, write_run


def text_of(*folders):
    out = folders[0] / "report.html"
    write_report(folders, out)
    body = out.read_text().partition("<main")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.mark.parametrize(
    ("mse", "seasonal", "statement"),
    [
        (0.25, None, "beats repeating the last row: its mean error is 38% below the baseline's."),
        (2.25, None, "loses to repeating the last row: its mean error is 88% above the baseline's"),
        (0.25, (0.2, 0.3), "loses to repeating the last day, the strongest baseline"),
        (0.25, (0.2, 0.6), "by squared error it loses to repeating the last day"),
        (0.63999, None, "is no better than repeating the last row"),
    ],
)
def test_the_model_stands_beside_its_best_baseline(tmp_path, mse, seasonal, statement):
    document = result(mse=mse)
    document["data"]["step_seconds"] = 3600
    if seasonal:
        document["test"]["baselines"]["seasonal"] = {"mse": seasonal[0], "mae": seasonal[1], "period": 24}
    assert statement in text_of(write_run(tmp_path / "run", document))


def test_one_column_of_format_1_is_judged_in_its_own_units(tmp_path):
    text = text_of(write_run(tmp_path / "run", result(columns=["load"])))
    assert "it misses load by 9 on average, against 14.4." in text


@pytest.mark.parametrize(("windows", "resumed"), [(8 * 50 * 32, False), (3 * 50 * 32, True)])
def test_a_model_that_draws_its_windows_is_not_taken_for_resumed(tmp_path, windows, resumed):
    document = result(ranks=1, epochs=8)
    document["config"]["batch_size"], document["speed"]["steps"] = 32, 8 * 50
    document["data"]["windows"]["train"], document["ranks"][0]["windows"] = 1_000_000, windows
    assert ("of its last launch" in text_of(write_run(tmp_path / "run", document))) == resumed


def test_coverage_candidates_and_modes(tmp_path):
    document = result() | {
        "candidates": [{"model": "cnn", "val_mse": None, "seconds": 3}, {"model": "dmd", "val_mse": 0.5}],
        "modes": [{"frequency_hz": 0.5, "damping_ratio": 0.04, "growth_per_second": -0.126, "energy": 0.7}],
    }
    text = text_of(write_run(tmp_path / "run", document))
    assert "90% 81% too narrow" in text
    assert "dmd 100% 0.5" in text
    assert "0.5 2 0.04 -0.126 0.7" in text
    assert "Damping by frequency" in text


def test_a_failure_is_shown_until_a_resumed_run_overcomes_it(tmp_path):
    failure = {"kind": "stall", "ranks": [1], "collective": "gradients", "message": "rank 1 is <late>"}
    failure["stacks"] = {"1": "train.py:48 in load_batch"}
    opening = {"format": 1, "status": "interrupted", "history": result()["history"][:3]}
    text = text_of(write_run(tmp_path / "stalled", opening, failure=failure))
    for expected in ("failed: a rank stalled", "rank 1 is <late>", "load_batch", "3 epochs", "Loss by epoch"):
        assert expected in text
    assert "rank 1 is <late>" in text_of(write_run(tmp_path / "script", failure=failure))
    assert "was interrupted" in text_of(write_run(tmp_path / "stopped", opening))
    assert "failed" not in text_of(write_run(tmp_path / "resumed", result(), failure=failure))
    assert "The run stalled failed" in text_of(tmp_path / "resumed", tmp_path / "stalled")


def places(document, path=()):
    for key, value in document.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from places(value, (*path, key))


@given(st.sets(st.sampled_from(sorted(set(places(result())) - {("format",), ("status",)})), max_size=6))
def test_any_part_may_be_null(tmp_path_factory, missing):
    document = result()
    for *path, last in sorted(missing, key=len, reverse=True):
        holder = document
        for key in path:
            holder = holder[key]
        holder[last] = None
    folder = tmp_path_factory.mktemp("runs")
    runs = write_run(folder / "a", document), write_run(folder / "b", result("b"))
    assert not re.search(r"\b(None|nan)\b", text_of(runs[0]) + text_of(*runs))


def test_runs_on_different_test_windows_get_no_winner(tmp_path):
    other = result("run", mse=0.1)
    other["test"]["baselines"]["persistence"]["mse"] = 0.5
    text = text_of(write_run(tmp_path / "a/run", result()), write_run(tmp_path / "b/run", other))
    assert "do not compare" in text
    assert "least test error" not in text
    assert f"{tmp_path / 'b/run'} 0.1" in text  # the two have one name, so their folders stand for it


def test_wide_forecasts_are_cut_to_size(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "MOST_VALUES", 5 * 4 * 90)  # a column has 4 curves of up to 90 rows
    run = write_run(tmp_path / "run", result(), forecasts=forecasts("abcdefghij"))
    assert "The first 5 of 10 columns" in text_of(run)


def test_the_command_writes_beside_the_run_and_loads_nothing_heavy(tmp_path):
    run = write_run(tmp_path / "run", result())
    program = (
        "import sys; from instep._cli.main import main; main(); print({'torch', 'numpy'} & {*sys.modules})"
    )
    done = subprocess.run([sys.executable, "-c", program, "report", run], capture_output=True, text=True)
    assert done.stdout.startswith("The bottleneck is compute")
    assert done.stdout.endswith(f"Report: {run / 'report.html'}\nset()\n")
    assert main(["report", str(run / "result.json")]) == 0  # an earlier report is replaced


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        (["empty"], "empty is not a run: it has no result.json"),
        (["notes.txt"], "notes.txt is a file"),
        (["runs"], "give runs/*"),
        (["sweep"], "instep sweep --out sweep --collect"),
        (["foreign"], "foreign is not a run"),
        (["storage"], "is a storage run"),
        (["cut"], "not valid JSON"),
        (["newer"], "Upgrade instep"),
        (["edited"], "not as instep writes them"),
        (["runs/a", "--out", "notes.txt"], "instep did not write it"),
        (["runs/a", "--out", "notes.txt/page.html"], "cannot be written"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a", result())
    write_run(tmp_path / "empty")
    write_run(tmp_path / "storage", summary={})
    write_run(tmp_path / "sweep", sweep={})
    write_run(tmp_path / "foreign", trace=[1, 2])
    write_run(tmp_path / "newer", result() | {"format": 99})
    write_run(tmp_path / "edited", result() | {"history": [1, 2]})
    (write_run(tmp_path / "cut") / "result.json").write_text('{"format": 1, ')
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_tensorboard_reads_the_scalars_once(tmp_path, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "tensorboard.compat.notf", sys
    )  # its switch for reading without TensorFlow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    document = result(epochs=3)
    run = write_run(tmp_path / "run", document)
    for _ in range(2):
        assert main(["report", str(run), "--tensorboard"]) == 0
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    read = {scalar.step: scalar.value for scalar in events.Scalars("loss/validation")}
    assert read == pytest.approx({epoch["epoch"]: epoch["val_mse"] for epoch in document["history"]})
    assert [scalar.value for scalar in events.Scalars("test/mse")] == [0.25]


def test_traces_merge_onto_one_clock(tmp_path, caplog):
    def span(start):
        return {"ph": "X", "name": "compute", "ts": 1e12 + start, "dur": 5, "pid": 4121, "tid": 0}

    (tmp_path / "rank-0.json").write_text(json.dumps({"traceEvents": [span(30)]}))
    (tmp_path / "rank-10.json").write_text(json.dumps({"traceEvents": [span(10), span(20)]}))
    (tmp_path / "rank-2.json").write_text('{"traceEvents": [{"ph"')
    assert merge_traces(tmp_path, tmp_path / "trace.json") == 2
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["pid"], e["ts"]) for e in events if e["ph"] == "X"] == [(0, 20), (10, 0), (10, 10)]
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == ["rank 0", "rank 10"]
    assert "leaves out rank 2" in caplog.text


def test_operators_add_up_over_the_ranks(tmp_path):
    run = write_run(tmp_path / "run", result())
    for rank, seconds in enumerate((0.25, 0.5)):
        operators = [{"name": "aten::mm", "calls": 3, "seconds": seconds}]
        operators += [{"name": "aten::add", "calls": 1, "seconds": 0.125}]
        operators += [{"name": "gloo:send", "calls": 1, "seconds": 9.0}]
        trace = {"operators": operators, "traceEvents": [{"ph": "X", "ts": 0}]}
        (tmp_path / f"rank-{rank}.json").write_text(json.dumps(trace))
    merge_traces(tmp_path, run / "trace.json")
    assert "aten::mm 750 ms 75% 6 aten::add 250 ms 25% 2" in text_of(run)


def test_a_profiled_script_has_a_report_from_its_trace(tmp_path):
    run = write_run(tmp_path / "run")
    for rank, seconds in enumerate([{"wait": 20.2}, {"<augment>": 20.0}]):
        trace = {"account": account(rank, **seconds), "traceEvents": [{"ph": "X", "ts": 0}]}
        (tmp_path / f"rank-{rank}.json").write_text(json.dumps(trace))
    merge_traces(tmp_path, run / "trace.json")
    text = text_of(run)
    assert 'Rank 1 (node0) is a straggler in the phase "<augment>"' in text
    assert "failed" not in text


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ["=a", "b"], [["=1+1", -1.5], [" @x", None], ["-2+3", 'a,"b"\n']])
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["'=a", "b"], ["'=1+1", "-1.5"], ["' @x", ""], ["'-2+3", 'a,"b"\n']]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.number(999.96), "1,000"),
        (units.number(999.6, 3), "1,000"),
        (units.number(0.038491), "0.03849"),
        (units.duration(0.9999), "1 s"),
        (units.duration(150), "2.5 min"),
        (units.prefixed(999_600, "B"), "1 MB"),
        (units.percent(0.997), "99.7%"),
    ],
)
def test_units_round_across_their_boundaries(text, expected):
    assert text == expected


@pytest.mark.slow
def test_a_real_run_shows_its_kernel_and_its_interval_in_the_data_units(tmp_path):
    rows = 1000 * np.random.default_rng(0).normal(size=(3000, 2))
    run = instep.train(
        rows, lookback=64, horizon=2, epochs=1, anchor=False, profile=True, out=tmp_path / "run"
    )
    assert "instep::lstm" in text_of(run.folder)
    # Nothing can forecast noise, and 90% of it lies within 1.645 deviations.
    examples = json.loads((run.folder / "forecasts.json").read_text())["examples"]
    half_width = np.mean([np.subtract(example["high"], example["low"]) / 2 for example in examples], axis=0)
    assert half_width == pytest.approx(np.full((2, 2), 1645), rel=0.15)
