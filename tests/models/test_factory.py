import sys

import pytest

from instep import InputError
from instep._engines.build import build
from tests.models.examples import small_spec

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, horizon, columns, hidden=3):
        super().__init__()
        self.head, self.shape = torch.nn.LazyLinear(horizon * columns), (horizon, columns)

    def forward(self, windows):
        return self.head(windows.flatten(1)).unflatten(1, self.shape)

def by_keywords(**shape): return Net(shape["horizon"], shape["columns"])
def wrong_shape(columns): return torch.nn.Linear(columns, columns)
def wrong_input(): return torch.nn.Linear(3, 3)
def not_a_module(): return {}
def asks_too_much(depth): pass
def raises(): return 1 / 0
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(SOURCE)
    (tmp_path / "my_broken.py").write_text("import absent_package")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    yield
    sys.modules.pop("my_nets", None)


@pytest.mark.parametrize("name", ["my_nets:Net", "my_nets.py:Net", "my_nets:by_keywords"])
def test_it_is_found_in_the_working_folder_and_seeded(name):
    first, again, other = (build(small_spec(name), seed=seed).weights for seed in (1, 1, 2))
    assert len(first) == (12 * 10 + 1) * 4 * 10
    assert first.equal(again) and not first.equal(other)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent_nets:Net", "neither installed nor in"),
        ("absent.py:Net", "neither installed nor in"),
        ("my_broken:Net", "absent_package.*my_broken.py:1"),
        ("my_nets:", "form module:factory"),
        ("my_nets:Nett", "Did you mean 'Net'"),
        ("my_nets:wrong_shape", r"returned \(2, 12, 10\).*\(2, 4, 10\)"),
        ("my_nets:wrong_input", r"failed on an input of .*\(2, 12, 10\)"),
        ("my_nets:not_a_module", "returned a dict"),
        ("my_nets:asks_too_much", "asks for 'depth'.*lookback"),
        ("my_nets:raises", "ZeroDivisionError.*my_nets.py:17"),
    ],
)
def test_mistakes_are_named(name, message):
    with pytest.raises(InputError, match=message):
        build(small_spec(name))


def test_it_has_no_tensorflow_twin():
    with pytest.raises(InputError, match="framework torch"):
        build(small_spec("my_nets:Net"), framework="tensorflow")
