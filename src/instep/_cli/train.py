"""instep train"""

import argparse

from instep._cli import proxytsprd_flags
from instep._cli.train_flags import add_train_flags, given_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="*", metavar="DATA", help="files, folders or a glob")
    parser.add_argument("--json", action="store_true", help="print result.json, and nothing else")
    add_train_flags(parser)
    proxytsprd_flags.add_proxytsprd_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._base.files import to_json
    from instep._cli.scores import print_run, print_scores
    from instep._forecast.job import train
    from instep._forecast.run import load
    from instep._ranks.world import placement

    proxytsprd_flags.translate(args)
    speaks = placement().rank == 0
    if args.run_type in proxytsprd_flags.RUNTIMES:
        if speaks:
            run = load(proxytsprd_flags.run_to_evaluate(args))
            scores = run.evaluate(args.data or None, runtimes=[proxytsprd_flags.RUNTIMES[args.run_type]])
            print(to_json(scores)) if args.json else print_scores(scores, run.result["model"]["name"])
        return
    run = train(args.data, config=args.config, **given_settings(args))
    if speaks:
        print(to_json(run.result)) if args.json else print_run(run)
