"""A file's failure, as an InputError that names the file and a remedy that works."""

from collections.abc import Iterator
from contextlib import contextmanager

from instep._base.errors import InputError
from instep._storage.stores.contract import Store
from instep._storage.stores.reader import Corrupt, Damaged


@contextmanager
def explaining(store: Store, name: str, doing: str) -> Iterator[None]:
    try:
        yield
    except (Damaged, OSError) as error:
        raise explained(error, store.locate(name), doing) from error


def explained(error: Damaged | OSError, place: str, doing: str) -> InputError:
    if not isinstance(error, Damaged):
        return InputError(f"{place} cannot be {doing}: {error.strerror or error}.")
    # datagen alone may not do: it reads no checksum, and refuses a file that it cannot tell for its own.
    first = (
        "Remove" if isinstance(error, Corrupt) else "Check the dataset parameters. If they are right, remove"
    )
    return InputError(f"{place} {error}. {first} this file, then run `instep storage datagen`.")
