import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(os.environ.get("INSTEP_TEST_DATA", Path(__file__).resolve().parents[2] / "shared/data"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    """So that weights drawn in a test do not depend on the tests before it. Keras draws from `random`."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are read in place."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"real data is not at {SHARED_DATA}; set INSTEP_TEST_DATA")
    return SHARED_DATA


@pytest.fixture(scope="session")
def instep_command():
    """Run `instep ARGS` as a user would, and check its exit code."""

    def run(*args, expect=0, timeout=240, **options):
        command = [sys.executable, "-m", "instep", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    return run
