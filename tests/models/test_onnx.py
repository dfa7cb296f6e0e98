import numpy as np
import pytest
import torch

from instep import InputError
from instep._engines.build import build
from instep._engines.onnx.export import OnnxForecaster
from instep._engines.onnx.export import export_onnx as export_module
from instep._forecast.forecaster import Forecaster, Single
from instep._forecast.problem.problem import Member, Problem
from instep._forecast.problem.scaling import Scaling
from instep._forecast.serve.export import Whole
from instep._models.contract import ModelSpec
from tests.models.examples import EVERY_MODEL, batch_of, fitted, ready, small_batch, small_spec

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# Grid frequency, values that fp16 cannot hold, and ordinary ones.
MEAN = np.array([60.0, 60.0, 6e7, 1e6, 1015, 0, 0, 0, -5, 1e-6])
SCALE = np.array([3e-3, 3e-3, 3e3, 1e6, 8, 1, 1, 1, 20, 1e-7])


def sample(spec, starts):
    windows = small_batch(spec, starts).inputs.copied_out().numpy() * SCALE + MEAN
    return windows.astype(np.float32).astype(np.float64)


def predict(model, windows, mean=MEAN, scale=SCALE):
    count, lookback, columns = windows.shape
    rows = torch.tensor((windows - mean) / scale).reshape(-1, columns)
    inputs = batch_of(rows, torch.arange(count) * lookback, lookback, model.spec.horizon).inputs
    return model.predict(inputs).numpy() * scale + mean


def export_onnx(model, spec, mean, scale, path, precision, windows, io="auto", metadata=None):
    problem = Problem(list(map(str, mean)), spec.lookback, spec.horizon, Scaling(mean, scale), scale)
    forecaster = Forecaster([Single(Member(spec.name, spec.lookback), spec, model)])
    modules = (Whole(problem, forecaster, None, (), own) for own in (precision, "fp32"))
    return export_module(
        *modules, {"windows": windows}, scale, path, precision, io, {"model": spec.name, **(metadata or {})}
    )


def export(model, spec, path, precision="fp32", **options):
    return export_onnx(model, spec, MEAN, SCALE, path, precision, sample(spec, torch.arange(6)), **options)


def each(names):
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name != "lstm")) for name in names]
    return pytest.mark.parametrize("name", marked)


@each(EVERY_MODEL)
@pytest.mark.parametrize("anchor", [True, False])
def test_fp32_equals_the_model_at_any_batch_size(name, anchor, tmp_path):
    spec, path = small_spec(name, anchor, dated=False), tmp_path / "model.onnx"
    model = ready(spec, precision="fp64")
    export(model, spec, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    [given], [returned] = session.get_inputs(), session.get_outputs()
    assert (given.shape, returned.shape) == (["batch", 12, 10], ["batch", 4, 10])
    for count in (1, 2, 17):
        windows = sample(spec, torch.arange(count) + 50)
        [found], expected = (
            session.run(None, {given.name: windows.astype(np.float32)}),
            predict(model, windows),
        )
        assert (abs(found - expected) <= np.maximum(1e-4 * SCALE, np.spacing(abs(found)))).all()


@each(EVERY_MODEL)
@pytest.mark.parametrize(("precision", "tolerance", "weight_type"), [("fp16", 5e-3, 10), ("int8", 0.1, 3)])
def test_low_precision_is_close_whatever_the_units(name, precision, tolerance, weight_type, tmp_path):
    spec, path = small_spec(name, dated=False), tmp_path / "model.onnx"
    model = ready(spec, precision="fp64")
    report = export(model, spec, path, precision)
    windows = sample(spec, torch.arange(6))
    errors = (OnnxForecaster(path)({"windows": windows})[0] - predict(model, windows)) / SCALE
    assert report["rms_error"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.5)
    assert report["rms_error"] < tolerance
    largest = max(onnx.load(path).graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    assert largest.data_type == weight_type


@pytest.fixture
def smooth_problem():
    """Close, slow waves about 60 Hz: the solved matrix magnifies float32's step there many times over."""
    rows = torch.sin(torch.arange(900.0).double()[:, None] * torch.linspace(0.02, 0.1, 6)).sum(
        1, keepdim=True
    )
    spec = ModelSpec("linear", 1, 20, 40, options={"noise": 0})
    batch = batch_of(rows, torch.arange(800), 20, 40)
    mean, scale = np.array([60.0]), np.array([3e-3])
    return fitted(spec, batch), spec, mean, scale, batch.inputs.copied_out().numpy()[::50] * scale + mean


def test_the_input_is_float64_where_float32_would_spoil_the_forecast(smooth_problem, tmp_path, caplog):
    model, spec, mean, scale, windows = smooth_problem
    path = tmp_path / "model.onnx"
    assert export_onnx(model, spec, mean, scale, path, "fp32", windows)["io"] == "float64"
    assert "input and output are float64" in caplog.text
    expected = predict(model, windows, mean, scale)
    np.testing.assert_allclose(
        OnnxForecaster(path)({"windows": windows})[0], expected, rtol=0, atol=1e-4 * scale[0]
    )
    forced = export_onnx(model, spec, mean, scale, path, "fp32", windows, io="float32")
    assert forced["input_rounding_error"] > 0.01 and "io to float64" in caplog.text


def test_a_useless_file_is_not_written(smooth_problem, tmp_path):
    model, spec, mean, scale, windows = smooth_problem
    (tmp_path / "model.onnx").write_text("the old one")
    with pytest.raises(InputError, match=r"nothing was written\. Use the precision fp32"):
        export_onnx(model, spec, mean, scale, tmp_path / "model.onnx", "int8", windows)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the old one"]


class Branching(torch.nn.Linear):
    def __init__(self, columns):
        super().__init__(columns, columns)

    def forward(self, windows):
        return super().forward(windows[:, -4:]) * (2 if windows.abs().max() > 0 else 1)


class FixedBatch(Branching):
    def forward(self, windows):
        return super().forward(windows).reshape(len(windows), 4, 10)


class Unsupported(Branching):
    def forward(self, windows):
        return super().forward(windows).cummax(1).values


@pytest.mark.parametrize(
    ("factory", "message"),
    [("Branching", "must not branch"), ("FixedBatch", "every batch size"), ("Unsupported", "no ONNX form")],
)
def test_a_model_that_cannot_be_traced_is_refused(factory, message, tmp_path):
    spec = small_spec(f"tests.models.test_onnx:{factory}")
    with pytest.raises(InputError, match=message):
        export(build(spec), spec, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_forecaster_checks_its_file(tmp_path):
    spec, path = small_spec("cnn"), tmp_path / "model.onnx"
    (tmp_path / "a file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        export(build(spec), spec, tmp_path / "a file/model.onnx")
    export(build(spec, precision="bf16"), spec, path, metadata={"columns": ["é"]})
    forecaster = OnnxForecaster(path)
    assert forecaster.metadata["columns"] == ["é"]
    assert forecaster({"windows": np.zeros((300, 12, 10))})[0].shape == (300, 4, 10)
    newer = onnx.load(path)
    onnx.helper.set_model_props(newer, {"instep": '{"format": 99}'})
    onnx.save(newer, path)
    with pytest.raises(InputError, match="format 99"):
        OnnxForecaster(path)
    path.write_text("not a model")
    with pytest.raises(InputError, match="cannot load"):
        OnnxForecaster(path)
