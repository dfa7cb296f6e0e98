"""Run folders of any size and shape, for what a real run would take too long to give."""

import json
import math
import random


def account(rank, host="node0", **seconds):
    seconds = {"startup": 2.0, "read": 0.5, "compute": 10.0, "communicate": 1.0, "wait": 0.2} | seconds
    return {
        "rank": rank,
        "host": host,
        "threads": 1,
        "windows": 1000,
        "peak_rss_bytes": 300_000_000 + rank,
        "wall_seconds": sum(seconds.values()),
        "utilization": 0.7,
        "bytes_moved": 50_000_000,
        "joules": None,
        "seconds": seconds,
    }


def result(name="run", ranks=2, epochs=8, columns=("a", "b"), mse=0.25, horizon=30):
    noise = random.Random(name)
    return {
        "format": 1,
        "status": "done",
        "name": name,
        "config": {
            "model": "lstm",
            "framework": "torch",
            "precision": "fp32",
            "lookback": 60,
            "horizon": horizon,
        },
        "system": {"python": "3.11"},
        "data": {"series": 2, "columns": list(columns), "windows": {"train": 900, "val": 90, "test": 99}},
        "history": [
            {"epoch": e, "train_loss": mse + 1 / e, "val_mse": mse + (1 + noise.random()) / e, "seconds": 1.5}
            for e in range(1, epochs + 1)
        ],
        "best_epoch": epochs,
        "test": {
            "mse": mse,
            "mae": math.sqrt(mse),
            "windows": 99,
            "baselines": {"persistence": {"mse": 1.0, "mae": 0.8}},
            "columns": {
                column: {"mae": 9 / (i + 1), "rmse": 11 / (i + 1)} for i, column in enumerate(columns)
            },
            "by_lead": {
                "mse": [2 * mse * k / horizon for k in range(horizon)],
                "persistence": [2 * k / horizon for k in range(horizon)],
            },
            "coverage": {"0.9": 0.81},
        },
        "speed": {"windows_per_second": 4000.0, "flops_per_window": 8e6, "gemm_flops_per_second": 64e9},
        "ranks": [account(rank) for rank in range(ranks)],
    }


def signal(series, column, row):
    """Like grid frequency: all that matters is in the fourth decimal."""
    return 60 + column + 0.003 * math.sin(row / 7 + series)


def forecasts(columns, series=("north", "south"), lookback=60, horizon=30):
    rows = range(lookback + horizon)
    examples = [
        {
            "series": name,
            "times": [f"2024-01-{1 + row // 24:02} {row % 24:02}:00:00+00:00" for row in rows],
            "truth": [[signal(s, c, row) for row in rows] for c in range(len(columns))],
            "forecast": [[signal(s, c, row + 1) for row in rows[lookback:]] for c in range(len(columns))],
        }
        for s, name in enumerate(series)
    ]
    half_width = [[1e-4 * (lead + 1) for lead in range(horizon)] for _ in columns]
    examples = [example | {"half_width": half_width} for example in examples]
    return {"format": 1, "columns": list(columns), "examples": examples}


def write_run(folder, document=None, **others):
    """Write result.json, and NAME.json for each keyword."""
    folder.mkdir(parents=True)
    for name, content in ({"result": document} | others).items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
