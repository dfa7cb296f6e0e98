"""Train neuralforecast's models on ETTh1 and print one JSON line each. Run by the rival's own interpreter.

Usage: neuralforecast_rival.py ETTh1.csv LOOKBACK HORIZON...
"""

import json
import logging
import sys
import warnings
from time import process_time

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import NHITS, NLinear

TRAIN, VAL, TEST = 8640, 2880, 2880
MODELS = {
    NLinear: {"max_steps": 700, "learning_rate": 2e-3},
    NHITS: {"max_steps": 120, "learning_rate": 1e-3},
}
QUIET = dict.fromkeys(
    ["enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"], False
)


def error_on_test_rows(model, values, lookback, horizon):
    """Every test window, straight through the network: a frame of them would have 11 million rows."""
    rows = torch.tensor(values[TRAIN + VAL - lookback : TRAIN + VAL + TEST], dtype=torch.float32)
    windows = rows.unfold(0, lookback + horizon, 1).flatten(0, 1)
    squares = 0.0
    for some in windows.split(2048):
        seen = some[:, :lookback, None]
        batch = {"insample_y": seen, "insample_mask": torch.ones_like(seen)}
        with torch.no_grad():
            forecast = model.eval()(batch | dict.fromkeys(["futr_exog", "hist_exog", "stat_exog"]))
        squares += (forecast[:, :, 0] - some[:, lookback:]).square().sum().item()
    return squares / (len(windows) * horizon)


def main(path, lookback, *horizons):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    values = pd.read_csv(path, index_col=0).to_numpy()
    values = (values - values[:TRAIN].mean(0)) / values[:TRAIN].std(0)
    column, row = np.indices((values.shape[1], TRAIN))
    frame = pd.DataFrame({"unique_id": column.ravel(), "ds": row.ravel(), "y": values[:TRAIN].T.ravel()})
    for horizon in horizons:
        for kind, budget in MODELS.items():
            # With several series in a step, it copies all their windows at every step, which is far slower.
            shared = {"loss": MSE(), "batch_size": 1, "windows_batch_size": 256, "num_lr_decays": 3}
            forecaster = NeuralForecast([kind(horizon, lookback, **shared, **budget, **QUIET)], freq=1)
            started = process_time()
            forecaster.fit(frame)
            seconds = process_time() - started
            mse = error_on_test_rows(forecaster.models[0], values, lookback, horizon)
            line = {"model": kind.__name__, "horizon": horizon, "steps": budget["max_steps"]}
            print(json.dumps(line | {"mse": mse, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
