"""COMTRADE, in which relays and fault recorders keep waveforms: a .cfg beside its .dat, or one .cff."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.extras import require
from instep._base.spelling import setting
from instep._data.limits import check_shape
from instep._data.names import plain
from instep._data.options import ReadOptions
from instep._data.parts import NUMBER, Part, Rows, Stamps
from instep._data.sources.files import Source
from instep._data.tables.text import decoded, whole_text

KIND = "comtrade"
COMPANIONS = (".dat", ".hdr", ".inf")
_COUNTS = re.compile(rb"(?i)[\r\n] *\d+ *, *\d+ *A *, *\d+ *D[ \t,]*[\r\n]")  # of channels, on line 2
_SECTION = re.compile(rb"(?im)^(?:\xef\xbb\xbf)?--- *file type: *(\w+).*--- *\r?\n")
_VALUE_BYTES = {"BINARY": 2, "BINARY32": 4, "FLOAT32": 4}
_COMPLAINTS = (ValueError, TypeError, IndexError, KeyError, OverflowError)


def recognises(source: Source) -> bool:
    head = source.head.replace(b"\0", b"")  # as ASCII, from any encoding
    return source.suffix == ".cff" or bool(_SECTION.match(head) or _COUNTS.search(head[:300]))


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    library = require("comtrade", extra="comtrade", purpose=f"Reading {source}")
    record = library.Comtrade(use_numpy_arrays=True, use_double_precision=True, ignore_warnings=True)
    with source.failing_as("COMTRADE record", library.ComtradeError, *_COMPLAINTS):
        settings, samples, where = _contents(source, options)
        check_shape(source, 0, max(map(int, re.findall(r"\d+", settings.splitlines()[1]))))
        record.cfg.read(settings)
        record.read(settings, _whole_samples(samples, record.cfg, where))
    channels: dict[str, np.ndarray] = {}
    ignored: dict[str, str] = {}
    names = [*record.analog_channel_ids, *record.status_channel_ids]
    for number, (name, values) in enumerate(zip(names, [*record.analog, *record.status], strict=True), 1):
        name = (
            name if name and name not in channels and name not in ignored else f"{name or 'channel'}_{number}"
        )
        if number <= record.analog_count or plain(name) in options.asked_for:
            channels[name] = values
        else:
            ignored[name] = f"status channels (name them in {setting('columns')} to keep them)"
    if not channels:
        raise InputError(
            f"{source} has only the status channels {listing(ignored)}. Name some in {setting('columns')}."
        )
    rates = list(dict.fromkeys(f"{rate:g}" for rate, _ in record.cfg.sample_rates))
    if len(rates) > 1 and not options.resample:
        slowest = min(rate for rate, _ in record.cfg.sample_rates if rate)
        period = f"{math.ceil(1e6 / slowest)}us"
        raise InputError(
            f"{source} was sampled at {listing(rates)} Hz by turns. "
            f"Pass {setting('resample', period)} to average it at the slowest."
        )
    notes = [f"Times are seconds from the record's start. The trigger is at {record.trigger_time:g} s."]
    rows = Rows(np.column_stack(list(channels.values())), Stamps({NUMBER: record.time}))
    yield Part(str(source), source.stem, list(channels), [rows], "time", ignored=ignored, notes=notes)


def _contents(source: Source, options: ReadOptions) -> tuple[str, bytes, Source]:
    """The settings, the samples, and the file that holds those."""
    if _SECTION.match(source.head) or source.suffix == ".cff":
        content, sections = b"".join(source.blocks(1 << 22)), {}
        found = _SECTION.search(content)
        while found and found[1].upper() != b"DAT":  # the samples come last, and may be any bytes
            following = _SECTION.search(content, found.end())
            sections[found[1].upper()] = content[found.end() : following.start() if following else None]
            found = following
        if not found or b"CFG" not in sections:
            raise ValueError("it lacks its CFG or its DAT section")
        return _settings(decoded(sections[b"CFG"])), content[found.end() :], source
    samples = source.sibling(".dat")
    if samples is None:
        raise InputError(
            f"{source} describes a COMTRADE record, and its .dat is not beside it. Put it there."
        )
    return _settings(whole_text(source, options.encoding)), b"".join(samples.blocks(1 << 22)), samples


def _settings(text: str) -> str:
    return "\n".join(text.strip().splitlines())


def _whole_samples(content: bytes, cfg: Any, where: Source) -> bytes | list[str]:
    """The library pads a short file with zeros, and knows a missing value only when it is written just so."""
    promised, samples = cfg.sample_rates[-1][1], content
    if cfg.ft.upper() == "ASCII":
        text = re.sub(r"[ \t\x1a\ufeff]", "", decoded(content))
        lines = (
            text if cfg.rev_year == "1991" else re.sub(r",(?=,|\r|$)", ",99999", text, flags=re.M)
        ).split()
        cells = 2 + cfg.analog_count + cfg.status_count
        for number, line in enumerate(lines, 1):
            if line.count(",") != cells - 1:
                raise InputError(
                    f"{where}, sample {number}: it has {line.count(',') + 1} values, and the record's "
                    f"channels make {cells}. Copy or export it again."
                )
        count, samples = len(lines), lines  # type: ignore[assignment]
    else:
        size = _VALUE_BYTES[cfg.ft.upper()] * cfg.analog_count + 2 * math.ceil(cfg.status_count / 16)
        count = len(content) // (8 + size)
    if count != promised:
        raise InputError(
            f"{where} has {count:,} samples, and the record's settings say {promised:,}. "
            "Copy or export the record again."
        )
    return samples
