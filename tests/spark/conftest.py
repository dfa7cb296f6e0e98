from contextlib import ExitStack

import cloudpickle
import pytest

from tests.spark.sessions import session


class Sessions:
    """One at a time, kept for as long as tests ask for the same master."""

    def __init__(self, folders):
        self.folders, self.master, self.open = folders, None, ExitStack()

    def get(self, master):
        if master != self.master:
            self.close()
            self.folder = self.folders.mktemp("spark")
            self.spark, self.master = self.open.enter_context(session(master, self.folder)), master
        return self.spark

    def close(self):
        self.master = None
        self.open.close()


@pytest.fixture(scope="package")
def sessions(tmp_path_factory):
    held = Sessions(tmp_path_factory)
    yield held
    held.close()


@pytest.fixture
def spark(sessions):
    return sessions.get("local[2]")


@pytest.fixture(autouse=True)
def code_travels_by_value(request):
    """As a notebook's does. Executors cannot import the tests."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)
