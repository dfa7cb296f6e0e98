import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from instep import InputError
from instep.loader import Loader
from tests.loader.layouts import numbered, write

MIXED = pa.table(
    {"id": [0, 1, 2], "tags": [[1.5], [], [2.5, 3.5]], "name": ["a", None, "c"], "flag": [True, False, True]}
).append_column("day", pa.array([0, 1, 2], pa.timestamp("ms")))


def check_numbers(loader, kind):
    ((inputs, target),) = loader
    arrays = target, inputs["tags__values"], inputs["tags__offsets"], inputs["flag"]
    assert all(isinstance(array, kind) for array in arrays)
    on_host = [np.asarray(array.cpu() if hasattr(array, "detach") else array).tolist() for array in arrays]
    assert on_host == [[0, 1, 2], [1.5, 2.5, 3.5], [0, 1, 1, 3], [True, False, True]]
    return inputs


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch(device):
    import torch

    inputs = check_numbers(Loader(MIXED, 3, targets="id", framework="torch", device=device), torch.Tensor)
    assert (inputs["name"].tolist(), inputs["flag"].device.type) == (["a", None, "c"], device or "cpu")
    with pytest.raises(InputError, match="There is no device 'cuda:99'"):
        Loader(MIXED, 3, framework="torch", device="cuda:99")


def test_a_batch_survives_packing_for_the_device():
    from instep.loader._cuda import pack, unpack

    batch = np.arange(3, dtype=np.int8), np.array(["a"], object), np.ones((0, 2)), np.eye(3), np.array([True])
    for before, after in zip(batch, unpack(*pack(batch, pin=False), batch), strict=True):
        np.testing.assert_array_equal(np.asarray(after), before, strict=True)


@pytest.mark.gpu
def test_prefetched_batches_arrive_whole_and_in_order():
    import torch

    loader = Loader(numbered(1_000_000), 4096, framework="torch", device="cuda")
    assert torch.equal(torch.cat([inputs["id"] + 0 for inputs, _ in loader]).cpu(), torch.arange(1_000_000))


@pytest.mark.slow
def test_jax():
    jax = pytest.importorskip("jax")
    check_numbers(Loader(MIXED, 3, targets="id", framework="jax", device="cpu"), jax.Array)
    with pytest.raises(InputError, match="'id' has integers beyond 32 bits"):
        Loader(pa.table({"id": [2**40]}), 1, framework="jax").peek()


@pytest.mark.slow
def test_tensorflow():
    tf = pytest.importorskip("tensorflow")
    inputs = check_numbers(Loader(MIXED, 3, targets="id", framework="tensorflow", device="cpu"), tf.Tensor)
    assert (inputs["name"].numpy().tolist(), inputs["day"].numpy().tolist()) == ([b"a", b"", b"c"], [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["tensorflow", "numpy"])
def test_keras_fits_the_same_weights_as_from_the_batches_one_by_one(tmp_path, framework):
    pytest.importorskip("tensorflow")
    import keras

    x = np.random.default_rng(0).normal(size=103).astype(np.float32)
    folder = write(tmp_path, pa.table({"x": pa.FixedSizeListArray.from_arrays(x, 1), "y": 3 * x + 1}), [40])

    def line():
        inputs = {"x": keras.Input((1,), name="x")}
        model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs["x"]))
        model.compile(keras.optimizers.SGD(0.02), "mse")
        return model

    fitted, stepped = line(), line()
    fitted.fit(Loader(folder, 10, shuffle=True, targets="y", framework=framework), epochs=3, verbose=0)
    for inputs, target in Loader(folder, 10, shuffle=True, targets="y").epochs(3):
        stepped.train_on_batch(inputs, target)
    (slope, offset), expected = (
        np.concatenate(model.get_weights(), axis=None) for model in (fitted, stepped)
    )
    np.testing.assert_allclose([slope, offset], expected, rtol=1e-5)
    in_order = Loader(folder, 10, columns="x", framework=framework)
    for _ in range(2):
        np.testing.assert_allclose(fitted.predict(in_order, verbose=0)[:, 0], slope * x + offset, atol=1e-5)
    # Keras never meets the end of a pass, which alone tells an epoch of two batches from a look.
    short = Loader(folder, 60, shuffle=True, targets="y", framework=framework)
    fitted.fit(short, epochs=3, verbose=0)
    assert short.state_dict()["epoch"] == 3
    assert type(short) is type(pickle.loads(pickle.dumps(short))) is Loader


@pytest.mark.slow
def test_keras_takes_a_subclass_that_was_made_before_keras_was_imported():
    pytest.importorskip("tensorflow")
    script = """if True:
        import sys, pyarrow as pa, pytest
        from instep.loader import Loader
        class Own(Loader): ...
        loader = Own(pa.table({"x": [1.0, 2, 3]}), 2).map(lambda inputs, _: (inputs["x"][:, None], None))
        assert "keras" not in sys.modules
        pytest.raises(TypeError, lambda: loader[1])
        import keras
        double = keras.Sequential([keras.layers.Rescaling(2)])
        assert double.predict(loader, verbose=0).tolist() == [[2], [4], [6]]
    """
    subprocess.run([sys.executable, "-c", script], check=True)
