"""The file system behind a URL."""

import os
from typing import Any


def locate(url: str, /, **options: Any) -> tuple[Any, str]:
    """fsspec's file system for `url`, and the path within it."""
    import fsspec

    # AWS's other tools read AWS_REGION first. botocore knows only AWS_DEFAULT_REGION.
    region = os.environ.get("AWS_REGION")
    if region and url.startswith(("s3://", "s3a://")) and "region_name" not in options:
        options["client_kwargs"] = {"region_name": region} | dict(options.get("client_kwargs") or {})
    return fsspec.url_to_fs(url, **options)
