"""Dates and clock times as people write them.

Arrow parses ISO 8601. Other text is cut into a date and a clock, and each distinct one is parsed once.
A date's shape chooses its format: parsers that guess take Mar-24 for a day, and 13/01 beside 01/02 for mixed.
"""

import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instep._data.arrow_numpy import from_texts, to_numpy
from instep._data.calendars.calendar import DAY, SECOND
from instep._data.parts import DATE, NO_TIME, Stamps

DOTTED_CLOCK = r"^\s*([01]?\d|2[0-4])\.([0-5]\d)\.([0-5]\d)\s*$"
CLOCK_END = r"^(\s*\d{1,2}:\d\d)\s*-\s*\d{1,2}:\d\d\s*$"  # of a period such as 00:00-01:00
ORDERS = ("dmy", "mdy", "ymd")
_MONTHS = (
    "january januar janvier enero gennaio janeiro januari janner",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
MONTH_OF = {
    name[:size]: number
    for number, names in enumerate(_MONTHS, 1)
    for name in names.split()
    for size in range(3, len(name) + 1)
    if name[:size] != "jui"
}
_FILLER = re.compile(r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|of|de|at")
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2}
_ZONES |= {"eet": 2, "eest": 3, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6}
_ZONES |= {"pst": -8, "pdt": -7, "jst": 9, "aest": 10, "aedt": 11}
_CUT = (
    r"(?s)^\s*(?P<date>.*?)(?:[T\s\x{a0}_,:-]+(?P<clock>\d{1,2}:\d\d.*?|\d{1,2}\s?[AaPp][Mm])"
    r"(?P<year>\s\d{4})?|T(?P<packed>\d\d.*?))?\s*$"
)
_CLOCK = re.compile(
    r"(?P<hour>\d{1,2})(?:[:h]?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,:](?P<fraction>\d{1,12}))?)?)?\s*"
    r"(?:(?P<half>[ap])\.?m\.?)?\s*(?P<zone>[a-z]{1,4})?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>\d{1,2}):?(?P<minutes>\d\d)?)?(?:\s*\[[\w/+-]+\]|\s+[a-z]{3,4})?",
    re.ASCII,
)
_EPOCH = date(1970, 1, 1).toordinal()
# By shape, and by order where it matters. Y is four digits, n one or two, j three, C eight and b a month.
_FORMATS: dict[str, str | dict[str, str]] = {
    "Ynn": "%Y %m %d", "Ybn": "%Y %m %d", "C": "%Y%m%d", "Yj": "%Y %j",
    "Ywn": "%G %V %u", "Ywnn": "%G %V %u",
    "nbY": "%d %m %Y", "bnY": "%m %d %Y", "nbn": "%d %m %y", "bnn": "%m %d %y",
    "Yn": "%Y %m", "Yb": "%Y %m", "Ymn": "%Y %m", "Yqn": "%Y %m", "nb": "%y %m", "nqn": "%y %m",
    "nY": "%m %Y", "bY": "%m %Y", "qnY": "%m %Y", "nqY": "%m %Y", "bn": "%m %y", "qnn": "%m %y",
    "nnY": {"dmy": "%d %m %Y", "mdy": "%m %d %Y"},
    "nnn": {"dmy": "%d %m %y", "mdy": "%m %d %y", "ymd": "%y %m %d"},
}  # fmt: skip
_TO = "\\s+(?:[-\u2013]|to|bis)\\s+"
# Of a period, the start is kept. A packed time gets ISO's T.
_REWRITES = {
    rf"^(.{{6,}}?){_TO}[^:]{{6}}.*$": r"\1",
    rf"^(.*\d:\d\d(?:\s?[AaPp][Mm])?){_TO}\d.*$": r"\1",
    r"^(\d{4}-\d\d[^/]*)/(?:\d{4}-\d\d|PT?\d).*$": r"\1",
    r"^\s*(\d{8}|\d{4}-\d\d-\d\d)[:_ -](\d\d|\d{4}|\d{6})\s*$": r"\1T\2",
    r"^\s*(\d{8})(\d\d:\d\d)\s*$": r"\1T\2",
}


@lru_cache(4096)
def parse_date(text: str) -> dict[str, int]:
    """Days from 1970, for each order in which the text is a date."""
    text = unicodedata.normalize("NFKD", text[:60].lower()).strip()
    text = "".join(letter for letter in text if not unicodedata.combining(letter))
    if not re.fullmatch(r"[0-9a-z][-0-9a-z\s/.,'年月日\u1100-\u11ff]*", text):
        return {}
    tokens = [token for token in re.findall(r"[0-9]+|[a-z]+", text) if not _FILLER.fullmatch(token)]
    shape = "".join(map(_shape, tokens))
    if shape.strip("Ynj") == "" and re.search(r"\d,\d" if len(shape) > 2 else r"[.,]|\s\d{3}$", text):
        return {}  # a number
    fields = [str(MONTH_OF.get(token, token)) for token in tokens if token not in ("q", "w", "m")]
    if shape not in _FORMATS:
        return {}
    weeks = 0
    if "q" in shape:
        at = int(shape in ("Yqn", "nqn"))
        fields[at] = str(int(fields[at]) * 3 - 2)
    elif "w" in shape:  # counted from week 1, since other calendars have a week 0 or 53 where ISO's has none
        weeks = int(fields[1]) - 1
        fields = [fields[0], "1" if weeks < 53 else "", [*fields, "1"][2]]
    formats, days = _FORMATS[shape], {}
    for order, pattern in (
        dict.fromkeys(ORDERS[:1], formats) if isinstance(formats, str) else formats
    ).items():
        with suppress(ValueError):
            days[order] = datetime.strptime(" ".join(fields), pattern).toordinal() - _EPOCH + 7 * weeks
    return dict.fromkeys(ORDERS, days[ORDERS[0]]) if days and isinstance(formats, str) else days


def _shape(token: str) -> str:
    if token.isdigit():
        return {1: "n", 2: "n", 3: "j", 4: "Y", 8: "C"}.get(len(token), "?")
    return "b" if token in MONTH_OF else token if token in ("q", "w", "m") else "?"


def _rewritten(text: str) -> str:
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text) if re.match(pattern, text) else text
    return text


def parse_clock(text: str) -> tuple[int, int | None] | None:
    """Microseconds from midnight, and the seconds ahead of UTC if the text gives them."""
    match = _CLOCK.fullmatch(unicodedata.normalize("NFKC", text[:80]).strip().lower().replace("\u2212", "-"))
    if not match or (match["zone"] and match["zone"] not in _ZONES):
        return None
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "p") if hour <= 12 else 99
    if (hour, minute, second) > (24, 0, 0) or minute > 59 or second > 60 or int(match["hours"] or 0) > 23:
        return None
    offset = _ZONES[match["zone"]] * 3600 if match["zone"] else None
    if match["sign"]:
        offset = int(f"{match['sign']}{int(match['hours']) * 3600 + int(match['minutes'] or 0) * 60}")
    return (hour * 3600 + minute * 60 + second) * SECOND + int(f"{match['fraction'] or 0:0<6}"[:6]), offset


def looks_like_clock(text: str) -> bool:
    return bool(
        re.match(r"\s*\d{1,2}(:\d\d|\s?[AaPp][Mm])", text) and parse_clock(re.sub(CLOCK_END, r"\1", text))
    )


@lru_cache(4096)
def looks_like_date(text: str) -> bool:
    match = len(text) < 100 and re.match(_CUT.replace(r"\x{a0}", r"\xa0"), _rewritten(text))
    return bool(match and parse_date(match["date"] + (match["year"] or "")))


def parse_stamps(cells: pa.Array, order: str | None = None) -> Stamps:
    """The times in a column of timestamps, dates or text, with NO_TIME where there is none."""
    if pa.types.is_string(cells.type):
        stamps = _from_iso(cells) or _from_words(cells, order)
        if _offsets_are_ends(stamps):
            return _from_words(pc.replace_substring_regex(cells, r"-\d\d?:\d\d\s*$", ""), order)
        return stamps
    zone = getattr(cells.type, "tz", None)
    times = to_numpy(cells.cast(pa.timestamp("us", zone), safe=False).view(pa.int64()), null=NO_TIME)
    return Stamps({DATE: times}, zone=zone, days_only=pa.types.is_date(cells.type))


def _offsets_are_ends(stamps: Stamps) -> bool:
    """In 2024-03-11 02:00-03:00, what looks like a UTC offset may be the period's end."""
    if stamps.offsets is None or not stamps.readings or len(np.unique(stamps.offsets[:200])) < 3:
        return False
    times, offsets = next(iter(stamps.readings.values()))[:200], stamps.offsets[:200].astype(np.int64)
    return len(np.unique(((times + 2 * offsets * SECOND) % DAY)[times != NO_TIME])) == 1


def _from_iso(cells: pa.Array) -> Stamps | None:
    first = cells[0].as_py() if len(cells) else None
    if cells.null_count or not first or not re.match(r"\d{4}-\d\d-\d\d", first):
        return None
    zoned = len(first) > 13 and re.search(r"(Z|[+-]\d\d(:?\d\d)?)$", first)
    try:
        kind = pa.timestamp("us", "UTC" if zoned else None)
        cells[:1].cast(kind)
        times = to_numpy(cells.cast(kind).view(pa.int64()))
    except pa.ArrowInvalid:
        return None
    if not zoned:
        return Stamps({DATE: times}, days_only=len(first) == 10 and not (times % DAY).any())
    ends = pc.binary_slice(cells.view(pa.binary()), -6, 1000).dictionary_encode()
    clocks = [
        parse_clock("00:00" + re.sub(r"^.*(?=[Z+-])", "", end.decode()))
        for end in ends.dictionary.to_pylist()
    ]
    offsets = np.array([(clock and clock[1]) or 0 for clock in clocks], np.int32)
    return Stamps({DATE: times}, offsets[to_numpy(ends.indices)])


def _from_words(cells: pa.Array, order: str | None) -> Stamps:
    some = [cell or "" for cell in cells[:: max(1, len(cells) // 8)].to_pylist()]
    for pattern, replacement in _REWRITES.items():
        if any(re.match(pattern, cell[:100]) for cell in some):
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    cut = dict(zip(("date", "clock", "year", "packed"), pc.extract_regex(cells, _CUT).flatten(), strict=True))
    texts, date_of = _distinct(cut["date"], cut["year"])
    clock_texts, clock_of = _distinct(cut["clock"], cut["packed"])
    dates = [parse_date(text) for text in texts]
    clocks = [parse_clock(text) if text else (0, None) for text in clock_texts]
    fits = np.array([clock is not None for clock in clocks])[clock_of]
    fits &= np.array([bool(days) if order is None else order in days for days in dates])[date_of]
    since_midnight = np.array([clock[0] if clock else 0 for clock in clocks])[clock_of]
    stamps = Stamps({}, days_only=not any(clock_texts))

    zoned = np.array([bool(clock) and clock[1] is not None for clock in clocks])[clock_of]  # type: ignore[index]
    if (zoned & fits).any():
        # With offsets on some rows, a row without one has no certain time.
        fits &= zoned
        stamps.offsets = np.array([(clock and clock[1]) or 0 for clock in clocks], np.int32)[clock_of]
        since_midnight -= stamps.offsets.astype(np.int64) * SECOND
    used = [(texts[code], dates[code]) for code in np.unique(date_of[fits])]
    certain = order or all(len(days) == len(ORDERS) and len(set(days.values())) == 1 for _, days in used)
    for each in [order or ORDERS[0]] if certain else ORDERS:
        if misfit := next((text for text, days in used if each not in days), None):
            stamps.misfits[each] = misfit
            continue
        times = np.array([days.get(each, 0) for days in dates])[date_of] * DAY + since_midnight
        stamps.readings[DATE if certain else each] = np.where(fits, times, NO_TIME)
    stamps.short_years = any(not re.search(r"\d{4}", text) for text, _ in used)
    stamps.example = next((text for text, days in used if len(set(days.values())) > 1), "")
    return stamps


def _distinct(first: pa.Array, second: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct texts that these two columns make together, and each row's place among them."""
    encoded = pc.binary_join_element_wise(first, second, from_texts([""])[0]).dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    return [*texts, ""], to_numpy(encoded.indices, null=len(texts))
