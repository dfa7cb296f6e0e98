"""Eleven forecasting tasks on public data."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd


@dataclass(frozen=True)
class Task:
    file: str
    horizon: int
    season: int  # for the scores; only a rival that cannot find it is told
    time: str = "time"
    keys: tuple[str, ...] = ("series",)
    targets: tuple[str, ...] = ("value",)
    known: tuple[str, ...] = ()
    past: tuple[str, ...] = ()
    origins: int = 1
    apart: int = 0  # rows between origins

    def rows(self, data: Path) -> pd.DataFrame:
        path = data / self.file
        frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
        series = frame.groupby(list(self.keys)).ngroup().map("s{:05}".format) if self.keys else "s"
        time = pd.to_datetime(frame[self.time], utc=True).dt.tz_convert(None)
        frame = frame[[*self.targets, *self.known, *self.past]].assign(series=series, time=time)
        return frame.sort_values(["series", "time"], ignore_index=True)

    def folds(self, data: Path) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """The rows before each origin and those to forecast. The last horizon ends with the data."""
        rows = self.rows(data)
        later = rows.groupby("series").cumcount(ascending=False)
        for fold in range(self.origins):
            spare = (self.origins - 1 - fold) * self.apart
            yield rows[later >= spare + self.horizon], rows[later.between(spare, spare + self.horizon - 1)]


TASKS = {
    "M3, yearly": Task("forecasting/m3_yearly.parquet", 6, 1),
    "M3, quarterly": Task("forecasting/m3_quarterly.parquet", 8, 4),
    "M3, monthly": Task("forecasting/m3_monthly.parquet", 18, 12),
    "Tourism, monthly": Task("forecasting/tourism_monthly.parquet", 24, 12),
    "Australian trips": Task(
        "forecasting/australia_tourism.csv.gz", 8, 4, "date_time", ("Region", "Purpose"), ("Trips",)
    ),
    "M4, hourly": Task("forecasting/m4_hourly.parquet", 48, 24),
    "Victoria's load": Task(
        *("forecasting/vic_electricity.csv.gz", 48, 48, "Time", (), ("Demand",)),
        known=("Temperature", "Holiday"),
        origins=30,
        apart=528,
    ),
    "Bike rentals": Task(
        *("forecasting/bike_sharing_dataset_clean.csv.gz", 24, 24, "date_time", (), ("users",)),
        known=("holiday", "workingday", "weather", "temp", "hum"),
        origins=30,
        apart=120,
    ),
    "Valencia's air": Task(
        *("forecasting/air_quality_valencia.csv.gz", 24, 24, "datetime", (), ("no2", "o3", "pm2.5")),
        past=("veloc.",),
        origins=30,
        apart=264,
    ),
    "Madrid's bikes": Task(
        "forecasting/bicimad_users.csv.gz", 14, 7, "date", (), ("users",), origins=26, apart=14
    ),
    "ETTh1": Task(
        *("ett/ETTh1.csv", 96, 24, "date", (), ("HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT")),
        origins=15,
        apart=192,
    ),
}
