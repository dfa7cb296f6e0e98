import numpy as np
import pytest

from instep import InputError
from instep.spark.keras import KerasEstimator, KerasModel
from tests.spark.samples import accuracy, digits, frame_of, regression

pytestmark = pytest.mark.slow
X, Y = regression()


@pytest.fixture(scope="module")
def keras():
    from instep._engines.keras import setup as keras_setup

    return keras_setup.load()[1]


def network(keras):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(8, activation="tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    return keras.Sequential([keras.Input((3,)), hidden, keras.layers.Dense(1)])


def estimator(keras, **params):
    usual = {"num_proc": 2, "loss": "mse", "feature_cols": ["x"], "label_cols": ["y"], "verbose": 0}
    optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
    return KerasEstimator(**{"model": network(keras), "optimizer": optimizer, **usual, **params})


def weights(model):
    return np.concatenate([array.ravel() for array in model.get_weights()])


def test_real_digits_with_horovods_own_arguments(spark, keras, tmp_path):
    from pyspark.ml.feature import OneHotEncoder

    class Doubled(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def gentle(x):
        return keras.ops.leaky_relu(x, 0.1)

    train, test = digits(spark)
    train = OneHotEncoder(inputCol="label", outputCol="label_vec", dropLast=False).fit(train).transform(train)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    net = keras.Sequential([
        keras.Input((28, 28, 1)), layers.Conv2D(8, 5, strides=2, activation=gentle), Doubled(),
        layers.BatchNormalization(momentum=0.8), layers.Flatten(), layers.Dropout(0.1),
        layers.Dense(10, activation="softmax"),
    ])  # fmt: skip
    fitted = KerasEstimator(
        num_proc=2,
        model=net,
        optimizer=keras.optimizers.Adam(0.002),
        loss=keras.losses.categorical_crossentropy,
        metrics=["accuracy"],
        custom_objects={"gentle": gentle},
        feature_cols=["features"],
        label_cols=["label_vec"],
        batch_size=32,
        epochs=4,
        validation=0.1,
        inmemory_cache_all=True,
        callbacks=[keras.callbacks.CSVLogger(str(tmp_path / "epochs.csv"))],
    ).fit(train).setOutputCols(["label_prob"])  # fmt: skip
    fitted.save(str(tmp_path / "model"))
    loaded = KerasModel.load(str(tmp_path / "model"))
    assert accuracy(loaded.transform(test)) >= 0.9
    assert loaded.getHistory().keys() == {"loss", "accuracy", "val_loss", "val_accuracy"}
    assert len((tmp_path / "epochs.csv").read_text().splitlines()) == 1 + 4


def test_a_compiled_model_brings_its_metrics(spark, keras):
    model = network(keras)
    model.compile("sgd", "mse", metrics=["mae"])
    columns = {"feature_cols": ["x"], "label_cols": ["y"]}
    fitted = KerasEstimator(model=model, num_proc=1, **columns).fit(frame_of(spark, x=X, y=Y))
    assert fitted.getHistory().keys() == {"loss", "mae"}


def test_weights_depend_on_neither_workers_nor_partitions(spark, keras):
    rows = frame_of(spark, x=X, y=Y, group=np.arange(len(X)) % 5)
    unbuilt = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    settings = {"model": unbuilt, "global_batch_size": 16, "epochs": 2, "validation": 0.2}
    first, other = (
        estimator(keras, num_proc=ranks, **settings).fit(frame)
        for ranks, frame in [(1, rows.coalesce(1)), (2, rows.repartition(17, "group"))]
    )
    np.testing.assert_allclose(weights(other.getModel()), weights(first.getModel()), atol=1e-5)


def test_by_default_dropout_and_norms_give_the_same_on_any_number_of_workers(spark, keras):
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), network(keras)]
    )
    alone, shared = (
        estimator(keras, model=model, num_proc=ranks, epochs=2).fit(frame_of(spark, x=X, y=Y))
        for ranks in (1, 2)
    )
    np.testing.assert_allclose(weights(shared.getModel()), weights(alone.getModel()), atol=1e-5)


def test_a_resumed_fit_equals_kerass_own(spark, keras, tmp_path):
    held_out, share = np.arange(len(X)) % 4 == 0, np.linspace(0.5, 1.5, len(X))
    rows = frame_of(spark, x=X, y=Y, held_out=held_out, share=share)
    settings = {"validation": "held_out", "sample_weight_col": "share", "store": tmp_path, "run_id": "run"}
    for epochs in (1, 3):
        metrics = [keras.metrics.RootMeanSquaredError(name="rmse")]
        fitted = estimator(keras, batch_size=50, epochs=epochs, metrics=metrics, **settings).fit(rows)
    assert sum(rank["rows"] for rank in fitted.getRanks()) == 2 * 75

    expected = network(keras)
    expected.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=metrics)
    train, val = ([column[part] for column in (X, Y, share)] for part in (~held_out, held_out))
    history = expected.fit(
        *train[:2], sample_weight=train[2], validation_data=tuple(val), batch_size=100, epochs=3, verbose=0
    ).history
    np.testing.assert_allclose(weights(fitted.getModel()), weights(expected), atol=1e-5)
    assert fitted.getHistory() == {name: pytest.approx(values, rel=1e-4) for name, values in history.items()}


def test_callbacks_stop_every_rank_and_the_best_epoch_is_returned(spark, keras):
    """The rate is raised until the loss grows."""
    rows = frame_of(spark, x=X, y=Y)
    fitted = estimator(
        keras,
        global_batch_size=200,
        epochs=50,
        callbacks=[
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch < 3 else 20.0),
            keras.callbacks.EarlyStopping("val_loss", patience=1),
        ],
        checkpoint_callback=keras.callbacks.ModelCheckpoint("unused.keras", save_best_only=True),
        validation="held_out",
    ).fit(rows.selectExpr("*", "false held_out").union(rows.selectExpr("*", "true")))
    losses, model = fitted.getHistory()["val_loss"], fitted.getModel()
    assert len(losses) == 4
    predicted = np.array(fitted.transform(rows).select("y__output", "y").collect())
    assert np.mean(np.diff(predicted) ** 2) + float(sum(model.losses)) == pytest.approx(losses[2], rel=1e-4)


def test_a_column_that_does_not_fit_the_models_input(spark, keras):
    with pytest.raises(InputError, match=r"'x' has 2 values .* \[None, 3\] in the model's input"):
        estimator(keras).fit(frame_of(spark, x=X[:, :2], y=Y))
