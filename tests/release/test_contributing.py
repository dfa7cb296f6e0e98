"""CONTRIBUTING.md's model and loss work as written, in a copy of the source."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.release.manual import ROOT, examples

JOB = """
import instep, numpy as np, pandas as pd
data = pd.DataFrame({"price": np.random.default_rng(0).normal(size=600)})
data["y"] = 3 * data.price
job = dict(model="nudge", known=["price"], lookback=4, horizon=2, anchor=False, lr=0.05, threads=1)
for settings in ({"quantiles": [0.1, 0.9]}, {"loss": "huber"}):
    forecast = instep.forecast(data, future=pd.DataFrame({"price": [1.0, -1.0]}), **job, **settings)
    np.testing.assert_allclose(forecast["y"], [3, -3], atol=0.3)
    print(*forecast)
"""


@pytest.mark.slow
def test_a_model_and_a_loss_are_one_file_and_one_line_each(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    model, model_line, loss, loss_line = (
        e for e in examples(ROOT / "CONTRIBUTING.md") if e.language == "python"
    )
    for example in (model, loss):
        (tmp_path / example.file).write_text(example.text)
    for name, opening, line in [
        ("catalog.py", "MODELS: dict[str, Model] = {", model_line),
        ("losses/__init__.py", "LOSSES = {", loss_line),
    ]:
        registry = tmp_path / "src/instep/_models" / name
        registry.write_text(registry.read_text().replace(opening, f"{opening}{line.text.strip()[1:-1]},"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run(
        [sys.executable, "-c", JOB], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["time y y_q0.1 y_q0.9", "time y"], done.stderr
