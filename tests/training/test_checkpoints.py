import errno
import logging
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError, InstepError
from instep._training import checkpoints
from instep._training.checkpoints import Checkpoints, Damaged, decode, encode
from instep._training.progress import Progress

STATE = {"weights/a": np.arange(12, dtype=np.float32).reshape(3, 4), "optimizer/updates": np.array(7)}


def content(step):
    return encode(Progress(step=step, totals=[0.1 + 0.2, 3.0], history=[{"val_mse": None}]), STATE)


@pytest.fixture(params=["path", "url"])
def store(request, tmp_path):
    if request.param == "path":
        return Checkpoints(tmp_path)
    pytest.importorskip("pyspark")
    from instep.spark._executor.remote_folder import RemoteFolder

    return Checkpoints(RemoteFolder(tmp_path.as_uri()))


def test_a_checkpoint_comes_back_exactly():
    progress, state = decode(content(3), Path())
    assert progress == Progress(step=3, totals=[0.1 + 0.2, 3.0], history=[{"val_mse": None}])
    assert state.keys() == STATE.keys()
    for name, array in STATE.items():
        np.testing.assert_array_equal(state[name], array, strict=True)


@given(st.data())
def test_a_flipped_bit_or_a_cut_is_always_noticed(data):
    whole = bytearray(content(3))
    place = data.draw(st.integers(0, len(whole) - 1))
    if data.draw(st.booleans()):
        del whole[place:]
    else:
        whole[place] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(Damaged):
        decode(bytes(whole), Path())


def test_two_are_kept_and_a_damaged_one_falls_back_and_says_so(store, tmp_path, caplog):
    assert store.latest() is None
    (tmp_path / ".0a.partial.step-000000001.safetensors").touch()  # from a writer that was killed
    assert store.latest() is None
    for step in (1, 2, 3):
        store.save(step, content(step))
    older, newer = sorted(tmp_path.iterdir())
    newer.write_bytes(content(3)[:-5])
    with caplog.at_level(logging.WARNING):
        assert store.latest() == content(2)
    assert f"{newer} is damaged" in caplog.text
    older.write_bytes(b"")
    with pytest.raises(InputError, match="every checkpoint"):
        store.latest()


def test_a_full_disk_leaves_the_last_checkpoint_whole(store, tmp_path):
    def run_out_of_space():
        raise OSError(errno.ENOSPC, "No space left on device")

    store.save(1, content(1))
    with pytest.raises(InstepError, match=r"No space left.*step-000000001.safetensors is whole"):
        store.save(2, content(2), beat=run_out_of_space)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content(1)]


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(store, tmp_path):
    (tmp_path / "step-000000002.safetensors").mkdir()
    with pytest.raises(InputError, match=r"checkpoints in .* cannot be read: .*directory"):
        store.latest()
    store.save(1, content(1))
    assert store.latest() == content(1)


def test_a_step_that_is_saved_again_takes_the_place_of_a_damaged_one(store):
    store.save(1, b"broken")
    store.save(1, content(1))
    assert store.latest() == content(1)


def test_a_later_format_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT", 2)
        newer = content(1)
    with pytest.raises(InputError, match="Upgrade instep"):
        decode(newer, Path())
