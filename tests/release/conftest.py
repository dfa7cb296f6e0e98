import shutil
from pathlib import Path

import pytest


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A copy of what one release stored, as the working folder."""
    copy = shutil.copytree(request.param, tmp_path / "stored")
    monkeypatch.chdir(copy)
    return copy
