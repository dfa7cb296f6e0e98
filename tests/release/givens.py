"""What an example may take for granted, as the reader's own. Each is made when an example first names it."""

import ast
import re
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import instep
from instep._cli.main import main
from tests.forecast.signals import waves


def table(path):
    waves(rows=600).to_csv(path, index=False)


def tables(path):
    Path(path).mkdir()
    table(f"{path}/readings.csv")


def scenarios(path):
    assert main(["simulate", "grid", "--scenarios", "4", "--rows", "200", "--buses", "3", "--out", path]) == 0


def graph(path):
    Path(path).write_text("0,1,0\n1,0,1\n0,1,0\n")


def parquet(path):
    folder = Path(path.removesuffix("*.parquet"))
    folder.mkdir(exist_ok=True)
    rows = np.arange(3000)
    pd.DataFrame({"user": rows % 7, "item": rows % 11, "label": rows % 2}).to_parquet(folder / "0.parquet")


def trained(path):
    table("trained-on.csv")
    instep.train("trained-on.csv", model="cnn", lookback=24, horizon=6, epochs=1, threads=1, out=path)


def script(path):
    Path(path).write_text("import instep\n\nprint(instep.init().rank)\n")


FILES = {
    **dict.fromkeys(["data.csv", "weather.csv", "recent.csv"], table),
    **dict.fromkeys(["data/*.parquet", "val/"], parquet),
    **dict.fromkeys(["runs/a", "runs/b"], trained),
    **dict.fromkeys(["grid", "scenarios/"], scenarios),
    "data/": tables,
    "grid_graph.csv": graph,
    "train.py": script,
}


class Givens(ExitStack):
    """Its properties are the variables that a Python example may use without making them."""

    def make_files(self, text):
        for name, make in FILES.items():
            whole = rf"(?<![\w/.=-]){re.escape(name)}(?![\w/.*-])"
            is_output = re.search(rf"(--out |out=\"|simulate |demo --data ){whole}", text)
            if re.search(whole, text) and not is_output and not list(Path().glob(name)):
                make(name)

    def make_variables(self, text, namespace):
        names = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)]
        made = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        for name in {name.id for name in names} - made - namespace.keys():
            if isinstance(vars(Givens).get(name), cached_property):
                namespace[name] = getattr(self, name)

    @cached_property
    def spark(self):
        from tests.spark.sessions import session

        return self.enter_context(session("local[2]", Path("spark").absolute()))

    @cached_property
    def train_df(self):
        pixels = np.random.default_rng(0).random((40, 784)).tolist()
        return self.spark.createDataFrame(
            [(row, i % 10) for i, row in enumerate(pixels)], ["features", "label"]
        )

    @cached_property
    def test_df(self):
        return self.train_df

    @cached_property
    def df(self):
        return self.spark.createDataFrame(pd.concat([waves(rows=30).assign(shop=shop) for shop in "ab"]))

    @cached_property
    def batches(self):
        return iter(np.ones((1000, 3)))

    @cached_property
    def backward(self):
        return np.negative
