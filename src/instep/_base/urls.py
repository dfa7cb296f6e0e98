"""The file system behind a URL, and the URL as it may be shown or stored."""

import os
import re
from typing import Any

HIDDEN = "***"
# On the web, a lone user name may be a token, and any part of a query a signature.
_PASSWORD = re.compile(r"(?i)(\bhttps?://|://[^\s/:]*:)[^\s/]+(?=@)")
_QUERY = re.compile(r"(?i)(\bhttps?://[^\s?]*\?)\S+")


def locate(url: str, /, **options: Any) -> tuple[Any, str]:
    """fsspec's file system for `url`, and the path within it."""
    import fsspec

    # AWS's other tools read AWS_REGION first. botocore knows only AWS_DEFAULT_REGION.
    region = os.environ.get("AWS_REGION")
    if region and url.startswith(("s3://", "s3a://")) and "region_name" not in options:
        options["client_kwargs"] = {"region_name": region} | dict(options.get("client_kwargs") or {})
    return fsspec.url_to_fs(url, **options)


def without_secrets(text: str) -> str:
    """`text` with the password and the query of each URL in it hidden."""
    return _QUERY.sub(rf"\1{HIDDEN}", _PASSWORD.sub(rf"\1{HIDDEN}", text))
