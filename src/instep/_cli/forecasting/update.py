"""instep update"""

import argparse

from instep._cli.train_flags import add_trust_flag


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("data", nargs="+", metavar="DATA", help="the history, with the new rows in it")
    parser.add_argument("--out", metavar="DIR", help="the new run's folder (default: new, under runs/)")
    parser.add_argument("--ranks", type=int, metavar="N", help="processes (default: 1, or the launcher's)")
    add_trust_flag(parser)


def main(args: argparse.Namespace) -> None:
    from instep._forecast.run import load
    from instep._ranks.world import placement

    run = load(args.run, trust_code=args.trust_code).update(args.data, out=args.out, ranks=args.ranks)
    if placement().rank == 0:
        print(f"{run.folder} has learnt all {run.result['data']['rows']:,} rows.")
