"""instep forecast"""

import argparse

from instep._cli.forecasting.predict import add_forecast_flags, check_files, write_files
from instep._cli.train_flags import add_brief_help, add_train_flags, given_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files, folders or a glob")
    add_train_flags(parser, but=("out", "resume"))
    add_forecast_flags(parser)
    parser.add_argument("--run", metavar="DIR", help="keep the run and its report in this folder")
    add_brief_help(parser, ["file", "plot", "future", "interval", "run"])


def main(args: argparse.Namespace) -> None:
    from instep._cli.forecasting.scores import print_run
    from instep._forecast.oneshot import open_report_with, question, trained
    from instep._ranks.world import placement

    check_files(args, [args.data, args.future])
    settings = given_settings(args) | {"config": args.config}
    with trained(args.data, args.future, args.run, settings) as run:
        if placement().rank == 0:
            print_run(run, kept=args.run is not None, with_next=False)
            asked = question(run, args.data, args.future, settings)
            write_files(args, run, **asked)
            if args.run is not None:
                open_report_with(run, **asked, keep_readings=args.keep_readings)
