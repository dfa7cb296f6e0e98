"""Messages between the watchdog's processes: a line of JSON, then an optional run of bytes."""

import json
import os
import select
import sys
from pathlib import Path
from typing import Any

Message = dict[str, Any]
_MARK = b"instep "


def python_command(module: str) -> list[str]:
    """Run `module.main()` in this Python, also where instep is importable only through `sys.path`."""
    root = str(Path(__file__).parents[3])
    return [
        sys.executable,
        "-P",
        "-c",
        f"import sys; sys.path.append({root!r}); from {module} import main; main()",
    ]


class Link:
    """Works over pipes, ssh and sockets. Lines that are not ours, such as a login banner, are skipped."""

    def __init__(self, reading: int, writing: int, name: str = "") -> None:
        self._reading, self._writing, self.name = reading, writing, name
        self._buffer = bytearray()
        self._header: Message | None = None
        self.open = True

    def fileno(self) -> int:
        return self._reading

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        header = _MARK + json.dumps({"kind": kind, "bytes": len(data), **fields}).encode() + b"\n"
        try:
            for part in (memoryview(b"\n" + header), memoryview(data)):
                while part:
                    part = part[os.write(self._writing, part) :]
        except OSError:
            pass  # The reading side finds out, after it has taken what the peer said last.

    def receive(self) -> list[Message]:
        """Read once, which blocks unless the link is ready, and return the messages that are now whole."""
        try:
            chunk = os.read(self._reading, 1 << 20)
        except OSError:
            chunk = b""
        self.open = bool(chunk)
        self._buffer += chunk
        messages: list[dict[str, Any]] = []
        while True:
            if self._header is None:
                if (end := self._buffer.find(b"\n")) < 0:
                    return messages
                line = self._buffer[:end]
                del self._buffer[: end + 1]
                if line.startswith(_MARK + b"{"):
                    self._header = json.loads(line[len(_MARK) :])
            elif len(self._buffer) >= (count := self._header["bytes"]):
                messages.append(self._header | {"data": bytes(self._buffer[:count])})
                del self._buffer[:count]
                self._header = None
            else:
                return messages

    def peer_has_gone(self) -> bool:
        """Even if messages of its are still unread."""
        poll = select.poll()
        poll.register(self._reading, select.POLLHUP)
        return bool(poll.poll(0))

    def close(self) -> None:
        self.open = False
        for descriptor in {self._reading, self._writing} - {-1}:
            os.close(descriptor)
        self._reading = self._writing = -1


def readable(sources: list[Any], seconds: float) -> list[Any]:
    """Those of the descriptors, or objects that have one, that can be read. `select` stops at number 1023."""
    poll, by_number = select.poll(), {s if isinstance(s, int) else s.fileno(): s for s in sources}
    for number in by_number:
        poll.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poll.poll(max(seconds, 0) * 1000)]
