"""instep demo"""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: new, under runs/)")


def main(args: argparse.Namespace) -> None:
    from instep._cli.scores import print_run
    from instep._forecast.config import demo
    from instep._forecast.fit.job import train

    print_run(train(demo.weather_file(), out=args.out, **demo.SETTINGS))
