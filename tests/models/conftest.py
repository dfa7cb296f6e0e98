import pytest
import torch


@pytest.fixture
def one_thread():
    """On a busy machine, a team of threads spends a small test's time waiting for its members."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
