"""Chronos as a member. The tiny Bolt comes from the hub; a small, random Chronos-2 is made here."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import instep
from instep._engines.build import build
from instep._models.contract import ModelSpec, Windows
from instep._models.factory import blank_beside
from tests.forecast.test_auto import NEXT, QUICK, cycle, hourly

chronos = pytest.importorskip("chronos")
pytestmark = pytest.mark.slow
BOLT = "amazon/chronos-bolt-tiny"
DATA = hourly(cycle(512)).assign(price=np.random.default_rng(1).normal(size=512))


@pytest.fixture(scope="module")
def bolt():
    try:
        return chronos.BaseChronosPipeline.from_pretrained(BOLT)
    except OSError as error:
        pytest.skip(f"{BOLT} cannot be fetched: {error}")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return random_model(
        tmp_path_factory.mktemp("chronos"), d_model=16, d_kv=4, d_ff=16, num_layers=1, initializer_factor=0.5
    )


def random_model(folder, **sizes):
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model

    own = {"context_length": 512, "input_patch_size": 16, "input_patch_stride": 16, "output_patch_size": 16}
    own |= {
        "quantiles": [0.01, *(n / 10 for n in range(1, 10)), 0.99],
        "use_reg_token": True,
        "max_output_patches": 2,
    }
    torch.manual_seed(0)
    config = Chronos2CoreConfig(
        **sizes, num_heads=2, chronos_config=own, chronos_pipeline_class="Chronos2Pipeline"
    )
    Chronos2Model(config).save_pretrained(folder)
    return folder


def test_it_forecasts_with_inputs_as_its_own_package_does(small, tmp_path):
    job = {"model": "chronos-2", "pretrained": small, "known": ["price"], "horizon": 12, "threads": 1}
    found = instep.train(DATA[:500], out=tmp_path, **job).predict(DATA[:500], future=DATA[500:])
    given = {
        "past_covariates": {"price": DATA["price"].values[:500]},
        "future_covariates": {"price": DATA["price"].values[500:]},
    }
    [expected] = chronos.BaseChronosPipeline.from_pretrained(small).predict(
        [{"target": DATA["y"].values[:500], **given}], 12
    )
    np.testing.assert_allclose(found["y"], expected[0].median(0).values, rtol=1e-4)
    assert load_file(tmp_path / "weights.safetensors") == {}


@pytest.mark.parametrize("known", [0, 2])
def test_the_fast_engine_equals_the_plain_one_in_any_company(known, tmp_path):
    random_model(tmp_path, d_model=64, d_kv=32, d_ff=128, num_layers=2, initializer_factor=0.1)
    spec = ModelSpec(
        "chronos-2", 1, 100, 20, False, None, {"pretrained": str(tmp_path)}, 0, known, 0, (0.1, 0.5, 0.9)
    )
    torch.manual_seed(0)
    windows, beside = torch.randn(9, 100, 1).cumsum(1), blank_beside(spec, 9)
    beside["known"].normal_()
    beside["observed"] = torch.arange(100)[:, None] >= torch.arange(0, 90, 10)[:, None, None]
    beside["observed"][0, 30:70] = False
    fast, plain = build(spec), build(spec, engine="reference")
    if fast.engine != "fast":
        pytest.skip("the 16-bit products need AVX2")
    together = fast.predict(Windows.of(windows, beside))
    torch.testing.assert_close(together, plain.predict(Windows.of(windows, beside)), rtol=0, atol=5e-3)
    for one in (slice(0, 1), slice(5, 6)):
        alone = fast.predict(Windows.of(windows[one], {name: own[one] for name, own in beside.items()}))
        torch.testing.assert_close(alone, together[one], rtol=0, atol=1e-4)


def test_fine_tuning_stores_what_it_changed(small, tmp_path):
    job = {"model": "chronos-2", "pretrained": small, "target": ["y"], **QUICK}
    plain = instep.train(DATA, out=tmp_path / "plain", **job)
    tuned = instep.train(DATA, out=tmp_path / "tuned", model_options={"finetune": True}, **job)
    assert tuned.result["test"]["mae"] < plain.result["test"]["mae"]
    assert instep.load(tuned.folder).evaluate(DATA)["mae"] == pytest.approx(
        tuned.result["test"]["mae"], rel=1e-4
    )


def test_best_has_it_for_one_more_member(bolt, tmp_path):
    run = instep.train(hourly(cycle(500)), model="best", pretrained=BOLT, out=tmp_path, **QUICK)
    assert {"chronos-2", "mlp"} < {candidate["model"] for candidate in run.result["candidates"]}
    np.testing.assert_allclose(
        instep.load(tmp_path).predict(hourly(cycle(500)), interval=0.8)["y"], NEXT, rtol=0.02
    )


def test_with_no_weights_to_be_had_it_says_how_to_give_a_folder(tmp_path):
    with pytest.raises(instep.InputError, match=r"cannot be loaded.*--local-dir FOLDER.*pretrained='FOLDER'"):
        instep.train(DATA, model="best", pretrained=tmp_path, out=tmp_path / "run", **QUICK)
