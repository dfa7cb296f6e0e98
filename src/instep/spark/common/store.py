"""Horovod's stores. One class serves every kind of path."""

from instep.spark._store import Store

LocalStore = FilesystemStore = HDFSStore = DBFSLocalStore = Store

__all__ = ["DBFSLocalStore", "FilesystemStore", "HDFSStore", "LocalStore", "Store"]
