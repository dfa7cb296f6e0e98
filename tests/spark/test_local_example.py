import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_example_reads_digits(spark, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/spark_digits.py")["main"](spark)
    assert float(capsys.readouterr().out.partition("%")[0]) > 90
