"""Names as people compare them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import TypeVar

from instep._base.errors import InputError, listing

T = TypeVar("T")
UNNAMED = "Unnamed: "  # and its place: what pandas calls a column that has no name


@lru_cache(4096)
def plain(name: str) -> str:
    """The name without its letter case, accents' encoding, or choice of separator."""
    return re.sub(r"[\s_\-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def find_name(name: str, among: Sequence[str]) -> int | None:
    """The place of `name`, or else of the one name that differs from it only in spelling."""
    if name in among:
        return among.index(name)
    alike = [place for place, other in enumerate(among) if plain(other) == plain(name)]
    return alike[0] if len(alike) == 1 else None


def taken(names: Sequence[T], places: Iterable[int]) -> list[T]:
    return list(map(names.__getitem__, places))


def matching(facts: Mapping[str, T], name: str) -> T | None:
    """What is known of the column with this name, however it was spelled."""
    if name in facts or not facts:
        return facts.get(name)
    place = find_name(name, names := list(facts))
    return None if place is None else facts[names[place]]


def present(text: str | None, among: Sequence[str]) -> list[str]:
    """The names in a flag's value as the data spells them, if it has them all."""
    places = [find_name(name, among) for name in split_names(text, among)]
    return [] if None in places else [among[place or 0] for place in places]


def split_names(text: str | None, among: Sequence[str]) -> list[str]:
    """The names in a flag's value, which may be one name that has a comma in it."""
    if text is None or find_name(text, among) is not None:
        return [] if text is None else [text]
    return [] if text == "none" else [name.strip() for name in text.split(",")]


def require_names(names: Sequence[str], among: Sequence[str], use: str, where: str) -> list[str]:
    """The names as the data spells them. `use` says what they are needed for."""
    exact = {name: place for place, name in enumerate(among)}
    places = [exact[name] if name in exact else find_name(name, among) for name in names]
    if absent := [name for name, place in zip(names, places, strict=True) if place is None]:
        spare = [name for place, name in enumerate(among) if place not in places]
        nearest = get_close_matches(absent[0], spare, n=1)
        raise InputError(
            f"{where} has no column {listing(map(repr, absent))} {use}. It has {listing(among, most=20)}. "
            + (f"Did you mean {nearest[0]!r}?" if nearest else "Give other data, or correct the names.")
        )
    return [among[place or 0] for place in places]
