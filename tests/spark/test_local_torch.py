import copy
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import functions as F
from torch import nn

import instep.spark.torch as hvd
from instep import InputError
from instep.spark.common.backend import SparkBackend
from instep.spark.common.store import Store
from tests.spark.samples import accuracy, digits, frame_of, regression

pytestmark = pytest.mark.slow
X, Y = regression()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def estimator(net=None, **params):
    net = net or network()
    usual = {"num_proc": 2, "loss": nn.MSELoss(), "feature_cols": ["x"], "label_cols": ["y"], "verbose": 0}
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5)
    return hvd.TorchEstimator(**{"model": net, "optimizer": optimizer, **usual, **params})


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().numpy()


def plain_descent(net, loss_of, steps, lr=0.05):
    """The oracle: every step is on all the rows, so no order matters."""
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(net).backward()
        optimizer.step()
    return net


def squared_error(rows):
    return lambda net: (net(torch.tensor(X[rows]))[:, 0] - torch.tensor(Y[rows])).square().mean()


def test_real_digits_with_horovods_own_arguments(spark, tmp_path):
    train, test = digits(spark)
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1),
        nn.Linear(8 * 12 * 12, 10), nn.LogSoftmax(1),
    )  # fmt: skip
    before = weights(net)
    fitted = hvd.TorchEstimator(
        backend=SparkBackend(num_proc=2, prefix_output_with_timestamp=True),
        store=Store.create(str(tmp_path)),
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), lr=0.002),
        loss=lambda output, target: nn.functional.nll_loss(output, target.long()),
        input_shapes=[[-1, 1, 28, 28]],
        feature_cols=["features"],
        label_cols=["label"],
        batch_size=32,
        epochs=4,
        validation=0.1,
        partitions_per_process=3,
    ).fit(train).setOutputCols(["label_prob"])  # fmt: skip
    predicted = fitted.transform(test)
    assert accuracy(predicted) >= 0.9
    assert isinstance(predicted.first().label_prob, DenseVector)
    assert predicted.columns == ["features", "label", "label_prob"]
    assert [entry["epoch"] for entry in fitted.getHistory()] == [0, 1, 2, 3]
    assert fitted.getHistory()[-1]["validation"]["loss"] < 0.5
    assert sum(rank["rows"] for rank in fitted.getRanks()) == 4 * 3600
    for rank in fitted.getRanks():
        assert sum(rank["seconds"].values()) == pytest.approx(rank["wall_seconds"])
    assert fitted.getOptimizer().param_groups[0]["lr"] == 0.002
    assert (weights(net) == before).all()


def test_weights_depend_on_neither_workers_nor_partitions_nor_row_order(spark):
    rows = frame_of(spark, x=[*X, *X[:9]], y=[*Y, *Y[:9]], group=np.arange(110) % 5)
    settings = {"global_batch_size": 16, "epochs": 3, "validation": 0.2, "random_seed": 7}
    layouts = [
        (1, rows.coalesce(1)),
        (2, rows.coalesce(1)),
        (2, rows.orderBy(F.desc("y")).repartition(2)),
        (1, rows.repartition(17, "group")),
        (2, rows.repartition(17, "group")),
    ]
    first, *others = [estimator(num_proc=ranks, **settings).fit(frame) for ranks, frame in layouts]
    for other in others:
        np.testing.assert_allclose(weights(other.getModel()), weights(first.getModel()), atol=1e-12)
        assert other.getHistory()[-1]["validation"]["loss"] == pytest.approx(
            first.getHistory()[-1]["validation"]["loss"]
        )
    reseeded = estimator(**settings | {"random_seed": 8}).fit(rows)
    assert np.abs(weights(reseeded.getModel()) - weights(first.getModel())).max() > 1e-3


def test_only_a_named_batch_size_is_for_each_worker(spark):
    rows = frame_of(spark, x=X, y=Y)
    fits = estimator(num_proc=1, batch_size=32), estimator(), estimator().setBatchSize(32)
    alone, default, horovods = (fit.fit(rows) for fit in fits)
    np.testing.assert_allclose(weights(default.getModel()), weights(alone.getModel()), atol=1e-12)
    assert all(rank["rows"] for rank in default.getRanks())
    assert np.abs(weights(horovods.getModel()) - weights(alone.getModel())).max() > 1e-3


class DropsByFunction(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.3, self.training)


@pytest.mark.parametrize(
    ("layer", "count"), [(DropsByFunction(), 101), (nn.BatchNorm1d(3), 97), (nn.Dropout(), 1)]
)
def test_by_default_dropout_and_norms_give_the_same_on_any_number_of_workers(spark, layer, count):
    net, rows = nn.Sequential(layer, network()).double(), frame_of(spark, x=X[:count], y=Y[:count])
    for buffer in net.buffers():
        buffer += 5  # as a trained model has them
    alone, shared = (estimator(net, num_proc=ranks, epochs=2).fit(rows).getModel() for ranks in (1, 2))
    torch.testing.assert_close(shared.state_dict(), alone.state_dict(), rtol=0, atol=1e-12)


def test_two_fits_with_one_seed_are_equal_even_with_dropout(spark):
    fit = estimator(nn.Sequential(nn.Dropout(0.3), network()), batch_size=8, random_seed=1).fit
    rows = frame_of(spark, x=X, y=Y)
    assert (weights(fit(rows).getModel()) == weights(fit(rows.repartition(3)).getModel())).all()


def test_a_fit_equals_plain_pytorch_with_horovods_scaled_rate(spark):
    held_out = np.arange(len(X)) % 4 == 0
    fitted = estimator(
        batch_size=25,
        backward_passes_per_step=2,
        val_batch_size=5,
        epochs=2,
        train_steps_per_epoch=2,
        validation="held.out",
        metrics=[lambda output, target: (output - target).abs().mean()],
        transformation_fn=lambda row: row | {"x": row["x"][::-1]},
    ).fit(frame_of(spark, x=X[:, ::-1], y=Y, **{"held.out": held_out}))
    expected = plain_descent(network(), squared_error(~held_out), steps=4, lr=0.1)
    np.testing.assert_allclose(weights(fitted.getModel()), weights(expected), atol=1e-12)
    error = np.abs(expected(torch.tensor(X[held_out]))[:, 0].detach().numpy() - Y[held_out])
    assert fitted.getHistory()[-1]["validation"] == {
        "loss": pytest.approx((error**2).mean()),
        "all_metrics": [{"group_0_y": pytest.approx(error.mean())}],
    }


def test_one_row_trains_on_two_workers(spark):
    fitted = estimator(global_batch_size=8, epochs=3, loss=nn.MSELoss(reduction="sum")).fit(
        frame_of(spark, x=X[:1], y=Y[:1])
    )
    expected = plain_descent(network(), squared_error(slice(1)), steps=3)
    np.testing.assert_allclose(weights(fitted.getModel()), weights(expected), atol=1e-12)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(4, 2), nn.Linear(5, 4)

    def forward(self, x, shop):
        out = self.body(torch.cat([x, self.table(shop[:, 0])], 1))
        return out[:, 0], out[:, 1:]


def test_several_inputs_outputs_losses_and_row_weights(spark):
    shop, kind, share = np.arange(len(X)) % 4, np.arange(len(X)) % 3, np.linspace(0, 2, len(X))
    rows, net = frame_of(spark, x=X, shop=shop, y=Y, kind=kind, share=share), TwoHeads().double()
    fitted = estimator(
        net,
        feature_cols=["x", "shop"],
        label_cols=["y", "kind"],
        loss=None,
        loss_constructors=[lambda **_: nn.functional.mse_loss, nn.CrossEntropyLoss],
        loss_weights=[1.0, 0.3],
        sample_weight_col="share",
        global_batch_size=200,
        epochs=3,
    ).fit(rows)

    def loss_of(net):
        level, scores = net(torch.tensor(X), torch.tensor(shop)[:, None])
        classes = nn.functional.cross_entropy(scores, torch.tensor(kind), reduction="none")
        return (((level - torch.tensor(Y)).square() + 0.3 * classes) * torch.tensor(share)).mean()

    expected = plain_descent(net, loss_of, steps=3)
    np.testing.assert_allclose(weights(fitted.getModel()), weights(expected), atol=1e-12)
    predicted = fitted.setBatchSize(7).transform(rows).orderBy("share").collect()
    level, scores = (out.detach() for out in expected(torch.tensor(X), torch.tensor(shop)[:, None]))
    np.testing.assert_allclose([row.y__output for row in predicted], level, atol=1e-12)
    np.testing.assert_allclose([row.kind__output.toArray() for row in predicted], scores, atol=1e-12)


def test_a_cross_validated_pipeline_is_saved_and_loaded(spark, tmp_path):
    rows = frame_of(spark, a=X[:, 0], b=X[:, 1], c=X[:, 2], y=Y)
    stage = estimator(global_batch_size=8, num_proc=1, store=str(tmp_path / "store"), run_id="shared")
    tuned = CrossValidator(
        estimator=Pipeline(stages=[VectorAssembler(inputCols=["a", "b", "c"], outputCol="x"), stage]),
        estimatorParamMaps=ParamGridBuilder().addGrid(stage.global_batch_size, [100, 8]).build(),
        evaluator=RegressionEvaluator(labelCol="y", predictionCol="y__output"),
        numFolds=2,
        seed=0,
    ).fit(rows)
    assert tuned.avgMetrics[1] < tuned.avgMetrics[0] / 1.5
    assert len(list(tmp_path.glob("store/runs/shared/checkpoints/*"))) == 5  # No fit resumed another's.
    tuned.save(str(tmp_path / "tuned"))
    loaded = CrossValidatorModel.load(str(tmp_path / "tuned"))
    assert isinstance(loaded.bestModel, PipelineModel)
    assert loaded.transform(rows).collect() == tuned.transform(rows).collect()
    again = loaded.getEstimator().getStages()[1]
    assert again.getOptimizer().param_groups[0]["params"][0] is again.getModel()[0].weight


def test_a_saved_model_has_a_version_and_its_weights_in_safetensors(spark, tmp_path):
    net, path = network(), tmp_path / "model"
    hvd.TorchModel(model=net, feature_columns=["x"], label_columns=["y"]).save(str(path))
    stored = safetensors.numpy.load_file(path / "weights.safetensors")
    assert stored.keys() == net.state_dict().keys()
    assert stored["0.weight"].tobytes() not in (path / "objects.pickle").read_bytes()
    with pytest.raises(InputError, match="exists already"):
        hvd.TorchModel(model=net).save(str(path))
    with pytest.raises(InputError, match="holds a TorchModel, not a TorchEstimator"):
        hvd.TorchEstimator.load(str(path))
    assert (weights(hvd.TorchModel.load(str(path)).getModel()) == weights(net)).all()

    for checksum in path.rglob(".*.crc"):
        checksum.unlink()
    (path / "weights.safetensors").write_bytes((path / "weights.safetensors").read_bytes()[:-1])
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        hvd.TorchModel.load(str(path))
    (metadata,) = path.glob("metadata/part-*")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"instep_format": 2}))
    with pytest.raises(InputError, match="Upgrade instep"):
        hvd.TorchModel.load(str(path))


class CountsLoads(nn.Module):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.loaded = [os.getpid(), float(int.from_bytes(os.urandom(3)))]

    def forward(self, x):
        return torch.tensor([[*self.loaded, len(x)]]).expand(len(x), 3)


def test_transform_is_batched_and_loads_the_model_once_in_each_process(spark):
    model = hvd.TorchModel(model=CountsLoads(), feature_columns=["id"], label_columns=["y"])
    outputs = {tuple(row.y__output) for row in model.transform(spark.range(800, numPartitions=8)).collect()}
    assert len(outputs) == len({pid for pid, _, _ in outputs}) < 8
    assert {rows for _, _, rows in outputs} == {100}


def test_parquet_files_with_vectors_and_nested_lists(spark, tmp_path):
    store = Store.create(f"file://{tmp_path}")
    for path, rows in (
        (store.get_train_data_path(), slice(80)),
        (store.get_val_data_path(), slice(80, None)),
    ):
        columns = frame_of(spark, a=X[rows, 0], b=X[rows, 1], c=X[rows, 2], y=Y[rows])
        VectorAssembler(inputCols=["a", "b", "c"], outputCol="x").transform(columns).write.parquet(path)
    settings = {"global_batch_size": 80, "store": store, "run_id": "run"}
    estimator(epochs=1, **settings).fit_on_parquet()
    fitted = estimator(epochs=3, **settings).fit_on_parquet()
    assert sum(rank["rows"] for rank in fitted.getRanks()) == 2 * 80  # It went on from the first epoch.
    expected = plain_descent(network(), squared_error(slice(80)), steps=3)
    np.testing.assert_allclose(weights(fitted.getModel()), weights(expected), atol=1e-12)
    held_out = squared_error(slice(80, None))(expected).item()
    assert fitted.getHistory()[-1]["validation"]["loss"] == pytest.approx(held_out)

    pq.write_table(pa.table({"x": X[:80, :, None].tolist(), "y": Y[:80]}), tmp_path / "nested.parquet")
    nested = estimator(epochs=3, global_batch_size=80, input_shapes=[[-1, 3]])
    fitted = nested.fit_on_parquet(tmp_path / "nested.parquet")
    np.testing.assert_allclose(weights(fitted.getModel()), weights(expected), atol=1e-12)
