"""One S3 client for each process, with the user's AWS settings, whose retries count as progress."""

import errno
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instep._base.extras import require
from instep._ranks.world import current

log = logging.getLogger(__name__)

# The SDK's 3 suit a command. A benchmark drives a store until it asks its clients to slow down.
_ATTEMPTS = 10
_ATTEMPTS_AT_FIRST_CONTACT = 3  # so that a mistyped endpoint is soon reported
_LONGEST_SILENCE = 60.0
_clients: dict[tuple[object, ...], "Client"] = {}
_clients_lock = threading.Lock()


class Client:
    def __init__(self, stall_timeout: float) -> None:
        session = require("botocore.session", extra="s3", purpose="Storage on S3").get_session()
        from botocore.config import Config

        self.attempts = session.get_config_variable("max_attempts") or _ATTEMPTS
        self.failures = 0
        self._has_answered = False
        mode = os.environ.get("AWS_RETRY_MODE") or session.get_scoped_config().get("retry_mode", "standard")
        # A silent connection is given up, and tried again, before the watchdog takes it for a stall.
        silence = min(_LONGEST_SILENCE, stall_timeout / 2)
        config = Config(
            max_pool_connections=1024,
            connect_timeout=min(10, silence),
            read_timeout=silence,
            retries={"mode": mode, "total_max_attempts": self.attempts},
        )
        # AWS_REGION is what AWS's other tools read first. botocore knows only AWS_DEFAULT_REGION.
        self.api = session.create_client("s3", os.environ.get("AWS_REGION") or None, config=config)
        self.api.meta.events.register_first("needs-retry.s3", self._after_attempt)

    def note_failure(self, cause: object) -> None:
        if not self.failures:
            log.warning("An S3 request failed (%s). Each is tried up to %d times.", cause, self.attempts)
        self.failures += 1
        if world := current():
            world.beat()

    def _after_attempt(self, attempts: int, response: Any, caught_exception: Any, **_: object) -> None:
        from botocore.exceptions import ConnectionError

        if response is not None:
            self._has_answered = True
            if (status := response[0].status_code) >= 500 or status == 429:
                self.note_failure(f"status {status}")
        elif self._has_answered or not isinstance(caught_exception, ConnectionError):
            self.note_failure(caught_exception)
        elif attempts >= _ATTEMPTS_AT_FIRST_CONTACT:
            raise caught_exception


def client(stall_timeout: float) -> Client:
    settings = ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_PROFILE", "AWS_MAX_ATTEMPTS")
    key = os.getpid(), stall_timeout, *map(os.environ.get, settings)
    with _clients_lock:
        if key not in _clients:
            _clients[key] = Client(stall_timeout)
        return _clients[key]


@contextmanager
def as_os_errors() -> Iterator[None]:
    """The SDK's failures, as those of a file system."""
    errors = require("botocore.exceptions", extra="s3", purpose="Storage on S3")
    try:
        yield
    except errors.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = {403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST, 416: errno.ERANGE}
        advice = "; to try for longer, raise AWS_MAX_ATTEMPTS" * ((status or 0) >= 500)
        raise OSError(code.get(status, errno.EIO), f"{error}{advice}") from error
    except (errors.BotoCoreError, ValueError) as error:
        advice = "check AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        raise OSError(errno.EIO, f"{error}; {advice}") from error
