import dask
import pytest
from distributed import Client, LocalCluster

from instep.dask._clustering import rows as _rows


@pytest.fixture(scope="module")
def cluster():
    """Two worker processes on loopback."""
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    """Not the default client, so each test says where it runs. Closing it frees what a failed test holds."""
    with Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(autouse=True)
def blocks_stay_apart(monkeypatch):
    """Test data is small enough to be joined into one block, which would hide every fault of merging."""
    monkeypatch.setattr(_rows, "JOINED_BYTES", 0)
    with dask.config.set(scheduler="sync"):
        yield
