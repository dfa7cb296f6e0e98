import pytest

import instep
from tests.forecast.signals import SMALL, waves


@pytest.fixture(scope="session")
def waves_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "waves.csv"
    waves().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def waves_run(waves_csv, tmp_path_factory):
    return instep.train(waves_csv, out=tmp_path_factory.mktemp("runs") / "waves", **SMALL)
