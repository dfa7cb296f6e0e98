import os

from hypothesis import given
from hypothesis import strategies as st

from instep._ranks.watchdog.link import Link


@given(st.lists(st.tuples(st.text(max_size=20), st.binary(max_size=50)), max_size=5), st.integers(1, 40))
def test_messages_survive_a_banner_and_any_cutting(messages, step):
    sender, receiver = Link(*os.pipe()), Link(*(pipe := os.pipe()))
    sender.send("first")
    for text, data in messages:
        sender.send("note", data + b"\ninstep {", text=text)
    wire, received = b"Welcome to node07\ninstep is loaded" + os.read(sender.fileno(), 1 << 16), []
    for start in range(0, len(wire), step):
        os.write(pipe[1], wire[start : start + step])
        received += receiver.receive()
    sender.close()
    receiver.close()
    assert [(m["text"], m["data"]) for m in received[1:]] == [(t, d + b"\ninstep {") for t, d in messages]
