"""Names as people compare and order them."""

import re
import unicodedata
from collections.abc import Sequence


def plain(name: str) -> str:
    """The name without its letter case, accents' encoding, or choice of separator."""
    return re.sub(r"[\s_\-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def find_name(name: str, among: Sequence[str]) -> int | None:
    """The place of `name`, or else of the one name that differs from it only in spelling."""
    if name in among:
        return among.index(name)
    alike = [place for place, other in enumerate(among) if plain(other) == plain(name)]
    return alike[0] if len(alike) == 1 else None


def natural_key(name: object) -> tuple[list[str | int], str]:
    """Sorts scenario2 before scenario10."""
    parts = re.split(r"([0-9]{1,100})", str(name).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(name)
