"""The first promise: the same answer at any rank count."""

import pytest
import torch
from safetensors.torch import load_file

import instep
from tests.forecast.signals import SMALL, waves


def weights(run):
    return load_file(run.folder / "weights.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lstm", "linear", "tests.forecast.nets:with_batch_statistics"])
def test_fp64_weights_agree_on_1_2_and_3_ranks(tmp_path, model):
    settings = SMALL | {"model": model, "precision": "fp64", "epochs": 3, "run_length": 4}
    runs = [instep.train(waves(), ranks=ranks, out=tmp_path / str(ranks), **settings) for ranks in (1, 2, 3)]
    for ranks, run in enumerate(runs, 1):
        result = run.result
        torch.testing.assert_close(weights(run), weights(runs[0]), rtol=0, atol=1e-8)
        assert result["test"]["mse"] == pytest.approx(runs[0].result["test"]["mse"], rel=1e-8)
        assert len(result["ranks"]) == ranks
        assert sum(rank["windows"] for rank in result["ranks"]) == 391 * len(result["history"])


@pytest.mark.slow
def test_fewer_windows_than_ranks_still_train(tmp_path):
    settings = SMALL | {"split": "31,6,6", "precision": "fp64"}
    alone, many = (instep.train(waves(), ranks=n, out=tmp_path / str(n), **settings) for n in (1, 3))
    assert many.result["data"]["windows"] == {"train": 2, "val": 1, "test": 1}
    assert [rank["windows"] for rank in many.result["ranks"]] == [6, 6, 0]
    torch.testing.assert_close(weights(many), weights(alone), rtol=0, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "counts"),
    [("lstm", (1, 2, 3, 5)), ("linear", (1, 3)), ("tests.forecast.nets:with_dropout", (1, 3))],
)
def test_exact_gives_the_same_bytes(tmp_path, model, counts):
    settings = SMALL | {"model": model, "epochs": 2, "exact": True}
    runs = [instep.train(waves(), ranks=ranks, out=tmp_path / str(ranks), **settings) for ranks in counts]
    assert len({(run.folder / "weights.safetensors").read_bytes() for run in runs}) == 1


def test_exact_changes_the_result_by_rounding_only(tmp_path):
    settings = SMALL | {"epochs": 1, "precision": "fp64", "optimizer": "sgd"}
    plain, exact = (
        instep.train(waves(), exact=on, out=tmp_path / str(on), **settings) for on in (False, True)
    )
    torch.testing.assert_close(weights(exact), weights(plain), rtol=0, atol=1e-10)


@pytest.mark.slow
def test_a_script_that_joined_first_gets_exacts_one_thread_and_the_score_of_the_saved_model(tmp_path):
    def script():
        world = instep.init(threads=2)
        settings = SMALL | {"model": "tests.forecast.nets:with_batch_statistics", "threads": None}
        with pytest.raises(instep.InputError, match="has already joined its job with gloo"):
            instep.train(waves(), backend="mpi", **settings)
        instep.train(waves(), exact=True, out=tmp_path / "run", **settings)
        return world.threads, torch.get_num_threads()

    assert instep.launch(script, ranks=2) == [(2, 2)] * 2
    run = instep.load(tmp_path / "run", trust_code=True)
    assert [rank["threads"] for rank in run.result["ranks"]] == [1, 1]
    assert run.evaluate(waves())["mse"] == pytest.approx(run.result["test"]["mse"], rel=1e-5)
