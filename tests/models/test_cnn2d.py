import pytest

from instep._engines.build import plain_module
from instep._models.contract import ModelSpec
from tests.models.examples import assert_same_step, ready, small_batch


@pytest.mark.parametrize("anchor", [True, False])
@pytest.mark.parametrize(("columns", "lookback"), [(1, 1), (1, 6), (5, 6), (6, 6), (9, 6), (4, 1)])
def test_fast_engine_equals_the_plain_one_at_any_width(columns, lookback, anchor):
    spec = ModelSpec("cnn2d", columns, lookback, 3, anchor)
    fast, plain = (ready(spec, precision="fp64", engine=engine) for engine in ("fast", "reference"))
    assert fast.engine == "fast"
    assert_same_step(fast, plain, small_batch(spec), 1e-10)


def test_it_has_proxytsprds_shape():
    module = plain_module(ModelSpec("cnn2d", 136, 60, 30))
    assert (module.conv.weight.shape, module.head.weight.shape) == ((1, 4, 60, 60), (30 * 136, 77))
