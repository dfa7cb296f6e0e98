"""instep detect"""

import argparse
from pathlib import Path

from instep._cli.data_flags import add_data_flags
from instep._cli.train_flags import add_trust_flag, given_reading

_MOST_LISTED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder")
    add("data", nargs="+", metavar="DATA", help="the series to search")
    add("--out", dest="file", required=True, type=Path, metavar="FILE", help=".csv, .tsv or .parquet")
    add("--false-alarms", type=float, default=1e-5, metavar="RATE", help="for each ordinary row (1e-5)")
    add("--report", metavar="FILE", help="write a page that marks the events")
    add_trust_flag(parser)
    add_data_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._data import write_table
    from instep._forecast.run import load
    from instep._forecast.serve.output import check_destination

    run = load(args.run, trust_code=args.trust_code)
    check_destination(args.file, [args.data, run.result["config"].get("data")])
    asked = {"false_alarms": args.false_alarms, "report": args.report}
    events = run.detect(args.data, **asked, output="arrow", **given_reading(args))
    write_table(events, args.file)
    for event in events[:_MOST_LISTED].to_pylist():
        print("{series}   {start} to {end}   score {score:.1f}   {columns}".format(**event))
    print(f"Wrote {len(events):,} event{'s' * (len(events) != 1)} to {args.file}")
