"""Forecast monthly series with AutoETS, and print one JSON line. Run by the rival's own interpreter.

Usage: statsforecast_rival.py HISTORY.parquet HORIZON
"""

import json
import sys
from time import process_time

import pandas as pd
from statsforecast import StatsForecast
from statsforecast.models import AutoETS


def main(path, horizon):
    history = pd.read_parquet(path).astype({"ds": "datetime64[ns]"})
    names = history["unique_id"].unique()
    forecaster = StatsForecast([AutoETS(season_length=12)], freq="MS", n_jobs=1)
    forecaster.forecast(df=history[history["unique_id"] == names[0]], h=horizon)  # pays for any compiling
    started = process_time()
    forecast = forecaster.forecast(df=history, h=horizon)
    seconds = process_time() - started
    values = forecast.pivot(index="unique_id", columns="ds", values="AutoETS").loc[names]
    print(json.dumps({"seconds": seconds, "forecast": values.to_numpy().tolist()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
