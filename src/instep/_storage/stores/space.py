"""Refuse, before anything is written, what a store has no room for."""

from instep._base.errors import InputError
from instep._storage.stores.contract import Store
from instep._storage.stores.errors import explaining
from instep._storage.workloads.sizing import in_units


def check_space(store: Store, needed: int, what: str, remedy: str) -> None:
    with explaining(store, "", "reached"):
        free = store.free_bytes()
    if free is not None and needed > free:
        raise InputError(
            f"There is not enough free space for {what}: {in_units(needed)} are needed, and "
            f"{store.locate()} has {in_units(free)}. {remedy}"
        )
