"""instep demo"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: new, under runs/)")
    parser.add_argument(
        "--data", type=Path, metavar="FILE.csv", help="only write its table, to try commands on"
    )


def main(args: argparse.Namespace) -> None:
    from instep._cli.forecasting.scores import print_run
    from instep._forecast.config import demo
    from instep._forecast.run import train

    if args.data:
        demo.write_table(args.data)
        print(f"Wrote {args.data}: hourly weather at New York's three airports, January to August 2013.")
        return
    print_run(train(demo.weather_file(), out=args.out, **demo.SETTINGS))
