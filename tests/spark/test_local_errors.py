"""A failed fit gives one error on the driver, and leaves no task and no file."""

import sys
import threading
import types

import pytest
import torch
from pyspark.sql import functions as F

import instep.spark
from instep import InputError, RankError
from tests.spark.samples import frame_of, regression

pytestmark = pytest.mark.slow
X, Y = regression()


def estimator(**params):
    net = params["model"] if isinstance(params.get("model"), torch.nn.Module) else torch.nn.Linear(3, 1)
    usual = {"num_proc": 2, "loss": torch.nn.MSELoss(), "feature_cols": ["x"], "label_cols": ["y"]}
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    return instep.spark.TorchEstimator(**{"model": net, "optimizer": optimizer, **usual, **params})


@pytest.fixture
def rows(spark, sessions):
    def files():
        temporary = sessions.folder.glob("tmp/**/*"), sessions.folder.glob("local/**/*instep*")
        return {path for paths in temporary for path in paths if path.is_file()}

    before = files()
    yield frame_of(spark, x=X, y=Y, number=range(len(X)))
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    assert not spark.sparkContext.statusTracker().getActiveStageIds()
    assert files() <= before


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"feature_cols": ["xx"]}, "no column 'xx'. Did you mean 'x'"),
        ({"validation": "part"}, "no column 'part'"),
        ({"label_cols": ["text"]}, "'text' holds string"),
        ({"num_proc": 5}, "num_proc is 5, and the cluster has 2 task slots"),
        ({"num_proc": 0}, "num_proc is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"validation": 1.5}, "validation is 1.5"),
        ({"input_shapes": [-1, 3]}, "one shape for each of x"),
        ({"epoch": 3}, "no parameter 'epoch'. Did you mean 'epochs'"),
        ({"loss": None}, "either loss or loss_constructors"),
        ({"loss": [min, max]}, "loss has 2 entries for 1 label"),
        ({"metrics": [threading.Lock()]}, "cannot be pickled"),
        ({"model": "net"}, "model is a str"),
        ({"store": "runs", "run_id": "../up"}, "run_id is '../up'"),
        ({"input_shapes": [[-1, 2, 2]]}, r"'x' has 3 values in a row, .* \[-1, 2, 2\] in input_shapes"),
        (
            {"model": torch.nn.Linear(3, 2), "loss": torch.nn.CrossEntropyLoss(), "label_cols": ["number"]},
            r"'number' holds the class \d+, and the model has 2 outputs",
        ),
        ({"validation": "always"}, "'always' marks every row"),
        ({"loss": lambda output, _: output.sum() / 0, "batch_size": 1}, "diverged at step 2"),
    ],
)
def test_bad_settings(rows, params, words):
    with pytest.raises(InputError, match=words):
        estimator(**params).fit(rows.withColumns({"text": F.lit("a"), "always": F.lit(True)}))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("null", "'x' holds a null"),
        ("array(1d, double('nan'), 0d)", "'x' holds NaN"),
        ("array(1d, 2d)", "'x' has rows of uneven length: [23] values in one, and [23] in another"),
    ],
)
def test_one_bad_row(rows, value, words):
    with pytest.raises(InputError, match=words):
        estimator().fit(rows.withColumn("x", F.expr(f"if(number = 57, {value}, x)")))


def test_no_rows(rows):
    for empty in (rows.limit(0), rows.where(F.rand() < 0)):
        with pytest.raises(InputError, match="no rows to train on"):
            estimator().fit(empty)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_that_raises_on_one_worker(rows, ranks):
    def faulty_loss(output, target):
        if instep.init().rank == ranks - 1:
            raise KeyError("no such class")
        return (output - target).square().mean()

    with pytest.raises(RankError) as caught:
        estimator(loss=faulty_loss, num_proc=ranks).fit(rows)
    message = str(caught.value)
    assert message.startswith(f"rank {ranks - 1} (")
    for part in ("KeyError: 'no such class'", "Traceback", "in faulty_loss", "Logs: the executors' stderr"):
        assert part in message
    assert caught.value.failure["ranks"] == [ranks - 1]


def test_a_package_that_only_the_driver_has(rows, tmp_path, monkeypatch):
    package = types.ModuleType("house_losses")
    exec("def loss(output, target): return (output - target).abs().mean()", vars(package))
    monkeypatch.setitem(sys.modules, "house_losses", package)
    with pytest.raises(RankError, match=r"(?s)rank \d .*No module named 'house_losses'.*Traceback") as caught:
        estimator(loss=package.loss, store=tmp_path, run_id="a").fit(rows)
    rank = caught.value.failure["ranks"][0]
    assert str(tmp_path / "runs/a/logs") in str(caught.value)
    assert "house_losses" in (tmp_path / f"runs/a/logs/rank-{rank}.log").read_text()
