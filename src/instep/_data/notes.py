"""The words for each thing that reading does to data."""

from collections import defaultdict
from collections.abc import Mapping

from instep._base.errors import listing
from instep._base.spelling import setting

NOT_ASKED_FOR = "not among the columns asked for"

# The keys are those of `repairs` in `Dataset.describe`.
REPAIRS = {
    "rows_not_data": "Dropped {rows} of totals, notes or repeated headers.",
    "rows_blank": "Dropped {rows} left blank. With no time column, write NA in a row that is missing.",
    "rows_without_time": "Dropped {rows} with no time.",
    "rows_without_values": "Found {rows} with a time but no values, which count as missing.",
    "values_flagged": "Dropped {values} that NOAA flags as suspect or erroneous.",
    "values_infinite": "Took {values} that are infinite for missing.",
    "values_coded_missing": "Took {values} that are codes, far beyond the rest of their column, for missing.",
    "midnights": "Began a new day at {rows} where the time of day goes back more than 12 hours.",
    "rows_out_of_order": "Sorted by time: {rows} came after a later one.",
    "exact_repeats": "Dropped {rows} that exactly repeat another (duplicates).",
    "repeats_averaged": "Averaged {rows} into another with the same time and other values (repeated times).",
    "rows_resampled": "Resampling averaged {rows} with others of the same period.",
    "times_moved": "Moved {rows} to the nearest step.",
    "rows_filled": "Filled {rows} in short gaps.",
    "values_filled": "Filled {values} in all with the last one before. Filled values are never scored.",
    "long_gaps": "Split the series at {gaps} longer than {max_gap}. No window crosses one.",
}


def sentences(repairs: Mapping[str, int], ignored: Mapping[str, str]) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in ignored.items():
        by_reason[reason].append(name)
    said = [f"Left out {listing(names)}: {reason}." for reason, names in by_reason.items()]
    for key, sentence in REPAIRS.items():
        if count := repairs.get(key):
            nouns = {f"{noun}s": f"{count:,} {noun}{'s' * (count > 1)}" for noun in ("row", "value", "gap")}
            said.append(sentence.format(**nouns, max_gap=setting("max_gap")))
    return said
