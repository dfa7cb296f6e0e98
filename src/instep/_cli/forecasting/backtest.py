"""instep backtest DATA --folds N"""

import argparse
from contextlib import suppress

from instep._cli.train_flags import add_brief_help, add_train_flags, given_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="*", metavar="DATA", help="files, folders or a glob")
    parser.add_argument("--folds", type=int, default=5, metavar="N", help="how many origins (default: 5)")
    parser.add_argument("--step", metavar="N", help="rows or span between origins (default: the horizon)")
    parser.add_argument("--afresh", action="store_true", help="train anew at each origin, and do not update")
    parser.add_argument(
        "--keep-readings", action="store_true", help="believe even a reading far outside its forecast"
    )
    parser.add_argument(
        "--out",
        dest="folder",
        metavar="DIR",
        help="for the table, scores and report (default: new, under runs/)",
    )
    parser.add_argument("--json", action="store_true", help="print backtest.json, and nothing else")
    add_train_flags(parser, but=("out", "resume", "start_from", "leave_last"))
    add_brief_help(parser, ["folds", "step", "afresh", "folder"])


def main(args: argparse.Namespace) -> None:
    from instep._base.files import to_json
    from instep._cli.forecasting.scores import print_trial
    from instep._forecast.backtest.job import TABLE, backtest
    from instep._report.backtest import describe, trial_of
    from instep._report.verdict import verdict
    from instep._runs import names, new_folder

    own = {name: getattr(args, name) for name in ("folds", "step", "afresh", "keep_readings", "config")}
    out = args.folder or new_folder(args.runs_folder or "runs", "backtest")
    try:
        found = backtest(args.data, out=out, **own, **given_settings(args))
    finally:
        if not args.folder:
            with suppress(OSError):
                out.rmdir()  # if it was refused, and so is empty
    if args.json:
        print(to_json(found.result))
        return
    print(f"{describe(found.result)}.")
    print_trial(trial := trial_of(found.result), verdict(trial))
    assert found.folder
    print(f"Table: {found.folder / TABLE}\nReport: {found.folder / names.REPORT}")
