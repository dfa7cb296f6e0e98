import threading

import pytest

from instep._base.workers import mapped, workers


def test_results_keep_their_order_when_a_later_piece_ends_first():
    second_ended = threading.Event()

    def work(piece):
        if piece == 0:
            assert second_ended.wait(30)
        if piece == 1:
            second_ended.set()
        return piece**2

    with workers(2):
        assert list(mapped(work, range(9))) == [piece**2 for piece in range(9)]


def test_it_draws_few_pieces_ahead():
    pieces = iter(range(100))
    with workers(3):
        next(mapped(abs, pieces))
    assert next(pieces) == 4


def test_a_worker_does_its_own_inner_work():
    def inner_threads(_):
        return set(mapped(lambda _: threading.get_ident(), range(4))) == {threading.get_ident()}

    with workers(2):
        assert all(mapped(inner_threads, range(5)))


def test_an_error_reaches_the_caller_and_no_thread_is_left():
    with pytest.raises(ZeroDivisionError), workers(4):
        list(mapped(lambda piece: 1 / piece, range(-5, 50)))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("instep-worker")]
