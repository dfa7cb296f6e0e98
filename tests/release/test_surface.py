"""A program written against a release keeps working in every later one."""

from pathlib import Path

import pytest

from tests.release.surface import facts


@pytest.mark.slow
def test_the_public_surface_only_grows_and_only_on_purpose():
    promised, now = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), facts()
    assert sorted(promised - now) == [], "released names, arguments or flags are gone or changed"
    assert sorted(now - promised) == [], "these become promises; see tests/release/surface.py"
