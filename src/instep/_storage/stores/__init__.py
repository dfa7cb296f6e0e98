"""Where the files are: a mounted file system or an S3 bucket."""

from pathlib import Path

from instep._base.errors import InputError
from instep._storage.stores.contract import Handle, Store
from instep._storage.stores.local import LocalStore
from instep._storage.stores.s3 import S3Store
from instep._storage.workloads.parameters import Workload

__all__ = ["Handle", "Store", "open_store"]


def open_store(workload: Workload, folder: str, stall_timeout: float = 60.0) -> Store:
    """The store whose root is `folder`, which is a URL or lies under `storage.storage_root`."""
    root = workload.storage_root
    if "://" not in folder and (workload.storage_type == "s3" or "://" in root):
        if root == ".":
            raise InputError("S3 needs a bucket. Add --param storage.storage_root=BUCKET.")
        folder = (
            f"{'' if '://' in root else 's3://'}{root.rstrip('/')}/{folder.removeprefix('./').strip('/')}"
        )
    if "://" not in folder:
        path = Path(root).expanduser() / Path(folder).expanduser()
        return LocalStore(path.absolute(), direct=workload.odirect)
    scheme, _, place = folder.partition("://")
    if scheme != "s3":
        raise InputError(f"{folder}: only paths and s3:// URLs can be read. Mount other storage first.")
    if workload.odirect:
        raise InputError(
            "Direct I/O applies to file systems, and reads from S3 use no page cache. Leave it out."
        )
    bucket, _, prefix = place.partition("/")
    return S3Store(bucket, prefix.strip("/"), stall_timeout)
