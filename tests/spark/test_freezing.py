from pathlib import Path

import safetensors.numpy

from instep.spark import SparkBackend, Store
from instep.spark._freezing import Frozen


def test_a_backend_and_a_store_that_release_0_1_0_saved_with_an_estimator():
    code = (Path(__file__).parent / "backend_and_store-0.1.0.pickle").read_bytes()
    assert b"instep.spark._backend" in code
    saved = Frozen(code, safetensors.numpy.save({})).thaw()
    assert (type(saved["backend"]), vars(saved["backend"])) == (
        SparkBackend,
        vars(SparkBackend(3, {"A": "b"})),
    )
    assert (type(saved["store"]), vars(saved["store"])) == (Store, vars(Store("/runs")))
